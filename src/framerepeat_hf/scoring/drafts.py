"""Draft features: SigLIP 2's image tower at half resolution, for about a quarter of the cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NoReturn

import torch
from torch.nn.functional import avg_pool2d
from transformers import PreTrainedModel

from ..utils.storage import hash_values
from .encoders import Encoder

DOWNSCALE_FACTOR = 2
# The tower uses a few positions as attention sinks, and their embeddings have the largest norms. Without them, as
# with interpolated embeddings, the correlation of the scores with those at full resolution falls from 0.8 to 0.5.
REGISTER_COUNT = 4


def encode_drafts(vision_model: PreTrainedModel, pixels: torch.Tensor) -> torch.Tensor:
    """Return approximate pooled features (N, d) of `pixels` (N, 3, H, W), which have the model's input size."""
    embeddings = vision_model.embeddings
    positions, grid_size = embeddings.position_embedding.weight, embeddings.image_size // embeddings.patch_size
    strided = slice(DOWNSCALE_FACTOR - 1, None, DOWNSCALE_FACTOR)
    patch_positions = positions.view(grid_size, grid_size, -1)[strided, strided].flatten(0, 1)
    patches = embeddings.patch_embedding(avg_pool2d(pixels, DOWNSCALE_FACTOR)).flatten(2).mT + patch_positions
    registers = positions[positions.norm(dim=-1).topk(REGISTER_COUNT).indices] + embeddings.patch_embedding.bias
    tokens = torch.cat([registers.expand(len(pixels), -1, -1), patches], dim=1)
    return vision_model.head(vision_model.post_layernorm(vision_model.encoder(tokens).last_hidden_state))


class DraftEncoder(Encoder):
    """Runs `encode_drafts` with the weights of a SigLIP `encoder`, and caches the features separately."""

    cpu_batch_size = Encoder.cpu_batch_size * DOWNSCALE_FACTOR**2

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.name, None, encoder.device, encoder.dtype, {})
        self.encoder = encoder

    @cached_property
    def fingerprint(self) -> str:
        return hash_values(self.encoder.fingerprint, "draft")

    def _load_components(self) -> None:
        encoder = self.encoder
        encoder.load_weights()
        self.input_size, self.mean, self.std = encoder.input_size, encoder.mean, encoder.std
        (self.vision_model,) = encoder.image_tower.children()
        self.image_tower = encoder.image_tower

    @contextmanager
    def _activate_tower(self, tower: torch.nn.Module) -> Iterator[None]:
        with self.encoder._activate_tower(tower):
            yield

    def _encode_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return encode_drafts(self.vision_model, pixels)

    def _encode_chunks(self, text: str) -> NoReturn:
        raise NotImplementedError("DraftEncoder encodes frames only.")
