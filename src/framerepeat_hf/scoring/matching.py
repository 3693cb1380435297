"""Match scores, which are comparable between videos, and the threshold below which a text matches no frame."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from .encoder_backends import SIGLIP_ENCODER
from .priors import compute_moment_prior
from .similarity import EncoderScorer

# Chosen on the design half by benchmarks/search_videos.py. A collection offers more frames for a false match.
COLLECTION_MIN_SCORE, SINGLE_VIDEO_MIN_SCORE = 0.12, 0.1
# A noun phrase has a lower similarity than a sentence, whether or not it matches.
SHORT_QUERY_MIN_SCORE, MAX_SHORT_QUERY_WORDS = 0.09, 3


def resolve_min_score(min_score: float | None, scorer: EncoderScorer, query: str, video_count: int) -> float | None:
    """Return `min_score`, or else the default threshold, which is None for an encoder that is not calibrated."""
    if min_score is not None:
        if isinstance(min_score, bool | str) or math.isnan(min_score) or abs(min_score) > 1:
            raise ValueError(f"Expected min_score to be a cosine similarity from -1 to 1, got {min_score!r}.")
        return min_score
    if (scorer.encoder.name, scorer.encoder.text_name) != (SIGLIP_ENCODER, None):
        return None
    if len(query.split()) <= MAX_SHORT_QUERY_WORDS:
        return SHORT_QUERY_MIN_SCORE
    return SINGLE_VIDEO_MIN_SCORE if video_count == 1 else COLLECTION_MIN_SCORE


def encode_match_texts(scorer: EncoderScorer, texts: Sequence[str]) -> torch.Tensor:
    """Return unit features with shape `(len(texts), width)`."""
    return normalize(torch.stack([scorer.encode_text(text.lower())[1] for text in texts]), dim=-1)


def compute_match_scores(frame_features: torch.Tensor, text_features: torch.Tensor) -> torch.Tensor:
    """Return each frame's maximum cosine similarity to `text_features`. No frame's score depends on another."""
    # A caller's autocast would round the scores by more than the gaps between ranks.
    with torch.autocast("cpu", enabled=False):
        return compute_moment_prior(frame_features, text_features)
