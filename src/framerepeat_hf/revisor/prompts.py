"""The prompt text of each REVISOR pass."""

from collections.abc import Sequence

from ..answers.intervals import TimeInterval
from ..data.questions import Question
from ..query.prompts import DIRECT_ANSWER_INSTRUCTION, GROUNDING_TEMPLATE, append_options, describe_answer_format

PROPOSAL_TEMPLATE = (
    "The video runs from {start:.1f} to {end:.1f} seconds. Think inside <think> </think>. Then name {target} to "
    "watch again, in seconds, as <time_interval>[start, end]</time_interval>."
)
REVIEW_TEMPLATE = "These frames show {segments} again."
REFLECTION_PROMPT = "Check your reasoning."
TRACE_TEMPLATE = "Your reasoning so far:\n{trace}"
ANSWER_TEMPLATE = "Think again inside <rethink> </rethink>, then give {answer} inside <answer> </answer>."
NEXT_ROUND_PROMPT = "If you need another look, give a new <time_interval> instead."


def _format_question(question: Question) -> str:
    text = append_options(question.question, question.options)
    return GROUNDING_TEMPLATE.format(text) if question.is_grounding else text


def format_first_pass_prompt(question: Question, bounds: TimeInterval, max_segments: int) -> str:
    target = "the part" if max_segments == 1 else f"up to {max_segments} parts"
    instruction = PROPOSAL_TEMPLATE.format(start=bounds[0], end=bounds[1], target=target)
    return f"{_format_question(question)}\n{instruction}"


def format_review_prompt(
    question: Question,
    segments: Sequence[TimeInterval],
    trace: str = "",
    is_last: bool = True,
    is_direct: bool = False,
) -> str:
    """Return the text after the review frames. Pass `trace` if the first pass is not in the context."""
    times = " and ".join(f"{start:.1f} to {end:.1f} seconds" for start, end in segments)
    answer = "[start, end] in seconds" if question.is_grounding else describe_answer_format(question.options)
    lines = [
        REVIEW_TEMPLATE.format(segments=times) if segments else REFLECTION_PROMPT,
        _format_question(question),
        trace and TRACE_TEMPLATE.format(trace=trace),
        DIRECT_ANSWER_INSTRUCTION if is_direct else ANSWER_TEMPLATE.format(answer=answer),
        "" if is_last else NEXT_ROUND_PROMPT,
    ]
    return "\n".join(filter(None, lines))
