"""A fast subset of benchmarks/reader_differential.py."""

import shutil

import pytest
import torch
from random_videos import describe_decoding_mismatch, write_random_video

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="Writing these files requires ffmpeg")

# An AVI with estimated pts, then corruption that causes unwritten pixels, a lost chunk, a race or reordered frames.
REGRESSION_SEEDS = [165, 297, 384, 511, 643]


@pytest.mark.parametrize("seed", [*range(55), *REGRESSION_SEEDS])
def test_reader_matches_sequential_decoding(seed, tmp_path):
    video = write_random_video(seed, tmp_path)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3 if seed % 2 else 1)
    try:
        assert describe_decoding_mismatch(video, seed) is None, video.recipe
    finally:
        torch.set_num_threads(original_thread_count)
