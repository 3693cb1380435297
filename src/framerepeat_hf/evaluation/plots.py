"""Figures of an evaluation, an analysis and a training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..runs.run_log import Record
from ..visualization.style import BLACK, BLUE, GRAY, ORANGE, create_figure
from .history import QUALITY_TITLES, read_evaluation_note, read_history
from .metrics import BASELINE, PairedDifference, Summary
from .tables import COLUMNS, describe_run

if TYPE_CHECKING:
    from .analysis import Analysis

DIFFERENCE_AXES = {
    "accuracy_difference": (100, "Accuracy (points)"),
    "log_prob_difference": (1, "Log-probability"),
    "rouge_l_difference": (100, "ROUGE-L (points)"),
    "reference_log_prob_difference": (1, "Reference log-probability"),
}
MAX_LABEL_LENGTH = 44
MAX_MARKERS = 30


def plot_summary(summary: Summary) -> Figure:
    """Plot each strategy's paired difference from the baseline. Intervals that exclude zero are colored."""
    strategies = {name: metrics for name, metrics in summary.strategies.items() if name != BASELINE}
    keys = [key for key in DIFFERENCE_AXES if any(metrics[key] for metrics in strategies.values())]
    title = "Difference from uniform sampling, with 95% intervals" if keys else ""
    with create_figure(10, 2.3 + 0.35 * len(summary.strategies), title, describe_run(summary)) as figure:
        panels = figure.subplots(1, len(keys) or 1, sharey=True, squeeze=False)[0]
        if not keys:
            metric = next(
                (key for key in ("accuracy", "rouge_l") if summary.strategies[BASELINE][key] is not None), "mIoU"
            )
            values = [100 * (metrics[metric] or 0) for metrics in summary.strategies.values()]
            panels[0].barh(range(len(values)), values, color=BLUE)
            panels[0].set_xlabel(f"{COLUMNS[metric][0]} (%)")
        for axes, key in zip(panels, keys, strict=False):
            scale, label = DIFFERENCE_AXES[key]
            axes.axvline(0, color=BLACK, linewidth=0.8)
            for row, metrics in enumerate(strategies.values()):
                if metrics[key] is not None:
                    _draw_difference(axes, row, metrics[key], scale)
            axes.set_xlabel(label)
            axes.grid()
        names = list(strategies if keys else summary.strategies)
        labels = [name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH:]}" for name in names]
        panels[0].set_yticks(range(len(names)), labels)
        panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def _draw_difference(axes: Axes, row: int, difference: PairedDifference, scale: float) -> None:
    point = scale * difference.mean, row
    if difference.low is None or difference.high is None:
        axes.plot(*point, "o", color=BLACK, markerfacecolor="white")
        axes.annotate("no interval", point, xytext=(7, 4), textcoords="offset points", fontsize=8)
        return
    color = BLUE if difference.low > 0 else ORANGE if difference.high < 0 else GRAY
    axes.plot([scale * difference.low, scale * difference.high], [row, row], color=color, linewidth=2.5)
    axes.plot(*point, "o", color=color)


def plot_analysis(analysis: "Analysis") -> Figure:
    times, key_frame = analysis.timestamps, analysis.key_frame
    curves = {"not repeated": (analysis.attention, BLUE), "repeated": (analysis.attention_with_copy, ORANGE)}
    with create_figure(11, 4, analysis.question) as figure:
        attention_axes, gain_axes = figure.subplots(1, 2)
        for label, (weights, color) in curves.items():
            percentages = 100 * np.array(weights)
            attention_axes.plot(range(1, len(weights) + 1), percentages, ".-", color=color, label=label, markersize=4)
        attention_axes.set_title(f"Attention on the frame at {times[key_frame]:.1f} s")
        attention_axes.set(xlabel="Generated token", ylabel="Attention (%)", ylim=(0, None))
        attention_axes.locator_params(axis="x", integer=True)
        attention_axes.legend()
        bar_width = 0.8 * min(np.diff(np.unique(times)), default=0.5)
        colors = [ORANGE if index == key_frame else GRAY for index in range(len(times))]
        gain_axes.bar(times, analysis.gains, bar_width, color=colors)
        gain_axes.axhline(0, color=BLACK, linewidth=0.8)
        gain_axes.set_title(f"Gain of repeating each frame (answer: {analysis.answer[:20]})")
        gain_axes.set(xlabel="Time (s)", ylabel="Change in log-probability")
    return figure


def plot_training(directory: str | Path) -> Figure:
    """Plot the paper's Figure 5 and the scorer's quality, from the trainer state that `read_history` finds."""
    history = read_history(directory)
    with create_figure(13, 4.2, footnote=read_evaluation_note(directory)) as figure:
        panels = figure.subplot_mosaic([["loss", "score_std", name] for name in QUALITY_TITLES], sharex=True)
        losses = {"regression_loss": ("regression", BLUE), "ranking_loss": ("ranking", ORANGE)}
        losses["interval_loss"] = "interval", GRAY
        _draw_curves(panels["loss"], "Loss", history, losses)
        _draw_curves(panels["score_std"], "Standard deviation of the scores", history, {"score_std": ("", BLUE)})
        for name, title in QUALITY_TITLES.items():
            curves = {f"eval_{name}": ("trained", BLUE), f"eval_untrained_{name}": ("untrained", GRAY)}
            _draw_curves(panels[name], title, history, curves)
        last_step = max((entry["step"] for entry in history), default=1)
        panels["loss"].set_xlim(0, max(1, last_step) * 1.05)
        panels["loss"].locator_params(axis="x", integer=True)
        for name in ("loss", "score_std", [*QUALITY_TITLES][-1]):
            panels[name].set_xlabel("Update")
    return figure


def _draw_curves(axes: Axes, title: str, history: list[Record], curves: Mapping[str, tuple[str, str]]) -> None:
    """Draw one curve per entry of `curves`, which maps a key of `history` to a label and a color."""
    axes.set_title(title)
    for key, (label, color) in curves.items():
        if values := {entry["step"]: entry[key] for entry in history if key in entry}:
            last_value = [*values.values()][-1]
            # A line with one point is invisible without its marker.
            style = "o-" if len(values) < MAX_MARKERS else "-"
            axes.plot([*values], [*values.values()], style, color=color, label=f"{label} {last_value:.3g}".strip())
    if axes.lines:
        axes.margins(y=0.2)
        axes.legend()
    else:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not logged", transform=axes.transAxes, ha="center", color=GRAY)
