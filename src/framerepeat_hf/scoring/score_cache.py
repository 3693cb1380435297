"""A cache of scores that several strategies share."""

from collections.abc import Hashable

import torch

from ..query.parser import Query
from ..video import Video
from .base import BaseScorer, Frames, ScorerWrapper
from .candidates import CandidateFrames


class ScoreCache(dict[Hashable, torch.Tensor]):
    """The scores of one video, by scorer name, question and frames."""

    def wrap_scorer(self, scorer: BaseScorer, name: Hashable) -> BaseScorer:
        return _CachedScorer(scorer, name, self)


class _CachedScorer(ScorerWrapper):
    def __init__(self, scorer: BaseScorer, name: Hashable, cache: ScoreCache) -> None:
        super().__init__(scorer)
        self.name, self.cache = name, cache

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        assert isinstance(frames, Video | CandidateFrames)
        key: Hashable
        if isinstance(frames, CandidateFrames):
            key = (
                self.name,
                question,
                frames.size,
                frames.allows_approximation,
                frames.shortlist,
                *frames.frame_indices,
            )
        else:
            key = self.name, question, *frames.digests
        if key not in self.cache:
            self.cache[key] = self.scorer.score(frames, question)
        return self.cache[key]
