"""The default dataset format: a row with a video, a question, and options and an answer in any common form."""

import re
from contextlib import suppress
from dataclasses import replace

from ..answers.parser import extract_final_text
from ..utils.redaction import format_value
from .answer_labels import resolve_answer
from .cell_parsers import Row, decode_cell, parse_object, parse_spans, parse_text, parse_time, read_groups
from .choices import Choices, group_columns, read_choices, read_option_columns, split_inline_options
from .context import VIDEO_SUFFIXES, DatasetContext
from .open_answers import OPTION_LETTER, is_letter_question, parse_interval_answer
from .questions import Question
from .subtitle_files import SUBTITLE_SUFFIXES, get_transcription_model
from .video_keys import VIDEO_KEY_READERS, read_video_keys

_VIDEO_FIELDS = frozenset({"video_start", "video_end", "subtitles", "subtitle_offset", *VIDEO_KEY_READERS})
FIELDS = (
    *("video", "question", "options", "answer", "span", "spans", "start", "end"),
    *("id", "category", "groups", "benchmark", *sorted(_VIDEO_FIELDS)),
)
_OPTION_FIELDS = ("options", "choices", "candidates", "alternatives", "answer_options", "answer_choices", "选项")
_OPTION_PREFIXES = {"", "a", "ans", "answer", "opt", "option", "choice", "candidate", "alternative", *_OPTION_FIELDS}
_ANSWER_MARKUP = re.compile(r"</answer>|</think>|^\\boxed\{[^{}]*\}$")
_OPTION_COLUMN_NAME = re.compile("option|choice|candidate|distract|wrong_ans|incorrect_ans|选项")


def read_default_row(row: Row, columns: tuple[str, ...], context: DatasetContext) -> Question:
    """Parse `row`, which contains the non-empty cells. `columns` also includes the names of the empty ones."""
    question, spans = _read_question_text(row), _read_annotated_spans(row)
    if isinstance(cell := row.get("answer"), str) and _ANSWER_MARKUP.search(cell):
        row = row | {"answer": extract_final_text(cell) or cell}
    choices = _find_choices(row, columns)
    if choices is None and "answer" in row:
        question, choices = _split_inline_choices(question)
    answer = None
    if choices is not None:
        answer = resolve_answer(row["answer"], choices, context.index_base, context.has_digit_answers)
    elif isinstance(decode_cell(row.get("answer")), list):
        spans = parse_spans(row["answer"])
    elif "answer" in row or not spans:
        answer = _read_open_answer(row, columns, context)
        if interval := parse_interval_answer(answer, question):
            answer, spans = None, [interval]
    _validate_subtitles_cell(row)
    record = Question(
        video=_find_video(row, context),
        question=question,
        options=choices.texts if choices else [],
        answer=answer,
        spans=spans,
        id=parse_text(row.get("id")),
        groups=_read_all_groups(row),
        benchmark=parse_text(row.get("benchmark")),
    )
    return add_video_fields(record, row, context)


def read_prompt_fields(row: Row, columns: tuple[str, ...], context: DatasetContext) -> Question:
    """Parse only the fields of `row` that determine the model's input. Its other columns can have any content."""
    question = _read_question_text(row)
    if (choices := _find_choices(row, columns)) is None:
        question, choices = _split_inline_choices(question)
    _validate_subtitles_cell(row)
    spans = [] if choices else _find_grounding_spans(row, columns, question)
    record = Question(_find_video(row, context), question, choices.texts if choices else [], spans=spans)
    return add_video_fields(record, row, context)


def _find_grounding_spans(row: Row, columns: tuple[str, ...], question: str) -> list[tuple[float, float]]:
    """Return the intervals that make `row` a grounding question, which has a different prompt."""
    with suppress(ValueError):
        if "answer" not in columns:
            return parse_spans(row.get("span") or row.get("spans") or [])
        if isinstance(decode_cell(row.get("answer")), list):
            return parse_spans(row["answer"])
        if interval := parse_interval_answer(parse_text(row.get("answer")), question):
            return [interval]
    return []


def _read_question_text(row: Row) -> str:
    if "question" not in row:
        raise ValueError(f"'question' is missing or empty in the row {format_value(list(row.values()), 120)}")
    return parse_text(row["question"])


def _split_inline_choices(question: str) -> tuple[str, Choices | None]:
    text, options = split_inline_options(question)
    return (text, read_choices(options)) if text and options else (question, None)


def _validate_subtitles_cell(row: Row) -> None:
    if "subtitles" not in row or get_transcription_model(row["subtitles"]) is not None:
        return
    if not _is_subtitle_path(row["subtitles"]):
        cell = format_value(row["subtitles"], 80)
        raise ValueError(f"'subtitles' must be the path of an SRT, VTT or JSON file, or 'transcribe', got {cell}")


def add_video_fields(question: Question, row: Row, context: DatasetContext) -> Question:
    """Return `question` with the video fields that `row` sets. They are valid in every dataset format."""
    if _VIDEO_FIELDS.isdisjoint(row):
        return question
    subtitles = context.find_path(row["subtitles"]) if _is_subtitle_path(row.get("subtitles")) else question.subtitles
    if get_transcription_model(row.get("subtitles")) is not None:
        subtitles = str(row["subtitles"])
    start = parse_time(row["video_start"]) if "video_start" in row else question.video_start
    end = parse_time(row["video_end"]) if "video_end" in row else question.video_end
    if start is not None and end is not None and start > end:
        raise ValueError(f"video_start={start} is greater than video_end={end}")
    return replace(
        question,
        video_start=start,
        video_end=end,
        subtitles=subtitles,
        subtitle_offset=parse_time(row.get("subtitle_offset", question.subtitle_offset)) if subtitles else 0.0,
        video_keys=question.video_keys | read_video_keys(row, is_frame_list=not isinstance(question.video, str)),
    )


def _find_video(row: Row, context: DatasetContext) -> str | tuple[str, ...]:
    video = decode_cell(row["video"])
    if not isinstance(video, list | tuple):
        return context.find_video(video)
    if not video:
        raise ValueError("'video' must list at least one frame, got an empty list")
    paths = tuple(map(context.find_path, video))
    # A GIF in a list may be a single frame.
    if not paths[0].lower().endswith(VIDEO_SUFFIXES) or paths[0].lower().endswith(".gif"):
        return paths
    if len(paths) > 1:
        raise ValueError(f"'video' must be one video file or a list of frames, got {len(paths)} video files")
    return paths[0]


def _is_subtitle_path(cell: object) -> bool:
    return str(cell).lower().endswith(SUBTITLE_SUFFIXES)


def _read_annotated_spans(row: Row) -> list[tuple[float, float]]:
    if "start" in row or "end" in row:
        return parse_spans([row["start"], row["end"]])
    spans = row.get("span") or row.get("spans")
    return parse_spans(spans) if spans else []


def _read_all_groups(row: Row) -> dict[str, list[str]]:
    groups = parse_object(row.get("groups", {}))
    return read_groups(row, "category") | read_groups(groups, *(name for name in groups if groups[name]))


def _find_choices(row: Row, columns: tuple[str, ...]) -> Choices | None:
    for name in _OPTION_FIELDS:
        # Some converters write -1 for the options of an open question.
        if (cell := decode_cell(row.get(name))) and cell != -1:
            return read_choices(cell)
    candidates = {
        prefix: series
        for prefix, series in group_columns(columns).items()
        if prefix in _OPTION_PREFIXES and any(column in row for _, column in series)
    }
    if len(candidates) > 1:
        names = " and ".join(series[0][1] for series in candidates.values())
        raise ValueError(f"the columns {names} each start a series of options; select one with `fields`")
    cells = read_option_columns(row, *candidates.values()) if candidates else []
    return read_choices(cells) if cells else None


def has_option_columns(columns: tuple[str, ...]) -> bool:
    return any(map(_OPTION_COLUMN_NAME.search, columns)) or not _OPTION_PREFIXES.isdisjoint(group_columns(columns))


def _read_open_answer(row: Row, columns: tuple[str, ...], context: DatasetContext) -> str:
    """Return the answer's text. Reject a row with undetected options, which would be scored as an open question."""
    answer = parse_text(row["answer"])
    extras = {name: cell for name, cell in row.items() if name not in FIELDS and cell != [] and cell != "[]"}
    names = [name for name in extras if _OPTION_COLUMN_NAME.search(name) and not isinstance(extras[name], int)]
    names += [name for name, cell in extras.items() if _is_listed_in_cell(answer, cell)]
    for series in group_columns(columns).values():
        names += [column for _, column in series if str(extras.get(column)) == answer]
    if names:
        raise ValueError(f"column {names[0]!r} may contain options; map it to 'options' with `fields`, or remove it")
    question = parse_text(row["question"])
    if OPTION_LETTER.fullmatch(answer) and not (is_letter_question(question) or context.is_open_ended()):
        raise ValueError(f"answer={answer!r} is an option label, but the row has no 'options'")
    return answer


def _is_listed_in_cell(answer: str, cell: object) -> bool:
    if not isinstance(cell, list | dict) and not (isinstance(cell, str) and re.search(r"^[\[{]|\|", cell)):
        return False
    try:
        return answer in read_choices(cell).texts
    except ValueError:
        return False
