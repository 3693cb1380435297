"""Plans of the uniformly sampled base frames."""

from dataclasses import dataclass

from ..plan import Plan
from ..query.parser import Query
from ..scoring.base import BaseScorer, score_frames
from .base import Strategy
from .request import VideoRequest


@dataclass(frozen=True)
class UniformStrategy(Strategy):
    action = "none"
    takes_scorer = False

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        return request.plan(question=query.text, reason="Uniform frames, as the base processor samples them.")


def score_base_frames(request: VideoRequest, query: Query, scorer: BaseScorer, reason: str) -> Plan:
    scores = score_frames(scorer, request.video, query)
    pool_fields = {"pool_timestamps": request.video.timestamps, "pool_scores": scores.tolist()}
    return request.plan(None, scores=scores, question=query.text, reason=reason, **pool_fields)
