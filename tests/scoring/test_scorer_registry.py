"""Loading scorers by name and from checkpoints."""

import copy

import pytest
import safetensors.torch
import torch
from helpers import create_random_frames

from framerepeat_hf import FrameRepeatConfig, read_video
from framerepeat_hf.evaluation.scorer_identity import get_scorer_identity
from framerepeat_hf.scoring import ScorerConfig, load_scorer


def test_load_scorer_rejects_invalid_checkpoints(scorer, tmp_path, model_directory):
    scorer.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    safetensors.torch.save_file({k: v for k, v in scorer.state_dict().items() if "ffn" not in k}, weights)
    with pytest.raises(OSError, match="lacks 6 weights"):
        load_scorer(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-40])
    with pytest.raises(OSError, match="are corrupt"):
        load_scorer(tmp_path)
    with pytest.raises(ValueError, match="not a FrameRepeat scorer"):
        load_scorer(model_directory)
    with pytest.raises(ValueError, match="got 'prob'. Did you mean 'probe'"):
        load_scorer("prob")
    with pytest.raises(ValueError, match="format version 3"):
        FrameRepeatConfig(format_version=3)


def test_random_scorer_depends_on_seed_and_bottom_scorer_negates_scores():
    video = read_video(create_random_frames())
    scores = load_scorer("random").score(video, "")
    assert torch.equal(load_scorer("bottom:random").score(video, ""), -scores)
    assert not torch.equal(load_scorer("random:1").score(video, ""), scores)


def test_default_scorer_identity_has_no_installation_path():
    identity = get_scorer_identity(copy.deepcopy(load_scorer("pretrained", ScorerConfig(device="cpu"))))
    assert identity["name"] == "pretrained" and "checkpoint" not in identity
