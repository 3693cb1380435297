"""Each strategy's answer and frames for one question, compared with the baseline's."""

from dataclasses import dataclass

from ...query.option_lists import LETTERS
from ...runs.run_log import Record
from ..metrics import BASELINE, TIMESTAMP_DIGITS

METRIC_FORMATS = {
    "rouge_l": lambda value: f"ROUGE-L {100 * value:.1f}",
    "iou": lambda value: f"IoU {100 * value:.1f}",
    "log_prob": "log-prob {:.3f}".format,
    "reference_log_prob": "reference log-prob {:.3f}".format,
}


@dataclass(frozen=True)
class FrameSelection:
    """The timestamps of one strategy's frames.

    Attributes:
        base: the baseline's frames. Empty for any other strategy, and if the results file does not record them.
        added: the frames that the strategy added, or selected instead of base frames.
        repeated: the frames that it repeated or emphasized.
        omitted_count: the number of base frames that it did not use.
    """

    base: list[float]
    added: list[float]
    repeated: list[float]
    omitted_count: int = 0


def get_frame_selection(row: Record, strategy_name: str) -> FrameSelection:
    def read_timestamps(name: str, key: str) -> set[float]:
        return {round(timestamp, TIMESTAMP_DIGITS) for timestamp in row["results"][name].get(key, ())}

    base, used = read_timestamps(BASELINE, "timestamps"), read_timestamps(strategy_name, "timestamps")
    if strategy_name == BASELINE:
        return FrameSelection(sorted(base), [], [])
    added = (used - base) | read_timestamps(strategy_name, "added_timestamps")
    repeated = read_timestamps(strategy_name, "repeated_timestamps") - added
    return FrameSelection([], sorted(added), sorted(repeated), len(base - used))


def _get_score(result: Record) -> float:
    return next((result[key] for key in ("correct", "rouge_l", "iou") if result.get(key) is not None), 0)


def classify_change(row: Record, strategy_name: str) -> str:
    """Return "improved" or "regressed" by correctness, ROUGE-L or IoU. At equal scores, "changed" or "unchanged"."""
    result, baseline = row["results"][strategy_name], row["results"][BASELINE]
    if difference := round(_get_score(result) - _get_score(baseline), 9):
        return "improved" if difference > 0 else "regressed"
    return "unchanged" if _format_answer(row, result) == _format_answer(row, baseline) else "changed"


def format_options(row: Record) -> dict[str, str]:
    """Return each labeled option by its letter. Format 1 stores no options."""
    return {letter: f"{letter}. {text}" for letter, text in zip(LETTERS, row.get("options", ()), strict=False)}


def format_intervals(intervals: list[list[float]]) -> str:
    return ", ".join(f"{start:.1f}–{end:.1f} s" for start, end in intervals)


def _format_answer(row: Record, result: Record) -> str | None:
    if row["answer"] is None:  # a grounding question
        return format_intervals([result["segment"]]) if result["segment"] else None
    return format_options(row).get(result["answer"], result["answer"])


def describe_result(row: Record, strategy_name: str) -> Record:
    """Return the texts that the page displays for one strategy's result."""
    result = row["results"][strategy_name]
    metrics = [formatter(result[key]) for key, formatter in METRIC_FORMATS.items() if result.get(key) is not None]
    if result["correct"] is not None:
        metrics.insert(0, "correct" if result["correct"] else "incorrect")
    if result.get("cut_off"):
        metrics.append("cut off")
    return {
        "answer": _format_answer(row, result),
        "completion": None if result["reply"] == result["answer"] else result["reply"],
        "metrics": metrics,
        "reason": result.get("reason"),
        "change": classify_change(row, strategy_name),
    }
