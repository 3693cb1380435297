"""Supported video input types, fingerprints and detection of modified files."""

import base64
import gc
import io
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from indexed_videos import draw_frame, read_indices
from PIL import Image

from framerepeat_hf.video import (
    VideoError,
    file_source,
    is_video_file,
    open_video,
    read_video,
    to_channels_first,
    to_uint8,
)


@pytest.fixture
def video_bytes(clip):
    return Path(clip).read_bytes()


def test_encoded_video_is_accepted_in_every_input_type(clip, video_bytes, tmp_path):
    with zipfile.ZipFile(tmp_path / "clips.zip", "w") as archive:
        archive.write(clip, "clip.mp4")
    with (
        open(clip, "rb") as file,
        zipfile.ZipFile(tmp_path / "clips.zip") as archive,
        tempfile.TemporaryFile() as temporary_file,
    ):
        temporary_file.write(video_bytes)
        sources = [
            clip,
            Path(clip),
            video_bytes,
            bytearray(video_bytes),
            memoryview(video_bytes),
            io.BytesIO(video_bytes),
            file,
            temporary_file,
        ]
        sources += [
            archive.open("clip.mp4"),
            {"bytes": video_bytes, "path": "elsewhere.mp4"},
            {"bytes": None, "path": clip},
        ]
        sources.append(f"data:video/mp4;base64,{base64.encodebytes(video_bytes).decode()}")
        sources.append(
            f"data:application/octet-stream;base64,{base64.urlsafe_b64encode(video_bytes).decode().rstrip('=')}"
        )
        for source in sources:
            assert is_video_file(source)
            assert read_indices(read_video(source, 2).frames) == [0, 99]
            assert open_video(source).fingerprint == open_video(clip).fingerprint


def test_is_video_file_is_false_for_decoded_frames(clip):
    video = read_video(clip, 2)
    non_files = [
        video,
        open_video(clip),
        video.frames,
        [clip],
        Image.new("RGB", (2, 2)),
        "data:image/png;base64,AA",
        {},
    ]
    assert not any(map(is_video_file, non_files))
    assert open_video(video.frames).fingerprint is None


@pytest.mark.parametrize("decode", [False, True])
def test_read_video_accepts_dataset_cells(clip, video_bytes, decode):
    datasets = pytest.importorskip("datasets")
    if decode:
        pytest.importorskip("torchcodec")
    features = datasets.Features({"video": datasets.Video(decode=decode)})
    cells = [{"bytes": None, "path": clip}, {"bytes": video_bytes, "path": None}]
    for row in datasets.Dataset.from_dict({"video": cells}, features):
        assert read_indices(read_video(row["video"], 2).frames) == [0, 99]


def test_temporary_copy_is_deleted_with_source(video_bytes):
    source = open_video(video_bytes)
    path = Path(source.path)
    assert path.exists()
    del source
    gc.collect()
    assert not path.exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:video/mp4;base64," + "A" * 100_000, "not a video"),
        ("data:video/mp4;base64," + "!" * 100_000, "not valid base64"),
        ("A" * 100_000, "no such file"),
        (["data:image/png;base64," + "A" * 100_000], "not a readable image"),
        (b"text" * 25_000, "100,000 bytes.*not a video"),
        (b"", "empty"),
        (io.StringIO("text"), "binary mode"),
        ({"bytes": None, "path": None}, "'bytes' or 'path', but both are None"),
        (3, "got int"),
    ],
    ids=range(9),
)
def test_error_message_names_cause_and_omits_content(source, cause):
    with pytest.raises(VideoError, match=cause) as error_info:
        open_video(source)
    assert len(str(error_info.value)) < 250


def test_frame_list_is_resized_to_first_frame():
    arrays = [draw_frame(0), draw_frame(1, 320, 200), draw_frame(2, 100, 100)]
    images = [Image.fromarray(array) for array in arrays]
    for frames in (arrays, images, [array / np.float32(255) for array in arrays]):
        for tensor in (read_video(frames).frames, to_uint8(to_channels_first(frames))):
            assert tensor.shape == (3, 3, 96, 160)
            assert read_indices(tensor) == [0, 1, 2]
            assert torch.equal(tensor[0], torch.tensor(arrays[0]).permute(2, 0, 1))


def test_fingerprint_depends_on_content_and_reader_version(clips, tmp_path, monkeypatch):
    first, second = (open_video(clip).fingerprint for clip in clips[:2])
    assert first != second
    assert open_video(shutil.copy(clips[0], tmp_path)).fingerprint == first
    monkeypatch.setattr(file_source, "READER_VERSION", file_source.READER_VERSION + 1)
    assert open_video(clips[0]).fingerprint != first


@pytest.mark.parametrize("indices", [[7], [3, 1, 4]])
def test_jpeg_data_uri_is_read_as_frame_list(indices):
    def encode_frame(index):
        Image.fromarray(draw_frame(index)).save(buffer := io.BytesIO(), "JPEG")
        return base64.b64encode(buffer.getvalue()).decode()

    uri = "data:video/jpeg;base64," + ",".join(map(encode_frame, indices))
    video = read_video(uri)
    assert read_indices(video.frames) == indices and video.timestamps == [0, 0.5, 1][: len(indices)]
    for suffix, cause in {",!": "the data URI is not valid base64", ",AAAA": "not a readable image"}.items():
        with pytest.raises(VideoError, match=f"frame {len(indices)}: {cause}"):
            read_video(uri + suffix)


def test_hashed_file_is_readable_until_content_changes(clips, tmp_path):
    source = open_video(path := shutil.copy(clips[0], tmp_path))
    assert source.fingerprint
    os.utime(path, (1, 1))
    assert torch.equal(source.read([5]).frames, open_video(clips[0]).read([5]).frames)
    shutil.copy(clips[1], path)
    with pytest.raises(VideoError, match="after it was opened"):
        source.read([5])


def test_frame_list_rejects_replaced_image(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for path in paths:
        Image.new("RGB", (8, 8), "red").save(path)
    source = open_video(paths)
    Image.new("RGB", (9, 9), "blue").save(paths[1])
    with pytest.raises(VideoError, match="1.png.*after it was opened"):
        source.read([1])
