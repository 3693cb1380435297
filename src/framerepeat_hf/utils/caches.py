"""Caches of tensors, on disk and in memory."""

import json
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from cachetools import LRUCache
from filelock import FileLock

from .eviction import enforce_size_limit
from .progress import iterate_batches
from .storage import FORMAT_VERSION, hash_values, validate_format_version, write_atomically

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
CORRUPT_ENTRY_MESSAGE = "The cache entry %s is corrupt and will be recomputed."


def hash_tensor(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return xxhash.xxh3_128_hexdigest(data.data, seed=hash(tuple(tensor.shape)) % 2**32)


class DiskCache:
    """Named tensors, one checksummed safetensors file for each key. Any number of processes may share it."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self._has_warned = False

    def _get_path(self, namespace: str, key: str) -> Path:
        return self.directory / namespace / key[:2] / f"{key}.safetensors"

    @staticmethod
    def _build_metadata(tensors: Tensors) -> dict[str, str]:
        checksum = hash_values({name: hash_tensor(tensor) for name, tensor in tensors.items()})
        return {"checksum": checksum, "dtypes": " ".join(str(tensors[name].dtype) for name in sorted(tensors))}

    def get(self, namespace: str, key: str) -> Tensors | None:
        """Return the entry, or None if it is missing, unreadable or corrupt."""
        path = self._get_path(namespace, key)
        try:
            # One read: `safe_open` opens the path twice, and another process may replace it in between.
            data = path.read_bytes()
            tensors = safetensors.torch.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            metadata = header.get("__metadata__") or {}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, KeyError, RuntimeError, ValueError, safetensors.SafetensorError):
            metadata, tensors = {}, {}
        # The checksum covers the bytes and shapes. Entries of earlier releases do not record their dtypes.
        expected = self._build_metadata(tensors)
        is_intact = all(metadata[name] == value for name, value in expected.items() if name in metadata)
        if not is_intact or "checksum" not in metadata or not metadata.get("format_version", "").isdecimal():
            logger.warning(CORRUPT_ENTRY_MESSAGE, path)
            return None
        validate_format_version(int(metadata["format_version"]), path)
        return tensors

    def get_typed_entry(self, namespace: str, key: str, **dtypes: torch.dtype) -> Tensors | None:
        """Return the entry, or None unless its tensor names and dtypes equal `dtypes`."""
        entry = self.get(namespace, key)
        if entry is not None and {name: tensor.dtype for name, tensor in entry.items()} != dtypes:
            logger.warning(CORRUPT_ENTRY_MESSAGE, self._get_path(namespace, key))
            return None
        return entry

    def put(self, namespace: str, key: str, tensors: Tensors) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {"format_version": str(FORMAT_VERSION), **self._build_metadata(tensors)}
        # In a separate directory, orphaned temporary files are found without listing any entry.
        with write_atomically(self._get_path(namespace, key), self.directory / namespace / ".tmp") as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))

    @contextmanager
    def ignore_write_errors(self) -> Iterator[None]:
        """Log the first failed write and continue. A shared cache is often read-only, and no result depends on it."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Cannot write to cache_dir=%s (%s). New entries are not stored.", self.directory, error)

    def touch_entry(self, namespace: str, key: str) -> None:
        """Update the entry's last-use time. Errors are ignored, so that a read-only cache remains usable."""
        with suppress(OSError):
            os.utime(self._get_path(namespace, key))

    def trim_namespace(self, namespace: str, written_key: str, max_bytes: int) -> None:
        """Record the size of the entry `written_key`, and evict entries if `namespace` exceeds `max_bytes`."""
        with self.get_lock():
            written_shard = self._get_path(namespace, written_key).parent.name
            enforce_size_limit(self.directory / namespace, written_shard, max_bytes)

    def get_lock(self) -> FileLock:
        """Return the inter-process lock for read-modify-write updates."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / ".lock")


def _count_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class FeatureCache:
    """A thread-safe LRU cache of tensors, limited to `max_bytes`. Pickling drops its entries."""

    def __init__(self, max_bytes: int) -> None:
        self._memory: LRUCache[Hashable, Tensors] = LRUCache(max_bytes, getsizeof=_count_bytes)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._memory.maxsize,)

    def get_or_compute(
        self,
        keys: Sequence[str],
        compute: Callable[[list[int]], Sequence[Tensors]],
        batch_size: int,
        disk: DiskCache | None = None,
        namespace: str = "",
    ) -> list[Tensors]:
        """Return one value for each key. `compute` receives the indices of missing keys, one batch at a time.

        With `disk`, values are also looked up in and written to its `namespace`.
        """
        with self._lock:
            values = {key: self._memory[key] for key in keys if key in self._memory}
        missing_indices = []
        for key, index in {key: index for index, key in enumerate(keys) if key not in values}.items():
            if disk and (stored := disk.get(namespace, key)):
                values[key] = self._store_in_memory(key, stored)
            else:
                missing_indices.append(index)
        for batch in iterate_batches(missing_indices, batch_size, "Encoding", "frame"):
            for index, value in zip(batch, compute(batch), strict=True):
                # A view would retain its batch outside the size limit, and inference tensors do not support autograd.
                with torch.inference_mode(False):
                    value = {name: tensor.detach().clone() for name, tensor in value.items()}
                values[keys[index]] = self._store_in_memory(keys[index], value)
                if disk:
                    with disk.ignore_write_errors():
                        disk.put(namespace, keys[index], value)
        return [values[key] for key in keys]

    def _store_in_memory(self, key: str, value: Tensors) -> Tensors:
        if _count_bytes(value) <= self._memory.maxsize:
            with self._lock:
                self._memory[key] = value
        return value
