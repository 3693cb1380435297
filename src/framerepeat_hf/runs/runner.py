"""Resumable, distributed iteration over questions, grouped by video."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from pathlib import Path

from tqdm.auto import tqdm

from .. import __version__
from ..data.questions import Question, group_questions_by_video
from ..utils.progress import create_progress_bar
from ..utils.redaction import redact_url
from ..utils.runtime import get_distributed_state, get_process_shard
from ..utils.storage import hash_values
from ..video import READER_VERSION, FileSource, VideoError, VideoSource
from ..video.input_files import get_display_name, hash_content
from .outputs import OVERWRITE_HINT
from .run_log import Record, RunLog

DEFAULT_MAX_FAILURE_RATE = 0.05
logger = logging.getLogger(__name__)


class DecodeFailureTracker:
    """Tracks the videos that fail to decode. One failure is always tolerated, unless it is the only video."""

    def __init__(self, questions: Sequence[Question], max_rate: float = DEFAULT_MAX_FAILURE_RATE) -> None:
        self.video_count, self.max_rate = len(group_questions_by_video(questions)), max_rate
        # The message alone does not identify a video, since it omits a URL's query.
        self._failures: set[tuple[str, str]] = set()

    @property
    def messages(self) -> list[str]:
        return sorted(message for message, _ in self._failures)

    def record_failure(self, error: object, question: Question) -> None:
        if (failure := (str(error), hash_values(question.files))) not in self._failures:
            logger.warning("Skipping a video that failed to decode: %s", error)
            self._failures.add(failure)
            self._validate_failure_rate()

    def _validate_failure_rate(self) -> None:
        count = len(self._failures)
        if count and (count > max(1, self.max_rate * self.video_count) or count == self.video_count):
            raise VideoError(
                f"{count} of {self.video_count} videos failed to decode, exceeding max_failure_rate={self.max_rate}: "
                + " ".join(self.messages[:5])
            )

    def gather_failures(self) -> None:
        """Merge the failures of all processes. Every process must call this."""
        from accelerate.utils import gather_object

        self._failures = set(gather_object(list(self._failures)))
        self._validate_failure_rate()

    def log_failures(self) -> None:
        self.gather_failures()
        if self.messages and get_distributed_state().is_main_process:
            logger.warning("Skipped %d videos:\n%s", len(self.messages), "\n".join(self.messages))


def redact_questions(questions: Sequence[Question]) -> list[Question]:
    """Return `questions` without URL credentials, so that a run still resumes after its URLs are signed again."""

    def redact_video(video: str | Sequence[str]) -> str | tuple[str, ...]:
        return redact_url(video) if isinstance(video, str) else tuple(map(redact_url, video))

    return [replace(question, video=redact_video(question.video)) for question in questions]


class VideoFingerprints:
    """Content hashes of the questions' videos, for the rows of a resumable run. Each file is read once."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        self._file_hashes: dict[str, str] = {}

    def _hash_file(self, file: str) -> str:
        if file not in self._file_hashes:
            try:
                self._file_hashes[file] = hash_content(file)
            except (VideoError, OSError):
                return "unreadable"
        return self._file_hashes[file]

    def get_fingerprint(self, question: Question) -> str:
        return hash_values(list(map(self._hash_file, question.files)))

    def open_video(self, question: Question) -> VideoSource | str | tuple[str, ...]:
        """Return the question's video, with the content that was fingerprinted. A URL is downloaded only once."""
        if not isinstance(question.video, str) or question.video.startswith("data:"):
            self.get_fingerprint(question)
            return question.video
        source = FileSource(question.video)
        if self._file_hashes.setdefault(question.video, source.content_hash) != source.content_hash:
            raise VideoError(f"{source.name}: the file's content hash changed during the run.")
        return source

    def validate_rows(self, rows: Mapping[str, Record], path: Path) -> None:
        """Raise `ValueError` if a row of the file `path` has a different fingerprint than its question's video."""
        completed_questions = [question for question in self.questions if question.id in rows]
        with create_progress_bar("Comparing videos", len(completed_questions), "question") as progress:
            for question in completed_questions:
                if rows[question.id].get("fingerprint") != self.get_fingerprint(question):
                    video = get_display_name(question.video) if isinstance(question.video, str) else "its frame list"
                    raise ValueError(
                        f"Cannot resume {path}: the video of {question.origin or question.id} ({video}) has "
                        f"changed or cannot be read. {OVERWRITE_HINT}"
                    )
                progress.update()


def start_run(
    log: RunLog,
    settings: Mapping[str, object],
    fingerprints: VideoFingerprints,
    notes: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> set[str]:
    """Start or resume `log`, also validating versions and videos. Return the ids of the completed questions."""
    rows = log.start_or_resume(
        {"version": __version__, "reader_version": READER_VERSION, **settings}, notes, overwrite
    )
    fingerprints.validate_rows(rows, log.path)
    return set(rows)


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on the main process, and broadcast its result or error. Every process must call this."""
    from accelerate.utils import gather_object

    results: list[T | Exception] = []
    if get_distributed_state().is_main_process:
        try:
            results.append(function())
        except (ValueError, OSError) as error:
            results.append(error)
    (result,) = gather_object(results)
    if isinstance(result, Exception):
        raise result
    return result


def iterate_video_groups[T](
    questions: Sequence[Question],
    is_done: Callable[[Question], bool],
    load_video: Callable[[Question], T],
    failures: DecodeFailureTracker,
    description: str,
) -> Iterator[tuple[list[Question], T]]:
    """Yield this process's pending questions by video, with the result of `load_video`, and skip failed videos."""
    for group, future in iterate_video_batches(questions, is_done, load_video, description):
        try:
            video = future.result()
        except VideoError as error:
            failures.record_failure(error, group[0])
        else:
            yield group, video
    failures.log_failures()


def iterate_video_batches[T](
    questions: Sequence[Question],
    is_done: Callable[[Question], bool],
    load_video: Callable[[Question], T],
    description: str,
    batch_size: int | None = None,
) -> Iterator[tuple[list[Question], Future[T]]]:
    """Yield this process's pending questions by video, with the future of `load_video`, prefetching one video."""
    shard = get_process_shard(group_questions_by_video(questions))
    groups = [pending for group in shard if (pending := [question for question in group if not is_done(question)])]
    question_count = sum(map(len, shard))
    progress = tqdm(
        desc=description,
        total=question_count,
        initial=question_count - sum(map(len, groups)),
        unit="question",
        disable=not get_distributed_state().is_local_main_process,
    )
    with progress, ThreadPoolExecutor(1) as executor:
        futures = [executor.submit(load_video, group[0]) for group in groups[:1]]
        for next_index, group in enumerate(groups, 1):
            if next_index < len(groups):
                futures.append(executor.submit(load_video, groups[next_index][0]))
            future = futures.pop(0)
            for batch in batched(group, batch_size or len(group)):
                yield list(batch), future
                progress.update(len(batch))
