"""Baseline scorers, adapters for user code, and the resolution of the `scorer` argument."""

import copy
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

from ..query.parser import Query, get_query_text
from ..utils.path_aliases import expand_home, validate_alias_is_resolved
from ..utils.validation import find_closest_match
from ..video import Video
from .base import BaseScorer, Frames, ScorerConfig, iterate_chunks, validate_scores
from .encoder_backends import CLIP_ENCODER, SIGLIP_ENCODER
from .modeling import FrameRepeatScorer
from .probe import DEFAULT_PROBE_MODEL, ProbeScorer
from .similarity import ClipScorer, SiglipScorer

DEFAULT_SCORER = "pretrained"
PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")


@runtime_checkable
class SupportsScore(Protocol):
    def score(self, frames: Frames, question: str, /) -> torch.Tensor: ...


ScorerLike = str | os.PathLike[str] | SupportsScore | Callable[[Video, str], object]


@dataclass
class RandomScorer(BaseScorer):
    """Random-K. The scores are a deterministic function of the seed and the frames."""

    seed: int = 0

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        digests = [digest for video in iterate_chunks(frames) for digest in video.digests]
        rng = random.Random(f"{self.seed}{''.join(digests)}")
        return torch.tensor([rng.random() for _ in digests])


@dataclass
class BottomScorer(BaseScorer):
    """Bottom-K: another scorer's ranking, reversed."""

    scorer: BaseScorer

    def __post_init__(self) -> None:
        self.scorer_config = self.scorer.scorer_config

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        return -self.scorer.score(frames, question)


@dataclass
class FunctionScorer(BaseScorer):
    function: Callable[[Video, str], object]
    has_absolute_scores = True

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        text = get_query_text(question)
        return torch.cat([validate_scores(self.function(video, text), len(video)) for video in iterate_chunks(frames)])


@dataclass
class ObjectScorer(BaseScorer):
    """An adapter for a user's object with a `score` method. Its other attributes are ignored."""

    instance: SupportsScore

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        return self.instance.score(frames, get_query_text(question))


def _load_pretrained_scorer(argument: str, config: ScorerConfig) -> BaseScorer:
    if argument:
        raise ValueError(f"scorer='pretrained' does not accept an argument, got {argument!r}.")
    scorer = FrameRepeatScorer.from_pretrained(PRETRAINED_DIRECTORY)
    # Results must not depend on where the package is installed.
    scorer.name_or_path = scorer.config.name_or_path = DEFAULT_SCORER
    return configure_scorer(scorer, config)


NAMED_SCORERS: dict[str, Callable[[str, ScorerConfig], BaseScorer]] = {
    "siglip": lambda encoder, config: SiglipScorer(encoder or SIGLIP_ENCODER, config),
    "pretrained": _load_pretrained_scorer,
    "clip": lambda encoder, config: ClipScorer(encoder or CLIP_ENCODER, config),
    "probe": lambda model, config: ProbeScorer(model or DEFAULT_PROBE_MODEL, config),
    "random": lambda seed, _: RandomScorer(int(seed or 0)),
    "bottom": lambda scorer, config: BottomScorer(load_scorer(scorer or "clip", config)),
}


def load_scorer(scorer: ScorerLike, config: ScorerConfig | None = None) -> BaseScorer:
    """Load a scorer from a name, `NAME:ARGUMENT`, a checkpoint's Hub id or directory, an object or a function."""
    if isinstance(scorer, BaseScorer):
        return scorer if config is None else configure_scorer(scorer, config)
    if isinstance(scorer, SupportsScore):
        return ObjectScorer(scorer)
    if callable(scorer):
        return FunctionScorer(scorer)
    if not isinstance(scorer, str | os.PathLike):
        raise TypeError(f"scorer must be a name, a checkpoint, a scorer or a function, got {scorer!r}.")
    config = config or ScorerConfig()
    scorer = expand_home(scorer) if isinstance(scorer, str) else Path(scorer).expanduser()
    validate_alias_is_resolved(str(scorer), "Pass scorer= or strategy= again, with its directory on this machine.")
    name, _, argument = str(scorer).partition(":")
    if isinstance(scorer, str) and name in NAMED_SCORERS:
        return NAMED_SCORERS[name](argument, config)
    if not os.path.isdir(scorer) and (str(scorer).count("/") != 1 or str(scorer)[0] in "./"):
        raise ValueError(
            f"scorer must be a directory, a Hub id or one of {', '.join(NAMED_SCORERS)}, got {str(scorer)!r}. "
            f"Did you mean {find_closest_match(name, NAMED_SCORERS)!r}?"
        )
    config_dict, _ = FrameRepeatScorer.config_class.get_config_dict(scorer, **config.hub_kwargs)
    if config_dict.get("model_type") != FrameRepeatScorer.config_class.model_type:
        raise ValueError(f"scorer={scorer} is not a FrameRepeat scorer: no config.json has model_type='framerepeat'.")
    return configure_scorer(FrameRepeatScorer.from_pretrained(scorer, **config.hub_kwargs), config)


def configure_scorer(scorer: BaseScorer, config: ScorerConfig) -> BaseScorer:
    """Return a copy of `scorer` with the fields that `config` sets. The copy shares any weights."""
    if scorer.scorer_config is None or (config := scorer.scorer_config.merge_config(config)) == scorer.scorer_config:
        return scorer
    match scorer:
        case BottomScorer():
            return BottomScorer(configure_scorer(scorer.scorer, config))
        case ClipScorer() | SiglipScorer() | ProbeScorer():
            return replace(scorer, scorer_config=config)
        case FrameRepeatScorer():
            scorer = copy.copy(scorer)
            scorer.scorer_config = config
    return scorer


def get_scorer_name(scorer: BaseScorer) -> str | None:
    """Return the string from which `load_scorer` rebuilds `scorer`, or None."""
    match scorer:
        case SiglipScorer():
            return f"siglip:{scorer.name}"
        case ClipScorer():
            return f"clip:{scorer.name}"
        case ProbeScorer():
            return f"probe:{scorer.model_name}"
        case RandomScorer():
            return f"random:{scorer.seed}"
        case BottomScorer() if inner := get_scorer_name(scorer.scorer):
            return f"bottom:{inner}"
    return None


class ScorerRegistry:
    """A processor's default scorer and the scorers that strategies name, each loaded once with one config."""

    def __init__(self, default_scorer: ScorerLike, config: ScorerConfig) -> None:
        self.default_scorer, self.scorer_config = load_scorer(default_scorer, config), config
        self.scorers_by_name: dict[str, BaseScorer] = {}

    def get_scorer(self, name: str | None) -> BaseScorer:
        if name is None:
            return self.default_scorer
        if name not in self.scorers_by_name:
            self.scorers_by_name[name] = load_scorer(name, self.scorer_config)
        return self.scorers_by_name[name]
