"""The `focus` strategy, which keeps one segment. Its constants were tuned on the real-video suite's design clips."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from ..models import ModelAdapter
from ..plan import Plan
from ..query.parser import Query
from ..scoring import BaseScorer
from .base import Strategy
from .cue_frames import MAX_CUE_SHARE, find_cue_frames
from .logits import compute_logits, get_unscorable_reason, has_significant_peak
from .ranking import get_default_repeat_count, rank_indices
from .request import VideoRequest
from .search import search_frames
from .segments import find_peaks
from .top_k import RepeatStrategy

MAX_PEAK_LOGIT_GAP = 1.5  # between the best peak and another peak that is kept
FRAMES_PER_PEAK, MIN_PEAK_LIMIT = 2, 2
NO_PEAK_REASON = "Uniform frames, since the scores have no peak."


@dataclass(frozen=True)
class FocusStrategy(Strategy):
    """Keep the best segment among `candidates` frames, with `k` repeats of its best frame, and drop all others."""

    action = "focus"
    selects_frames = True

    k: int | None = None
    candidates: int | None = None

    def count_extra_frames(self, frame_count: int, adapter: ModelAdapter) -> int:
        return get_default_repeat_count(frame_count, adapter.frames_per_unit) if self.k is None else self.k

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        if reason := get_unscorable_reason(query, scorer):
            return request.plan(question=query.text, reason=f"Uniform frames, since {reason}.")
        if not request.can_select:
            plan = RepeatStrategy(k=self.k).plan(request, query, scorer)
            if not plan.repeated or has_significant_peak(plan.scores, scorer):
                return plan
            return replace(plan, order=sorted(set(plan.order)), repeated=[], reason=NO_PEAK_REASON)
        cue_frames = find_cue_frames(request, query, [query], max(1, int(MAX_CUE_SHARE * request.budget)))
        result = search_frames(request, [query], scorer, self.candidates, cue_frames)
        (scores,) = result.scores
        plan_fields = {"question": query.text, "pool_timestamps": result.timestamps, "pool_scores": scores.tolist()}
        if not cue_frames and not has_significant_peak(scores, scorer):
            base_scores = scores[result.find_candidate_indices(request.base_indices)]
            return request.plan(None, scores=base_scores, reason=NO_PEAK_REASON, **plan_fields)

        cue_indices, logits = result.find_candidate_indices(cue_frames), compute_logits(scores, scorer)
        segment = select_single_segment(logits, result.duplicate_group_ids, request.budget - len(cue_indices))
        counts = Counter({*cue_indices, *segment})
        repeat_count = self.count_extra_frames(request.budget, request.adapter)
        if self.k is None:
            # Round down to whole units, since the base processor would pad the last unit with the last frame.
            repeat_count -= (len(counts) + repeat_count) % request.adapter.frames_per_unit
        counts.update(islice(cycle(cue_indices or segment[:1]), repeat_count))
        selected = sorted(counts)
        return request.plan(
            request.read([result.frame_indices[index] for index in selected]),
            order=[plan_index for plan_index, index in enumerate(selected) for _ in range(counts[index])],
            repeated=[plan_index for plan_index, index in enumerate(selected) if counts[index] > 1],
            scores=scores[selected],
            reason=f"The best segment only: {len(selected)} of {len(scores)} scored frames.",
            **plan_fields,
        )


def select_single_segment(logits: torch.Tensor, duplicate_group_ids: torch.Tensor, max_frames: int) -> list[int]:
    """Return at most `max_frames` indices, best first: the best segment, and the peak of each competing segment."""
    # A run of near-duplicates is represented by its best frame.
    indices = sorted({int(duplicate_group_ids[index]): index for index in reversed(rank_indices(logits))}.values())
    logits = logits[indices]
    max_peaks = max(MIN_PEAK_LIMIT, max_frames // FRAMES_PER_PEAK)
    (best_peak, best_range), *other_segments = islice(find_peaks(logits), max_peaks)
    competitors = [peak for peak, _ in other_segments if logits[peak] >= logits[best_peak] - MAX_PEAK_LOGIT_GAP]
    segment_logits = logits[best_range.start : best_range.stop]
    offsets = _sample_inverse_cdf(segment_logits, max(1, max_frames - len(competitors))) + rank_indices(segment_logits)
    by_priority = dict.fromkeys([best_peak, *competitors, *(best_range[offset] for offset in offsets)])
    return [indices[index] for index in islice(by_priority, max_frames)]


def _sample_inverse_cdf(logits: torch.Tensor, count: int) -> list[int]:
    """Return `count` indices at equal steps of the cumulative softmax, best first."""
    weights = logits.softmax(0)
    indices = torch.searchsorted(weights.cumsum(0), (torch.arange(count) + 0.5) / count).clamp(max=len(weights) - 1)
    return indices[rank_indices(weights[indices])].tolist()
