"""The base class of opened videos."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from .frames import Size, Video, VideoError, limit_shorter_side, validate_byte_count

TIME_TOLERANCE = 1e-6  # seconds


class VideoSource(ABC):
    """An opened video, with each frame's timestamp in seconds (`times`) and random access to its frames."""

    name: str
    times: np.ndarray
    fps: float
    size: Size
    keyframes: np.ndarray
    from_images = False
    has_variable_rate = False
    # Whether each index returns the same frame, or raises an error, for as long as the source is open.
    is_immutable = False

    @property
    def fingerprint(self) -> str | None:
        """A hash of a file's whole content and of `READER_VERSION`. None for a list of frames."""
        return None

    @property
    def is_format_1_compatible(self) -> bool:
        """Whether reader version 1 decoded the same frames, so that its cache entries remain valid."""
        return True

    @property
    def duration(self) -> float:
        return float(self.times[-1]) + 1 / self.fps

    def limit_shorter_side(self, shorter_side: int) -> Size:
        return limit_shorter_side(self.size, shorter_side)

    def get_frame_range(self, start: float | None = None, end: float | None = None) -> range:
        """Return the indices of the frames that are displayed from `start` to `end` seconds.

        The frame that is still displayed at `start` is included if no other frame begins in the interval, or if
        the frame rate is variable, where its duration can be long.
        """
        start_time, end_time = start or 0, math.inf if end is None else end
        start_index = int(np.searchsorted(self.times, start_time - TIME_TOLERANCE))
        stop_index = int(np.searchsorted(self.times, end_time + TIME_TOLERANCE))
        is_valid_interval = start_time <= end_time and start_time < self.duration
        if is_valid_interval and (start_index == stop_index or self.has_variable_rate):
            start_index = int(self.get_frame_indices_at(start_time))
        if start_index >= stop_index:
            raise VideoError(
                f"{self.name}: no frames between start={start} and end={end}; the duration is {self.duration:.2f} s."
            )
        return range(start_index, stop_index)

    def get_frame_indices_at(self, timestamps: float | np.ndarray) -> np.ndarray:
        """Return the index of the frame that is displayed at each of `timestamps`, in seconds."""
        return np.asarray(np.maximum(np.searchsorted(self.times, timestamps + TIME_TOLERANCE) - 1, 0))

    def get_range_duration(self, frame_range: range) -> float:
        """Return the seconds from the start of the first frame in `frame_range` to the end of the last."""
        if not self.has_variable_rate:
            return len(frame_range) / self.fps
        end_time = self.times[frame_range.stop] if frame_range.stop < len(self.times) else self.duration
        return float(end_time - self.times[frame_range.start])

    def read(self, indices: Sequence[int], size: Size | None = None, frame_range: range | None = None) -> Video:
        """Return the frames at `indices`, which were sampled from `frame_range` (default: the whole video).

        A frame that fails to decode is replaced by the preceding frame, with that frame's index and timestamp.
        """
        height, width = size or self.size
        if min(height, width) < 1:
            raise ValueError(f"Expected size to be a positive (height, width), got {size}.")
        description = f"{len(indices)} frames of {width}x{height}"
        validate_byte_count(len(indices) * 3 * height * width, self.name, description, "Read fewer or smaller frames")
        indices = [int(index) for index in indices]
        if not indices or min(indices) < 0 or max(indices) >= len(self.times):
            raise VideoError(f"{self.name}: expected frame indices in [0, {len(self.times) - 1}], got {indices}.")
        unique_indices = sorted(set(indices))
        frames = self._load_frames(unique_indices, (height, width))
        if unique_indices != indices:
            frames = frames[np.searchsorted(unique_indices, indices).tolist()]
        return Video(
            frames=frames,
            indices=self._get_source_indices(indices),
            timestamps=self._get_timestamps(indices),
            fps=self.fps,
            total_frames=self._count_source_frames(frame_range or range(len(self.times))),
            duration=self.duration,
            from_images=self.from_images,
        )

    def _get_source_indices(self, indices: list[int]) -> list[int]:
        return indices

    def _get_timestamps(self, indices: list[int]) -> list[float]:
        return self.times[indices].tolist()

    def _count_source_frames(self, frame_range: range) -> int:
        return len(frame_range)

    @abstractmethod
    def _load_frames(self, indices: list[int], size: Size) -> torch.Tensor: ...
