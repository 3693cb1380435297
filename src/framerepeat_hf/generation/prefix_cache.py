"""A key-value cache that tracks the hashes of its tokens, so that the next prompt can reuse a common prefix."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer


def count_common_tokens(first_hashes: np.ndarray, second_hashes: np.ndarray) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first_hashes), len(second_hashes))
    differences = np.flatnonzero(first_hashes[:length] != second_hashes[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class CacheBranch:
    """One row of a decoded batch. `columns` indexes its keys and values in the packed `layers`."""

    hashes: np.ndarray
    token_seconds: np.ndarray
    columns: Sequence[int]
    layers: Sequence[DynamicLayer]


class _ReadOnlyRecurrentLayer(LinearAttentionLayer):
    """Skips the in-place state update, because the backward pass needs the previous state."""

    def update_recurrent_state(self, states: object, *_: object, **__: object) -> object:
        return states


class PrefixCache:
    """Attention layers can be cropped to any length. Recurrent layers (Qwen3.5) are restored from a snapshot."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config
        self.clear()
        self._recurrent_indices = [i for i, layer in enumerate(self.cache.layers) if type(layer) is not DynamicLayer]

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_indices)

    def clear(self) -> None:
        self.branches: list[CacheBranch] = []  # The rows of the last batch.
        self._reset_sequence()

    def _reset_sequence(self) -> None:
        self.cache = DynamicCache(config=self._config)
        self.hashes = np.empty(0, dtype=np.int64)
        self.token_seconds = np.empty(0)  # The forward time of each cached token.
        self._snapshots: dict[int, dict[int, object]] = {}  # Sequence length -> layer index -> recurrent layer.

    def crop_to_common_prefix(self, hashes: np.ndarray) -> int:
        """Keep the longest restorable prefix of `hashes`, and return its length."""
        best_branch = max(self.branches, key=lambda branch: count_common_tokens(branch.hashes, hashes), default=None)
        if best_branch and count_common_tokens(best_branch.hashes, hashes) > count_common_tokens(self.hashes, hashes):
            self._restore_branch(best_branch)
        length = count_common_tokens(self.hashes, hashes)
        if length == len(self.hashes):
            return length
        if self.is_recurrent:
            self._snapshots = {stop: layers for stop, layers in self._snapshots.items() if stop <= length}
            length = max(self._snapshots, default=0)
        if not length:
            self._reset_sequence()
            return 0
        for index, layer in enumerate(self.cache.layers):
            if index in self._recurrent_indices:
                self.cache.layers[index] = copy.deepcopy(self._snapshots[length][index])
            else:
                layer.crop(length - len(self.hashes))
        self.hashes, self.token_seconds = self.hashes[:length], self.token_seconds[:length]
        return length

    def _restore_branch(self, branch: CacheBranch) -> None:
        self._reset_sequence()
        columns = torch.tensor(branch.columns)
        for index, layer in enumerate(branch.layers):
            columns = columns.to(layer.keys.device)
            self.cache.update(layer.keys.index_select(2, columns), layer.values.index_select(2, columns), index)
        self.hashes, self.token_seconds = branch.hashes, branch.token_seconds

    def record_tokens(self, hashes: np.ndarray, snapshot_lengths: Collection[int], seconds: float) -> None:
        """Record that the cache holds `hashes`, and that the forward pass of the new tokens took `seconds`."""
        new_count = len(hashes) - len(self.hashes)
        self.hashes = hashes
        self.token_seconds = np.append(self.token_seconds, np.full(new_count, seconds / new_count))
        if len(hashes) in snapshot_lengths:
            self._snapshots[len(hashes)] = copy.deepcopy({i: self.cache.layers[i] for i in self._recurrent_indices})

    def copy_for_backward(self) -> DynamicCache:
        """Return a copy that supports a backward pass and shares the attention layers' tensors."""
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in self.cache.layers]
        for index in self._recurrent_indices:
            cache.layers[index] = layer = copy.deepcopy(cache.layers[index])
            layer.__class__ = _ReadOnlyRecurrentLayer
        return cache
