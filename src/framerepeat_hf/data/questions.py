"""The question record that training and evaluation share."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsIndex, overload

from ..answers.intervals import TimeInterval
from ..query.option_lists import LETTERS, match_leading_label
from ..query.prompts import strip_option_labels
from ..utils.redaction import format_value, redact_urls
from ..utils.storage import get_file_hash, hash_values, write_text
from .cell_parsers import Row, validate_unicode
from .subtitle_files import get_transcription_model, validate_subtitle_file

URL_PREFIXES = ("http://", "https://", "data:")
_MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class Question:
    """One question about a video.

    Attributes:
        video: A path or URL, or the paths of the frames.
        options: The answer choices, without labels. Empty for open and grounding questions.
        answer: A letter if there are options, or else the answer's text. None if `spans` is the answer.
        spans: The annotated time intervals, in seconds, that determine the answer.
        video_start, video_end: The time interval of the video that the model receives.
        groups: The labels by which evaluation results are grouped.
        origin: The file and row, for error messages.
        subtitles: The path of a subtitle file, or "transcribe".
        subtitle_offset: The time in that file at which the video starts.
        video_keys: The other keys of a message's video, such as `frame_indices`. They override a run's settings.
    """

    video: str | tuple[str, ...]
    question: str
    options: list[str] = field(default_factory=list)
    answer: str | None = None
    spans: list[TimeInterval] = field(default_factory=list)
    video_start: float | None = None
    video_end: float | None = None
    id: str = ""
    groups: dict[str, list[str]] = field(default_factory=dict)
    benchmark: str = ""
    origin: str = field(default="", compare=False)
    subtitles: str | None = None
    subtitle_offset: float = 0.0
    video_keys: Row = field(default_factory=dict)

    @property
    def files(self) -> tuple[str, ...]:
        return (self.video,) if isinstance(self.video, str) else tuple(self.video)

    @property
    def required_files(self) -> tuple[str, ...]:
        is_transcribed = get_transcription_model(self.subtitles) is not None
        return (*self.files, self.subtitles) if self.subtitles and not is_transcribed else self.files

    @property
    def is_grounding(self) -> bool:
        return self.answer is None and bool(self.spans)

    def is_correct(self, answer: str | None) -> bool:
        """Return whether `answer` is correct. Options with identical text are equivalent."""
        if not answer or self.answer is None:
            return False
        if not self.options:
            return answer.strip(" .").casefold() == self.answer.strip(" .").casefold()
        texts = dict(zip(LETTERS, self.options, strict=False))
        return texts.get(answer) == texts[self.answer]


class QuestionSet(list[Question]):
    """A list of questions with a record of the rows that were skipped. A slice preserves that record.

    Attributes:
        unusable: A message with the file, row and cause for each invalid row that was skipped.
        missing: The missing files whose questions were skipped because of `skip_missing`.
        num_skipped: The number of those questions.
    """

    def __init__(
        self,
        questions: Iterable[Question] = (),
        unusable: Iterable[str] = (),
        missing: Iterable[str] = (),
        num_skipped: int = 0,
    ) -> None:
        super().__init__(questions)
        self.unusable = list(unusable)
        self.missing = list(missing)
        self.num_skipped = num_skipped

    @property
    def skip_summary(self) -> dict[str, object]:
        """The three attributes, with the keys that a results file uses."""
        return {"unusable": self.unusable, "missing_files": self.missing, "num_skipped": self.num_skipped}

    def replace_questions(self, questions: Iterable[Question]) -> "QuestionSet":
        return QuestionSet(questions, self.unusable, self.missing, self.num_skipped)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Question: ...

    @overload
    def __getitem__(self, index: slice) -> "QuestionSet": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Question | QuestionSet":
        if isinstance(index, slice):
            return self.replace_questions(super().__getitem__(index))
        return super().__getitem__(index)


def build_question(text: str, options: Sequence[str] | None) -> Question:
    """Build a question without a video path or answer, for direct inference."""
    if isinstance(options, str) or len(options or ()) > len(LETTERS):
        raise ValueError(f"options must be a list of at most {len(LETTERS)} strings, got {format_value(options)}.")
    validate_unicode("".join(map(str, [text, *(options or ())])))
    return Question("", text, strip_option_labels([str(option) for option in options or ()]))


def group_questions_by_video(questions: Sequence[Question]) -> list[list[Question]]:
    groups: dict[object, list[Question]] = {}
    for question in questions:
        key = question.required_files, question.video_start, question.video_end, question.subtitle_offset
        sampling_hash = hash_values(question.video_keys) if question.video_keys else None
        groups.setdefault((key, question.subtitles, sampling_hash), []).append(question)
    return list(groups.values())


def hash_questions(questions: Sequence[Question]) -> str:
    """Return a hash of `questions` that does not depend on the directory of the videos."""
    rows = []
    for question in questions:
        names = [file if file.startswith("data:") else os.path.basename(file) for file in question.files]
        row: list[object] = [question.id, names, question.question, question.options, question.answer]
        row += [question.spans, question.video_start, question.video_end]
        if path := question.subtitles:
            row += [get_file_hash(path) if os.path.isfile(path) else os.path.basename(path), question.subtitle_offset]
        if question.video_keys:
            row.append(question.video_keys)
        rows.append(row)
    return hash_values(rows)


def list_input_files(questions: Sequence[Question]) -> set[str]:
    """Return the video and subtitle files of `questions`, and the files that they were loaded from."""
    files = {file for question in questions for file in question.required_files}
    # An origin is a path and a location in that file, and both can contain commas.
    for parts in (question.origin.split(", ") for question in questions):
        files.update(", ".join(parts[:count]) for count in range(1, len(parts)))
    return files


def find_missing_files(questions: Sequence[Question]) -> dict[str, Question]:
    """Map each missing video, frame or subtitle file to the first question that requires it."""
    first_questions: dict[str, Question] = {}
    for question in questions:
        for file in question.required_files:
            first_questions.setdefault(file, question)
    local_files = (file for file in first_questions if not file.startswith(URL_PREFIXES))
    return {file: first_questions[file] for file in local_files if not os.path.isfile(file)}


def validate_question(question: Question) -> None:
    """Reject an invalid subtitle file, and text that would fail only when it is tokenized or written."""
    validate_unicode(f"{question.question}{question.answer}{question.id}{question.benchmark}")
    validate_unicode("".join(map(str, question.options)))
    for name, labels in question.groups.items():
        validate_unicode("".join(map(str, [name, *labels])))
    if question.subtitles:
        validate_subtitle_file(question.subtitles)


def validate_questions(questions: Sequence[Question]) -> None:
    """Raise an error that names the rows with missing files, invalid text or invalid subtitles."""
    for question in questions:
        try:
            validate_question(question)
        except ValueError as error:
            raise ValueError(f"{question.origin or question.id}: {str(error).rstrip('.')}.") from error
    missing = find_missing_files(questions)
    if not missing:
        return
    lines = [
        f"{question.origin or question.id}: no such file: {redact_urls(file)}" for file, question in missing.items()
    ]
    if len(lines) > _MAX_LISTED_FILES:
        lines[_MAX_LISTED_FILES:] = [f"{len(lines) - _MAX_LISTED_FILES:,} more files are missing."]
    hint = "Paths are relative to the video root. To skip these questions, pass --skip-missing (skip_missing=True)."
    raise FileNotFoundError("\n".join([*lines, hint]))


def save_questions(questions: Sequence[Question], path: str | Path) -> None:
    write_text(path, serialize_questions(questions, path))


def serialize_questions(questions: Sequence[Question], path: str | Path) -> str:
    """Return JSON Lines in the default format. Files under the directory of `path` get relative paths."""
    directory = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    lines = []
    for question in questions:
        files = [file.removeprefix(directory) for file in question.files]
        row = {name: value for name, value in vars(question).items() if value or value == 0}
        row["video"] = files[0] if isinstance(question.video, str) else files
        row.pop("origin", None)
        row |= row.pop("video_keys", {})
        if question.subtitles:
            row["subtitles"] = question.subtitles.removeprefix(directory)
        if not question.subtitle_offset:
            del row["subtitle_offset"]
        has_initials = any(map(match_leading_label, question.options))
        if has_initials:
            # Without a label, the initial of "A. Smith" would be parsed as one.
            row["options"] = [f"{letter}. {text}" for letter, text in zip(LETTERS, question.options, strict=False)]
        if question.answer and (has_initials or any(len(text) <= 3 for text in question.options)):
            # With options such as "b", a bare letter would be ambiguous.
            row["answer"] = f"{question.answer}. {question.options[LETTERS.index(question.answer)]}"
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    return "".join(lines)
