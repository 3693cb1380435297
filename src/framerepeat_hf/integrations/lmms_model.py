"""An lmms-eval model that answers with a `VideoSession`."""

from typing import Any

from tqdm.auto import tqdm

from ..generation import CachedModelRunner
from ..generation.loading import load_model
from ..processing import FrameRepeatProcessor
from ..session import VideoSession
from ..strategies import Strategy
from ..utils.runtime import get_distributed_state, require_extra
from .lmms_prompt import format_unparsed_completion, parse_task_prompt

require_extra("lmms-eval", "lmms_eval")

from lmms_eval.api.model import lmms  # noqa: E402


class FrameRepeatModel(lmms):
    """`--model_args pretrained=ID,strategy=S,num_frames=N`, and any setting of `FrameRepeatProcessor`.

    Args:
        pretrained: the model's Hub id or directory.
        strategy: any strategy that requires no annotations.
        num_frames: the frame budget.
        max_pixels: the maximum index of pixels in a frame.
        think: whether the model reasons before answering.
        max_new_tokens: the token limit of a completion. The task's limit is not used.
        dtype, device: the model's dtype and device.
        batch_size, max_batch_size: ignored. lmms-eval passes them to every model, but questions are not batched.
        settings: arguments for `FrameRepeatProcessor.from_pretrained`.
    """

    def __init__(
        self,
        pretrained: str,
        strategy: str | None = None,
        num_frames: int | None = None,
        max_pixels: int | None = None,
        think: bool = False,
        max_new_tokens: int | None = None,
        dtype: str = "auto",
        device: str | None = None,
        batch_size: Any = 1,
        max_batch_size: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        # The processor validates its settings against the strategy, but only the session accepts REVISOR strategies.
        processor_strategy = None if strategy is None or Strategy.parse(strategy).requires_generation else strategy
        state = get_distributed_state()
        self._rank, self._world_size = state.process_index, state.num_processes
        self.processor = FrameRepeatProcessor.from_pretrained(pretrained, strategy=processor_strategy, **settings)
        self.backbone = CachedModelRunner(load_model(pretrained, dtype, device), self.processor)
        self.device = self.backbone.device
        self._sampling_kwargs: dict[str, Any] = {"num_frames": num_frames, "max_pixels": max_pixels}
        self._ask_kwargs: dict[str, Any] = {"strategy": strategy, "think": think, "max_new_tokens": max_new_tokens}

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Return each request's parsed letter or text. An unparsed completion is scored as incorrect."""
        indices_by_video: dict[Any, list[int]] = {}
        for index, request in enumerate(requests):
            _, _, doc_to_visual, doc_id, task, split = request.args
            visuals = doc_to_visual(self.task_dict[task][split][doc_id])
            if len(visuals) != 1 or not isinstance(visuals[0], str):
                raise ValueError(f"Expected exactly one video path from doc_to_visual for {task=}, {doc_id=}.")
            indices_by_video.setdefault(visuals[0], []).append(index)
        completions = [""] * len(requests)
        for video, indices in tqdm(indices_by_video.items(), desc="Answering", unit="video", disable=self.rank != 0):
            session = VideoSession(self.backbone, self.processor, video, **self._sampling_kwargs)
            for index in indices:
                question, options = parse_task_prompt(requests[index].args[0])
                # Scores must not depend on the model's `generation_config`.
                answer = session.ask(question, options, greedy=True, **self._ask_kwargs).answer
                completions[index] = answer or format_unparsed_completion(options, self._get_target(requests[index]))
        return completions

    def _get_target(self, request: Any) -> object:
        _, _, doc_to_visual, doc_id, task, split = request.args
        try:
            return doc_to_visual.__self__.doc_to_target(self.task_dict[task][split][doc_id])
        except (AttributeError, KeyError):
            return None  # The split has no public answers.

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise NotImplementedError("output_type='loglikelihood' is not supported. Use a 'generate_until' task.")

    def generate_until_multi_round(self, requests: list[Any]) -> Any:
        raise NotImplementedError("output_type='generate_until_multi_round' is not supported. Use 'generate_until'.")
