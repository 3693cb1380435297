"""Frame sampling for REVISOR: sparse over the video and dense within segments, under token budgets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image, ImageDraw, ImageFont

from ..answers.intervals import TimeInterval, fit_intervals
from ..plan import Plan
from ..processing import FrameRepeatProcessor
from ..query.parser import Query
from ..scoring import BaseScorer
from ..scoring.base import score_frames
from ..strategies import VideoRequest
from ..strategies.config import TEXT_TOKEN_STEP
from ..strategies.ranking import rank_indices
from ..strategies.request import open_timed_source
from ..video import Video, sample_uniform_indices
from ..video.sampling_config import SamplingConfig
from .settings import RevisorSettings

MAX_FRAMES = 768
CANDIDATES_PER_SPARSE_FRAME = 8
MAX_CANDIDATES = 512
SEGMENT_CACHE_SIZE = 8  # One group of rollouts, whose sufficiency rewards reuse the frames.
TRACE_CONTEXT_FRACTION = 1 / 8


def draw_timestamps(video: Video) -> Video:
    """Draw each frame's timestamp in red at the lower left, at a tenth of the frame height."""
    height = video.frames.shape[2]
    font = ImageFont.load_default(max(1, height // 10))
    frames = torch.empty_like(video.frames)
    for output, frame, timestamp in zip(frames, video.frames, video.timestamps, strict=True):
        image = Image.fromarray(frame.permute(1, 2, 0).numpy())
        ImageDraw.Draw(image).text((0, height), f"{timestamp:.1f}s", fill="red", font=font, anchor="ld")
        output.copy_(torch.from_numpy(np.array(image)).permute(2, 0, 1))
    return replace(video, frames=frames, from_images=False)


class RevisorFrameSampler:
    """An open video that caches its sparse frames and the dense frames of the most recent segments."""

    def __init__(
        self, processor: FrameRepeatProcessor, settings: RevisorSettings, video: object, config: SamplingConfig
    ) -> None:
        self.processor, self.settings = processor, settings
        self.strategy = replace(processor.strategy, frames=None)
        self.source, _, _ = open_timed_source(video, config)
        self.max_pixels = config.max_pixels
        start, end = config.video_start or 0.0, config.video_end or self.source.duration
        self.bounds: TimeInterval = (max(start, float(self.source.times[0])), min(end, self.source.duration))
        context_length, pass_count = processor.context_length, settings.max_rounds + 1
        self.max_trace_tokens = settings.max_trace_tokens or int(context_length * TRACE_CONTEXT_FRACTION / pass_count)
        text_tokens = TEXT_TOKEN_STEP + pass_count * self.max_trace_tokens
        available_tokens = (context_length - text_tokens) // (2 if settings.keep_context else 1)
        if available_tokens < 1:
            raise ValueError(
                f"max_trace_tokens={self.max_trace_tokens} and max_rounds={settings.max_rounds} leave no video "
                f"tokens in the model's context length of {context_length:,}."
            )
        self.token_budget = min(settings.max_video_tokens, available_tokens)
        self.sparse = self._build_request(self.bounds, settings.sparse_fps, settings.sparse_frames, self.token_budget)
        self._dense_cache: LRUCache[tuple[TimeInterval, ...], list[VideoRequest]] = LRUCache(SEGMENT_CACHE_SIZE)

    def _build_request(
        self, segment: TimeInterval, fps: float, max_frames: int | None, max_tokens: int
    ) -> VideoRequest:
        (start, end), adapter = segment, self.processor.adapter
        unit_size = adapter.frames_per_unit
        frame_count = min(int((end - start) * fps + 1e-6) + 1, max_frames or MAX_FRAMES)
        frame_count = max(unit_size, frame_count // unit_size * unit_size)
        config = SamplingConfig(
            nframes=frame_count, max_tokens=max_tokens, max_pixels=self.max_pixels, video_start=start, video_end=end
        )
        request = self.processor.settings.open_request(
            adapter, self.source, config, self.strategy, reserves_added_frames=False
        )
        # The model must predict timestamps, so the frames are sampled uniformly. The review pass does the selection.
        return replace(request, can_select=False, can_append=False, scorer_config=self.processor.scorers.scorer_config)

    def get_dense_requests(self, segments: Sequence[TimeInterval]) -> list[VideoRequest]:
        """Return one request per segment. The budget is divided equally among all rounds and segments."""
        key = tuple(segments)
        if key not in self._dense_cache:
            settings, divisor = self.settings, self.settings.max_rounds * len(segments)
            max_frames = settings.dense_frames and max(1, settings.dense_frames // divisor)
            self._dense_cache[key] = [
                self._build_request(segment, settings.dense_fps, max_frames, self.token_budget // divisor)
                for segment in segments
            ]
        return self._dense_cache[key]

    def build_plan(self, request: VideoRequest, query: Query) -> Plan:
        """Apply the processor's strategy to `request`, and draw the timestamps if they are enabled."""
        plan = self.strategy.plan(request, query, self.processor.scorers.get_scorer(self.strategy.scorer))
        return replace(plan, video=draw_timestamps(plan.video)) if self.settings.draw_timestamps else plan

    def fit_segments(self, intervals: Sequence[TimeInterval]) -> list[TimeInterval]:
        return fit_intervals(intervals, self.bounds, self.settings.min_segment_seconds, self.settings.max_segments)

    def propose_segments(self, scorer: BaseScorer, query: Query) -> list[TimeInterval]:
        """Return segments around the top-scoring frames, from candidates that are denser than the first pass."""
        sparse = self.sparse
        default_count = min(MAX_CANDIDATES, CANDIDATES_PER_SPARSE_FRAME * sparse.budget)
        candidate_count = max(self.processor.settings.num_candidates or default_count, sparse.budget)
        candidates = sparse.get_candidates(sample_uniform_indices(self.source, sparse.span, candidate_count))
        timestamps = candidates.timestamps
        # The event can be anywhere between the best candidate and its neighbors.
        radius = float(np.diff(timestamps).max(initial=0))
        min_gap = max(2 * radius, self.settings.min_segment_seconds) / 2
        peaks: list[float] = []
        for index in rank_indices(score_frames(scorer, candidates, query)):
            is_separate = all(abs(timestamps[index] - peak) > min_gap for peak in peaks)
            if is_separate and len(peaks) < self.settings.max_segments:
                peaks.append(timestamps[index])
        return self.fit_segments([(peak - radius, peak + radius) for peak in peaks])
