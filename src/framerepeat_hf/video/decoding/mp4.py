"""Check an MP4 for truncation, and for parameter sets that make seeking unsafe, without demuxing it."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from ...utils.storage import compute_once_per_file
from ..frames import VideoError
from ..input_files import LocalFile
from .bitstream import LENGTH_SIZE_OFFSETS, PacketInspector
from .container import open_stream

SAMPLE_DESCRIPTION_PATH = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")


def validate_box_sizes(file: LocalFile) -> None:
    """Raise `VideoError` if a box extends past the end of the file, which the demuxer does not report."""
    file_size = os.path.getsize(file.path)
    with open(file.path, "rb") as reader:
        for box_type, _, box_end in _iterate_boxes(reader, 0, file_size):
            missing_bytes = box_end - file_size
            if missing_bytes > 0 and box_type in (b"mdat", b"moof", b"moov"):
                raise VideoError(f"{file.name}: the file is truncated; at least {missing_bytes:,} bytes are missing.")


def has_stateful_keyframes(file: LocalFile) -> bool:
    """Return whether a keyframe may depend on parameter sets from an earlier packet. The result is cached."""
    status = _scan_parameters(file.path) if file.is_copy else compute_once_per_file(_scan_parameters, file.path)
    return status != "safe"


def _scan_parameters(path: str) -> str:
    with open_stream(LocalFile(path)) as (_, stream), open(path, "rb", buffering=0) as reader:
        for offset in _find_boxes(reader, SAMPLE_DESCRIPTION_PATH, 0, os.path.getsize(path)):
            # A track with several sample descriptions switches between them through packet side data.
            reader.seek(offset + 4)
            if int.from_bytes(reader.read(4)) > 1:
                return "unsafe"
        inspector = PacketInspector(stream)
        for entry in stream.index_entries if stream.codec_context.name in LENGTH_SIZE_OFFSETS else ():
            inspector.inspect_mp4_sample(reader, entry.pos, entry.size, entry.is_keyframe)
    return "unsafe" if inspector.found_stateful_keyframe else "safe"


def _find_boxes(reader: BinaryIO, box_path: tuple[bytes, ...], start: int, end: int) -> Iterator[int]:
    """Yield the payload offset of each box at the nested box types `box_path`."""
    for box_type, payload_start, box_end in _iterate_boxes(reader, start, end):
        if box_type == box_path[0] and len(box_path) == 1:
            yield payload_start
        elif box_type == box_path[0]:
            yield from _find_boxes(reader, box_path[1:], payload_start, min(box_end, end))


def _iterate_boxes(reader: BinaryIO, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, payload offset and end offset of each box that begins between `start` and `end`."""
    while start + 16 <= end:
        reader.seek(start)
        size, box_type, large_size = struct.unpack(">I4sQ", reader.read(16))
        payload_start, size = (start + 16, large_size) if size == 1 else (start + 8, size or end - start)
        if size < 8:
            return
        yield box_type, payload_start, start + size
        start += size
