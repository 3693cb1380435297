"""Manifests, which record the command that wrote an output."""

import json
from pathlib import Path

from ..utils.storage import FORMAT_VERSION, get_file_hash, write_text


class OutputManifest:
    """A hidden file beside an output file or directory. Its content hashes reveal later edits to the output."""

    def __init__(self, output: Path, command: str) -> None:
        self.output, self.command = output, command

    @property
    def path(self) -> Path:
        return get_sidecar_path(self.output, "framerepeat")

    def _hash_files(self) -> dict[str, str]:
        files = self.output.glob("[!.]*") if self.output.is_dir() else [self.output.resolve()]
        return {file.name: get_file_hash(file) if file.is_file() else "" for file in files}

    def write(self, run_id: str = "", is_complete: bool = True) -> None:
        """Record the output's current content. With `is_complete=False`, any content matches the manifest."""
        content = self._hash_files() if is_complete else None
        record = {"format_version": FORMAT_VERSION, "command": self.command, "run": run_id, "content": content}
        write_text(self.path, json.dumps(record) + "\n")

    def matches_output(self, run_id: str | None = None) -> bool:
        """Return whether the output is unchanged since `command` wrote it, in run `run_id` or else in any run."""
        try:
            record = json.loads(self.path.read_bytes())
            if record["command"] != self.command or run_id not in (None, record["run"]):
                return False
            return record["content"] is None or self._hash_files().items() <= record["content"].items()
        except (OSError, ValueError, KeyError):
            return False


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path `.NAME.suffix` beside `path`, after resolving symbolic links."""
    real_path = path.resolve()
    return real_path.with_name(f".{real_path.name}.{suffix}")
