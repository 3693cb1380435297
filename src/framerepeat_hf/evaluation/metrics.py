"""Mean metrics, paired confidence intervals and per-group metrics of a results file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..runs.run_log import Record, RunLog
from ..utils.statistics import PairedDifference, compute_paired_difference
from .tables import format_summary

BASELINE = "none"
TIMESTAMP_DIGITS = 4  # The decimal digits of the input timestamps in a results file.
RECALL_THRESHOLDS = (0.3, 0.5, 0.7)


def _compute_mean(values: Iterable[float | None]) -> float | None:
    valid_values = [float(value) for value in values if value is not None]
    return sum(valid_values) / len(valid_values) if valid_values else None


def _compute_baseline_difference(rows: Sequence[Record], strategy_name: str, key: str) -> PairedDifference | None:
    differences, videos = [], []
    for row in rows:
        value, baseline_value = row["results"][strategy_name].get(key), row["results"][BASELINE].get(key)
        if value is not None and baseline_value is not None:
            differences.append(value - baseline_value)
            # URLs are stored without their query, so the name alone does not identify a video.
            videos.append(f"{row['video']} {row.get('fingerprint')}")
    return compute_paired_difference(differences, videos) if differences and strategy_name != BASELINE else None


def compute_strategy_metrics(rows: Sequence[Record], strategy_name: str) -> Record:
    """Return one strategy's metrics. Rates are in [0, 1], and a metric that does not apply is None."""
    results = [row["results"][strategy_name] for row in rows]
    grounded = [result for result in results if "iou" in result]
    grounded_answers = [result for result in grounded if result["correct"] is not None]
    cut_off_flags = [result.get("cut_off") for result in results]
    paired_keys = ("log_prob", "rouge_l", "reference_log_prob")
    mean_keys = (*paired_keys, "saw_span", "repeated_span", "constrained", "prompt_tokens", "new_tokens", "seconds")
    return {
        "questions": len(rows),
        "open_questions": sum("rouge_l" in result for result in results),
        "accuracy": _compute_mean(result["correct"] for result in results),
        "accuracy_difference": _compute_baseline_difference(rows, strategy_name, "correct"),
        **{f"{key}_difference": _compute_baseline_difference(rows, strategy_name, key) for key in paired_keys},
        "unparsed": sum(result["unparsed"] for result in results),
        "cut_off": None if None in cut_off_flags else sum(cut_off_flags),
        **{key: _compute_mean(result.get(key) for result in results) for key in mean_keys},
        "mIoU": _compute_mean(result["iou"] for result in grounded),
        "mIoP": _compute_mean(result["iop"] for result in grounded),
        **{f"R@{iou}": _compute_mean(result["iou"] >= iou for result in grounded) for iou in RECALL_THRESHOLDS},
        "Acc@GQA": _compute_mean(result["correct"] and result["iop"] >= 0.5 for result in grounded_answers),
    }


@dataclass(frozen=True)
class Summary:
    """
    Attributes:
        settings: the run's settings, from the results file.
        strategies: the metrics of each strategy.
        breakdown: the same for each group of questions, such as "duration=long".
        missing: the number of questions without a result, because they were skipped or the run was interrupted.
        frames: the baseline's minimum and maximum frame count, if the file records it.
        unusable: an error message for each invalid dataset row, which the run excluded.
        missing_files: the missing files whose questions the run excluded.
        num_skipped: the number of questions excluded for `missing_files`.
        selection: the group that the rows were filtered by, if any.
    """

    settings: Record
    strategies: dict[str, Record]
    breakdown: dict[str, dict[str, Record]]
    missing: int
    frames: tuple[int, int] | None = None
    unusable: list[str] = field(default_factory=list)
    missing_files: list[str] = field(default_factory=list)
    num_skipped: int = 0
    selection: str = ""

    def __str__(self) -> str:
        return format_summary(self)


def summarize(path: str | Path, row_filter: Callable[[Record], bool] | None = None) -> Summary:
    """Summarize the results file `path`, or only the rows that `row_filter` accepts."""
    log = RunLog(path)
    settings, rows_by_id = log.read_entries()
    if "strategies" not in settings:
        raise ValueError(f"{path} is not an evaluation results file: its settings have no 'strategies' key.")
    rows = list(filter(row_filter, rows_by_id.values()))
    names = [strategy["name"] for strategy in settings["strategies"]]
    rows_by_group = defaultdict(list)
    for row in rows:
        for group, labels in row["groups"].items():
            for label in labels:
                rows_by_group[f"{group}={label}"].append(row)
    breakdown = {}
    for group in sorted(rows_by_group):
        breakdown[group] = {name: compute_strategy_metrics(rows_by_group[group], name) for name in names}
    strategies = {name: compute_strategy_metrics(rows, name) for name in names}
    if rows and all(row["benchmark"] == "MLVU" for row in rows):
        for name, metrics in strategies.items():
            metrics["M-Avg"] = _compute_mean(task[name]["accuracy"] for task in breakdown.values())
    frame_counts = [count for row in rows if (count := row["results"][BASELINE].get("frames"))]
    frame_count_range = (min(frame_counts), max(frame_counts)) if frame_counts else None
    missing_count = settings["num_questions"] - len(rows_by_id)
    notes = log.read_header().get("notes", {})
    return Summary(settings, strategies, breakdown, missing_count, frame_count_range, **notes)
