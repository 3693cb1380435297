"""The scorer that training starts from."""

import os
from typing import Any

from ..scoring import ClipScorer, FrameRepeatConfig, FrameRepeatScorer, ScorerConfig, SiglipScorer
from ..scoring.encoder_backends import CLIP_ENCODER, SIGLIP_ENCODER, get_encoder
from ..scoring.registry import DEFAULT_SCORER, load_scorer

# The correction head starts at zero, so this architecture starts with the logits of `SiglipScorer`.
SIGLIP_ARCHITECTURE = {"head": "correction", "prior": "moment", "encoder": SIGLIP_ENCODER, "encoder_dtype": "auto"}


def build_scorer(scorer_config: ScorerConfig, **architecture: Any) -> FrameRepeatScorer:
    """Return an untrained scorer. Unset fields are the default scorer's with head="correction", else the paper's."""
    defaults: dict[str, Any] = SIGLIP_ARCHITECTURE if architecture.get("head") == "correction" else {}
    config = FrameRepeatConfig(**defaults | architecture)
    if config.encoder not in (CLIP_ENCODER, SIGLIP_ENCODER):  # both have the default `hidden_size`
        encoder = get_encoder(config.encoder, config.text_encoder, scorer_config, config.encoder_dtype)
        config.hidden_size = len(encoder.encode_text("width")[1])
    scorer = FrameRepeatScorer(config)
    scorer.scorer_config = scorer_config
    return scorer


def load_trainable_scorer(name: str | os.PathLike[str] | None, scorer_config: ScorerConfig) -> FrameRepeatScorer:
    """Return a trainable scorer that ranks frames as the scorer `name` does. None selects the default scorer."""
    if name and os.path.isdir(name):
        name = os.path.abspath(name)  # a directory takes precedence over a named scorer
    match scorer := load_scorer(name or DEFAULT_SCORER, scorer_config):
        case FrameRepeatScorer():
            return scorer
        case SiglipScorer():
            return build_scorer(scorer_config, head="correction", encoder=scorer.name)
        case ClipScorer():
            return build_scorer(scorer_config, encoder=scorer.name)
    raise ValueError(f"scorer={name!r} is not trainable. Use a checkpoint, 'siglip', 'pretrained' or 'clip'.")
