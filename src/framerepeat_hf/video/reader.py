"""`open_video`, `read_video` and uniform frame sampling."""

import math

import numpy as np
import torch

from .base import TIME_TOLERANCE, VideoSource
from .file_source import FileSource
from .frame_lists import FRAME_LIST_FPS, FrameListSource, SampledSource
from .frames import Size, Video, VideoError
from .input_files import decode_frame_list_uri, is_video_file

DEFAULT_FPS = 2.0
DEFAULT_MAX_FRAMES = 128


def validate_positive_numbers(**values: float | str | None) -> None:
    for name, value in values.items():
        if value is not None and (isinstance(value, str | bool) or not 0 < value < math.inf):
            raise ValueError(f"Expected {name} to be a positive number, got {value!r}.")


def open_video(source: object, sample_fps: float = FRAME_LIST_FPS) -> VideoSource:
    """Open an encoded video (see `is_video_file`), a `Video`, or an array, tensor or list of frames.

    `sample_fps` is the frame rate of an array, a tensor, a list or a `data:video/jpeg` URI.
    """
    if isinstance(source, VideoSource):
        return source
    if isinstance(source, Video):
        return SampledSource(source)
    if images := decode_frame_list_uri(source):
        return FrameListSource(images, sample_fps)
    if isinstance(source, str) or is_video_file(source):
        return FileSource(source)
    if isinstance(source, list | tuple | np.ndarray | torch.Tensor):
        return FrameListSource(source, sample_fps)
    raise VideoError(
        "Expected the video to be a path, URL, bytes, file object, `datasets` cell, array or list of frames, "
        f"got {type(source).__name__}."
    )


def sample_uniform_indices(source: VideoSource, frame_range: range, count: int, keyframes: bool = False) -> list[int]:
    """Return `count` indices in `frame_range` that are uniformly spaced in time, or all of them if it has fewer.

    At a constant frame rate they match qwen-vl-utils. At a variable rate they are the frames displayed at
    uniformly spaced timestamps, so a frame with a long duration can occur more than once.

    With `keyframes`, an index snaps to a keyframe that is less than half a sampling interval away.
    """
    count = min(int(count), len(frame_range))
    is_in_range = (source.keyframes >= frame_range.start) & (source.keyframes < frame_range.stop)
    keyframe_indices = source.keyframes[is_in_range]
    # Points are in seconds at a variable frame rate, and frame indices otherwise.
    if source.has_variable_rate and 1 < count < len(frame_range):
        points = _sample_uniform_timestamps(source.times, frame_range, count)
        indices, keyframe_points = source.get_frame_indices_at(points), source.times[keyframe_indices]
    else:
        points = torch.linspace(frame_range[0], frame_range[-1], count).round().long().numpy()
        indices, keyframe_points = points, keyframe_indices
    if keyframes and len(keyframe_indices):
        nearest = np.searchsorted((keyframe_points[1:] + keyframe_points[:-1]) / 2, points)
        max_distance = np.diff(points).min() / 2 if count > 1 else len(frame_range) / 2
        indices = np.where(abs(keyframe_points[nearest] - points) < max_distance, keyframe_indices[nearest], indices)
    return indices.tolist()


def _sample_uniform_timestamps(times: np.ndarray, frame_range: range, count: int) -> np.ndarray:
    first_time, second_time, last_time = times[frame_range[0]], times[frame_range[1]], times[frame_range[-1]]
    if frame_range.start > 0:
        # The first frame may begin long before the requested interval, so its duration is capped at that of the
        # longest other frame or at one sampling interval, whichever is larger.
        max_duration = np.diff(times[frame_range.start + 1 : frame_range.stop]).max()
        first_time = max(first_time, second_time - max(max_duration, (last_time - second_time) / (count - 1)))
    return np.linspace(first_time, last_time, count)


def read_video(
    source: object,
    num_frames: int | None = None,
    *,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
    size: Size | None = None,
    keyframes: bool = False,
) -> Video:
    """Sample frames uniformly from a video.

    Args:
        source: a path, a `file://` or http(s) URL, a data URI, bytes, a file object, a `datasets` cell,
            a list of frames or frame paths, an array or a tensor.
        num_frames: the number of frames to sample. A shorter video returns all of its frames.
        fps: the sampling rate, as an alternative to `num_frames`. By default a file is sampled at 2 fps, up to
            128 frames, and a frame list returns all of its frames.
        start: the start of the sampled interval, in seconds.
        end: the inclusive end of the sampled interval, in seconds.
        size: (height, width) to resize to while decoding.
        keyframes: whether to use a nearby keyframe instead of the exact frame, which is faster on long files.

    Raises:
        VideoError: the video cannot be read, or the frames would exceed the memory limit.
    """
    if num_frames is not None and fps is not None:
        raise ValueError(f"Pass num_frames or fps, not both; got {num_frames=} and {fps=}.")
    validate_positive_numbers(num_frames=num_frames, fps=fps)
    source = open_video(source)
    frame_range = source.get_frame_range(start, end)
    duration = source.get_range_duration(frame_range) + TIME_TOLERANCE
    if source.has_variable_rate:
        # The durations of the first and last frame may extend far beyond the requested interval.
        duration = min(duration, (source.duration if end is None else end) - (start or 0) + TIME_TOLERANCE)
    if fps is not None:
        num_frames = int(duration * fps)
    elif num_frames is None and isinstance(source, FileSource):
        num_frames = min(int(duration * DEFAULT_FPS), DEFAULT_MAX_FRAMES)
    count = len(frame_range) if num_frames is None else max(1, num_frames)
    video = source.read(sample_uniform_indices(source, frame_range, count, keyframes), size, frame_range)
    return _drop_duplicate_frames(video) if count >= len(frame_range) and isinstance(source, FileSource) else video


def _drop_duplicate_frames(video: Video) -> Video:
    """Remove the substitutes for frames that failed to decode."""
    _, unique_indices = np.unique(video.timestamps, return_index=True)
    return video if len(unique_indices) == len(video) else video.take(unique_indices.tolist())
