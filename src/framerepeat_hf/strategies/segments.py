"""Peak detection in frame scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from ..plan import Plan
from .ranking import rank_indices, standardize_scores

MAX_SEGMENTS = 5


@dataclass(frozen=True)
class Segment:
    """`start`, `end` and `peak` in seconds, and the score at the peak."""

    start: float
    end: float
    peak: float
    score: float


def find_peaks(logits: torch.Tensor) -> Iterator[tuple[int, range]]:
    """Yield the index of each peak of zero-mean `logits`, best first, with its index range at half maximum."""
    values = logits.tolist()
    visited: set[int] = set()
    for peak in rank_indices(logits):
        if visited and values[peak] <= 0:
            return
        first = last = peak
        while first > 0 and values[first - 1] >= values[peak] / 2:
            first -= 1
        while last < len(values) - 1 and values[last + 1] >= values[peak] / 2:
            last += 1
        # A range that contains a higher value is the slope of another peak.
        if visited.isdisjoint(indices := range(first, last + 1)):
            yield peak, indices
        visited.add(peak)


def find_best_segments(plan: Plan) -> list[Segment]:
    if not plan.pool_scores:
        return []
    times, segments = plan.pool_timestamps, []
    for peak, indices in islice(find_peaks(standardize_scores(torch.tensor(plan.pool_scores))), MAX_SEGMENTS):
        # A boundary is estimated as the midpoint between two scored frames.
        start = (times[max(0, indices[0] - 1)] + times[indices[0]]) / 2
        end = (times[indices[-1]] + times[min(len(times) - 1, indices.stop)]) / 2
        segments.append(Segment(start, end, times[peak], plan.pool_scores[peak]))
    return segments
