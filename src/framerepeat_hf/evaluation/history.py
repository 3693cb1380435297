"""The logged metrics of a training run."""

import json
from pathlib import Path

from ..runs.checkpoints import RUN_LOG_NAME, TRAINER_STATE_NAME, find_last_complete_checkpoint
from ..runs.run_log import Record, RunLog
from .tables import format_markdown_table

QUALITY_TITLES = {"rank_correlation": "Rank correlation with the gains", "top_k_gain": "Mean gain of the top frames"}


def read_history(directory: str | Path) -> list[Record]:
    """Return `log_history` from the trainer state in `directory`, or else in its last checkpoint."""
    state_path = Path(directory, TRAINER_STATE_NAME).expanduser()
    if not state_path.exists():
        state_path = Path(find_last_complete_checkpoint(directory) or directory, TRAINER_STATE_NAME)
    return json.loads(state_path.read_bytes())["log_history"]


def read_evaluation_note(directory: str | Path) -> str:
    """Return the description of the evaluation set that `framerepeat train` stored in `directory`, if any."""
    log = RunLog(Path(directory, RUN_LOG_NAME))
    return log.read_header().get("notes", {}).get("evaluation", "") if log.has_header() else ""


def format_quality_table(metrics: Record) -> str:
    """Format a trainer's evaluation `metrics` as a table that compares the untrained and the trained scorer."""
    rows = []
    for name, title in QUALITY_TITLES.items():
        values = metrics.get(f"eval_untrained_{name}"), metrics.get(f"eval_{name}")
        rows.append([title, *("" if value is None else f"{value:+.4f}" for value in values)])
    return format_markdown_table(["", "Untrained", "Trained"], rows)
