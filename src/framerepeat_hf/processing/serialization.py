"""Saving and loading the files that a `FrameRepeatProcessor` adds to the base processor's."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers.utils import cached_file

from ..generation.fingerprints import compute_model_fingerprint
from ..scoring import BaseScorer, BottomScorer, FrameRepeatConfig, FrameRepeatScorer
from ..scoring.modeling import CLASSIFIER_FILE
from ..scoring.registry import NAMED_SCORERS, ScorerRegistry, get_scorer_name
from ..strategies import Strategy
from ..strategies.config import CONFIG_FIELDS, ProcessorConfig
from ..utils.path_aliases import encode_path_alias, resolve_path_alias, validate_alias_is_resolved
from ..utils.storage import FORMAT_VERSION, validate_format_version, write_text
from ..utils.validation import drop_none_values, validate_names

SETTINGS_FILE = "framerepeat_config.json"
SCORER_DIRECTORY, STRATEGY_SCORER_DIRECTORY = "frame_scorer", "strategy_scorer"


def save_settings(settings: ProcessorConfig, scorers: ScorerRegistry, directory: Path) -> None:
    if not isinstance(settings.strategy, str | None):
        raise ValueError(
            f"strategy={settings.strategy!r} cannot be saved, because no name rebuilds it. Define a unique `action` "
            "in its class, and use fields of primitive types."
        )
    prefix, scorer = "", scorers.default_scorer
    while isinstance(scorer, BottomScorer):
        prefix, scorer = f"{prefix}bottom:", scorer.scorer
    name = get_scorer_name(scorers.default_scorer)
    name = name and encode_path_alias(name)
    checkpoint = scorer if isinstance(scorer, FrameRepeatScorer) else None
    if checkpoint is not None:
        checkpoint.save_pretrained(directory / SCORER_DIRECTORY)
        name = prefix + SCORER_DIRECTORY
    settings = _map_strategy_scorer(settings, partial(_save_strategy_scorer, scorers, checkpoint, directory))
    stored = {"format_version": FORMAT_VERSION, "scorer": name, **asdict(settings)}
    write_text(directory / SETTINGS_FILE, json.dumps(stored, indent=2) + "\n")


def _remove_bottom_prefixes(name: str) -> str:
    return re.sub("^(bottom:)+", "", name)


def _map_strategy_scorer(settings: ProcessorConfig, convert: Callable[[str], str]) -> ProcessorConfig:
    """Apply `convert` to the name of the scorer inside `settings.strategy`, without its `bottom:` prefixes."""
    if settings.strategy is None or not (strategy := Strategy.parse(settings.strategy)).scorer:
        return settings
    name = _remove_bottom_prefixes(strategy.scorer)
    scorer = strategy.scorer.removesuffix(name) + convert(name)
    return replace(settings, strategy=str(replace(strategy, scorer=scorer)))


def _save_strategy_scorer(scorers: ScorerRegistry, saved: FrameRepeatScorer | None, directory: Path, name: str) -> str:
    """Return the name to store. A local checkpoint other than `saved` is written to `directory` too."""
    if name.partition(":")[0] in NAMED_SCORERS:
        return encode_path_alias(name)
    path = os.path.expanduser(name)
    if not (os.path.isabs(path) or os.path.isdir(path)):
        return name
    if saved is not None and saved.name_or_path == path and name not in scorers.scorers_by_name:
        return SCORER_DIRECTORY
    scorer = scorers.get_scorer(name)
    assert isinstance(scorer, FrameRepeatScorer)
    if saved is not None and compute_model_fingerprint(saved) == compute_model_fingerprint(scorer):
        return SCORER_DIRECTORY
    scorer.save_pretrained(directory / STRATEGY_SCORER_DIRECTORY)
    return STRATEGY_SCORER_DIRECTORY


def _locate_strategy_scorer(name: str, hub_kwargs: dict[str, Any], scorer: str) -> str:
    if scorer not in (SCORER_DIRECTORY, STRATEGY_SCORER_DIRECTORY):
        return resolve_path_alias(scorer)
    config = _read_json(name, f"{scorer}/config.json", hub_kwargs) or {}
    files = ["model.safetensors", CLASSIFIER_FILE] if config.get("has_query_classifier") else ["model.safetensors"]
    paths = [cached_file(name, f"{scorer}/{file}", **hub_kwargs) for file in files]
    return os.path.abspath(os.path.dirname(paths[-1]))


def _is_caused_by_not_found(error: BaseException | None) -> bool:
    """Search the causes for a 404, because a Hub mirror may omit the header that identifies a missing file."""
    while error and getattr(getattr(error, "response", None), "status_code", None) != HTTPStatus.NOT_FOUND:
        error = error.__cause__
    return error is not None


def _is_file_missing(error: OSError, name: str, file: str, hub_kwargs: dict[str, Any]) -> bool:
    """Return whether the `error` of `cached_file` means that `name` has no `file`, and not that the lookup failed."""
    # An invalid repository id is a local path that does not exist, which loading its processor reports.
    if error.__cause__ is None or isinstance(error.__cause__, HFValidationError):
        return error.errno is None
    if is_offline_mode() or hub_kwargs.get("local_files_only") or _is_caused_by_not_found(error):
        return True
    file = Path(hub_kwargs.get("subfolder", ""), file).as_posix()
    cached = try_to_load_from_cache(name, file, hub_kwargs.get("cache_dir"), hub_kwargs.get("revision"))
    return cached is not None and not isinstance(cached, str)  # The cache also records missing files.


def _read_json(name: str, file: str, hub_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    try:
        path = cached_file(name, file, **hub_kwargs)
    except OSError as error:
        if _is_file_missing(error, name, file, hub_kwargs):
            return None
        raise OSError(
            f"Cannot check whether {name} has a {file}: {error} To use only cached files, pass "
            "local_files_only=True or set HF_HUB_OFFLINE=1."
        ) from error
    try:
        return json.loads(Path(path).read_text(encoding="utf-8")) if path else None
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON ({error}). Download or save it again.") from error


def load_settings(
    name: str, needs_scorer: bool, hub_kwargs: dict[str, object]
) -> tuple[str, ProcessorConfig, BaseScorer | str | None]:
    """Return the base processor's name, and the settings and scorer that are stored under `name`.

    Format version 1 has no `strategy` and always has `repeat_unit`, which implies the strategy.
    """
    name = os.path.expanduser(name)
    config = _read_json(name, "config.json", hub_kwargs) or {}
    if config.get("model_type") == FrameRepeatConfig.model_type:
        if not config.get("base_model"):
            raise ValueError(f"The config of {name} has no base_model. Use from_pretrained(MODEL, scorer={name!r}).")
        base_model = resolve_path_alias(config["base_model"])
        validate_alias_is_resolved(base_model, f"Use from_pretrained(MODEL, scorer={name!r}).")
        checkpoint = FrameRepeatScorer.from_pretrained(name, **hub_kwargs) if needs_scorer else None
        return base_model, ProcessorConfig(), checkpoint
    if (stored := _read_json(name, SETTINGS_FILE, hub_kwargs)) is None:
        return name, ProcessorConfig(), None
    validate_format_version(stored.pop("format_version", None), f"{name}/{SETTINGS_FILE}")
    scorer = stored.pop("scorer")
    if needs_scorer and scorer:
        validate_alias_is_resolved(scorer := resolve_path_alias(scorer), "Pass scorer= again.")
    validate_names(stored, CONFIG_FIELDS, f"{name}/{SETTINGS_FILE}")
    if needs_scorer and scorer is None:
        raise ValueError(f"{name} was saved with a custom scorer, which cannot be serialized. Pass scorer= again.")
    if needs_scorer and _remove_bottom_prefixes(scorer) == SCORER_DIRECTORY:
        reversal_count = scorer.count("bottom:")
        subfolder = Path(str(hub_kwargs.get("subfolder", "")), SCORER_DIRECTORY).as_posix()
        scorer = FrameRepeatScorer.from_pretrained(name, **hub_kwargs | {"subfolder": subfolder})
        for _ in range(reversal_count):
            scorer = BottomScorer(scorer)
    settings = ProcessorConfig(**drop_none_values(stored))
    return name, _map_strategy_scorer(settings, partial(_locate_strategy_scorer, name, hub_kwargs)), scorer
