"""The `VideoSource` classes for frames that are already decoded or sampled."""

import io
import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps

from .base import VideoSource
from .frames import Size, Video, VideoError
from .input_files import BYTES_TYPES, LocalFile, find_local_path, get_display_name, is_video_file
from .pixels import resize_frames, to_channels_first, to_uint8

FRAME_LIST_FPS = 2.0


class FrameListSource(VideoSource):
    """Images, image files, an array or a tensor. Every frame is resized to the size of the first."""

    def __init__(self, frames: Sequence[object] | np.ndarray | torch.Tensor, fps: float = FRAME_LIST_FPS) -> None:
        self.name = "the frame list"
        if not len(frames):
            raise VideoError("Expected at least one frame, got an empty frame list.")
        if not fps > 0:
            raise ValueError(f"Expected sample_fps to be positive, got {fps}.")
        self._items = list(frames) if isinstance(frames, list | tuple) else to_uint8(to_channels_first(frames))
        # Local image files are opened now, so that a later change to one is detected.
        items = self._items if isinstance(self._items, list) else []
        self._files = {index: LocalFile(item) for index, item in enumerate(items) if _is_existing_path(item)}
        self.is_immutable = len(self._files) == len(frames)
        self.from_images = isinstance(frames[0], str | os.PathLike)
        self.fps = float(fps)
        self.keyframes = np.arange(len(frames))
        self.times = self.keyframes / self.fps
        height, width = self._load_frame(0).shape[-2:]
        self.size = height, width

    def _load_frame(self, index: int) -> torch.Tensor:
        item = self._items[index]
        if isinstance(item, str) and item.startswith("data:image"):
            item = _load_image_uri(item)
        elif isinstance(item, BYTES_TYPES):
            item = _open_image(io.BytesIO(item), f"{self.name}, frame {index}")
        elif is_video_file(item):
            file = self._files.get(index) or LocalFile(item)
            with file.verify_unchanged():
                item = _open_image(file.path, file.name)
        return to_uint8(to_channels_first([item]))

    def _load_frames(self, indices: list[int], size: Size) -> torch.Tensor:
        frames = torch.empty((len(indices), 3, *size), dtype=torch.uint8)
        for output_frame, index in zip(frames, indices, strict=True):
            output_frame.copy_(resize_frames(self._load_frame(index), size)[0])
        return frames


def _is_existing_path(item: object) -> bool:
    path = find_local_path(item) if isinstance(item, str | os.PathLike) else None
    return path is not None and os.path.isfile(path) and os.path.getsize(path) > 0


def _load_image_uri(uri: str) -> Image.Image:
    from transformers.image_utils import load_image

    try:
        return load_image(uri)
    except (ValueError, OSError, IndexError):
        # The original message contains the whole URI.
        raise VideoError(f"{get_display_name(uri)}: not a readable image.") from None


def _open_image(file: str | io.BytesIO, name: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise VideoError(f"{name}: not a readable image ({error}).") from error


class SampledSource(FrameListSource):
    """Wraps a `Video`, and preserves the source indices and timestamps of its frames."""

    def __init__(self, video: Video) -> None:
        super().__init__(video.frames, video.fps)
        self.video, self.from_images = video, video.from_images
        self.times = np.array(video.timestamps)

    @property
    def duration(self) -> float:
        return self.video.duration or super().duration

    def _get_source_indices(self, indices: list[int]) -> list[int]:
        return [self.video.indices[index] for index in indices]

    def _count_source_frames(self, frame_range: range) -> int:
        return round(self.video.total_frames * len(frame_range) / len(self.video))
