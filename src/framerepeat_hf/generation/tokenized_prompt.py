"""The token ranges of a prompt's frames, and the token hashes that identify a cached prefix."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from transformers import PreTrainedModel

from ..models import ModelAdapter
from ..plan import AppendedFrames, Plan
from ..utils.storage import hash_values
from .prompt import Prompt

TIME_SHIFT_BITS = 32  # More than any token id has.


@dataclass(frozen=True)
class FrameGroup:
    """A frame or frame pair that the vision tower encodes independently, and its token range `start:stop`."""

    plan: Plan
    frames: list[int]
    start: int
    stop: int
    cache_key: str

    @property
    def log_emphasis(self) -> float:
        """The attention bias. The frames of a pair share their tokens, so the larger emphasis applies."""
        emphasis = self.plan.emphasis
        return math.log(max(emphasis[frame_index] for frame_index in self.frames)) if emphasis else 0.0


def find_frame_groups(adapter: ModelAdapter, ids: torch.Tensor, plans: tuple[Plan, ...]) -> list[FrameGroup]:
    is_placeholder = ids == adapter.placeholder_id
    if any(isinstance(plan, AppendedFrames) for plan in plans):
        is_placeholder |= ids == adapter.processor.image_token_id
    placeholder_indices = is_placeholder.nonzero()[:, 0].tolist()
    groups, offset = [], 0
    for plan in plans:
        size = adapter.get_plan_input_size(plan)
        token_count = adapter.count_unit_tokens(size)
        preprocessing_key = hash_values(size, dict(plan.processor_kwargs))
        for frame_indices in adapter.get_unit_frame_indices(plan):
            cache_key = hash_values(preprocessing_key, [plan.video.digests[index] for index in frame_indices])
            start = placeholder_indices[offset]
            groups.append(FrameGroup(plan, frame_indices, start, start + token_count, cache_key))
            offset += token_count
    return groups


def _truncate_hash(hex_digest: str) -> int:
    """Return the first 60 bits of `hex_digest`, which fit in an int64."""
    return int(hex_digest[:15], 16)


class TokenizedPrompt:
    """A prompt's token ids, position ids and frame groups."""

    def __init__(self, model: PreTrainedModel, adapter: ModelAdapter, prompt: Prompt) -> None:
        self.ids = torch.tensor(prompt.ids)
        self.frame_groups = find_frame_groups(adapter, self.ids, prompt.plans)
        self.position_ids = adapter.compute_position_ids(model, self.ids, prompt.plans)
        self.text_start = self.frame_groups[-1].stop if self.frame_groups else 0

    def __len__(self) -> int:
        return len(self.ids)

    def expand_group_values(self, values: torch.Tensor) -> torch.Tensor:
        """Expand one value per frame group to one value per token. Text tokens get zero."""
        value_indices = torch.zeros(len(self), dtype=torch.long)
        for index, group in enumerate(self.frame_groups, 1):
            value_indices[group.start : group.stop] = index
        return torch.cat([values.new_zeros(1), values])[value_indices]

    @cached_property
    def bias(self) -> torch.Tensor | None:
        values = torch.tensor([group.log_emphasis for group in self.frame_groups])
        return self.expand_group_values(values) if values.any() else None

    @cached_property
    def hashes(self) -> np.ndarray:
        """One int64 per token. Two prompts can share the cache of the prefix in which these are equal."""
        hashes = self.ids.numpy().copy()
        for group in self.frame_groups:
            hashes[group.start : group.stop] = _truncate_hash(group.cache_key)
        if self.bias is not None:
            hashes[self.text_start] ^= _truncate_hash(hash_values([group.log_emphasis for group in self.frame_groups]))
        # On Qwen2.5-VL, identical tokens can have different temporal position ids.
        temporal_ids = self.position_ids.reshape(-1, len(self))[0].numpy()
        return hashes ^ (temporal_ids << TIME_SHIFT_BITS)

    def append_token(self, token_id: int) -> None:
        position_id = self.position_ids[..., -1:] + 1
        self.hashes = np.append(self.hashes, token_id ^ (int(position_id.flatten()[0]) << TIME_SHIFT_BITS))
        self.ids = torch.cat([self.ids, torch.tensor([token_id])])
        self.position_ids = torch.cat([self.position_ids, position_id], dim=-1)
