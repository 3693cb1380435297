"""Timing cached work, so that its full duration counts for each answer that uses it."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields

import torch

from ..query.parser import Query
from ..scoring.base import BaseScorer, Frames, ScorerWrapper
from ..scoring.candidates import CandidateFrames
from ..strategies import VideoRequest
from ..video import Video


class Stopwatch:
    """Times consecutive jobs. A shared step counts for each job with at least the duration of its first run."""

    def __init__(self) -> None:
        self._first_durations: dict[Hashable, float] = {}
        self.restart()

    def restart(self) -> None:
        self._start_time = time.perf_counter()
        self._counted_steps: set[Hashable] = set()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @contextmanager
    def time_shared_step(self, step: Hashable) -> Iterator[None]:
        start_seconds = self.seconds
        yield
        duration = self.seconds - start_seconds
        if step not in self._counted_steps:
            self._counted_steps.add(step)
            saved_seconds = self._first_durations.setdefault(step, duration) - duration
            self._start_time -= max(0.0, saved_seconds)


@dataclass(frozen=True, eq=False)
class TimedRequest(VideoRequest):
    """Counts the decoding time of the uniformly sampled frames for each answer that uses them."""

    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @classmethod
    def from_request(cls, request: VideoRequest, stopwatch: Stopwatch) -> "TimedRequest":
        return cls(**{entry.name: getattr(request, entry.name) for entry in fields(request)}, stopwatch=stopwatch)

    @property
    def video(self) -> Video:
        with self.stopwatch.time_shared_step(self.base_key):
            return super().video


class TimedScorer(ScorerWrapper):
    """Counts the encoding time of frames for each answer that scores them."""

    def __init__(self, scorer: BaseScorer, name: Hashable, stopwatch: Stopwatch) -> None:
        super().__init__(scorer)
        self.name, self.stopwatch = name, stopwatch

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        assert isinstance(frames, Video | CandidateFrames)
        shortlist = frames.shortlist if isinstance(frames, CandidateFrames) else None
        with self.stopwatch.time_shared_step((self.name, shortlist, *frames.timestamps)):
            return self.scorer.score(frames, question)
