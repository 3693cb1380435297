"""Summary tables and plots."""

import json

import pytest

from framerepeat_hf import evaluate
from framerepeat_hf.data.questions import Question, QuestionSet
from framerepeat_hf.evaluation.history import format_quality_table
from framerepeat_hf.evaluation.plots import plot_summary, plot_training
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.visualization.style import save_figure


@pytest.mark.requires_transformers_5_27
def test_summary_text_and_plot_include_run_metadata(model_directory, clips, tmp_path):
    questions = QuestionSet([Question(clip, "Who?", ["x", "y"], "A") for clip in clips[:2]], ["a.json, row 3: empty."])
    path = tmp_path / "r.jsonl"
    summary = evaluate(model_directory, questions, ["random:4"], path, num_frames=2, think=True, max_new_tokens=1)
    save_figure(plot_summary(summary), tmp_path / "r.svg")
    for text in (str(summary), (tmp_path / "r.svg").read_text()):
        for expected in ("2 questions; 2 frames", "1 unusable row", "Model: ", "Scorer: random:4", "no interval"):
            assert expected in text
    assert model_directory in str(summary) and "- a.json, row 3: empty." in str(summary)
    assert summary.strategies["none"]["cut_off"] == 2 and "Cut off" in str(summary)
    row = RunLog(path).read_entries()[1]["1"]
    assert (row["question"], row["options"]) == ("Who?", ["x", "y"])
    assert "copies" in row["results"]["random:4"]["reason"]


def test_training_plot_and_table_compare_trained_and_untrained_scorer(tmp_path):
    quality = {"eval_rank_correlation": 0.41, "eval_untrained_rank_correlation": 0.12}
    quality |= {"eval_top_k_gain": 0.073, "eval_untrained_top_k_gain": -0.02}
    history = [{"step": 1, "regression_loss": 0.9, "ranking_loss": 0.2, "score_std": 0.3}, {"step": 1, **quality}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    save_figure(plot_training(tmp_path), tmp_path / "curves.svg")
    svg = (tmp_path / "curves.svg").read_text()
    assert all(label in svg for label in ("regression 0.9", "trained 0.41", "untrained 0.12", "untrained -0.02"))
    assert "| +0.1200   | +0.4100 |" in format_quality_table(
        quality
    ) and "| -0.0200   | +0.0730 |" in format_quality_table(quality)
