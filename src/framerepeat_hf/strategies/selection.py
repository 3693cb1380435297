"""Selection of added frames by greedy weighted coverage.

Each run of a few scored frames is a hypothesis about where the queried event lies, weighted by its mean logit.
Frames are selected by the weight of the hypotheses that they are the first to cover. A sharp peak therefore
gets all of the frames, and diffuse scores spread them over the gaps between the base frames.
"""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import torch
from torch.nn.functional import avg_pool1d, max_pool1d, pad

EVENT_LENGTHS = (1, 2, 3, 4)  # in scored frames
LOGIT_SCALE = 0.5
# The weight that a hypothesis keeps once it is covered: a base frame with a much higher logit is repeated.
COVERED_WEIGHT = 0.2
MAX_LOGIT_GAP = 2.0  # frames further below the best one are likely to be distractors


def select_added_frames(
    logits: torch.Tensor,
    duplicate_group_ids: torch.Tensor,
    base_indices: list[int],
    max_frames: int,
    fill_to_max: bool = False,
) -> list[int]:
    """Return at most `max_frames` indices by priority, and at most one of each run of near-duplicates.

    Args:
        logits: (events, frames). The events are served round-robin.
        duplicate_group_ids: (frames,), equal within a run of near-duplicates.
        base_indices: the indices of the base frames.
        fill_to_max: whether to continue with less relevant frames after the relevant ones, unless all scores tie.
    """
    is_base = torch.isin(duplicate_group_ids, duplicate_group_ids[base_indices])
    is_selected = torch.zeros_like(is_base)
    is_relevant = (logits > 0) & (logits >= logits.amax(1, keepdim=True) - MAX_LOGIT_GAP)
    masks = [is_relevant, is_relevant.any(1, keepdim=True).expand_as(logits)] if fill_to_max else [is_relevant]

    def iterate_event_frames(event_logits: torch.Tensor, is_candidate: torch.Tensor) -> Iterator[int]:
        scaled_logits = LOGIT_SCALE * (event_logits - event_logits.max()).double()
        while (is_eligible := is_candidate & ~is_selected).any():
            gains = _compute_coverage_gains(scaled_logits, is_base | is_selected)
            index = int(gains.masked_fill(~is_eligible, -1).argmax())
            is_selected[duplicate_group_ids == duplicate_group_ids[index]] = True
            yield index

    rounds = (zip_longest(*map(iterate_event_frames, logits, mask)) for mask in masks)
    indices = chain.from_iterable(chain.from_iterable(rounds))
    return list(islice((index for index in indices if index is not None), max_frames))


def _compute_coverage_gains(scaled_logits: torch.Tensor, is_covered: torch.Tensor) -> torch.Tensor:
    """Return, for each frame, the total weight of the hypotheses that contain it."""
    gains = torch.zeros_like(scaled_logits)
    for length in (length for length in EVENT_LENGTHS if length <= len(gains)):
        weights = avg_pool1d(scaled_logits[None], length, stride=1).exp()
        weights *= COVERED_WEIGHT ** max_pool1d(is_covered[None].double(), length, stride=1)
        gains += length * avg_pool1d(pad(weights, (length - 1, length - 1)), length, stride=1)[0]
    return gains
