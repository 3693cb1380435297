"""Reading annotation files as rows, each with its location for error messages."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..utils.redaction import redact_urls

# A row that cannot be parsed is yielded as its `ValueError`, so that the caller can skip it.
Rows = Iterator[tuple[str, object]]
CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (".jsonl", ".json", *CSV_SUFFIXES, ".parquet", ".txt")
MAX_FILE_BYTES = 2 * 2**30
HeaderPredicate = Callable[[list[str]], bool]
_MAX_TITLE_LINES = 30


@dataclass(frozen=True)
class CsvFormat:
    separator: str = ","
    encoding: str = "utf-8"


def read_rows(path: Path, is_header: HeaderPredicate, verbatim: bool = False) -> Rows:
    """Yield (location, row) pairs. `is_header` distinguishes a CSV header from the title lines above it.

    With `verbatim`, CSV rows keep their leading spaces, line endings and all unnamed columns.
    """
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise ValueError(f"{path}: question files must end in one of {', '.join(TABLE_SUFFIXES)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path}: file size {path.stat().st_size:,} exceeds the 2 GiB limit. Split the file.")
    if suffix in CSV_SUFFIXES:
        return _read_csv(path, is_header, verbatim)
    if suffix == ".json":
        return _read_json(path, is_header)
    if suffix == ".txt":
        return ((location, {"line": line}) for location, line in _read_lines(path))
    return _read_jsonl(path) if suffix == ".jsonl" else _read_parquet(path)


def decode_file(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return normalize_newlines(decode_file(path))


def load_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: {_format_json_error(error)}.") from error


def _format_json_error(error: json.JSONDecodeError) -> str:
    excerpt = redact_urls(error.doc.split("\n")[error.lineno - 1], max(0, error.colno - 40), error.colno + 40)
    return (
        f"not valid JSON ({error.msg}) at {excerpt!r}. A .json file has one value and a .jsonl file one per line, "
        "with no comments or trailing commas"
    )


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((f"line {index + 1}", line) for index, line in enumerate(read_text(path).split("\n")) if line.strip())


def _read_jsonl(path: Path) -> Rows:
    for location, line in _read_lines(path):
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            row = ValueError(_format_json_error(error))
        yield location, row


def _unwrap_rows(content: dict[str, object]) -> object:
    """Extract the rows from {"data": [row, ...]} or {id: row, ...}."""
    tables = [value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    rows = {key: row for key, row in content.items() if isinstance(row, dict)}
    return [{"id": key} | row for key, row in rows.items()] if len(rows) == len(content) else content


def _read_json(path: Path, is_header: HeaderPredicate) -> Rows:
    content = load_json(path)
    if isinstance(content, dict) and not is_header(list(content)):
        content = _unwrap_rows(content)
    for row_number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"row {row_number}", row


def _read_parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path}: not a readable parquet file ({error}).") from error
    for row_number, row in enumerate(table.to_pylist(), 1):
        yield f"row {row_number}", row


def _find_header(lines: list[str], is_header: HeaderPredicate) -> tuple[int, str]:
    """Return the line index of the header, and its separator."""
    candidates = [(index, line) for index, line in enumerate(lines) if line.strip(",;\t\r\n ")][:_MAX_TITLE_LINES]
    for index, line in candidates:
        for separator in ",;\t|":
            if is_header(line.split(separator)):
                return index, separator
    # Without a recognized header, the error message describes the first line.
    index, line = candidates[0] if candidates else (0, "")
    return index, max(",;\t", key=line.count)


def detect_csv_format(path: Path, is_header: HeaderPredicate) -> CsvFormat:
    with path.open("rb") as file:
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    _, separator = _find_header(io.StringIO(read_text(path)).readlines(), is_header)
    return CsvFormat(separator, "utf-8-sig" if has_bom else "utf-8")


def _read_csv(path: Path, is_header: HeaderPredicate, verbatim: bool) -> Rows:
    lines = io.StringIO(decode_file(path) if verbatim else read_text(path), newline="").readlines()
    header_index, separator = _find_header(lines, is_header)
    # Title lines are cleared, not removed, so that error messages have the file's line numbers.
    lines[:header_index] = ["\n"] * header_index
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)

    def iterate_records() -> Iterator[list[str]]:
        start = 0
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _restore_leading_spaces(cells, lines[start : reader.line_num], separator) if verbatim else cells
            start = reader.line_num

    rows = iterate_records()
    try:
        header = next(rows, [])
        names = [name.strip().casefold() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise ValueError(f"{path}, line {reader.line_num}: the header has duplicate column names.")
        # Blank names of different lengths are distinct keys.
        blank_names = (" " * length for length in count())
        keys = [name if name.strip() or not verbatim else next(blank_names) for name in header]
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                cause = f"{len(cells)} cells, expected {len(header)}. Quote any cell that contains {separator!r}"
                yield f"line {reader.line_num}", ValueError(cause)
            elif cells != header:  # Concatenated files repeat the header.
                padding = [""] * (len(header) - len(cells))
                yield f"line {reader.line_num}", dict(zip(keys, cells + padding, strict=False))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: not valid CSV ({error}).") from error


def _restore_leading_spaces(cells: list[str], lines: list[str], separator: str) -> list[str]:
    """Parse a record's `lines` without `skipinitialspace`. Return `cells` if a space precedes an opening quote."""
    spaced_cells = next(csv.reader(lines, delimiter=separator))
    is_equivalent = [cell.lstrip(" ") for cell in spaced_cells] == [cell.lstrip(" ") for cell in cells]
    return spaced_cells if is_equivalent else cells
