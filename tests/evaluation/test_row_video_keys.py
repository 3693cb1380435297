import pytest

from framerepeat_hf import evaluate, load_questions
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.gain_cache import GainCache
from framerepeat_hf.aoi.labeling import load_sample
from framerepeat_hf.runs.run_log import RunLog


@pytest.fixture
def questions(clip):
    row = {"video": clip, "question": "Who?", "options": ["cat", "dog"], "answer": "B"}
    return load_questions([row, row | {"frame_indices": [3, 40]}, row | {"fps": 0.4}])


@pytest.mark.requires_transformers_5_27
def test_evaluate_applies_per_row_sampling_config(qwen, questions, tmp_path):
    evaluate(qwen[0], questions, [], tmp_path / "r.jsonl", processor=qwen[1], num_frames=8, max_new_tokens=2)
    rows = RunLog(tmp_path / "r.jsonl").read_entries()[1]
    assert [rows[question.id]["results"]["none"]["frames"] for question in questions] == [8, 2, 4]
    with pytest.raises(ValueError, match="row 2: REVISOR .*frame_indices"):
        evaluate(qwen[0], questions, ["revisor"], tmp_path / "other.jsonl", processor=qwen[1])


def test_sample_reader_applies_per_row_sampling_config_to_frames_and_cache_key(qwen, questions):
    reader = GainCache(qwen[1], GainSettings(num_frames=8), "", "")
    assert list(load_sample(reader, questions[1]).plan.video.indices) == [3, 40]
    assert len({reader.get_features_key(question) for question in questions}) == 3
