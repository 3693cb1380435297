"""Evaluation of several strategies on the same questions."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched, product
from pathlib import Path

from transformers import PreTrainedModel, ProcessorMixin

from ..data.loading import QuestionSource, load_questions
from ..data.questions import Question, hash_questions, list_input_files, validate_questions
from ..data.video_keys import validate_revisor_keys
from ..generation import CachedModelRunner
from ..generation.fingerprints import get_model_identity
from ..generation.loading import Device, load_model
from ..processing import FrameRepeatProcessor
from ..revisor.settings import RevisorSettings
from ..runs.outputs import OutputManager
from ..runs.run_log import RunLog
from ..runs.runner import (
    DEFAULT_MAX_FAILURE_RATE,
    DecodeFailureTracker,
    VideoFingerprints,
    iterate_video_groups,
    redact_questions,
    run_on_main_process,
    start_run,
)
from ..strategies import Strategy
from ..utils.caches import DiskCache
from ..utils.storage import hash_values, list_model_files
from ..video.frames import VideoError
from .frame_list_record import build_frame_list_record
from .metrics import Summary, summarize
from .rows import build_result_row
from .run_setup import QUESTIONS_PER_BATCH, SessionFactory, get_custom_strategy_identities, validate_code_is_identified
from .scorer_identity import get_scorer_identity, get_used_scorers, list_scorer_files, set_scorer_device


def evaluate(
    model: PreTrainedModel | str,
    questions: QuestionSource,
    strategies: Sequence[str],
    output: str | Path,
    *,
    processor: ProcessorMixin | None = None,
    k: Sequence[int] = (),
    num_frames: int | None = None,
    max_pixels: int | None = None,
    think: bool = False,
    max_new_tokens: int | None = None,
    revisor: RevisorSettings | None = None,
    dtype: str = "auto",
    cache_dir: str | Path | None = None,
    max_failure_rate: float = DEFAULT_MAX_FAILURE_RATE,
    device: Device = None,
    overwrite: bool = False,
) -> Summary:
    """Answer every question with every strategy by greedy decoding, and compare each strategy with "none".

    An open question is scored by ROUGE-L and by the log-probability of its reference answer.

    One row per question is appended to `output`, and repeating the call resumes the run. Resuming raises an error if
    `output` is not a results file, if the weights, scorers, videos, questions or settings differ, or if a custom
    scorer or strategy has no `fingerprint` attribute.

    Args:
        model: a VLM, or its name or path.
        questions: any input or result of `load_questions`.
        strategies: names such as "auto", "random", a checkpoint, "emphasis:probe" or "revisor".
        output: the results file.
        processor: the model's processor. A `FrameRepeatProcessor` also provides the default scorer and settings.
        k: the numbers of frames to repeat. Each strategy runs once for each value.
        num_frames: the frame budget per video. Defaults to the processor's.
        max_pixels: the maximum number of pixels per frame.
        think: let the model reason before it answers.
        max_new_tokens: the maximum number of tokens per completion.
        revisor: the settings of the REVISOR strategies.
        dtype: the dtype of a model that is loaded by name.
        cache_dir: the directory that caches the features of videos and image files between runs.
        max_failure_rate: the maximum fraction of videos that may fail to decode.
        device: the device of a model that is loaded by name, and of scorers without an explicit device.
        overwrite: replace `output` instead of resuming it, unless it is an input.
    """
    questions, strategies_by_name = load_questions(questions), expand_strategies(strategies, k)
    parsed_strategies = list(strategies_by_name.values())
    _validate_questions(questions, parsed_strategies)
    uses_revisor = any(strategy.requires_generation for strategy in parsed_strategies)
    model = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else model
    model_name = model if isinstance(model, str) else model.name_or_path
    log, fingerprints = RunLog(output), VideoFingerprints(questions)
    revisor = revisor or RevisorSettings(sparse_frames=num_frames)
    with OutputManager("eval", [*list_input_files(questions), *list_model_files(model_name)], overwrite) as manager:
        manager.reserve_path(log.path, log.has_header)
        processor = processor or FrameRepeatProcessor.from_pretrained(model_name)
        processor = FrameRepeatProcessor.wrap(processor, cache_dir=cache_dir)
        set_scorer_device(processor, parsed_strategies, device)
        scorers = get_used_scorers(processor, parsed_strategies)
        manager.add_inputs(file for scorer in scorers.values() for file in list_scorer_files(scorer))

        def start_evaluation() -> set[str]:
            identities = {name: get_scorer_identity(scorer) for name, scorer in scorers.items()}
            settings = {
                **get_model_identity(model, processor.adapter, dtype, device),
                "questions": hash_questions(redact_questions(questions)),
                "categories": hash_values([(question.groups, question.benchmark) for question in questions]),
                "num_questions": len(questions),
                "strategies": [{"name": name, "spelling": str(value)} for name, value in strategies_by_name.items()],
                "scorers": identities,
                "processor": asdict(processor.settings),
                "num_frames": num_frames,
                "max_pixels": max_pixels,
                "think": think,
                "max_new_tokens": max_new_tokens,
                "revisor": asdict(revisor) if uses_revisor else None,
            }
            if custom_strategies := get_custom_strategy_identities(parsed_strategies):
                settings["custom_strategies"] = custom_strategies
            if not overwrite:
                validate_code_is_identified(log, [*identities.values(), *custom_strategies])
            return start_run(log, settings, fingerprints, questions.skip_summary, overwrite)

        completed_ids = run_on_main_process(start_evaluation)
        if all(question.id in completed_ids for question in questions):
            return summarize(log.path)
        loaded_model = load_model(model_name, dtype, device) if isinstance(model, str) else model
        runner = CachedModelRunner(loaded_model, processor, DiskCache(cache_dir) if cache_dir else None)

        factory = SessionFactory(
            runner, processor, fingerprints, revisor, num_frames, max_pixels, think, max_new_tokens
        )
        failures = DecodeFailureTracker(questions, max_failure_rate)
        for group, session in iterate_video_groups(
            questions, lambda question: question.id in completed_ids, factory.open_session, failures, "Evaluating"
        ):
            try:
                for batch in batched(group, QUESTIONS_PER_BATCH):
                    requests = list(product(batch, parsed_strategies))
                    answers = iter(session.ask_many(requests, think, max_new_tokens, greedy=True))
                    rows = []
                    for question in batch:
                        answers_by_name = {name: next(answers) for name in strategies_by_name}
                        row = build_result_row(question, answers_by_name, think)
                        if not isinstance(question.video, str):
                            row["frame_list"] = build_frame_list_record(
                                question, answers_by_name.values(), session, fingerprints, log.path.parent
                            )
                        rows.append(row | {"fingerprint": fingerprints.get_fingerprint(group[0])})
                    log.append_rows(rows)
            except VideoError as error:
                failures.record_failure(error, group[0])
        return summarize(log.path)


def expand_strategies(names: Sequence[str], k_values: Sequence[int] = ()) -> dict[str, Strategy]:
    """Return the baseline, and each strategy once for each of `k_values` unless it sets or ignores k."""
    strategies: dict[str, Strategy] = {}
    uses_k = False
    for name in map(str.strip, ["none", *names]):
        strategy = Strategy.parse(name)
        if not k_values or not strategy.uses_setting("num_repeats") or vars(strategy)["k"] is not None:
            strategies[name] = strategy
            continue
        uses_k = True
        for k in k_values:
            strategies[f"{name}@k={k}" if len(k_values) > 1 else name] = Strategy.parse(f"{name}@k={k}")
    if k_values and not uses_k:
        raise ValueError(f"k={list(k_values)} has no effect on strategies={list(names)}. Did you mean 'repeat'?")
    return strategies


def _validate_questions(questions: Sequence[Question], strategies: Sequence[Strategy]) -> None:
    for question in questions:
        if not (question.answer or "").strip() and not question.is_grounding:
            raise ValueError(
                f"{question.origin or question.id}: evaluation requires an option, a reference text or a span as "
                f"`answer`, got {question.answer!r}."
            )
    has_spans = any(question.spans for question in questions)
    if not has_spans and any(strategy.scorer == "annotated" for strategy in strategies):
        raise ValueError("scorer='annotated' requires questions with `spans`, but no question has any.")
    if any(strategy.requires_generation for strategy in strategies):
        validate_revisor_keys(questions)
    validate_questions(questions)
