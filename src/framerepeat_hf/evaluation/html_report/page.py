"""Rendering of the page. User text enters it only through autoescaping or JSON, and the script inserts text nodes."""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ...runs.run_log import Record
from ..deployment import format_deployment_notes
from ..metrics import Summary
from ..tables import build_group_table, build_strategy_table, describe_run
from .questions import build_page_data

# The directories of a path that is a whole name, or follows a prefix such as "bottom:". A Hub id does not match.
_DIRECTORIES = re.compile(r"(?:^|(?<=:))(?:[A-Za-z]:|~[\w.-]*|\.\.?)?(?=[/\\]).*[/\\](?=[^/\\])")


def render_report(summary: Summary, rows: Sequence[Record], results_path: Path, video_root: str | None = None) -> str:
    """Return an HTML page with `summary` and its `rows`. It loads no other resource.

    Args:
        summary: the summary of `rows`.
        rows: rows of the results file.
        results_path: that file, whose directory is searched for videos that are not at their recorded path.
        video_root: another directory to search.
    """
    data = build_page_data(summary, rows, results_path.parent, video_root)
    summary = _remove_local_directories(summary)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script, style = _read_template("report.js"), _read_template("report.css")
    return environment.from_string(_read_template("report.html")).render(
        title=results_path.name,
        description="\n".join([describe_run(summary), *format_deployment_notes(summary.settings)]),
        strategy_table=build_strategy_table(summary.strategies),
        group_table=build_group_table(summary),
        groups=list(summary.breakdown),
        data=data | {"strategies": list(summary.strategies)},
        script=script,
        style=style,
        script_hash=_compute_csp_hash(script),
        style_hash=_compute_csp_hash(style),
    )


def _read_template(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def _compute_csp_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _shorten_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a unique label without local directories."""
    labels: dict[str, str] = {}
    for name in dict.fromkeys(names):
        label = _DIRECTORIES.sub("", name)
        labels[name] = f"{label} ({len(labels)})" if label in labels.values() else label
    return labels


def _remove_local_directories(summary: Summary) -> Summary:
    """Return `summary` without the directories in the names of its model, strategies and scorers."""
    scorers = summary.settings.get("scorers", {})
    labels = _shorten_names([*summary.strategies, *scorers])
    scorer_names = {
        labels[key]: _DIRECTORIES.sub("", identity["name"] if isinstance(identity, dict) else identity)
        for key, identity in scorers.items()
    }
    model_name = _DIRECTORIES.sub("", summary.settings.get("model") or "")
    return replace(
        summary,
        settings=summary.settings | {"model": model_name, "scorers": scorer_names},
        strategies={labels[name]: metrics for name, metrics in summary.strategies.items()},
    )
