"""Loading models from a Hub id or a directory."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModel, PreTrainedModel
from transformers.utils import cached_file

from ..utils.runtime import is_distributed, resolve_device

DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
Device = str | torch.device | None


@dataclass(frozen=True)
class ModelReference:
    """The name and target device of a model that is loaded lazily."""

    name: str
    device: Device = None


def resolve_dtype(dtype: str, device: Device = None) -> str:
    """Resolve "auto" to "float32" on a CPU, where it is faster. On a GPU, "auto" selects the checkpoint's dtype."""
    return "float32" if resolve_device(device).type == "cpu" and dtype == "auto" else dtype


def resolve_commit(repo_id: str, **hub_kwargs: object) -> str:
    """Return the commit hash of `repo_id`, from the local cache if the Hub is unreachable."""
    if (path := cached_file(repo_id, "config.json", **hub_kwargs)) is None:
        raise OSError(f"Expected a config.json in repo_id={repo_id!r}, but the repository has none.")
    return Path(path).parent.name


def load_model_strict(auto_class: type[AutoModel], name: str, **kwargs: object) -> PreTrainedModel:
    """Call `from_pretrained`, and raise `OSError` if any weight would be randomly initialized."""
    model, loading_info = auto_class.from_pretrained(os.path.expanduser(name), output_loading_info=True, **kwargs)
    # Text encoders are often saved without the pooler, which is unused.
    require_weights(name, [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")])
    return model


def require_weights(name: object, missing_keys: list[str]) -> None:
    if missing_keys:
        raise OSError(
            f"The checkpoint {name} lacks {len(missing_keys)} weights, such as {min(missing_keys)}. "
            "Download or save it again."
        )


def load_model(
    name: str, dtype: str = "auto", device: Device | Mapping[str, Device] = None, **hub_kwargs: object
) -> PreTrainedModel:
    """Load a frozen VLM. `device` is a device or a `device_map`; None uses all GPUs, or one per process in DDP."""
    from transformers import AutoModelForImageTextToText

    device_map: object
    if isinstance(device, Mapping):
        main_device, device_map = resolve_device(device.get("")), device
    elif device in DEVICE_MAPS:
        main_device, device_map = resolve_device(None), device
    elif (main_device := resolve_device(device)).type == "cpu":
        device_map = None
    else:
        device_map = "auto" if device is None and not is_distributed() else {"": main_device}
    model_kwargs = {"dtype": resolve_dtype(dtype, main_device), "device_map": device_map, **hub_kwargs}
    return load_model_strict(AutoModelForImageTextToText, name, **model_kwargs).requires_grad_(False)
