"""The output of generation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..answers.parser import parse_completion
from ..answers.reasoning import THINK_OPEN_TAG, find_open_block
from ..query.option_lists import LETTERS

_LEADING_LETTER = re.compile(r"\s*\(?([A-Z])(?:[.):\n]|\s*$)")


@dataclass(frozen=True)
class Completion:
    """The tokens and text that the model generated for one prompt."""

    ids: list[int]  # Without the end-of-turn token.
    text: str
    has_eos: bool
    first_log_probs: torch.Tensor  # Of the first token, in float32, before any logits processor.
    cut_off: bool = False  # Whether generation stopped at the token limit.
    starts_in_reasoning: bool = False  # Whether the prompt opened a reasoning block.
    seconds: float = 0.0  # Prefill and decoding time, with shared computation counted in full.

    @property
    def trace(self) -> str:
        """The text, preceded by the reasoning tag if the prompt opened one."""
        return THINK_OPEN_TAG + self.text if self.starts_in_reasoning else self.text

    def is_complete(self, options: Sequence[str], direct: bool) -> bool:
        """Return whether the answer is not truncated. After a `direct` prompt, a leading option letter suffices."""
        if not self.cut_off:
            return True
        match = _LEADING_LETTER.match(self.trace)
        return bool(direct and match and match[1] in LETTERS[: len(options)])

    def parse_answer(self, options: Sequence[str], direct: bool) -> str | None:
        """Return the option letter, or the final text if `options` is empty. Return None if it is unfinished."""
        if not self.is_complete(options, direct) or find_open_block(self.trace):
            return None
        return parse_completion(self.text, options, self.starts_in_reasoning)
