"""Batched decoding that stores the keys and values of shared prefixes once.

The keys of all rows are packed into one sequence, whose indices are the columns of a (rows, columns) attention mask.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from ..utils.runtime import get_synchronized_time
from .attention import get_unsupported_layer_types, override_attention
from .prefix_cache import CacheBranch, count_common_tokens
from .runner import CachedModelRunner
from .tokenized_prompt import TokenizedPrompt

MAX_BATCH_SIZE = 16
# Cache size beyond the first sequence. Every query attends over all columns, so the limit is lower on a CPU.
MAX_EXTRA_BYTES, MAX_EXTRA_CUDA_BYTES = 2**30, 4 * 2**30
PREALLOCATED_COLUMNS = 1024


def _grow_buffer(states: Tensor, capacity: int) -> Tensor:
    batch_size, num_heads, length, head_dim = states.shape
    buffer = states.new_empty(batch_size, num_heads, capacity, head_dim)
    buffer[:, :, :length] = states
    return buffer


class _PackedCacheLayer(DynamicLayer):
    """Preallocates its buffers, because copying all columns per token would cost as much as the forward pass."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = layer.keys, layer.values, True
        self._buffers = [layer.keys, layer.values]

    def append_states(self, keys: Tensor, values: Tensor) -> None:
        start = self.keys.shape[2]
        stop = start + keys.shape[2]
        if stop == start:
            return
        if stop > self._buffers[0].shape[2]:
            self._buffers = [_grow_buffer(states, stop + PREALLOCATED_COLUMNS) for states in (self.keys, self.values)]
        for buffer, states in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = states
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.append_states(keys.transpose(0, 2), values.transpose(0, 2))
        return self.keys, self.values


class _PackedAttention:
    """Attention of one query per row over the packed keys, under an additive `mask` (rows, columns)."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._device_masks: dict[torch.device, Tensor] = {}

    def __call__(self, _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        row_count, num_heads, _, head_dim = query.shape
        num_key_heads = key.shape[1]
        group_size = num_heads // num_key_heads
        if query.device not in self._device_masks:
            mask = self._mask.to(query).clamp(min=torch.finfo(query.dtype).min)
            self._device_masks[query.device] = mask.repeat_interleave(group_size, dim=0)[None, None]
        # The rows and the query heads that share a key head are folded into one head, so each key is read once.
        query = query.reshape(row_count, num_key_heads, group_size, head_dim).transpose(0, 1)
        query = query.reshape(1, num_key_heads, -1, head_dim)
        output = scaled_dot_product_attention(query, key, value, self._device_masks[query.device], scale=scale)
        output = output.reshape(num_key_heads, row_count, group_size, -1).transpose(0, 1)
        return output.reshape(row_count, 1, num_heads, -1)


@dataclass
class _RowState:
    tokens: TokenizedPrompt
    columns: list[int]
    token_seconds: list[float]
    last_hidden_state: Tensor
    recurrent_layers: dict[int, LinearAttentionLayer]


class DecodingBatch:
    """Sequences that are prefilled one at a time and decoded together. A single one uses the prefix cache."""

    def __init__(self, backbone: CachedModelRunner) -> None:
        self.backbone = backbone
        self._rows: list[_RowState] = []
        self._active_indices: list[int] = []
        self._packed_layers: dict[int, _PackedCacheLayer] = {}
        self._column_count = 0
        self._max_columns = 0
        self._cache: DynamicCache | None = None
        self._mask = torch.empty(0)

    def has_capacity_for(self, tokens: TokenizedPrompt) -> bool:
        if not self._rows:
            return True
        new_columns = len(tokens) - count_common_tokens(self._rows[-1].tokens.hashes, tokens.hashes)
        # A quarter of the extra capacity is reserved for the completions.
        new_columns += (self._max_columns - len(self._rows[0].tokens)) // 4
        return len(self._rows) < MAX_BATCH_SIZE and self._column_count + new_columns < self._max_columns

    @property
    def is_full(self) -> bool:
        return len(self._rows) > 1 and self._column_count >= self._max_columns

    def add_row(self, tokens: TokenizedPrompt) -> float:
        """Prefill `tokens`, which the caller extends before each step. Return the uncached prefill time in seconds."""
        backbone, prefix_cache = self.backbone, self.backbone.prefix_cache
        previous = self._rows[-1] if self._rows else None
        shared_length = count_common_tokens(previous.tokens.hashes, tokens.hashes) if previous else 0
        is_duplicate = previous and shared_length == len(tokens) == len(previous.tokens)
        hidden_state = previous.last_hidden_state if previous and is_duplicate else backbone.prefill_prompt(tokens)
        layers = prefix_cache.cache.layers
        if previous:
            for index, layer in self._packed_layers.items():
                source = layers[index]
                layer.append_states(source.keys[:, :, shared_length:], source.values[:, :, shared_length:])
        elif _supports_batching(backbone):
            packed = {i: _PackedCacheLayer(layer) for i, layer in enumerate(layers) if type(layer) is DynamicLayer}
            column_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in packed.values()) // len(tokens)
            self._packed_layers = packed
            self._max_columns = len(tokens) + _get_max_extra_bytes(backbone.device) // column_bytes
        new_columns = range(self._column_count, self._column_count + len(tokens) - shared_length)
        self._column_count = new_columns.stop
        columns = [*(previous.columns[:shared_length] if previous else ()), *new_columns]
        recurrent = {i: copy.deepcopy(layer) for i, layer in enumerate(layers) if type(layer) is LinearAttentionLayer}
        self._active_indices.append(len(self._rows))
        self._rows.append(_RowState(tokens, columns, prefix_cache.token_seconds.tolist(), hidden_state, recurrent))
        return float(prefix_cache.token_seconds.sum()) + backbone.get_vision_seconds(tokens)

    def compute_first_logits(self) -> Tensor:
        """Return the float32 logits (rows, vocab_size) of each row's first completion token."""
        return self.backbone.compute_float32_logits(torch.cat([row.last_hidden_state for row in self._rows]))

    def compute_next_logits(self, row_indices: Sequence[int]) -> Tensor:
        """Run the last token of each row in `row_indices`, drop the other rows, and return the logits."""
        backbone = self.backbone
        if len(self._rows) == 1:
            self._packed_layers.clear()  # They would keep a second copy of the prefix in memory.
            return backbone.compute_logits(backbone.prefill_prompt(self._rows[0].tokens))
        start_time = get_synchronized_time(backbone.device)
        cache = self._select_rows(row_indices)
        rows = [self._rows[index] for index in row_indices]
        self._mask = torch.cat([self._mask, torch.eye(len(rows), device=backbone.device).log()], dim=1)
        input_ids = torch.stack([row.tokens.ids[-1:] for row in rows])
        position_ids = torch.cat([row.tokens.position_ids[..., -1:] for row in rows], dim=-2)
        with override_attention(backbone.model, _PackedAttention(self._mask)):
            logits = backbone.compute_logits(backbone.compute_hidden_states(input_ids, position_ids, cache)[:, -1])
        elapsed_seconds = get_synchronized_time(backbone.device) - start_time
        for row in rows:
            row.columns.append(self._column_count)
            row.token_seconds.append(elapsed_seconds)
            self._column_count += 1
        return logits

    def export_branches(self) -> None:
        """Give the rows to the prefix cache, so that it can continue any of them without another prefill."""
        if len(self._rows) > 1 and not self.backbone.prefix_cache.is_recurrent:
            layers = list(self._packed_layers.values())
            self.backbone.prefix_cache.branches = [
                CacheBranch(row.tokens.hashes[: len(row.columns)], np.array(row.token_seconds), row.columns, layers)
                for row in self._rows
            ]

    def _select_rows(self, row_indices: Sequence[int]) -> DynamicCache:
        if self._cache is None:
            self._cache, self._mask = self._build_cache(), self._build_mask()
        if len(row_indices) < len(self._active_indices):
            selected = torch.tensor([self._active_indices.index(index) for index in row_indices])
            self._mask, self._active_indices = self._mask[selected.to(self._mask.device)], list(row_indices)
            for layer_index in self._rows[0].recurrent_layers:
                self._cache.layers[layer_index].reorder_cache(selected)
        return self._cache

    def _build_cache(self) -> DynamicCache:
        layers = dict(self._packed_layers)
        for index in self._rows[0].recurrent_layers:
            layers[index] = _stack_recurrent_layers([row.recurrent_layers[index] for row in self._rows])
        cache = DynamicCache(config=self.backbone.model.config)
        cache.layers = [layers[index] for index in sorted(layers)]
        return cache

    def _build_mask(self) -> Tensor:
        mask = torch.full((len(self._rows), self._column_count), -torch.inf)
        for mask_row, row in zip(mask, self._rows, strict=True):
            bias = torch.zeros(0) if row.tokens.bias is None else row.tokens.bias
            mask_row[row.columns] = pad(bias, (0, len(row.columns) - len(bias)))
        return mask.to(self.backbone.device)


def _stack_recurrent_layers(layers: Sequence[LinearAttentionLayer]) -> LinearAttentionLayer:
    """Concatenate the states of `layers` along the batch dimension into `layers[0]`, and return that layer."""
    for states in ([layer.conv_states for layer in layers], [layer.recurrent_states for layer in layers]):
        for index in states[0]:
            states[0][index] = torch.cat([row[index] for row in states])
    return layers[0]


def _supports_batching(backbone: CachedModelRunner) -> bool:
    # Sliding and sparse attention need each key's index within its sequence, which packing discards.
    layer_classes = {type(layer) for layer in backbone.prefix_cache.cache.layers}
    return layer_classes <= {DynamicLayer, LinearAttentionLayer} and not get_unsupported_layer_types(backbone.model)


def _get_max_extra_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return MAX_EXTRA_BYTES
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(MAX_EXTRA_CUDA_BYTES, (torch.cuda.mem_get_info(device)[0] + reusable_bytes) // 3)
