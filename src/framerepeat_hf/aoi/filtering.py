"""The paper's data filter: keep the questions whose sampled answers are both correct and incorrect."""

import os
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoProcessor, PreTrainedModel, ProcessorMixin

from ..data.questions import Question, hash_questions, list_input_files, save_questions
from ..generation import CachedModelRunner
from ..generation.decoding import MAX_CHOICE_TOKENS, TokenSampler
from ..generation.fingerprints import get_model_identity
from ..generation.loading import Device, load_model
from ..models import get_model_adapter
from ..plan import Plan
from ..runs.outputs import OVERWRITE_HINT, OutputManager, is_empty
from ..runs.run_log import RunLog
from ..runs.runner import (
    DecodeFailureTracker,
    VideoFingerprints,
    iterate_video_groups,
    redact_questions,
    run_on_main_process,
    start_run,
)
from ..utils.runtime import get_distributed_state
from ..utils.storage import hash_values, list_model_files
from .arguments import GainSettings
from .gains import format_prompt_text
from .samples import open_video_request, validate_training_questions


def filter_questions(
    model: PreTrainedModel | str,
    questions: Sequence[Question],
    output: str | Path,
    settings: GainSettings,
    num_samples: int = 5,
    temperature: float = 1.0,
    seed: int = 0,
    processor: ProcessorMixin | None = None,
    *,
    device: Device = None,
    overwrite: bool = False,
) -> list[Question]:
    """Sample `num_samples` answers per question, and write the questions with mixed results to `output`.

    The answers are logged to `<output stem>.answers.jsonl`, from which an interrupted run resumes unless
    `overwrite` is set. `device` applies if `model` is a name.
    """
    if num_samples < 2 or temperature <= 0:
        raise ValueError(f"Expected num_samples >= 2 and temperature > 0, got {num_samples=}, {temperature=}.")
    if Path(output).suffix != ".jsonl":
        raise ValueError(f"output must be a JSON Lines file with the suffix .jsonl, got {str(output)!r}.")
    validate_training_questions(questions)
    output, model = os.path.expanduser(output), os.path.expanduser(model) if isinstance(model, str) else model
    name = model if isinstance(model, str) else model.name_or_path
    log, videos = RunLog(Path(output).with_suffix(".answers.jsonl")), VideoFingerprints(questions)
    with OutputManager("filter", [*list_input_files(questions), *list_model_files(name)], overwrite) as outputs:
        outputs.reserve_path(output)
        outputs.reserve_path(log.path, log.has_header)
        processor = processor or AutoProcessor.from_pretrained(name)

        def open_run_log() -> set[str]:
            if not (overwrite or log.has_header() or is_empty(Path(output))):
                raise ValueError(f"Cannot resume {output=}, because its log {log.path} is missing. {OVERWRITE_HINT}")
            header = get_model_identity(model, get_model_adapter(processor), settings.backbone_dtype, device)
            header |= {"questions": hash_questions(redact_questions(questions)), "num_frames": settings.num_frames}
            header |= {"max_pixels": settings.max_pixels, "num_samples": num_samples, "temperature": temperature}
            completed_ids = start_run(log, header | {"seed": seed}, videos, overwrite=overwrite)
            if overwrite and Path(output).exists():
                outputs.get_manifest(output).write()  # Lets an interrupted run resume without `overwrite`.
            return completed_ids

        def is_completed(question: Question) -> bool:
            return question.id in completed_ids

        def load_plan(question: Question) -> Plan:
            return open_video_request(processor, settings, question, videos.open_video(question)).plan()

        completed_ids = run_on_main_process(open_run_log)
        if not all(map(is_completed, questions)):
            loaded_model = load_model(name, settings.backbone_dtype, device) if isinstance(model, str) else model
            backbone = CachedModelRunner(loaded_model, processor)
            failures = DecodeFailureTracker(questions, settings.max_failure_rate)
            for group, plan in iterate_video_groups(questions, is_completed, load_plan, failures, "Filtering"):
                for question in group:
                    sampler = TokenSampler(backbone, temperature, seed=int(hash_values(seed, question.id)[:8], 16))
                    answers = _sample_answers(sampler, plan, question, num_samples)
                    row = {"id": question.id, "answers": answers, "right": sum(map(question.is_correct, answers))}
                    log.append_rows([row | {"fingerprint": videos.get_fingerprint(question)}])
        mixed_ids = {
            question_id for question_id, row in log.read_entries()[1].items() if 0 < row["right"] < num_samples
        }
        selected = [question for question in questions if question.id in mixed_ids]
        if get_distributed_state().is_main_process:
            with outputs.record_write(output):
                save_questions(selected, output)
    return selected


def _sample_answers(sampler: TokenSampler, plan: Plan, question: Question, count: int) -> list[str | None]:
    builder = sampler.backbone.prompt_builder
    prompt = builder.build_question_prompt(plan, format_prompt_text(question), bool(question.options))
    completions = sampler.sample_completions(prompt, count, MAX_CHOICE_TOKENS)
    return [completion.parse_answer(question.options, direct=True) for completion in completions]
