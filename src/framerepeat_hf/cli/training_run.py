"""The output directories of `train` and `train-revisor`: the model, and checkpoints that only the same run resumes."""

import os
import shutil
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.questions import Question, hash_questions
from ..runs.checkpoints import RUN_LOG_NAME, TRAINER_STATE_NAME, list_checkpoints
from ..runs.outputs import OVERWRITE_HINT, OutputManager, is_empty
from ..runs.run_log import RunLog
from ..runs.runner import VideoFingerprints, redact_questions, run_on_main_process, start_run
from ..utils.progress import iterate_batches
from ..utils.runtime import resolve_device
from ..utils.storage import get_file_hash, hash_values, write_directory_atomically
from .parser import CommandParser

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

# Prefixes of the training arguments that do not affect the weights, and so may change when a run resumes.
RESUME_IGNORED_PREFIXES = (
    *("dataloader_", "logging_", "save_", "eval_", "hub_", "push_", "report_", "cache_", "max_failure", "local_"),
    *("output_dir", "use_cpu", "disable_tqdm", "log_level", "run_name"),
)
# Files of a previous model that would be loaded instead of the new model, unless they are replaced or deleted.
MODEL_FILE_PATTERNS = ("adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*")


class TrainingRun:
    """Reserves both directories. Call `build_arguments`, then `start_or_resume`, and `save_model` after training."""

    def __init__(self, args: Namespace, questions: Sequence[Question]) -> None:
        self.args, self.questions = args, questions
        self.output_manager: OutputManager = args.output_manager
        self.output_dir = Path(args.output_dir)
        self.checkpoint_dir = Path(f"{os.path.abspath(self.output_dir)}-checkpoints")
        self.log = RunLog(self.checkpoint_dir / RUN_LOG_NAME)
        self._settings: dict[str, object] = {}
        self._run_id = ""
        self.output_manager.reserve_path(self.output_dir, is_directory=True)
        self.output_manager.reserve_path(self.checkpoint_dir, self.log.has_header, is_directory=True)

    def build_arguments(self, arguments_class: type, presets: Mapping[str, object]) -> "TrainingArguments":
        """Build `arguments_class` from `presets` and the flags that the command's parser did not recognize."""
        from transformers import HfArgumentParser

        class TrainerFlagParser(HfArgumentParser):
            error = CommandParser.error

        if self.args.device and resolve_device(self.args.device).type == "cpu":
            presets = {**presets, "use_cpu": True}
        parser = TrainerFlagParser(arguments_class, prog="framerepeat", allow_abbrev=False)
        parser.set_defaults(**{**presets, "output_dir": str(self.checkpoint_dir)})
        values, defaults = vars(parser.parse_args(self.args.trainer_flags)), vars(parser.parse_args([]))
        training_args = arguments_class(**values)
        explicit = {name: value for name, value in values.items() if name in presets or value != defaults[name]}
        if checkpoint := explicit.get("resume_from_checkpoint"):
            if Path(checkpoint).resolve().parent == self.checkpoint_dir.resolve():
                del explicit["resume_from_checkpoint"]
            if self.output_manager.overwrite:
                self.output_manager.add_inputs([checkpoint])
        self._settings = {key: str(explicit[key]) for key in explicit if not key.startswith(RESUME_IGNORED_PREFIXES)}
        self._settings["processes"] = training_args.world_size
        if os.path.isfile(deepspeed_path := str(values.get("deepspeed"))):
            self._settings["deepspeed"] = get_file_hash(deepspeed_path)
        return training_args

    def start_or_resume(self, identity: Mapping[str, object], notes: Mapping[str, object] | None = None) -> None:
        """Raise `ValueError` if the existing checkpoints or model belong to a different run.

        Args:
            identity: what determines the result besides the backbone, the questions and the training arguments.
            notes: see `RunLog.start`.
        """
        self._run_id = run_on_main_process(lambda: self._prepare_directories(identity, notes))

    def _prepare_directories(self, identity: Mapping[str, object], notes: Mapping[str, object] | None) -> str:
        from ..generation.fingerprints import compute_model_fingerprint
        from ..generation.loading import resolve_dtype

        args, fingerprints = self.args, VideoFingerprints(self.questions)
        settings = {**self._settings, **identity, "command": args.command, "model": args.model}
        settings["weights"] = compute_model_fingerprint(args.model)
        settings["dtype"] = resolve_dtype(args.dtype, args.device)
        settings["questions"] = hash_questions(redact_questions(self.questions))
        questions = chain.from_iterable(iterate_batches(self.questions, 16, "Hashing videos", "question"))
        rows = [{"id": question.id, "fingerprint": fingerprints.get_fingerprint(question)} for question in questions]
        run_id, manifest = hash_values(settings, rows), self.output_manager.get_manifest(self.output_dir)
        has_model = not is_empty(self.output_dir)
        if args.overwrite:
            self._delete_checkpoints()
            if has_model:
                manifest.write(run_id)  # so that an interrupted run resumes without --overwrite
        if list_checkpoints(self.checkpoint_dir) or (self.log.has_header() and not args.overwrite and has_model):
            start_run(self.log, settings, fingerprints, notes)
        if has_model and not manifest.matches_output(run_id):
            raise ValueError(
                f"--output-dir {self.output_dir} contains a model trained with different settings or inputs. "
                f"{OVERWRITE_HINT}"
            )
        if not list_checkpoints(self.checkpoint_dir):
            start_run(self.log, settings, fingerprints, notes, overwrite=True)
            self.log.append_rows(rows)
        # A stale final state would be plotted instead of the newer checkpoints' state.
        (self.checkpoint_dir / TRAINER_STATE_NAME).unlink(missing_ok=True)
        return run_id

    def _delete_checkpoints(self) -> None:
        for checkpoint in list_checkpoints(self.checkpoint_dir):
            if checkpoint.is_symlink() or checkpoint.is_file():
                checkpoint.unlink()
            else:
                shutil.rmtree(checkpoint)

    def save_model(self, trainer: "Trainer") -> None:
        """Save the model. A previous model stays intact until all new files are written."""
        with self.output_manager.record_write(self.output_dir, self._run_id):
            if not trainer.is_world_process_zero():
                return trainer.save_model(str(self.output_dir))
            with write_directory_atomically(self.output_dir) as staging_directory:
                trainer.save_model(str(staging_directory))
                new_names = os.listdir(staging_directory)
            for file in {file for pattern in MODEL_FILE_PATTERNS for file in self.output_dir.glob(pattern)}:
                if file.name not in new_names:
                    file.unlink()
