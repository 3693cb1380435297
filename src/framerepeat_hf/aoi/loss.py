"""The Add-One-In loss (equations 10-13), and the sampling of its candidate frames."""

import random
from typing import Any

import torch

from ..strategies.ranking import rank_indices

DEFAULT_MARGIN = 0.2
EPSILON = 1e-6
INTERVAL_TEMPERATURE = 0.08  # at which the default scorer's softmax is about calibrated


def _standardize_values(values: torch.Tensor) -> torch.Tensor:
    centered = values - values.mean()
    variance = centered.square().mean()
    # sqrt is not differentiable at zero. Constant values get an unscaled gradient, so a constant scorer can learn.
    std = torch.where(variance > EPSILON**2, variance, 1).sqrt()
    return centered / (std + EPSILON)


def compute_loss_terms(
    scores: torch.Tensor, candidates: Any, gains: Any, negatives: Any = None, margin: float = DEFAULT_MARGIN
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the regression loss and the ranking loss. See `aoi_loss`."""
    scores = scores.float()
    candidates = torch.as_tensor(candidates, dtype=torch.long, device=scores.device)
    negatives = torch.as_tensor([] if negatives is None else negatives, dtype=torch.long, device=scores.device)
    gains = torch.as_tensor(gains, dtype=torch.float32, device=scores.device)
    if scores.ndim != 1 or not len(candidates) or gains.shape != candidates.shape:
        raise ValueError(
            "Expected scores of shape (N,), and candidates and gains of the same non-empty shape, got "
            f"{tuple(scores.shape)}, {tuple(candidates.shape)} and {tuple(gains.shape)}."
        )
    if not gains.isfinite().all():
        raise ValueError(f"gains must be finite, got {gains.tolist()}.")
    candidate_scores = scores[candidates]
    regression_loss = (_standardize_values(candidate_scores) - _standardize_values(gains)).square().mean()
    negative_scores = torch.cat([candidate_scores[gains < 0], scores[negatives]])
    hinge_losses = (negative_scores[None] - candidate_scores[gains > 0][:, None] + margin).relu()
    return regression_loss, hinge_losses.sum() / max(1, hinge_losses.numel())


def compute_interval_loss(scores: torch.Tensor, is_annotated: torch.Tensor) -> torch.Tensor:
    """Return the negative log of the softmax mass on the frames where the mask `is_annotated` (N,) is true."""
    return -(scores.float() / INTERVAL_TEMPERATURE).log_softmax(0)[is_annotated.to(scores.device)].logsumexp(0)


def aoi_loss(
    scores: torch.Tensor,
    candidates: Any,
    gains: Any,
    negatives: Any = None,
    margin: float = DEFAULT_MARGIN,
    regression_weight: float = 1.0,
    ranking_weight: float = 0.1,
) -> torch.Tensor:
    """Compute the Add-One-In loss of one sample.

    Args:
        scores: the scorer's output for all frames, (N,).
        candidates: the frame indices whose gains were measured, (C,).
        gains: their repeat gains, (C,).
        negatives: other frame indices, which should also score lower than the frames with a positive gain.
        margin: the margin of the ranking loss.
    """
    regression_loss, ranking_loss = compute_loss_terms(scores, candidates, gains, negatives, margin)
    return regression_weight * regression_loss + ranking_weight * ranking_loss


def sample_candidates(
    scores: torch.Tensor, num_top: int, num_random: int, num_negatives: int, rng: random.Random
) -> tuple[list[int], list[int]]:
    """Return the candidates (top-scoring and random frame indices), and negatives from the remaining frames."""
    ranked = rank_indices(scores)
    remaining = sorted(ranked[num_top:])
    rng.shuffle(remaining)
    return ranked[:num_top] + remaining[:num_random], remaining[num_random : num_random + num_negatives]
