"""The open_clip and transformers encoders against their reference models."""

import json

import open_clip
import pytest
import safetensors.torch
import torch
import transformers as tf
from fake_hub import add_to_hub_cache
from helpers import create_random_frames
from tiny_models import build_byte_tokenizer

from framerepeat_hf import FrameRepeatConfig, FrameRepeatScorer, read_video
from framerepeat_hf.scoring import ClipScorer
from framerepeat_hf.scoring.encoder_backends import OpenClipEncoder, get_encoder


@pytest.fixture
def open_clip_checkpoint(tmp_path):
    vision = {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": {"width": 8, "heads": 2, "layers": 1}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    model = open_clip.CLIP(**config).eval()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    return tmp_path, model


def test_open_clip_features_match_reference_model(open_clip_checkpoint):
    directory, model = open_clip_checkpoint
    encoder, frames = get_encoder(f"open_clip:local-dir:{directory}"), create_random_frames(3, 16, 16)
    mean, std = (
        torch.tensor(values)[:, None, None] for values in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    )
    torch.testing.assert_close(
        encoder.encode_frames(read_video(frames)), model.encode_image((frames / 255 - mean) / std)
    )
    tokens, pooled = encoder.encode_text("a red cat")
    torch.testing.assert_close(pooled, model.encode_text(open_clip.tokenize("a red cat"))[0])
    torch.testing.assert_close(tokens[-1], pooled)
    assert len(tokens) == 5
    chunks = model.encode_text(open_clip.tokenize(["cat " * 75, "cat " * 25]))
    tokens, pooled = encoder.encode_text("cat " * 100)
    torch.testing.assert_close(tokens[[76, -1]], chunks)
    torch.testing.assert_close(pooled, torch.tensor([77, 27]) / 104 @ chunks)


def test_open_clip_features_and_fingerprint_track_hub_commit(open_clip_checkpoint, tmp_path_factory):
    (directory, model), hub_cache = open_clip_checkpoint, tmp_path_factory.mktemp("hub")
    frames, fingerprints = read_video(create_random_frames(2, 16, 16)), set()
    for commit in ("a" * 40, "b" * 40):
        torch.nn.init.normal_(model.visual.proj)
        safetensors.torch.save_file(model.state_dict(), directory / "open_clip_model.safetensors")
        add_to_hub_cache(hub_cache, "me/clip", commit, directory)
        encoder = OpenClipEncoder(
            "open_clip:hf-hub:me/clip", None, torch.device("cpu"), torch.float32, {"cache_dir": hub_cache}
        )
        expected = get_encoder(f"open_clip:local-dir:{directory}").encode_frames(frames)
        torch.testing.assert_close(encoder.encode_frames(frames), expected)
        fingerprints.add(encoder.fingerprint)
    assert len(fingerprints) == 2


def test_encoder_without_weights_raises_os_error(open_clip_checkpoint):
    directory, _ = open_clip_checkpoint
    (directory / "open_clip_model.safetensors").unlink()
    for name in (f"open_clip:local-dir:{directory}", "open_clip:ViT-B-32", str(directory)):
        with pytest.raises(OSError, match="could not be loaded.*probe"):
            ClipScorer(name).score(read_video(create_random_frames(2)), "a cat")


def test_siglip_and_separate_encoders_match_reference_models(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer, images = build_byte_tokenizer(["<pad>", "<s>", "</s>"]), {"image_size": 16, "patch_size": 8}
    text_config = tower | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 8,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    siglip = tf.SiglipModel(tf.SiglipConfig(text_config=text_config, vision_config=tower | images)).eval()
    for name, parts in {
        "siglip": (siglip, tokenizer, tf.SiglipImageProcessor(size={"height": 16, "width": 16})),
        "dino": (tf.Dinov2Model(tf.Dinov2Config(**tower, **images)), tf.BitImageProcessor(crop_size=16)),
        "bert": (tf.BertModel(tf.BertConfig(**text_config), add_pooling_layer=False), tokenizer),
    }.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)
    ids = tokenizer("cat", padding="max_length", max_length=8, return_tensors="pt")["input_ids"]
    expected = siglip.get_text_features(ids).pooler_output[0]
    torch.testing.assert_close(get_encoder(str(tmp_path / "siglip")).encode_text("cat")[1], expected)
    cased_scores, lowercase_scores = (
        ClipScorer(str(tmp_path / "siglip")).score(read_video(create_random_frames(3)), text)
        for text in ("Cat", "cat")
    )
    assert torch.equal(cased_scores, lowercase_scores)
    frames = create_random_frames(3, 16, 16)
    expected = siglip.get_image_features(frames / 127.5 - 1).pooler_output
    torch.testing.assert_close(get_encoder(str(tmp_path / "siglip")).encode_frames(read_video(frames)), expected)
    config = FrameRepeatConfig(16, 2, encoder=str(tmp_path / "dino"), text_encoder=str(tmp_path / "bert"))
    scorer = FrameRepeatScorer(config)
    assert scorer.score(read_video(create_random_frames(3)), "a question").tolist() == [0, 0, 0]
    assert len(scorer.encoder.encode_text("x" * 20)[0]) == 20


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("bfloat16", 0.02)])
def test_optimized_siglip_features_match_reference_model(tmp_path, dtype, tolerance):
    """The model is wide enough for oneDNN's linear kernel, and has more patches than one attention block."""
    torch.manual_seed(0)
    tower = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokenizer, images = build_byte_tokenizer(["<pad>", "<s>", "</s>"]), {"image_size": 68, "patch_size": 4}
    text_config = tower | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 8,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    siglip = tf.SiglipModel(tf.SiglipConfig(text_config=text_config, vision_config=tower | images)).eval()
    for part in (siglip, tokenizer, tf.SiglipImageProcessor(size={"height": 68, "width": 68})):
        part.save_pretrained(tmp_path)
    encoder, frames = get_encoder(str(tmp_path), dtype=dtype), create_random_frames(5, 68, 68)
    ids = tokenizer("cat", padding="max_length", max_length=8, return_tensors="pt")["input_ids"]
    for actual, expected in (
        (encoder.encode_frames(read_video(frames)), siglip.get_image_features(frames / 127.5 - 1)),
        (encoder.encode_text("cat")[1], siglip.get_text_features(ids)),
    ):
        assert (actual - expected.pooler_output).norm() <= tolerance * expected.pooler_output.norm()
