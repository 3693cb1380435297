"""Oracle scorers, which use the ground truth and give `eval` its upper bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..answers.intervals import TimeInterval
from ..data.questions import Question
from ..generation import CachedModelRunner
from ..query.parser import Query
from ..scoring.base import BaseScorer, Frames
from ..scoring.candidates import CandidateFrames
from ..strategies import VideoRequest
from ..video import Video
from .gains import GainRequest, measure_gains


@dataclass
class AnnotationScorer(BaseScorer):
    """Scores a frame by its distance in seconds to an annotated span's boundary, which is negative outside it."""

    spans: Sequence[TimeInterval]

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        assert isinstance(frames, Video | CandidateFrames)
        timestamps = torch.tensor(frames.timestamps, dtype=torch.float64)
        distances = [torch.minimum(timestamps - start, end - timestamps) for start, end in self.spans]
        return torch.stack(distances).amax(0)


@dataclass
class GainScorer(BaseScorer):
    """Scores the uniformly sampled frames of `request` by the measured gain of the correct answer."""

    backbone: CachedModelRunner
    request: VideoRequest
    question: Question
    repeat_unit: str | None

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        if self.question.answer is None:
            raise ValueError(f"scorer='gain' requires an answer, but question {self.question.id!r} has answer=None.")
        request = GainRequest.from_question(self.backbone, self.request.plan(), self.question)
        return measure_gains(self.backbone, [request], "exact", self.repeat_unit)[0]
