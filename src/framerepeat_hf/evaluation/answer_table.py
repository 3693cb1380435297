"""The output of batch answering: each input row, followed by the answer columns."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import pyarrow

from ..data.cell_parsers import Row
from ..data.question_table import QuestionTable, TableRow
from ..data.questions import Question
from ..data.table_writer import write_table
from ..query.option_lists import LETTERS
from ..session import Answer
from ..strategies import Strategy

ANSWER_COLUMN_TYPES = {
    "model_answer": pyarrow.string(),
    "model_letter": pyarrow.string(),
    "model_completion": pyarrow.string(),
    "evidence_times": pyarrow.list_(pyarrow.float64()),
    "evidence_reason": pyarrow.string(),
    "answer_error": pyarrow.string(),
}
MAX_LISTED_ERRORS = 20
logger = logging.getLogger(__name__)


def build_answer_cells(question: Question, answer: Answer, strategy: Strategy) -> Row:
    letter = answer.answer if question.options else None
    error = None
    if answer.cut_off:
        error = "The completion reached its token limit. Raise --max-new-tokens (max_new_tokens)."
    elif not answer.answer:
        error = "No answer could be parsed from the completion."
    return {
        "model_answer": question.options[LETTERS.index(letter)] if letter else answer.answer,
        "model_letter": letter,
        "model_completion": answer.reply,
        "evidence_times": sorted({round(time, 3) for time in _get_evidence_times(answer, strategy)}),
        "evidence_reason": answer.plan.reason if answer.plan else None,
        "answer_error": error,
    }


def _get_evidence_times(answer: Answer, strategy: Strategy) -> list[float]:
    if answer.revisor:
        return answer.revisor.review_timestamps
    # These strategies mark no frames, because they select all of them.
    has_only_selected_frames = answer.scores is not None and strategy.action in ("focus", "select", "only")
    return answer.timestamps if has_only_selected_frames else answer.added_timestamps or answer.repeated_timestamps


def write_answer_table(
    path: Path, table: QuestionTable, answers: Mapping[str, Row], errors: Mapping[str, str]
) -> list[Row]:
    """Write and return one row for each row of `table`. `answers` and `errors` are keyed by question ID."""
    input_columns = list({name: None for row in table.rows for name in row.cells})
    suffix = _find_unused_suffix(input_columns)
    rows, origins_by_error = [], dict[str, list[str]]()
    for row in table.rows:
        if row.question and row.question.id in answers:
            cells = answers[row.question.id]
        else:
            cells = {"answer_error": _shorten_paths(errors[row.question.id] if row.question else str(row.error), row)}
        rows.append(row.cells | {name + suffix: cells.get(name) for name in ANSWER_COLUMN_TYPES})
        if error := cells["answer_error"]:
            origins_by_error.setdefault(str(error), []).append(row.origin)
    answer_types = {name + suffix: column_type for name, column_type in ANSWER_COLUMN_TYPES.items()}
    table_format = replace(table.table_format, column_types={**table.table_format.column_types, **answer_types})
    write_table(path, rows, [*input_columns, *answer_types], table_format)
    if origins_by_error:
        _log_errors(origins_by_error, len(rows), f"answer_error{suffix}")
    return rows


def _find_unused_suffix(input_columns: Iterable[str]) -> str:
    """Return the suffix with which no answer column replaces an input column, such as one of an earlier run."""
    used_names = {name.strip().casefold() for name in input_columns}
    suffixes = (f"_{index}" if index > 1 else "" for index in count(1))
    return next(suffix for suffix in suffixes if used_names.isdisjoint(name + suffix for name in ANSWER_COLUMN_TYPES))


def _shorten_paths(message: str, row: TableRow) -> str:
    """Remove the video root from the paths in `message`, since the input row does not contain it."""
    return message if row.video_root == os.sep else message.replace(os.path.join(row.video_root, ""), "")


def _log_errors(origins_by_error: Mapping[str, list[str]], row_count: int, column: str) -> None:
    lines = [
        f"{origins[0]}{f' and {len(origins) - 1:,} more' if len(origins) > 1 else ''}: {error}"
        for error, origins in origins_by_error.items()
    ]
    if len(lines) > MAX_LISTED_ERRORS:
        lines[MAX_LISTED_ERRORS:] = [f"{len(lines) - MAX_LISTED_ERRORS:,} more errors are in the table."]
    error_count = sum(map(len, origins_by_error.values()))
    logger.warning("%d of %d rows have no answer (column %s):\n%s", error_count, row_count, column, "\n".join(lines))
