import random

import pytest
import torch

from framerepeat_hf import aoi_loss


def test_loss_matches_reference_values():
    scores, candidates, negatives = torch.tensor([1.0, 3.0, 2.0, 2.5]), torch.tensor([0, 1]), torch.tensor([2, 3])
    # Standardized, the scores are (-1, 1).
    concordant_loss = aoi_loss(scores, candidates, torch.tensor([-0.1, 0.3]), negatives=negatives, margin=1.5)
    assert concordant_loss.item() == pytest.approx(0 + 0.1 * (0 + 0.5 + 1.0) / 3, abs=1e-4)
    discordant_loss = aoi_loss(scores, candidates, torch.tensor([0.3, -0.1]), negatives=negatives, margin=0.5)
    assert discordant_loss.item() == pytest.approx(4 + 0.1 * (2.5 + 1.5 + 2.0) / 3, abs=1e-4)
    # A gain of exactly zero is neither a positive nor a negative.
    assert aoi_loss(scores, candidates, [0.3, 0.0], regression_weight=0).item() == 0


def test_regression_loss_equals_twice_one_minus_correlation():
    torch.manual_seed(0)
    for count in random.Random(0).choices(range(3, 40), k=50):
        scores, gains = torch.randn(count), torch.randn(count) / 10
        correlation = torch.corrcoef(torch.stack([scores, gains]))[0, 1].item()
        assert aoi_loss(scores, range(count), gains, ranking_weight=0).item() == pytest.approx(
            2 * (1 - correlation), abs=1e-3
        )


@pytest.mark.parametrize("scores", [[0.0, 0.0, 0.0], [1.0, 2.0, 4.0], [1.0]])
@pytest.mark.parametrize("gains", [[0.1, 0.1, 0.1], [0.0, 0.0, 0.0], [0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]])
def test_degenerate_samples_have_finite_small_gradients(scores, gains):
    scores = torch.tensor(scores, requires_grad=True)
    aoi_loss(scores, range(len(scores)), gains[: len(scores)]).backward()
    assert scores.grad.abs().max() < 10


def test_constant_scores_have_unit_loss_and_nonzero_gradient():
    scores = torch.zeros(3, requires_grad=True)
    loss = aoi_loss(scores, range(3), [0.1, 0.2, 0.3])
    loss.backward()
    assert loss.item() == pytest.approx(1, abs=1e-4)
    assert scores.grad[2] < 0 < scores.grad[0]
