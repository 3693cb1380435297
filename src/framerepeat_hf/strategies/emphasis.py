"""Strategies that multiply the attention weights of the top `k` frames by `strength`."""

from dataclasses import dataclass, replace

from ..plan import Plan
from .grid import SelectStrategy
from .ranking import compute_soft_weights
from .top_k import TopKStrategy

DEFAULT_STRENGTH = 4.0


@dataclass(frozen=True)
class EmphasisStrategy(TopKStrategy):
    action = "emphasis"
    uses_attention_bias = True

    strength: float | None = None

    def compute_weights(self, plan: Plan, strength: float) -> list[float]:
        return [strength if index in plan.repeated else 1.0 for index in plan.order]

    def apply_action(self, plan: Plan, group_size: int) -> Plan:
        weights = self.compute_weights(plan, self.strength or DEFAULT_STRENGTH)
        return replace(plan, emphasis=weights, reason=f"{plan.reason}, with emphasis on {len(plan.repeated)}.")


@dataclass(frozen=True)
class SoftEmphasisStrategy(EmphasisStrategy):
    action = "soft-emphasis"

    def compute_weights(self, plan: Plan, strength: float) -> list[float]:
        return compute_soft_weights(plan.scores, len(plan.repeated), strength)


@dataclass(frozen=True)
class SelectEmphasisStrategy(SelectStrategy, EmphasisStrategy):
    action = "select-emphasis"
    plan = TopKStrategy.plan


@dataclass(frozen=True)
class SelectSoftEmphasisStrategy(SelectStrategy, SoftEmphasisStrategy):
    action = "select-soft-emphasis"
    plan = TopKStrategy.plan
