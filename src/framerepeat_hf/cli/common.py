"""Construction of the library's objects from parsed arguments."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from ..data.loading import load_questions
from ..data.questions import QuestionSet, list_input_files, validate_questions
from ..evaluation.tables import format_exclusion_lists
from ..utils.storage import get_default_cache_directory

if TYPE_CHECKING:
    from ..processing import FrameRepeatProcessor
    from ..revisor.settings import RevisorSettings
    from ..strategies import Strategy

logger = logging.getLogger(__name__)

# The parameters of `load_questions`. "fields" is also a common word, so it counts only as `fields` or fields=.
FLAGS_BY_PARAMETER_PATTERN = {
    r"fields=(\{[^{}]*\}|\.\.\.)?|(?<=`)fields(?=`)": "--field FIELD=COLUMN",
    r"index_base": "--index-base",
    r"video_root": "--video-root",
    r"skip_invalid(=True)?": "--skip-invalid",
    r"subtitles=True": "--subtitles",
}


def replace_parameters_with_flags(message: str) -> str:
    """Replace parameter names in an error `message` with their flags, except inside paths and quoted values."""
    for pattern, flag in FLAGS_BY_PARAMETER_PATTERN.items():
        message = re.sub(rf"`?(?<![\w/'-])(?:{pattern})(?![\w/']|\.\w)`?", flag, message)
    return message


def get_provided_flags(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of the flags in `names` that are not None."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def get_dataclass_flags(args: Namespace, settings_class: type) -> dict[str, Any]:
    return get_provided_flags(args, (field.name for field in fields(settings_class)))


def read_questions(args: Namespace, files: list[str], limit: int | None = None) -> QuestionSet:
    """Load the first `limit` questions of `files` as the flags specify, and validate that their videos exist."""
    load_kwargs = get_provided_flags(args, ("skip_missing", "skip_invalid", "index_base", "subtitles"))
    try:
        questions = load_questions(files, args.video_root, fields=dict(args.field), **load_kwargs)
    except ValueError as error:
        raise ValueError(replace_parameters_with_flags(str(error))) from error
    if getattr(args, "transcribe", False):
        questions[:] = [replace(question, subtitles=question.subtitles or "transcribe") for question in questions]
    args.output_manager.add_inputs(list_input_files(questions))
    validate_questions(questions[:limit])
    if args.command != "eval":  # its report includes these lists
        for text in format_exclusion_lists(questions.unusable, questions.missing, questions.num_skipped):
            logger.warning("Skipping %s", text)
    return questions[:limit]


def get_cache_dir(args: Namespace) -> str:
    return getattr(args, "cache_dir", None) or str(get_default_cache_directory().expanduser())


def get_scorer_kwargs(args: Namespace) -> dict[str, Any]:
    scorer_kwargs = get_provided_flags(args, ("scorer_device", "scorer_dtype")) | {"cache_dir": get_cache_dir(args)}
    if args.device and not args.model:
        scorer_kwargs.setdefault("scorer_device", args.device)
    return scorer_kwargs


def load_processor(args: Namespace, strategies: Sequence["Strategy"] = ()) -> "FrameRepeatProcessor":
    """Load the processor for `strategies`, or else for the strategy that the flags imply."""
    from ..evaluation.scorer_identity import set_scorer_device
    from ..processing import FrameRepeatProcessor
    from ..strategies import ProcessorConfig
    from ..strategies.base import validate_settings_are_used

    flags = get_dataclass_flags(args, ProcessorConfig)
    flags.pop("strategy", None)
    if strategies:
        strategy_settings = ProcessorConfig(**flags).strategy_settings
        if any(strategy.requires_generation and strategy.scorer for strategy in strategies):
            strategy_settings.pop("num_candidates", None)  # REVISOR's scorer proposes segments from the candidates
        validate_settings_are_used(strategy_settings, strategies)
    # Without an explicit strategy, the flags also select the strategy and its scorer.
    load_kwargs = {} if strategies else flags
    processor = FrameRepeatProcessor.from_pretrained(args.model, scorer=getattr(args, "scorer", None), **load_kwargs)
    processor = FrameRepeatProcessor.wrap(processor, **get_scorer_kwargs(args))
    processor.settings = replace(processor.settings, **flags)
    set_scorer_device(processor, strategies or [processor.strategy], args.device)
    return processor


def build_revisor_settings(args: Namespace) -> "RevisorSettings":
    from ..revisor.settings import RevisorSettings

    trace_kwargs = {"max_trace_tokens": args.max_new_tokens} if args.max_new_tokens else {}
    return RevisorSettings(**get_dataclass_flags(args, RevisorSettings), **trace_kwargs, sparse_frames=args.num_frames)
