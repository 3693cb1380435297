"""Count the seeded tiny videos on which the reader differs from FFmpeg's sequential decode. Requires ffmpeg.

python benchmarks/reader_differential.py --files 1000
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import av
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from random_videos import describe_decoding_mismatch, write_random_video


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("framerepeat_hf").setLevel(logging.ERROR)
    corrupt_count = mismatch_count = 0
    for seed in range(args.first_seed, args.first_seed + args.files):
        torch.set_num_threads(3 if seed % 2 else 1)
        with tempfile.TemporaryDirectory() as directory:
            video = write_random_video(seed, Path(directory))
            corrupt_count += video.is_corrupt
            if mismatch := describe_decoding_mismatch(video, seed):
                mismatch_count += 1
                print(f"seed {seed}: {mismatch} ({video.recipe})", flush=True)
    print(f"PyAV {av.__version__}: {mismatch_count} of {args.files} files differ; {corrupt_count} files were corrupt.")
    return mismatch_count > 0


if __name__ == "__main__":
    sys.exit(main())
