"""Parsing SRT and WebVTT.

pysubs2 is not used because it is lossy: it reads any line with two timestamps as a timing line, and deletes text
between angle brackets or braces and after backslashes.
"""

import html
import re
from dataclasses import dataclass

from ..utils.redaction import format_value

_TIMESTAMP = r"(?:\d{1,4}:)?\d{1,2}:\d{1,2}(?:[.,]\d{1,3})?"
_TIMING_LINE = re.compile(
    rf"(?:\d+\s+)?(?P<start>{_TIMESTAMP})\s*(?P<separator>[-–—]+\s?>|[-–—→])\s*(?P<end>{_TIMESTAMP})"
    r"(?:\s+[A-Za-z][\w-]*:\S+)*"
)
_MALFORMED_TIMING_LINE = re.compile(r"-?\d[\d:.,; ]*-->|\d+:\d+:\d+[.,:]\d")
_VTT_METADATA_BLOCK = re.compile(r"(?:NOTE|WEBVTT)(?:\s|$)|(?:STYLE|REGION)$")
_STYLE_TAG = re.compile(
    r"< ?/? ?(?:[ibusc]|em|strong|ruby|rt)(?:\.[\w.-]+)? ?>|</(?:font|span|v|lang) ?>"
    r"|<(?:font|span)(?: +[\w-]+ ?=[^<>]*)?>|<lang(?:\.[\w.-]+)? [a-z]{2,3}(?:-\w+)*>"
    rf"|<{_TIMESTAMP}(?<=\.\d{{3}})>"
    # SubStation override tags, such as {\an8}, which SRT files often contain.
    r"|\{(?:\\\d?[a-z]+(?:-?[\d.]+|\([^(){}]*\)|&H[0-9a-f]+&?)|\\fn[^\\{}]+|\\r)+\}",
    re.IGNORECASE,
)
# In "u <v and v> w", the brackets are comparison operators.
_VOICE_TAG = re.compile(r"<v(?:\.[\w.-]+)? [^<>]*>(?=.*</v>)|(?:^|(?<=[-.!?] ))<v(?:\.[\w.-]+)? [^<>]*>", re.M)
_LINE_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")


@dataclass(frozen=True)
class Cue:
    """One subtitle, displayed from `start` to `end` in seconds."""

    start: float
    end: float
    text: str


def parse_timed_text(text: str, is_vtt: bool) -> list[Cue]:
    """Return the cues in file order, with their line breaks and without styling."""
    lines = [line.strip() for line in re.split(r"\r{0,2}\n|\r", text.replace("\ufeff", ""))]
    timings = {index: timing for index in range(len(lines)) if (timing := _match_timing_line(lines, index))}
    if not timings:
        if any(lines) and not (is_vtt and next(filter(None, lines)).startswith("WEBVTT") and "-->" not in text):
            raise ValueError("expected at least one timing line, found none")
        return []
    line_indices = list(timings)
    identifier = next(filter(None, reversed(lines[: line_indices[0]])), "")
    cues = []
    for index, next_index in zip(line_indices, [*line_indices[1:], len(lines)], strict=True):
        payload = lines[index + 1 : next_index]
        if next_index < len(lines):
            payload, identifier = _split_identifier(payload, identifier, is_vtt)
        start, end = (_parse_timestamp(timings[index][group]) for group in ("start", "end"))
        cue_text = "\n".join(_remove_metadata_blocks(payload) if is_vtt else payload)
        cues.append(Cue(start, max(start, end), _remove_styling(cue_text)))
    return cues


def _match_timing_line(lines: list[str], index: int) -> re.Match[str] | None:
    line = lines[index]
    if ":" not in line and "-->" not in line:
        return None
    match = _TIMING_LINE.fullmatch(line)
    if match and match["separator"].endswith(">"):
        return match
    # Any other line that resembles a timing line is cue text, unless it starts a block or follows an identifier.
    second_previous, previous = ["", "", *lines[max(0, index - 2) : index]][-2:]
    is_timing_line = (not previous or not second_previous) and _MALFORMED_TIMING_LINE.match(line)
    if is_timing_line and match:
        return match
    if is_timing_line or re.fullmatch(r"-?\d[\d.,; ]*:[\d:.,; ]*-->[-\d:.,; ]*", line):
        raise ValueError(f"line {index + 1} is a malformed timing line: {format_value(line, 80)}")
    return None


def _parse_timestamp(timestamp: str) -> float:
    clock, _, fraction = timestamp.replace(",", ".").partition(".")
    seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(clock.split(":"))))
    return (seconds * 1000 + int(fraction.ljust(3, "0"))) / 1000


def _split_identifier(lines: list[str], previous_identifier: str, is_vtt: bool) -> tuple[list[str], str]:
    """Split the lines between two timing lines into the first cue's payload and the second cue's identifier."""
    index = max((index for index, line in enumerate(lines) if line), default=None)
    if index is None:
        return [], ""
    candidate = lines[index]
    follows_blank_line, precedes_timing_line = index > 0 and not lines[index - 1], index == len(lines) - 1
    if candidate.isdecimal():
        is_successor = previous_identifier.isdecimal() and candidate == str(int(previous_identifier) + 1)
        is_identifier = is_successor or (follows_blank_line and precedes_timing_line)
    else:
        is_identifier = is_vtt and follows_blank_line and precedes_timing_line
    return (lines[:index], candidate) if is_identifier else (lines, "")


def _remove_metadata_blocks(lines: list[str]) -> list[str]:
    """Remove WebVTT metadata blocks. Other blocks remain, because some encoders write a blank line inside a cue."""
    payload, is_metadata = [], False
    for index, line in enumerate(lines):
        if index and not lines[index - 1]:
            is_metadata = bool(_VTT_METADATA_BLOCK.match(line))
        if not is_metadata:
            payload.append(line)
    return payload


def _remove_styling(text: str) -> str:
    text = _VOICE_TAG.sub("", _LINE_BREAK_TAG.sub("\n", text))
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), _STYLE_TAG.sub("", text))
