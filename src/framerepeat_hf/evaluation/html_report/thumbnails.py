"""The frames that the page embeds: their selection within a size limit, decoding and encoding."""

import base64
from collections.abc import Collection, Iterable, Mapping, Sequence
from io import BytesIO
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...video import VideoError
from ..metrics import TIMESTAMP_DIGITS
from .sources import FramesUnavailableError, RecordedVideo

# At about 4 kB each, these keep the thumbnails of a page under 100 MB.
MAX_THUMBNAILS = 16_000
# The limits on the frames of one strip, of which the page uses the largest that fits `MAX_THUMBNAILS`.
STRIP_LENGTHS = (128, 64, 32, 16, 8, 4)
MAX_WIDTH, MAX_HEIGHT = 192, 144
WEBP_QUALITY = 55
FRAMES_PER_READ = 256
TIMESTAMP_TOLERANCE = 10**-TIMESTAMP_DIGITS

# One question's video, and the timestamps of each strip of frames that the page displays for it.
QuestionStrips = tuple[RecordedVideo, Sequence[Sequence[float]]]


def subsample_timestamps(timestamps: Sequence[float], max_count: int) -> list[float]:
    """Return at most `max_count` of `timestamps`, uniformly spaced and including the first and the last."""
    count = min(max_count, len(timestamps))
    return [timestamps[round(index * (len(timestamps) - 1) / max(1, count - 1))] for index in range(count)]


def select_thumbnails(questions: Sequence[QuestionStrips]) -> tuple[int, int, dict[RecordedVideo, set[float]]]:
    """Return the strip length, the number of leading `questions` that get frames, and each video's timestamps."""
    for strip_length in STRIP_LENGTHS:
        timestamps_by_video: dict[RecordedVideo, set[float]] = {}
        thumbnail_count = question_count = 0
        for video, strips in questions:
            timestamps = {timestamp for strip in strips for timestamp in subsample_timestamps(strip, strip_length)}
            thumbnail_count += len(timestamps.difference(timestamps_by_video.get(video, ())))
            if thumbnail_count > MAX_THUMBNAILS:
                break
            timestamps_by_video.setdefault(video, set()).update(timestamps)
            question_count += 1
        if question_count == len(questions):
            break
    return strip_length, question_count, timestamps_by_video


def read_thumbnails(
    video: RecordedVideo, timestamps: Collection[float], results_directory: Path, video_root: str | None
) -> Mapping[float, str]:
    """Return a base64 WebP image for each of `timestamps`, or raise `FramesUnavailableError`."""
    try:
        source, source_timestamps = video.open_source(results_directory, video_root)
        height, width = source.size
        scale = min(1, MAX_HEIGHT / height, MAX_WIDTH / width)
        size = max(1, round(height * scale)), max(1, round(width * scale))
        thumbnails: dict[float, str] = {}
        for batch in batched(sorted(timestamps), FRAMES_PER_READ):
            frame_indices = _find_frame_indices(source_timestamps, batch)
            decoded = source.read(frame_indices, size)
            # The reader substitutes an earlier frame for one that fails to decode.
            if decoded.timestamps != source.times[frame_indices].tolist():
                raise FramesUnavailableError("a frame of the video failed to decode")
            thumbnails |= dict(zip(batch, map(_encode_frame, decoded.frames), strict=True))
        return thumbnails
    except (VideoError, OSError) as error:
        raise FramesUnavailableError("the video cannot be read") from error


def _find_frame_indices(source_timestamps: np.ndarray, timestamps: Iterable[float]) -> list[int]:
    frame_indices = []
    for timestamp in timestamps:
        matches = np.flatnonzero(abs(source_timestamps - timestamp) <= TIMESTAMP_TOLERANCE)
        if len(matches) != 1:
            raise FramesUnavailableError("a recorded timestamp does not identify one frame of the video")
        frame_indices.append(int(matches[0]))
    return frame_indices


def _encode_frame(frame: torch.Tensor) -> str:
    Image.fromarray(frame.permute(1, 2, 0).numpy()).save(buffer := BytesIO(), "WEBP", quality=WEBP_QUALITY, method=2)
    return base64.b64encode(buffer.getvalue()).decode()
