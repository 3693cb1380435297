"""`RevisorTrainer`: GRPO on REVISOR's two-turn rollouts."""

import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

from ..answers.intervals import compute_iou
from ..data.loading import QuestionSource, load_questions
from ..data.questions import Question, validate_questions
from ..data.subtitles import add_subtitles
from ..data.video_keys import validate_revisor_keys
from ..generation import Prompt
from ..generation.decoding import TokenSampler
from ..generation.loading import load_model_strict, resolve_dtype
from ..models.base_processor import unwrap_processor
from ..runs.checkpoints import CheckpointResumeMixin
from ..runs.runner import DecodeFailureTracker
from ..runs.sharding import validate_no_sharding
from ..strategies.request import get_sampling_config
from ..utils.runtime import set_worker_start_method
from ..video.frames import VideoError
from .config import RevisorConfig
from .inference import Revisor, RevisorResult
from .rewards import compute_group_rewards

# isort: split
# Importing `.config` has checked that the extra is installed.
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOTrainer

REWARD_NAMES = ("answer", "sufficiency", "format")
# Experts are stacked in parameters, which `target_modules` does not reach.
EXPERT_WEIGHTS = ("experts.gate_up_proj", "experts.down_proj")


def language_lora(rank: int) -> LoraConfig:
    """Return a LoRA for the language model's attention, linear attention, feed-forward and expert projections."""
    # The indexer of sparse attention only selects tokens, so it gets no gradient.
    modules = r".*\.(language_model|text_model)\.(?!.*\.indexer\.).*\.(\w+_proj|in_proj_\w+)"
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules, target_parameters=list(EXPERT_WEIGHTS))


def _drop_absent_expert_targets(config: object, model: PreTrainedModel) -> object:
    """Remove the expert targets for a dense model, because PEFT warns about targets without a match."""
    if not isinstance(config, LoraConfig) or config.target_parameters != list(EXPERT_WEIGHTS):
        return config
    has_experts = any(name.endswith(EXPERT_WEIGHTS) for name, _ in model.named_parameters())
    return config if has_experts else replace(config, target_parameters=None)


def _check_batch_size(mode: str, batch_size: int, num_generations: int) -> None:
    if batch_size % num_generations:
        raise ValueError(f"The per-process {mode} {batch_size=} must be a multiple of {num_generations=}.")


@dataclass
class Rollout:
    question: Question
    result: RevisorResult
    rewards: dict[str, float]

    def compute_total_reward(self, weights: list[float]) -> float:
        return sum(weight * self.rewards[name] for weight, name in zip(weights, REWARD_NAMES, strict=True))


def _make_reward_function(name: str) -> Callable[..., list[float]]:
    # Rewards are computed during the rollout, because resampling a group depends on them.
    def get_rewards(rollout: list[Rollout], **_: object) -> list[float]:
        return [row.rewards[name] for row in rollout]

    get_rewards.__name__ = name
    return get_rewards


class RevisorTrainer(CheckpointResumeMixin, GRPOTrainer):
    """Trains a VLM to predict the segment to review. The vision tower stays frozen.

    Args:
        model: a supported VLM, or its name.
        train_dataset, eval_dataset: any input or result of `load_questions`.
        processing_class: the model's processor. A `FrameRepeatProcessor` repeats frames in both passes.
        kwargs: passed to `GRPOTrainer`, such as `peft_config`.
    """

    def __init__(
        self,
        model: PreTrainedModel | str,
        args: RevisorConfig | None = None,
        train_dataset: QuestionSource | None = None,
        eval_dataset: QuestionSource | None = None,
        processing_class: ProcessorMixin | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or RevisorConfig("revisor")
        validate_no_sharding(args, "RevisorTrainer")
        set_worker_start_method(args)
        if train_dataset is None:
            raise ValueError("RevisorTrainer requires train_dataset, got None.")
        train_questions = load_questions(train_dataset)
        self.questions = train_questions + ([] if eval_dataset is None else load_questions(eval_dataset))
        self._train_count = train_count = len(train_questions)
        validate_revisor_keys(self.questions)
        validate_questions(self.questions)
        self.failures = DecodeFailureTracker(self.questions, args.max_failure_rate)
        _check_batch_size("training", args.generation_batch_size // args.world_size, args.num_generations)
        if eval_dataset is not None:
            eval_group_size = args.num_generations_eval or args.num_generations
            _check_batch_size("evaluation", args.per_device_eval_batch_size, eval_group_size)
        if isinstance(model, str):
            model_kwargs = {"dtype": resolve_dtype("auto"), **(args.model_init_kwargs or {})}
            model = load_model_strict(AutoModelForImageTextToText, model, **model_kwargs)
            args.model_init_kwargs = None
        processor = processing_class or AutoProcessor.from_pretrained(model.name_or_path)
        kwargs["peft_config"] = _drop_absent_expert_targets(kwargs.get("peft_config"), model)
        indices = [str(index) for index in range(len(self.questions))]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rollout_func.*")
            super().__init__(
                model,
                reward_funcs=[_make_reward_function(name) for name in REWARD_NAMES],
                args=args,
                train_dataset=Dataset.from_dict({"prompt": indices[:train_count]}),
                eval_dataset=None if eval_dataset is None else Dataset.from_dict({"prompt": indices[train_count:]}),
                processing_class=unwrap_processor(processor),
                rollout_func=lambda prompts, _: self._generate_rollout_batch(prompts),
                **kwargs,
            )
        self.revisor = Revisor(self.model, processor, args.revisor_settings)
        # Cached vision features stay valid because only the language model is trained.
        policy = self.revisor.backbone.model
        language_modules = torch.nn.ModuleList([policy.get_decoder(), policy.get_output_embeddings()])
        trainable_ids = set(map(id, language_modules.parameters()))
        for weight in policy.parameters():
            weight.requires_grad_(weight.requires_grad and id(weight) in trainable_ids)

    def sample_rollouts(self, question: Question, count: int, seed: int) -> list[Rollout]:
        """Return `count` rollouts with their rewards, generated by the same code as `Revisor.answer`."""
        revisor = self.revisor
        frames = revisor.open_video(question.video, get_sampling_config(question, max_pixels=self.args.max_pixels))
        question = add_subtitles(question)
        samplers = TokenSampler(revisor.backbone, self.args.temperature, seed).spawn_samplers(count)
        results = revisor.generate_rollouts(frames, question, samplers)
        rewards = compute_group_rewards(revisor.backbone, frames, question, results, self.args.sufficiency_weight != 0)
        return [Rollout(question, *pair) for pair in zip(results, rewards, strict=True)]

    def _sample_informative_group(self, question_index: int, count: int, rng: random.Random) -> list[Rollout]:
        """Apply DAPO's dynamic sampling: replace a group with equal rewards, at most `max_refills` times."""
        is_training = self.model.training
        indices = range(self._train_count) if is_training else range(self._train_count, len(self.questions))
        refill_count = 0
        while True:
            try:
                group = self.sample_rollouts(self.questions[question_index], count, rng.getrandbits(32))
            except VideoError as error:
                self.failures.record_failure(error, self.questions[question_index])
                if len(self.failures.messages) >= len(indices):
                    raise
            else:
                totals = {round(rollout.compute_total_reward(self.args.reward_weights), 6) for rollout in group}
                if len(totals) > 1 or not is_training or refill_count >= self.args.max_refills:
                    self._log_metric("refills", refill_count)
                    return group
                refill_count += 1
            question_index = rng.choice(indices)

    def _generate_rollout_batch(self, prompts: list[str]) -> dict[str, Any]:
        count = self.num_generations if self.model.training else self.num_generations_eval
        rng = random.Random(f"{self.args.seed}-{self._step}-{self.accelerator.process_index}-{prompts}")
        groups = [self._sample_informative_group(int(index), count, rng) for index in prompts[::count]]
        rollouts = [rollout for group in groups for rollout in group]
        self.revisor.backbone.prefix_cache.clear()
        for rollout in rollouts:
            self._log_metric("cut_off", float(rollout.result.cut_off))
            if rollout.question.spans:
                self._log_metric("segment_iou", compute_iou(rollout.result.segment, rollout.question.spans))
        transcripts = [rollout.result.transcript for rollout in rollouts]
        return {
            "prompt_ids": [list(row.prompt.ids[: -len(row.generated)]) for row in transcripts],
            "completion_ids": [list(row.prompt.ids[-len(row.generated) :]) for row in transcripts],
            "env_mask": [list(map(int, row.generated)) for row in transcripts],
            "logprobs": None,
            "rollout": rollouts,
        }

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        # TRL passes each row's "images" to the loss, so that field carries the transcript and the plans of all passes.
        *outputs, extra, _ = super()._generate(prompts)
        return *outputs, extra, [rollout.result.transcript.prompt for rollout in extra["rollout"]]

    def _get_image_inputs(self, images: list[Prompt], input_ids: torch.Tensor) -> dict[str, Any]:
        backbone = self.revisor.backbone
        prompts = [backbone.tokenize_prompt(prompt) for prompt in images]
        rows = []
        for tokens, ids in zip(prompts, input_ids, strict=True):
            left_padding = int((ids == tokens.ids[0]).int().argmax())
            rows.append(pad(tokens.position_ids, (left_padding, len(ids) - left_padding - len(tokens))))
        position_ids = torch.cat(rows, dim=-2).to(input_ids.device)
        return {"position_ids": position_ids, "use_cache": False, **backbone.build_vision_inputs(prompts)}

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        output = super().train(resume_from_checkpoint, **kwargs)
        self.failures.log_failures()
        return output
