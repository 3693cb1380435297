"""Decode selected frames by seeking to keyframes, and detect seeks that are unreliable."""

import itertools
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

import av
import numpy as np
from av import Packet, VideoFrame
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream

from ..input_files import LocalFile
from .container import open_stream, read_packets
from .index import FrameIndex
from .sequential_decoder import configure_decoder, get_thread_count
from .transforms import DisplayTransform, FrameConverter

# In HEVC, "non-reference" frames can still be referenced by higher temporal layers.
CODECS_WITH_SKIPPABLE_FRAMES = ("h264", "mpeg2video")
# These order their frames by picture type alone, so one corrupt bit reorders them without an error.
CODECS_ORDERED_BY_TYPE = ("mpeg1video", "mpeg2video", "mpeg4")
PREDICTED_PICTURE_TYPES = (PictureType.P, PictureType.B, PictureType.S)


class UnreliableSeekError(Exception):
    """Seeking may return different frames than sequential decoding."""


def decode_by_seeking(
    file: LocalFile, index: FrameIndex, transform: DisplayTransform, buffers: Mapping[int, np.ndarray]
) -> None:
    """Fill `buffers`, whose keys are frame indices in ascending order. Each worker decodes one GOP at a time."""
    by_keyframe = itertools.groupby(buffers, lambda frame_index: index.keyframes.searchsorted(frame_index, "right"))
    groups = [list(group) for _, group in by_keyframe]
    worker_count = min(get_thread_count(), len(groups))

    def run_worker(queue: SimpleQueue[list[int]], has_failed: threading.Event, thread_count: int) -> None:
        converter = FrameConverter(transform)
        with open_stream(file) as (container, stream):
            decoder = _SeekDecoder(container, stream, index, thread_count)
            try:
                while not has_failed.is_set():
                    for frame_index, frame in decoder.decode_group(queue.get_nowait()):
                        converter.convert_frame(frame, buffers[frame_index])
            except Empty:
                return
            except (UnreliableSeekError, av.FFmpegError):
                has_failed.set()

    # A multithreaded decoder can report false positives, so a failure is retried with one thread per worker.
    for thread_count in sorted({max(1, get_thread_count() // len(groups)), 1}, reverse=True):
        queue: SimpleQueue[list[int]] = SimpleQueue()
        for group in groups:
            queue.put(group)
        has_failed = threading.Event()
        with ThreadPoolExecutor(worker_count) as executor:
            for future in [executor.submit(run_worker, queue, has_failed, thread_count) for _ in range(worker_count)]:
                future.result()
        if not has_failed.is_set():
            return
    raise UnreliableSeekError


class _SeekDecoder:
    """Reuses one codec context for successive groups of frames."""

    def __init__(self, container: InputContainer, stream: VideoStream, index: FrameIndex, thread_count: int) -> None:
        assert index.pts is not None
        self._container, self._stream, self._index, self._pts = container, stream, index, index.pts
        self._codec = configure_decoder(stream, thread_count, strict=True)
        self._is_primed = False

    def decode_group(self, frame_indices: list[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Seek once, and yield each of `frame_indices` with its frame."""
        self._prime_decoder(frame_indices[0])
        indices_by_pts = {int(self._pts[frame_index]): frame_index for frame_index in frame_indices}
        expected_pts = set(indices_by_pts) | self._get_verification_pts(frame_indices)
        keyframe_pts, packets = self._seek_to_keyframe(frame_indices[0])
        if keyframe_pts in self._pts:
            # A decoder may drop a false keyframe, and start later with a frame that is only approximately correct.
            expected_pts.add(keyframe_pts)
        previous_pts = keyframe_pts - 1
        for frame in self._decode_packets(packets, set(expected_pts)):
            if frame.pts is None:
                raise UnreliableSeekError
            # An open GOP starts with frames that reference the previous GOP.
            if frame.pts < keyframe_pts and previous_pts < keyframe_pts:
                continue
            is_false_keyframe = frame.pts == keyframe_pts and frame.pict_type in PREDICTED_PICTURE_TYPES
            if frame.is_corrupt or frame.pts <= previous_pts or is_false_keyframe:
                raise UnreliableSeekError
            previous_pts = frame.pts
            expected_pts.discard(frame.pts)
            if frame.pts in indices_by_pts:
                yield indices_by_pts[frame.pts], frame
        if expected_pts:
            raise UnreliableSeekError

    def _prime_decoder(self, frame_index: int) -> None:
        """Decode the first keyframe once. It can set stream-wide state, such as workarounds for encoder bugs."""
        keyframes = self._index.keyframes
        if not self._is_primed and len(keyframes) > 1 and frame_index >= keyframes[1]:
            packets = read_packets(self._container, self._stream)
            if keyframe := next((packet for packet in packets if packet.is_keyframe), None):
                self._codec.decode(keyframe)
                self._codec.decode(None)
        self._is_primed = True

    def _get_verification_pts(self, frame_indices: list[int]) -> set[int]:
        """Return the pts of each frame's successor, if the pts may not match the decoder's output order.

        A frame that is displayed later than its pts is output after its successor, which exposes the mismatch.
        """
        is_order_reliable = self._index.is_reordered and self._codec.name not in CODECS_ORDERED_BY_TYPE
        if is_order_reliable or not self._codec.has_b_frames:
            return set()
        return {int(self._pts[frame_index + 1]) for frame_index in frame_indices if frame_index + 1 < len(self._pts)}

    def _decode_packets(self, packets: Iterator[Packet], pending_pts: set[int]) -> Iterator[VideoFrame]:
        """Decode until a packet was sent for each of `pending_pts`, skipping other non-reference frames."""
        can_skip = self._codec.name in CODECS_WITH_SKIPPABLE_FRAMES
        for packet in packets:
            if can_skip:
                self._codec.skip_frame = "DEFAULT" if packet.pts in pending_pts else "NONREF"
            pending_pts.discard(packet.pts)
            yield from self._codec.decode(packet)
            if not pending_pts:
                break
        yield from self._codec.decode(None)

    def _seek_to_keyframe(self, frame_index: int) -> tuple[int, Iterator[Packet]]:
        """Return the pts of a keyframe at or before `frame_index`, and the packets that start with it.

        Seeks overshoot in MPEG-TS and in open GOPs, so they are verified and retried with exponential backoff.
        """
        assert self._stream.time_base is not None
        target_pts, ticks_per_second = int(self._pts[frame_index]), max(1, round(1 / self._stream.time_base))
        backoff = 0
        while True:
            self._container.seek(target_pts - backoff, stream=self._stream)
            packets = read_packets(self._container, self._stream)
            keyframe = next((packet for packet in packets if packet.is_keyframe), None)
            if keyframe is not None and keyframe.pts is not None and keyframe.pts <= target_pts:
                offsets = self._index.keyframe_offsets
                if offsets is not None and offsets.get(keyframe.pts) != keyframe.pos:
                    raise UnreliableSeekError
                return keyframe.pts, itertools.chain([keyframe], packets)
            if target_pts - backoff < self._pts[0] - ticks_per_second:
                raise UnreliableSeekError
            backoff = backoff * 2 or max(1, ticks_per_second // 2)
