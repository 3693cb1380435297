"""Checkpoint discovery for resuming an interrupted `Trainer` run."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import TrainingArguments
    from transformers.trainer_utils import TrainOutput

TRAINER_STATE_NAME, RUN_LOG_NAME = "trainer_state.json", "run.jsonl"


def list_checkpoints(output_dir: str | Path) -> list[Path]:
    """Return the checkpoints in `output_dir`, newest first."""
    steps = {path: path.name.partition("-")[2] for path in Path(output_dir).expanduser().glob("checkpoint-*")}
    return sorted((path for path in steps if steps[path].isdigit()), key=lambda path: int(steps[path]), reverse=True)


def find_last_complete_checkpoint(output_dir: str | Path) -> str | None:
    """Return the newest checkpoint with a valid state file, which `Trainer` writes last."""
    for directory in list_checkpoints(output_dir):
        try:
            json.loads((directory / TRAINER_STATE_NAME).read_bytes())
        except (OSError, ValueError):
            continue
        return str(directory)
    return None


class CheckpointResumeMixin:
    """`Trainer` mixin with which `resume_from_checkpoint=True` skips partially written checkpoints."""

    args: "TrainingArguments"

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: object) -> "TrainOutput":
        if resume_from_checkpoint is True:
            resume_from_checkpoint = find_last_complete_checkpoint(self.args.output_dir)
        elif resume_from_checkpoint:
            resume_from_checkpoint = os.path.expanduser(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, **kwargs)  # type: ignore[misc]

    def save_model(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        """Call `Trainer.save_model`, expanding `~` in `output_dir` as in `args.output_dir`."""
        super().save_model(output_dir and os.path.expanduser(output_dir), *args, **kwargs)  # type: ignore[misc]
