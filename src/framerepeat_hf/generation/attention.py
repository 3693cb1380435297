"""Temporary overrides of the language model's attention, and attention with an additive per-key bias."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..utils.compat import set_attention_implementation

IMPLEMENTATION_NAME = "framerepeat_biased"
QUERIES_PER_BLOCK = 128
# Linear attention layers do not call the attention interface, so an override does not affect them.
SUPPORTED_LAYER_TYPES = {"full_attention", "linear_attention"}

# (module, query, key, value, scaling) -> output of shape (batch_size, length, num_heads, head_dim)
AttentionFunction = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None], Tensor]
AttentionObserver = Callable[[Tensor], None]

# Keyed by the id of the text config instead of by thread, because streamers generate in a separate thread.
_overrides: dict[int, AttentionFunction] = {}


@dataclass
class KeyBias:
    """An additive bias on attention logits.

    Attributes:
        bias: one value per prompt token, with shape (batch_size, prompt_length). Later tokens get zero.
        text_start: per row, the index of the first query that the bias applies to.
        padding: per row, the number of left padding tokens.
        observer: called in each layer with the biased queries' weights (batch_size, num_heads, queries, keys).
    """

    bias: Tensor
    text_start: list[int]
    padding: list[int]
    observer: AttentionObserver | None = None
    _cached_mask: tuple[object, Tensor] | None = field(default=None, repr=False)

    def get_mask(self, start: int, stop: int, query: Tensor, group_size: int) -> Tensor:
        """Return the additive mask (batch_size, 1, group_size * (stop - start), stop), cached across layers."""
        cache_key = start, stop, group_size, len(query), query.dtype, query.device
        if self._cached_mask is None or self._cached_mask[0] != cache_key:
            query_indices = torch.arange(start, stop, device=query.device)
            key_indices = torch.arange(stop, device=query.device)
            text_start = torch.tensor(self.text_start, device=query.device)[:, None]
            padding = torch.tensor(self.padding, device=query.device)[:, None]
            bias = pad(self.bias.to(query), (0, stop - self.bias.shape[1]))
            mask = bias[:, None] * (query_indices >= text_start)[..., None]
            is_masked = (key_indices > query_indices[:, None]) | (key_indices < padding)[:, None]
            mask = mask.masked_fill(is_masked, torch.finfo(query.dtype).min)[:, None]
            if len(query) > len(mask):
                mask = mask.repeat_interleave(len(query) // len(mask), dim=0)
            self._cached_mask = cache_key, mask if stop - start == 1 else mask.repeat(1, 1, group_size, 1)
        return self._cached_mask[1]


def _dispatch_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    return _overrides[id(module.config)](module, query, key, value, scaling), None


def _compute_biased_attention(
    key_bias: KeyBias, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None
) -> Tensor:
    batch_size, num_heads, length, head_dim = query.shape
    group_size, past_length = num_heads // key.shape[1], key.shape[2] - length
    unbiased_length = 0 if past_length else min(*key_bias.text_start, length)
    blocks = []
    if unbiased_length:
        # Queries up to the end of the video have no bias, so they can use the mask-free causal kernel.
        rows = []
        for row_index in range(batch_size):
            start = min(key_bias.padding[row_index * len(key_bias.padding) // batch_size], unbiased_length - 1)
            q, k, v = (states[row_index : row_index + 1, :, start:unbiased_length] for states in (query, key, value))
            output, _weights = sdpa_attention_forward(module, q, k, v, None, scaling=scaling)
            rows.append(pad(output, (0, 0, 0, 0, start, 0)) if start else output)
        blocks.append(torch.cat(rows))
    for start in range(unbiased_length, length, QUERIES_PER_BLOCK):
        query_count = min(QUERIES_PER_BLOCK, length - start)
        stop = past_length + start + query_count
        # Query heads that share a key head are folded into one head, which avoids copying the keys.
        q = query[:, :, start : start + query_count].reshape(batch_size, -1, group_size * query_count, head_dim)
        k, v = key[:, :, :stop], value[:, :, :stop]
        mask = key_bias.get_mask(past_length + start, stop, query, group_size)
        output = scaled_dot_product_attention(q, k, v, mask, scale=scaling)
        blocks.append(output.reshape(batch_size, num_heads, query_count, -1).transpose(1, 2))
        if key_bias.observer:
            logits = q.float() @ k.float().mT * (scaling or head_dim**-0.5) + mask
            key_bias.observer(logits.softmax(-1).reshape(batch_size, num_heads, query_count, stop))
    return torch.cat(blocks, dim=1)


def get_unsupported_layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - SUPPORTED_LAYER_TYPES


def use_attention_bias(model: PreTrainedModel, key_bias: KeyBias) -> AbstractContextManager[None]:
    """Add `key_bias` to the language model's attention logits inside the context."""
    if layer_types := get_unsupported_layer_types(model):
        raise ValueError(
            "Emphasis and gradient gains require dense attention, but the model has sliding or sparse layers "
            f"(layer_types={sorted(layer_types)}). Use a strategy that repeats frames, and gain_method='exact'."
        )
    return override_attention(model, partial(_compute_biased_attention, key_bias))


@contextmanager
def override_attention(model: PreTrainedModel, attention: AttentionFunction) -> Iterator[None]:
    """Make the language model's full-attention layers call `attention`, without a mask, inside the context."""
    config = model.config.get_text_config()
    if _overrides.setdefault(id(config), attention) is not attention:
        raise RuntimeError(
            f"The attention of this {type(model).__name__} is already overridden by emphasize() or by batched "
            "decoding. Run one call at a time per model."
        )
    AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, lambda *_, **__: None)
    previous_implementation = set_attention_implementation(config, IMPLEMENTATION_NAME)
    try:
        yield
    finally:
        set_attention_implementation(config, previous_implementation)
        del _overrides[id(config)]
