"""Formatting of a `Summary` as Markdown tables, aligned for a terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..runs.run_log import Record
from ..utils.generic import get_display_width
from .deployment import format_deployment_notes

if TYPE_CHECKING:
    from .metrics import PairedDifference, Summary

MAX_LISTED_ITEMS = 20
Table = tuple[list[str], list[list[str]]]  # (header, rows)


def _format_percent(value: float) -> str:
    return f"{100 * value:.1f}"


def create_interval_formatter(scale: float, digits: int) -> Callable[["PairedDifference"], str]:
    def format_interval(difference: "PairedDifference") -> str:
        numbers = [f"{scale * value:+.{digits}f}" for value in vars(difference).values() if value is not None]
        return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else f"{numbers[0]} [no interval]"

    return format_interval


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accuracy": ("Accuracy", _format_percent),
    "accuracy_difference": ("vs none (95%)", create_interval_formatter(100, 1)),
    "M-Avg": ("M-Avg", _format_percent),
    "log_prob": ("Log-prob", "{:.3f}".format),
    "log_prob_difference": ("vs none (95%)", create_interval_formatter(1, 3)),
    "rouge_l": ("ROUGE-L", _format_percent),
    "rouge_l_difference": ("vs none (95%)", create_interval_formatter(100, 1)),
    "reference_log_prob": ("Reference log-prob", "{:.3f}".format),
    "reference_log_prob_difference": ("vs none (95%)", create_interval_formatter(1, 3)),
    "saw_span": ("Saw span", _format_percent),
    "repeated_span": ("Chose span", _format_percent),
    **{name: (name, _format_percent) for name in ("mIoU", "mIoP", "R@0.3", "R@0.5", "R@0.7", "Acc@GQA")},
    "constrained": ("Constrained", _format_percent),
    "unparsed": ("Unparsed", str),
    "cut_off": ("Cut off", str),
    "prompt_tokens": ("Tokens in", "{:.0f}".format),
    "new_tokens": ("Tokens out", "{:.1f}".format),
    "seconds": ("Seconds", "{:.2f}".format),
}


def _pad_cell(cell: str, width: int) -> str:
    return cell + " " * (width - get_display_width(cell))


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in [header, *rows]]
    widths = [max(get_display_width(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(_pad_cell, line, widths)) + " |" for line in lines)


def build_strategy_table(strategies: Mapping[str, Record]) -> Table:
    keys = [key for key in COLUMNS if any(metrics.get(key) is not None for metrics in strategies.values())]
    rows = [
        [name, *("" if metrics.get(key) is None else COLUMNS[key][1](metrics[key]) for key in keys)]
        for name, metrics in strategies.items()
    ]
    return ["Strategy", *(COLUMNS[key][0] for key in keys)], rows


def build_group_table(summary: "Summary") -> Table:
    """Return each group's accuracy or mIoU, and a separate row with the ROUGE-L of its open questions."""
    rows = []
    for group, strategies in summary.breakdown.items():
        baseline = next(iter(strategies.values()))
        open_count = baseline["open_questions"]
        for label, count, key in [
            (group, baseline["questions"] - open_count, "mIoU" if baseline["accuracy"] is None else "accuracy"),
            (f"{group} (ROUGE-L)", open_count, "rouge_l"),
        ]:
            if count:
                rows.append([label, str(count), *(_format_percent(metrics[key]) for metrics in strategies.values())])
    return ["Group", "Questions", *summary.strategies], rows


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_run(summary: "Summary") -> str:
    """Describe the run's question count, frame count, model and scorers."""
    settings = summary.settings
    baseline = next(iter(summary.strategies.values()))
    questions = _format_count(baseline["questions"], "question")
    if baseline["open_questions"]:
        questions += f" ({baseline['open_questions']:,} open)"
    parts = [f"{questions} with {summary.selection}" if summary.selection else questions]
    num_frames = settings.get("num_frames") or settings.get("processor", {}).get("num_frames")
    if frames := summary.frames or (num_frames and (num_frames, num_frames)):
        parts.append(
            _format_count(frames[0], "frame") if frames[0] == frames[1] else "{} to {} frames".format(*frames)
        )
    if settings.get("think"):
        parts.append("with reasoning")
    if summary.missing:
        parts.append(f"{summary.missing:,} have no result")
    if summary.num_skipped:
        parts.append(
            f"{summary.num_skipped:,} skipped for {_format_count(len(summary.missing_files), 'missing file')}"
        )
    if summary.unusable:
        parts.append(_format_count(len(summary.unusable), "unusable row"))
    lines = ["; ".join(parts), f"Model: {settings.get('model') or 'unnamed'}"]
    # Format 1 stores only a scorer's name.
    identities = settings.get("scorers", {})
    scorers = {key: value["name"] if isinstance(value, dict) else value for key, value in identities.items()}
    if names := [name if key in ("", name) else f"{key} = {name}" for key, name in scorers.items()]:
        lines.append(f"{'Scorer' if len(names) == 1 else 'Scorers'}: {', '.join(names)}")
    return "\n".join(lines)


def format_exclusion_lists(unusable: Sequence[str], missing_files: Sequence[str], num_skipped: int) -> list[str]:
    """Return one bulleted list each for the invalid rows and the missing files that a run excluded, if any."""
    file_count = _format_count(len(missing_files), "missing file")
    headings = {
        f"{_format_count(len(unusable), 'unusable row')}:": unusable,
        f"{file_count}, for {_format_count(num_skipped, 'question')}:": missing_files,
    }
    lists = []
    for heading, items in headings.items():
        remainder = [f"{len(items) - MAX_LISTED_ITEMS:,} more"] if len(items) > MAX_LISTED_ITEMS else []
        if items:
            lists.append("\n- ".join([heading, *items[:MAX_LISTED_ITEMS], *remainder]))
    return lists


def format_summary(summary: "Summary") -> str:
    parts = [describe_run(summary), format_markdown_table(*build_strategy_table(summary.strategies))]
    parts += format_deployment_notes(summary.settings)
    if summary.breakdown:
        parts.append(format_markdown_table(*build_group_table(summary)))
    return "\n\n".join(parts + format_exclusion_lists(summary.unusable, summary.missing_files, summary.num_skipped))
