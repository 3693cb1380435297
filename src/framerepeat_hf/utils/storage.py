"""The format version of stored files, content hashes and atomic writes."""

import errno
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import xxhash

from .temporary import create_temporary_path

FORMAT_VERSION = 2
# A result computed from a larger file is recorded on disk, so that later processes do not read the file again.
MAX_UNRECORDED_BYTES = 2**22
# The coarsest timestamp resolution of a file system. A second write within it may leave `get_file_state` unchanged.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
SAMPLE_COUNT, SAMPLE_BYTES = 4, 2**12
BLOCK_BYTES = 2**20
RECORDS_DIRECTORY = "files"


def validate_format_version(version: object, source: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{source} has format version {version}, but this release supports versions up to {FORMAT_VERSION}. "
            "Upgrade framerepeat_hf."
        )


def hash_values(*parts: object) -> str:
    """Return a hash of JSON-like values that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def get_default_cache_directory() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "framerepeat")


def get_file_state(path: str | Path) -> tuple[int, ...]:
    """Return (inode, size, mtime, ctime), which changes with any write, even one that restores the mtime."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_file_hash(path: str | Path, cache_directory: Path | None = None) -> str:
    """Return a hash of a file's whole content, memoized for as long as the file is unchanged."""
    return compute_once_per_file(hash_file, path, cache_directory)


def hash_file(path: str) -> str:
    from .progress import create_progress_bar

    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        hasher.update(file.read(MAX_UNRECORDED_BYTES))
        if (remaining_bytes := os.fstat(file.fileno()).st_size - file.tell()) > 0:
            block_count = math.ceil(remaining_bytes / BLOCK_BYTES)
            with create_progress_bar(f"Hashing {os.path.basename(path)}", block_count, "MiB") as bar:
                while block := file.read(BLOCK_BYTES):
                    hasher.update(block)
                    bar.update()
    return hasher.hexdigest()


def compute_once_per_file(compute: Callable[[str], str], path: str | Path, cache_directory: Path | None = None) -> str:
    """Return `compute(path)`, memoized by the function's name and the file's state.

    The result for a large file is also recorded under `cache_directory`, or else the default cache directory.
    """
    path = os.path.abspath(os.path.expanduser(path))
    state = get_file_state(path)
    if any(abs(time.time_ns() - timestamp) < TIMESTAMP_RESOLUTION_NS for timestamp in state[2:]):
        return compute(path)
    return _compute_or_load(compute, path, state, cache_directory)


@lru_cache(maxsize=2**18)
def _compute_or_load(
    compute: Callable[[str], str], path: str, state: tuple[int, ...], cache_directory: Path | None
) -> str:
    size = state[1]
    if size <= MAX_UNRECORDED_BYTES:
        return compute(path)
    # The path and the samples prevent collisions on file systems whose inode numbers or change times are synthetic.
    key = hash_values(compute.__name__, os.path.realpath(path), state, _hash_samples(path, size))
    record_path = (cache_directory or get_default_cache_directory()) / RECORDS_DIRECTORY / key[:2] / key
    with suppress(OSError, ValueError):
        value, checksum = record_path.read_text(encoding="ascii").split()
        if checksum == hash_values(key, value):
            return value
    value = compute(path)
    if get_file_state(path) == state:
        with suppress(OSError):  # without a record, the next process reads the file again
            write_text(record_path, f"{value} {hash_values(key, value)}\n")
    return value


def _hash_samples(path: str, size: int) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        for sample_index in range(SAMPLE_COUNT):
            file.seek(max(0, size - SAMPLE_BYTES) * sample_index // (SAMPLE_COUNT - 1))
            hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()


def list_model_files(directory: str | Path) -> list[Path]:
    """Return the files from which a model or its processor loads, or none if `directory` is not local."""
    suffixes = (".safetensors", ".bin", ".pt", ".pth", ".json", ".jinja", ".model")
    directory = os.path.expanduser(directory or "")
    files = Path(directory).glob("[!.]*") if os.path.isdir(directory) else ()
    return sorted(file for file in files if (file.suffix in suffixes or file.name == "merges.txt") and file.is_file())


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError`, such as a full disk, with `path` as its filename instead of a temporary path."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def write_atomically(path: str | Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, by default beside `path`, that replaces `path` once the block has finished."""
    path = Path(path).expanduser()
    temporary_directory = temporary_directory or path.parent
    for directory in {path.parent, temporary_directory}:
        directory.mkdir(parents=True, exist_ok=True)
    temporary_path = create_temporary_path(temporary_directory, path.suffix)
    try:
        with add_path_to_errors(path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(directory: str | os.PathLike[str], first_name: str = "") -> Iterator[Path]:
    """Yield an empty directory whose files move to `directory` once the block has finished.

    A new `directory` appears with one rename. In an existing one, other files are kept and each file is renamed
    individually, starting with the one named `first_name`.
    """
    target = Path(directory).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(directory))
    staging = create_temporary_path(target if target.exists() else target.parent)
    try:
        with add_path_to_errors(target):
            staging.mkdir(parents=True)
        yield staging
        if not target.exists():
            with suppress(OSError):  # another process may have created it concurrently
                staging.rename(target)
                return
        _move_files(staging, target, first_name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_files(source: Path, target: Path, first_name: str) -> None:
    moves = {path: target / path.relative_to(source) for path in sorted(source.rglob("*"))}
    for path, destination in moves.items():
        if destination.exists() and destination.is_dir() != path.is_dir():
            raise FileExistsError(f"{destination} exists and is not a {'directory' if path.is_dir() else 'file'}.")
    for path in sorted(filter(Path.is_file, moves), key=lambda path: path.name != first_name):
        with add_path_to_errors(moves[path]):
            moves[path].parent.mkdir(parents=True, exist_ok=True)
            path.replace(moves[path])


def write_text(path: str | Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
