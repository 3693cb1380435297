"""Grid selection of the `select` strategies."""

import random

import torch

from framerepeat_hf.strategies.grid import select_grid_indices


def test_select_grid_indices_invariants_on_random_scores():
    rng = random.Random(0)
    for _ in range(300):
        candidate_count = rng.randint(2, 200)
        count, scores = rng.randint(2, candidate_count), torch.tensor([rng.random() for _ in range(candidate_count)])
        grid = torch.linspace(0, candidate_count - 1, count)
        irregular, regular = (
            select_grid_indices(scores, count),
            select_grid_indices(scores, count, allows_irregular_times=False),
        )
        for indices in (irregular, regular):
            assert len(indices) == count and indices == sorted(set(indices)) and int(scores.argmax()) in indices
            assert len(set(indices) & set(grid.round().tolist())) >= count - max(1, count // 4)
        assert set(scores.topk(count // 4).indices.tolist()) <= set(irregular)
        assert (torch.tensor(regular) - grid).abs().max() <= (grid[1] - grid[0]) / 2 + 1
