"""The four invariants of `auto`, read from the model's inputs, on seeded cases with adversarial scores.

FRAMEREPEAT_INVARIANT_CASES sets the number of cases for each processor.
"""

import os
import random
import re
import zlib
from fractions import Fraction
from functools import cache

import pytest
import torch
from helpers import render_prompt, tokenize_chat
from indexed_videos import draw_frame, read_indices, write_indexed_video
from other_models import OTHER_FAMILIES, build_other_processor
from PIL import Image
from tiny_models import build_real_size_processor, build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, read_video

CASE_COUNT = int(os.environ.get("FRAMEREPEAT_INVARIANT_CASES", 8))
QWEN_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
PROCESSORS = [*QWEN_FAMILIES, *(f"real:{name}" for name in QWEN_FAMILIES), "smolvlm", *OTHER_FAMILIES]
QUESTIONS = [
    "What does the man in red hold?",
    "Make a 5 question quiz from this lecture",
    "Summarize the video.",
    "How many times does the red ball appear?",
    "Which comes first, the rocket or the coffee?",
    "A red ball is on the floor. Output the start and end time in seconds.",
    "Опиши видео.",
    "猫什么时候出现？",
    "And then?",
    "?? 🐈",
]
# The frame count and rate of each file: under a second, a short clip, minutes, and over an hour.
FILES = [(3, 10), (100, 10), (451, 3), (1000, 0.25)]


@cache
def build_base_processor(name):
    if name.startswith("real:"):
        return build_real_size_processor(name.removeprefix("real:"))
    return build_other_processor(name) if name in OTHER_FAMILIES else build_tiny_processor(name)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    files = [
        (write_indexed_video(directory / f"{count}.mp4", range(count), Fraction(fps)), fps) for count, fps in FILES
    ]
    for index in range(25):
        Image.fromarray(draw_frame(index)).save(directory / f"{index}.png")
    return [*files, ([str(directory / f"{index}.png") for index in range(25)], 2)]


def score_adversarially(video, question):
    """Scores that depend on the question and the frame alone: ties, spikes, ramps, infinities or noise."""
    seed = zlib.crc32(question.encode())

    def score_frame(index):
        noise = random.Random(seed + index).random()
        shapes = [noise, float(index), -float(index), float(noise > 0.9), 1e30 * (index % 7 == 0), index % 2]
        return [*shapes, float("inf") if noise > 0.8 else -float("inf"), 0.0][seed % 8]

    return [score_frame(index) for index in video.indices]


def build_case(rng, videos):
    video, fps = rng.choice(videos)
    sampling = rng.choice([{"nframes": rng.randint(1, 12)}, {"nframes": rng.choice([16, 33, 70])}, {"max_frames": 21}])
    if isinstance(video, str) and rng.random() < 0.2:
        video, sampling = read_video(video, rng.randint(2, 40)), {}
    elif isinstance(video, str) and rng.random() < 0.2 and fps == 10:
        sampling = {}
    questions = [f"{rng.choice(QUESTIONS)}{' ' * rng.randint(0, 1)}{rng.randint(0, 99)}" for _ in range(3)]
    parts = [{"type": "video", "video": video, **sampling}, {"type": "text", "text": questions[0]}]
    messages = [{"role": "user", "content": parts if rng.random() < 0.8 else parts[::-1]}]
    later = []
    for question in questions[1 : rng.randint(2, 3)]:
        for role, text in (("assistant", "It is there. " * rng.randint(1, 60)), ("user", question)):
            later.append({"role": role, "content": [{"type": "text", "text": text}]})
    return messages, later, fps


def split_video_units(inputs):
    """Return the pixels of each frame or pair that the model gets as its video, and any appended on SmolVLM2."""
    if "video_grid_thw" in inputs:
        return list(inputs["pixel_values_videos"].chunk(int(inputs["video_grid_thw"][0, 0])))
    pixels = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
    return list(pixels[0] if pixels.ndim == 5 or (pixels.ndim == 4 and "video_position_ids" in inputs) else pixels)


def parse_prompt_timestamps(processor, inputs):
    """Return the prompt's timestamp of each video unit and each appended frame, and their rounding error."""
    text = processor.decode(inputs["input_ids"][0])
    labels = [float(time) for time in re.findall(r"<([\d.]+) seconds>", text)]
    if (steps := inputs.get("second_per_grid_ts", inputs.get("video_second_per_grid"))) is not None:
        return [float(steps[0]) * index for index in range(int(inputs["video_grid_thw"][0, 0]))] + labels, 0.05
    if clock_times := re.findall(r"(\d\d):(\d\d)[: ]<", text):
        return [60 * int(minutes) + int(seconds) for minutes, seconds in clock_times], 1
    return labels, 0.05


def assert_is_subsequence(expected, actual):
    remaining = iter(actual)
    assert all(any(torch.equal(unit, candidate) for candidate in remaining) for unit in expected)


def assert_timestamps_are_accurate(processor, inputs, base_inputs, fps):
    (plan,), adapter = inputs.plans, processor.adapter
    source_times = [index / fps for index in read_indices(plan.video.frames)]
    assert plan.timestamps == pytest.approx(source_times) == sorted(plan.timestamps)
    units = [[source_times[index] for index in unit] for unit in adapter.get_unit_frame_indices(plan)]
    appended = [[index / fps] for frames in plan.appended for index in read_indices(frames.video.frames)]
    base_plan = base_inputs.plans[0]
    base_units = [
        [base_plan.timestamps[index] for index in unit] for unit in adapter.get_unit_frame_indices(base_plan)
    ]
    assert all(unit in base_units or len(set(unit)) == 1 for unit in units), (
        "a unit mixes frames with different timestamps"
    )

    prompt_times, rounding = parse_prompt_timestamps(processor, inputs)
    base_prompt_times, _ = parse_prompt_timestamps(processor, base_inputs)
    if appended:
        assert prompt_times[-len(appended) :] == pytest.approx([time for (time,) in appended], abs=rounding + 1e-6)
    if not base_prompt_times:
        return  # this model gets no timestamps within a video
    assert len(prompt_times) == len(units) + len(appended)
    step = adapter.frames_per_unit * base_plan.video.duration / len(base_plan.order)
    base_error = max(abs(time - unit[0]) for time, unit in zip(base_prompt_times, base_units, strict=True))
    tolerance = base_error + (step if len(plan.video_order) > len(base_plan.order) else 0) + rounding
    assert all(abs(time - unit[0]) <= tolerance + 1e-6 for time, unit in zip(prompt_times, units, strict=False))


def assert_is_prefix(earlier, later):
    for name, value in earlier.items():
        if name == "pixel_values" and value.ndim == 5:
            assert torch.equal(later[name][:, : value.shape[1]], value)
        elif name in ("input_ids", "mm_token_type_ids"):
            assert torch.equal(later[name][:, : value.shape[1]], value), name
        elif name not in ("attention_mask", "pixel_attention_mask", "token_type_ids"):
            assert torch.equal(torch.as_tensor(later[name][: len(value)]), torch.as_tensor(value)), name


@pytest.mark.parametrize("name", PROCESSORS)
def test_auto_invariants_hold_for_adversarial_scores(name, videos):
    processor, cases_with_added_frames = FrameRepeatProcessor.wrap(build_base_processor(name), score_adversarially), 0
    for seed in range(CASE_COUNT):
        print("seed", seed)
        rng = random.Random(f"{name} {seed}")
        messages, later_turns, fps = build_case(rng, videos)
        strategy = rng.choice(["auto", "auto", "auto@placement=in-place", "auto@candidates=20"])
        base_inputs = tokenize_chat(processor, messages, strategy="none")
        base_count, earlier = len(base_inputs.plans[0].order), None
        max_added = min(16, max(4, base_count // 4))
        for turn_count in range(0, len(later_turns) + 1, 2):
            chat = messages + later_turns[:turn_count]
            inputs = tokenize_chat(processor, chat, strategy=strategy)
            (plan,) = inputs.plans
            assert_is_subsequence(split_video_units(base_inputs), split_video_units(inputs))
            assert_timestamps_are_accurate(processor, inputs, base_inputs, fps)
            unit_count = len(processor.adapter.get_unit_frame_indices(plan)) - len(
                processor.adapter.get_unit_frame_indices(base_inputs.plans[0])
            )
            counts = [unit_count * processor.adapter.frames_per_unit, *(len(part.order) for part in plan.appended)]
            assert max(counts) <= max_added and len(set(plan.added_timestamps)) == len(plan.added) <= max_added
            if earlier is not None:
                assert_is_prefix(earlier, inputs)
            earlier = inputs
        cases_with_added_frames += len(plan.order) > base_count

        # Qwen's two-step recipe reads the turns back out of the templated text.
        images, frames, video_kwargs = processor.process_vision_info(chat, True, True, strategy=strategy)
        two_step = processor(text=[render_prompt(processor, chat)], images=images, videos=frames, **video_kwargs)
        assert list(two_step["input_ids"][0]) == inputs["input_ids"][0].tolist()
    assert cases_with_added_frames >= CASE_COUNT // 4
