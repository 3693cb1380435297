"""The `select` strategy: a uniform grid in which the best candidate frames replace their nearest neighbors."""

from dataclasses import dataclass, replace

import torch

from ..plan import Plan
from ..query.parser import Query
from ..scoring.base import BaseScorer, score_frames
from ..video import sample_uniform_indices
from .base import Strategy
from .ranking import rank_indices
from .request import VideoRequest
from .uniform import score_base_frames

CANDIDATES_PER_FRAME, FRAMES_PER_SELECTED_FRAME = 4, 4


@dataclass(frozen=True)
class SelectStrategy(Strategy):
    action = "select"
    selects_frames = True

    candidates: int | None = None

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        plan = self.build_scored_plan(request, query, scorer)
        return replace(plan, reason=f"{plan.reason}.")

    def build_scored_plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        if not request.can_select:
            return score_base_frames(request, query, scorer, "All of the provided frames")
        count = max(request.budget, self.candidates or CANDIDATES_PER_FRAME * request.budget)
        candidates = request.get_candidates(sample_uniform_indices(request.source, request.span, count))
        scores = score_frames(scorer, candidates, query)
        selected = select_grid_indices(scores, request.budget, request.adapter.supports_nonuniform_timestamps)
        return request.plan(
            request.read([candidates.frame_indices[index] for index in selected]),
            scores=scores[selected],
            question=query.text,
            reason=f"Uniform frames, some replaced by the best of {len(candidates)}",
            pool_timestamps=candidates.timestamps,
            pool_scores=scores.tolist(),
        )


def select_grid_indices(scores: torch.Tensor, count: int, allows_irregular_times: bool = True) -> list[int]:
    """Return a uniform grid of `count` indices, a quarter of which are replaced by the top-scoring indices.

    Without `allows_irregular_times`, an index can only replace its nearest grid point, at most half a step away.
    """
    grid = torch.linspace(0, len(scores) - 1, min(count, len(scores))).round().long().tolist()
    max_replacements = max(1, count // FRAMES_PER_SELECTED_FRAME)
    ranked_indices = rank_indices(scores)
    if allows_irregular_times:
        # Indices that are on the grid come first, so that no other index replaces them.
        ranked_indices = sorted(ranked_indices[:max_replacements], key=lambda index: index not in grid)
    replacements: dict[int, int] = {}
    for index in ranked_indices:
        if len(replacements) == max_replacements:
            break
        free_points = [point for point in grid if not (allows_irregular_times and point in replacements)]
        replacements.setdefault(min(free_points, key=lambda point: abs(point - index)), index)
    return sorted(replacements.get(point, point) for point in grid)
