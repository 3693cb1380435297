"""Timeline figures: a plan's frame scores, or REVISOR's reviewed segments, below thumbnails."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch, Rectangle

from ..video.frames import Video
from ..video.pixels import resize_frames
from .style import BLUE, GRAY, ORANGE, create_figure, save_figure

if TYPE_CHECKING:
    from ..plan import Plan

MAX_THUMBNAILS = 6
FIGURE_WIDTH_INCHES, TIMELINE_HEIGHT_INCHES = 10, 2.9
MOSAIC_WIDTH_PIXELS, MIN_COLUMNS = 1500, 8
# The mosaic gets more columns until its width divided by its height reaches this ratio.
MOSAIC_ASPECT_RATIO = 2.5


def _create_timeline_axes(figure: Figure, video: Video) -> Axes:
    """Return the timeline's axes, below thumbnails of `video` that lines connect to their timestamps at y=1."""
    if not len(video):
        return figure.subplots()
    video = video.take([round(index) for index in np.linspace(0, len(video) - 1, min(MAX_THUMBNAILS, len(video)))])
    column_count = max(5, len(video))
    grid = figure.add_gridspec(2, column_count, height_ratios=(1, 1.5))
    axes = figure.add_subplot(grid[1, :])
    duration = video.duration or video.timestamps[-1] or 1
    column = -1
    for frame_index, (frame, time) in enumerate(zip(video.frames, video.timestamps, strict=True)):
        # Use the column nearest to the timestamp that leaves one for each remaining thumbnail.
        max_column = column_count - len(video) + frame_index
        column = min(max(column + 1, int(time / duration * column_count)), max_column)
        thumbnail = figure.add_subplot(grid[0, column], xticks=[], yticks=[])
        thumbnail.imshow(frame.permute(1, 2, 0).numpy())
        thumbnail.set_title(f"{time:.1f} s", loc="center", fontsize=10, color=ORANGE, fontweight="bold")
        thumbnail.spines[:].set(visible=True, color=ORANGE, linewidth=2)
        line = ConnectionPatch((0.5, 0), (time, 1), thumbnail.transAxes, axes.transData, color=ORANGE, lw=0.8)
        figure.add_artist(line).set_in_layout(False)
    return axes


def _get_mosaic_shape(video: Video) -> tuple[int, int, float]:
    """Return the mosaic's row count and column count, and a frame's height divided by its width."""
    height_ratio = video.frames.shape[2] / video.frames.shape[3]
    column_count = max(MIN_COLUMNS, math.ceil(math.sqrt(len(video) * height_ratio * MOSAIC_ASPECT_RATIO)))
    return math.ceil(len(video) / column_count), column_count, height_ratio


def _draw_mosaic(axes: Axes, video: Video, highlighted_indices: Sequence[int]) -> None:
    """Draw every frame in temporal order, with a border and a timestamp on those at `highlighted_indices`."""
    row_count, column_count, height_ratio = _get_mosaic_shape(video)
    width = MOSAIC_WIDTH_PIXELS // column_count
    height, gap = max(1, round(width * height_ratio)), max(1, width // 30)
    mosaic = np.full((row_count * (height + gap), column_count * (width + gap), 3), 255, dtype=np.uint8)
    for frame_index, (frame, time) in enumerate(zip(video.frames, video.timestamps, strict=True)):
        row, column = divmod(frame_index, column_count)
        top, left = row * (height + gap), column * (width + gap)
        thumbnail = resize_frames(frame[None], (height, width))[0]
        mosaic[top : top + height, left : left + width] = thumbnail.permute(1, 2, 0)
        if frame_index in highlighted_indices:
            axes.add_patch(Rectangle((left, top), width, height, fill=False, color=ORANGE, lw=2.5, clip_on=False))
            style = {"facecolor": ORANGE, "pad": 1, "linewidth": 0}
            size = min(9, 110 / column_count)
            axes.text(left + gap, top + gap, f"{time:.1f} s", color="white", va="top", fontsize=size, bbox=style)
    axes.imshow(mosaic)
    axes.set_axis_off()


def plot_plan(plan: "Plan", path: str | os.PathLike[str] | None) -> Figure:
    times, scores = np.array(plan.timestamps), plan.scores.nan_to_num(posinf=0, neginf=0).numpy()
    is_scored = bool(plan.pool_scores)
    base_indices = list(range(len(times))) if plan.base is None else plan.base
    highlighted_indices = sorted({*range(len(times))} - {*base_indices} | {*plan.repeated})
    label = "added"
    if plan.base is None:
        label = "emphasized" if plan.emphasis else "repeated"
    row_count, column_count, height_ratio = _get_mosaic_shape(plan.video)
    mosaic_inches = FIGURE_WIDTH_INCHES * height_ratio * row_count / column_count
    title = plan.question.partition("\n")[0]
    with create_figure(FIGURE_WIDTH_INCHES, mosaic_inches + TIMELINE_HEIGHT_INCHES, title) as figure:
        frame_axes, axes = figure.subplots(2, height_ratios=(mosaic_inches, TIMELINE_HEIGHT_INCHES - 1.1))
        _draw_mosaic(frame_axes, plan.video, highlighted_indices)
        if is_scored:
            pool_scores = np.nan_to_num(plan.pool_scores, posinf=0, neginf=0)
            axes.plot(plan.pool_timestamps, pool_scores, ".-", color=GRAY, markersize=4, label="scored")
        else:
            axes.set_yticks([])
        axes.plot(times[base_indices], scores[base_indices], "o", color=BLUE, markersize=5, label="shown")
        if highlighted_indices:
            axes.plot(times[highlighted_indices], scores[highlighted_indices], "D", color=ORANGE, ms=7, label=label)
        axes.set(xlabel=f"Time (s)\n{plan.reason}", ylabel="Score" if is_scored else "")
        axes.grid(axis="y")
        figure.legend(loc="outside lower right", ncols=3)
    if path is not None:
        save_figure(figure, path)
    return figure


def plot_review(
    review_video: Video, sparse_timestamps: Sequence[float], segments: Sequence[tuple[float, float]], question: str
) -> Figure:
    """Plot the first pass's `sparse_timestamps`, and the reviewed `segments` with their frames."""
    with create_figure(FIGURE_WIDTH_INCHES, 3.8, question) as figure:
        axes = _create_timeline_axes(figure, review_video)
        for start, end in segments:
            axes.axvspan(start, end, color=ORANGE, alpha=0.12, linewidth=0)
        axes.plot(sparse_timestamps, np.zeros(len(sparse_timestamps)), "o", color=BLUE, markersize=4)
        axes.plot(review_video.timestamps, np.ones(len(review_video)), "o", color=ORANGE, markersize=4)
        axes.set_yticks([0, 1], ["first pass", "review pass"])
        axes.set(xlabel="Time (s)", ylim=(-0.6, 1.6))
    return figure
