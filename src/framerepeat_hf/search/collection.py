"""Expansion of files, directories and URLs into a list of videos."""

import os
from collections.abc import Callable, Iterable, Iterator

from ..data.context import VIDEO_SUFFIXES
from ..video.input_files import find_local_path

VideoPath = str | os.PathLike[str]
SEARCHED_SUFFIXES = (*VIDEO_SUFFIXES, ".3gp", ".asf", ".dv", ".m2ts", ".mts", ".mxf", ".ogv")


def list_videos(videos: VideoPath | Iterable[VideoPath], on_error: Callable[[OSError], None]) -> list[str]:
    """Return each file or URL of `videos` once. `on_error` receives the error of a directory that cannot be listed."""
    is_single = isinstance(videos, str | bytes | os.PathLike) or not isinstance(videos, Iterable)
    videos_by_identity: dict[str, str] = {}
    for entry in [videos] if is_single else videos:  # type: ignore[union-attr]
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"Expected videos to be files, directories or URLs, got {type(entry).__name__}.")
        if not (name := os.fspath(entry)):
            raise ValueError("Expected videos to be files, directories or URLs, got an empty string.")
        for video in _expand_directory(name, on_error):
            path = find_local_path(video)
            videos_by_identity.setdefault(os.path.realpath(path) if path else video, video)
    return list(videos_by_identity.values())


def _expand_directory(name: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """Yield the videos under the directory `name` in sorted order, or `name` itself if it is not a directory."""
    path = find_local_path(name)
    if path is None or not os.path.isdir(path):
        yield name
        return
    visited_directories: set[str] = set()
    for parent, directories, files in os.walk(
        name if os.path.isdir(name) else path, onerror=on_error, followlinks=True
    ):
        # Symbolic links can form a cycle.
        if (real_path := os.path.realpath(parent)) in visited_directories:
            directories.clear()
            continue
        visited_directories.add(real_path)
        directories[:] = sorted(directory for directory in directories if not directory.startswith("."))
        for file in sorted(files):
            if file.lower().endswith(SEARCHED_SUFFIXES) and not file.startswith("."):
                yield os.path.join(parent, file)
