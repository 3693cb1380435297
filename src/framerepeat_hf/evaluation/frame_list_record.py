"""The part of a result row that identifies the image files of a frame list, for the HTML report."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.questions import Question
from ..runs.run_log import Record
from ..runs.runner import VideoFingerprints
from ..session import Answer, VideoSession
from ..video.input_files import find_local_path, get_display_name
from .metrics import TIMESTAMP_DIGITS


def build_frame_list_record(
    question: Question,
    answers: Iterable[Answer],
    session: VideoSession,
    fingerprints: VideoFingerprints,
    results_directory: Path,
) -> Record:
    """Return the files that any of `answers` used, relative to `results_directory`, with timestamps and a hash."""
    source_timestamps = session.get_request().source.times
    used_timestamps = [timestamp for answer in answers for timestamp in answer.timestamps]
    frame_indices = np.flatnonzero(np.isin(source_timestamps, used_timestamps))
    files = tuple(question.files[frame_index] for frame_index in frame_indices)
    return {
        "files": [_get_relative_name(file, results_directory) for file in files],
        "timestamps": [round(timestamp, TIMESTAMP_DIGITS) for timestamp in source_timestamps[frame_indices].tolist()],
        "fingerprint": fingerprints.get_fingerprint(replace(question, video=files)),
    }


def _get_relative_name(file: str, directory: Path) -> str:
    if (path := find_local_path(file)) is None:
        return get_display_name(file)
    try:
        return os.path.relpath(path, directory)
    except ValueError:  # a different drive on Windows
        return path
