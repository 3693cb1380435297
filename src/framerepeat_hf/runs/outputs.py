"""Validation and locking of output paths, before any work is done for them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from ..data.tables import TABLE_SUFFIXES
from ..utils.storage import add_path_to_errors
from .manifests import OutputManifest, get_sidecar_path

OVERWRITE_HINT = "Pass a different output path, or --overwrite (overwrite=True) to replace it."


class OutputManager:
    """Restricts a run to replacing the outputs of its own command, never an input or a concurrent run's output.

    Reservations last until the `with` block ends. In a distributed run, only the main process makes them.

    Args:
        command: the command name that manifests record.
        inputs: the files and directories that the run reads.
        overwrite: also replace outputs that the command did not write.
    """

    def __init__(self, command: str, inputs: Iterable[str | Path] = (), overwrite: bool = False) -> None:
        self.command, self.overwrite = command, overwrite
        self._input_paths = set(map(os.path.expanduser, inputs))
        self._reserved_paths: set[Path] = set()
        self._locks = ExitStack()
        self._is_main_process = int(os.environ.get("WORLD_SIZE", "1")) == 1 or os.environ.get("RANK", "0") == "0"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def add_inputs(self, inputs: Iterable[str | Path]) -> None:
        """Register more input paths, and validate the reserved paths against them."""
        self._input_paths.update(map(os.path.expanduser, inputs))
        for path in self._reserved_paths:
            self.validate_not_input(path)

    def validate_not_input(self, output: str | Path) -> None:
        """Raise `ValueError` if `output` is an input, under any name or link, or a directory that contains one."""
        path = Path(output).expanduser()
        entries = [*(path.iterdir() if path.is_dir() else ()), path]
        entries_by_inode = {_get_inode(entry): entry for entry in entries if entry.exists()}
        for input_path in self._input_paths if entries_by_inode else ():
            entry = entries_by_inode.get(_get_inode(input_path))
            if entry == path:
                raise ValueError(f"Output path {path} is also an input ({input_path}). Pass a different path.")
            if entry:
                raise ValueError(f"Output directory {path} contains the input {entry.name}. Pass a different path.")

    def validate_not_question_file(self, output: str | Path, question_paths: Iterable[str | Path]) -> None:
        """Raise `ValueError` if a directory in `question_paths` would list `output` as a question file."""
        path = Path(output).expanduser()
        for directory in question_paths:
            if path.suffix.lower() in TABLE_SUFFIXES and path.parent.resolve() == Path(directory).resolve():
                raise ValueError(f"Output path {path} is also an input: every question file in {directory} is read.")

    def reserve_path(
        self, output: str | Path, is_generated: Callable[[], bool] | None = None, is_directory: bool = False
    ) -> None:
        """Lock `output`. Raise `FileExistsError` if writing it would overwrite data from another source.

        `is_generated` returns whether this command wrote the existing output. By default, the manifest decides.
        """
        path = Path(output).expanduser()
        if not self._is_main_process or path in self._reserved_paths:
            return
        if path.exists() and not (path.is_dir() if is_directory else path.is_file()):
            raise ValueError(f"Expected output path {path} to be a {'directory' if is_directory else 'regular file'}.")
        self.validate_not_input(path)
        self._acquire_lock(path)
        is_generated = is_generated or self.get_manifest(path).matches_output
        if not (self.overwrite or is_empty(path) or is_generated()):
            state = f"contains files such as {min(path.glob('[!.]*')).name}" if is_directory else "exists"
            raise FileExistsError(
                f"Output path {path} {state}, and is not an unmodified output of `framerepeat {self.command}`. "
                f"{OVERWRITE_HINT}"
            )
        self._reserved_paths.add(path)

    def get_manifest(self, output: str | Path) -> OutputManifest:
        return OutputManifest(Path(output).expanduser(), self.command)

    @contextmanager
    def record_write(self, output: str | Path, run_id: str = "") -> Iterator[None]:
        """Record in a manifest what the block writes to the reserved path `output`."""
        # A symbolic link to a file is replaced, not followed, so its target must not get a manifest.
        if self._is_main_process and not (os.path.islink(output) and os.path.isfile(output)):
            self.get_manifest(output).write(run_id, is_complete=False)
        try:
            yield
        finally:
            if self._is_main_process:
                self.get_manifest(output).write(run_id)

    def _acquire_lock(self, path: Path) -> None:
        lock_path = get_sidecar_path(path, "running")
        with add_path_to_errors(path):
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._locks.enter_context(FileLock(lock_path, timeout=0))
            except Timeout:
                raise ValueError(f"Output path {path} is locked by another run. Wait, or change the path.") from None
        self._locks.callback(_remove_lock_file, lock_path)


def is_empty(path: Path) -> bool:
    """Return whether `path` is missing or empty. Hidden files such as `.git` are ignored: no command writes them."""
    if path.is_dir():
        return not any(path.glob("[!.]*"))
    return not path.exists() or not path.stat().st_size


def _get_inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # a URL or a Hub id
        return None
    return status.st_dev, status.st_ino


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):  # Windows cannot delete an open file
        path.unlink()
