"""The packaged head on stored SigLIP 2 features, which reach it through the encoder's disk cache."""

import json
import pickle
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framerepeat_hf import FrameRepeatProcessor, FrameRepeatScorer
from framerepeat_hf.query.parser import Query
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer
from framerepeat_hf.scoring.encoder_backends import SIGLIP_ENCODER
from framerepeat_hf.scoring.query_classifier import QueryType, classify_query, get_encoder_input, load_weights
from framerepeat_hf.scoring.registry import PRETRAINED_DIRECTORY, configure_scorer
from framerepeat_hf.strategies import classification
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.storage import hash_values

CARD_DIRECTORY = Path(__file__).parents[2] / "model_cards/query-classifier"
# For each lower-cased text, the output of `Encoder.encode_text` in bf16: the token features, then the pooled feature.
STORED_FEATURES = load_file(Path(__file__).parents[1] / "fixtures/query_features.safetensors")
# These are training requests: they detect wrong weights or a wrong forward pass, and do not measure accuracy.
EXPECTED_TYPES = {
    "Which of these happens in the video?": "moment",
    "What happens at one point?": "moment",
    "a person opens a door": "moment",
    "¿Por qué llora el bebé?": "moment",
    "Which of these comes first in the video?": "order",
    "Was davon passiert zuerst?": "order",
    "Which of these is not shown in the video?": "whole-video",
    "What does most of the video show?": "whole-video",
    "Make a 5 question quiz from this lecture": "whole-video",
    "thanks": "whole-video",
    "总结一下这个视频": "whole-video",
}


@pytest.fixture
def scorer_config(tmp_path):
    """The Hub cache has no weights, so encoding a text without stored features raises `OSError`."""
    repository, commit = tmp_path / "hub" / f"models--{SIGLIP_ENCODER.replace('/', '--')}", "0" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    hub_kwargs = {"cache_dir": str(tmp_path / "hub"), "local_files_only": True}
    scorer_config = ScorerConfig(
        "cpu", "bfloat16", DiskCache(tmp_path / "features"), caches_texts=True, hub_kwargs=hub_kwargs
    )
    for text, features in STORED_FEATURES.items():
        store_features(scorer_config, text, features)
    return scorer_config


def store_features(scorer_config, text, features):
    namespace = f"text-{SiglipScorer(scorer_config=scorer_config).encoder.fingerprint}"
    scorer_config.disk.put(
        namespace, hash_values(text), {"tokens": features[:-1].float(), "pooled": features[-1].float()}
    )


def read_requests(file_name):
    return [json.loads(line) for line in (CARD_DIRECTORY / file_name).read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(("question", "expected_type"), EXPECTED_TYPES.items())
def test_classify_query_returns_expected_type(question, expected_type, scorer_config):
    assert classify_query(Query.parse(question), scorer_config) is QueryType(expected_type)
    assert classify_query(Query.parse(f"{question}\nA. a fall\nB. a jump"), scorer_config) is QueryType(expected_type)


def test_classification_reuses_features_cached_by_scorer(scorer_config):
    question = "Which of these comes first in the video?"
    SiglipScorer(scorer_config=scorer_config).encode_prior_texts(question, "moment")
    assert classify_query(Query(question), replace(scorer_config, disk=None)) is QueryType.ORDER


def test_encoder_load_error_propagates(scorer_config):
    with pytest.raises(OSError, match="siglip2-base-patch16-224 could not be loaded"):
        classify_query(Query("A question without stored features"), scorer_config)


@pytest.mark.parametrize("question", ["", " \n"])
def test_blank_question_is_classified_without_the_encoder(question, scorer_config):
    assert classify_query(Query(question), scorer_config) is QueryType.WHOLE_VIDEO
    assert classify_query(Query(question, ("a fall", "a jump")), scorer_config) is QueryType.MOMENT


def test_long_question_is_truncated_in_the_middle(scorer_config):
    assert get_encoder_input(Query("A" * 1000)) == "a" * 1000
    query = Query("Summarize this. " + "word " * 1_000_000 + "Use bullets.")
    text = get_encoder_input(query)
    assert len(text) <= 1001
    assert text.startswith("summarize this.") and text.endswith("use bullets.")
    store_features(scorer_config, text, STORED_FEATURES["thanks"])
    assert classify_query(query, scorer_config) is QueryType.WHOLE_VIDEO


@pytest.mark.parametrize("seed", range(5))
def test_classification_tolerates_bf16_rounding_errors(seed, scorer_config):
    generator = torch.Generator().manual_seed(seed)
    for question, expected_type in EXPECTED_TYPES.items():
        features = STORED_FEATURES[question.lower()].float()
        relative_errors = torch.finfo(torch.bfloat16).eps * torch.randn(features.shape, generator=generator)
        store_features(scorer_config, question.lower(), features * (1 + relative_errors))
        assert classify_query(Query(question), scorer_config) == expected_type


def test_classification_ignores_autocast_and_preserves_rng_state(scorer_config):
    load_weights.cache_clear()
    rng_states = torch.get_rng_state().tolist(), random.getstate()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        actual_types = {question: classify_query(Query(question), scorer_config) for question in EXPECTED_TYPES}
    assert actual_types == EXPECTED_TYPES
    assert (torch.get_rng_state().tolist(), random.getstate()) == rng_states


def test_held_out_requests_are_disjoint_from_training_requests():
    train_texts, test_texts = (
        {"".join(filter(str.isalnum, row["text"].lower())) for row in read_requests(file_name)}
        for file_name in ("train_requests.jsonl", "test_requests.jsonl")
    )
    assert len(test_texts) >= 240
    assert not train_texts & test_texts


def test_checkpoint_classifier_is_saved_loaded_pickled_and_used(scorer_config, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(classification, "classify_query", classify_query)
    scorer, query = FrameRepeatScorer.from_pretrained(PRETRAINED_DIRECTORY), Query("a person opens a door")
    assert classification.get_query_type(query, configure_scorer(scorer, scorer_config), None) is QueryType.MOMENT
    scorer.classifier_weights["pooled.output.bias"] = torch.tensor([0, 1e6, 0])
    FrameRepeatProcessor.wrap(qwen[1], scorer).save_pretrained(tmp_path / "processor")
    loaded = pickle.loads(pickle.dumps(FrameRepeatProcessor.from_pretrained(tmp_path / "processor").scorer))
    assert classification.get_query_type(query, configure_scorer(loaded, scorer_config), None) is QueryType.ORDER
