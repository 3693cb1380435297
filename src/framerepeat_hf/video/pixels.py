"""Layout, dtype and size conversions for decoded frames."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from qwen_vl_utils.vision_process import to_rgb

from .frames import Size, VideoError


def resize_frames(frames: torch.Tensor, size: Size) -> torch.Tensor:
    if frames.shape[-2:] == size:
        return frames
    return torch.nn.functional.interpolate(frames, size, mode="bicubic", antialias=True)


def to_channels_first(frames: object) -> torch.Tensor:
    """Convert an array, tensor or list of images to one tensor (T, 3, H, W), without rescaling its values.

    The images of a list are resized to the size of the first.
    """
    tensor = _stack_images(frames) if isinstance(frames, list | tuple) else _convert_to_tensor(frames)
    if tensor.ndim == 4 and tensor.shape[1] not in (1, 3):
        tensor = tensor.permute(0, 3, 1, 2)
    if tensor.ndim != 4 or tensor.shape[1] not in (1, 3) or not tensor.numel():
        raise VideoError(f"Expected frames with shape (T, 3, H, W) or (T, H, W, 3), got {(*tensor.shape,)}.")
    return tensor.expand(-1, 3, -1, -1)


def to_uint8(frames: torch.Tensor) -> torch.Tensor:
    """Convert frames in [0, 255], or floats in [0, 1], to uint8 on the CPU."""
    if frames.dtype == torch.uint8:
        return frames.cpu()
    is_unit_range = frames.is_floating_point() and frames[0].max() <= 1 and frames.max() <= 1
    output = torch.empty(frames.shape, dtype=torch.uint8)
    for output_frame, frame in zip(output, frames, strict=True):
        output_frame.copy_((frame * (255.0 if is_unit_range else 1.0)).round_().clamp_(0, 255))
    return output


def _stack_images(images: Sequence[object]) -> torch.Tensor:
    if not images:
        raise VideoError("Expected at least one frame, got an empty frame list.")
    tensors = [_convert_to_tensor(image) for image in images]
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return torch.stack(tensors)
    frames = [to_channels_first(tensor[None]) for tensor in tensors]
    height, width = frames[0].shape[-2:]
    return torch.cat([_resize_within_range(frame, (height, width)) for frame in frames])


def _resize_within_range(frame: torch.Tensor, size: Size) -> torch.Tensor:
    if frame.dtype == torch.uint8:
        return resize_frames(frame, size)
    # Bicubic interpolation overshoots, and a value above 1 would make `to_uint8` assume the range [0, 255].
    return resize_frames(frame.float(), size).clamp(frame.min(), frame.max()).to(frame.dtype)


def _convert_to_tensor(pixels: object) -> torch.Tensor:
    if isinstance(pixels, Image.Image):
        pixels = np.array(to_rgb(pixels))
    return pixels if isinstance(pixels, torch.Tensor) else torch.from_numpy(np.ascontiguousarray(pixels))
