"""Parsing a table cell as text, a list, an object, seconds or time intervals."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence

from ..answers.intervals import TimeInterval
from ..utils.redaction import format_value

Row = dict[str, object]


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def decode_cell(cell: object) -> object:
    """Parse a list or mapping that `cell` stores as JSON or as a Python literal. Return other cells unchanged."""
    if not (isinstance(cell, str) and cell[:1] in ("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        if re.search(r"""['"]\s+['"]""", cell):
            raise ValueError(f"list items must be separated by commas, got {format_value(cell)}") from None
        try:
            return ast.literal_eval(cell)
        except (ValueError, SyntaxError):
            return cell


def parse_text(cell: object) -> str:
    """Return `cell` as stripped text, replacing the no-break spaces that text from web pages contains."""
    if isinstance(cell, str):
        return cell.replace("\xa0", " ").strip()
    if is_empty(cell):
        return ""
    if isinstance(cell, Mapping | list | tuple | set | bytes):
        raise ValueError(f"expected a string, got {format_value(cell)}")
    return parse_text(str(cell))


def validate_unicode(text: str) -> None:
    """Reject a lone surrogate, which JSON can escape but which no tokenizer or results file can encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text must be valid Unicode, got the lone surrogate {text[error.start]!r}") from None


def parse_list(cell: object) -> Sequence[object]:
    cell = decode_cell(cell)
    if not isinstance(cell, list | tuple):
        raise ValueError(f"expected a list, got {format_value(cell)}")
    return cell


def parse_object(cell: object) -> Row:
    cell = decode_cell(cell)
    if not isinstance(cell, Mapping):
        raise ValueError(f"expected an object with fields, got {format_value(cell)}")
    return dict(cell)


def read_groups(row: Row, *names: str) -> dict[str, list[str]]:
    """Return the group labels in each of the columns `names` that `row` contains."""
    cells = {name: decode_cell(row[name]) for name in names if name in row}
    return {name: list(map(str, cell)) if isinstance(cell, list) else [str(cell)] for name, cell in cells.items()}


def parse_time(cell: object) -> float:
    """Parse a number, mm:ss or h:mm:ss as seconds."""
    # A comma in a timestamp, as in SRT, cannot be a thousands separator.
    text = str(cell).replace(",", ".") if ":" in str(cell) else str(cell)
    try:
        seconds = sum(float(part) * 60**i for i, part in enumerate(reversed(text.split(":"))))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"invalid time {format_value(cell)}; expected seconds with a decimal point, or mm:ss")
    return seconds


def parse_spans(cell: object) -> list[TimeInterval]:
    """Parse [start, end], a list of such pairs, or "start-end"."""
    cell = decode_cell(cell)
    pairs = [re.split("[-–]", cell)] if isinstance(cell, str) else cell
    if isinstance(pairs, Sequence) and pairs and not isinstance(pairs[0], list | tuple):
        pairs = [pairs]
    if not isinstance(pairs, Sequence) or any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in pairs):
        raise ValueError(f"a span must be [start, end] in seconds, got {format_value(cell)}")
    spans = [(parse_time(start), parse_time(end)) for start, end in pairs]
    if any(start > end for start, end in spans):
        raise ValueError(f"a span must have start <= end, got {format_value(cell)}")
    return spans
