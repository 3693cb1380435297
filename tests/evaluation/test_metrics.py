import numpy as np
import pytest
import scipy.stats

from framerepeat_hf.evaluation.metrics import compute_paired_difference, summarize
from framerepeat_hf.runs.run_log import RunLog


def test_clustered_interval_matches_t_interval_over_clusters():
    values = np.random.default_rng(0).normal(size=30)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    for difference in (
        compute_paired_difference(values, range(30)),
        compute_paired_difference(np.tile(values, 4), [*range(30)] * 4),
    ):
        assert (difference.low, difference.high) == pytest.approx(tuple(expected))
    assert compute_paired_difference([1, 0], ["a", "a"]).low is None


def test_zero_variance_differences_have_no_interval():
    assert [compute_paired_difference([value] * 3, ["a", "b", "c"]).low for value in (0, 1, 0.1)] == [None] * 3
    assert compute_paired_difference([0, 0, 1], ["a", "b", "c"]).low < 0


def test_summarize_matches_expected_metrics(tmp_path):
    log = RunLog(tmp_path / "r.jsonl")
    log.start_or_resume({"strategies": [{"name": "none"}, {"name": "custom"}], "num_questions": 4})
    for index, (task, is_correct, overlap) in enumerate(
        [("a", True, 0.6), ("a", True, 0.4), ("a", False, 0.8), ("b", False, 0)]
    ):
        baseline = {"correct": False, "unparsed": True, "log_prob": -2.0}
        metrics = {"correct": is_correct, "unparsed": False, "log_prob": -1.5, "iou": overlap, "iop": overlap}
        row = {"id": str(index), "video": str(index), "benchmark": "MLVU", "groups": {"task": [task]}}
        log.append_rows([row | {"results": {"none": baseline, "custom": metrics}}])
    summary = summarize(log.path)
    metrics = summary.strategies["custom"]
    assert [metrics[key] for key in ("accuracy", "M-Avg", "mIoU", "R@0.5", "Acc@GQA")] == pytest.approx(
        [0.5, 1 / 3, 0.45, 0.5, 0.25]
    )
    assert (metrics["accuracy_difference"].mean, metrics["log_prob_difference"].mean) == (0.5, 0.5)
    assert summary.strategies["none"]["unparsed"] == 4
