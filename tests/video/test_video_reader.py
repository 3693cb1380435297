"""`read_video` on edge-case files, frame lists and invalid input."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from edge_case_videos import write_edge_case_videos
from helpers import build_conversation
from indexed_videos import draw_frame, read_indices
from PIL import Image
from random_videos import run_ffmpeg

from framerepeat_hf import VideoError, process_vision_info, read_video
from framerepeat_hf.video import open_video
from framerepeat_hf.video.decoding import index as index_module

requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="Writing these files requires ffmpeg")


@pytest.fixture(scope="module")
def edge_cases(tmp_path_factory):
    return {video.path.name: video for video in write_edge_case_videos(tmp_path_factory.mktemp("edge_cases"))}


@requires_ffmpeg
def test_read_video_returns_upright_frames_and_timestamps_for_edge_cases(edge_cases, threads):
    rng = random.Random(0)
    valid_videos = [video for video in edge_cases.values() if video.indices]
    assert len(valid_videos) >= 21
    for expected in valid_videos:
        for count in (1000, rng.randint(2, 9), rng.randint(10, 30)):
            video = read_video(expected.path, count)
            assert len(video) == min(count, len(expected.indices)), expected.path.name
            assert video.frames.shape[2:] == expected.size[::-1], expected.path.name
            assert read_indices(video.frames) == [expected.indices[index] for index in video.indices], (
                expected.path.name
            )
            assert video.timestamps == pytest.approx([expected.times[index] for index in video.indices], abs=1e-3)


@requires_ffmpeg
@pytest.mark.parametrize("short_file_frames", [0, 1000], ids=["header_index", "packet_index"])
def test_common_formats_are_decoded_by_seeking(edge_cases, threads, monkeypatch, short_file_frames):
    monkeypatch.setattr(index_module, "SHORT_FILE_FRAMES", short_file_frames)
    names = ["h264_bframes.mp4", "h264_open_gop.mp4", "hevc_10bit.mp4", "vp9.webm", "h264.mkv", "rotate_90.mp4"]
    for name in [*names, "start_offset.ts", "fragmented.mp4", "cut_edit_list.mp4", "audio_first_cover.mp4"]:
        source = open_video(edge_cases[name].path)
        for count in (3, 11, 1000):
            video = read_video(source, count)
            assert read_indices(video.frames) == [edge_cases[name].indices[index] for index in video.indices], name
        assert source.is_format_1_compatible, name  # False after a fallback to sequential decoding


@requires_ffmpeg
def test_invalid_file_error_names_path_and_cause(edge_cases):
    causes = {"audio": "audio only", "empty": "empty", "text": "not a video", "truncated": "truncated"}
    invalid_paths = [video.path for video in edge_cases.values() if not video.indices]
    assert len(invalid_paths) == 6
    for path in invalid_paths:
        with pytest.raises(VideoError, match=f"{path.name}.*{causes[path.stem.split('_')[0]]}"):
            read_video(path, 2)


@requires_ffmpeg
@pytest.mark.parametrize("name", ["h264.mkv", "vp9.webm", "mpeg4_bframes.avi", "fragmented.mp4"])
def test_truncated_container_is_rejected(edge_cases, tmp_path, name):
    data = edge_cases[name].path.read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 6 // 10])
    with pytest.raises(VideoError, match="truncated"):
        read_video(tmp_path / name, 2)


@requires_ffmpeg
@pytest.mark.parametrize("name", ["raw.h264", "h264.avi", "movie.flv", "movie.mov"])
def test_unreliable_timestamps_yield_correct_frames(edge_cases, tmp_path, name):
    run_ffmpeg("-i", edge_cases["h264_bframes.mp4"].path, "-c:v libx264 -bf 3 -g 25", tmp_path / name)
    video = read_video(tmp_path / name, 7)
    assert read_indices(video.frames) == video.indices == [0, 16, 33, 50, 66, 82, 99]
    assert video.timestamps == pytest.approx([index / 25 for index in video.indices], abs=1e-3)


@requires_ffmpeg
@pytest.mark.parametrize("name", ["tagged.mkv", "tagged.mp4", "tagged.avi"])
def test_non_utf8_metadata_is_ignored(clip, tmp_path, name):
    path = tmp_path / name
    run_ffmpeg("-i", Path(clip), "-metadata title=cafeteria -metadata:s title=cafeteria", path)
    assert b"cafeteria" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafeteria", "caf\xe9teria".encode("latin-1")))
    assert read_indices(read_video(path, 4).frames) == read_indices(read_video(clip, 4).frames)


@requires_ffmpeg
def test_metadata_encodes_timestamps_at_variable_frame_rate(edge_cases):
    _, [(frames, metadata)] = process_vision_info(
        build_conversation(edge_cases["vfr.mp4"].path, nframes=12), False, True
    )
    times = [index / metadata["fps"] for index in metadata["frames_indices"]]
    assert times == pytest.approx([index / 25 for index in read_indices(frames)], abs=1e-3)


@requires_ffmpeg
def test_size_applies_after_rotation(edge_cases):
    video = read_video(edge_cases["rotate_90.mp4"].path, 2, size=(80, 50))
    assert video.frames.shape == (2, 3, 80, 50)
    assert read_indices(video.frames) == [0, 99]


def test_read_video_samples_within_start_and_end(clip, threads):
    rng = random.Random(1)
    for _ in range(20):
        start = rng.uniform(0, 9)
        end = start + rng.uniform(0.1, 4)
        video = read_video(clip, rng.randint(2, 20), start=start, end=end, keyframes=rng.random() < 0.5)
        assert read_indices(video.frames) == video.indices == sorted(set(video.indices))
        assert all(start <= time <= end for time in video.timestamps)


def test_read_video_sampling_rate_and_keyframe_snapping(clip):
    assert len(read_video(clip)) == 20
    assert len(read_video(clip, fps=0.5)) == 5
    assert read_video(clip, 4).indices == [0, 33, 66, 99]
    assert read_video(clip, 4, keyframes=True).indices == [0, 40, 60, 99]


def test_read_video_accepts_frame_lists_arrays_and_paths(clip, tmp_path):
    arrays = [draw_frame(index) for index in range(3)]
    paths = [tmp_path / f"frame {index}.png" for index in range(3)]
    for array, path in zip(arrays, paths, strict=True):
        Image.fromarray(array).save(path)
    tensor = torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2)
    images, uris = list(map(Image.fromarray, arrays)), [path.as_uri() for path in paths]
    for source in (arrays, np.stack(arrays), tensor, tensor.float(), tensor / 255, list(tensor), paths, uris, images):
        video = read_video(source)
        assert torch.equal(video.frames, tensor)
        assert video.timestamps == [0, 0.5, 1]
    for source in (clip, Path(clip), Path(clip).as_uri()):
        assert read_indices(read_video(source, 2).frames) == [0, 99]


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_playlist_formats_are_rejected(clip, tmp_path, script, name):
    shutil.copy(clip, tmp_path / "other.mp4")
    (tmp_path / name).write_text(script)
    with pytest.raises(VideoError, match="not a video"):
        read_video(tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": (40_000, 40_000)}, "memory limit"),
        ({"num_frames": 0}, "num_frames"),
        ({"fps": float("nan")}, "fps"),
        ({"num_frames": 2, "fps": 1}, "not both"),
        ({"start": 50}, "the duration is 10.00 s"),
    ],
)
def test_read_video_rejects_invalid_arguments(clip, arguments, message):
    with pytest.raises(ValueError, match=message):
        read_video(clip, **arguments)


def test_missing_file_error_names_path(tmp_path):
    for source in (tmp_path / "missing.mp4", [tmp_path / "missing.png"]):
        with pytest.raises(VideoError, match="missing.*no such file"):
            read_video(source)
