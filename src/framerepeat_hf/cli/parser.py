"""Argument parsing for all commands."""

import argparse
from typing import Any, NoReturn

from .. import __version__
from .config import convert_to_flags, expand_home, expand_path_arguments

STRATEGY_HELP = (
    "[ACTION][:SCORER][@k=N][@strength=S]. Actions: auto (the default), none, repeat, bottom, only, emphasis, "
    "soft-emphasis, select, select-repeat, select-emphasis, select-soft-emphasis, revisor, reflect. "
    "A scorer alone means repeat. eval also has the scorers gain and annotated"
)
SCORER_HELP = "pretrained (default), siglip, clip, probe, random or a checkpoint"
MIN_SCORE_HELP = "the lowest cosine similarity that is a match; -1 always lists moments"
DTYPES = ["auto", "float32", "bfloat16", "float16"]


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def parse_count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_text(text: str) -> str:
    """Reject an argument that is not valid in the locale's encoding, which Python decodes to lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid UTF-8") from None
    return text


def parse_field_mapping(text: str) -> tuple[str, str]:
    field, _, column = (part.strip() for part in text.partition("="))
    if not field or not column:
        raise argparse.ArgumentTypeError(f"expected FIELD=COLUMN, such as video=clip, got {text!r}")
    return field, column


def _add_model_arguments(parser: CommandParser, required: bool = True) -> None:
    parser.add_argument("--model", required=required, metavar="ID", help="a Qwen-VL or SmolVLM2 model")
    parser.add_argument("--dtype", default="auto", choices=DTYPES)
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:1 or mps (default: the accelerator)")


def _add_sampling_arguments(parser: CommandParser, default: str = "the processor's") -> None:
    parser.add_argument("--num-frames", type=parse_count, metavar="N", help=f"frames to sample (default: {default})")
    parser.add_argument("--max-pixels", type=parse_count, metavar="N", help="maximum pixels per frame")


def _add_planning_arguments(parser: CommandParser) -> None:
    parser.add_argument("--scorer", metavar="S", help=SCORER_HELP)
    parser.add_argument("--scorer-device", metavar="D", help="the scorer's device (default: --device)")
    parser.add_argument("--scorer-dtype", choices=DTYPES, help="the scorer's dtype")
    parser.add_argument("--cache-dir", metavar="DIR", help="the feature cache (default: $HF_HOME/framerepeat)")
    parser.add_argument("--num-repeats", type=int, metavar="K", help="frames to repeat (default: N/16)")
    parser.add_argument("--repeat-unit", choices=["frame", "pair"], help="repeat frames (default) or Qwen's pairs")
    parser.add_argument("--num-candidates", type=parse_count, metavar="M", help="select frames from M candidates")
    parser.add_argument("--min-gap", type=int, metavar="N", help="keep repeats more than N frames apart")
    parser.add_argument("--keyframes", action="store_true", default=None, help="sample at nearby keyframes")


def _add_generation_arguments(parser: CommandParser) -> None:
    parser.add_argument("--transcribe", action="store_true", help="use Whisper's transcript as subtitles")
    parser.add_argument("--think", action="store_true", help="reason before answering")
    parser.add_argument("--max-new-tokens", type=parse_count, metavar="N", help="maximum tokens per completion")
    group = parser.add_argument_group("REVISOR")
    group.add_argument("--dense-frames", type=parse_count, metavar="N", help="maximum frames to review")
    group.add_argument("--max-segments", type=parse_count, metavar="N", help="segments per round (default: 1)")
    group.add_argument("--max-rounds", type=parse_count, metavar="N", help="review rounds (default: 1)")
    group.add_argument("--max-video-tokens", type=parse_count, metavar="N", help="budget per pass (default: 8192)")
    group.add_argument("--min-segment-seconds", type=float, metavar="S", help="minimum segment duration (default: 2)")
    for flag, name, help_text in [
        ("--no-timestamps", "draw_timestamps", "do not draw timestamps on the frames"),
        ("--no-context", "keep_context", "omit the first pass's frames from the second pass, as in the paper"),
    ]:
        group.add_argument(flag, dest=name, action="store_false", default=None, help=help_text)


def _add_video_arguments(parser: CommandParser, question_nargs: str | int) -> None:
    is_ask = question_nargs == "+"
    parser.add_argument("video", help="a file or URL" + "; with --output, a question file" * is_ask)
    # With nargs="*", Python before 3.12.7 rejects a question that follows a flag.
    parser.add_argument("questions", nargs=question_nargs, type=parse_text, metavar="question").required = not is_ask
    options_help = "answer choices; pass once, or once per question"
    parser.add_argument("--options", nargs="+", type=parse_text, action="append", metavar="TEXT", help=options_help)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", metavar="PNG", help="save a plot to this path")
    _add_sampling_arguments(parser)


def _add_loading_arguments(parser: CommandParser) -> None:
    parser.add_argument("--video-root", metavar="DIR", help="base of video paths (default: the questions' directory)")
    parser.add_argument(
        "--field", type=parse_field_mapping, action="append", default=[], metavar="FIELD=COLUMN", help="map a column"
    )
    parser.add_argument("--index-base", type=int, choices=[0, 1], help="read answers as indices with this base")
    parser.add_argument("--subtitles", action="store_true", help="add subtitles to Video-MME's questions")
    parser.add_argument("--limit", type=parse_count, metavar="N", help="use the first N questions only")


def _add_dataset_arguments(parser: CommandParser) -> None:
    parser.add_argument("questions", nargs="*", metavar="QUESTIONS", help="question files, in any supported format")
    parser.add_argument("--config", metavar="YAML", help="a file of these flags; the command line overrides it")
    _add_loading_arguments(parser)
    parser.add_argument("--skip-missing", action="store_true", help="skip the questions whose video is missing")
    parser.add_argument("--skip-invalid", action="store_true", help="list and skip invalid rows")
    failure_help = "maximum fraction of videos that may fail to decode (default: 0.05)"
    parser.add_argument("--max-failure-rate", type=float, metavar="R", help=failure_help)
    _add_model_arguments(parser)


def _add_gain_arguments(parser: CommandParser) -> None:
    _add_dataset_arguments(parser)
    _add_sampling_arguments(parser, "128")
    methods = ["local", "exact", "gradient", "annotated"]
    parser.add_argument("--gain-method", "--method", choices=methods, help="default: local")
    parser.add_argument("--repeat-unit", choices=["frame", "pair"])
    parser.add_argument("--cache-dir", metavar="DIR", help="gain and feature cache (default: $HF_HOME/framerepeat)")
    parser.add_argument("--scorer", metavar="S", help="the initial scorer or checkpoint (default: pretrained)")
    parser.add_argument("--encoder", metavar="ID", help="default: SigLIP 2, or CLIP L/14 for the attention head")
    parser.add_argument("--text-encoder", metavar="ID", help="a text model, for an image-only encoder")
    parser.add_argument("--prior", choices=("question", "options", "moment"), help="the similarity prior's text")
    head_help = "default: correction, or the paper's attention if --encoder, --text-encoder or --prior is set"
    parser.add_argument("--head", choices=("attention", "correction"), help=head_help)
    parser.add_argument("--encoder-dtype", choices=DTYPES, help="default: auto, or float32 for the attention head")


def _add_training_arguments(parser: CommandParser, arguments_class_name: str) -> None:
    parser.add_argument("--output-dir", "--output", required=True, metavar="DIR", help="also writes DIR-checkpoints")
    parser.add_argument("--eval-questions", nargs="+", metavar="FILE")
    parser.epilog = f"Every field of {arguments_class_name} is also a flag, such as --learning-rate 1e-4."
    parser.set_defaults(accepts_trainer_flags=True)


def build_parser() -> CommandParser:
    parser = CommandParser(prog="framerepeat", description="Repeat the frames that matter to a video language model.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, handler: str, help_text: str) -> CommandParser:
        subparser = subparsers.add_parser(name, help=help_text, description=f"{help_text[0].upper()}{help_text[1:]}.")
        subparser.set_defaults(handler=handler, accepts_trainer_flags=False)
        if name not in ("label", "search"):  # which only add to a cache
            overwrite_help = "do not resume, and replace existing outputs unless they are inputs"
            subparser.add_argument("--overwrite", action="store_true", help=overwrite_help)
        return subparser

    command = add_command("ask", "ask:run_ask_command", "answer questions about a video, or a question file")
    _add_video_arguments(command, "+")
    command.add_argument("--output", metavar="TABLE", help="a question file's answers: .csv, .tsv, .jsonl or .parquet")
    _add_loading_arguments(command)
    command.set_defaults(questions=[])
    _add_model_arguments(command)
    _add_planning_arguments(command)
    group = command.add_mutually_exclusive_group()
    group.add_argument("--strategy", help=STRATEGY_HELP)
    group.add_argument("--revisor", action="store_true", help="review a segment, which --scorer proposes if set")
    command.add_argument("--greedy", action="store_true", help="decode greedily, overriding the generation config")
    _add_generation_arguments(command)

    command = add_command("score", "score:run_score_command", "find the segments that are relevant to a question")
    command.add_argument("--strategy", help=STRATEGY_HELP)
    _add_video_arguments(command, 1)
    _add_model_arguments(command, required=False)
    _add_planning_arguments(command)
    command.add_argument("--min-score", type=float, metavar="S", help=MIN_SCORE_HELP)

    command = add_command("search", "search:run_search_command", "find the moments of many videos that match a text")
    command.add_argument("videos", nargs="+", metavar="VIDEO_OR_DIRECTORY", help="files, URLs or directories")
    command.add_argument("query", type=parse_text, metavar="QUERY", help="a description of what is visible")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--top-k", type=parse_count, metavar="K", help="maximum moments (default: 10)")
    command.add_argument("--fps", type=float, help="the sampling rate (default: 0.25, higher for short videos)")
    command.add_argument("--min-score", type=float, metavar="S", help=MIN_SCORE_HELP)
    command.add_argument("--scorer", metavar="S", help="siglip (default) or clip, optionally with :ENCODER")
    command.add_argument("--scorer-device", "--device", metavar="D", help="default: the accelerator")
    command.add_argument("--scorer-dtype", choices=DTYPES, help="the scorer's dtype")
    command.add_argument("--cache-dir", metavar="DIR", help="the feature index (default: $HF_HOME/framerepeat)")

    command = add_command("analyze", "ask:run_analyze_command", "plot the key frame's attention and each frame's gain")
    _add_video_arguments(command, 1)
    _add_model_arguments(command)
    command.add_argument("--answer", help="the correct answer (default: the model's answer)")
    command.add_argument("--frame", type=int, metavar="I", help="the key frame's index (default: the highest gain)")
    command.add_argument("--gain-method", "--method", choices=["exact", "local", "gradient"], default="exact")
    command.add_argument("--max-new-tokens", type=parse_count, default=256, metavar="N")

    command = add_command("eval", "evaluate:run_eval_command", "compare strategies on a question file")
    _add_dataset_arguments(command)
    command.add_argument("--strategies", nargs="+", metavar="S", help=STRATEGY_HELP)
    command.add_argument("--k", nargs="+", type=parse_count, default=[], help="run each strategy with each k")
    command.add_argument("--output", required=True, metavar="JSONL", help="the results file; a second run resumes")
    command.add_argument("--plot", metavar="PNG", help="default: --output with the suffix .png")
    _add_sampling_arguments(command)
    _add_planning_arguments(command)
    _add_generation_arguments(command)

    command = add_command("report", "evaluate:run_report_command", "print a results file, or plot a training run")
    command.add_argument("path", help="a results file, or a run's checkpoint directory")
    command.add_argument("--group", metavar="NAME=VALUE", help="report only the questions of one group")
    command.add_argument("--plot", metavar="PNG")
    command.add_argument("--html", metavar="HTML", help="write a page with each question's frames and answers")
    command.add_argument("--video-root", metavar="DIR", help="for --html: the directory of videos that have moved")
    command.add_argument("--json", action="store_true")

    command = add_command("needles", "evaluate:run_needles_command", "build questions with known evidence frames")
    command.add_argument("photos", help="a directory with one subdirectory of photos for each class")
    command.add_argument("--output", required=True, metavar="DIR")
    for flag, default in [("--num-videos", 40), ("--num-frames", 16), ("--questions-per-video", 8)]:
        command.add_argument(flag, type=parse_count, default=default, metavar="N", help=f"default: {default}")
    command.add_argument("--seed", type=int, default=0)

    command = add_command("filter", "train:run_filter_command", "keep the questions with correct and wrong samples")
    _add_dataset_arguments(command)
    _add_sampling_arguments(command, "128")
    command.add_argument("--output", required=True, metavar="JSONL")
    command.add_argument("--num-samples", type=parse_count, default=5, metavar="N", help="default: 5")
    command.add_argument("--temperature", type=float, default=1.0)
    command.add_argument("--seed", type=int, default=0)

    _add_gain_arguments(add_command("label", "train:run_label_command", "measure and cache repeat gains"))

    command = add_command("train", "train:run_train_command", "train a scorer with Add-One-In")
    _add_gain_arguments(command)
    command.add_argument("--card-notes", default="", metavar="TEXT", help="a paragraph for the model card")
    _add_training_arguments(command, "FrameRepeatTrainingArguments")

    command = add_command("train-revisor", "train:run_train_revisor_command", "train a model for REVISOR with GRPO")
    _add_dataset_arguments(command)
    command.add_argument("--lora-rank", type=parse_count, metavar="R", help="use LoRA instead of full fine-tuning")
    _add_training_arguments(command, "RevisorConfig")
    return parser


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse `argv` and its config file. The flags for the training arguments stay unparsed, in `trainer_flags`."""
    config_parser = CommandParser(prog="framerepeat", add_help=False)
    config_parser.add_argument("--config")
    parser, command, flags = build_parser(), argv[:1], argv[1:]
    config, trainer_flags = {}, []
    if config_path := config_parser.parse_known_args(argv)[0].config:
        from .yaml_config import load_yaml_config

        config = load_yaml_config(expand_home(config_path))
        # The repeated --config terminates a list of values, which would otherwise consume the question files.
        flags.insert(0, f"--config={config_path}")
    files = config.pop("questions", None) or []
    if config:
        # The training arguments bypass this parser, which would parse their values as question files.
        unknown_flags = set(parser.parse_known_args([*command, "-", *convert_to_flags(config), *flags])[1])
        names = [name for name, value in config.items() if set(convert_to_flags({name: value})[:1]) & unknown_flags]
        trainer_flags = convert_to_flags({name: config.pop(name) for name in names})
    args, remaining_flags = parser.parse_known_args([*command, *convert_to_flags(config), *flags])
    args.trainer_flags = [*trainer_flags, *remaining_flags]
    if args.trainer_flags and not args.accepts_trainer_flags:
        parser.error(f"unrecognized arguments: {' '.join(args.trainer_flags)}")
    if hasattr(args, "config"):
        args.questions = args.questions or [str(file) for file in (files if isinstance(files, list) else [files])]
        if not args.questions:
            parser.error("QUESTIONS is required, on the command line or as `questions` in --config")
    expand_path_arguments(args)
    return args
