"""An observable outcome on each side of each threshold of the default scorer.

`benchmarks/mutate_thresholds.py` verifies that changing any threshold fails one of these tests.
"""

from uuid import uuid4

import pytest
import torch
from transformers import SiglipConfig

from framerepeat_hf.query.parser import Query
from framerepeat_hf.scoring import SiglipScorer
from framerepeat_hf.scoring.candidates import CandidateFrames
from framerepeat_hf.scoring.encoder_backends import get_encoder
from framerepeat_hf.scoring.priors import compute_moment_prior, encode_prior_texts
from framerepeat_hf.scoring.query_classifier import get_encoder_input
from framerepeat_hf.video.frame_lists import FrameListSource


class FingerprintedSource(FrameListSource):
    """Lossless frames that the encoder treats as a video file. They never hit its per-file cache."""

    @property
    def fingerprint(self):
        return uuid4().hex


def find_best_frame(question, frame_cosines):
    """Return the best frame's index. Each frame has three cosines: to the question alone, to "dog" and to "cat"."""

    def encode_text(text):
        return torch.eye(4)[1 if text.endswith("dog") else 2 if text.endswith("cat") else 0]

    cosines = torch.tensor(frame_cosines)
    unit_features = torch.cat([cosines, (1 - cosines.square().sum(1, keepdim=True)).sqrt()], dim=1)
    text_features = encode_prior_texts(encode_text, Query(question, ("dog", "cat")), "moment")
    return int(compute_moment_prior(unit_features, text_features).argmax())


def create_gray_frames(frame_count):
    return torch.full((frame_count, 3, 16, 16), 100, dtype=torch.uint8)


def find_duplicates_of_first_frame(encoder_directory, frames):
    frame_range = range(len(frames))
    candidates = CandidateFrames(FingerprintedSource(frames), list(frame_range), (16, 16), frame_range, True)
    features = get_encoder(encoder_directory).encode_frames(candidates)
    return [index for index in frame_range[1:] if torch.allclose(features[index], features[0], rtol=0, atol=1e-5)]


@pytest.mark.parametrize(("option_cosine", "expected_index"), [(0.45, 0), (0.55, 1)])
def test_moment_prior_weights_question_and_option_equally(option_cosine, expected_index):
    assert find_best_frame("Which pet jumps?", [[0.5, 0, 0], [0, option_cosine, 0]]) == expected_index


@pytest.mark.parametrize(("option_cosine", "expected_index"), [(0.46, 0), (0.5, 1)])
def test_moment_prior_discounts_frame_that_matches_all_options(option_cosine, expected_index):
    assert find_best_frame("Which is shown?", [[0, 0.6, 0.6], [0, option_cosine, 0]]) == expected_index


@pytest.mark.parametrize(
    ("patch_size", "difference", "expected_duplicates"), [(16, 3, [1]), (16, 6, []), (1, 40, [1]), (4, 10, [])]
)
def test_encoder_reuses_features_only_within_codec_noise(
    encoder_directory, patch_size, difference, expected_duplicates
):
    frames = create_gray_frames(2)
    frames[1, :, :patch_size, :patch_size] += difference
    assert find_duplicates_of_first_frame(encoder_directory, frames) == expected_duplicates


def test_encoder_refreshes_features_during_long_static_run(encoder_directory):
    frames = create_gray_frames(40)
    frames[1:] += 2
    duplicates = find_duplicates_of_first_frame(encoder_directory, frames)
    assert 25 in duplicates and 35 not in duplicates


@pytest.mark.parametrize(("text", "is_supported"), [("red 猫", True), ("is 猫", False)])
def test_english_encoder_supports_only_mostly_latin_text(encoder_directory, text, is_supported):
    assert SiglipScorer(encoder_directory).supports_language(Query(text)) == is_supported


@pytest.mark.parametrize(("vocab_size", "is_supported"), [(64_000, False), (150_000, True)])
def test_encoder_with_large_vocabulary_supports_other_scripts(tmp_path, vocab_size, is_supported):
    SiglipConfig(text_config={"vocab_size": vocab_size}).save_pretrained(tmp_path)
    assert SiglipScorer(str(tmp_path)).supports_language(Query("猫在哪里？")) == is_supported


@pytest.mark.parametrize(("padding_length", "keeps_middle"), [(450, True), (550, False)])
def test_classifier_input_omits_middle_of_long_question(padding_length, keeps_middle):
    padding = "x" * padding_length
    assert ("middle" in get_encoder_input(Query(f"{padding} middle {padding}"))) == keeps_middle
