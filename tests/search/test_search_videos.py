"""`search_videos`, the `search` command and the no-match output of `score`, with a tiny random encoder."""

import json
import os
import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from commands import run_command
from indexed_videos import write_indexed_video

from framerepeat_hf import VideoError, search_videos
from framerepeat_hf.scoring import SiglipScorer, matching
from framerepeat_hf.scoring.feature_cache import FrameFeatureCache
from framerepeat_hf.search import indexing
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.video import FileSource, open_video

QUERY = "A red car stops"


@pytest.fixture
def encoder(encoder_directory):
    return SiglipScorer(encoder_directory).encoder


@pytest.fixture
def decoded_indices(monkeypatch):
    """The frame indices that are decoded during a test."""
    recorded_indices, load_frames = [], FileSource._load_frames

    def record_frames(source, indices, size):
        recorded_indices.extend(indices)
        return load_frames(source, indices, size)

    monkeypatch.setattr(FileSource, "_load_frames", record_frames)
    return recorded_indices


def test_scores_equal_cosine_similarity_of_peak_frames(clips, encoder):
    text_feature, expected_scores = encoder.encode_text(QUERY.lower())[1], {}
    for clip in clips:
        # The default rate doubles to 0.5 fps for a video of 10 seconds.
        video = open_video(clip).read(range(0, 100, 20), encoder.input_size)
        scores = torch.cosine_similarity(encoder.encode_frames(video), text_feature[None]).tolist()
        expected_scores |= {
            (clip, round(time, 3)): score for time, score in zip(video.timestamps, scores, strict=True)
        }
    results = search_videos(clips, QUERY)
    assert {moment.video for moment in results} == set(clips)
    assert results[0].score == results.best_score == pytest.approx(max(expected_scores.values()), abs=1e-5)
    for moment in results:
        assert moment.score == pytest.approx(expected_scores[moment.video, round(moment.peak, 3)], abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_collection_ranking_equals_merged_single_video_rankings(clips, seed):
    rng = random.Random(seed)
    query, top_k, fps = "".join(rng.sample("abcdefgh", 5)), rng.randint(1, 8), rng.choice([0.01, 0.7, 2, 1e9])
    rankings = [search_videos(clip, query, 100, fps=fps) for clip in clips]
    expected = sorted((moment for ranking in rankings for moment in ranking), key=lambda moment: -moment.score)
    assert search_videos(clips, query, top_k, fps=fps) == expected[:top_k]
    for ranking in rankings:
        assert all(0 <= moment.start <= moment.peak < moment.end <= 10 + 1e-6 for moment in ranking)
        ordered = sorted(ranking, key=lambda moment: moment.start)
        assert all(earlier.end <= later.start for earlier, later in pairwise(ordered))


def test_min_score_filters_moments_and_reports_no_match(clips):
    results = search_videos(clips, QUERY)
    assert search_videos(clips, QUERY, min_score=results[1].score) == results[:2]
    no_match = search_videos(clips, QUERY, min_score=results.best_score + 1e-4)
    assert no_match == [] and no_match.best_score == results.best_score
    assert run_command("search", *clips, QUERY, "--min-score", 1).startswith("No match")


def test_default_threshold_depends_on_encoder_query_length_and_video_count(clips, encoder_directory, monkeypatch):
    assert matching.resolve_min_score(None, SiglipScorer(), QUERY, 2) == matching.COLLECTION_MIN_SCORE
    assert matching.resolve_min_score(None, SiglipScorer(), "a red car", 2) == matching.SHORT_QUERY_MIN_SCORE
    assert search_videos(clips, QUERY).min_score is None
    monkeypatch.setattr(matching, "SIGLIP_ENCODER", encoder_directory)
    monkeypatch.setattr(matching, "COLLECTION_MIN_SCORE", 1)
    monkeypatch.setattr(matching, "SINGLE_VIDEO_MIN_SCORE", -1)
    assert not search_videos(clips, QUERY) and search_videos(clips[0], QUERY)
    monkeypatch.setattr(matching, "SINGLE_VIDEO_MIN_SCORE", 1)
    assert run_command("score", clips[0], QUERY).startswith("No match")
    assert run_command("score", clips[0], "Who opens the red door?").startswith("1.")


def test_score_no_match_changes_only_moments(clip):
    record = json.loads(run_command("score", clip, QUERY, "--json"))
    best_score = max(json.loads(run_command("score", clip, QUERY, "--json", "--scorer", "siglip"))["scores"])
    assert json.loads(run_command("score", clip, QUERY, "--json", f"--min-score={best_score - 1e-3}")) == record
    no_match = json.loads(run_command("score", clip, QUERY, "--json", f"--min-score={best_score + 1e-3}"))
    assert record["moments"] and no_match == record | {"moments": []}
    assert "--min-score" in run_command("score", clip, QUERY, "--scorer", "random", "--min-score", 0, status=1)


def test_index_is_reused_until_video_changes(tmp_path, encoder, decoded_indices, monkeypatch):
    path, cache_directory = write_indexed_video(tmp_path / "a.mp4", range(300, 500)), tmp_path / "cache"
    monkeypatch.setattr(indexing, "FRAMES_PER_WRITE", 2)

    def search_from_disk(**kwargs):
        decoded_indices.clear()
        monkeypatch.setattr(encoder, "_frame_features", FrameFeatureCache())
        return search_videos(path, QUERY, cache_dir=cache_directory, **kwargs)

    results = search_from_disk()
    assert decoded_indices == [0, 40, 80, 120, 160]
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "FileSource", lambda _: pytest.fail("An indexed video was opened."))
        assert search_from_disk() == results
    search_from_disk(fps=0.5)
    assert decoded_indices == [20, 60, 100, 140, 180]
    shutil.rmtree(cache_directory / "index")
    assert search_from_disk() == results and len(decoded_indices) == 5
    write_indexed_video(path, range(500, 700))
    assert search_from_disk() != results and len(decoded_indices) == 5


def test_search_reuses_frames_indexed_by_score(tmp_path, encoder, decoded_indices, monkeypatch):
    path = write_indexed_video(tmp_path / "a.mp4", range(700, 740))
    run_command("score", path, QUERY, "--num-frames", 4, "--strategy", "auto@candidates=40", "--cache-dir", tmp_path)
    decoded_indices.clear()
    monkeypatch.setattr(encoder, "_frame_features", FrameFeatureCache())
    assert search_videos(path, QUERY, cache_dir=tmp_path) and not decoded_indices


def test_timeline_covers_video_at_expected_timestamps(clip, encoder, tmp_path):
    video = indexing.index_video(clip, 0.3, encoder, DiskCache(tmp_path))
    np.testing.assert_allclose(video.timestamps, [0, 3.3, 6.6])
    np.testing.assert_allclose(video.boundaries, [0, 1.7, 5, 10])


def test_directory_search_deduplicates_and_lists_unreadable_videos(clips, tmp_path):
    (tmp_path / "nested").mkdir()
    expected_videos = {
        shutil.copy(clips[0], str(tmp_path / "a.mp4")),
        shutil.copy(clips[1], f"{tmp_path}/nested/b.MOV"),
    }
    shutil.copy(clips[2], tmp_path / ".hidden.mp4")
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "corrupt.mp4").write_text("text")
    os.symlink(tmp_path, tmp_path / "nested/cycle")
    arguments = "search", tmp_path, tmp_path / "a.mp4", tmp_path / "missing.mp4", QUERY
    record = json.loads(run_command(*arguments, "--json"))
    assert record["moments"] == [vars(moment) for moment in search_videos(expected_videos, QUERY)]
    assert [os.path.basename(message.split(":")[0]) for message in record["unreadable"]] == [
        "corrupt.mp4",
        "missing.mp4",
    ]
    first_line, last_line = run_command(*arguments, "--top-k", 1).splitlines()
    assert first_line.startswith(f"1. {record['moments'][0]['video']}  0:0") and last_line.endswith(": 2.")


def test_collection_without_readable_video_raises(tmp_path):
    with pytest.raises(VideoError, match="at least one video"):
        search_videos(tmp_path, QUERY)
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(VideoError, match="empty.mp4"):
        search_videos(tmp_path, QUERY)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("query", value) for value in (" ", "a" * 2001, None, "123")),
        *(("videos", value) for value in ("", None, [b"bytes"])),
        *[("top_k", 0), ("fps", 0), ("min_score", 2), ("min_score", float("nan")), ("scorer", "random")],
    ],
)
def test_invalid_argument_is_named_in_error(clip, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        search_videos(**{"videos": clip, "query": QUERY, name: value})


def test_command_rejects_missing_or_unquoted_query(clips):
    assert "QUERY" in run_command("search", *clips, status=1)
    assert "Quote" in run_command("search", clips[0], "red", "car", status=1)
