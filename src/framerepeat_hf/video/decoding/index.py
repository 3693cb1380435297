"""Build the index of a file's displayed frames and their timestamps, with the cheapest reliable method."""

import itertools
import os
from dataclasses import dataclass, field

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from ..frames import VideoError
from ..input_files import LocalFile
from .bitstream import PacketInspector, has_seekable_codec
from .container import get_nominal_fps, get_time_base, open_stream, read_packets
from .mp4 import has_stateful_keyframes, validate_box_sizes
from .sequential_decoder import SequentialDecoder, get_thread_count
from .timeline import BROADCAST_FORMATS, REORDER_WINDOW, compute_display_times, split_at_discontinuities
from .truncation import has_complete_length

# A file may end this much before the duration in its header without counting as truncated.
MAX_MISSING_SECONDS = 1.0
# Demuxing a short MP4 is cheap, and detects corruption that its header does not show.
SHORT_FILE_FRAMES, SHORT_FILE_BYTES = 1000, 2**24


@dataclass(frozen=True)
class FrameIndex:
    """The displayed frames of a file, in display order.

    Attributes:
        times: seconds from the first frame.
        keyframes: the frame indices at which decoding can start.
        pts: presentation timestamps in the stream's time base. None if seeking is unsafe.
        last_frame_duration: in seconds, or 0 if it is unknown.
        is_reordered: the packets are not sorted by pts, which shows that pts are not decoding timestamps.
        is_trimmed: leading frames were dropped because their reference frame is missing.
        keyframe_offsets: the byte offset of each keyframe by pts, if a seek can assign it a different pts.
    """

    times: np.ndarray
    keyframes: np.ndarray
    pts: np.ndarray | None
    last_frame_duration: float = 0.0
    is_reordered: bool = False
    is_trimmed: bool = False
    is_corrupt: bool = False
    keyframe_offsets: dict[int, int | None] | None = None


def build_index(file: LocalFile) -> FrameIndex:
    """Build the index from an MP4's header, or else from the packets, or else by decoding the whole file."""
    with open_stream(file) as (container, stream):
        if "mp4" in container.format.name:
            validate_box_sizes(file)
            if index := _build_index_from_header(file, container, stream):
                return index
        scan = _scan_packets(container, stream)
        if _has_early_end(scan, container, stream):
            if not has_complete_length(file, container.format.name):
                raise VideoError(f"{file.name}: the file is truncated; its packets end at {scan.end_time:.1f} s.")
            scan.inspector.found_corruption = True
        if _supports_seeking(scan, container, stream) and (index := _build_index_from_packets(scan, stream)):
            return index
    return build_index_by_decoding(file, scan.inspector.found_corruption)


def _build_index_from_header(file: LocalFile, container: InputContainer, stream: VideoStream) -> FrameIndex | None:
    """Index a long constant-rate MP4, demuxing only its first packets. Return None for any other file."""
    entries = getattr(stream, "index_entries", [])  # absent from PyAV 15, which lmms-eval pins
    frame_count = len(entries)
    if frame_count <= SHORT_FILE_FRAMES and os.path.getsize(file.path) <= SHORT_FILE_BYTES:
        return None
    if frame_count != stream.frames or frame_count < 2 or stream.start_time is None or not entries[0].is_keyframe:
        return None
    first_dts, step = entries[0].timestamp, entries[1].timestamp - entries[0].timestamp
    if step <= 0 or stream.duration != frame_count * step or not has_seekable_codec(stream):
        return None
    keyframes = []
    for frame_index, entry in enumerate(entries):
        if entry.is_discard or entry.timestamp != first_dts + frame_index * step:
            return None
        if entry.is_keyframe:
            keyframes.append(frame_index)
    if has_stateful_keyframes(file):
        return None
    pts = stream.start_time + step * np.arange(frame_count)
    leading_pts = [packet.pts or 0 for packet in itertools.islice(read_packets(container, stream), REORDER_WINDOW)]
    is_reordered = leading_pts != sorted(leading_pts)
    return FrameIndex(_convert_to_seconds(pts, stream), np.array(keyframes), pts, is_reordered=is_reordered)


@dataclass
class _PacketScan:
    """The result of one pass over the packets. `pts` starts at the first keyframe, and is in decoding order."""

    inspector: PacketInspector
    pts: list[int] = field(default_factory=list)
    keyframe_offsets: dict[int, int | None] = field(default_factory=dict)
    discarded_pts: list[int] = field(default_factory=list)  # excluded by an edit list
    dts: list[int] = field(default_factory=list)
    has_missing_pts: bool = False
    is_last_packet_corrupt: bool = False
    end_pts: int = 0
    end_time: float = 0.0  # of any stream, in seconds


def _scan_packets(container: InputContainer, stream: VideoStream) -> _PacketScan:
    scan = _PacketScan(PacketInspector(stream))
    time_bases = [get_time_base(any_stream) for any_stream in container.streams]
    for packet in read_packets(container):
        pts, dts = packet.pts, packet.dts
        end_pts = ((dts or 0) if pts is None else pts) + (packet.duration or 0)
        scan.end_time = max(scan.end_time, end_pts * time_bases[packet.stream_index])
        if packet.stream_index != stream.index:
            continue
        scan.inspector.inspect_packet(packet)
        scan.is_last_packet_corrupt = packet.is_corrupt
        if dts is not None:
            scan.dts.append(dts)
        if pts is None:
            scan.has_missing_pts = True
            continue
        if packet.is_keyframe:
            scan.keyframe_offsets[pts] = packet.pos
        if scan.keyframe_offsets:
            scan.pts.append(pts)
        if packet.is_discard:
            scan.discarded_pts.append(pts)
        else:
            scan.end_pts = max(scan.end_pts, end_pts)
    return scan


def _has_early_end(scan: _PacketScan, container: InputContainer, stream: VideoStream) -> bool:
    format_name, missing_seconds = container.format.name, 0.0
    if format_name == "avi":
        missing_seconds = (stream.frames - 1 - max(scan.dts, default=0)) * get_time_base(stream)
    elif container.duration and ("matroska" in format_name or format_name == "flv"):
        missing_seconds = container.duration / av.time_base - scan.end_time
    return scan.is_last_packet_corrupt or missing_seconds > MAX_MISSING_SECONDS


def _supports_seeking(scan: _PacketScan, container: InputContainer, stream: VideoStream) -> bool:
    if scan.has_missing_pts or not scan.pts or not has_seekable_codec(stream):
        return False
    if scan.inspector.found_corruption or scan.inspector.found_stateful_keyframe:
        return False
    if has_estimated_pts(stream) and stream.codec_context.has_b_frames:
        return False
    if container.format.name in (*BROADCAST_FORMATS, "flv") and scan.dts != sorted(scan.dts):
        return False
    timestamps = np.array(_drop_leading_frames(scan.pts)) * get_time_base(stream)
    return len(split_at_discontinuities(timestamps.tolist(), container.format.name)) == 1


def has_estimated_pts(stream: VideoStream) -> bool:
    """AVI stores only decoding timestamps, so the demuxer estimates the presentation timestamps."""
    return stream.container.format.name == "avi"


def _drop_leading_frames(packet_pts: list[int]) -> list[int]:
    """In a trimmed recording, frames displayed before the first keyframe depend on a missing reference frame."""
    return [packet_pts[0], *itertools.dropwhile(lambda pts: pts < packet_pts[0], packet_pts[1:])]


def _build_index_from_packets(scan: _PacketScan, stream: VideoStream) -> FrameIndex | None:
    """Build the index from the packets' pts. Return None if they do not identify the frames uniquely."""
    packet_pts = _drop_leading_frames(scan.pts)
    pts = np.setdiff1d(packet_pts, scan.discarded_pts)
    if not len(pts) or len(set(packet_pts)) < len(packet_pts):
        return None
    is_estimated = has_estimated_pts(stream)
    return FrameIndex(
        times=_convert_to_seconds(np.array(scan.dts[-len(pts) :]) if is_estimated else pts, stream),
        keyframes=np.unique(np.searchsorted(pts, list(scan.keyframe_offsets)).clip(max=len(pts) - 1)),
        pts=pts,
        last_frame_duration=float(scan.end_pts - pts[-1]) * get_time_base(stream),
        is_reordered=packet_pts != sorted(packet_pts),
        is_trimmed=len(packet_pts) < len(scan.pts),
        # AVI timestamps are packet counts. After a lost packet, sequential reading and seeking count differently.
        keyframe_offsets=scan.keyframe_offsets if is_estimated else None,
    )


def build_index_by_decoding(file: LocalFile, is_corrupt: bool = False) -> FrameIndex:
    """Index the frames that decode sequentially. Unless `is_corrupt`, try strict decoding first."""
    if not is_corrupt:
        for thread_count in sorted({get_thread_count(), 1}, reverse=True):
            if index := _scan_frames(file, thread_count, strict=True):
                return index
    index = _scan_frames(file, 1, strict=False)
    if index is None:
        raise VideoError(f"{file.name}: no frame of the video stream can be decoded.")
    return index


def _scan_frames(file: LocalFile, thread_count: int, strict: bool) -> FrameIndex | None:
    """Decode the whole file. Return None if no frame decodes, or if `strict` is set and the file is corrupt."""
    timestamps: list[float | None] = []
    durations = []
    with open_stream(file) as (container, stream):
        decoder = SequentialDecoder(container, stream, thread_count, strict)
        time_base, is_estimated = get_time_base(stream), has_estimated_pts(stream)
        for frame in decoder:
            if decoder.found_corruption and strict:
                break
            # Without stored pts, FFmpeg displays a frame at the dts of the packet that outputs it.
            pts = frame.dts if is_estimated else frame.pts
            timestamps.append(None if pts is None else pts * time_base)
            durations.append((frame.duration or 0) * time_base)
        if not timestamps or (decoder.found_corruption and strict):
            return None
        if is_estimated:
            durations = np.diff([timestamp for timestamp in timestamps if timestamp is not None]).tolist() or durations
        frame_duration = float(np.median(durations)) or 1 / get_nominal_fps(stream)
        times = compute_display_times(timestamps, frame_duration, container.format.name)
    return FrameIndex(times, np.array([0]), None, durations[-1], is_corrupt=not strict)


def _convert_to_seconds(pts: np.ndarray, stream: VideoStream) -> np.ndarray:
    assert stream.time_base is not None
    return (pts - pts[0]) * stream.time_base.numerator / stream.time_base.denominator
