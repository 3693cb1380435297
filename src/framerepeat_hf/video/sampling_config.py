"""The keys of a chat message that select the frames of a video and their size."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from qwen_vl_utils import vision_process
from qwen_vl_utils.vision_process import FRAME_FACTOR

from ..utils.validation import drop_none_values, find_closest_match, validate_names
from .base import VideoSource
from .file_source import FileSource
from .frames import Size
from .reader import sample_uniform_indices, validate_positive_numbers

COUNT_KEYS = ("nframes", "fps", "min_frames", "max_frames")
SIZE_KEYS = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")
POSITIVE_KEYS = (*COUNT_KEYS, *SIZE_KEYS, "max_tokens", "sample_fps")
SOURCE_KEYS = ("video", "url", "path", "video_url")


class SamplingArguments(TypedDict, total=False):
    """`SamplingConfig` as keyword arguments."""

    nframes: int | None
    fps: float | None
    min_frames: int | None
    max_frames: int | None
    frame_indices: Sequence[int] | None
    keyframes: bool | None
    video_start: float | None
    video_end: float | None
    min_pixels: int | None
    max_pixels: int | None
    total_pixels: int | None
    resized_height: int | None
    resized_width: int | None
    max_tokens: int | None
    sample_fps: float | None
    video_metadata: Mapping[str, Any] | None
    subtitles: str | os.PathLike[str] | None
    subtitle_offset: float | None


@dataclass(frozen=True)
class SamplingConfig:
    """A superset of the video keys of qwen-vl-utils, documented in docs/inference.md."""

    nframes: int | None = None
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    frame_indices: Sequence[int] | None = None
    keyframes: bool | None = None
    video_start: float | None = None
    video_end: float | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    max_tokens: int | None = None
    sample_fps: float | None = None
    video_metadata: Mapping[str, Any] | None = None
    subtitles: str | os.PathLike[str] | None = None
    subtitle_offset: float | None = None
    # Not a message key. Whether the frame count came from call arguments, which follow the base processor's rules.
    is_from_call: bool | None = None

    def __post_init__(self) -> None:
        validate_positive_numbers(**{key: getattr(self, key) for key in POSITIVE_KEYS})
        if self.nframes and self.fps:
            raise ValueError(f"Pass nframes or fps, not both; got nframes={self.nframes} and fps={self.fps}.")
        if (self.resized_height is None) != (self.resized_width is None):
            size = self.resized_height, self.resized_width
            raise ValueError(f"resized_height and resized_width must be set together, got {size}.")

    @classmethod
    def from_dict(cls, arguments: Mapping[str, Any], context_name: str = "The video input") -> "SamplingConfig":
        validate_names(arguments, KEY_NAMES, context_name)
        return cls(**arguments)

    @property
    def has_frame_count(self) -> bool:
        return self.frame_indices is not None or any(getattr(self, key) for key in COUNT_KEYS)

    @property
    def has_frame_size(self) -> bool:
        return any(getattr(self, key) for key in SIZE_KEYS)

    def sample_indices(self, source: VideoSource, frame_range: range, step: int = FRAME_FACTOR) -> list[int]:
        """Return the frame indices to sample from `frame_range`. `nframes` is rounded to a multiple of `step`."""
        if self.frame_indices is not None:
            return sorted(int(index) for index in self.frame_indices)
        if self.nframes:
            count = max(step, vision_process.round_by_factor(self.nframes, step))
        elif not isinstance(source, FileSource):
            count = self.max_frames or len(frame_range)
        elif min(len(frame_range), self.max_frames or len(frame_range)) < FRAME_FACTOR:
            count = 1
        else:
            fps = len(frame_range) / source.get_range_duration(frame_range) if source.has_variable_rate else source.fps
            count_arguments = drop_none_values({key: getattr(self, key) for key in COUNT_KEYS})
            count = vision_process.smart_nframes(count_arguments, len(frame_range), fps)
        return sample_uniform_indices(source, frame_range, count, bool(self.keyframes))

    def get_frame_size(self, count: int, size: Size, factor: int) -> Size:
        """Return the size to which qwen-vl-utils resizes `count` frames of `size`."""
        if self.resized_height:
            return vision_process.smart_resize(self.resized_height, self.resized_width, factor)
        min_pixels = self.min_pixels or vision_process.VIDEO_MIN_TOKEN_NUM * factor**2
        total_pixels = self.total_pixels or (self.max_tokens or vision_process.MODEL_SEQ_LEN) * factor**2 * 0.9
        pixel_budget = total_pixels / count * FRAME_FACTOR
        max_pixels = max(min(vision_process.VIDEO_MAX_TOKEN_NUM * factor**2, pixel_budget), int(min_pixels * 1.05))
        max_pixels = min(max_pixels, self.max_pixels or max_pixels)
        height, width = vision_process.smart_resize(*size, factor, min(min_pixels, max_pixels), max_pixels)
        return max(height, factor), max(width, factor)


KEY_NAMES = tuple(field.name for field in fields(SamplingConfig) if field.name != "is_from_call")


def parse_video_part(part: Mapping[str, Any]) -> tuple[Any, SamplingConfig]:
    part = drop_none_values(part)
    video = next((part[key] for key in SOURCE_KEYS if key in part), None)
    if video is None:
        raise ValueError(f"Expected one of the keys {SOURCE_KEYS} in the message's video part, got {sorted(part)}.")
    unknown_keys = part.keys() - {*KEY_NAMES, *SOURCE_KEYS, "type"}
    if "video_url" in part and isinstance(video, Mapping):
        unknown_keys |= {f"video_url.{key}" for key in drop_none_values(video).keys() - {"url"}}
        video = video["url"]
    if unknown_keys:
        key = min(unknown_keys)
        closest = "nframes" if key == "num_frames" else find_closest_match(key.removeprefix("video_url."), KEY_NAMES)
        raise ValueError(f"Unexpected key {key!r} in the message's video part. Did you mean {closest!r}?")
    return video, SamplingConfig(**{key: part[key] for key in KEY_NAMES if key in part})
