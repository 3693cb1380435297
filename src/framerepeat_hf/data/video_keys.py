"""Parsing the keys of a message's video that a question row sets, such as `frame_indices` or `fps`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping

from ..utils.redaction import format_value
from .cell_parsers import Row, decode_cell, parse_object
from .questions import Question

FRAME_COUNT_KEYS = ("frame_indices", "nframes", "fps", "min_frames", "max_frames")


def _read_number(cell: object, min_value: float) -> float:
    try:
        number = float(str(cell))
    except ValueError:
        number = math.nan
    return number if min_value <= number < math.inf else math.nan


def _read_rate(cell: object) -> float:
    if not (rate := _read_number(cell, 0)) > 0:
        raise ValueError("a positive number")
    return rate


def _read_count(cell: object) -> int:
    # In "50.000", the period may be a thousands separator.
    if not (count := _read_number(cell, 1)).is_integer() or str(cell).endswith(".000"):
        raise ValueError("a positive integer")
    return int(count)


def _read_boolean(cell: object) -> bool:
    text = str(cell).casefold().removesuffix(".0")
    if text not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError("true or false")
    return text in ("true", "yes", "1")


def _read_indices(cell: object) -> list[int]:
    items = cell if isinstance(cell, list | tuple) else re.findall(r"[^\s,;|]+", str(cell).strip("[]()"))
    indices = [_read_number(item, 0) for item in items]
    if not indices or not all(index.is_integer() for index in indices):
        raise ValueError("a non-empty list of non-negative integers")
    return list(map(int, indices))


def _read_metadata(cell: object) -> Row:
    if not isinstance(decode_cell(cell), Mapping):
        raise ValueError("an object")
    return parse_object(cell)


_COUNT_KEYS = (
    *("nframes", "min_frames", "max_frames", "max_tokens"),
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
)
# Each reader's error message is the expected type.
VIDEO_KEY_READERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(_COUNT_KEYS, _read_count),
    **dict.fromkeys(("fps", "sample_fps"), _read_rate),
    "frame_indices": _read_indices,
    "keyframes": _read_boolean,
    "video_metadata": _read_metadata,
}


def validate_revisor_keys(questions: Iterable[Question]) -> None:
    """Reject the video keys that REVISOR would ignore, because `RevisorSettings` controls its sampling."""
    for question in questions:
        if names := sorted(question.video_keys.keys() - {"max_pixels", "sample_fps", "video_metadata"}):
            raise ValueError(f"{question.origin or question.id}: REVISOR does not support the key {names[0]!r}.")


def read_video_keys(row: Row, is_frame_list: bool) -> Row:
    """Return the row's video keys. Raise `ValueError` for a combination in which a key would have no effect."""
    values: Row = {}
    for name in sorted(row.keys() & VIDEO_KEY_READERS.keys()):
        try:
            values[name] = VIDEO_KEY_READERS[name](row[name])
        except ValueError as error:
            raise ValueError(f"{name!r} must be {error}, got {format_value(row[name])}") from None
    if is_frame_list and "fps" in values:
        rate = values.pop("fps")
        if values.setdefault("sample_fps", rate) != rate:
            raise ValueError(f"fps={rate} and sample_fps={values['sample_fps']} must be equal for a frame list")
    if not is_frame_list and (names := sorted(values.keys() & {"sample_fps", "video_metadata"})):
        raise ValueError(f"{names[0]!r} requires a frame list, but 'video' is a file")
    count_names = [name for name in FRAME_COUNT_KEYS if name in values]
    if len(count_names) > 1 and count_names[0] in ("frame_indices", "nframes"):
        raise ValueError(f"{count_names[0]!r} and {count_names[1]!r} are mutually exclusive")
    if ("resized_height" in values) != ("resized_width" in values):
        raise ValueError("'resized_height' and 'resized_width' must be set together")
    return values
