"""The page's JSON data: each question with its answers and frames."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from ...runs.run_log import Record
from ...utils.progress import create_progress_bar
from ...video import READER_VERSION
from ..metrics import Summary
from .comparisons import classify_change, describe_result, format_intervals, format_options, get_frame_selection
from .sources import FramesUnavailableError, RecordedVideo
from .thumbnails import MAX_THUMBNAILS, read_thumbnails, select_thumbnails, subsample_timestamps

STRIP_NAMES = ("base", "added", "repeated")
logger = logging.getLogger(__name__)


def build_page_data(
    summary: Summary, rows: Sequence[Record], results_directory: Path, video_root: str | None
) -> Record:
    """Return `images`, and `questions`, whose frames are `[timestamp, index into images or None]`."""
    names = list(summary.strategies)
    # If the frames exceed the size limit, the questions whose answer changed keep theirs.
    prioritized_rows = sorted(rows, key=lambda row: all(classify_change(row, name) == "unchanged" for name in names))
    strip_length, question_count, timestamps_by_video = select_thumbnails(
        [(RecordedVideo.from_row(row), _list_strips(row, names)) for row in prioritized_rows]
    )
    excluded_ids = {row["id"] for row in prioritized_rows[question_count:]}
    image_indices: dict[str, int] = {}
    indices_by_video: dict[RecordedVideo, dict[float, int]] = {}
    errors_by_video: dict[RecordedVideo, str] = {}
    with create_progress_bar("Reading frames", len(timestamps_by_video), "video") as progress:
        for video, timestamps in timestamps_by_video.items():
            try:
                if summary.settings.get("reader_version", READER_VERSION) != READER_VERSION:
                    raise FramesUnavailableError("the run used a different version of the video reader")
                images = read_thumbnails(video, timestamps, results_directory, video_root)
            except FramesUnavailableError as error:
                errors_by_video[video] = str(error)
            else:
                indices_by_video[video] = {
                    timestamp: image_indices.setdefault(image, len(image_indices))
                    for timestamp, image in images.items()
                }
            progress.update()
    questions: list[Record] = []
    for row in rows:
        video = RecordedVideo.from_row(row)
        indices, cause = indices_by_video.get(video, {}), errors_by_video.get(video)
        if row["id"] in excluded_ids:
            indices, cause = {}, f"the page reached its limit of {MAX_THUMBNAILS:,} frames (select a --group)"
        results = [describe_result(row, name) | _describe_frames(row, name, strip_length, indices) for name in names]
        questions.append(_describe_question(row) | {"results": results, "frame_error": cause})
    for cause, count in Counter(filter(None, (question["frame_error"] for question in questions))).items():
        logger.warning("No frames for %d of %d questions: %s.", count, len(questions), cause)
    return {"questions": questions, "images": list(image_indices)}


def _list_strips(row: Record, strategy_names: Sequence[str]) -> list[list[float]]:
    selections = [get_frame_selection(row, name) for name in strategy_names]
    return [getattr(selection, strip_name) for selection in selections for strip_name in STRIP_NAMES]


def _describe_frames(row: Record, strategy_name: str, strip_length: int, image_indices: Mapping[float, int]) -> Record:
    selection = get_frame_selection(row, strategy_name)
    strips = {}
    for strip_name in STRIP_NAMES:
        if timestamps := getattr(selection, strip_name):
            displayed_timestamps = subsample_timestamps(timestamps, strip_length)
            frames = [[timestamp, image_indices.get(timestamp)] for timestamp in displayed_timestamps]
            strips[strip_name] = {"count": len(timestamps), "frames": frames}
    return {"strips": strips, "omitted_count": selection.omitted_count}


def _describe_question(row: Record) -> Record:
    options = format_options(row)
    return {
        "id": row["id"],
        # `PureWindowsPath` splits at both separators, so no directory of any system reaches the page.
        "video": "frame list" if "frame_list" in row else PureWindowsPath(row["video"]).name,
        "question": row.get("question"),
        "options": list(options.values()),
        "expected": options.get(row["answer"], row["answer"]),
        "spans": format_intervals(row["spans"]),
        "groups": [f"{group}={label}" for group, labels in row["groups"].items() for label in labels],
    }
