"""Strategies that repeat or keep the top `k` frames."""

import math
from dataclasses import dataclass, replace

import torch

from ..models import ModelAdapter
from ..plan import Plan
from ..query.parser import Query
from ..scoring import BaseScorer
from ..utils.validation import validate_count
from .base import Strategy
from .grid import SelectStrategy
from .ranking import build_repeat_order, get_default_repeat_count, get_repeat_group_size, select_top_groups
from .request import VideoRequest
from .uniform import score_base_frames


@dataclass(frozen=True)
class TopKStrategy(Strategy):
    """Base class of strategies that act on the top `k` frames, preferring frames more than `gap` apart."""

    k: int | None = None
    gap: int | None = None
    unit: str | None = None

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        if self.k == 0 and not self.selects_frames:
            return request.plan(question=query.text, reason="Uniform frames, since k=0.")
        plan = self.build_scored_plan(request, query, scorer)
        group_size = get_repeat_group_size(request.adapter, self.unit)
        k = self.resolve_k(len(plan.video), request.adapter)
        top_indices = select_top_groups(self.get_ranking_scores(plan), k, group_size, self.gap or 0)
        return self.apply_action(replace(plan, repeated=top_indices), group_size)

    def resolve_k(self, frame_count: int, adapter: ModelAdapter) -> int:
        return get_default_repeat_count(frame_count, adapter.frames_per_unit) if self.k is None else self.k

    def build_scored_plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        return score_base_frames(request, query, scorer, "Uniform frames")

    def get_ranking_scores(self, plan: Plan) -> torch.Tensor:
        return plan.scores

    def apply_action(self, plan: Plan, group_size: int) -> Plan:
        """Return the final plan. `plan.repeated` contains the indices of the top frames."""
        raise NotImplementedError


@dataclass(frozen=True)
class RepeatStrategy(TopKStrategy):
    """The method of the FrameRepeat paper."""

    action = "repeat"

    def count_extra_frames(self, frame_count: int, adapter: ModelAdapter) -> int:
        group_size = get_repeat_group_size(adapter, self.unit)
        return math.ceil(min(frame_count, self.resolve_k(frame_count, adapter)) / group_size) * group_size

    def apply_action(self, plan: Plan, group_size: int) -> Plan:
        order = build_repeat_order(len(plan.video), plan.repeated, group_size)
        return replace(plan, order=order, reason=f"{plan.reason}, with copies of {len(plan.repeated)}.")


@dataclass(frozen=True)
class SelectRepeatStrategy(SelectStrategy, RepeatStrategy):
    action = "select-repeat"
    plan = TopKStrategy.plan


@dataclass(frozen=True)
class BottomStrategy(RepeatStrategy):
    action = "bottom"

    def get_ranking_scores(self, plan: Plan) -> torch.Tensor:
        return -plan.scores


@dataclass(frozen=True)
class TopKOnlyStrategy(TopKStrategy):
    action = "only"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_count("k", self.k, 1)

    def apply_action(self, plan: Plan, group_size: int) -> Plan:
        return replace(
            plan,
            video=plan.video.take(plan.repeated),
            pixels=None if plan.pixels is None else plan.pixels[plan.repeated],
            order=list(range(len(plan.repeated))),
            scores=plan.scores[plan.repeated],
            budget=len(plan.repeated),
            repeated=[],
            reason=f"Only the best {len(plan.repeated)} of {len(plan.video)} uniform frames.",
        )
