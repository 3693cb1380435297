"""The open_clip and transformers implementations of `Encoder`."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel

from ..generation.loading import load_model_strict
from ..utils.path_aliases import expand_home
from ..utils.runtime import resolve_device, resolve_torch_dtype
from .base import ScorerConfig
from .cpu_optimizations import optimize_dual_encoder
from .drafts import DraftEncoder
from .encoders import OPEN_CLIP_PREFIX, Encoder, hash_file_states

CLIP_ENCODER = f"{OPEN_CLIP_PREFIX}ViT-L-14-quickgelu/openai"
SIGLIP_ENCODER = "google/siglip2-base-patch16-224"
# English vocabularies have 30,000 to 50,000 tokens, and multilingual ones more than this.
MAX_MONOLINGUAL_VOCAB_SIZE = 100_000
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS, OPEN_CLIP_PICKLED_WEIGHTS = "open_clip_model.safetensors", "open_clip_pytorch_model.bin"
# The keys with which a transformers config can select code or kernels.
CODE_SETTINGS = ("attn_implementation", "experts_implementation", "auto_map", "quantization_config", "kernel_config")


def remove_code_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: remove_code_settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not str(name).lstrip("_").startswith(CODE_SETTINGS)
    }


def _filter_token_id_warning(record: logging.LogRecord) -> bool:
    return "_token_id must be `None` or an integer within the vocabulary" not in record.getMessage()


@contextmanager
def _suppress_token_id_warnings() -> Iterator[None]:
    """Suppress the warning about CLIP's BOS and EOS ids in SigLIP configs. The model does not use them."""
    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(_filter_token_id_warning)
    try:
        yield
    finally:
        logger.removeFilter(_filter_token_id_warning)


class OpenClipEncoder(Encoder):
    """`open_clip:ARCHITECTURE/WEIGHTS`, `open_clip:hf-hub:ID` or `open_clip:local-dir:DIRECTORY`."""

    @cached_property
    def _hub_weights_path(self) -> Path | None:
        """The weights file in the Hub cache's snapshot directory, or None if the weights are not on the Hub."""
        import open_clip

        name = self.name.removeprefix(OPEN_CLIP_PREFIX)
        architecture, _, tag = name.partition("/")
        if name.startswith("hf-hub:"):
            location = f"{name.removeprefix('hf-hub:')}/"
        elif ":" in name or not (location := open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")):
            return None
        repo_id, _, filename = location.rpartition("/")
        try:
            preferred = Path(filename).with_suffix(".safetensors").name if filename else OPEN_CLIP_WEIGHTS
            return Path(hf_hub_download(repo_id, preferred, **self._hub_kwargs))
        except EntryNotFoundError:
            return Path(hf_hub_download(repo_id, filename or OPEN_CLIP_PICKLED_WEIGHTS, **self._hub_kwargs))

    def _resolve_hub_version(self, name: str) -> str | None:
        return self._hub_weights_path.parent.name if self._hub_weights_path else None

    def _resolve_model_arguments(self) -> tuple[str, str | None, dict[str, Any]]:
        """Return the model name, weights and preprocessing. Files are downloaded here, to apply the Hub kwargs."""
        import open_clip

        name, weights = self.name.removeprefix(OPEN_CLIP_PREFIX), self._hub_weights_path
        architecture, _, tag = name.partition("/")
        if weights is None:
            return (name, None, {}) if ":" in name else (architecture, tag or None, {})
        if name.startswith("hf-hub:"):
            repo_id = name.removeprefix("hf-hub:")
            hf_hub_download(repo_id, OPEN_CLIP_CONFIG, revision=weights.parent.name, **self._hub_kwargs)
            return f"local-dir:{weights.parent}", None, {}
        config = open_clip.get_pretrained_cfg(architecture, tag)
        return architecture, str(weights), {"image_mean": config["mean"], "image_std": config["std"]}

    def _load_components(self) -> None:
        import open_clip

        name, weights, preprocessing = self._resolve_model_arguments()
        # Unlike create_model_and_transforms, this raises when there are no weights.
        model = open_clip.create_model_from_pretrained(name, weights, return_transform=False, **preprocessing)
        is_causal = getattr(model, "attn_mask", None) is not None and model.text_pool_type == "argmax"
        if not is_causal or not isinstance(tokenizer := open_clip.get_tokenizer(name), open_clip.SimpleTokenizer):
            raise ValueError(f"encoder={self.name!r} has no CLIP text tower; use its transformers checkpoint")
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        self.image_tower = self.text_tower = model
        config = open_clip.get_model_preprocess_cfg(model)
        size = config["size"]
        self.input_size = (size, size) if isinstance(size, int) else tuple(size)
        self.mean, self.std = config["mean"], config["std"]

    def _encode_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.encode_image(pixels)

    def _encode_chunks(self, text: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        tokenizer, chunk_length = self.tokenizer, self.tokenizer.context_length - 2
        token_ids = tokenizer.encode(text)
        chunks = [
            [tokenizer.sot_token_id, *token_ids[start : start + chunk_length], tokenizer.eot_token_id]
            for start in range(0, max(1, len(token_ids)), chunk_length)
        ]
        # The tower is causal, so padding changes nothing and can stop at the longest chunk.
        model, lengths, max_length = self.model, torch.tensor([*map(len, chunks)]), len(chunks[0])
        ids = torch.tensor([chunk + [0] * (max_length - len(chunk)) for chunk in chunks], device=self.device)
        hidden = model.token_embedding(ids) + model.positional_embedding[:max_length]
        tokens = model.ln_final(model.transformer(hidden, attn_mask=model.attn_mask[:max_length, :max_length]))
        projection = model.text_projection
        tokens = projection(tokens) if isinstance(projection, torch.nn.Module) else tokens @ projection
        # The padding id is also a real token, so the mask comes from the lengths.
        return tokens, torch.arange(max_length) < lengths[:, None], tokens[range(len(chunks)), lengths - 1]


class TransformersEncoder(Encoder):
    """A dual encoder such as CLIP or SigLIP, or separate image and text models of one width."""

    def _get_load_kwargs(self, name: str) -> dict[str, Any]:
        # `name` can come from a downloaded config, which must not cause code execution.
        return self._get_pinned_hub_kwargs(name) | {"trust_remote_code": False}

    def _load_model(self, name: str) -> PreTrainedModel:
        config_dict, _ = PreTrainedConfig.get_config_dict(name, **self._get_pinned_hub_kwargs(name))
        if "model_type" not in config_dict:
            raise ValueError(f"expected a config.json with the key 'model_type' in {name!r}")
        config = AutoConfig.for_model(**remove_code_settings(config_dict))
        model = load_model_strict(AutoModel, name, config=config, dtype=torch.float32, **self._get_load_kwargs(name))
        return model.requires_grad_(False)

    @_suppress_token_id_warnings()
    def _load_components(self) -> None:
        from transformers import AutoImageProcessor, AutoTokenizer

        self.model = model = self._load_model(self.name)
        if self.text_name:
            self.image_tower = model
            self.text_tower = self.text_model = self._load_model(self.text_name)
        elif hasattr(model, "text_model"):
            self.text_model = model.text_model
            self.image_tower = _collect_modules(model, "vision_model", "visual_projection")
            self.text_tower = _collect_modules(model, "text_model", "text_projection")
            optimize_dual_encoder(model, self.device, self.dtype)
        else:
            raise ValueError(f"encoder={self.name!r} has no text tower, so text_encoder is required")
        text_name = self.text_name or self.name
        self.tokenizer = AutoTokenizer.from_pretrained(text_name, **self._get_load_kwargs(text_name))
        image_processor = AutoImageProcessor.from_pretrained(self.name, **self._get_load_kwargs(self.name))
        size = image_processor.crop_size if image_processor.do_center_crop else image_processor.size
        self.input_size = size["height"], size["width"]
        self.mean, self.std = image_processor.image_mean, image_processor.image_std

    @_suppress_token_id_warnings()
    def _is_multilingual(self) -> bool:
        text_name = self.text_name or self.name
        config = AutoConfig.from_pretrained(text_name, **self._get_load_kwargs(text_name))
        return "chinese" in config.model_type or config.get_text_config().vocab_size > MAX_MONOLINGUAL_VOCAB_SIZE

    def _encode_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return getattr(self.model, "get_image_features", self.model)(pixel_values=pixels).pooler_output

    def _encode_chunks(self, text: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        # SigLIP pools its last position, so it must be padded as in training, with no mask.
        head = getattr(self.text_model, "head", None)
        # SigLIP was trained on lowercase text, and SigLIP 2's published tokenizer does not lowercase.
        text = text.lower() if self.text_model.config.model_type.startswith("siglip") else text
        with self._lock:
            batch = self.tokenizer(
                text,
                max_length=min(self.tokenizer.model_max_length, self.text_model.config.max_position_embeddings),
                truncation=True,
                padding="max_length" if head else True,
                return_overflowing_tokens=True,
                return_attention_mask=True,
                return_tensors="pt",
            ).to(self.device)
        mask = batch["attention_mask"]
        output = self.text_model(input_ids=batch["input_ids"], attention_mask=None if head else mask)
        tokens = output.last_hidden_state
        if self.text_name:
            return tokens, mask, (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        if head:
            return head(tokens), mask, output.pooler_output
        project = self.model.text_projection
        return project(tokens), mask, project(output.pooler_output)


def _collect_modules(model: PreTrainedModel, *names: str) -> torch.nn.Module:
    return torch.nn.ModuleList(getattr(model, name) for name in names if hasattr(model, name))


_shared_encoders: LRUCache[object, Encoder] = LRUCache(4)
_shared_encoders_lock = threading.Lock()


def get_encoder(
    name: str = CLIP_ENCODER, text_name: str | None = None, config: ScorerConfig | None = None, dtype: str = "float32"
) -> Encoder:
    """Return the shared instance of an encoder. `dtype` applies if `config.dtype` is unset."""
    name, text_name = expand_home(os.fspath(name)), text_name and expand_home(os.fspath(text_name))
    config = config or ScorerConfig()
    device = resolve_device(config.device)
    torch_dtype = resolve_torch_dtype(config.dtype or dtype, device)
    hub_key = str(sorted(config.hub_kwargs.items()))
    key = hash_file_states(name, text_name), name, text_name, device, torch_dtype, hub_key
    with _shared_encoders_lock:
        if key not in _shared_encoders:
            encoder_class = OpenClipEncoder if name.startswith(OPEN_CLIP_PREFIX) else TransformersEncoder
            encoder = _shared_encoders[key] = encoder_class(name, text_name, device, torch_dtype, config.hub_kwargs)
            # Drafts lose some recall, which only the speed of a CPU justifies.
            if (name, text_name, device.type) == (SIGLIP_ENCODER, None, "cpu"):
                encoder.draft_encoder = DraftEncoder(encoder)
        return _shared_encoders[key]
