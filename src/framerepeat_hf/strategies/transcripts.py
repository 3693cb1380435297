"""A video's cues, and the excerpt of them that fits in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ..data.subtitles import Cue, format_cue, quoted_cues
from ..models.escaping import ZERO_WIDTH_SPACE
from ..plan import Plan
from ..query.parser import Query
from ..query.speech_topics import extract_topic
from ..scoring import ScorerConfig
from ..speech.similarity import score_cues
from .ranking import rank_indices

HEADING_TOKENS = 16
NO_SPEECH_NOTE = "No speech was found to transcribe."


@dataclass(frozen=True)
class Transcript:
    """All of a video's `cues`, and the `prompt_cues` among them that the model receives."""

    cues: tuple[Cue, ...] = ()
    prompt_cues: tuple[Cue, ...] = ()
    note: str = ""  # a sentence for `Plan.reason`

    def replace_prompt_cues(self, prompt_cues: Sequence[Cue]) -> "Transcript":
        note = self.note
        if len(prompt_cues) < len(self.cues):
            note = f"The transcript is too long: the prompt has {len(prompt_cues):,} of {len(self.cues):,} cues"
            note += ", the most relevant ones and a uniform sample." if prompt_cues else "."
        return Transcript(self.cues, tuple(prompt_cues), note)

    def match_rendered_text(self, text: str) -> "Transcript":
        """Return a copy whose `prompt_cues` are those that the rendered prompt `text` contains."""
        lines = set(text.replace(ZERO_WIDTH_SPACE, "").split("\n")) if self.cues else set()
        prompt_cues = [cue for cue in self.cues if format_cue(cue).replace(ZERO_WIDTH_SPACE, "") in lines]
        return self.replace_prompt_cues(prompt_cues) if prompt_cues else replace(self, prompt_cues=())

    def annotate_plan(self, plan: Plan) -> Plan:
        if not (self.prompt_cues or self.note):
            return plan
        reason = plan.reason.removesuffix(plan.subtitle_note).rstrip()
        return replace(plan, cues=self.prompt_cues, subtitle_note=self.note).replace_reason(reason)


def select_excerpt(
    cues: Sequence[Cue], token_counts: Sequence[int], query: Query, max_tokens: int, config: ScorerConfig | None
) -> list[Cue]:
    """Return the cues that fit in `max_tokens`, in time order.

    Quoted cues come first. The most similar ones then alternate with a uniform sample, which a summary needs.
    """
    quoted = set(quoted_cues(query.question, cues))
    scores = score_cues(extract_topic(" ".join([query.question, *query.options])), cues, config)
    # In bit-reversed order, every prefix is uniformly spaced.
    uniform_order = sorted(range(len(cues)), key=lambda index: f"{index:032b}"[::-1])
    similarity_order = rank_indices(scores) if scores.any() else uniform_order
    indices_by_priority = chain(
        (index for index, cue in enumerate(cues) if cue in quoted),
        chain.from_iterable(zip(similarity_order, uniform_order, strict=True)),
    )
    selected, free_tokens = [], max_tokens - HEADING_TOKENS
    for index in dict.fromkeys(indices_by_priority):
        if token_counts[index] <= free_tokens:
            selected.append(index)
            free_tokens -= token_counts[index]
    return [cues[index] for index in sorted(selected)]
