"""`Video`, which holds sampled frames and their timestamps, and the limit on its size."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import torch

from ..utils.caches import hash_tensor

Size = tuple[int, int]  # (height, width)
MAX_BYTES_VARIABLE = "FRAMEREPEAT_MAX_VIDEO_BYTES"
DEFAULT_MAX_BYTES = 4 * 2**30


def limit_shorter_side(size: Size, shorter_side: int) -> Size:
    scale = min(1, shorter_side / min(size))
    return round(size[0] * scale), round(size[1] * scale)


class VideoError(ValueError):
    """A video cannot be read. The message names the file and the cause."""


def validate_byte_count(byte_count: int, video_name: str, description: str, remedy: str) -> None:
    max_bytes = int(os.environ.get(MAX_BYTES_VARIABLE, DEFAULT_MAX_BYTES))
    if byte_count > max_bytes:
        raise VideoError(
            f"{video_name}: {description} would require {byte_count / 2**30:.1f} GiB, which exceeds the memory "
            f"limit of {max_bytes / 2**30:.1f} GiB. {remedy}, or increase {MAX_BYTES_VARIABLE}."
        )


class _FrameDigests(Sequence[str]):
    """Hashes a frame on each access, because an in-place NumPy edit does not increment the tensor's version."""

    def __init__(self, frames: torch.Tensor) -> None:
        self._frames = frames

    def __len__(self) -> int:
        return len(self._frames)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        frames = self._frames[index]
        return list(map(hash_tensor, frames)) if isinstance(index, slice) else hash_tensor(frames)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


@dataclass(frozen=True, eq=False)
class Video:
    """Frames sampled from a video.

    Attributes:
        frames: uint8 tensor (T, 3, H, W), upright.
        indices: each frame's index in the source, in display order.
        timestamps: seconds from the first displayed frame.
        fps: the source's mean frame rate.
        total_frames: the number of source frames in the sampled range.
        duration: the duration of the whole source in seconds, or None if it is unknown.
        from_images: whether the frames are image files, which other videos may share.
    """

    frames: torch.Tensor
    indices: list[int]
    timestamps: list[float]
    fps: float
    total_frames: int
    duration: float | None = None
    from_images: bool = False

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def digests(self) -> Sequence[str]:
        """A hash of each frame's current content."""
        return _FrameDigests(self.frames)

    def take(self, positions: Sequence[int]) -> "Video":
        """Return the frames at the indices `positions`, with their source indices and timestamps."""
        return replace(
            self,
            frames=self.frames[list(positions)],
            indices=[self.indices[index] for index in positions],
            timestamps=[self.timestamps[index] for index in positions],
        )

    def metadata(self, order: Sequence[int] | None = None) -> dict[str, Any]:
        """Return the fields of transformers' `VideoMetadata` for the frames at `order` (default: all).

        Processors compute a timestamp as index / fps. That does not hold at a variable frame rate, so in that
        case the indices are milliseconds and fps is 1000.
        """
        order = range(len(self)) if order is None else order
        indices, timestamps = [self.indices[index] for index in order], [self.timestamps[index] for index in order]
        fps, total_frames = self.fps, self.total_frames
        if any(abs(index / fps - time) > 0.5 / fps for index, time in zip(indices, timestamps, strict=True)):
            indices = [round(time * 1000) for time in timestamps]
            fps, total_frames = 1000.0, round(total_frames / fps * 1000)
        return {
            "fps": fps,
            "frames_indices": indices,
            "total_num_frames": total_frames,
            "duration": self.duration,
            "video_backend": "pyav",
        }

    @classmethod
    def from_metadata(cls, frames: torch.Tensor, metadata: Mapping[str, Any], default_fps: float) -> "Video":
        """Wrap externally sampled frames, with timestamps computed from their `VideoMetadata` fields."""
        fps = metadata.get("fps") or default_fps
        total_frames = metadata.get("total_num_frames") or len(frames)
        indices = metadata.get("frames_indices")
        if indices is None:
            indices = torch.linspace(0, total_frames - 1, len(frames)).round()
        # Some decoders return fractional indices, which the base processors do not round.
        indices = [int(index) if index == int(index) else float(index) for index in indices]
        if len(indices) != len(frames):
            raise ValueError(f"Expected {len(frames)} frames_indices in video_metadata, got {len(indices)}.")
        return cls(frames, indices, [index / fps for index in indices], fps, total_frames, metadata.get("duration"))
