"""A cache of a video file's features by frame index, so that later questions skip decoding and encoding."""

import os
import threading

import torch
from cachetools import LRUCache

from ..utils.caches import DiskCache

NAMESPACE = "index"
MEMORY_BYTES = 128 * 2**20
MAX_BYTES_VARIABLE, DEFAULT_MAX_BYTES = "FRAMEREPEAT_MAX_INDEX_BYTES", 2 * 2**30

Features = dict[int, torch.Tensor]


class FrameFeatureCache:
    """An LRU cache of videos' features, in memory and on disk. It stores no pixels."""

    def __init__(self) -> None:
        self._memory: LRUCache[str, Features] = LRUCache(MEMORY_BYTES, getsizeof=_count_bytes)
        self._lock = threading.Lock()

    def get(self, key: str, disk: DiskCache | None) -> Features:
        with self._lock:
            in_memory = self._memory.get(key, {})
        return _load_features(key, disk) | in_memory

    def put(self, key: str, features: Features, disk: DiskCache | None) -> None:
        if _count_bytes(features) <= MEMORY_BYTES:
            with self._lock:
                self._memory[key] = dict(features)
        if disk is None or features.keys() <= (stored := _load_features(key, disk)).keys():
            return
        merged = stored | features
        entry = {"positions": torch.tensor(list(merged)), "features": torch.stack(list(merged.values()))}
        with disk.ignore_write_errors():
            disk.put(NAMESPACE, key, entry)
            disk.trim_namespace(NAMESPACE, key, int(os.environ.get(MAX_BYTES_VARIABLE, DEFAULT_MAX_BYTES)))


def _count_bytes(features: Features) -> int:
    return sum(row.nbytes for row in features.values())


def _load_features(key: str, disk: DiskCache | None) -> Features:
    if (
        not disk
        or (entry := disk.get_typed_entry(NAMESPACE, key, positions=torch.int64, features=torch.float32)) is None
    ):
        return {}
    disk.touch_entry(NAMESPACE, key)
    return dict(zip(entry["positions"].tolist(), entry["features"], strict=True))
