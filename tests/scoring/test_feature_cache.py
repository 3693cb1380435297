"""Reuse and eviction of cached frame features."""

import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers as tf
from helpers import create_random_frames
from indexed_videos import write_indexed_video

from framerepeat_hf import FrameRepeatProcessor, read_video
from framerepeat_hf.scoring import encoder_backends, feature_cache
from framerepeat_hf.utils.caches import DiskCache, FeatureCache

QUESTION = "Where is the cat?"


@pytest.fixture
def batch_sizes(monkeypatch):
    """The batch size of similarities vision forward pass, starting with empty encoder caches."""
    monkeypatch.setattr(encoder_backends, "_shared_encoders", {})
    counts = []

    def record_batch_size(module, _, output):
        if isinstance(module, tf.models.clip.modeling_clip.CLIPVisionEmbeddings):
            counts.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(record_batch_size):
        yield counts


def build_plan(base_processor, video, question=QUESTION, **settings):
    return FrameRepeatProcessor.wrap(base_processor, num_frames=4, **settings).plan(video, question)


def test_disk_cache_is_reused_unless_video_or_dtype_changes(qwen, clips, tmp_path, batch_sizes):
    path = shutil.copy(clips[0], tmp_path / "a.mp4")
    settings = {"cache_dir": tmp_path / "cache", "scorer_dtype": "float32"}
    first = build_plan(qwen[1], path, **settings)
    assert sum(batch_sizes) == len(first.pool_scores) == 22
    encoder_backends._shared_encoders.clear()
    assert build_plan(qwen[1], path, **settings).pool_scores == first.pool_scores
    build_plan(qwen[1], path, "Where is the dog?", **settings)
    assert sum(batch_sizes) == 22
    reduced = build_plan(qwen[1], path, **settings | {"scorer_dtype": "bfloat16"})
    assert sum(batch_sizes) == 44 and reduced.pool_scores == pytest.approx(first.pool_scores, abs=0.05)
    shutil.copy(clips[1], path)
    assert build_plan(qwen[1], path, **settings).pool_scores != first.pool_scores
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        assert {name: tensor.shape for name, tensor in safetensors.torch.load_file(file).items()} == {
            "positions": (22,),
            "features": (22, 16),
        }


def test_disk_cache_evicts_least_recently_used_features_and_keeps_gains(
    qwen, clips, tmp_path, batch_sizes, monkeypatch
):
    disk = DiskCache(tmp_path)
    disk.put("gains", "00", {"gains": torch.ones(10_000)})
    os.utime(next(tmp_path.rglob("00.safetensors")), (0, 0))
    build_plan(qwen[1], clips[0], cache_dir=tmp_path)
    monkeypatch.setenv(
        feature_cache.MAX_BYTES_VARIABLE,
        str(int(2.5 * next((tmp_path / "index").rglob("*.safetensors")).stat().st_size)),
    )
    for clip_index in (1, 0, 2, 0):
        encoder_backends._shared_encoders.clear()
        build_plan(qwen[1], clips[clip_index], cache_dir=tmp_path)
    assert sum(batch_sizes) == 66 and len(list((tmp_path / "index").rglob("*.safetensors"))) == 2
    assert disk.get("gains", "00")
    encoder_backends._shared_encoders.clear()
    build_plan(qwen[1], clips[1], cache_dir=tmp_path)
    assert sum(batch_sizes) == 88


def test_static_run_is_encoded_once(qwen, tmp_path, batch_sizes):
    assert len(build_plan(qwen[1], write_indexed_video(tmp_path / "a.mp4", [1] * 50 + [900] * 50)).pool_scores) == 22
    assert sum(batch_sizes) == 2


def test_second_question_reuses_cached_frame_features(scorer):
    scorer.encoder.load_weights()
    batch_sizes = []
    hook = scorer.encoder.model.vision_model.register_forward_hook(lambda *call: batch_sizes.append(len(call[2][0])))
    for question in ("first", "second"):
        scorer.score(read_video(create_random_frames(6, seed=77)[[0, 1, 2, 3, 4, 5, 5]]), question)
    hook.remove()
    assert sum(batch_sizes) == 6


def test_features_cached_in_inference_mode_support_backward(scorer):
    video = read_video(create_random_frames(3, seed=78))
    with torch.inference_mode():
        scorer.score(video, "first batch_sizes in inference mode")
    features = scorer.encoder.encode_frames(video), *scorer.encoder.encode_text("first batch_sizes in inference mode")
    scorer(*features).sum().backward()
    assert scorer.head[-1].weight.grad.any()


def test_feature_cache_evicts_entries_above_max_bytes():
    cache, computed = FeatureCache(max_bytes=8), []

    def fetch_keys(keys):
        return cache.get_or_compute(
            keys, lambda batch: [computed.append(keys[i]) or {"x": torch.ones(1)} for i in batch], 2
        )

    assert len(fetch_keys("abc")) == 3
    fetch_keys("bc"), fetch_keys("a")
    assert computed == list("abca")
