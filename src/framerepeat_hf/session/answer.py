"""The result type of `VideoSession`."""

from dataclasses import dataclass, field

from ..answers.intervals import TimeInterval
from ..plan import Plan
from ..revisor.inference import RevisorResult


@dataclass
class Answer:
    """
    Attributes:
        answer: a letter if the question has options, else the text. None if the completion could not be parsed.
        reply: the full completion, including any reasoning.
        repeated_timestamps: the timestamps of the repeated or emphasized frames, in seconds.
        timestamps: the timestamps of the input frames without repeats, in seconds.
        scores: the scores of those frames.
        log_prob: the log probability of the correct answer, if the question has one and `think` is false.
        segment: the interval that REVISOR reviewed, or the answer to a grounding question.
        seconds: the time that this answer would take alone. Shared work counts in full for each answer.
        plan: the frames and the reason for their selection. REVISOR sets `revisor` instead.
        added_timestamps: the timestamps of the frames that `auto` added for the question, in seconds.
        cut_off: whether the completion was truncated at its token limit. No answer is parsed in that case.
    """

    answer: str | None = None
    reply: str = ""
    repeated_timestamps: list[float] = field(default_factory=list)
    timestamps: list[float] = field(default_factory=list)
    scores: list[float] | None = None
    log_prob: float | None = None
    segment: TimeInterval | None = None
    prompt_tokens: int = 0
    new_tokens: int = 0
    seconds: float = 0.0
    revisor: RevisorResult | None = None
    plan: Plan | None = None
    cut_off: bool = False
    added_timestamps: list[float] = field(default_factory=list)
