"""The model card of a trained scorer."""

import json
import os
import re
from collections.abc import Mapping
from importlib.resources import files
from string import Template

import yaml

from .gains import ANNOTATED

EXAMPLE_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GAIN_LABELS = """The gains are model-labelled: they are the frozen backbone's own repeat gains, the change in the right
answer's log-probability when one frame is shown twice."""
ANNOTATED_LABELS = "The labels are the dataset's intervals: a frame's gain is 1 inside one, and 0 outside."


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name)


def format_public_value(value: object) -> str:
    """Format `value` as inline Markdown."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if not isinstance(value, str):
        return str(value)
    # A card is public, so a local path is reduced to its base name.
    path = value.rpartition("local-dir:")[2]
    text = os.path.basename(os.path.normpath(path)) if os.path.isabs(path) or os.path.exists(path) else value
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def render_model_card(
    base_model: str | None,
    repo_id: str | None,
    parameter_count: int,
    settings: Mapping[str, object],
    notes: str = "",
    evaluation: str = "",
) -> str:
    is_public = base_model is not None and _is_hub_id(base_model)
    return Template(files(__package__).joinpath("model_card_template.md").read_text(encoding="utf-8")).substitute(
        metadata=yaml.safe_dump({"base_model": base_model}) if is_public else "",
        model=json.dumps(base_model if is_public else EXAMPLE_MODEL),
        scorer=json.dumps(repo_id or "."),
        parameters=f"{parameter_count:,}",
        labels=ANNOTATED_LABELS if settings.get("gain_method") == ANNOTATED else GAIN_LABELS,
        notes=f"\n{notes.strip()}\n" if notes else "",
        evaluation=f"\n## Evaluation\n\n{evaluation}\n" if evaluation else "",
        settings="\n".join(
            f"| {name} | {format_public_value(value)} |" for name, value in settings.items() if value is not None
        ),
    )
