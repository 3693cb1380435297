"""The decoupled reward: separate terms for the final answer and for the reviewed segment."""

from collections.abc import Sequence

from ..answers.intervals import TimeInterval, compute_iou
from ..data.questions import Question
from ..generation import CachedModelRunner
from ..generation.decoding import (
    MAX_CHOICE_TOKENS,
    GenerationRequest,
    GenerationTask,
    TokenSampler,
    run_generation_tasks,
)
from ..query.prompts import format_question_prompt
from ..strategies.conversation import build_query
from .frame_sampler import RevisorFrameSampler
from .inference import RevisorResult


def answer_reward(question: Question, result: RevisorResult) -> float:
    """Return 1 for a correct final answer and 0 otherwise, or the answer's IoU for a grounding question."""
    if question.is_grounding:
        return compute_iou(result.span, question.spans)
    return float(question.is_correct(result.answer))


def sufficiency_reward(
    backbone: CachedModelRunner, frames: RevisorFrameSampler, question: Question, segments: Sequence[TimeInterval]
) -> float:
    """Return 1 if the greedy answer from `segments` alone is correct, or the first segment's IoU for grounding."""
    return run_generation_tasks([_compute_sufficiency(backbone, frames, question, segments)])[0]


def _compute_sufficiency(
    backbone: CachedModelRunner, frames: RevisorFrameSampler, question: Question, segments: Sequence[TimeInterval]
) -> GenerationTask[float]:
    if not segments:
        return 0.0
    if question.is_grounding:
        return compute_iou(segments[0], question.spans)
    plans = [frames.build_plan(request, build_query(question)) for request in frames.get_dense_requests(segments)]
    text = format_question_prompt(question.question, question.options)
    prompt = backbone.prompt_builder.build_question_prompt(plans, text, bool(question.options))
    completion = yield GenerationRequest(TokenSampler(backbone), prompt, MAX_CHOICE_TOKENS, ["</answer>"])
    return float(question.is_correct(completion.parse_answer(question.options, direct=True)))


def format_reward(result: RevisorResult) -> float:
    return 0.0 if result.kept_format else -1.0


def compute_group_rewards(
    backbone: CachedModelRunner,
    frames: RevisorFrameSampler,
    question: Question,
    results: Sequence[RevisorResult],
    check_sufficiency: bool = True,
) -> list[dict[str, float]]:
    """Return the three rewards of each rollout of `question`. Identical segments are evaluated once."""
    unique_segments = dict.fromkeys(tuple(result.segments) for result in results if check_sufficiency)
    tasks = [_compute_sufficiency(backbone, frames, question, segments) for segments in unique_segments]
    sufficiency = dict(zip(unique_segments, run_generation_tasks(tasks), strict=True))
    return [
        {
            "answer": answer_reward(question, result),
            "sufficiency": sufficiency.get(tuple(result.segments), 0.0),
            "format": format_reward(result),
        }
        for result in results
    ]
