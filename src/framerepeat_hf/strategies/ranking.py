"""Top-k selection, repeat orders and attention weights from scores."""

import math
from collections.abc import Sequence

import torch

from ..models import ModelAdapter
from ..utils.validation import validate_repeat_unit

FRAMES_PER_REPEAT = 16
# The inverse temperature of soft emphasis on z-scores. Tuned on the needle suite's training photos.
SOFT_EMPHASIS_SCALE = 1.5


def get_default_repeat_count(frame_count: int, frames_per_unit: int) -> int:
    """Return the paper's N/16, at least 1, rounded up to whole units."""
    return math.ceil(max(1, frame_count // FRAMES_PER_REPEAT) / frames_per_unit) * frames_per_unit


def get_repeat_group_size(adapter: ModelAdapter, repeat_unit: str | None) -> int:
    """Return the number of consecutive frames that are repeated together."""
    validate_repeat_unit("repeat_unit", repeat_unit)
    return adapter.frames_per_unit if repeat_unit == "pair" else 1


def rank_indices(scores: torch.Tensor) -> list[int]:
    return scores.argsort(descending=True, stable=True).tolist()


def standardize_scores(scores: torch.Tensor) -> torch.Tensor:
    """Return z-scores. Infinite scores are clamped to the range of the finite ones."""
    finite = scores[scores.isfinite()]
    scores = scores.clamp(finite.min(), finite.max()) if finite.unique().numel() > 1 else scores.sign()
    if scores.min() == scores.max():
        return torch.zeros_like(scores)
    return (scores - scores.mean()) / scores.std()


def select_top_frames(scores: torch.Tensor, count: int, min_gap: int = 0) -> list[int]:
    """Return the top `count` indices, sorted. An index within `min_gap` of a selected one is ranked last."""
    selected: list[int] = []
    deferred: list[int] = []
    for index in rank_indices(scores):
        if len(selected) == count:
            break
        is_within_gap = any(abs(index - selected_index) <= min_gap for selected_index in selected)
        (deferred if is_within_gap else selected).append(index)
    return sorted((selected + deferred)[:count])


def select_top_groups(scores: torch.Tensor, count: int, group_size: int = 1, min_gap: int = 0) -> list[int]:
    """Apply `select_top_frames` to groups of `group_size` frames, and return the indices of their frames."""
    group_scores = torch.stack([group.max() for group in scores.split(group_size)])
    group_indices = set(select_top_frames(group_scores, math.ceil(count / group_size), min_gap // group_size))
    return [index for index in range(len(scores)) if index // group_size in group_indices]


def build_repeat_order(frame_count: int, repeated: Sequence[int], group_size: int = 1) -> list[int]:
    """Return `range(frame_count)`, with each group that contains an index of `repeated` listed twice."""
    repeated_groups = {index // group_size for index in repeated}
    order = []
    for group_index, start in enumerate(range(0, frame_count, group_size)):
        group = [min(index, frame_count - 1) for index in range(start, start + group_size)]
        order += group * 2 if group_index in repeated_groups else group[: frame_count - start]
    return order


def compute_soft_weights(scores: torch.Tensor, count: int, strength: float) -> list[float]:
    """Return attention multipliers that distribute the emphasis of `count` frames over all frames by score."""
    probabilities = (SOFT_EMPHASIS_SCALE * standardize_scores(scores)).softmax(0)
    weights = 1 + (strength - 1) * (count * probabilities).clamp(max=1)
    # A mean of 1 keeps the video's total attention weight unchanged relative to the text.
    return (weights / weights.mean()).tolist()
