"""Top-k selection and repeat orders."""

import random

import pytest
import torch

from framerepeat_hf.strategies.ranking import build_repeat_order, get_default_repeat_count, select_top_groups


@pytest.mark.parametrize(
    ("frame_count", "unit_size", "expected"), [(128, 2, 8), (64, 2, 4), (48, 2, 4), (48, 1, 3), (4, 2, 2), (1, 1, 1)]
)
def test_default_repeat_count_rounds_up_to_whole_units(frame_count, unit_size, expected):
    assert get_default_repeat_count(frame_count, unit_size) == expected


def test_top_groups_and_repeat_order_invariants_on_random_scores():
    rng = random.Random(0)
    for _ in range(300):
        count, k = rng.randint(1, 40), rng.randint(0, 45)
        scores = torch.tensor([float(rng.randint(0, 9)) for _ in range(count)])
        repeated = select_top_groups(scores, k)
        assert len(set(repeated)) == min(k, count)
        assert build_repeat_order(count, repeated) == sorted([*range(count), *repeated])
        assert sorted(scores[repeated].tolist(), reverse=True) == sorted(scores.tolist(), reverse=True)[:k]
        assert len(select_top_groups(scores, k, min_gap=rng.randint(1, 4))) == min(k, count)
        order = build_repeat_order(count, select_top_groups(scores, k, group_size=2), 2)
        assert set(order) == set(range(count))
        assert all(a % 2 == 0 and b == min(a + 1, count - 1) for a, b in zip(order[::2], order[1::2], strict=False))


def test_min_gap_defers_adjacent_frames():
    scores = torch.tensor([0.0, 8, 9, 7, 0, 0, 5, 0])
    assert (select_top_groups(scores, 2), select_top_groups(scores, 2, min_gap=1)) == ([1, 2], [2, 6])
