"""Convert decoded frames to RGB with their display aspect ratio and orientation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from ..frames import Size
from .hdr import HLG, PQ, apply_tone_mapping

# Older PyAV scales on one thread, and assumes limited-range BT.601 by default.
HAS_LEGACY_SCALER = "threads" not in (VideoReformatter.reformat.__doc__ or "")
# Code points of ITU-T H.273: BT.709, FCC, SMPTE 240M and both BT.2020 matrices.
NON_BT601_MATRICES = (1, 4, 7, 9, 10)
RGB_MATRIX = 0
# A more extreme sample aspect ratio is treated as an invalid header.
MAX_PIXEL_ASPECT = 16


@dataclass(frozen=True)
class Orientation:
    """A display matrix as steps: swap the axes, flip them, then rotate clockwise by `rotation_degrees`."""

    swaps_axes: bool = False
    flips_x: bool = False
    flips_y: bool = False
    rotation_degrees: float = 0.0

    @classmethod
    def from_frame(cls, frame: VideoFrame) -> "Orientation":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # The point (x, y) maps to (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if a * d == b * c:
            return cls()
        degrees = round(math.degrees(math.atan2(b / math.hypot(b, d), a / math.hypot(a, c))))
        if abs(degrees - 90 * round(degrees / 90)) > 1:
            return cls(flips_y=a * d < b * c, rotation_degrees=degrees)
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    @property
    def is_right_angle_rotation(self) -> bool:
        return not self.rotation_degrees and (self.swaps_axes + self.flips_x + self.flips_y) % 2 == 0


@dataclass(frozen=True)
class DisplayTransform:
    """The display size, orientation and color space of a stream, determined by its first frame."""

    size: Size
    orientation: Orientation
    transfer: int
    primaries: int
    is_format_1_compatible: bool  # reader version 1 applied only rotations by multiples of 90 degrees

    @classmethod
    def from_frame(cls, frame: VideoFrame, stream: VideoStream) -> "DisplayTransform":
        aspect = float(stream.sample_aspect_ratio or 1)
        if not 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT:
            aspect = 1
        height, width = frame.height, max(1, round(frame.width * aspect))
        orientation, codec = Orientation.from_frame(frame), stream.codec_context
        has_default_colors = codec.color_trc not in (PQ, HLG) and not _get_color_kwargs(frame)
        return cls(
            size=(width, height) if orientation.swaps_axes else (height, width),
            orientation=orientation,
            transfer=codec.color_trc,
            primaries=codec.color_primaries,
            is_format_1_compatible=width == frame.width and orientation.is_right_angle_rotation and has_default_colors,
        )


def _get_color_kwargs(frame: VideoFrame) -> dict[str, int]:
    """Return the color space arguments that the legacy scaler needs for `frame`."""
    is_non_default = frame.colorspace in NON_BT601_MATRICES or frame.color_range == ColorRange.JPEG
    if not HAS_LEGACY_SCALER or not is_non_default or frame.format.is_rgb or frame.format.has_palette:
        return {}
    return {
        "src_colorspace": frame.colorspace,
        "src_color_range": frame.color_range,
        "dst_colorspace": RGB_MATRIX,
        "dst_color_range": ColorRange.JPEG,
    }


class FrameConverter:
    """Applies a `DisplayTransform` to decoded frames. It is not thread-safe."""

    def __init__(self, transform: DisplayTransform) -> None:
        self._transform = transform
        self._scaler = VideoReformatter()

    def convert_frame(self, frame: VideoFrame, output: np.ndarray) -> None:
        """Write `frame` to the uint8 array `output` with shape (3, H, W)."""
        orientation = self._transform.orientation
        _, height, width = output.shape
        if orientation.rotation_degrees:
            # Rotate before resizing, because rotating a stretched image shears it.
            image = Image.fromarray(self._resize_and_orient(frame, *self._transform.size))
            image = image.rotate(-orientation.rotation_degrees, Image.Resampling.BILINEAR)
            pixels = np.asarray(image.resize((width, height)))
        else:
            pixels = self._resize_and_orient(frame, height, width)
        output[...] = pixels.transpose(2, 0, 1)

    def _resize_and_orient(self, frame: VideoFrame, height: int, width: int) -> np.ndarray:
        orientation = self._transform.orientation
        if orientation.swaps_axes:
            pixels = self._convert_to_rgb(frame, width, height).swapaxes(0, 1)
        else:
            pixels = self._convert_to_rgb(frame, height, width)
        return pixels[:: -1 if orientation.flips_y else 1, :: -1 if orientation.flips_x else 1]

    def _convert_to_rgb(self, frame: VideoFrame, height: int, width: int) -> np.ndarray:
        # Concatenated recordings can change the transfer function mid-stream. Older PyAV has no per-frame value.
        transfer = getattr(frame, "color_trc", self._transform.transfer)
        primaries = getattr(frame, "color_primaries", self._transform.primaries)
        is_hdr = transfer in (PQ, HLG)
        # The caller already runs one converter per thread.
        scaler_kwargs: dict[str, Any] = _get_color_kwargs(frame) if HAS_LEGACY_SCALER else {"threads": 1}
        pixel_format = "rgb48le" if is_hdr else "rgb24"
        frame = self._scaler.reformat(frame, width, height, pixel_format, interpolation="BICUBIC", **scaler_kwargs)
        return apply_tone_mapping(frame.to_ndarray(), transfer, primaries) if is_hdr else frame.to_ndarray()
