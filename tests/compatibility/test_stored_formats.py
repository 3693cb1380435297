"""Files of each format version must load in every release. Never regenerate these fixtures."""

import copy
import dataclasses
import shutil
from pathlib import Path

import av
import pytest
import torch
from indexed_videos import draw_frame

from framerepeat_hf import FrameRepeatProcessor, FrameRepeatScorer, Question, load_questions
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.gain_cache import GainCache
from framerepeat_hf.evaluation.metrics import summarize
from framerepeat_hf.models import get_model_adapter
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.scoring.feature_cache import FrameFeatureCache
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.storage import get_file_hash, hash_values

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


def test_format_1_scorer_reproduces_scores():
    features = torch.arange(64.0).sin().view(8, 8)
    scores = FrameRepeatScorer.from_pretrained(FORMAT_1 / "scorer")(features[:4], features[4:7], features[7])
    assert scores.tolist() == pytest.approx([2.94426, -4.72738, -4.85152, 2.13054], abs=1e-4)


def test_format_1_gains_load_from_cache(qwen):
    reader = GainCache(qwen[1], GainSettings(num_frames=2, cache_dir=str(FORMAT_1 / "cache")), "model", "encoder")
    (question,) = load_questions(FORMAT_1 / "questions.jsonl")
    assert reader.load_cached_gains(question).tolist() == [0.25, -0.5]


def test_format_1_results_load():
    summary = summarize(FORMAT_1 / "results.jsonl")
    assert summary.strategies["repeat"]["log_prob_difference"].mean == pytest.approx(0.340, abs=1e-3)


def test_format_1_processor_config_loads(qwen, tmp_path):
    qwen[1].save_pretrained(tmp_path)
    shutil.copy(FORMAT_1 / "framerepeat_config.json", tmp_path)
    processor = FrameRepeatProcessor.from_pretrained(tmp_path)
    assert (processor.scorer.seed, processor.settings.num_repeats) == (3, 2)


def is_format_1_cache_hit(processor, video, directory, max_pixels=None, **changes):
    """Return whether a cache entry with a format 1 key is loaded."""
    question = Question(str(video), "Who?", ["x", "y"], "A")
    sampling_key = hash_values(2, max_pixels, get_model_adapter(processor).preprocessing_config)
    video_key = hash_values(sampling_key, [get_file_hash(video)], None, None)
    method_key = hash_values("model", processor.chat_template, "exact", 1)
    key = hash_values(video_key, method_key, format_question_prompt(question.question, question.options), "A")
    DiskCache(directory).put("gains", key, {"gains": torch.ones(2)})
    settings = GainSettings(num_frames=2, max_pixels=max_pixels, cache_dir=str(directory))
    reader = GainCache(processor, settings, "exact model", "encoder", "model")
    return reader.load_cached_gains(dataclasses.replace(question, **changes)) is not None


def test_format_1_gains_are_reused_only_for_identical_frames(qwen, clip, tmp_path):
    with av.open(tmp_path / "slides.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=160, height=96)
        for time in (0, 1, 2, 3, 40, 90):
            frame = av.VideoFrame.from_ndarray(draw_frame(time))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    (tmp_path / "words.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    assert is_format_1_cache_hit(qwen[1], clip, tmp_path / "constant-rate")
    assert not is_format_1_cache_hit(qwen[1], tmp_path / "slides.mkv", tmp_path / "variable-rate")
    assert not is_format_1_cache_hit(qwen[1], clip, tmp_path / "constant-rate", subtitles=str(tmp_path / "words.srt"))
    limited_processor = copy.deepcopy(qwen[1])
    limited_processor.video_processor.size = {"shortest_edge": 28 * 28, "longest_edge": 4 * 28 * 28}
    assert is_format_1_cache_hit(limited_processor, clip, tmp_path / "below", max_pixels=2 * 28 * 28)
    assert not is_format_1_cache_hit(limited_processor, clip, tmp_path / "above", max_pixels=100 * 28 * 28)


def test_format_2_gains_load_from_cache(qwen):
    reader = GainCache(qwen[1], GainSettings(num_frames=2, cache_dir=str(FORMAT_2 / "cache")), "model", "encoder")
    (question,) = load_questions(FORMAT_1 / "questions.jsonl")
    assert reader.load_cached_gains(question).tolist() == [0.75, -0.25]


def test_format_2_feature_cache_entry_loads():
    features = FrameFeatureCache().get("0" * 32, DiskCache(FORMAT_2 / "cache"))
    assert {frame_index: row.tolist() for frame_index, row in features.items()} == {0: [1, 2], 30: [3, 4]}


def test_format_2_results_load():
    summary = summarize(FORMAT_2 / "results.jsonl")
    assert (summary.frames, summary.missing_files) == ((2, 2), ["gone.mp4"])
    assert summary.strategies["repeat"]["cut_off"] == 1
    assert "Scorer: random:3" in str(summary) and "Scorer: random:3" in str(summarize(FORMAT_1 / "results.jsonl"))


def test_format_2_processor_config_loads(qwen, tmp_path):
    qwen[1].save_pretrained(tmp_path)
    shutil.copy(FORMAT_2 / "framerepeat_config.json", tmp_path)
    processor = FrameRepeatProcessor.from_pretrained(tmp_path)
    assert (processor.scorer.seed, str(processor.strategy), processor.settings.num_frames) == (3, "auto@k=2", 8)
