"""Writing rows as CSV, TSV, JSON Lines or parquet, with each cell as close to its input as the format allows."""

import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.generic import escape_surrogates
from ..utils.storage import write_atomically
from .cell_parsers import Row
from .tables import CSV_SUFFIXES, CsvFormat, HeaderPredicate, detect_csv_format

if TYPE_CHECKING:
    import pyarrow

OUTPUT_SUFFIXES = (*CSV_SUFFIXES, ".jsonl", ".parquet")
# Spreadsheets in East Asian locales also accept the full-width signs.
_FORMULA_START = re.compile(r"[\s\0\ufeff]*[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r" *[+-](?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?%? *|-")


@dataclass(frozen=True)
class TableFormat:
    """The properties of an input file that an output of the same type keeps."""

    csv_format: CsvFormat = field(default_factory=CsvFormat)
    column_types: Mapping[str, "pyarrow.DataType"] = field(default_factory=dict)


def detect_table_format(files: Sequence[Path], is_header: HeaderPredicate) -> TableFormat:
    """Return the CSV format of the first file, or the column types on which all parquet files agree."""
    if files and files[0].suffix.lower() == ".csv":
        return TableFormat(detect_csv_format(files[0], is_header))
    if files and all(file.suffix.lower() == ".parquet" for file in files):
        import pyarrow.parquet

        first_schema, *schemas = map(pyarrow.parquet.read_schema, files)
        columns = [column for column in first_schema if all(column in schema for schema in schemas)]
        return TableFormat(column_types={column.name: column.type for column in columns})
    return TableFormat()


def validate_output_suffix(path: Path) -> None:
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ValueError(f"output must end in one of {', '.join(OUTPUT_SUFFIXES)}, got {str(path)!r}.")


def write_table(path: Path, rows: Sequence[Row], columns: Sequence[str], table_format: TableFormat) -> None:
    """Write `rows` atomically, in the format that the suffix of `path` names."""
    suffix = path.suffix.lower()
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            _write_parquet(temporary_path, rows, columns, table_format.column_types)
        elif suffix == ".jsonl":
            temporary_path.write_text("".join(_format_json(row) + "\n" for row in rows), encoding="utf-8")
        else:
            _write_csv(temporary_path, rows, columns, CsvFormat("\t") if suffix == ".tsv" else table_format.csv_format)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`. Signed numbers and a lone dash are literals."""
    return f"'{text}" if _FORMULA_START.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _convert_to_json(cell: object) -> object:
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {str(key): _convert_to_json(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_convert_to_json, cell))
    if isinstance(cell, float) and not math.isfinite(cell):  # JSON has no literal for these
        return None if math.isnan(cell) else str(cell)
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)


def _format_json(cell: object) -> str:
    return escape_surrogates(json.dumps(_convert_to_json(cell), ensure_ascii=False))


def _format_text(cell: object) -> str | None:
    value = _convert_to_json(cell)
    return None if value is None else escape_surrogates(value) if isinstance(value, str) else _format_json(value)


def _write_csv(path: Path, rows: Sequence[Row], columns: Sequence[str], csv_format: CsvFormat) -> None:
    with path.open("w", encoding=csv_format.encoding, newline="") as file:
        # An importer that splits at several separators would otherwise find a formula in the cell `a;=1+1`.
        writer = csv.writer(file, delimiter=csv_format.separator, quoting=csv.QUOTE_ALL)
        header: list[object] = [name if name.strip() else "" for name in columns]
        for cells in [header, *([row.get(name) for name in columns] for row in rows)]:
            writer.writerow(escape_formula(_format_text(cell) or "") for cell in cells)


def _write_parquet(
    path: Path, rows: Sequence[Row], columns: Sequence[str], column_types: Mapping[str, "pyarrow.DataType"]
) -> None:
    import pyarrow.parquet

    arrays = [_build_array([row.get(name) for row in rows], column_types.get(name)) for name in columns]
    pyarrow.parquet.write_table(pyarrow.table(arrays, names=list(map(escape_surrogates, columns))), path)


def _build_array(cells: list[object], column_type: "pyarrow.DataType | None") -> "pyarrow.Array":
    """Return `cells` with `column_type` or their inferred type, or as text if parquet has no type for all of them."""
    import pyarrow.parquet

    # Inference would convert True to 1.0 beside a float.
    has_mixed_types = len({isinstance(cell, bool) for cell in cells if cell is not None}) > 1
    if not has_mixed_types:
        with suppress(pyarrow.ArrowException, TypeError, ValueError, OverflowError):
            array = pyarrow.array(cells, column_type)
            # Arrow has types that parquet lacks, such as an empty struct.
            pyarrow.parquet.write_table(pyarrow.table({"column": array[:0]}), pyarrow.MockOutputStream())
            return array
    return pyarrow.array(list(map(_format_text, cells)), pyarrow.string())
