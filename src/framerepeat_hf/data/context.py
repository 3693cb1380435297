"""The state that all rows of a question file share: the video root, the loading arguments and companion files."""

import os
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from .cell_parsers import Row, parse_list, parse_object, parse_text
from .questions import URL_PREFIXES
from .subtitle_files import SUBTITLE_SUFFIXES
from .tables import load_json

_VIDOR_NAMES_FILE, _GQA_SPANS_GLOB = "map_vid_vidorID.json", "*gsub_*.json"
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v", ".mpg", ".mpeg", ".flv", ".wmv", ".ts", ".gif")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_COMPLETE_SUFFIXES = (*VIDEO_SUFFIXES, *_IMAGE_SUFFIXES, *SUBTITLE_SUFFIXES)


def is_companion_file(file: Path) -> bool:
    """Return whether `file` contains data that a benchmark's question file refers to, and no questions."""
    return file.match(_VIDOR_NAMES_FILE) or file.match(_GQA_SPANS_GLOB) or is_answer_file(file)


def is_answer_file(file: Path) -> bool:
    """Return whether `file` is ActivityNet-QA's `{split}_a.json`, which is read with its `{split}_q.json`."""
    match = re.fullmatch(r"(train|val|test)_a\.json", file.name)
    return bool(match and file.with_name(f"{match[1]}_q.json").exists())


def _resolve_path(path: str) -> str | None:
    """Return the existing path that `path` names. A video ID omits the file extension, and may contain dots."""
    if path.lower().endswith(_COMPLETE_SUFFIXES):
        return path if os.path.exists(path) else None
    suffixes = ("", *VIDEO_SUFFIXES, *map(str.upper, VIDEO_SUFFIXES))
    file = next((path + suffix for suffix in suffixes if os.path.isfile(path + suffix)), None)
    return file or (path if os.path.isdir(path) else None)


def _expand_directory(path: str) -> str | tuple[str, ...]:
    """Return the images in `path` in natural order (2.jpg before 10.jpg), or `path` if it contains none."""
    if path.lower().endswith(VIDEO_SUFFIXES) or not os.path.isdir(path):
        return path
    names = [name for name in os.listdir(path) if name.lower().endswith(_IMAGE_SUFFIXES) and name[0] != "."]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return tuple(os.path.join(path, name) for name in names) or path


class DatasetContext:
    """The context of one question file, or of in-memory rows. `name` is the file's stem or the dataset's config."""

    def __init__(
        self, file: Path | None, video_root: str | Path | None, index_base: int | None, subtitles: bool, name: str
    ) -> None:
        self.file = file
        self.name = name
        self.root = os.path.abspath(os.path.expanduser(video_root or (file.parent if file else ".")))
        self.index_base = index_base
        self.use_subtitles = subtitles
        self.has_digit_answers = False
        # Few rows need this property of the whole file, so it is computed on demand.
        self.is_open_ended: Callable[[], bool] = lambda: False
        # Many rows refer to the same video, and resolving it can access the disk.
        self._find_path_cached = lru_cache(maxsize=2**16)(self._find_path)
        self._expand_directory_cached = lru_cache(maxsize=2**16)(_expand_directory)

    def find_path(self, *names: object) -> str:
        """Return the first of `names` that exists under the video root, or the first if none exists."""
        return self._find_path_cached(*(name if isinstance(name, str) else parse_text(name) for name in names))

    def find_video(self, *names: object) -> str | tuple[str, ...]:
        """Return the result of `find_path`, or the frames in it if it is a directory of images."""
        return self._expand_directory_cached(self.find_path(*names))

    def _find_path(self, *names: str) -> str:
        first_name = names[0].strip()
        if not first_name:
            raise ValueError(f"expected a non-empty path, got {names[0]!r}")
        if first_name.startswith(URL_PREFIXES):
            return first_name
        if first_name.startswith("file://"):
            names = (first_name[7:], unquote(first_name[7:]))
        paths = [os.path.normpath(os.path.join(self.root, os.path.expanduser(name))) for name in names]
        if len(paths) == 1 and paths[0].lower().endswith(_COMPLETE_SUFFIXES):
            return paths[0]
        return next(filter(None, map(_resolve_path, paths)), paths[0])

    def _read_companion_files(self, pattern: str) -> Row:
        content: Row = {}
        for file in sorted(self.file.parent.glob(pattern)) if self.file else []:
            content |= parse_object(load_json(file))
        return content

    @cached_property
    def vidor_names(self) -> Row:
        return self._read_companion_files(_VIDOR_NAMES_FILE)

    @cached_property
    def gqa_spans(self) -> Row:
        if spans := self._read_companion_files(_GQA_SPANS_GLOB):
            return spans
        raise ValueError("NExT-GQA requires its gsub_*.json file in the directory of the question file")

    @cached_property
    def activitynet_answers(self) -> dict[object, Row]:
        """The rows of ActivityNet-QA's answer file, by `question_id`."""
        file = self.file and self.file.with_name(f"{self.name.removesuffix('_q')}_a.json")
        if not file or not file.is_file():
            raise ValueError("'answer' is missing, and ActivityNet-QA's *_a.json is not in the same directory")
        return {row.get("question_id"): row for row in map(parse_object, parse_list(load_json(file)))}
