"""Unwritable caches, corrupt entries and eviction."""

import random

import huggingface_hub.constants
import pytest
import torch
from commands import run_command
from PIL import Image

from framerepeat_hf import FrameRepeatProcessor, FrameRepeatScorer, VideoSession
from framerepeat_hf.scoring import encoder_backends
from framerepeat_hf.utils import eviction
from framerepeat_hf.utils.caches import DiskCache


@pytest.fixture
def unwritable_directory(tmp_path):
    """Use a regular file as the parent, because permissions do not restrict the superuser."""
    (tmp_path / "file").touch()
    return tmp_path / "file/cache"


@pytest.mark.requires_transformers_5_27
def test_unwritable_cache_warns_once_and_keeps_results(qwen, unwritable_directory, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(encoder_backends, "_shared_encoders", {})
    paths = [str(tmp_path / f"{index}.png") for index in range(4)]
    for index, path in enumerate(paths):
        Image.new("RGB", (56, 56), (60 * index, 0, 0)).save(path)
    processor = FrameRepeatProcessor.wrap(qwen[1], "clip", strategy="repeat")
    actual, expected = (
        VideoSession(qwen[0], processor, paths, cache_dir=directory).ask("Which?", ["x", "y"], greedy=True)
        for directory in (unwritable_directory, None)
    )
    assert (actual.answer, actual.plan.order) == (expected.answer, expected.plan.order)
    assert caplog.text.count("Cannot write to cache_dir") == 1


@pytest.mark.requires_transformers_5_27
def test_train_saves_weights_with_unwritable_hf_home(
    question_file, model_directory, encoder_directory, unwritable_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HOME", str(unwritable_directory))
    flags = question_file, "--model", model_directory, "--encoder", encoder_directory, "--num-frames", 2, "--limit", 2
    run_command("train", *flags, "--output-dir", tmp_path / "scorer", "--dataloader-num-workers", 0)
    assert FrameRepeatScorer.from_pretrained(tmp_path / "scorer", encoder=encoder_directory).head[-1].weight.any()
    assert "/" not in (tmp_path / "scorer/config.json").read_text()
    # The cache is the only output of `label`.
    assert str(unwritable_directory) in run_command("label", *flags, status=1)


@pytest.mark.parametrize("corruption", ["header", "rewritten", "directory"])
def test_corrupt_feature_entry_is_recomputed(qwen, clip, tmp_path, caplog, monkeypatch, corruption):
    def compute_scores():
        monkeypatch.setattr(encoder_backends, "_shared_encoders", {})
        processor = FrameRepeatProcessor.wrap(qwen[1], num_frames=4, cache_dir=tmp_path)
        return processor.plan(clip, "Where is the cat?").pool_scores

    expected = compute_scores()
    (path,) = tmp_path.rglob("*.safetensors")
    if corruption == "header":
        path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"'))
        assert DiskCache(tmp_path).get("index", path.stem) is None
    elif corruption == "rewritten":
        entry = DiskCache(tmp_path).get("index", path.stem)
        DiskCache(tmp_path).put("index", path.stem, entry | {"features": entry["features"].half()})
    else:
        path.unlink()
        path.mkdir()
    assert compute_scores() == expected and "is corrupt" in caplog.text


def test_eviction_enforces_limit_without_full_scans(tmp_path, monkeypatch):
    cache, rng, listed_counts = DiskCache(tmp_path), random.Random(0), []
    for _ in range(2000):
        cache.put("index", f"{rng.getrandbits(128):032x}", {"features": torch.ones(4)})
    entry_bytes = next(tmp_path.rglob("*.safetensors")).stat().st_size
    list_entries = eviction._list_entries

    def count_entries(*arguments):
        listed_counts[-1] += len(entries := list_entries(*arguments))
        return entries

    monkeypatch.setattr(eviction, "_list_entries", count_entries)
    for write_index in range(140):
        listed_counts.append(0)
        cache.put("index", key := f"{rng.getrandbits(128):032x}", {"features": torch.ones(4)})
        cache.trim_namespace("index", key, 2100 * entry_bytes)
        assert cache.get("index", key)
        if write_index in (99, 100, 139):
            assert len(list(tmp_path.rglob("*.safetensors"))) == {99: 2100, 100: 2058, 139: 2097}[write_index]
    assert [index for index, count in enumerate(listed_counts) if count > 300] == [100]
    assert max(listed_counts[20:100]) < 30
