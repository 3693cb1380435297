"""Every cache key identifies content, so that no stale entry is returned."""

import copy
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from accelerate import cpu_offload
from fake_hub import add_to_hub_cache
from helpers import create_random_frames
from io_helpers import edit_weights

from framerepeat_hf import FrameRepeatProcessor, Question, VideoError, VideoSession, read_video
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.labeling import GainLabeler, load_sample
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.generation.fingerprints import compute_model_fingerprint, hash_weights
from framerepeat_hf.runs.runner import VideoFingerprints
from framerepeat_hf.scoring import ClipScorer, ScorerConfig, encoder_backends
from framerepeat_hf.scoring.candidates import CandidateFrames
from framerepeat_hf.utils import storage
from framerepeat_hf.utils.caches import DiskCache, hash_tensor
from framerepeat_hf.utils.storage import get_file_hash, hash_values
from framerepeat_hf.video import open_video


def create_candidates(source):
    return CandidateFrames(source, [0, 1], (16, 16), range(len(source.times)))


def edit_byte(path, offset):
    """Change one byte, and keep the size and the modification time."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("change", ["rename", "overwrite", "delete"])
def test_session_rejects_replaced_video(qwen, clips, tmp_path, change):
    path = shutil.copy(clips[0], tmp_path / "a.mp4")
    processor = FrameRepeatProcessor.wrap(qwen[1], "clip")
    session = VideoSession(qwen[0], processor, path, 4, cache_dir=tmp_path / "cache")
    if change == "rename":
        os.replace(shutil.copy(clips[1], tmp_path / "b.mp4"), path)
    elif change == "overwrite":
        shutil.copy(clips[1], path)
    else:
        os.unlink(path)
    with pytest.raises(VideoError, match="a.mp4.*after it was opened"):
        session.ask("Where is the cat?", ["x", "y"])
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.requires_transformers_5_27
def test_gains_of_replaced_video_are_not_cached(qwen, scorer, clips, tmp_path):
    question = Question(str(shutil.copy(clips[0], tmp_path)), "Who?", ["x", "y"], "A")
    labeler = GainLabeler(*qwen, GainSettings(num_frames=2, cache_dir=str(tmp_path / "cache")), scorer.encoder)
    sample = load_sample(labeler.cache, question)
    shutil.copy(clips[1], question.video)
    labeler.get_scorer_inputs(sample, "question")
    labeler.get_gains([sample], 2, [0, 1])
    assert labeler.cache.load_cached_gains(question) is None and labeler.cache.load_cached_features(question) is None


@pytest.mark.parametrize("as_candidates", [False, True])
def test_in_place_frame_edit_invalidates_scores(encoder_directory, as_candidates):
    scorer, video = ClipScorer(encoder_directory), read_video(create_random_frames(2, 16, 16))
    frames = create_candidates(open_video(video)) if as_candidates else video
    scores = scorer.score(frames, "a cat")
    video.frames.numpy()[0] = video.frames.numpy()[1]
    assert scores[0] != scores[1] and scorer.score(frames, "a cat").tolist() == [scores[1]] * 2


def test_new_hub_commit_invalidates_features(encoder_directory, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_backends, "_shared_encoders", {})
    scorer_config = ScorerConfig(
        disk=DiskCache(tmp_path / "cache"), caches_texts=True, hub_kwargs={"cache_dir": tmp_path}
    )
    updated = shutil.copytree(encoder_directory, tmp_path / "updated")
    model = encoder_backends.AutoModel.from_pretrained(encoder_directory)
    torch.nn.init.normal_(model.visual_projection.weight)
    model.save_pretrained(updated)
    candidates, scorer = create_candidates(open_video(clip)), ClipScorer("me/encoder", scorer_config)
    expected = [ClipScorer(str(directory)).score(candidates, "a cat") for directory in (encoder_directory, updated)]
    assert not torch.allclose(*expected)

    add_to_hub_cache(tmp_path, "me/encoder", "a" * 40, encoder_directory)
    assert scorer.encoder.fingerprint
    # The branch moves between the fingerprint and the loading of the weights.
    add_to_hub_cache(tmp_path, "me/encoder", "b" * 40, updated)
    torch.testing.assert_close(scorer.score(candidates, "a cat"), expected[0])
    encoder_backends._shared_encoders.clear()
    torch.testing.assert_close(scorer.score(candidates, "a cat"), expected[1])


def test_local_encoder_fingerprint_depends_on_content(encoder_directory, tmp_path):
    directory = str(shutil.copytree(encoder_directory, tmp_path / "encoder"))
    fingerprint, status = ClipScorer(directory).encoder.fingerprint, os.stat(f"{directory}/model.safetensors")
    edit_weights(directory)
    os.utime(f"{directory}/model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert ClipScorer(directory).encoder.fingerprint != fingerprint


def test_one_byte_edit_of_large_file_changes_fingerprints(clip, tmp_path):
    path = str(shutil.copy(clip, tmp_path / "model.bin"))
    os.truncate(path, 2**26 + 2**20)
    question, rng, fingerprints = Question(path, "Who?"), random.Random(0), set()
    for _ in range(3):
        edit_byte(path, rng.randrange(2**20, 2**26))
        fingerprints |= {open_video(path).fingerprint, VideoFingerprints([question]).get_fingerprint(question)}
        fingerprints.add(compute_model_fingerprint(str(tmp_path)))
    assert len(fingerprints) == 9


def test_large_file_hash_is_recorded_across_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "TIMESTAMP_RESOLUTION_NS", 0)
    path, hash_file, reads = tmp_path / "large", storage.hash_file, []
    path.write_bytes(random.Random(0).randbytes(storage.MAX_UNRECORDED_BYTES + 12_345))
    monkeypatch.setattr(storage, "hash_file", lambda name: reads.append(name) or hash_file(name))

    def count_reads():
        storage._compute_or_load.cache_clear()
        assert get_file_hash(path, tmp_path / "cache") == xxhash.xxh3_128_hexdigest(path.read_bytes())
        return len(reads)

    assert [count_reads(), count_reads()] == [1, 1]
    (record,) = filter(Path.is_file, (tmp_path / "cache").rglob("*"))
    record.write_text("0" * 32 + record.read_text()[32:])
    assert [count_reads(), count_reads()] == [2, 2]
    edit_byte(path, 100_000)
    assert count_reads() == 3


def test_recently_modified_file_hash_is_not_memoized(tmp_path, monkeypatch):
    """On a file system with coarse timestamps, a second write may leave the file state unchanged."""
    monkeypatch.setattr(storage, "TIMESTAMP_RESOLUTION_NS", 10**12)
    (path := tmp_path / "file").write_text("a")
    state = storage.get_file_state(path)
    monkeypatch.setattr(storage, "get_file_state", lambda _: state)
    first_hash = get_file_hash(path)
    path.write_text("b")
    assert get_file_hash(path) != first_hash


@pytest.mark.requires_transformers_5_27
def test_vision_feature_key_depends_on_every_weight(qwen):
    model, rng = copy.deepcopy(qwen[0]), random.Random(0)
    fingerprints = {CachedModelRunner(model, qwen[1]).fingerprint}
    for weight in sorted(model.parameters(), key=torch.numel)[-5:]:
        weight.data.view(-1)[rng.randrange(weight.numel())] += 1
        fingerprints.add(CachedModelRunner(model, qwen[1]).fingerprint)
    assert len(fingerprints) == 6


def test_offloaded_weights_and_adapter_state_are_hashed(qwen):
    assert hash_weights(cpu_offload(copy.deepcopy(qwen[0]), "cpu")) == hash_weights(qwen[0])
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(copy.deepcopy(qwen[0]), peft.LoraConfig(target_modules=["q_proj"]))
    fingerprint = hash_weights(model)
    with model.disable_adapter():
        assert hash_weights(model) != fingerprint


def test_weights_hash_matches_format_2_gain_key(model):
    samples = [
        (name, str(weight.dtype), hash_tensor(weight.flatten()[:: max(1, weight.numel() // 1024) | 1]))
        for name, weight in model.named_parameters()
    ]
    tokens_per_second = getattr(model.config.vision_config, "tokens_per_second", None)
    format_1_key = hash_values(samples, model.config.get_text_config().rope_parameters, tokens_per_second)
    assert hash_weights(model) == hash_values(format_1_key, list(map(hash_tensor, model.parameters())))
