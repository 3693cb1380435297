"""Time the frame search on one hour and ten hours of MSR-VTT clips, against the baseline in recipe.py."""

import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

from joined_clips import build_hour_video, concatenate_videos, load_annotations
from measure import SMOLVLM, WORK_DIRECTORY, print_row, profile_call, time_call

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.scoring import encoders

QUESTION_COUNT, SMALL_FRAME_BUDGET, LOOP_COUNT = 100, 8, 10


def print_plan_profiles(path, questions, sampling_kwargs, is_looped):
    """Print one JSON line per question. The first duration includes loading the scorer."""
    if is_looped:
        encoders.CACHE_BYTES = 0  # Otherwise the frames of later loops hit the content-addressed feature cache.
    processor = FrameRepeatProcessor.from_pretrained(SMOLVLM)
    for question in questions:
        plan, seconds, peak_bytes = profile_call(partial(processor.plan, path, question, **sampling_kwargs))
        profile = {"seconds": seconds, "peak_bytes": peak_bytes, "scored_count": len(plan.pool_scores)}
        print(json.dumps(profile | {"budget": plan.budget, "timestamps": plan.timestamps}), flush=True)


def profile_plans_in_subprocess(path, questions, sampling_kwargs, is_looped=False):
    code = "import json, sys, speed_long; speed_long.print_plan_profiles(*json.loads(sys.argv[1]))"
    command = [sys.executable, "-c", code, json.dumps([str(path.resolve()), questions, sampling_kwargs, is_looped])]
    process = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in process.stdout.splitlines()]


def report_first_plan(hour_count, profiles, baseline_seconds):
    peak_bytes = max(profile["peak_bytes"] for profile in profiles)
    note = f"{profiles[0]['scored_count']:,} frames scored; peak {peak_bytes / 1e9:.1f} GB"
    job = f"First plan: {hour_count} h of 720p"
    print_row(job, profiles[0]["seconds"], "the recipe at 1 fps", baseline_seconds, note)


def count_hits(target_intervals, timestamp_lists):
    pairs = zip(target_intervals, timestamp_lists, strict=True)
    return sum(any(start <= time < end for time in timestamps) for (_, start, end), timestamps in pairs)


def report_subsequent_plans(target_intervals, profiles, baseline_rankings):
    """Report the mean duration, and the recall against a baseline with the same frame budget."""
    budget = profiles[0]["budget"]
    hit_count = count_hits(target_intervals, [profile["timestamps"] for profile in profiles])
    baseline_hit_count = count_hits(target_intervals, [ranking[:budget] for ranking in baseline_rankings])
    seconds = mean(profile["seconds"] for profile in profiles[1:])
    note = f"target clip selected for {hit_count} of {len(profiles)} questions; {baseline_hit_count} by the recipe"
    print_row(f"A further question: {budget} frames", seconds, "the first", profiles[0]["seconds"], note)


def measure_score_command(path, questions):
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-m", "framerepeat_hf", "score", path, "--cache-dir", cache_directory]
        cold_seconds, warm_seconds = (
            time_call(partial(subprocess.run, [*command, question], capture_output=True, check=True))
            for question in questions[:2]
        )
    print_row("`framerepeat score` again, with another question", warm_seconds, "its first run", cold_seconds)


def main():
    import recipe  # Imported here to keep open_clip out of the subprocesses whose memory is measured.

    annotations, rng = load_annotations(), random.Random(0)
    path, clip_intervals = build_hour_video(annotations)
    duration, target_intervals = clip_intervals[-1][2], rng.sample(clip_intervals, QUESTION_COUNT)
    questions = [f"What can be seen when {annotations.sample_caption(clip, rng)}?" for clip, *_ in target_intervals]
    features = recipe.load_or_compute_features(path, duration)
    baseline_rankings = [recipe.rank_timestamps(features, question) for question in questions]
    baseline_seconds = duration * recipe.measure_seconds_per_frame(path)

    for sampling_kwargs in ({}, {"nframes": SMALL_FRAME_BUDGET}):
        profiles = profile_plans_in_subprocess(path, questions, sampling_kwargs)
        if not sampling_kwargs:
            report_first_plan(1, profiles, baseline_seconds)
        report_subsequent_plans(target_intervals, profiles, baseline_rankings)
    measure_score_command(path, questions)

    looped_path = concatenate_videos([path] * LOOP_COUNT, WORK_DIRECTORY / "hours.mp4")
    profiles = profile_plans_in_subprocess(looped_path, questions[:1], {}, is_looped=True)
    looped_path.unlink()
    report_first_plan(LOOP_COUNT, profiles, LOOP_COUNT * baseline_seconds)
