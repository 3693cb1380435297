"""The trainable scorer and its checkpoints."""

import json
import math
import pickle
import shutil

import pytest
import torch
import transformers as tf
from helpers import create_random_frames

from framerepeat_hf import FrameRepeatConfig, FrameRepeatProcessor, FrameRepeatScorer, read_video
from framerepeat_hf.scoring import ClipScorer, load_scorer

QUESTION = "Where is the cat?"


def test_default_config_matches_paper_parameter_count():
    assert FrameRepeatScorer(FrameRepeatConfig()).num_parameters() == 3_694_465


def test_forward_matches_paper_equations_1_to_6(scorer):
    for weight in scorer.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    frames, tokens, text = torch.randn(5, 16), torch.randn(7, 16), torch.randn(16)
    weights = scorer.state_dict()

    def apply_linear(name, x):
        return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]

    def apply_layer_norm(name, x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * weights[f"{name}.weight"] + weights[
            f"{name}.bias"
        ]

    (wq, wk, wv), (bq, bk, bv) = (
        weights["attention.in_proj_weight"].chunk(3),
        weights["attention.in_proj_bias"].chunk(3),
    )
    keys, values, gelu = tokens @ wk.T + bk, tokens @ wv.T + bv, torch.nn.functional.gelu
    similarity = [frame @ text / frame.norm() / text.norm() for frame in frames]
    expected = []
    for i, frame in enumerate(frames):
        v = frame + torch.tensor(
            [(math.cos if j % 2 else math.sin)(i / 10_000 ** (j // 2 * 2 / 16)) for j in range(16)]
        )
        q = wq @ v + bq
        heads = [(keys[:, h] @ q[h] / math.sqrt(8)).softmax(0) @ values[:, h] for h in (slice(0, 8), slice(8, 16))]
        v = apply_layer_norm("attention_norm", v + apply_linear("attention.out_proj", torch.cat(heads)))
        f = apply_layer_norm("ffn_norm", v + apply_linear("ffn.2", gelu(apply_linear("ffn.0", v))))
        expected.append(
            apply_linear("head.2", gelu(apply_linear("head.0", f)))[0] + 5 * (similarity[i] - sum(similarity) / 5)
        )
    torch.testing.assert_close(scorer(frames, tokens, text), torch.stack(expected), atol=1e-4, rtol=0)


def test_positions_are_interpolated_to_training_range(scorer):
    torch.nn.init.normal_(scorer.head[-1].weight)
    scorer.config.num_frames, scorer.config.prior_weight = 4, 0
    frames, text = torch.randn(7, 16), (torch.randn(3, 16), torch.randn(16))
    torch.testing.assert_close(scorer(frames, *text)[::2], scorer(frames[::2], *text))


def test_untrained_scores_equal_centered_clip_similarity(scorer, encoder_directory):
    frames = create_random_frames(6, 16, 16)
    clip = tf.CLIPModel.from_pretrained(encoder_directory)
    images = tf.AutoImageProcessor.from_pretrained(encoder_directory)
    text = tf.AutoTokenizer.from_pretrained(encoder_directory)("a cat", return_tensors="pt")
    output = clip(input_ids=text["input_ids"], **images(frames, return_tensors="pt"))
    similarity = (output.image_embeds @ output.text_embeds[0]).detach()
    torch.testing.assert_close(ClipScorer(encoder_directory).score(read_video(frames), "a cat"), similarity)
    torch.testing.assert_close(scorer.score(read_video(frames), "a cat"), 5 * (similarity - similarity.mean()))


def test_options_prior_compares_frames_with_each_option(scorer, encoder_directory):
    video, clip = read_video(create_random_frames(6, 16, 16)), ClipScorer(encoder_directory)
    paper = scorer.score(video, "Why?")
    scorer.config.prior = "options"
    similarities = torch.stack([clip.score(video, f"What? {option}") for option in ("a cat", "tea", "x")])
    expected = similarities.amax(0) + (similarities.amax(0) - similarities.mean(0))
    scores = scorer.score(video, "What?\nA. a cat\nB. tea\nC. x")
    torch.testing.assert_close(scores, 5 * (expected - expected.mean()))
    torch.testing.assert_close(scorer.score(video, "Why?"), paper)
    with pytest.raises(ValueError, match="prior must be"):
        FrameRepeatConfig(prior="option")


def test_checkpoint_round_trip_preserves_scores(scorer, tmp_path):
    torch.nn.init.normal_(scorer.head[-1].weight)
    scorer.save_pretrained(tmp_path)
    video = read_video(create_random_frames(4))
    loaded = tf.AutoModel.from_pretrained(tmp_path)
    for copy in (loaded, load_scorer(tmp_path), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(copy.score(video, "what?"), scorer.score(video, "what?"))


def test_saved_scorer_omits_local_paths_and_reloads(scorer, model_directory, encoder_directory, tmp_path):
    scorer.config.base_model = model_directory
    scorer.save_pretrained(tmp_path)
    assert "/" not in (tmp_path / "config.json").read_text()
    config = FrameRepeatScorer.from_pretrained(tmp_path).config
    assert (config.base_model, config.encoder) == (model_directory, encoder_directory)

    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"encoder": "local-model:other#" + "0" * 16}))
    video = read_video(create_random_frames(2))
    with pytest.raises(ValueError, match="alias for a directory on the machine that saved it.*encoder=DIRECTORY"):
        FrameRepeatScorer.from_pretrained(tmp_path).score(video, QUESTION)
    assert len(FrameRepeatScorer.from_pretrained(tmp_path, encoder=encoder_directory).score(video, QUESTION)) == 2


def test_saved_processor_omits_local_encoder_path(qwen, encoder_directory, tmp_path):
    FrameRepeatProcessor.wrap(qwen[1], f"bottom:clip:{encoder_directory}").save_pretrained(tmp_path)
    assert "/" not in (tmp_path / "framerepeat_config.json").read_text()
    assert FrameRepeatProcessor.from_pretrained(tmp_path).scorer.scorer.name == encoder_directory


def test_downloaded_config_cannot_select_remote_code(scorer, encoder_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("the user was asked to run code"))

    def update_config(directory, **changes):
        (directory / "config.json").write_text(
            json.dumps(json.loads((directory / "config.json").read_text()) | changes)
        )

    video, encoder = read_video(create_random_frames(2)), shutil.copytree(encoder_directory, tmp_path / "encoder")
    expected = scorer.score(video, QUESTION)
    scorer.save_pretrained(tmp_path / "scorer")
    kernels = {"attn_implementation": "nobody/kernel", "_attn_implementation": "nobody/kernel"}
    update_config(tmp_path / "scorer", encoder=str(encoder), **kernels)
    update_config(encoder, **kernels)
    torch.testing.assert_close(FrameRepeatScorer.from_pretrained(tmp_path / "scorer").score(video, QUESTION), expected)

    custom = shutil.copytree(encoder_directory, tmp_path / "custom")
    update_config(custom, model_type="custom", auto_map={"AutoConfig": "code.Config", "AutoModel": "code.Model"})
    with pytest.raises(OSError, match="could not be loaded"):
        FrameRepeatScorer(FrameRepeatConfig(16, 2, encoder=str(custom))).score(video, QUESTION)
