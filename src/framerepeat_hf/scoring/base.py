"""The scorer interface and its configuration."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..query.parser import Query
from ..utils.caches import DiskCache, Tensors
from ..video import Video
from .candidates import CandidateFrames

Frames = Video | Iterable[Video]
SECRET_KWARGS = ("token", "proxies")


@dataclass(frozen=True)
class ScorerConfig:
    """The download, device and cache settings of a scorer's model.

    Attributes:
        device: by default the accelerator, if there is one.
        dtype: a dtype name, or "auto" for the device's fastest. The default depends on the scorer.
        disk: a persistent feature cache.
        caches_texts: whether text features are also cached in `disk`, for runs on the same questions.
        hub_kwargs: Hub keyword arguments, such as `token`. A pickle omits the token and the proxies.
    """

    device: str | None = None
    dtype: str | None = None
    disk: DiskCache | None = None
    caches_texts: bool = False
    hub_kwargs: dict[str, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, object]:
        # `token=False` is a setting, not a secret.
        public = {key: value for key, value in self.hub_kwargs.items() if key not in SECRET_KWARGS or value is False}
        return vars(replace(self, hub_kwargs=public))

    def __copy__(self) -> "ScorerConfig":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "ScorerConfig":
        return replace(self, hub_kwargs=dict(self.hub_kwargs))

    def merge_config(self, overrides: "ScorerConfig") -> "ScorerConfig":
        return replace(self, **{name: value for name, value in vars(overrides).items() if value})


class BaseScorer(ABC):
    """The interface of a frame scorer. `load_scorer` wraps any other object in an adapter with these defaults.

    Attributes:
        scorer_config: the configuration of the scorer's model, or None if it has no model of this package.
        has_absolute_scores: whether scores from separate calls are comparable, so that no frame is scored twice.
        classifier_weights: the query classifier of the scorer's checkpoint. None selects the bundled one.
    """

    scorer_config: ScorerConfig | None = None
    has_absolute_scores = False
    classifier_weights: Tensors | None = None

    @abstractmethod
    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        """Return one relevance score per frame, with shape `(num_frames,)`.

        `frames` is a `Video`, or consecutive chunks of one that is too large to hold in memory.
        """

    @property
    def score_temperature(self) -> float | None:
        """The softmax temperature of the scores. None selects z-score normalization."""
        return None

    @property
    def supports_drafts(self) -> bool:
        """Whether frames outside `CandidateFrames.shortlist` are scored faster, and less accurately."""
        return False

    def supports_language(self, query: Query) -> bool:
        return True

    def encode_frames(self, frames: Frames) -> torch.Tensor | None:
        """Return features `(num_frames, width)` that identify near-duplicates, or None if the scorer has none."""
        return None


class ScorerWrapper(BaseScorer):
    """A scorer that adds behavior to `score`, and forwards the rest of the interface to `scorer`."""

    def __init__(self, scorer: BaseScorer) -> None:
        self.scorer, self.scorer_config = scorer, scorer.scorer_config
        self.has_absolute_scores, self.classifier_weights = scorer.has_absolute_scores, scorer.classifier_weights

    @property
    def score_temperature(self) -> float | None:
        return self.scorer.score_temperature

    @property
    def supports_drafts(self) -> bool:
        return self.scorer.supports_drafts

    def supports_language(self, query: Query) -> bool:
        return self.scorer.supports_language(query)

    def encode_frames(self, frames: Frames) -> torch.Tensor | None:
        return self.scorer.encode_frames(frames)


def iterate_chunks(frames: Frames) -> Iterable[Video]:
    return [frames] if isinstance(frames, Video) else frames


def validate_scores(values: object, frame_count: int) -> torch.Tensor:
    scores = torch.as_tensor(values).detach().float().cpu()
    if scores.shape != (frame_count,):
        raise ValueError(
            f"scorer must return one score for each of {frame_count} frames, got shape {(*scores.shape,)}."
        )
    if scores.isnan().any():
        raise ValueError(f"scorer returned NaN for {int(scores.isnan().sum())} of {frame_count} frames.")
    return scores


def score_frames(scorer: BaseScorer, frames: Video | CandidateFrames, query: Query) -> torch.Tensor:
    return validate_scores(scorer.score(frames, query), len(frames))
