"""Greedy selection of added frames."""

import random

import torch

from framerepeat_hf.strategies.selection import select_added_frames


def test_select_added_frames_prefers_uncovered_relevant_frames():
    group_ids, logits = torch.arange(40), torch.full((40,), -1.0)
    logits[9:12], logits[30:33] = 5, 4
    assert select_added_frames(logits[None], group_ids, [0, 10, 20, 39], 1) == [31]
    logits[30:33] = 0.5
    assert set(select_added_frames(logits[None], group_ids, [0, 10, 20, 39], 8)) == {9, 10, 11}


def test_select_added_frames_invariants_on_random_logits():
    rng = random.Random(0)
    for _ in range(200):
        frame_count, max_frames, event_count = rng.randint(1, 80), rng.randint(1, 16), rng.randint(1, 3)
        logits = torch.tensor([[rng.gauss(0, 4) for _ in range(frame_count)] for _ in range(event_count)])
        logits -= logits.mean(1, keepdim=True)
        group_ids = torch.tensor([rng.random() < 0.7 for _ in range(frame_count)]).cumsum(0)
        base_indices = rng.sample(range(frame_count), rng.randint(1, frame_count))
        selected = select_added_frames(logits, group_ids, base_indices, max_frames)
        assert len(group_ids[selected].unique()) == len(selected) <= max_frames
        assert bool(selected) == bool(logits.max() > 0) and all(logits[:, index].max() > 0 for index in selected)
