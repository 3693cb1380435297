"""Frame scorers: frozen encoders, the trainable scoring network and training-free baselines."""

from .base import BaseScorer, ScorerConfig
from .modeling import FrameRepeatConfig, FrameRepeatScorer
from .probe import ProbeScorer
from .registry import BottomScorer, RandomScorer, ScorerLike, load_scorer
from .similarity import ClipScorer, SiglipScorer

__all__ = [
    "BaseScorer",
    "BottomScorer",
    "ClipScorer",
    "FrameRepeatConfig",
    "FrameRepeatScorer",
    "ProbeScorer",
    "RandomScorer",
    "ScorerConfig",
    "ScorerLike",
    "SiglipScorer",
    "load_scorer",
]
