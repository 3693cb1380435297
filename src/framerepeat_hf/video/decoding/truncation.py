"""Distinguish a truncated file from a corrupt one by the lengths that its container declares."""

import os
from typing import BinaryIO

from ..input_files import LocalFile

TRANSPORT_PACKET_SIZES = (188, 192)
TAIL_BYTES = 64


def has_complete_length(file: LocalFile, format_name: str) -> bool:
    """Return True if the container structure shows that the file is complete, and False if not or unknown."""
    file_size = os.path.getsize(file.path)
    with open(file.path, "rb") as reader:
        # An incomplete download can be preallocated to its full size with zeros.
        if not any(_read_bytes(reader, max(0, file_size - TAIL_BYTES), TAIL_BYTES)):
            return False
        if "matroska" in format_name:
            return _read_matroska_length(reader) <= file_size
        if format_name == "avi":
            return _read_riff_length(reader) <= file_size
        if format_name == "flv":
            return _has_final_flv_tag(reader, file_size)
    return format_name == "mpegts" and any(file_size % size == 0 for size in TRANSPORT_PACKET_SIZES)


def _read_bytes(reader: BinaryIO, offset: int, count: int) -> bytes:
    reader.seek(offset)
    return reader.read(count)


def _read_matroska_length(reader: BinaryIO) -> int:
    """Return the end offset of the second EBML element, the segment. An unknown size parses as a huge value."""
    offset = 0
    for _ in range(2):
        field = _read_bytes(reader, offset + 4, 8).ljust(8, b"\xff")
        width = min(8, 9 - field[0].bit_length())
        offset += 4 + width + int.from_bytes(field[:width]) % 2 ** (7 * width)
    return offset


def _read_riff_length(reader: BinaryIO) -> int:
    offset = 0
    while (header := _read_bytes(reader, offset, 8)).startswith(b"RIFF"):
        offset += 8 + int.from_bytes(header[4:], "little")
    return offset


def _has_final_flv_tag(reader: BinaryIO, file_size: int) -> bool:
    """A tag stores its size both in its 11-byte header and in the 4 bytes that follow it."""
    size = int.from_bytes(_read_bytes(reader, file_size - 4, 4))
    start = file_size - 4 - size
    return start > 0 and int.from_bytes(_read_bytes(reader, start + 1, 3)) + 11 == size
