"""The `eval`, `report` and `needles` commands."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from ..runs.run_log import Record, RunLog
from ..utils.storage import write_text
from .common import build_revisor_settings, get_cache_dir, get_provided_flags, load_processor, read_questions
from .output_paths import save_plot


def run_eval_command(args: Namespace) -> None:
    questions = read_questions(args, args.questions, args.limit)
    from ..evaluation.plots import plot_summary
    from ..evaluation.run import evaluate, expand_strategies
    from ..utils.runtime import get_distributed_state

    strategies = [name for argument in args.strategies or () for name in argument.split(",") if name]
    processor = load_processor(args, list(expand_strategies(strategies, args.k).values()) if strategies else ())
    flag_names = ("k", "num_frames", "max_pixels", "think", "max_new_tokens", "dtype", "max_failure_rate", "device")
    summary = evaluate(
        args.model,
        questions,
        strategies or [processor.settings.strategy or processor.strategy.action],
        args.output,
        processor=processor,
        cache_dir=get_cache_dir(args),
        revisor=build_revisor_settings(args),
        overwrite=args.overwrite,
        **get_provided_flags(args, flag_names),
    )
    if get_distributed_state().is_main_process:
        print(summary)
        save_plot(args, plot_summary(summary))


def run_report_command(args: Namespace) -> None:
    _validate_html_flags(args)
    if Path(args.path).is_dir():
        from ..evaluation.plots import plot_training

        return save_plot(args, plot_training(args.path))
    from ..evaluation.metrics import summarize

    if args.html:
        args.output_manager.reserve_path(args.html)
    group_name, _, label = (args.group or "").partition("=")

    def is_selected(row: Record) -> bool:
        return not group_name or label in row["groups"].get(group_name, ())

    summary = replace(summarize(args.path, is_selected), selection=args.group or "")
    print(json.dumps(asdict(summary)) if args.json else summary)
    if args.plot:
        from ..evaluation.plots import plot_summary

        save_plot(args, plot_summary(summary))
    if args.html:
        from ..evaluation.html_report.page import render_report

        rows = list(filter(is_selected, RunLog(args.path).read_entries()[1].values()))
        page = render_report(summary, rows, Path(args.path), args.video_root)
        with args.output_manager.record_write(args.html):
            write_text(args.html, page)


def _validate_html_flags(args: Namespace) -> None:
    if args.html is not None and Path(args.html).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html must end in .html or .htm, got {args.html!r}.")
    if args.html and Path(args.path).is_dir():
        raise ValueError(f"--html requires a results file, but {args.path} is a directory.")
    if args.video_root and not args.html:
        raise ValueError("--video-root has no effect without --html.")
    if args.video_root and not Path(args.video_root).is_dir():
        raise ValueError(f"--video-root must be a directory, got {args.video_root!r}.")


def run_needles_command(args: Namespace) -> None:
    from ..evaluation.needle_suite import build_needle_suite

    counts = args.num_videos, args.num_frames, args.questions_per_video
    questions = build_needle_suite(args.photos, args.output, *counts, seed=args.seed, overwrite=args.overwrite)
    print(f"Wrote {len(questions)} questions to {Path(args.output, 'questions.jsonl')}")
