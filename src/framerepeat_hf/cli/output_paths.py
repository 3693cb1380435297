"""The input and output paths of each command, for its `OutputManager`."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..runs.outputs import OutputManager

PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf", ".webp")
TRAINING_PLOT_NAME = "training_curves.png"


def get_plot_paths(args: Namespace) -> list[Path]:
    """Return the paths from `--plot`, one for each question of `ask`, or else the command's default plot path."""
    if plot := getattr(args, "plot", None):
        path, count = Path(plot), len(args.questions) if args.command == "ask" else 1
        if path.suffix.lower() not in PLOT_SUFFIXES:
            raise ValueError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {plot!r}.")
        return [path.with_stem(f"{path.stem}-{index + 1}") for index in range(count)] if count > 1 else [path]
    if args.command == "eval":
        return [Path(args.output).with_suffix(".png")]
    if args.command == "analyze":
        return [Path("analysis.png")]
    return [Path(TRAINING_PLOT_NAME)] if args.command == "report" and os.path.isdir(args.path) else []


def save_plot(args: Namespace, figure: "Figure", path: Path | None = None) -> None:
    """Write `figure` and its manifest to the reserved `path`, by default the command's first plot path."""
    from ..visualization.style import save_figure

    path = path or get_plot_paths(args)[0]
    with args.output_manager.record_write(path):
        save_figure(figure, path)


def _iterate_input_paths(args: Namespace) -> Iterator[str | Path]:
    """Yield the input paths in `args`. The videos of question files are added when those files are read."""
    from ..utils.storage import list_model_files

    if hasattr(args, "config"):  # otherwise `questions` holds text
        yield from [*args.questions, *(getattr(args, "eval_questions", None) or ())]
    for name in ("video", "path", "config"):
        if path := (getattr(args, name, None) or "").removeprefix("file://"):
            yield from (path, unquote(path))
    for name in ("model", "scorer", "encoder", "text_encoder"):
        if directory := getattr(args, name, None):
            yield directory
            yield from list_model_files(directory)


def _validate_output_file(args: Namespace, output_manager: "OutputManager") -> None:
    """Validate `--output` against the paths that `evaluate` and `filter_questions`, which reserve it, do not get."""
    output = Path(args.output)
    output_manager.validate_not_input(output)
    if any(plot_path.resolve() == output.resolve() for plot_path in get_plot_paths(args)):
        raise ValueError(f"--output {output} is the path of both the results and their plot. Pass a .jsonl path.")
    output_manager.validate_not_question_file(output, args.questions)


@contextmanager
def reserve_outputs(args: Namespace) -> Iterator["OutputManager"]:
    """Yield the command's `OutputManager`, with the plot paths reserved."""
    from ..runs.outputs import OutputManager

    with OutputManager(args.command, _iterate_input_paths(args), getattr(args, "overwrite", False)) as output_manager:
        if args.command in ("eval", "filter"):
            _validate_output_file(args, output_manager)
        for plot_path in get_plot_paths(args):
            output_manager.reserve_path(plot_path)
        yield output_manager
