"""Figure creation and saving, with a shared style."""

import os
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import matplotlib.style
from matplotlib.figure import Figure

from ..utils.generic import get_display_width
from ..utils.storage import write_atomically
from .fonts import add_fallback_fonts

ORANGE, BLUE, GRAY, BLACK = "#e8590c", "#1c7ed6", "#b6bec7", "#212529"
STYLE = {
    "text.parse_math": False,  # dollar signs in user text are literal
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.titlelocation": "left",
    "grid.color": "#edf0f3",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.color": BLACK,
}


@contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.style.context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def save_figure(figure: Figure, target: str | os.PathLike[str] | BinaryIO) -> None:
    """Write `figure` to a binary file, or atomically to a path whose suffix selects the format."""
    with _apply_style():
        if isinstance(target, str | os.PathLike):
            with write_atomically(os.fspath(target)) as temporary_path:
                figure.savefig(temporary_path)
        else:
            figure.savefig(target)


def _wrap_text(text: str, column_count: int, max_lines: int) -> list[str]:
    characters_per_line = int(column_count * len(text) / max(1, get_display_width(text)))
    lines = textwrap.wrap(text, max(1, characters_per_line))
    # textwrap's `max_lines` would drop the entire last line of a script without spaces.
    return lines if len(lines) <= max_lines else [*lines[: max_lines - 1], f"{lines[max_lines - 1]} …"]


@contextmanager
def create_figure(width: float, height: float, title: str = "", footnote: str = "") -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, and compute its fonts and layout when the block ends."""
    with _apply_style():
        figure = Figure((width, height), dpi=130, layout="constrained")
        if lines := _wrap_text(title, int(width * 9), 2):
            figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=12, fontweight="bold")
        if lines := [line for part in footnote.splitlines() for line in _wrap_text(part, int(width * 13), 3)]:
            figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=9)
        yield figure
        add_fallback_fonts(figure)
        # Tick labels change in the first layout pass, and longer ones would push an axis label out of the figure.
        figure.draw_without_rendering()
