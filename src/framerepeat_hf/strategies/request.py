"""A video whose base frames and frame size are resolved for one model. Frames are decoded lazily."""

import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..data.questions import Question
from ..data.subtitle_files import get_transcription_model
from ..data.subtitles import Cue, filter_cues, read_subtitles
from ..data.video_keys import FRAME_COUNT_KEYS
from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..plan import Plan
from ..scoring import ScorerConfig
from ..scoring.candidates import CandidateFrames
from ..speech.transcription import transcribe_video
from ..video import (
    DEFAULT_MAX_FRAMES,
    FRAME_LIST_FPS,
    FileSource,
    Size,
    Video,
    VideoSource,
    is_video_file,
    open_video,
    sample_uniform_indices,
    to_channels_first,
    to_uint8,
)
from ..video.sampling_config import SamplingConfig
from .conversation import QuestionTurn
from .token_budget import TokenBudget, TokenBudgetSolver
from .transcripts import NO_SPEECH_NOTE, Transcript

MAX_CUES = 40_000  # about two days of speech


@dataclass(frozen=True, eq=False)
class VideoRequest:
    """The input of `Strategy.plan`.

    Attributes:
        span: the source's frame indices from `video_start` to `video_end`.
        base_indices: the source indices of the base frames, which are sampled uniformly by default.
        size, added_frame_size: the sizes at which base frames and appended frames are decoded.
        can_select: whether other frames may be selected. False if the caller chose or decoded the frames.
        can_append: whether frames may follow the video as images.
        decoded, pixels: the base frames if the caller passed exactly those, and their original values if not uint8.
        spare_tokens: the tokens that remain for the added frames of all questions.
        max_tokens: the caller's limit on the base frames plus one question's added frames.
        questions: the conversation's questions about the video, in turn order.
        scorer_config: the configuration of the query classifier's encoder and of the sentence encoder.
    """

    adapter: ModelAdapter
    source: VideoSource
    span: range
    base_indices: list[int]
    size: Size
    processor_kwargs: ProcessorKwargs
    can_select: bool
    added_frame_size: Size
    can_append: bool
    decoded: Video | None = None
    pixels: torch.Tensor | None = None
    transcript: Transcript = Transcript()
    spare_tokens: int = sys.maxsize
    max_tokens: int | None = None
    questions: tuple[QuestionTurn, ...] = ()
    scorer_config: ScorerConfig | None = None
    # Copies made by `replace` share this cache, so that the base frames are decoded once.
    base_videos: dict[object, Video] = field(default_factory=dict, repr=False)

    @classmethod
    def from_video(
        cls,
        adapter: ModelAdapter,
        video: object,
        sampling: SamplingConfig,
        processor_kwargs: ProcessorKwargs | None = None,
        token_budget: TokenBudget | None = None,
    ) -> "VideoRequest":
        """Open `video` and resolve its base frames. `processor_kwargs` are for the base video processor."""
        source, decoded, pixels = open_timed_source(video, sampling)
        if not isinstance(source, FileSource):
            sampling = replace(sampling, fps=None)  # for a frame list, `fps` is the source's rate
        span = source.get_frame_range(sampling.video_start, sampling.video_end)
        base_indices = _get_base_indices(adapter, source, span, sampling)
        solver = TokenBudgetSolver(adapter, source, sampling, processor_kwargs or {}, token_budget)
        frame_count, size = solver.fit_frame_count_and_size(len(base_indices))
        if frame_count < len(base_indices):
            base_indices = sample_uniform_indices(source, span, frame_count, bool(sampling.keyframes))
        if size != source.size or base_indices != list(range(len(source.times))):
            decoded = pixels = None
        return cls(
            adapter,
            source,
            span,
            base_indices,
            size,
            solver.resolved_kwargs,
            can_select=sampling.frame_indices is None and len(base_indices) < len(span),
            added_frame_size=solver.get_added_frame_size(frame_count, size),
            can_append=solver.can_append,
            decoded=decoded,
            pixels=pixels,
            max_tokens=sampling.max_tokens,
        )

    @property
    def budget(self) -> int:
        return len(self.base_indices)

    @property
    def cues(self) -> tuple[Cue, ...]:
        return self.transcript.cues

    @property
    def base_tokens(self) -> int:
        return self.count_tokens(self.budget)

    @property
    def input_size(self) -> Size:
        """The size of the base frames after the base processor's resizing."""
        return self.adapter.get_input_size(self.budget, self.size, self.processor_kwargs)

    @property
    def base_key(self) -> tuple[object, ...]:
        """A cache key that identifies the base frames within one source."""
        return self.size, *self.base_indices

    @property
    def video(self) -> Video:
        """The decoded base frames."""
        if self.decoded is not None:
            return self.decoded
        if self.base_key not in self.base_videos:
            self.base_videos[self.base_key] = self.read(self.base_indices)
        return self.base_videos[self.base_key]

    def count_tokens(self, frame_count: int) -> int:
        return self.adapter.count_tokens_for_frames(frame_count, self.input_size)

    def read(self, frame_indices: list[int], size: Size | None = None) -> Video:
        return self.source.read(frame_indices, size or self.size, self.span)

    def get_candidates(self, frame_indices: list[int], allows_approximation: bool = False) -> CandidateFrames:
        return CandidateFrames(self.source, frame_indices, self.size, self.span, allows_approximation)

    def plan(self, video: Video | None = None, **fields: Any) -> Plan:
        """Return a plan with each frame of `video` (default: the base frames) once. `fields` override its fields."""
        plan = Plan.from_video(self.video if video is None else video, self.processor_kwargs)
        return replace(plan, budget=self.budget, pixels=self.pixels if video is None else None, **fields)


def get_sampling_config(question: Question, **defaults: Any) -> SamplingConfig:
    """Return the sampling of a question's video. Its `video_keys` override `defaults`, and any frame count in them."""
    names = ("video_start", "video_end", "subtitles", "subtitle_offset")
    if not question.video_keys.keys().isdisjoint(FRAME_COUNT_KEYS):
        defaults = {name: value for name, value in defaults.items() if name not in FRAME_COUNT_KEYS}
    return SamplingConfig.from_dict(
        {**{name: getattr(question, name) for name in names}, **defaults, **question.video_keys}
    )


def load_transcript(video: object, sampling: SamplingConfig, config: ScorerConfig | None = None) -> Transcript:
    """Read or transcribe the cues from `video_start` to `video_end`. Only an opened `FileSource` has audio."""
    if not sampling.subtitles:
        return Transcript()
    start, end = sampling.video_start, sampling.video_end
    if (model_name := get_transcription_model(sampling.subtitles)) is None:
        cues = read_subtitles(os.fspath(sampling.subtitles), sampling.subtitle_offset or 0.0)
    elif sampling.subtitle_offset:
        raise ValueError(f"subtitle_offset={sampling.subtitle_offset} requires a subtitle file, not a transcription.")
    elif isinstance(video, FileSource):
        cues = transcribe_video(video, model_name, config or ScorerConfig(), start, end)
    else:
        cues = ()
    if len(cues := filter_cues(cues, start, end)) > MAX_CUES:
        raise ValueError(
            f"subtitles={sampling.subtitles} has {len(cues):,} cues, but the limit is {MAX_CUES:,}. "
            "Set video_start and video_end."
        )
    return Transcript(cues, cues, NO_SPEECH_NOTE if model_name is not None and not cues else "")


def is_in_memory(video: object) -> bool:
    if isinstance(video, list | tuple):
        return len(video) > 0 and not isinstance(video[0], str | os.PathLike) and not is_video_file(video[0])
    return isinstance(video, Video | np.ndarray | torch.Tensor)


def open_timed_source(video: Any, sampling: SamplingConfig) -> tuple[VideoSource, Video | None, torch.Tensor | None]:
    """Return the source of `video`, and the values of `VideoRequest.decoded` and `VideoRequest.pixels`."""
    fps = sampling.sample_fps or sampling.fps or FRAME_LIST_FPS
    if isinstance(video, Video):
        return open_video(video), video, None
    if is_in_memory(video):
        pixels = to_channels_first(video)
        decoded = Video.from_metadata(to_uint8(pixels), sampling.video_metadata or {}, fps)
        return open_video(decoded), decoded, None if pixels.dtype == torch.uint8 else pixels
    source = open_video(video, fps)
    if not sampling.video_metadata:
        return source, None, None
    if isinstance(source, FileSource):
        raise ValueError(f"video_metadata is not supported for the file {source.name}, which contains timestamps.")
    decoded = Video.from_metadata(source.read(range(len(source.times))).frames, sampling.video_metadata, fps)
    return open_video(decoded), decoded, None


def _get_base_indices(adapter: ModelAdapter, source: VideoSource, span: range, sampling: SamplingConfig) -> list[int]:
    if not isinstance(source, FileSource):
        return sampling.sample_indices(source, span, adapter.frames_per_unit)
    source_fps = len(span) / source.get_range_duration(span)
    if sampling.has_frame_count:
        offsets = _get_upstream_indices(adapter, len(span), source_fps, sampling)
        if not offsets:
            return sampling.sample_indices(source, span, adapter.frames_per_unit)
    elif adapter.has_default_sampling:
        offsets = adapter.sample_default_indices(len(span), source_fps)
    else:
        return replace(sampling, max_frames=DEFAULT_MAX_FRAMES).sample_indices(source, span)
    if source.has_variable_rate or sampling.keyframes:
        return sample_uniform_indices(source, span, len(offsets), bool(sampling.keyframes))
    return [span[offset] for offset in offsets]


def _get_upstream_indices(adapter: ModelAdapter, frame_count: int, fps: float, sampling: SamplingConfig) -> list[int]:
    """Return the base processor's indices for a call's arguments, or an empty list if it would violate them."""
    nframes = sampling.nframes
    is_supported = sampling.is_from_call and adapter.model_types and (sampling.fps or nframes)
    if not is_supported or frame_count < adapter.frames_per_unit:
        return []
    if nframes and not adapter.frames_per_unit <= nframes < frame_count:
        return []
    bounds = {"min_frames": sampling.min_frames, "max_frames": sampling.max_frames}
    indices = adapter.sample_base_indices(frame_count, fps, fps=sampling.fps, num_frames=nframes, **bounds)
    min_count = nframes - adapter.frames_per_unit + 1 if nframes else sampling.min_frames or 1
    is_within_bounds = min_count <= len(indices) <= (sampling.max_frames or frame_count) and max(indices) < frame_count
    return indices if is_within_bounds else []
