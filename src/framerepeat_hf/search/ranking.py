"""`search_videos`, which ranks the moments of many videos against one text."""

import heapq
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import torch

from ..processing.config import build_scorer_config
from ..scoring import ClipScorer, SiglipScorer, load_scorer
from ..scoring.matching import compute_match_scores, encode_match_texts, resolve_min_score
from ..strategies.ranking import standardize_scores
from ..strategies.segments import find_peaks
from ..utils.caches import DiskCache
from ..utils.progress import create_progress_bar
from ..utils.redaction import redact_url
from ..utils.storage import get_default_cache_directory
from ..utils.validation import validate_count
from ..video import VideoError, validate_positive_numbers
from .collection import VideoPath, list_videos
from .indexing import IndexedVideo, index_video

logger = logging.getLogger(__name__)

MAX_QUERY_CHARACTERS = 2000
MAX_ERRORS_IN_MESSAGE = 5


@dataclass(frozen=True)
class Moment:
    """An interval of `video` in seconds, with the time (`peak`) and the cosine similarity of its best frame."""

    video: str
    start: float
    end: float
    peak: float
    score: float


class SearchResults(list[Moment]):
    """The matching moments, best first. An empty list means no match.

    Attributes:
        min_score: the threshold that was applied, or None if the encoder has no default.
        best_score: the score of the best frame, even if it is below `min_score`.
        unreadable: a message with the name and cause for each video or directory that was skipped.
    """

    def __init__(self, min_score: float | None = None) -> None:
        super().__init__()
        self.min_score, self.best_score, self.unreadable = min_score, -1.0, list[str]()


def search_videos(
    videos: VideoPath | Iterable[VideoPath],
    query: str,
    top_k: int = 10,
    *,
    fps: float | None = None,
    min_score: float | None = None,
    scorer: str | SiglipScorer | ClipScorer = "siglip",
    scorer_device: str | torch.device | None = None,
    scorer_dtype: str | torch.dtype | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> SearchResults:
    """Return the `top_k` moments that best match `query`, or an empty list if nothing matches.

    Args:
        videos: one or more files, URLs or directories. Directories are searched recursively.
        query: a description of what is visible.
        top_k: the maximum number of moments.
        fps: the sampling rate. By default 0.25, doubled for a short video until it has at least four frames.
        min_score: the lowest cosine similarity that is a match. -1 keeps every moment. Only the default encoder
            has a default, which is lower for a single video and for a query of up to three words.
        scorer: "siglip", "clip", either with ":ENCODER", or such a scorer.
        scorer_device: the encoder's device. By default the accelerator, if there is one.
        scorer_dtype: the encoder's dtype.
        cache_dir: the directory of the feature index. By default `$HF_HOME/framerepeat`.

    Raises:
        VideoError: if `videos` contains no readable video.
    """
    _validate_query(query)
    validate_count("top_k", 0 if top_k is None else top_k, 1)
    validate_positive_numbers(fps=fps)
    arguments = {"scorer_device": scorer_device, "scorer_dtype": scorer_dtype, "cache_dir": cache_dir}
    text_scorer = load_scorer(scorer, build_scorer_config(arguments, {}))
    if not isinstance(text_scorer, SiglipScorer | ClipScorer):
        raise ValueError(
            "Expected scorer to be 'siglip' or 'clip', whose scores are comparable between videos, "
            f"got {scorer if isinstance(scorer, str) else type(scorer).__name__!r}."
        )
    results = SearchResults()

    def record_error(error: Exception) -> None:
        logger.warning("Skipping an unreadable input: %s", error)
        results.unreadable.append(str(error))

    if not (names := list_videos(videos, record_error)):
        raise VideoError("Expected videos to contain at least one video file, but found none.")
    results.min_score = resolve_min_score(min_score, text_scorer, query, len(names))
    encoder, disk = text_scorer.encoder, text_scorer.scorer_config.disk or DiskCache(get_default_cache_directory())
    if not encoder.supports_language(query):
        raise ValueError(f"query={query!r} has no letters in a script that encoder={encoder.name!r} supports.")
    if results.min_score is None:
        logger.warning("encoder=%r has no default min_score, so every query returns moments.", encoder.name)
    text_features, indexed_count = encode_match_texts(text_scorer, [query]), 0
    threshold = -1 if results.min_score is None else results.min_score
    with create_progress_bar("Searching", len(names), "video") as progress:
        for name in names:
            try:
                indexed_video = index_video(name, fps, encoder, disk)
            except VideoError as error:
                record_error(error)
            else:
                scores = compute_match_scores(indexed_video.features, text_features)
                moments = _iterate_moments(redact_url(name), indexed_video, scores)
                matches = islice(takewhile(lambda moment: moment.score >= threshold, moments), top_k)
                results[:] = heapq.nlargest(top_k, [*results, *matches], key=lambda moment: moment.score)
                results.best_score, indexed_count = max(results.best_score, float(scores.max())), indexed_count + 1
            progress.update()
    if not indexed_count:
        raise VideoError(f"No video is readable: {' '.join(results.unreadable[:MAX_ERRORS_IN_MESSAGE])}")
    return results


def _validate_query(query: object) -> None:
    if not isinstance(query, str):
        raise TypeError(f"Expected query to be a string, got {type(query).__name__}.")
    if not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
        raise ValueError(f"Expected query to have 1 to {MAX_QUERY_CHARACTERS} characters, got {len(query.strip())}.")


def _iterate_moments(name: str, video: IndexedVideo, scores: torch.Tensor) -> Iterator[Moment]:
    """Yield disjoint moments, best first."""
    for peak, indices in find_peaks(standardize_scores(scores)):
        start, end = video.boundaries[indices.start], video.boundaries[indices.stop]
        yield Moment(name, start, end, video.timestamps[peak], float(scores[peak]))
