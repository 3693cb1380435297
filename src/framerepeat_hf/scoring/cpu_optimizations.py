"""Faster equivalents of SigLIP's attention, pooling and activation on a CPU."""

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.activations import GELUTanh

ATTENTION_IMPLEMENTATION = "framerepeat_blocked"
QUERIES_PER_BLOCK = 256


def _compute_blocked_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Compute unmasked attention in blocks of queries, so that the attention weights stay in the CPU cache."""
    query = query * (scaling or query.shape[-1] ** -0.5)
    key, value = key.contiguous(), value.contiguous()
    blocks = [(block @ key.mT).softmax(-1) @ value for block in query.split(QUERIES_PER_BLOCK, dim=2)]
    return torch.cat(blocks, dim=2).transpose(1, 2).contiguous(), None


def _convert_to_sequence_major(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    patches = inputs[1].transpose(0, 1).contiguous().transpose(0, 1)
    return inputs[0], patches, patches


class _InPlaceGelu(torch.nn.Module):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.gelu_(hidden_states)


def optimize_dual_encoder(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    # With batch-major patches, torch copies the weights of SigLIP's attention pooling for each patch.
    if pooling := getattr(getattr(model.vision_model, "head", None), "attention", None):
        pooling.register_forward_pre_hook(_convert_to_sequence_major)
    if (device.type, dtype) != ("cpu", torch.bfloat16):
        model.set_attn_implementation({"vision_config": "sdpa"})
        return
    # The exact GELU is much faster than the tanh approximation, and differs by less than bf16's rounding error.
    for module in list(model.modules()):
        if isinstance(getattr(module, "activation_fn", None), GELUTanh):
            module.activation_fn = _InPlaceGelu()
    # torch's fused attention kernel is no faster in bf16 than in fp32.
    AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_blocked_attention)
    AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, lambda *_, **__: None)
    model.set_attn_implementation({"vision_config": ATTENTION_IMPLEMENTATION})
