"""A processor's output and the plans that it was built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers import BatchFeature

from ..generation.tokenized_prompt import find_frame_groups
from ..models import ModelAdapter
from ..plan import Plan


@dataclass(frozen=True)
class TokenSpan:
    """The tokens of one frame or pair in a batch, and the bias that emphasis adds to their attention logits."""

    row: int
    start: int
    stop: int
    bias: float


class PlannedInputs(BatchFeature):
    """The base processor's output. The attributes are not keys, so `model(**inputs)` does not receive them.

    Attributes:
        plans: one plan for each video, in the order of the prompts.
        spans: the frames' token ranges for `emphasize`, if the strategy emphasizes any frame.
        emphasized_plans: replaces `plans` in `emphasize`. Before that, no element of `plans` has `emphasis`.
    """

    plans: Sequence[Plan] = ()
    spans: list[TokenSpan] | None = None
    emphasized_plans: Sequence[Plan] = ()

    @classmethod
    def from_batch_feature(cls, inputs: BatchFeature, plans: list[Plan]) -> Self:
        planned_inputs = cls()
        planned_inputs.__dict__.update(inputs.__dict__, plans=plans)
        return planned_inputs

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)


def find_token_spans(adapter: ModelAdapter, rows: Sequence[Sequence[int]], plans: Sequence[Plan]) -> list[TokenSpan]:
    input_ids = [torch.as_tensor(row) for row in rows]
    row_offsets = torch.tensor([0, *map(len, input_ids)]).cumsum(0)
    spans = []
    for group in find_frame_groups(adapter, torch.cat(input_ids), tuple(plans)):
        row_index = int(torch.searchsorted(row_offsets, group.start, right=True)) - 1
        offset = int(row_offsets[row_index])
        spans.append(TokenSpan(row_index, group.start - offset, group.stop - offset, group.log_emphasis))
    return spans
