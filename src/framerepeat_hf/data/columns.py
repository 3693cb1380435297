"""Mapping a file's column names to field names, and detecting the dataset format from them."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from ..utils.redaction import redact_urls
from .benchmarks import DATASET_FORMATS, DatasetFormat
from .cell_parsers import Row, is_empty
from .choices import group_columns
from .context import DatasetContext
from .default_format import FIELDS

_REQUIRED_FIELDS = {"video", "question"}


def _normalize_name(column: object) -> str:
    """Normalize "Option-A", "option a" and "Option (A)" to "option_a"."""
    # In a CSV without a header, the first row's cells are read as column names, which error messages list.
    return "_".join(re.findall(r"[^\W_]+", redact_urls(str(column)).casefold()))


class ColumnMapper:
    """Renames columns according to `fields`, which maps field names to the file's column names."""

    def __init__(self, fields: Mapping[str, str] | None) -> None:
        self.fields = {field: _normalize_name(column) for field, column in (fields or {}).items()}
        if unknown := [name for name in self.fields if name not in FIELDS]:
            raise ValueError(f"`fields`: unknown field {unknown[0]!r}. Valid fields are {', '.join(FIELDS)}.")
        # Most rows of a file have the same columns.
        self.map_names = lru_cache(maxsize=256)(self._map_names)
        self._match_formats_cached = lru_cache(maxsize=256)(self._match_formats)

    def _map_names(self, columns: tuple[object, ...]) -> tuple[str, ...]:
        """Return the field name of each column, or "" for a column that is ignored."""
        names = tuple(map(_normalize_name, columns))
        renamed = {column: field for field, column in self.fields.items()}
        for label, column in group_columns(names).get(self.fields.get("options", "-"), ()):
            renamed[column] = f"options_{label}"
        if "options" in self.fields:
            replaced = {column for series in group_columns(names).values() for _, column in series}
            renamed = dict.fromkeys([*replaced, "choices", "candidates"], "") | renamed
        return tuple(renamed.get(name, "" if name in self.fields else name) for name in names)

    def _match_formats(self, names: tuple[str, ...]) -> list[DatasetFormat]:
        # A row with all fields of the default format has that format, regardless of its other columns.
        if self.fields or {*_REQUIRED_FIELDS, "options", "answer"} <= set(names):
            return []
        return [dataset_format for dataset_format in DATASET_FORMATS if dataset_format.fields <= set(names)]

    def find_format(self, names: tuple[str, ...], row: Row, context: DatasetContext) -> DatasetFormat | None:
        """Return the benchmark format of `row`, or None for the default format."""
        for dataset_format in self._match_formats_cached(names):
            if dataset_format.predicate is None or dataset_format.predicate(row, context):
                return dataset_format
        if missing_fields := sorted(_REQUIRED_FIELDS - set(names)):
            raise ValueError(
                f"the columns {', '.join(filter(None, names)):.300} match no supported format. The default format "
                "has video, question, options and answer, which a CSV names in its header. Specify the column for "
                f"{' and '.join(map(repr, missing_fields))} with `fields`"
            )
        return None

    def is_header(self, cells: Iterable[str]) -> bool:
        names = self.map_names(tuple(cells))
        return bool(self._match_formats_cached(names)) or set(names) >= _REQUIRED_FIELDS

    def validate_columns_exist(self, columns: Iterable[object], path: str) -> None:
        """Reject a mapped column that no row contains, because a typo would otherwise leave its field empty."""
        names = tuple(dict.fromkeys(map(_normalize_name, columns)))
        for field, column in self.fields.items():
            if column not in names and not (field == "options" and column in group_columns(names)):
                raise ValueError(f"{path} has no column {column!r} for {field!r}. Columns: {', '.join(names):.300}.")


def build_row(names: tuple[str, ...], cells: Iterable[object]) -> Row:
    """Return the non-empty `cells` by field name."""
    row: Row = {}
    for name, cell in zip(names, cells, strict=True):
        if isinstance(cell, str):
            cell = cell.strip()
        elif hasattr(cell, "tolist"):
            cell = cell.tolist()
        if name and not is_empty(cell) and row.setdefault(name, cell) != cell:
            raise ValueError(f"duplicate field {name!r} has conflicting values")
    return row
