"""Loading any supported annotation source as `Question` records."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from ..utils.generic import disable_gc, escape_surrogates
from ..utils.redaction import redact_urls
from .benchmarks import DatasetFormat, UnsupportedRowError
from .cell_parsers import Row
from .columns import ColumnMapper, build_row
from .context import DatasetContext, is_answer_file, is_companion_file
from .default_format import add_video_fields, has_option_columns, read_default_row
from .open_answers import OPTION_LETTER
from .questions import Question, QuestionSet, find_missing_files, validate_question
from .tables import CSV_SUFFIXES, TABLE_SUFFIXES, read_rows

MAX_QUESTION_CHARACTERS = 100_000
_SKIP_HINT = "To list and skip invalid rows, pass skip_invalid=True."
QuestionSource = str | os.PathLike[str] | Iterable[object]
RawRow = Mapping[object, object]
# `dict` is first because a check against an abstract class is slow.
_MAPPING_TYPES = (dict, Mapping)
_INDEX = re.compile(r"(?:\d(?:\.0)?)?")


def load_questions(
    path: QuestionSource,
    video_root: str | Path | None = None,
    *,
    skip_missing: bool = False,
    skip_invalid: bool = False,
    fields: Mapping[str, str] | None = None,
    index_base: int | None = None,
    subtitles: bool = False,
) -> QuestionSet:
    """Load questions without opening any video. The dataset format is detected from the field names.

    Args:
        path: A JSONL, JSON, CSV, TSV, parquet or Charades-STA file, a directory or list of such files, a
            `datasets.Dataset`, or a list of rows or questions.
        video_root: The base directory of relative paths. Defaults to the directory of the file.
        skip_missing: Skip the questions whose video or subtitle file is missing, and list those files in `missing`.
        skip_invalid: Skip invalid rows, and list them in `unusable`. The invalid rows of a recognized benchmark are
            skipped without this flag, unless they are the majority.
        fields: A mapping from field names to the file's column names, such as `{"video": "clip"}`. For options with
            one column each, use the common prefix of the column names.
        index_base: If 0 or 1, integer answers are option indices with this base.
        subtitles: Load the subtitles of Video-MME. Those of LongVideoBench and the default format are always loaded.

    Raises:
        ValueError: If a row is invalid. The message names the file and the row.
    """
    reader = SourceReader(path, video_root, fields, index_base, subtitles)
    questions = path.replace_questions([]) if isinstance(path, QuestionSet) else QuestionSet()
    collector = _QuestionCollector(questions, skip_invalid)
    for index, question in enumerate(reader.parsed_questions):
        collector.add_question(question if question.id else replace(question, id=str(index + 1)))
    with disable_gc():
        for origin, raw_row, context in reader.iterate_rows():
            collector.read_row(raw_row, context, reader.columns, origin)

    if not questions and (messages := collector.errors or questions.unusable):
        raise ValueError(messages[0])
    if not skip_invalid and len(collector.errors) > len(questions):
        # If most rows are invalid, the file is probably not the benchmark, and only has the same field names.
        raise ValueError(f"{collector.errors[0]} {_SKIP_HINT}")
    reader.validate_result(questions)
    questions = questions.replace_questions(_deduplicate_ids(questions))
    return _skip_missing_files(questions) if skip_missing else questions


class SourceReader:
    """Reads the unparsed rows of a `QuestionSource`. See `load_questions` for the arguments.

    Attributes:
        paths: The files and directories that the source lists.
        parsed_questions: The source's items, if all are `Question` objects. It then has no rows.
    """

    def __init__(
        self,
        path: QuestionSource,
        video_root: str | Path | None,
        fields: Mapping[str, str] | None,
        index_base: int | None,
        subtitles: bool,
    ) -> None:
        if index_base not in (None, 0, 1):
            raise ValueError(f"index_base must be 0 or 1, got {index_base!r}.")
        if isinstance(path, Mapping):
            split = next(iter(path), "train")
            raise ValueError(f"path must be one dataset split, got a mapping. Pass path[{split!r}].")
        self._items = items = [path] if isinstance(path, str | os.PathLike) else list[object](path)
        if url := next((item for item in items if isinstance(item, str) and re.match(r"\w+://", item)), None):
            raise FileNotFoundError(f"{redact_urls(url)}: path must be a local file or directory, not a URL.")
        self.paths = [Path(item).expanduser() for item in items if isinstance(item, str | os.PathLike)]
        questions = [item for item in items if isinstance(item, Question)]
        self.parsed_questions = questions if len(questions) == len(items) else []
        self.columns = ColumnMapper(fields)
        self._config_name = getattr(path, "config_name", None) or ""
        self._video_root, self._index_base, self._subtitles = video_root, index_base, subtitles

    def iterate_rows(self, verbatim: bool = False) -> Iterator[tuple[str, object, DatasetContext]]:
        """Yield (origin, row, context). See `read_rows` for `verbatim`."""
        if len(self.paths) == len(self._items):
            for file in _iterate_question_files(self.paths):
                yield from self._attach_context(list(read_rows(file, self.columns.is_header, verbatim)), file)
        elif not self.parsed_questions:
            yield from self._attach_context([(f"row {index + 1}", row) for index, row in enumerate(self._items)], None)

    def _attach_context(
        self, rows: list[tuple[str, object]], file: Path | None
    ) -> Iterator[tuple[str, object, DatasetContext]]:
        name, columns = str(file or "the data set"), self.columns
        context_name = file.stem if file else self._config_name
        context = DatasetContext(file, self._video_root, self._index_base, self._subtitles, context_name)
        raw_rows = [raw_row for _, raw_row in rows if isinstance(raw_row, _MAPPING_TYPES)]
        if columns.fields and raw_rows:
            columns.validate_columns_exist({column: None for raw_row in raw_rows for column in raw_row}, name)
        if file and file.suffix.lower() in CSV_SUFFIXES:
            context.has_digit_answers = all(_INDEX.fullmatch(_get_answer(raw_row, columns)) for raw_row in raw_rows)
        context.is_open_ended = cache(partial(_is_open_ended, raw_rows, columns))
        return ((f"{name}, {location}", raw_row, context) for location, raw_row in rows)

    def validate_result(self, questions: list[Question]) -> None:
        if not questions:
            raise ValueError(f"Found no questions in {', '.join(map(str, self.paths)) or 'the data set'}.")
        if self._subtitles and not any(question.subtitles for question in questions):
            raise ValueError(
                "subtitles=True was passed, but no question has any. Video-MME uses subtitle/{videoID}.srt."
            )


def require_mapping(raw_row: object) -> RawRow:
    if isinstance(raw_row, ValueError):
        raise raw_row
    if not isinstance(raw_row, _MAPPING_TYPES):
        raise ValueError(f"expected an object with fields, got {type(raw_row).__name__}")
    return raw_row


def validate_question_length(question: Question) -> None:
    if not question.question:
        raise KeyError("question")
    length = len(question.question) + sum(map(len, question.options))
    if length > MAX_QUESTION_CHARACTERS:
        raise ValueError(f"question length {length:,} exceeds the limit of {MAX_QUESTION_CHARACTERS:,} characters")


def format_row_error(error: KeyError | ValueError) -> str:
    """Return the cause of `error` as a sentence that can be saved, although it may quote the row."""
    cause = f"{error} is missing or empty" if isinstance(error, KeyError) else str(error).rstrip(".")
    return escape_surrogates(f"{redact_urls(cause)}.")


def _iterate_question_files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            files = (file for file in path.iterdir() if file.suffix.lower() in TABLE_SUFFIXES)
            yield from sorted(file for file in files if not (file.match(".*") or is_companion_file(file)))
        elif not path.exists():
            raise FileNotFoundError(f"{redact_urls(str(path))}: no such file.")
        elif len(paths) == 1 or not is_answer_file(path):
            yield path


@dataclass
class _QuestionCollector:
    """Appends each valid row to `questions`, and records or raises an error for each invalid row.

    `errors` contains the messages that were added to `questions.unusable`, except those of unsupported rows.
    """

    questions: QuestionSet
    skip_invalid: bool
    errors: list[str] = field(default_factory=list)

    def read_row(self, raw_row: object, context: DatasetContext, columns: ColumnMapper, origin: str) -> None:
        try:
            raw_row = require_mapping(raw_row)
            names = columns.map_names(tuple(raw_row))
            if not (row := build_row(names, raw_row.values())):
                return
            benchmark = columns.find_format(names, row, context)
            question = None if benchmark else self._set_origin(read_default_row(row, names, context), origin)
        except (KeyError, ValueError) as error:
            self._handle_error(error, origin, self.skip_invalid)
            return
        if benchmark:
            self._read_benchmark_row(row, benchmark, context, origin)
        elif question:
            self.add_question(question)

    def _read_benchmark_row(self, row: Row, benchmark: DatasetFormat, context: DatasetContext, origin: str) -> None:
        """Parse a benchmark's row. Errors are recorded and skipped, because users cannot fix a published file."""
        try:
            parts = benchmark.split_row(row) if benchmark.split_row else [row]
        except (KeyError, ValueError) as error:
            self._handle_error(error, origin, skip=True)
            return
        for index, part in enumerate(parts):
            part_origin = f"{origin}, question {index + 1}" if benchmark.split_row else origin
            try:
                question = add_video_fields(benchmark.read_row(part, context), part, context)
                question = self._set_origin(replace(question, benchmark=benchmark.name), part_origin)
            except (KeyError, ValueError) as error:
                self._handle_error(error, part_origin, skip=True)
            else:
                self.add_question(question)

    def _set_origin(self, question: Question, origin: str) -> Question:
        validate_question_length(question)
        row_number = len(self.questions) + len(self.questions.unusable) + 1
        # In-place update: no other reference exists yet, and a copy would dominate the parsing time.
        vars(question).update(id=question.id or str(row_number), origin=origin)
        return question

    def add_question(self, question: Question) -> None:
        try:
            validate_question(question)
        except ValueError as error:
            self._handle_error(error, question.origin or f"question {question.id!r}", self.skip_invalid)
        else:
            self.questions.append(question)

    def _handle_error(self, error: KeyError | ValueError, origin: str, skip: bool) -> None:
        message = escape_surrogates(f"{origin}: {format_row_error(error)}")
        if not skip:
            raise ValueError(f"{message} {_SKIP_HINT}" if self.questions else message) from None
        self.questions.unusable.append(message)
        if not isinstance(error, UnsupportedRowError):
            self.errors.append(message)


def _get_answer(raw_row: RawRow, columns: ColumnMapper) -> str:
    return str(dict(zip(columns.map_names(tuple(raw_row)), raw_row.values(), strict=True)).get("answer", "")).strip()


def _is_open_ended(raw_rows: list[RawRow], columns: ColumnMapper) -> bool:
    """Return whether no row has options and most answers are not letters, so that a letter is an answer's text."""
    names = {name for raw_row in raw_rows for name in columns.map_names(tuple(raw_row))}
    answers = [answer for raw_row in raw_rows if (answer := _get_answer(raw_row, columns))]
    letter_count = sum(bool(OPTION_LETTER.fullmatch(answer)) for answer in answers)
    return not has_option_columns(tuple(names)) and 2 * letter_count < len(answers)


def _deduplicate_ids(questions: list[Question]) -> list[Question]:
    """Append a suffix such as "#2" to each duplicate ID."""
    counts: Counter[str] = Counter()
    result = []
    for question in questions:
        unique_id = base_id = question.id
        while unique_id in counts:
            counts[base_id] += 1
            unique_id = f"{base_id}#{counts[base_id]}"
        counts[unique_id] += 1
        result.append(question if unique_id == question.id else replace(question, id=unique_id))
    return result


def _skip_missing_files(questions: QuestionSet) -> QuestionSet:
    missing = find_missing_files(questions)
    available = [question for question in questions if missing.keys().isdisjoint(question.required_files)]
    result = questions.replace_questions(available)
    if not result:
        path = redact_urls(next(iter(missing)))
        raise FileNotFoundError(f"Every question has a missing file: {path}. Paths are relative to the video root.")
    result.missing += map(redact_urls, missing)
    result.num_skipped += len(questions) - len(result)
    return result
