"""Locating the files of a result row, and verifying that they have the content that was evaluated."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from ...runs.run_log import Record
from ...utils.storage import get_file_hash, hash_values
from ...video import VideoSource, is_url, open_video
from ...video.input_files import resolve_local_path


class FramesUnavailableError(Exception):
    """A row's frames cannot be displayed. The message appears in the page, so it contains no path."""


@dataclass(frozen=True)
class RecordedVideo:
    """
    Attributes:
        files: the video's file, or the used files of a frame list.
        fingerprint: the hash of their content during the evaluation. Format 1 stores none.
        timestamps: the timestamp of each file of a frame list. None for a video file.
    """

    files: tuple[str, ...]
    fingerprint: str | None
    timestamps: tuple[float, ...] | None = None

    @classmethod
    def from_row(cls, row: Record) -> "RecordedVideo":
        if frame_list := row.get("frame_list"):
            return cls(tuple(frame_list["files"]), frame_list["fingerprint"], tuple(frame_list["timestamps"]))
        return cls((row["video"],), row.get("fingerprint"))

    def open_source(self, results_directory: Path, video_root: str | None) -> tuple[VideoSource, np.ndarray]:
        """Return the verified video and the timestamp of each of its frames."""
        paths = self._find_verified_paths(results_directory, video_root)
        source = open_video(paths[0] if self.timestamps is None else paths)
        return source, source.times if self.timestamps is None else np.array(self.timestamps)

    def _find_verified_paths(self, results_directory: Path, video_root: str | None) -> list[str]:
        if self.fingerprint is None:
            raise FramesUnavailableError("results of format 1 store no hash to verify the video")
        cause = "the video was not found"
        if any(map(is_url, self.files)):
            cause = "the video is a URL, which is not downloaded"
        for paths in self._iterate_candidate_paths(results_directory, video_root):
            if all(map(os.path.isfile, paths)):
                if hash_values(list(map(get_file_hash, paths))) == self.fingerprint:
                    return paths
                cause = "the video's content differs from the evaluated content"
        raise FramesUnavailableError(cause)

    def _iterate_candidate_paths(self, results_directory: Path, video_root: str | None) -> Iterator[list[str]]:
        """Yield the recorded paths, then every suffix of them under `video_root` and `results_directory`."""
        if self.timestamps is None:
            yield [resolve_local_path(self.files[0])]
        else:
            yield [os.path.abspath(results_directory / file) for file in self.files]
        file_parts = [PurePath(file).parts for file in self.files]
        for directory in [Path(video_root), results_directory] if video_root else [results_directory]:
            for start in range(min(map(len, file_parts), default=0)):
                yield [os.path.join(directory, *parts[start:]) for parts in file_parts]
