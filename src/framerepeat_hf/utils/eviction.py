"""A size limit for a sharded cache directory, without a scan of all entries for each write."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SIZES_FILE_NAME = ".sizes.json"
# Eviction scans every entry, so it frees enough for many further writes.
FILL_RATIO_AFTER_EVICTION = 0.98
# Shards without a recorded size are scanned over several writes, up to this many entries in each.
MAX_ENTRIES_PER_WRITE = 256


class _Entry(NamedTuple):
    last_used_ns: int
    size: int
    shard: str
    name: str


def enforce_size_limit(directory: Path, written_shard: str, max_bytes: int) -> None:
    """Recount `written_shard`, and evict the least recently used entries if the total exceeds `max_bytes`.

    A JSON file records each shard's size in bytes. The caller must hold the cache's lock.
    """
    shards = [name for name in os.listdir(directory) if not name.startswith(".")]
    recorded_sizes = _read_shard_sizes(directory)
    sizes = {shard: recorded_sizes[shard] for shard in shards if shard in recorded_sizes}
    entry_count = 0
    for shard in [written_shard, *(shard for shard in shards if shard not in sizes)]:
        entries = _list_entries(directory, shard)
        sizes[shard] = sum(entry.size for entry in entries)
        if (entry_count := entry_count + len(entries)) >= MAX_ENTRIES_PER_WRITE:
            break
    if sum(sizes.values()) > max_bytes:
        sizes = _evict_entries(directory, shards, max_bytes)
    # Not atomic: a truncated file is read as empty.
    (directory / SIZES_FILE_NAME).write_text(json.dumps(sizes))


def _read_shard_sizes(directory: Path) -> dict[str, int]:
    try:
        return {shard: int(size) for shard, size in json.loads((directory / SIZES_FILE_NAME).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _list_entries(directory: Path, shard: str) -> list[_Entry]:
    entries = []
    # The user may delete any part of the cache at any time.
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory / shard) as files:
        for file in files:
            if file.name.endswith(".safetensors"):
                status = file.stat()
                entries.append(_Entry(status.st_mtime_ns, status.st_size, shard, file.name))
    return entries


def _evict_entries(directory: Path, shards: list[str], max_bytes: int) -> dict[str, int]:
    """Return the size of each shard after the eviction."""
    sizes, total_bytes = dict.fromkeys(shards, 0), 0
    entries = sorted((entry for shard in shards for entry in _list_entries(directory, shard)), reverse=True)
    for rank, entry in enumerate(entries):
        total_bytes += entry.size
        if total_bytes > (max_bytes * FILL_RATIO_AFTER_EVICTION if rank else max_bytes):
            (directory / entry.shard / entry.name).unlink(missing_ok=True)
        else:
            sizes[entry.shard] += entry.size
    return sizes
