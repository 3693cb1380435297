"""Inspect packets, without decoding them, for properties that make seeking unsafe."""

import re
from typing import BinaryIO

from av import Packet
from av.video.stream import VideoStream

# Decoding can start at any keyframe of these. GIF, screen codecs and others depend on all earlier packets.
SEEKABLE_CODECS = {
    *("h264", "hevc", "av1", "vp8", "vp9", "mpeg1video", "mpeg2video", "mpeg4", "theora", "h263", "flv1"),
    *("msmpeg4v2", "msmpeg4v3", "wmv1", "wmv2", "wmv3", "vc1", "vp6f", "rv30", "rv40"),
    *("mjpeg", "prores", "dnxhd", "dvvideo", "ffv1", "huffyuv", "ffvhuff", "utvideo", "rawvideo", "png"),
}
# The offset of lengthSizeMinusOne in the extradata. It determines the size of each NAL unit's length prefix.
LENGTH_SIZE_OFFSETS = {"h264": 4, "hevc": 21}
_START_CODE = re.compile(b"\0\0\1(?=.)", re.DOTALL)


def has_seekable_codec(stream: VideoStream) -> bool:
    codec = stream.codec_context
    # A palette is sent only in the packet that changes it, and persists across keyframes.
    return codec.codec.canonical_name in SEEKABLE_CODECS and codec.pix_fmt != "pal8"


def has_encoder_workarounds(stream: VideoStream) -> bool:
    """Return whether the decoder has bug workarounds for an encoder version that only the first packet names."""
    codec = stream.codec_context
    return codec.name == "mpeg4" or (codec.name == "h264" and "420" not in (codec.pix_fmt or ""))


class PacketInspector:
    """Inspects the packets of a stream in decoding order.

    Attributes:
        found_corruption: the NAL unit lengths of a packet do not sum to its size.
        found_stateful_keyframe: a keyframe depends on parameter sets that changed at an earlier packet.
    """

    def __init__(self, stream: VideoStream) -> None:
        self.found_corruption = self.found_stateful_keyframe = False
        self._codec_name = stream.codec_context.name
        self._extradata = stream.codec_context.extradata or b""
        self._parameters_changed = False
        field_offset = LENGTH_SIZE_OFFSETS.get(self._codec_name, len(self._extradata))
        is_length_prefixed = field_offset < len(self._extradata) and self._extradata[0] == 1
        self._prefix_bytes = (self._extradata[field_offset] & 3) + 1 if is_length_prefixed else 0

    def inspect_packet(self, packet: Packet) -> None:
        find_parameter_sets = self._parse_length_prefixed_units if self._prefix_bytes else self._parse_annex_b_units
        # PyAV 15 does not expose a packet's side data.
        has_new_extradata = hasattr(packet, "has_sidedata") and packet.has_sidedata("new_extradata")
        self._track_parameter_sets(find_parameter_sets(packet), packet.is_keyframe, has_new_extradata)

    def inspect_mp4_sample(self, file: BinaryIO, offset: int, size: int, is_keyframe: bool) -> None:
        """Inspect the MP4 sample at `offset`, reading only the NAL units before the first slice."""
        parameter_sets, end = [], offset + size
        while self._prefix_bytes and offset + self._prefix_bytes < end:
            file.seek(offset)
            unit_header = file.read(self._prefix_bytes + 1)
            unit_size = int.from_bytes(unit_header[:-1])
            offset += self._prefix_bytes + unit_size
            if not unit_size or offset > end or self._is_slice(unit_header[-1]):
                break
            if self._is_parameter_set(unit_header[-1]):
                parameter_sets.append(unit_header[-1:] + file.read(unit_size - 1))
        self._track_parameter_sets(parameter_sets, is_keyframe)

    def _track_parameter_sets(self, units: list[bytes], is_keyframe: bool, has_new_extradata: bool = False) -> None:
        if has_new_extradata or any(unit not in self._extradata for unit in units):
            self._parameters_changed = True
        elif is_keyframe and self._parameters_changed and not units:
            self.found_stateful_keyframe = True

    def _parse_annex_b_units(self, packet: Packet) -> list[bytes]:
        """Return the parameter sets that precede the first slice of a packet with start codes."""
        if self._codec_name not in LENGTH_SIZE_OFFSETS:
            return []
        data, parameter_sets, unit_start = memoryview(packet), [], 0
        for start_code in _START_CODE.finditer(data):
            if unit_start and self._is_parameter_set(data[unit_start]):
                parameter_sets.append(bytes(data[unit_start : start_code.start()]).rstrip(b"\0"))
            unit_start = start_code.end()
            if self._is_slice(data[unit_start]):
                break
        return parameter_sets

    def _parse_length_prefixed_units(self, packet: Packet) -> list[bytes]:
        """Return the parameter sets of a packet with length prefixes, and detect invalid lengths."""
        data, offset, parameter_sets = memoryview(packet), 0, []
        while offset + self._prefix_bytes < len(data):
            start = offset + self._prefix_bytes
            offset = start + int.from_bytes(data[offset:start])
            # Zeros after the last unit are padding, but a packet cannot start with them.
            if offset == start and start > self._prefix_bytes:
                break
            if offset == start or offset > len(data):
                self.found_corruption = True
                break
            if self._is_parameter_set(data[start]):
                parameter_sets.append(bytes(data[start:offset]))
        return parameter_sets

    def _is_slice(self, first_byte: int) -> bool:
        return 1 <= first_byte & 31 <= 5 if self._codec_name == "h264" else first_byte >> 1 < 32

    def _is_parameter_set(self, first_byte: int) -> bool:
        return first_byte & 31 in (7, 8) if self._codec_name == "h264" else first_byte >> 1 in (33, 34)
