"""Strategies that run REVISOR's generation passes."""

from dataclasses import dataclass

from ..plan import Plan
from ..query.parser import Query
from ..scoring import BaseScorer
from .base import Strategy
from .request import VideoRequest
from .top_k import RepeatStrategy


@dataclass(frozen=True)
class RevisorStrategy(Strategy):
    """REVISOR. The scorer, if set, proposes the segments, and each pass repeats `k` frames (default: none)."""

    action = "revisor"
    requires_generation = True

    k: int | None = None

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        return RepeatStrategy(k=self.k or 0).plan(request, query, scorer)


@dataclass(frozen=True)
class ReflectStrategy(RevisorStrategy):
    """REVISOR's second pass without new frames."""

    action = "reflect"
    takes_scorer = False
