"""A tokenized conversation that distinguishes generated tokens from inserted ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ..answers.intervals import INTERVAL_CLOSE_TAG, INTERVAL_OPEN_TAG, TimeInterval, find_intervals, format_intervals
from ..answers.parser import parse_completion
from ..answers.reasoning import THINK_OPEN_TAG, find_open_block, remove_reasoning
from ..generation import Prompt
from ..generation.decoding import GenerationRequest, GenerationTask, TokenSampler
from ..query.option_lists import LETTERS

MAX_TIME_CHOICES = 200


@dataclass(frozen=True)
class Transcript:
    sampler: TokenSampler
    prompt: Prompt
    generated: tuple[bool, ...] = ()  # Per token after the first prompt: whether it was sampled without constraints.
    turn: str = ""  # The current assistant turn, including a reasoning tag that its prompt opened.
    has_eos: bool = False  # Whether the model ended that turn.
    cut_off: bool = False  # Whether the last completion was truncated.
    seconds: float = 0.0  # The model time up to and including the last completion.

    @classmethod
    def from_prompt(cls, sampler: TokenSampler, prompt: Prompt) -> Self:
        has_open_reasoning = sampler.backbone.prompt_builder.has_open_reasoning(prompt)
        return cls(sampler, prompt, turn=THINK_OPEN_TAG if has_open_reasoning else "")

    @property
    def final_text(self) -> str:
        """The current turn without its reasoning, or "" if it was truncated."""
        return "" if self.cut_off else remove_reasoning(self.turn)

    def parse_answer(self, options: Sequence[str]) -> str | None:
        return None if self.cut_off or find_open_block(self.turn) else parse_completion(self.turn, options)

    def parse_intervals(self) -> list[TimeInterval]:
        """Return the intervals in `final_text`, or else those in the reasoning."""
        return [] if self.cut_off else find_intervals(self.final_text) or find_intervals(self.turn)

    def _append_tokens(self, tokens: Prompt | Sequence[int], is_generated: bool, **changes: Any) -> Self:
        generated = self.generated + (is_generated,) * len(tokens)
        return replace(self, prompt=self.prompt + tokens, generated=generated, **changes)

    def generate_text(
        self, max_new_tokens: int, stop_strings: Sequence[str], direct_options: Sequence[str] = ()
    ) -> GenerationTask[Self]:
        """Append a completion. `direct_options` are the answer choices if the prompt asks only for a letter."""
        completion = yield GenerationRequest(self.sampler, self.prompt, max_new_tokens, stop_strings)
        cut_off = not completion.is_complete(direct_options, direct=bool(direct_options))
        extended = self._append_tokens(completion.ids, True, turn=self.turn + completion.text)
        return replace(extended, has_eos=completion.has_eos, cut_off=cut_off, seconds=completion.seconds)

    def append_text(self, text: str) -> Self:
        ids = self.sampler.backbone.prompt_builder.encode(text)
        return self._append_tokens(ids, False, turn=self.turn + text, has_eos=False)

    def close_reasoning(self) -> Self:
        """Close an open reasoning block, because tags inside one are not parsed."""
        tag_name = find_open_block(self.turn)
        return self.append_text(f"\n</{tag_name}>\n\n") if tag_name else self

    def replace_intervals(self, segments: Sequence[TimeInterval]) -> Self:
        """Replace the first pass's predicted intervals with `segments`, which they would contradict."""
        transcript = self
        prefix, tag, _ = self.turn.rpartition(INTERVAL_OPEN_TAG)
        if tag and not find_open_block(prefix):
            first_prompt = replace(self.prompt, ids=self.prompt.ids[: -len(self.generated)])
            empty = replace(self.from_prompt(self.sampler, first_prompt), cut_off=self.cut_off, seconds=self.seconds)
            transcript = empty.append_text(prefix.removeprefix(empty.turn))
        return transcript.close_reasoning().append_text(format_intervals(segments)) if segments else transcript

    def end_turn(self) -> Self:
        """Append the end-of-turn token, which counts as generated if the model ended the turn."""
        return self._append_tokens([self.sampler.backbone.prompt_builder.end_of_turn_id], self.has_eos)

    def append_turn(self, prompt: Prompt) -> Self:
        """End the current turn and append `prompt`, without its leading end-of-turn token."""
        ended, turn = self.close_reasoning().end_turn(), self.from_prompt(self.sampler, prompt).turn
        tokens = Prompt(prompt.ids[1:], prompt.plans)
        return ended._append_tokens(tokens, False, turn=turn, has_eos=False, cut_off=False)

    def _append_choice(self, texts: Sequence[str]) -> tuple[Self, int]:
        index = self.sampler.select_continuation(self.prompt, texts)
        return self.append_text(texts[index]), index

    def force_interval(self, bounds: TimeInterval, min_seconds: float) -> tuple[Self, TimeInterval]:
        """Decode a start and an end, constrained to whole seconds that form a valid interval."""
        min_start, max_end = math.floor(bounds[0]), math.ceil(bounds[1])
        step = max(1, math.ceil((max_end - min_start) / MAX_TIME_CHOICES))
        starts = range(min_start, max(min_start, math.floor(bounds[1] - min_seconds)) + 1, step)
        transcript = self.close_reasoning().append_text(f"{INTERVAL_OPEN_TAG}[")
        transcript, start_index = transcript._append_choice([f"{start}," for start in starts])
        ends = range(min(max_end, math.ceil(starts[start_index] + min_seconds)), max_end + 1, step)
        transcript, end_index = transcript._append_choice([f" {end}]" for end in ends])
        return transcript.append_text(INTERVAL_CLOSE_TAG), (float(starts[start_index]), float(ends[end_index]))

    def force_answer(self, option_count: int, max_new_tokens: int) -> GenerationTask[tuple[Self, str | None]]:
        """Decode an answer, constrained to the option letters if `option_count` is positive."""
        transcript = self.close_reasoning()
        if not option_count:
            transcript = yield from transcript.append_text("<answer>").generate_text(max_new_tokens, ["</answer>"])
            return transcript, transcript.final_text.rpartition("<answer>")[2].partition("</answer>")[
                0
            ].strip() or None
        answer_prefix = self.sampler.backbone.adapter.answer_prefix
        prefix, separator, suffix = (answer_prefix, " ", "") if answer_prefix else ("<answer>", "", "</answer>")
        choices = [separator + letter for letter in LETTERS[:option_count]]
        transcript, index = transcript.append_text(prefix)._append_choice(choices)
        return transcript.append_text(suffix), LETTERS[index]
