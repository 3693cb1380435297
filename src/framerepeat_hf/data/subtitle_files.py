"""Reading a subtitle file as timed cues."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ..utils.redaction import redact_urls
from ..utils.storage import get_file_state
from .cell_parsers import Row, is_empty, parse_list, parse_object, parse_text, parse_time, validate_unicode
from .rolling_captions import deduplicate_rolling_captions
from .tables import decode_file, load_json
from .timed_text import Cue, parse_timed_text

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".json")
TRANSCRIBE = "transcribe"
# The key of the cue list for Whisper, the transformers pipeline and whisper.cpp.
_CUE_LIST_KEYS = ("segments", "chunks", "transcription")


def get_transcription_model(subtitles: object) -> str | None:
    """Return MODEL for `subtitles="transcribe:MODEL"`, an empty string for "transcribe", and otherwise None."""
    keyword, _, model_name = subtitles.partition(":") if isinstance(subtitles, str) else ("", "", "")
    return model_name if keyword == TRANSCRIBE else None


def read_subtitles(path: str | Path, offset: float = 0.0) -> tuple[Cue, ...]:
    """Return the cues of an SRT, VTT or JSON file, sorted by time, without styling or rolling-caption duplicates.

    `offset` is the time in the file at which the video starts, as in `Question.subtitle_offset`.
    """
    if "://" in str(path):
        raise ValueError(f"{redact_urls(str(path))}: subtitles must be a local file, not a URL.")
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in SUBTITLE_SUFFIXES:
        raise ValueError(f"{redact_urls(str(path))}: subtitle files must end in .srt, .vtt or .json.")
    cues = _read_json_cues(path) if suffix == ".json" else _read_timed_text(path)
    cues = sorted(map(_normalize_whitespace, cues), key=lambda cue: (cue.start, cue.end))
    shifted_cues = [
        Cue(max(0.0, cue.start - offset), cue.end - offset, cue.text.replace("\n", " "))
        for cue in deduplicate_rolling_captions(cues)
        if cue.text and cue.end >= offset
    ]
    return tuple(sorted(shifted_cues, key=lambda cue: (cue.start, cue.end)))


def validate_subtitle_file(path: str | Path) -> None:
    """Raise `ValueError` if `read_subtitles` would. A missing file is reported with the missing videos."""
    if get_transcription_model(path) is not None:
        return
    if os.path.isfile(path):
        _validate_file_cached(path, get_file_state(path))
    elif "://" in str(path):
        read_subtitles(path)


@lru_cache(maxsize=2**16)
def _validate_file_cached(path: str | Path, _file_state: tuple[int, ...]) -> None:
    read_subtitles(path)


def _normalize_whitespace(cue: Cue) -> Cue:
    lines = (" ".join(line.split()) for line in cue.text.split("\n"))
    return replace(cue, text="\n".join(filter(None, lines)))


def _read_timed_text(path: Path) -> list[Cue]:
    text, format_name = decode_file(path), path.suffix.upper()[1:]
    try:
        return parse_timed_text(text, is_vtt=format_name == "VTT")
    except ValueError as error:
        raise ValueError(
            f"{path}: not valid {format_name}: {error}. A cue starts with a line like 00:00:01.000 --> 00:00:02.500."
        ) from error


def _read_json_cues(path: Path) -> list[Cue]:
    content = load_json(path)
    if isinstance(content, Mapping):
        content = next((content[key] for key in _CUE_LIST_KEYS if key in content), None)
    if not isinstance(content, list):
        raise ValueError(f"{path}: JSON subtitles must be a list of cues, or an object with one under 'segments'.")
    cues: list[Cue] = []
    # A cue without an end lasts until the next cue starts, so the cues are parsed in reverse order.
    for index in reversed(range(len(content))):
        try:
            cues.append(_parse_json_cue(parse_object(content[index]), cues[-1].start if cues else 0.0))
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}, cue {index + 1}: {cause}.") from error
    return cues[::-1]


def _parse_json_cue(row: Row, next_start: float) -> Cue:
    if "timestamp" in row:
        start, end = parse_list(row["timestamp"])
    elif "offsets" in row:
        start, end = (parse_time(parse_object(row["offsets"])[key]) / 1000 for key in ("from", "to"))
    elif "duration" in row and "end" not in row:
        start, end = row["start"], parse_time(row["start"]) + parse_time(row["duration"])
    else:
        start, end = row["start"], row["end"]
    text = parse_text(row["line"] if "line" in row else row["text"])
    validate_unicode(text)
    start_seconds = parse_time(start)
    return Cue(start_seconds, max(start_seconds, next_start if is_empty(end) else parse_time(end)), text)
