"""Building a processor's settings and scorers from the arguments of `wrap` and `from_pretrained`."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import torch
from transformers import PreTrainedConfig, ProcessorMixin

from ..scoring import ScorerConfig, ScorerLike
from ..scoring.modeling import HUB_ARGUMENTS
from ..scoring.registry import DEFAULT_SCORER, ScorerRegistry
from ..strategies import ProcessorConfig, Strategy
from ..strategies.base import serialize_strategy, validate_settings_are_used
from ..strategies.config import CONFIG_FIELDS
from ..utils.caches import DiskCache
from ..utils.runtime import resolve_device, resolve_torch_dtype
from ..utils.validation import drop_none_values, validate_names
from .arguments import get_base_argument_names

# Arguments of `AutoProcessor.from_pretrained` and tokenizers that are not in their signatures or attributes.
LOADING_ARGUMENTS = (
    *("revision", "subfolder", "trust_remote_code", "code_revision", "use_fast", "backend", "chat_template"),
    *("min_pixels", "max_pixels", "fix_mistral_regex", "additional_special_tokens", "extra_special_tokens", "legacy"),
)


class ProcessorArguments(TypedDict, total=False):
    """The keyword arguments of `FrameRepeatProcessor.wrap`, which documents them."""

    strategy: str | Strategy | None
    num_frames: int | None
    num_repeats: int | None
    repeat_unit: str | None
    num_candidates: int | None
    min_gap: int | None
    keyframes: bool | None
    context_length: int | None
    scorer_device: str | torch.device | None
    scorer_dtype: str | torch.dtype | None
    cache_dir: str | os.PathLike[str] | None


WRAPPER_ARGUMENTS = ("scorer", *ProcessorArguments.__annotations__)


def update_settings(settings: ProcessorConfig, arguments: Mapping[str, Any]) -> ProcessorConfig:
    """Return `settings` updated with `arguments`. Raise an error for a setting that the strategy does not use."""
    changes = drop_none_values({name: arguments.get(name) for name in CONFIG_FIELDS})
    if "strategy" in changes:
        changes["strategy"] = serialize_strategy(Strategy.parse(changes["strategy"]))
    updated_settings = replace(settings, **changes)
    strategy = updated_settings.resolve_strategy()
    validate_strategy(strategy)
    validate_settings_are_used(ProcessorConfig(**changes).strategy_settings, [strategy])
    return updated_settings


def validate_strategy(strategy: Strategy) -> None:
    strategy.validate_no_oracle()
    if strategy.requires_generation:
        raise ValueError(f"strategy={strategy.action!r} requires the model. Use Revisor or VideoSession.")


def read_position_limit(model_name: str, hub_kwargs: Mapping[str, object]) -> int | None:
    """Return `max_position_embeddings` of the language model, if `model_name` has a config that states it."""
    if not model_name:
        return None
    try:
        config, _ = PreTrainedConfig.get_config_dict(model_name, **hub_kwargs)
    except (OSError, ValueError):
        return None  # The processor was saved without a model config, so the adapter's limit applies.
    config = config.get("thinker_config") or config
    return (config.get("text_config") or {}).get("max_position_embeddings") or config.get("max_position_embeddings")


def build_scorer_config(arguments: Mapping[str, Any], hub_kwargs: Mapping[str, object]) -> ScorerConfig:
    device, dtype, directory = (arguments.get(name) for name in ("scorer_device", "scorer_dtype", "cache_dir"))
    if device is not None or dtype is not None:
        resolve_torch_dtype(dtype or "auto", resolve_device(device))
    cache = DiskCache(os.path.expanduser(directory)) if directory else None
    return ScorerConfig(
        None if device is None else str(device), dtype and str(dtype), cache, hub_kwargs=dict(hub_kwargs)
    )


def build_scorer_registry(
    settings: ProcessorConfig, scorer: ScorerLike | None, config: ScorerConfig
) -> ScorerRegistry:
    strategy_scorer = settings.resolve_strategy().scorer
    if scorer is None:
        # Repeat settings without a strategy select the paper's method, whose scorer is CLIP.
        uses_paper_method = settings.strategy is None and settings.strategy_settings
        scorer = strategy_scorer or ("clip" if uses_paper_method else DEFAULT_SCORER)
    scorers = ScorerRegistry(scorer, config)
    if (config.device or config.dtype) and scorers.get_scorer(strategy_scorer).scorer_config is None:
        raise ValueError("scorer_device and scorer_dtype require a scorer whose model is loaded by this package.")
    return scorers


def validate_loading_arguments(processor: ProcessorMixin, names: list[str]) -> None:
    """Raise `TypeError` for an argument that `AutoProcessor.from_pretrained` silently ignores."""
    if "device" in names or "device_map" in names:
        raise TypeError("A processor does not accept 'device' or 'device_map'. Did you mean 'scorer_device'?")
    if not names:
        return
    valid_names = {*WRAPPER_ARGUMENTS, *HUB_ARGUMENTS, *LOADING_ARGUMENTS, *get_base_argument_names(processor)}
    for component in (processor, *(getattr(processor, name) for name in processor.get_attributes())):
        valid_names.update(inspect.signature(type(component)).parameters, vars(component))
        valid_names.update(getattr(component, "SPECIAL_TOKENS_ATTRIBUTES", ()))
    validate_names(names, valid_names - {"kwargs", "args"}, "FrameRepeatProcessor.from_pretrained")
