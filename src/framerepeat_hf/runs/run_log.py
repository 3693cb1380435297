"""The results file of a resumable run."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..utils.storage import FORMAT_VERSION, add_path_to_errors, validate_format_version, write_text
from .manifests import get_sidecar_path
from .outputs import OVERWRITE_HINT

Record = dict[str, Any]  # a JSON object
MAX_QUOTED_LENGTH = 200


class RunLog:
    """A JSON Lines file: a header with the run's settings, then one row for each completed question."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def _create_lock(self) -> FileLock:
        return FileLock(get_sidecar_path(self.path, "lock"))

    def start_or_resume(
        self, settings: Mapping[str, object], notes: Mapping[str, object] | None = None, overwrite: bool = False
    ) -> dict[str, Record]:
        """Create the file, or validate that it has the same `settings`. Return its rows by id.

        Args:
            settings: every value that determines the rows.
            notes: metadata that does not affect the rows. It replaces the stored notes.
            overwrite: discard the file's content.
        """
        header_line = json.dumps({"format_version": FORMAT_VERSION, "settings": settings, "notes": notes or {}})
        expected_header = json.loads(header_line)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._create_lock():
            if overwrite or not self.path.exists() or not self.path.stat().st_size:
                write_text(self.path, header_line + "\n")
            header, (_, rows) = self.read_header(), self.read_entries()
            if header["format_version"] < FORMAT_VERSION:
                raise ValueError(
                    f"{self.path} has format_version={header['format_version']}, which stores no video hashes, "
                    f"so it can be read but not resumed. {OVERWRITE_HINT}"
                )
            if changes := "; ".join(_describe_changes(header["settings"], expected_header["settings"])):
                raise ValueError(f"Cannot resume {self.path} with different settings: {changes}. {OVERWRITE_HINT}")
            if header.get("notes") != expected_header["notes"]:
                lines = [header_line, *map(json.dumps, rows.values())]
                write_text(self.path.resolve(), "\n".join(lines) + "\n")
        return rows

    def has_header(self) -> bool:
        """Return whether the file exists and starts with a valid header."""
        try:
            with self.path.open("rb") as file:
                prefix = b'{"format_version": '
                return file.read(len(prefix)) == prefix and bool(self.read_header())
        except (OSError, ValueError):
            return False

    def read_header(self) -> Record:
        """Return the first line: `format_version`, `settings` and, since version 2, `notes`."""
        with self.path.open("rb") as file:
            header = self._parse_line(1, file.readline())
        validate_format_version(header.get("format_version"), self.path)
        return header

    def read_entries(self) -> tuple[Record, dict[str, Record]]:
        """Return the settings and the rows by id. A truncated last line is ignored."""
        settings = self.read_header()["settings"]
        lines = self.path.read_bytes().split(b"\n")[1:-1]
        rows = [self._parse_line(line_number, line) for line_number, line in enumerate(lines, 2)]
        return settings, {row["id"]: row for row in rows}

    def _parse_line(self, line_number: int, line: bytes) -> Record:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if isinstance(entry, dict) and ("settings" if line_number == 1 else "id") in entry:
            return entry
        if line_number == 1:
            raise ValueError(f"{self.path} is not a framerepeat results file: line 1 has no 'settings' key.")
        raise ValueError(f"{self.path}, line {line_number} is corrupt. Delete that line and resume the run.")

    def append_rows(self, rows: Sequence[Mapping[str, object]]) -> None:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        with self._create_lock(), add_path_to_errors(self.path), self.path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.seek(self.path.read_bytes().rindex(b"\n") + 1)
                file.truncate()
            file.write(data)


def _describe_changes(old_settings: Record, new_settings: Record, prefix: str = "") -> Iterator[str]:
    for key in sorted({*old_settings, *new_settings}):
        name, old, new = f"{prefix}{key}", old_settings.get(key), new_settings.get(key)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _describe_changes(old, new, f"{name}.")
        elif _is_human_readable(old) and _is_human_readable(new):
            yield f"{name} was {old!r} and is now {new!r}"
        else:
            yield f"{name} changed"


def _is_human_readable(value: object) -> bool:
    return len(repr(value)) <= MAX_QUOTED_LENGTH and not re.fullmatch("[0-9a-f]{32}", str(value))
