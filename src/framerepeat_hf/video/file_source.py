"""The `VideoSource` for an encoded video."""

import logging
from collections.abc import Generator
from functools import cached_property

import numpy as np
import torch
from av.container import InputContainer
from av.video.stream import VideoStream

from ..utils.storage import hash_values
from .base import TIME_TOLERANCE, VideoSource
from .decoding.audio import decode_audio
from .decoding.bitstream import has_encoder_workarounds
from .decoding.container import get_nominal_fps, get_time_base, get_video_streams, open_stream
from .decoding.index import FrameIndex, build_index, build_index_by_decoding
from .decoding.seek_decoder import UnreliableSeekError, decode_by_seeking
from .decoding.sequential_decoder import SequentialDecoder, decode_sequentially
from .decoding.timeline import is_variable_rate
from .decoding.transforms import DisplayTransform
from .frames import Size, VideoError
from .input_files import LocalFile

logger = logging.getLogger(__name__)

# Increment with every change that alters the frames or timestamps of any file.
READER_VERSION = 2


def compute_source_fingerprint(content_hash: str) -> str:
    return hash_values(READER_VERSION, content_hash)


class FileSource(VideoSource):
    """Decodes by seeking, and falls back to sequential decoding once a seek is found to be unreliable.

    `times` never changes after the file is opened, because callers store indices into it.
    """

    is_immutable = True

    def __init__(self, source: object) -> None:
        self._file = LocalFile(source)
        self.name, self.path = self._file.name, self._file.path
        with self._file.verify_unchanged():
            self._load_index()

    def _load_index(self) -> None:
        index = build_index(self._file)
        with open_stream(self._file) as (container, stream):
            decoder = SequentialDecoder(container, stream)
            first_frame = next(iter(decoder), None)
            if first_frame is None:
                raise VideoError(f"{self.name}: no frame of the video stream can be decoded.")
            self._transform = DisplayTransform.from_frame(first_frame, stream)
            self.fps = get_nominal_fps(stream)
            self._is_format_1_stream = _is_format_1_stream(container, stream, index)
        if index.pts is not None and (first_frame.pts != index.pts[0] or decoder.found_corruption):
            index = build_index_by_decoding(self._file)
        self._set_index(index)
        self._last_frame_duration = index.last_frame_duration
        self.times, self.keyframes, self.size = index.times, index.keyframes, self._transform.size
        self.has_variable_rate = is_variable_rate(self.times)
        interval_count = len(self.times) - 1
        if abs(interval_count - self.times[-1] * self.fps) > 1:
            self.fps = interval_count / float(self.times[-1])

    def _set_index(self, index: FrameIndex) -> None:
        self._index = index
        if index.is_corrupt:
            logger.warning("%s: the video is corrupt; using the %d frames that decode.", self.name, len(index.times))

    @cached_property
    def fingerprint(self) -> str:
        return compute_source_fingerprint(self.content_hash)

    @property
    def content_hash(self) -> str:
        return self._file.content_hash

    @property
    def is_format_1_compatible(self) -> bool:
        """See `VideoSource`. It becomes False when a read detects corruption."""
        has_compatible_frames = self._is_format_1_stream and self._transform.is_format_1_compatible
        return self._index.pts is not None and has_compatible_frames and not self.has_variable_rate

    @property
    def duration(self) -> float:
        if self.has_variable_rate and self._last_frame_duration > 0:
            return float(self.times[-1]) + self._last_frame_duration
        return super().duration

    @cached_property
    def has_audio(self) -> bool:
        with self._file.verify_unchanged(), open_stream(self._file) as (container, _):
            return bool(container.streams.audio)

    def iterate_audio(self, sample_rate: int) -> Generator[np.ndarray, None, None]:
        """Yield the default audio stream as blocks of mono float32 samples, on the timeline of `times`."""
        with self._file.verify_unchanged():
            yield from decode_audio(self._file, sample_rate, self.duration, self._index.pts is not None)

    def _load_frames(self, indices: list[int], size: Size) -> torch.Tensor:
        frames = torch.empty((len(indices), 3, *size), dtype=torch.uint8)
        with self._file.verify_unchanged():
            self._decode_frames(indices, frames.numpy())
        return frames

    def _decode_frames(self, indices: list[int], output: np.ndarray) -> None:
        if self._index.pts is not None:
            try:
                decode_by_seeking(self._file, self._index, self._transform, dict(zip(indices, output, strict=True)))
                return
            except UnreliableSeekError:
                self._set_index(build_index_by_decoding(self._file))
        decoded_indices = self._get_decoded_indices(indices)
        # Where frames are lost, several indices map to one frame. It is decoded into the last of their buffers.
        buffers = dict(zip(decoded_indices.tolist(), output, strict=True))
        decode_sequentially(self._file, self._transform, buffers, self._index.is_corrupt)
        for duplicate_index in np.flatnonzero(decoded_indices[:-1] == decoded_indices[1:]):
            output[duplicate_index] = buffers[decoded_indices[duplicate_index]]

    def _get_decoded_indices(self, indices: list[int]) -> np.ndarray:
        """Map indices into `times` to the frames of the current `FrameIndex` that are displayed at those times."""
        if self._index.times is self.times:
            return np.array(indices)
        return np.searchsorted(self._index.times, self.times[indices] + TIME_TOLERANCE) - 1

    def _get_source_indices(self, indices: list[int]) -> list[int]:
        if self._index.times is self.times:
            return indices
        return self.get_frame_indices_at(np.array(self._get_timestamps(indices))).tolist()

    def _get_timestamps(self, indices: list[int]) -> list[float]:
        return self._index.times[self._get_decoded_indices(indices)].tolist()


def _is_format_1_stream(container: InputContainer, stream: VideoStream, index: FrameIndex) -> bool:
    """Reader version 1 always used the first stream and its raw timestamps, and seeked past its first packet."""
    is_first_stream = stream.index == get_video_streams(container)[0].index
    may_lack_pts = stream.codec_context.has_b_frames and not index.is_reordered
    if index.pts is None or may_lack_pts or index.is_trimmed or has_encoder_workarounds(stream):
        return False
    return is_first_stream and np.allclose(index.times, (index.pts - index.pts[0]) * get_time_base(stream))
