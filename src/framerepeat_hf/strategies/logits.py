"""Conversion of scores to logits, a scale that all scorers share."""

import torch

from ..query.parser import Query
from ..scoring import BaseScorer
from .ranking import standardize_scores

LOGITS_PER_STANDARD_DEVIATION = 3  # for a scorer without a `score_temperature`
MIN_PEAK_LOGIT = 3  # lower peaks occur in any short, unedited clip


def compute_logits(scores: torch.Tensor, scorer: BaseScorer) -> torch.Tensor:
    """Return zero-mean logits with the shape (N,) of `scores`."""
    if temperature := scorer.score_temperature:
        return (scores - scores.mean()) / temperature
    return LOGITS_PER_STANDARD_DEVIATION * standardize_scores(scores)


def has_significant_peak(scores: torch.Tensor, scorer: BaseScorer) -> bool:
    return bool(compute_logits(scores, scorer).max() > (MIN_PEAK_LOGIT if scorer.score_temperature else 0))


def get_unscorable_reason(query: Query, scorer: BaseScorer) -> str | None:
    """Return why `scorer` cannot score `query`, or None if it can."""
    if not query.text:
        return "the question is empty"
    if not scorer.supports_language(query):
        return "the scorer's encoder does not support the question's language"
    return None
