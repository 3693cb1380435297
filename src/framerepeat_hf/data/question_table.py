"""Loading questions for batch answering, each with the unmodified row that it came from."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..utils.redaction import redact_url
from ..utils.storage import hash_values
from .cell_parsers import Row
from .columns import ColumnMapper, build_row
from .context import DatasetContext
from .default_format import FIELDS, add_video_fields, read_prompt_fields
from .loading import QuestionSource, RawRow, SourceReader, format_row_error, require_mapping, validate_question_length
from .questions import Question, find_missing_files, hash_questions, validate_question
from .table_writer import TableFormat, detect_table_format
from .tables import CSV_SUFFIXES, normalize_newlines


@dataclass
class TableRow:
    """An input row with its `question`, or else with the `error` that prevented parsing it."""

    cells: Row
    origin: str
    video_root: str
    question: Question | None = None
    error: str | None = None

    def shorten_path(self, path: str) -> str:
        """Return `path` relative to the video root if it is under that directory, and without URL credentials."""
        return redact_url(path.removeprefix(os.path.join(self.video_root, "")))


@dataclass
class QuestionTable:
    """The rows of a question source. The ID of each question is a hash of its prompt fields.

    Attributes:
        paths: The files and directories that the source lists.
        files: The question files that were read.
    """

    rows: list[TableRow]
    paths: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    table_format: TableFormat = field(default_factory=TableFormat)

    @property
    def questions(self) -> list[Question]:
        return [row.question for row in self.rows if row.question]

    def set_default_subtitles(self, subtitles: str) -> None:
        """Assign `subtitles` to each question that has none. This changes its ID."""
        for row in self.rows:
            if row.question and not row.question.subtitles:
                row.question = replace(row.question, subtitles=subtitles)
        _assign_ids(self.rows)


def load_question_table(
    source: QuestionSource,
    video_root: str | Path | None = None,
    fields: Mapping[str, str] | None = None,
    index_base: int | None = None,
    subtitles: bool = False,
    limit: int | None = None,
) -> QuestionTable:
    """Load the first `limit` rows of `source`, which need no answers. See `load_questions` for the other arguments.

    Raises:
        ValueError: If a row's cells cannot be read, or if no row is a valid question.
        FileNotFoundError: If every question has a missing file.
    """
    reader = SourceReader(source, video_root, fields, index_base, subtitles)
    if reader.parsed_questions and (video_root or fields or index_base is not None):
        raise ValueError("video_root, `fields` and index_base do not apply to Question objects.")
    rows = [_convert_question(question, index) for index, question in enumerate(reader.parsed_questions)]
    files: dict[Path | None, None] = {}
    for origin, raw_row, context in reader.iterate_rows(verbatim=True):
        files[context.file] = None
        try:
            raw_row = require_mapping(raw_row)
        except ValueError as error:
            # Without its cells, the row would be missing from the output.
            raise ValueError(f"{origin}: {format_row_error(error)}") from None
        cells = {str(name): cell for name, cell in raw_row.items()}
        results = list(_parse_row(raw_row, context, reader.columns))
        for result in results:
            # The rows that share `cells` differ only in this column.
            is_subquestion = len(results) > 1 and "question" not in cells
            extra_cells = {"question": result.question} if is_subquestion and isinstance(result, Question) else {}
            rows.append(_build_table_row(cells | extra_cells, origin, context.root, result))
    table = QuestionTable(rows[:limit], reader.paths, list(filter(None, files)))
    if table.rows and not table.questions:
        raise ValueError(f"{rows[0].origin}: {rows[0].error}")
    reader.validate_result(table.questions)
    _validate_any_file_exists(table.questions)
    _assign_ids(table.rows)
    table.table_format = detect_table_format(table.files, reader.columns.is_header)
    return table


def _parse_row(
    raw_row: RawRow, context: DatasetContext, columns: ColumnMapper
) -> Iterator[Question | KeyError | ValueError]:
    """Yield the row's question or error. A benchmark's row can contain several."""
    names, cells = columns.map_names(tuple(raw_row)), list(raw_row.values())
    if context.file and context.file.suffix.lower() in CSV_SUFFIXES:
        cells = [normalize_newlines(str(cell)) for cell in cells]
    # "Price ($)" and "Price (€)" have the same normalized name, which matters only for a field.
    names = tuple(name if name in FIELDS or names.count(name) == 1 else "" for name in names)
    try:
        row = build_row(names, cells)
        benchmark = columns.find_format(names, row, context)
        parts = benchmark.split_row(row) if benchmark and benchmark.split_row else [row]
        if not parts:
            raise KeyError("question")
    except (KeyError, ValueError) as error:
        yield error
        return
    for part in parts:
        try:
            if benchmark:
                try:
                    yield add_video_fields(benchmark.read_row(part, context), part, context)
                    continue
                except (KeyError, ValueError):
                    # The answer may be the only invalid cell. In the default format, `start` would not trim the video.
                    if "start" in row or not {"video", "question"} <= row.keys():
                        raise
            yield read_prompt_fields(part, names, context)
        except (KeyError, ValueError) as error:
            yield error


def _convert_question(question: Question, index: int) -> TableRow:
    cells = {name: value for name, value in vars(question).items() if value and name != "origin"}
    return _build_table_row(cells, question.origin or f"question {index + 1}", os.getcwd(), question)


def _build_table_row(cells: Row, origin: str, video_root: str, result: Question | KeyError | ValueError) -> TableRow:
    try:
        if not isinstance(result, Question):
            raise result
        # A reference answer would cost another forward pass, for its log probability.
        question = replace(result, answer=None, spans=result.spans if result.is_grounding else [], origin=origin)
        validate_question_length(question)
        validate_question(question)
    except (KeyError, ValueError) as error:
        return TableRow(cells, origin, video_root, error=format_row_error(error))
    return TableRow(cells, origin, video_root, question)


def _validate_any_file_exists(questions: list[Question]) -> None:
    missing = find_missing_files(questions)
    if not any(missing.keys().isdisjoint(question.required_files) for question in questions):
        file, question = next(iter(missing.items()))
        raise FileNotFoundError(
            f"{question.origin}: no such file: {redact_url(file)}. Every question has a missing file. "
            "Paths are relative to --video-root (video_root)."
        )


def _assign_ids(rows: list[TableRow]) -> None:
    """Derive IDs from content, so that stored answers stay valid when other rows are added, edited or reordered."""
    occurrences: Counter[str] = Counter()
    for row in rows:
        if question := row.question:
            paths = tuple(map(row.shorten_path, question.files))
            prompt_fields = replace(question, video=paths, id="", spans=[])
            key = hash_values(paths, hash_questions([prompt_fields]), question.is_grounding)
            # URLs that differ only in their query have the same key.
            occurrences[key] += 1
            row.question = replace(question, id=f"{key}-{occurrences[key]}")
