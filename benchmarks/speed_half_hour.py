"""Time the default in fp32 on half an hour of MSR-VTT clips against the baseline in recipe.py, with its recall."""

import random
from functools import partial
from statistics import mean

import recipe
from joined_clips import build_hour_video, concatenate_videos, get_clip_path, load_annotations
from measure import SMOLVLM, WORK_DIRECTORY, print_row, profile_call, time_call
from speed_long import count_hits

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.scoring import encoder_backends

DURATION_SECONDS, FRAME_BUDGET, QUESTION_COUNT, COLD_QUESTION_COUNT = 1800, 16, 100, 3


def load_processor():
    """Return a processor with empty feature caches and loaded weights, since the baseline also excludes loading."""
    encoder_backends._shared_encoders.clear()
    processor = FrameRepeatProcessor.from_pretrained(SMOLVLM, num_frames=FRAME_BUDGET, scorer_dtype="float32")
    processor.plan("examples/demo.mp4", "Who opens the door?", nframes=2, video_end=1)
    return processor


def time_first_plan(path, question):
    return time_call(partial(load_processor().plan, path, question))


def main():
    annotations, rng = load_annotations(), random.Random(0)
    intervals = [interval for interval in build_hour_video(annotations)[1] if interval[1] < DURATION_SECONDS]
    path = concatenate_videos([get_clip_path(clip) for clip, *_ in intervals], WORK_DIRECTORY / "half-hour.mp4")
    baseline_seconds = intervals[-1][2] * recipe.measure_seconds_per_frame(path)
    target_intervals = rng.sample(intervals, QUESTION_COUNT)
    questions = [f"What can be seen when {annotations.sample_caption(clip, rng)}?" for clip, *_ in target_intervals]
    seconds = mean(time_first_plan(path, question) for question in questions[:COLD_QUESTION_COUNT])
    print_row(f"First plan: {FRAME_BUDGET} frames", seconds, "CLIP at 1 fps", baseline_seconds)
    processor = load_processor()
    plans, durations, _ = zip(*(profile_call(partial(processor.plan, path, text)) for text in questions), strict=True)
    hit_count = count_hits(target_intervals, [plan.timestamps for plan in plans])
    note = f"correct clip shown for {hit_count} of {QUESTION_COUNT} questions"
    print_row("Each of the next ten questions", mean(durations[1:11]), note=note)
