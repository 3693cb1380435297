"""The `ask` and `analyze` commands, which answer questions about one video or from a question file."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..data.answer_labels import read_answer, read_options
from ..data.question_table import QuestionTable, load_question_table
from ..data.questions import Question
from ..data.subtitle_files import TRANSCRIBE
from ..data.table_writer import validate_output_suffix
from ..data.tables import TABLE_SUFFIXES
from ..query.option_lists import LETTERS
from ..video import VideoSource, open_video
from .common import (
    build_revisor_settings,
    get_cache_dir,
    get_provided_flags,
    load_processor,
    replace_parameters_with_flags,
)
from .config import expand_home
from .output_paths import get_plot_paths, save_plot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..session import Answer, VideoSession
    from ..strategies import Strategy

JSON_ANSWER_FIELDS = ("answer", "reply", "cut_off", "repeated_timestamps", "added_timestamps", "timestamps")
JSON_REVISOR_FIELDS = ("segment", "segments", "traces", "constrained")
VIDEO_ONLY_FLAGS = ("options", "json", "plot")
TABLE_ONLY_FLAGS = ("video_root", "field", "index_base", "subtitles", "limit")


def load_inputs(args: Namespace) -> tuple[VideoSource, list[Question]]:
    """Open the video and build the questions, so that invalid input fails before a model loads."""
    options = [read_options(texts) for texts in args.options or ()] or [[]]
    if len(options) not in (1, len(args.questions)):
        raise ValueError(f"Expected --options once or once per question ({len(args.questions)}), got {len(options)}.")
    if not all(text.strip() for text in args.questions):
        raise ValueError(f"A question must not be empty, got questions={args.questions}.")
    options *= len(args.questions) // len(options)
    return open_video(args.video), [Question(args.video, *pair) for pair in zip(args.questions, options, strict=True)]


def _parse_strategy_flags(args: Namespace) -> "Strategy | None":
    from ..strategies import Strategy
    from ..strategies.revisor import RevisorStrategy

    if args.revisor:
        strategy: Strategy = RevisorStrategy(args.scorer, k=args.num_repeats)
        args.num_repeats = None
    elif args.strategy:
        strategy = Strategy.parse(args.strategy)
    else:
        return None
    strategy.validate_no_oracle()
    return strategy


def run_ask_command(args: Namespace) -> None:
    if args.output is not None:
        _reject_flags(args, VIDEO_ONLY_FLAGS, "applies to a single video, and cannot be combined with --output")
        _answer_question_files(args)
    elif args.questions:
        _reject_flags(args, TABLE_ONLY_FLAGS, "requires a question file and --output")
        _answer_video_questions(args)
    else:
        raise ValueError("Expected a question after the video, or --output with a question file.")


def _reject_flags(args: Namespace, names: Sequence[str], reason: str) -> None:
    for name, value in get_provided_flags(args, names).items():
        if value is not False and value != []:
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _load_table(args: Namespace) -> QuestionTable:
    if not (args.video.lower().endswith(TABLE_SUFFIXES) or os.path.isdir(args.video)):
        raise ValueError(f"--output requires a question file ({', '.join(TABLE_SUFFIXES)}), got {args.video!r}.")
    paths = [args.video, *map(expand_home, args.questions)]
    try:
        return load_question_table(
            paths, args.video_root, dict(args.field), args.index_base, args.subtitles, args.limit
        )
    except ValueError as error:
        raise ValueError(replace_parameters_with_flags(str(error))) from error


def _answer_question_files(args: Namespace) -> None:
    validate_output_suffix(Path(args.output))
    table = _load_table(args)
    if args.transcribe:
        table.set_default_subtitles(TRANSCRIBE)
    from ..evaluation.batch_answers import answer_questions
    from ..utils.runtime import get_distributed_state

    strategy = _parse_strategy_flags(args)
    flag_names = ("num_frames", "max_pixels", "think", "max_new_tokens", "dtype", "device", "overwrite")
    rows = answer_questions(
        args.model,
        table,
        args.output,
        processor=load_processor(args, [strategy] if strategy else ()),
        strategy=strategy,
        revisor=build_revisor_settings(args),
        cache_dir=get_cache_dir(args),
        **get_provided_flags(args, flag_names),
    )
    if get_distributed_state().is_main_process:
        print(f"Wrote {len(rows):,} rows to {args.output}")


def _answer_video_questions(args: Namespace) -> None:
    source, questions = load_inputs(args)
    from ..generation.loading import load_model
    from ..session import VideoSession

    strategy = _parse_strategy_flags(args)
    processor, settings = load_processor(args, [strategy] if strategy else ()), build_revisor_settings(args)
    strategy = strategy or processor.strategy
    model = load_model(args.model, args.dtype, args.device)
    sampling_kwargs = {"max_pixels": args.max_pixels, "subtitles": TRANSCRIBE if args.transcribe else None}
    session = VideoSession(model, processor, source, args.num_frames, settings, **sampling_kwargs)
    records = []
    for index, answer in enumerate(_generate_answers(session, questions, strategy, args)):
        records.append(_build_json_record(questions[index], answer))
        if args.plot and (figure := _plot_answer(source, questions[index], answer)):
            save_plot(args, figure, get_plot_paths(args)[index])
    if args.json:
        print(json.dumps(records if len(records) > 1 else records[0], ensure_ascii=False))


def _generate_answers(
    session: "VideoSession", questions: Sequence[Question], strategy: "Strategy", args: Namespace
) -> Iterator["Answer"]:
    """Yield and print each answer. Completions are streamed to a terminal, and otherwise generated in batches."""
    from transformers import TextStreamer

    kwargs = {"think": args.think, "max_new_tokens": args.max_new_tokens, "greedy": args.greedy}
    has_reasoning = args.think or strategy.requires_generation
    is_single_letter = not has_reasoning and any(question.options for question in questions)
    is_streaming = sys.stdout.isatty() and not args.json and not is_single_letter
    answers = [] if is_streaming else session.ask_many([(question, strategy) for question in questions], **kwargs)
    if args.json:
        yield from answers
        return
    for index, question in enumerate(questions):
        if len(questions) > 1:
            print(question.question, flush=True)
        if is_streaming:
            print("" if has_reasoning else "Answer: ", end="", flush=True)
            streamer = TextStreamer(session.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
            answer = session.ask(question.question, question.options, strategy, **kwargs, streamer=streamer)
        else:
            answer = answers[index]
            if has_reasoning or answer.answer is None:
                print(answer.reply)
        if has_reasoning or not is_streaming:
            print(_format_answer(question, answer))
        print(_format_details(answer), flush=True)
        yield answer


def _plot_answer(source: VideoSource, question: Question, answer: "Answer") -> "Figure | None":
    from ..visualization.plans import plot_review

    if answer.plan:
        return answer.plan.plot()
    if result := answer.revisor:
        frame_indices = source.get_frame_indices_at(np.array(result.review_timestamps or [0.0])).tolist()
        video = source.read(frame_indices, source.limit_shorter_side(240)).take(range(len(result.review_timestamps)))
        return plot_review(video, result.sparse_timestamps, result.segments, question.question)
    return None


def _build_json_record(question: Question, answer: "Answer") -> dict[str, object]:
    record = {"question": question.question} | {name: getattr(answer, name) for name in JSON_ANSWER_FIELDS}
    if answer.plan:
        record["reason"] = answer.plan.reason
    if answer.revisor:
        record |= {name: getattr(answer.revisor, name) for name in JSON_REVISOR_FIELDS}
    return record


def _format_answer(question: Question, answer: "Answer") -> str:
    if answer.answer and question.options:
        return f"Answer: {answer.answer}. {question.options[LETTERS.index(answer.answer)]}"
    return f"Answer: {answer.answer or '(none could be parsed from the completion)'}"


def _format_details(answer: "Answer") -> str:
    lines = []
    if answer.cut_off:
        lines.append("Cut off: the completion reached its token limit. Raise --max-new-tokens, or lower --num-frames.")
    if answer.plan:
        lines.append(f"Shown: {answer.plan.reason}")
        if timestamps := answer.added_timestamps or answer.repeated_timestamps:
            label = "Added" if answer.added_timestamps else "Repeated"
            lines.append(f"{label}: {', '.join(f'{time:.1f} s' for time in timestamps)}")
    if result := answer.revisor:
        segments = ", ".join(f"{start:.1f}-{end:.1f} s" for start, end in result.segments) or "nothing"
        suffix = f" (decoded under constraints: {', '.join(result.constrained)})" if result.constrained else ""
        lines.append(f"Watched again: {segments}{suffix}")
    return "\n".join(lines)


def run_analyze_command(args: Namespace) -> None:
    source, (question,) = load_inputs(args)
    answer = read_answer(args.answer, question.options) if args.answer and question.options else args.answer
    from ..evaluation.analysis import analyze_question
    from ..evaluation.plots import plot_analysis
    from ..generation.loading import load_model
    from ..session import VideoSession

    processor = load_processor(args)
    model = load_model(args.model, args.dtype, args.device)
    session = VideoSession(model, processor, source, args.num_frames, max_pixels=args.max_pixels)
    analysis = analyze_question(session, question, answer, args.frame, args.gain_method, args.max_new_tokens)
    (plot_path,) = get_plot_paths(args)
    save_plot(args, plot_analysis(analysis), plot_path)
    frame_index = analysis.key_frame
    summary = f"{frame_index} at {analysis.timestamps[frame_index]:.1f} s, gain {analysis.gains[frame_index]:+.3f}"
    print(json.dumps(vars(analysis), ensure_ascii=False) if args.json else f"Key frame: {summary}. Wrote {plot_path}")
