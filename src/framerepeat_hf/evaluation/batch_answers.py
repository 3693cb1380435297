"""Answering a table of questions, as a resumable and distributed run."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin

from ..data.cell_parsers import Row
from ..data.loading import QuestionSource, format_row_error
from ..data.question_table import QuestionTable, load_question_table
from ..data.questions import Question, find_missing_files, list_input_files
from ..data.table_writer import validate_output_suffix
from ..data.video_keys import validate_revisor_keys
from ..generation import CachedModelRunner
from ..generation.fingerprints import get_model_identity
from ..generation.loading import Device, load_model
from ..processing import FrameRepeatProcessor
from ..revisor.settings import RevisorSettings
from ..runs.manifests import get_sidecar_path
from ..runs.outputs import OVERWRITE_HINT, OutputManager, is_empty
from ..runs.run_log import RunLog
from ..runs.runner import VideoFingerprints, iterate_video_batches, run_on_main_process, start_run
from ..session import Answer, VideoSession
from ..strategies import Strategy
from ..utils.caches import DiskCache
from ..utils.redaction import redact_url
from ..utils.storage import list_model_files
from ..utils.validation import validate_count
from ..video import VideoError
from .answer_table import build_answer_cells, write_answer_table
from .run_setup import QUESTIONS_PER_BATCH, SessionFactory, get_custom_strategy_identities, validate_code_is_identified
from .scorer_identity import get_scorer_identity, get_used_scorers, list_scorer_files, set_scorer_device

logger = logging.getLogger(__name__)


def answer_questions(
    model: PreTrainedModel | str | os.PathLike[str],
    questions: QuestionSource | QuestionTable,
    output: str | Path,
    *,
    processor: ProcessorMixin | None = None,
    strategy: str | Strategy | None = None,
    video_root: str | Path | None = None,
    fields: Mapping[str, str] | None = None,
    num_frames: int | None = None,
    max_pixels: int | None = None,
    think: bool = False,
    max_new_tokens: int | None = None,
    revisor: RevisorSettings | None = None,
    dtype: str = "auto",
    device: Device = None,
    cache_dir: str | Path | None = None,
    overwrite: bool = False,
) -> list[Row]:
    """Answer every question by greedy decoding, and write each input row with its answer to `output`.

    Answers are logged to `.<output name>.jsonl`, so repeating the call answers only the rows that are new, edited or
    failed. An invalid row or an unreadable video gets a message in `answer_error`, and does not stop the run.

    Args:
        model: a VLM, or its name or path.
        questions: any input or result of `load_questions`. Rows need no answers or options.
        output: a .csv, .tsv, .jsonl or .parquet file.
        processor: the model's processor. A `FrameRepeatProcessor` also provides the default strategy and scorer.
        strategy: overrides the processor's strategy.
        video_root: the base directory of relative paths. Defaults to the directory of the question file.
        fields: a mapping from field names to column names, such as `{"video": "clip"}`.
        num_frames: the frame budget per video. Defaults to the processor's.
        max_pixels: the maximum number of pixels per frame.
        think: let the model reason before it answers.
        max_new_tokens: the maximum number of tokens per completion.
        revisor: the settings of the REVISOR strategies.
        dtype: the dtype of a model that is loaded by name.
        device: the device of a model that is loaded by name, and of a scorer without an explicit device.
        cache_dir: the directory that caches the features of videos and image files between runs.
        overwrite: discard the logged answers, and replace `output` unless it is an input.

    Returns:
        The rows in input order: the input's columns, then `model_answer`, `model_letter`, `model_completion`,
        `evidence_times`, `evidence_reason` and `answer_error`. If the input has one of these names, all six get a
        suffix such as `_2`.

    Raises:
        ValueError: If every row fails, or if the model, the settings or an answered video changed since the last run.
    """
    output = Path(output).expanduser()
    validate_output_suffix(output)
    for name, value in {"num_frames": num_frames, "max_pixels": max_pixels, "max_new_tokens": max_new_tokens}.items():
        validate_count(name, value, 1)
    if isinstance(questions, QuestionTable) and (video_root or fields):
        raise ValueError("video_root and fields do not apply to a QuestionTable. Pass them to load_question_table.")
    table = questions if isinstance(questions, QuestionTable) else load_question_table(questions, video_root, fields)
    model = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else model
    model_name = model if isinstance(model, str) else model.name_or_path
    log, fingerprints = RunLog(get_sidecar_path(output, "jsonl")), VideoFingerprints(table.questions)
    revisor = revisor or RevisorSettings(sparse_frames=num_frames)
    input_files: list[str | Path] = [*table.files, *list_input_files(table.questions), *list_model_files(model_name)]
    with OutputManager("ask", input_files, overwrite) as manager:
        manager.validate_not_question_file(output, table.paths)
        manager.reserve_path(output)
        manager.reserve_path(log.path, log.has_header)
        processor = processor or FrameRepeatProcessor.from_pretrained(model_name)
        processor = FrameRepeatProcessor.wrap(processor, cache_dir=cache_dir)
        strategy = processor.settings.resolve_strategy(strategy)
        strategy.validate_no_oracle()
        if strategy.requires_generation:
            validate_revisor_keys(table.questions)
        set_scorer_device(processor, [strategy], device)
        scorers = get_used_scorers(processor, [strategy])
        manager.add_inputs(file for scorer in scorers.values() for file in list_scorer_files(scorer))

        def open_run_log() -> set[str]:
            if not (overwrite or log.has_header() or is_empty(output)):
                raise ValueError(f"Cannot resume {output}, because its log {log.path} is missing. {OVERWRITE_HINT}")
            identities = {name: get_scorer_identity(scorer) for name, scorer in scorers.items()}
            custom_strategies = get_custom_strategy_identities([strategy])
            if not overwrite:
                validate_code_is_identified(log, [*identities.values(), *custom_strategies])
            settings = {
                **get_model_identity(model, processor.adapter, dtype, device),
                "strategy": str(strategy),
                "custom_strategies": custom_strategies,
                "scorers": identities,
                "processor": asdict(processor.settings) | {"strategy": None},
                "num_frames": num_frames,
                "max_pixels": max_pixels,
                "think": think,
                "max_new_tokens": max_new_tokens,
                "revisor": asdict(revisor) if strategy.requires_generation else None,
            }
            completed_ids = start_run(log, settings, fingerprints, overwrite=overwrite)
            if overwrite and output.exists():
                manager.get_manifest(output).write()  # Lets an interrupted run resume without `overwrite`.
            return completed_ids

        completed_ids = run_on_main_process(open_run_log)
        errors = run_on_main_process(lambda: _find_missing_file_errors(table.questions))
        skipped_ids = completed_ids | errors.keys()
        if any(question.id not in skipped_ids for question in table.questions):
            loaded_model = load_model(model_name, dtype, device) if isinstance(model, str) else model
            runner = CachedModelRunner(loaded_model, processor, DiskCache(cache_dir) if cache_dir else None)
            factory = SessionFactory(
                runner, processor, fingerprints, revisor, num_frames, max_pixels, think, max_new_tokens
            )
            errors |= _answer_pending_questions(table.questions, skipped_ids, factory, strategy, log)

        def write_output() -> list[Row]:
            answers = log.read_entries()[1]
            if not any(question.id in answers for question in table.questions):
                question = table.questions[0]
                raise ValueError(f"No question could be answered. {question.origin}: {errors[question.id]}")
            with manager.record_write(output):
                return write_answer_table(output, table, answers, errors)

        return run_on_main_process(write_output)


def _find_missing_file_errors(questions: Sequence[Question]) -> dict[str, str]:
    """Return an error message by ID for each question with a missing file, and log their count before the run."""
    missing = find_missing_files(questions)
    errors = {
        question.id: f"{redact_url(file)}: no such file."
        for question in questions
        for file in reversed(question.required_files)
        if file in missing
    }
    if errors:
        logger.warning("Skipping %d rows with missing files, such as %s", len(errors), next(iter(errors.values())))
    return errors


def _answer_pending_questions(
    questions: Sequence[Question], skipped_ids: set[str], factory: SessionFactory, strategy: Strategy, log: RunLog
) -> dict[str, str]:
    """Append the answers of this process's shard to `log`. Return the errors of all processes by question ID."""
    errors: dict[str, str] = {}
    for batch, future in iterate_video_batches(
        questions, lambda question: question.id in skipped_ids, factory.open_session, "Answering", QUESTIONS_PER_BATCH
    ):
        try:
            results = list(_answer_batch(future.result(), batch, factory, strategy))
        except ValueError as error:
            errors |= {question.id: format_row_error(error) for question in batch}
            continue
        rows = []
        for question, result in zip(batch, results, strict=True):
            if isinstance(result, ValueError):
                errors[question.id] = format_row_error(result)
            else:
                row = {"id": question.id, "fingerprint": factory.fingerprints.get_fingerprint(question)}
                rows.append(row | build_answer_cells(question, result, strategy))
        log.append_rows(rows)
    return dict(gather_object(list(errors.items())))


def _answer_batch(
    session: VideoSession, batch: Sequence[Question], factory: SessionFactory, strategy: Strategy
) -> Iterator[Answer | ValueError]:
    """Yield each question's answer, or an error that affects only that question, such as exceeding the context."""
    jobs = [(question, strategy) for question in batch]
    try:
        yield from session.ask_many(jobs, factory.think, factory.max_new_tokens, greedy=True)
    except VideoError:
        raise
    except ValueError as error:
        if len(batch) == 1:
            yield error
        else:
            for question in batch:
                yield from _answer_batch(session, [question], factory, strategy)
