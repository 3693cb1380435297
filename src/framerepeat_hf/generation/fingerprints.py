"""Model hashes. They are stored in cache keys and run headers, so their inputs must not change."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from ..models import ModelAdapter
from ..utils.caches import hash_tensor
from ..utils.runtime import resolve_device
from ..utils.storage import get_file_hash, hash_values, list_model_files
from .loading import Device, resolve_commit, resolve_dtype

SAMPLES_PER_WEIGHT = 1024
# Config keys that saving or training changes without affecting the outputs.
IGNORED_KEYS = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "_from_model_config")
# Attributes that determine the output of a PEFT layer, in addition to its weights.
PEFT_ATTRIBUTES = ("scaling", "active_adapters", "disable_adapters")


def _iterate_weights(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield `model.named_parameters()`, and load the weights that accelerate has offloaded."""
    from accelerate.utils import align_module_device

    for name, weight in model.named_parameters():
        if weight.is_meta:
            module_name, _, attribute = name.rpartition(".")
            with align_module_device(module := model.get_submodule(module_name), "cpu"):
                weight = getattr(module, attribute).detach()
        yield name, weight


def hash_weight_samples(model: PreTrainedModel, weights: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Hash the name, dtype and a strided sample of each weight, and the position encoding's parameters."""
    parts: list[object] = []
    for name, weight in weights:
        sample = weight.detach().flatten()[:: max(1, weight.numel() // SAMPLES_PER_WEIGHT) | 1]
        parts.append((name, str(weight.dtype), model.name_or_path if weight.is_meta else hash_tensor(sample)))
    tokens_per_second = getattr(getattr(model.config, "vision_config", None), "tokens_per_second", None)
    return hash_values(parts, getattr(model.config.get_text_config(), "rope_parameters", None), tokens_per_second)


def hash_weights(model: PreTrainedModel) -> str:
    """Hash all weights, persistent buffers and PEFT state. This is the model key of cached gains."""
    weight_hashes = [hash_tensor(weight) for _, weight in _iterate_weights(model) if not weight.is_meta]
    persistent_names = model.state_dict().keys()
    buffers = [buffer for name, buffer in model.named_buffers() if name in persistent_names and not buffer.is_meta]
    peft_layers = [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
    peft_state = [[getattr(layer, name, None) for name in PEFT_ATTRIBUTES] for layer in peft_layers]
    # Format 2 hashed neither, and the key of a model without them must not change.
    extras = [list(map(hash_tensor, buffers)), peft_state] if buffers or peft_state else []
    return hash_values(hash_weight_samples(model, _iterate_weights(model)), weight_hashes, *extras)


def _remove_ignored_keys(config: Mapping[str, object]) -> dict[str, object]:
    return {
        str(name): _remove_ignored_keys(value) if isinstance(value, Mapping) else value
        for name, value in config.items()
        if name not in IGNORED_KEYS
    }


def compute_model_fingerprint(model: PreTrainedModel | str, **hub_kwargs: object) -> str:
    """Hash a loaded model's weights and configs, or a named model's files or Hub commit without loading it."""
    if not isinstance(model, str):
        configs = [model.config, getattr(model, "generation_config", None)]
        config_values = [_remove_ignored_keys(config.to_dict()) for config in configs if config is not None]
        return hash_values(hash_weights(model), config_values)
    model = os.path.expanduser(model)
    adapter_path = find_adapter_config_file(model, **hub_kwargs)
    if os.path.isdir(model):
        version: object = {file.name: get_file_hash(file) for file in list_model_files(model)}
    else:
        version = Path(adapter_path).parent.name if adapter_path else resolve_commit(model, **hub_kwargs)
    has_base = adapter_path and not os.path.isfile(os.path.join(model, "config.json"))
    base = json.loads(Path(adapter_path).read_bytes()).get("base_model_name_or_path") if has_base else None
    return hash_values(version, compute_model_fingerprint(base, **hub_kwargs) if base and base != model else None)


def get_model_identity(
    model: PreTrainedModel | str, adapter: ModelAdapter, dtype: str, device: Device
) -> dict[str, object]:
    """Return the run header fields that identify `model`. `dtype` and `device` apply if `model` is a name."""
    if not isinstance(model, str) and device is not None and resolve_device(device).type != model.device.type:
        raise ValueError(f"device={device!r} conflicts with model.device={model.device}. Call model.to() first.")
    return {
        "model": model if isinstance(model, str) else model.name_or_path,
        "weights": compute_model_fingerprint(model),
        "dtype": resolve_dtype(dtype, device) if isinstance(model, str) else str(model.dtype),
        "preprocessing": hash_values(adapter.preprocessing_config),
        "chat_template": hash_values(adapter.processor.chat_template),
    }
