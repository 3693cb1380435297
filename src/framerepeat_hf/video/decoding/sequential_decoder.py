"""Decode a file from its start. This is the slow fallback for files in which seeking is unreliable."""

import itertools
from collections.abc import Iterator, Mapping

import av
import numpy as np
import torch
from av import Packet, VideoFrame
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from ..frames import VideoError
from ..input_files import LocalFile
from .container import open_stream, read_packets
from .transforms import DisplayTransform, FrameConverter

MAX_THREADS = 16
# These leave the corrupt region of a frame unwritten, and report no error without err_detect=explode.
CODECS_WITH_SILENT_CORRUPTION = ("hevc", "mjpeg")


def get_thread_count() -> int:
    return min(MAX_THREADS, torch.get_num_threads())


def configure_decoder(stream: VideoStream, thread_count: int, strict: bool) -> VideoCodecContext:
    """Return the stream's decoder. With `strict`, it reports all corruption but drops recoverable frames.

    With several threads it can also report false positives, so callers confirm an error with one thread.
    """
    codec = stream.codec_context
    # In FFmpeg 7.1, Theora's frame threads crash the process after a seek.
    codec.thread_type = "SLICE" if codec.name == "theora" else "AUTO"
    codec.thread_count = thread_count
    # H.264 flags a corrupt frame, but with several threads the frame may be returned before the flag is set.
    if strict and (codec.name in CODECS_WITH_SILENT_CORRUPTION or (codec.name == "h264" and thread_count > 1)):
        codec.options = {"err_detect": "explode"}
    return codec


class SequentialDecoder:
    """Iterates over the decodable frames in display order. `found_corruption` covers the packets read so far.

    Error concealment depends on the thread count, so a corrupt file must be decoded with one thread.
    """

    def __init__(
        self, container: InputContainer, stream: VideoStream, thread_count: int = 1, strict: bool = False
    ) -> None:
        self._container, self._stream = container, stream
        self._codec = configure_decoder(stream, thread_count, strict)
        self._has_seen_keyframe = False
        self.found_corruption = False

    def __iter__(self) -> Iterator[VideoFrame]:
        for packet in read_packets(self._container, self._stream):
            self._has_seen_keyframe |= packet.is_keyframe
            yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: Packet | None) -> list[VideoFrame]:
        try:
            frames = self._codec.decode(packet)
        except av.error.BlockingIOError:
            # An earlier error left frames buffered, and PyAV receives none until the decoder accepts a packet.
            frames = self._decode_packet(None)
            self._codec.flush_buffers()
            return frames + self._decode_packet(packet)
        except av.FFmpegError:
            # A recording that begins mid-stream has undecodable packets before its first keyframe.
            self.found_corruption |= self._has_seen_keyframe
            return []
        self.found_corruption |= any(frame.is_corrupt for frame in frames)
        return frames


def decode_sequentially(
    file: LocalFile, transform: DisplayTransform, buffers: Mapping[int, np.ndarray], is_corrupt: bool
) -> None:
    """Fill `buffers`, whose keys are indices among the decodable frames."""
    converter, decoded_count = FrameConverter(transform), 0
    with open_stream(file) as (container, stream):
        decoder = SequentialDecoder(container, stream, 1 if is_corrupt else get_thread_count())
        for frame_index, frame in enumerate(itertools.islice(decoder, max(buffers) + 1)):
            if frame_index in buffers:
                converter.convert_frame(frame, buffers[frame_index])
                decoded_count += 1
    if decoded_count < len(buffers):
        raise VideoError(f"{file.name}: expected {len(buffers)} indexed frames to decode, got {decoded_count}.")
