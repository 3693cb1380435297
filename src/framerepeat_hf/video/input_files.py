"""Resolve a path, URL, data URI, bytes, file object or `datasets` cell to a local file."""

import base64
import binascii
import io
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol, runtime_checkable
from urllib.parse import unquote, unquote_to_bytes

from ..utils.compat import get_encoded_cell
from ..utils.redaction import redact_url
from ..utils.storage import BLOCK_BYTES, get_file_hash, get_file_state, hash_file, hash_values
from ..utils.temporary import create_temporary_path
from .download import download_file
from .frames import VideoError, validate_byte_count

MAX_NAME_LENGTH = 400
BYTES_TYPES = (bytes, bytearray, memoryview)
_FRAME_LIST_URI_HEADER = re.compile(r"data:video/(?:jpe?g|png);base64,", re.IGNORECASE)


@runtime_checkable
class FileObject(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def resolve_local_path(source: str | os.PathLike[str]) -> str:
    """Return the absolute path for a path or `file://` URL."""
    path = os.fspath(source)
    if path.startswith("file://"):
        # Qwen's examples append an unescaped path to the scheme, whereas Path.as_uri() percent-encodes it.
        path = path[7:] if os.path.exists(path[7:]) else unquote(path[7:])
    return os.path.abspath(os.path.expanduser(path))


def is_video_file(value: object) -> bool:
    """Return whether `value` is an encoded video, as opposed to frames.

    That is a path, a URL, a non-image data URI, bytes, a file object or a `datasets` cell. No file is opened, so
    the path of an image also returns True.
    """
    if isinstance(value, str):
        return not value.startswith("data:image")
    return isinstance(value, (os.PathLike, FileObject, *BYTES_TYPES)) or _get_dataset_cell(value) is not None


def _get_dataset_cell(value: object) -> Mapping[str, object] | None:
    cell = get_encoded_cell(value)
    return cell if isinstance(cell, Mapping) and ("bytes" in cell or "path" in cell) else None


def _is_data_uri(value: object) -> bool:
    return isinstance(value, str) and value.startswith("data:") and "," in value


def decode_frame_list_uri(source: object) -> list[bytes] | None:
    """Return the images of vLLM's `data:video/jpeg;base64,FRAME,FRAME`, or None for any other value."""
    if not isinstance(source, str) or not (header := _FRAME_LIST_URI_HEADER.match(source)):
        return None
    name, frames = get_display_name(source), source[header.end() :].split(",")
    return [_decode_data_uri(header[0] + frame, f"{name}, frame {index}") for index, frame in enumerate(frames)]


def hash_content(source: str, cache_directory: Path | None = None) -> str:
    """Return a hash of the content of a path, a data URI or a URL. A URL is downloaded."""
    if _is_data_uri(source):
        return hash_values(source)
    return (
        LocalFile(source).content_hash
        if is_url(source)
        else get_file_hash(resolve_local_path(source), cache_directory)
    )


def get_display_name(source: object) -> str:
    """Return the name of `source` for messages, without the file's content or a URL's credentials."""
    if cell := _get_dataset_cell(source):
        return get_display_name(cell.get("path") or cell.get("bytes") or "the dataset cell")
    if isinstance(source, BYTES_TYPES):
        return f"<{len(source):,} bytes>"
    if not isinstance(source, str | os.PathLike):
        name = getattr(source, "name", None)
        return redact_url(name) if isinstance(name, str) else f"<{type(source).__name__}>"
    name = redact_url(os.fspath(source))
    if _is_data_uri(name) or len(name) > MAX_NAME_LENGTH:
        return f"{name[:40]}... ({len(name):,} characters)"
    return name


class LocalFile:
    """A local `path` with the source's content. A temporary copy is deleted when this object is collected."""

    def __init__(self, source: object) -> None:
        self.name = get_display_name(source)
        if cell := _get_dataset_cell(source):
            source = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
            if source is None:
                raise VideoError(f"{self.name}: expected a dataset cell with 'bytes' or 'path', but both are None.")
        path = find_local_path(source)
        self.is_copy = path is None
        self.path = self._write_temporary_copy(source) if path is None else path
        if not os.path.isfile(self.path):
            raise VideoError(f"{self.name}: {'not a regular file' if os.path.exists(self.path) else 'no such file'}.")
        if not os.path.getsize(self.path):
            raise VideoError(f"{self.name}: the file is empty.")
        self._state = get_file_state(self.path)

    @cached_property
    def content_hash(self) -> str:
        """A hash of the whole content that the file had when it was opened."""
        with self.verify_unchanged():
            return hash_file(self.path) if self.is_copy else get_file_hash(self.path)

    @contextmanager
    def verify_unchanged(self) -> Iterator[None]:
        """Raise `VideoError` unless the block reads the content that the file had when it was opened."""
        state = self._read_state()
        # `chmod`, `touch` and a new hard link change the state but not the content.
        if state != self._state and (
            "content_hash" not in vars(self) or get_file_hash(self.path) != self.content_hash
        ):
            raise self._create_change_error()
        try:
            yield
        finally:
            if self._read_state() != state:
                raise self._create_change_error()

    def _read_state(self) -> tuple[int, ...]:
        try:
            return get_file_state(self.path)
        except OSError:
            raise self._create_change_error() from None

    def _create_change_error(self) -> VideoError:
        return VideoError(f"{self.name}: the file was modified, replaced or deleted after it was opened.")

    def _write_temporary_copy(self, source: object) -> str:
        path = str(create_temporary_path(tempfile.gettempdir()))
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            weakref.finalize(self, _delete_temporary_copy, path, os.getpid())
            if isinstance(source, str) and is_url(source):
                download_file(source, self.name, file)
            elif isinstance(source, str):
                file.write(_decode_data_uri(source, self.name))
            elif isinstance(source, BYTES_TYPES):
                file.write(source)
            elif isinstance(source, FileObject):
                _copy_file_object(source, self.name, file)
            else:
                raise VideoError(f"{self.name}: expected a path, a URL, bytes or a file object.")
        return path


def _delete_temporary_copy(path: str, owner_pid: int) -> None:
    # A forked worker can collect its copy of the object while the parent still reads the file.
    if os.getpid() == owner_pid:
        Path(path).unlink(missing_ok=True)


def find_local_path(source: object) -> str | None:
    """Return the path of `source`, or None if it is not a local file."""
    if isinstance(source, str | os.PathLike):
        return None if is_url(source) or _is_data_uri(source) else resolve_local_path(source)
    if not isinstance(source, io.BufferedReader) or source.closed or not isinstance(source.raw, io.FileIO):
        return None
    name = source.name
    if isinstance(name, str) and os.path.isfile(name) and os.path.samestat(os.stat(name), os.fstat(source.fileno())):
        return os.path.abspath(name)
    return None


def _decode_data_uri(uri: str, name: str) -> bytes:
    header, _, payload = uri.partition(",")
    data = unquote_to_bytes(payload)
    if not header.endswith(";base64"):
        return data
    # Padding is often omitted, and the URL-safe alphabet is common.
    encoded = b"".join(data.split()).rstrip(b"=").replace(b"-", b"+").replace(b"_", b"/")
    try:
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except binascii.Error as error:
        raise VideoError(f"{name}: the data URI is not valid base64 ({error}).") from error


def _copy_file_object(source: FileObject, name: str, file: IO[bytes]) -> None:
    """Copy `source` from offset 0 if it is seekable, and restore its offset so that it can be reused."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise VideoError(f"{name}: expected an open file object in binary mode.")
    # The wrappers of `tempfile` store the underlying file object in `file`.
    stream = source if isinstance(source, io.IOBase) else getattr(source, "file", None)
    if not isinstance(stream, io.IOBase) or not stream.seekable():
        _copy_blocks(source, name, file)
        return
    offset = stream.tell()
    stream.seek(0)
    try:
        _copy_blocks(source, name, file)
    finally:
        stream.seek(offset)


def _copy_blocks(source: FileObject, name: str, file: IO[bytes]) -> None:
    while block := source.read(BLOCK_BYTES):
        validate_byte_count(file.tell() + len(block), name, "a copy of the file object", "Pass a path")
        file.write(block)
