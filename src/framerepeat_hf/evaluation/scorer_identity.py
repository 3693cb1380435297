"""The scorers of an evaluation run: their lookup, device, input files and identity for resuming."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, runtime_checkable

from ..generation.fingerprints import compute_model_fingerprint
from ..generation.loading import Device, resolve_dtype
from ..processing import FrameRepeatProcessor
from ..scoring import (
    BaseScorer,
    BottomScorer,
    ClipScorer,
    FrameRepeatScorer,
    ProbeScorer,
    RandomScorer,
    ScorerConfig,
    SiglipScorer,
)
from ..scoring.encoders import Encoder, list_encoder_files
from ..scoring.registry import DEFAULT_SCORER, FunctionScorer, ObjectScorer, configure_scorer, get_scorer_name
from ..strategies import Strategy
from ..strategies.base import ORACLE_SCORER_NAMES
from ..utils.runtime import resolve_device
from ..utils.storage import hash_values, list_model_files

UNKNOWN_CODE = "unknown"
BUILTIN_SCORER_CLASSES = (BottomScorer, ClipScorer, FrameRepeatScorer, ProbeScorer, RandomScorer, SiglipScorer)


@runtime_checkable
class SupportsFingerprint(Protocol):
    fingerprint: str | None


def get_used_scorers(processor: FrameRepeatProcessor, strategies: Iterable[Strategy]) -> dict[str, BaseScorer]:
    """Return the scorers that `strategies` use, by name. The processor's default scorer has the name ""."""
    scorers = {}
    for strategy in strategies:
        uses_default_scorer = vars(strategy).get("k") if strategy.requires_generation else strategy.takes_scorer
        if (strategy.scorer or uses_default_scorer) and strategy.scorer not in ORACLE_SCORER_NAMES:
            scorers[strategy.scorer or ""] = processor.scorers.get_scorer(strategy.scorer)
    return scorers


def set_scorer_device(processor: FrameRepeatProcessor, strategies: Iterable[Strategy], device: Device) -> None:
    """Assign `device` to each scorer of `strategies` that runs a model and has no explicit device."""
    if device is None:
        return
    device_config = ScorerConfig(str(resolve_device(device)))
    for name, scorer in get_used_scorers(processor, strategies).items():
        if (scorer_config := scorer.scorer_config) is None or scorer_config.device:
            continue
        if name:
            processor.scorers.scorers_by_name[name] = configure_scorer(scorer, device_config)
        else:
            processor.scorers.default_scorer = configure_scorer(scorer, device_config)


def get_scorer_identity(scorer: BaseScorer) -> dict[str, object]:
    """Return the scorer's name with its weights, config, encoder and dtype, or else with its declared fingerprint."""
    if type(scorer) not in BUILTIN_SCORER_CLASSES:
        return get_code_identity(_unwrap_adapter(scorer))
    identity: dict[str, object] = {"name": get_scorer_name(scorer)}
    match scorer:
        case BottomScorer():
            inner_identity = get_scorer_identity(scorer.scorer)
            identity = inner_identity | {"name": f"bottom:{inner_identity['name']}"}
        case FrameRepeatScorer():
            identity["name"] = scorer.name_or_path or "FrameRepeatScorer"
            # A report adds a note on deployment for each "checkpoint", which the default scorer does not need.
            key = "weights" if scorer.name_or_path == DEFAULT_SCORER else "checkpoint"
            identity[key] = compute_model_fingerprint(scorer)
            identity |= get_encoder_identity(scorer.encoder)
        case ClipScorer() | SiglipScorer():
            identity |= get_encoder_identity(scorer.encoder)
        case ProbeScorer(model=str(name), scorer_config=scorer_config):
            identity["weights"] = compute_model_fingerprint(name, **scorer_config.hub_kwargs)
            identity["precision"] = resolve_dtype(scorer_config.dtype or "auto", scorer_config.device)
        case ProbeScorer():
            identity["weights"] = compute_model_fingerprint(scorer.backbone.model)
    return identity


def _unwrap_adapter(scorer: BaseScorer) -> object:
    match scorer:
        case FunctionScorer(function=code) | ObjectScorer(instance=code):
            return code
    return scorer


def get_code_identity(code: object) -> dict[str, object]:
    """Return the identity of a user-defined function or object: a hash of its `fingerprint` and its source code."""
    definition = code if inspect.isroutine(code) else type(code)
    owner = code.__self__ if inspect.ismethod(code) else code  # a bound method takes no attributes
    if not isinstance(owner, SupportsFingerprint) or (fingerprint := owner.fingerprint) is None:
        return {"name": definition.__qualname__, "code": UNKNOWN_CODE}
    if not isinstance(fingerprint, str):
        raise TypeError(f"{definition.__qualname__}.fingerprint must be a string, got {fingerprint!r}.")
    try:
        source = inspect.getsource(definition)
    except (OSError, TypeError):  # defined in an interactive session
        source = None
    return {"name": definition.__qualname__, "code": hash_values(fingerprint, source)}


def get_encoder_identity(encoder: Encoder) -> dict[str, object]:
    names = " + ".join(filter(None, (encoder.name, encoder.text_name)))
    return {"encoder": names, "encoder_weights": encoder.fingerprint, "precision": str(encoder.dtype)}


def list_scorer_files(scorer: BaseScorer) -> list[Path]:
    """Return the local files that `scorer` loads."""
    match scorer:
        case BottomScorer():
            return list_scorer_files(scorer.scorer)
        case FrameRepeatScorer(config=config):
            encoders = list_encoder_files(config.encoder) + list_encoder_files(config.text_encoder or "")
            return list_model_files(scorer.name_or_path) + encoders
        case ClipScorer() | SiglipScorer():
            return list_encoder_files(scorer.name)
        case ProbeScorer():
            return list_model_files(scorer.model_name)
    return []
