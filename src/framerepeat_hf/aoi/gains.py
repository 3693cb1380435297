"""Repeat gains: the change in the answer's log-probability when one frame is repeated (equations 7-9)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedModel, ProcessorMixin

from ..data.questions import Question
from ..data.subtitles import add_subtitles
from ..generation import CachedModelRunner, Prompt
from ..generation.tokenized_prompt import TokenizedPrompt
from ..models import ModelAdapter
from ..models.messages import Conversation, Part, get_video_parts, is_video, map_parts, normalize_conversations
from ..plan import Plan
from ..processing import FrameRepeatProcessor, ensure_frame_repeat_processor
from ..processing.arguments import insert_subtitle_parts
from ..query.prompts import format_question_prompt
from ..strategies.ranking import build_repeat_order, get_repeat_group_size
from .local_gains import measure_local_gains, supports_local_gains

GAIN_METHODS = ("exact", "local", "gradient")
ANNOTATED = "annotated"  # a method for training only: the gain is 1 inside a question's spans, and 0 outside


def format_prompt_text(question: Question) -> str:
    return format_question_prompt(add_subtitles(question).question, question.options)


@dataclass(frozen=True)
class GainRequest:
    plan: Plan  # Without repeats.
    build_prompt: Callable[[Plan], Prompt]  # Called with each reordering of `plan`.
    answer: Sequence[int]
    candidates: Sequence[int]

    @classmethod
    def from_question(
        cls, backbone: CachedModelRunner, plan: Plan, question: Question, candidates: Sequence[int] | None = None
    ) -> "GainRequest":
        """Build the request for `question.answer`, with the direct prompt that evaluation uses."""
        builder, text = backbone.prompt_builder, format_prompt_text(question)
        return cls(
            plan,
            lambda plan: builder.build_question_prompt(plan, text, bool(question.options)),
            builder.encode_answer(str(question.answer)),
            range(len(plan.video)) if candidates is None else candidates,
        )


def check_gain_method(method: str, valid_methods: Sequence[str] = GAIN_METHODS) -> None:
    if method not in valid_methods:
        raise ValueError(f"The gain method must be one of {', '.join(valid_methods)}, not {method!r}.")


def resolve_gain_method(adapter: ModelAdapter, method: str | None, repeat_unit: str | None) -> str:
    """Return `method`. The default is "local", or "exact" if `repeat_unit` splits the model's pairs."""
    return method or ("exact" if repeat_unit == "frame" and adapter.frames_per_unit > 1 else "local")


def resolve_repeat_unit(method: str, repeat_unit: str | None) -> str:
    return repeat_unit or ("pair" if method == "local" else "frame")


def get_gain_group_size(adapter: ModelAdapter, method: str, repeat_unit: str | None) -> int:
    """Return how many frames are repeated together."""
    group_size = get_repeat_group_size(adapter, resolve_repeat_unit(method, repeat_unit))
    if method == "local" and group_size != adapter.frames_per_unit:
        raise ValueError(
            f"Local gains on {adapter.name} require repeat_unit='pair', got {repeat_unit!r}, because one repeated "
            "frame changes all later pairs."
        )
    return group_size


def measure_gains(
    backbone: CachedModelRunner, requests: Sequence[GainRequest], method: str, repeat_unit: str | None = None
) -> list[torch.Tensor]:
    """Return each request's gains, with shape (candidates,). Requests for one video share their prefixes."""
    check_gain_method(method)
    group_size = get_gain_group_size(backbone.adapter, method, repeat_unit)
    if method == "gradient":
        return [_estimate_gains(backbone, request, group_size) for request in requests]
    if method == "local" and supports_local_gains(backbone):
        return _measure_local_requests(backbone, requests, group_size)
    # (request index, index of the repeated group) -> prompt. The baseline has no repeated group.
    prompts: dict[tuple[int, int | None], Prompt] = {}
    for index, request in enumerate(requests):
        for group_index in [None, *{candidate // group_size for candidate in request.candidates}]:
            repeated = [] if group_index is None else [group_index * group_size]
            order = build_repeat_order(len(request.plan.video), repeated, group_size)
            prompts[index, group_index] = request.build_prompt(replace(request.plan, order=order))
    jobs, log_probs = list(prompts), {}
    for job_index in backbone.iterate_in_prefix_order(
        [backbone.tokenize_prompt(prompt) for prompt in prompts.values()]
    ):
        job = jobs[job_index]
        log_probs[job] = backbone.compute_log_prob(prompts[job], requests[job[0]].answer)
    return [
        torch.tensor([log_probs[index, frame // group_size] - log_probs[index, None] for frame in request.candidates])
        for index, request in enumerate(requests)
    ]


def _measure_local_requests(
    backbone: CachedModelRunner, requests: Sequence[GainRequest], group_size: int
) -> list[torch.Tensor]:
    def tokenize_with_repeat(request: GainRequest, group_index: int) -> TokenizedPrompt:
        order = build_repeat_order(len(request.plan.video), [group_index * group_size], group_size)
        return backbone.tokenize_prompt(request.build_prompt(replace(request.plan, order=order)))

    baselines = [
        backbone.tokenize_prompt(request.build_prompt(request.plan) + request.answer[:-1]) for request in requests
    ]
    indices_by_video: dict[bytes, list[int]] = defaultdict(list)
    for index, baseline in enumerate(baselines):
        indices_by_video[baseline.hashes[: baseline.text_start].tobytes()].append(index)
    gains: dict[int, dict[int, float]] = {}
    for indices in indices_by_video.values():
        results = measure_local_gains(
            backbone,
            [baselines[index] for index in indices],
            [requests[index].answer for index in indices],
            [{frame // group_size for frame in requests[index].candidates} for index in indices],
            partial(tokenize_with_repeat, requests[indices[0]]),
        )
        gains.update(zip(indices, results, strict=True))
    return [
        torch.tensor([gains[index][frame // group_size] for frame in request.candidates])
        for index, request in enumerate(requests)
    ]


def _estimate_gains(backbone: CachedModelRunner, request: GainRequest, group_size: int) -> torch.Tensor:
    """Return first-order gains: a repeat scales a frame group's attention by 1 + the fraction that is repeated."""
    gradient = backbone.compute_bias_gradient(request.build_prompt(request.plan), request.answer)
    unit_size = backbone.adapter.frames_per_unit
    return gradient[[frame // unit_size for frame in request.candidates]] * math.log(1 + group_size / unit_size)


def repeat_gains(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    messages: Conversation | Sequence[Conversation],
    answer: str | Sequence[str],
    candidates: Sequence[int] | torch.Tensor | None = None,
    method: str = "exact",
    repeat_unit: str | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """Compute how much repeating each frame increases the log-probability of `answer`.

    Args:
        model: a supported VLM.
        processor: its processor. Gains are measured on uniformly sampled frames, regardless of its strategy.
        messages: a conversation with one video, or a list of them. Those with the same video share computation.
        answer: per conversation, the text to score after the generation prompt and any reasoning block it opens.
        candidates: indices into the sampled frames. None measures all frames.
        method: "exact" for equations 7-9, "local" to reuse the keys and values of the frames after a repeat, or
            "gradient" to estimate all gains with one backward pass.
        repeat_unit: "frame" or "pair". Defaults to the processor's setting, or "frame" ("pair" for "local").

    Returns:
        A float32 tensor with one gain per candidate, or a list of such tensors for a list of conversations.
    """
    check_gain_method(method)
    conversations, is_batch = normalize_conversations(messages)
    answers = [answer] if isinstance(answer, str) else list(answer)
    if len(answers) != len(conversations) or not all(answers):
        raise ValueError(f"Expected {len(conversations)} non-empty answer(s), one per conversation, got {answer=}.")
    planner = ensure_frame_repeat_processor(processor)
    backbone = CachedModelRunner(model, processor)

    def build_prompt(conversation: Conversation, plan: Plan) -> Prompt:
        video_part = {"type": "video", "video": plan}
        conversation = insert_subtitle_parts(processor, conversation, [plan])
        conversation = map_parts(conversation, lambda part: video_part if is_video(part) else part)
        return backbone.prompt_builder.build_direct_prompt(conversation, False)

    plan_cache: list[tuple[Part, Plan]] = []
    requests = []
    for conversation, text in zip(conversations, answers, strict=True):
        plan = _get_video_plan(planner, conversation, plan_cache)
        indices = range(len(plan.video)) if candidates is None else list(map(int, candidates))
        if invalid := [index for index in indices if not 0 <= index < len(plan.video)]:
            raise ValueError(f"candidates must be frame indices in [0, {len(plan.video)}), got {invalid[0]}.")
        answer_ids = backbone.prompt_builder.encode(text)
        requests.append(GainRequest(plan, partial(build_prompt, conversation), answer_ids, indices))
    gains = measure_gains(backbone, requests, method, repeat_unit or planner.settings.repeat_unit)
    return gains if is_batch else gains[0]


def _get_video_plan(processor: FrameRepeatProcessor, messages: Conversation, cache: list[tuple[Part, Plan]]) -> Plan:
    parts = get_video_parts(messages)
    if len(parts) != 1:
        raise ValueError(f"repeat_gains expects one video per conversation in messages, got {len(parts)}.")
    identity = {key: value if isinstance(value, str | int | float) else id(value) for key, value in parts[0].items()}
    plan = next((plan for cached_identity, plan in cache if cached_identity == identity), None)
    if plan is None:
        (plan,) = processor.plan_messages(messages, "none")
        cache.append((identity, plan))
    return plan
