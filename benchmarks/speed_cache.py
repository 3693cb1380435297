"""Time the maintenance of the feature index, and reopening a long file. A tiny encoder isolates the cache overhead."""

import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from indexed_videos import write_indexed_video
from measure import WORK_DIRECTORY, create_video, print_row, time_call
from tiny_models import build_tiny_processor, save_tiny_encoder

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.utils import storage
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.video import open_video

ENTRY_COUNT, VIDEO_COUNT = 20_000, 40


def measure_index_maintenance(directory):
    cache, rng = DiskCache(directory / "full"), random.Random(0)
    for _ in range(ENTRY_COUNT):
        key = f"{rng.getrandbits(128):032x}"
        cache.put("index", key, {"positions": torch.arange(20), "features": torch.ones(20, 16)})
    scorer, base_processor = f"siglip:{save_tiny_encoder(directory / 'encoder')}", build_tiny_processor("qwen2_5_vl")
    durations = {"full": [], "empty": []}
    for video_index in range(2 * VIDEO_COUNT + 1):
        cache_name = "full" if video_index % 2 else "empty"
        shutil.rmtree(directory / "empty", ignore_errors=True)
        path = write_indexed_video(directory / f"{video_index}.mp4", [rng.randrange(1000) for _ in range(100)])
        processor = FrameRepeatProcessor.wrap(base_processor, scorer, num_frames=4, cache_dir=directory / cache_name)
        start_time = time.process_time()
        processor.plan(path, "Where is the cat?")
        durations[cache_name].append(time.process_time() - start_time)
    # The first video is excluded because it loads the encoder.
    full_seconds, empty_seconds = statistics.mean(durations["full"]), statistics.mean(durations["empty"][1:])
    total_bytes = sum(path.stat().st_size for path in cache.directory.rglob("*.safetensors"))
    for _ in range(256):  # Enough calls to record the size of every shard.
        cache.trim_namespace("index", key, total_bytes)
    eviction_seconds = time_call(lambda: cache.trim_namespace("index", key, total_bytes - 1))
    assert len(list(cache.directory.rglob("*.safetensors"))) < 0.99 * ENTRY_COUNT
    job = f"Planning a new 10 s video with {ENTRY_COUNT:,} index entries"
    note = f"CPU time, mean of {VIDEO_COUNT}; a full index evicts 2% at once, in {eviction_seconds:.2f} s"
    print_row(job, full_seconds, "an empty index", empty_seconds, note)


def measure_reopening(directory):
    path = shutil.copy(create_video("1h.mp4", loops=180), directory)
    time.sleep(storage.TIMESTAMP_RESOLUTION_NS / 1e9)
    cold_seconds = time_call(lambda: open_video(path).fingerprint)
    storage._compute_or_load.cache_clear()  # Simulates a new process.
    warm_seconds = time_call(lambda: open_video(path).fingerprint)
    note = f"{os.path.getsize(path) / 1e9:.1f} GB, in the page cache"
    print_row("Opening and fingerprinting 1 h of 720p again", warm_seconds, "the first time", cold_seconds, note)


def main():
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        measure_index_maintenance(Path(directory))
        measure_reopening(Path(directory))
