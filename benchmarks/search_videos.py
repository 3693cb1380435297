"""Measure search with real SigLIP 2: python benchmarks/search_videos.py {design,test,scale} SUITE MSRVTT

SUITE is the output of unedited_suite.py, and MSRVTT the input of real_video_suite.py.

`design` chooses the thresholds, with the design half's sentences and videos only. `test` searches all videos as one
collection for the test half's sentences. Absent queries are captions of MSR-VTT's training clips, without those whose
words overlap with the suite's sentences. `scale` measures CPU time on 1,000 clips, and memory on long videos.
"""

import argparse
import json
import math
import random
import struct
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measure import create_video, profile_call
from real_video_suite import Annotations, extract_stems, has_stem_overlap, load_splits

from framerepeat_hf import search_videos
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer
from framerepeat_hf.scoring.feature_cache import FrameFeatureCache
from framerepeat_hf.scoring.matching import resolve_min_score
from framerepeat_hf.utils.caches import DiskCache

SPLITS = ("design", "test")
ABSENT_QUERY_COUNTS = {"design": None, "test": 100}
MAX_PRESENT_REJECTION_RATE = 0.1
CLIP_COUNT, DISTINCT_CLIP_COUNT = 1000, 4


def load_rows(suite, split):
    lines = [line for path in sorted(suite.glob(f"{split}-*.jsonl")) for line in path.read_text().splitlines()]
    return [row | {"sentence": row["answer"].partition(". ")[2]} for row in map(json.loads, lines)]


def load_absent_queries(suite, msrvtt, split):
    stems = extract_stems(" ".join(row["sentence"] for name in SPLITS for row in load_rows(suite, name)))
    annotations, rng = Annotations(msrvtt), random.Random(0)
    captions = [annotations.sample_caption(clip, rng) for clip in load_splits()["train"]]
    captions = [caption for caption in captions if not has_stem_overlap(caption, stems)]
    return captions[SPLITS.index(split) :: 2][: ABSENT_QUERY_COUNTS[split]]


def is_event(moment, row):
    """Only the best frame counts, so that a long interval earns nothing."""
    return moment.video == row["video"] and row["span"][0] <= moment.peak <= row["span"][1]


def format_rate(values):
    return f"{np.mean(values):.1%} ({np.sum(values)} of {len(values)})"


def measure_accuracy(suite, msrvtt, split):
    rows, absent_queries = load_rows(suite, split), load_absent_queries(suite, msrvtt, split)
    searched_splits = SPLITS if split == "test" else [split]
    videos = list(dict.fromkeys(row["video"] for name in searched_splits for row in load_rows(suite, name)))
    scorer = SiglipScorer(scorer_config=ScorerConfig(disk=DiskCache(suite / "cache"), caches_texts=True))

    def search_all(query):
        """Return the top five moments, and each video's best score."""
        moments = search_videos(videos, query, 10**6, min_score=-1, scorer=scorer)
        best_scores = {moment.video: moment.score for moment in reversed(moments)}
        return moments[:5], [best_scores[video] for video in videos]

    rankings, present_scores = zip(*(search_all(row["sentence"]) for row in rows), strict=True)
    present_scores, absent_scores = (
        np.array(present_scores),
        np.array([search_all(text)[1] for text in absent_queries]),
    )
    own_video_scores = present_scores[range(len(rows)), [videos.index(row["video"]) for row in rows]]
    print(f"{split}: {len(videos)} videos")
    for source in ("activitynet", "charades", None):
        pairs = [pair for pair in zip(rankings, rows, strict=True) if source in (None, pair[1]["category"])]
        is_first = [moments[0].video == row["video"] for moments, row in pairs]
        is_in_top_five = [any(is_event(moment, row) for moment in moments) for moments, row in pairs]
        print(
            f"{source or 'all'}: video first {format_rate(is_first)}, event in top five {format_rate(is_in_top_five)}"
        )
    for name, present, absent, video_count in [
        ("collection", present_scores.max(1), absent_scores.max(1), len(videos)),
        ("single video", own_video_scores, absent_scores, 1),
    ]:
        if split == "design":
            threshold = math.floor(100 * np.quantile(present, MAX_PRESENT_REJECTION_RATE)) / 100
            print(f"{name}: chosen min_score={threshold}")
        for label, queries, scores in [
            ("present", [row["sentence"] for row in rows], present),
            ("absent", absent_queries, absent),
        ]:
            thresholds = np.array([resolve_min_score(None, scorer, query, video_count) for query in queries])
            print(f"{name}, {label}: no match by default for {format_rate((thresholds > scores.T).ravel())}")


def measure_cpu_seconds(function):
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_scale(msrvtt, directory):
    """Copies have separate index entries, but their frames are encoded once. The true first search is extrapolated."""
    clip_directory, paths = directory / "clips", []
    clip_directory.mkdir()
    contents = [
        next(msrvtt.rglob(f"{clip}.mp4")).read_bytes() for clip in load_splits()["train"][:DISTINCT_CLIP_COUNT]
    ]
    for index in range(CLIP_COUNT):
        paths.append(clip_directory / f"{index:04}.mp4")
        # An MP4 `free` box changes the content hash, but no frame.
        paths[-1].write_bytes(contents[index % len(contents)] + struct.pack(">I4sI", 12, b"free", index))
    search = partial(search_videos, cache_dir=directory / "cache")
    search(create_video("search-warm-up.mp4", "160x90", seconds=4), "model loading", fps=0.25)
    distinct_seconds = measure_cpu_seconds(lambda: search(paths[:DISTINCT_CLIP_COUNT], "model loading"))
    first_seconds = distinct_seconds + measure_cpu_seconds(lambda: search(clip_directory, "a dog runs on a beach"))
    # Like a new process, the further search reads the index from disk.
    SiglipScorer().encoder._frame_features = FrameFeatureCache()
    further_seconds = measure_cpu_seconds(lambda: search(clip_directory, "a man plays the guitar"))
    print(f"further search of {CLIP_COUNT} clips: {further_seconds:.2f} CPU s")
    for name, seconds in [
        ("measured on copies", first_seconds),
        (
            f"extrapolated from {DISTINCT_CLIP_COUNT} distinct clips",
            distinct_seconds * CLIP_COUNT / DISTINCT_CLIP_COUNT,
        ),
    ]:
        print(f"first search, {name}: {seconds:.0f} CPU s; ratio {further_seconds / seconds:.2%}", flush=True)
    for minutes in (10, 120):
        path = create_video(f"search-{minutes}.mp4", "160x90", seconds=4, loops=15 * minutes)
        peak_bytes = profile_call(partial(search, path, "a dog runs on a beach"))[2]
        print(f"first search of {minutes} minutes of a looped pattern: peak {peak_bytes / 1e6:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=[*SPLITS, "scale"])
    parser.add_argument("suite", type=Path)
    parser.add_argument("msrvtt", type=Path)
    args = parser.parse_args()
    if args.measurement == "scale":
        with tempfile.TemporaryDirectory() as directory:
            measure_scale(args.msrvtt, Path(directory))
    else:
        measure_accuracy(args.suite, args.msrvtt, args.measurement)


if __name__ == "__main__":
    main()
