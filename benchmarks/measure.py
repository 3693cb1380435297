"""Timing, memory and input utilities for the speed benchmarks. Importing it adds tests/support to `sys.path`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

WORK_DIRECTORY = Path(os.environ.get("BENCHMARK_DIR", "runs/benchmarks"))
SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))


def time_call(function):
    """Return the wall-clock duration of `function()` in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_call_pair(function, baseline_function, repeat_count):
    """Call both functions alternately `repeat_count` times, and return the minimum duration of each."""
    durations = [(time_call(function), time_call(baseline_function)) for _ in range(repeat_count)]
    return tuple(map(min, zip(*durations, strict=True)))


def print_row(job, seconds, baseline="", baseline_seconds=None, note=""):
    """Print one table row as a JSON line, which run.py parses."""
    row = {"job": job, "seconds": seconds, "baseline": baseline, "baseline_seconds": baseline_seconds, "note": note}
    print(json.dumps(row), flush=True)


def profile_call(function):
    """Return `(result, seconds, peak resident bytes of the process)` for `function()`. Requires Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    peak_line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return result, seconds, int(peak_line.split()[1]) * 1024


def profile_call_in_fork(function):
    """Run `profile_call` in a child process, so that every measurement starts from the same memory state."""
    read_descriptor, write_descriptor = os.pipe()
    if (child_pid := os.fork()) == 0:
        try:
            os.write(write_descriptor, json.dumps(profile_call(function)).encode())
        finally:
            os._exit(0)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as pipe:
        output = pipe.read()
    os.waitpid(child_pid, 0)
    return json.loads(output)


def format_peak_memory(peak_bytes, baseline_peak_bytes):
    return f"peak {peak_bytes / 1e9:.1f} GB against {baseline_peak_bytes / 1e9:.1f} GB"


def run_ffmpeg(*arguments, **run_kwargs):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True, **run_kwargs)


def create_video(file_name, size="1280x720", codec="libx264 -preset veryfast", seconds=20, loops=1):
    """Return the path of a test pattern of `seconds * loops` seconds, at 30 fps with a keyframe every 4 s."""
    path = WORK_DIRECTORY / file_name
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        segment_path = WORK_DIRECTORY / f"piece-{size}-{codec.split()[0]}-{seconds}{path.suffix}"
        flags = f"-f lavfi -i testsrc2=size={size}:rate=30:duration={seconds} -pix_fmt yuv420p -g 120 -c:v {codec}"
        if not segment_path.exists():
            run_ffmpeg(*flags.split(), segment_path, stderr=subprocess.DEVNULL)
        run_ffmpeg("-stream_loop", loops - 1, "-i", segment_path, "-c", "copy", path)
    return str(path)


def build_messages(video, question="What happens?", **sampling_kwargs):
    content = [{"type": "video", "video": video, **sampling_kwargs}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
