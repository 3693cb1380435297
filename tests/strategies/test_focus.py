"""The `focus` strategy, which keeps a single segment."""

import math
import random

import pytest
import torch
from helpers import KeywordScorer
from indexed_videos import read_indices, write_indexed_video
from tiny_models import FAMILIES, build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, read_video
from framerepeat_hf.strategies.focus import select_single_segment

QUESTION = "What does the man in red hold?"


def build_processor(processor, scorer, **settings):
    return FrameRepeatProcessor.wrap(processor, scorer, strategy="focus", **settings)


@pytest.mark.parametrize("budget", [4, 16, 64])
def test_focus_selects_same_segment_for_each_family(minutes, budget):
    plans = {
        name: build_processor(build_tiny_processor(name), KeywordScorer(red=range(500, 535))).plan(
            minutes, QUESTION, nframes=budget
        )
        for name in (*FAMILIES[1:3], "smolvlm")
    }
    for name, plan in plans.items():
        repeat_count = max(1, budget // 16) if name == "smolvlm" else 2 * math.ceil(max(1, budget // 16) / 2)
        assert plan.timestamps == plans["smolvlm"].timestamps and all(100 <= time < 107 for time in plan.timestamps)
        assert min(budget // 2, 14) <= len(plan.timestamps) <= budget
        assert plan.repeated and len(plan.order) <= budget + repeat_count


@pytest.mark.parametrize("competitor_score, expected_seconds", [(0.75, {2, 3}), (0.95, {2, 3, 7})])
def test_focus_keeps_competing_peak_only_within_logit_gap(qwen, clip, competitor_score, expected_seconds):
    scores = {2: 1, 3: 0.8, 7: competitor_score}
    processor = build_processor(qwen[1], lambda video, _: [scores.get(int(time), 0) for time in video.timestamps])
    assert {int(time) for time in processor.plan(clip, QUESTION, nframes=8).timestamps} == expected_seconds


def test_focus_keeps_one_frame_per_static_run(qwen, tmp_path):
    path = write_indexed_video(tmp_path / "static.mp4", [*range(30), *[500] * 40, *range(70, 200)])
    plan = build_processor(qwen[1], KeywordScorer(red=[500, *range(150, 160)])).plan(path, QUESTION, nframes=8)
    frame_indices = read_indices(plan.video.frames)
    assert frame_indices.count(500) == 1 and any(150 <= index < 160 for index in frame_indices)


def test_focus_keeps_all_decoded_frames(base_processor, clip):
    frames = read_video(clip, 16)
    plan = build_processor(base_processor, KeywordScorer(red=[frames.indices[5]])).plan(frames, QUESTION)
    assert plan.timestamps == frames.timestamps and 5 in plan.repeated and len(plan.order) <= 18


def test_focus_keeps_uniform_frames_for_constant_scores(qwen, clip):
    for video in (clip, read_video(clip, 4)):
        plan = build_processor(qwen[1], KeywordScorer(), num_frames=4).plan(video, QUESTION)
        assert (plan.timestamps, plan.order) == ([0, 3.3, 6.6, 9.9], [0, 1, 2, 3]) and "have no peak" in plan.reason


def test_select_single_segment_invariants_on_random_logits():
    rng = random.Random(0)
    for _ in range(300):
        frame_count, budget = rng.randint(1, 80), rng.randint(1, 40)
        logits = torch.tensor([rng.gauss(0, 4) for _ in range(frame_count)])
        logits -= logits.mean()
        group_ids = torch.tensor([rng.random() < 0.7 for _ in range(frame_count)]).cumsum(0)
        selected = select_single_segment(logits, group_ids, budget)
        assert selected[0] == int(logits.argmax()) and len(group_ids[selected].unique()) == len(selected) <= budget
        assert all(logits[index] >= min(logits.max() / 2, logits.max() - 1.5) for index in selected)
