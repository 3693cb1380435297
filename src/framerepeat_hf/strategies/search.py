"""Coarse-to-fine search: score a bounded number of frames uniformly, and then more around the best ones."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, normalize

from ..query.parser import Query
from ..scoring import BaseScorer
from ..scoring.base import iterate_chunks, score_frames
from ..scoring.candidates import CandidateFrames, group_duplicate_runs
from ..video import Video, sample_uniform_indices
from .logits import compute_logits
from .ranking import rank_indices
from .request import VideoRequest

DENSE_FPS = 2
DENSE_FRAMES_PER_BASE_FRAME, COARSE_FRAMES_PER_BASE_FRAME, MAX_BUDGET_SCALED_FRAMES = 4, 8, 512
COARSE_INTERVAL_SECONDS, MAX_COARSE_FRAMES = 6, 2048
REFINED_FRAMES, MIN_REFINED_FRAMES_PER_QUERY, FINE_FRAMES_PER_SIDE = 6, 2, 2
MIN_LONG_VIDEO_SECONDS = 600
# The shortlist has the best drafts, and all within a margin that covers the drafts' error.
MIN_SHORTLIST_FRAMES, SHORTLIST_LOGIT_MARGIN = 16, 5
THUMBNAIL_SIZE = 16
DUPLICATE_FEATURE_COSINE, DUPLICATE_THUMBNAIL_COSINE = 0.985, 0.999


@dataclass(frozen=True)
class SearchResult:
    """The scored frames in time order. They include every base frame."""

    frame_indices: list[int]  # into the source
    timestamps: list[float]
    scores: torch.Tensor  # (queries, frames)
    duplicate_group_ids: torch.Tensor  # equal within a run of near-duplicates
    is_long_video: bool = False

    def find_candidate_indices(self, frame_indices: list[int]) -> list[int]:
        """Return the index of the scored frame that is nearest to each of the source's `frame_indices`."""
        scored_indices = np.array(self.frame_indices)
        return np.searchsorted((scored_indices[1:] + scored_indices[:-1]) / 2, frame_indices).tolist()


def _score_queries(frames: CandidateFrames | Video, queries: list[Query], scorer: BaseScorer) -> torch.Tensor:
    return torch.stack([score_frames(scorer, frames, query) for query in queries])


def _group_duplicates(frames: CandidateFrames | Video, scorer: BaseScorer) -> torch.Tensor:
    features, min_cosine = scorer.encode_frames(frames), DUPLICATE_FEATURE_COSINE
    if features is None:
        size = 2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE
        videos = iterate_chunks(replace(frames, size=size) if isinstance(frames, CandidateFrames) else frames)
        features, min_cosine = torch.cat([_embed_thumbnails(video) for video in videos]), DUPLICATE_THUMBNAIL_COSINE
    features = normalize(features, dim=-1)
    return torch.tensor(group_duplicate_runs(features, lambda feature, first: feature @ first >= min_cosine))


def _embed_thumbnails(video: Video) -> torch.Tensor:
    """Encode pixel values as angles, so that the cosine similarity also distinguishes solid colors."""
    pixels = torch.stack([adaptive_avg_pool2d(frame / 255, THUMBNAIL_SIZE).flatten() for frame in video.frames])
    return torch.cat([(pixels * torch.pi / 2).cos(), (pixels * torch.pi / 2).sin()], dim=1)


def search_frames(
    request: VideoRequest, queries: list[Query], scorer: BaseScorer, count: int | None, extra_indices: list[int]
) -> SearchResult:
    """Score the base frames, `extra_indices`, and `count` uniform frames. None derives `count` from the duration."""
    if not request.can_select:
        scores, group_ids = _score_queries(request.video, queries, scorer), _group_duplicates(request.video, scorer)
        return SearchResult(request.base_indices, request.video.timestamps, scores, group_ids)
    dense_count, coarse_count = _count_search_frames(request)
    is_coarse = coarse_count < dense_count and not count
    if count:
        indices = sample_uniform_indices(request.source, request.span, count)
    else:
        indices = _subdivide_base_intervals(request, min(dense_count, coarse_count), is_coarse)
    indices = sorted({*indices, *request.base_indices, *extra_indices})
    frames = request.get_candidates(indices, allows_approximation=True)
    is_long_video = is_coarse and request.source.get_range_duration(request.span) >= MIN_LONG_VIDEO_SECONDS
    if is_long_video and scorer.supports_drafts:
        frames = replace(frames, shortlist=frozenset())
    scores = _score_queries(frames, queries, scorer)
    if is_coarse and (fine_indices := _sample_fine_indices(frames, scores, len(request.span) / dense_count)):
        unsorted_indices = frames.frame_indices + fine_indices
        frames = replace(frames, frame_indices=sorted(unsorted_indices))
        if scorer.has_absolute_scores:
            fine_scores = _score_queries(replace(frames, frame_indices=fine_indices), queries, scorer)
            scores = torch.cat([scores, fine_scores], dim=1)[:, np.argsort(unsorted_indices).tolist()]
        else:
            scores = _score_queries(frames, queries, scorer)
    if frames.shortlist is not None:
        frames = replace(frames, shortlist=_select_shortlist(frames, scores, scorer))
        scores = _score_queries(frames, queries, scorer)
    group_ids = _group_duplicates(frames, scorer)
    return SearchResult(frames.frame_indices, frames.timestamps, scores, group_ids, is_long_video)


def _select_shortlist(frames: CandidateFrames, draft_scores: torch.Tensor, scorer: BaseScorer) -> frozenset[int]:
    """Return the source indices to encode in full. Where drafts cannot distinguish frames, that is all of them."""
    shortlist: set[int] = set()
    for scores in draft_scores:
        logits = compute_logits(scores, scorer)
        count = max(MIN_SHORTLIST_FRAMES, int((logits >= logits.max() - SHORTLIST_LOGIT_MARGIN).sum()))
        shortlist.update(frames.frame_indices[index] for index in rank_indices(logits)[:count])
    return frozenset(shortlist)


def _count_search_frames(request: VideoRequest) -> tuple[int, int]:
    """Return the frame counts of a dense search and of a coarse pass."""
    seconds = request.source.get_range_duration(request.span)
    min_dense_count = min(DENSE_FRAMES_PER_BASE_FRAME * request.budget, MAX_BUDGET_SCALED_FRAMES)
    min_coarse_count = min(COARSE_FRAMES_PER_BASE_FRAME * request.budget, MAX_BUDGET_SCALED_FRAMES)
    dense_count = min(len(request.span), max(int(DENSE_FPS * seconds), min_dense_count))
    return dense_count, max(min_coarse_count, min(int(seconds / COARSE_INTERVAL_SECONDS), MAX_COARSE_FRAMES))


def _subdivide_base_intervals(request: VideoRequest, count: int, is_coarse: bool) -> list[int]:
    """Return the indices between the base frames that make about `count` uniform frames together with them."""
    source, span, interval_count = request.source, request.span, request.budget - 1
    if not interval_count:
        return sample_uniform_indices(source, span, count, keyframes=is_coarse)
    steps = max(1, (math.floor if is_coarse else math.ceil)((count - 1) / interval_count))
    if interval_count * steps + 1 >= len(span):
        return list(span)
    # A keyframe decodes without the frames before it.
    frame_indices = sample_uniform_indices(source, span, interval_count * steps + 1, keyframes=is_coarse)
    return [frame_index for index, frame_index in enumerate(frame_indices) if index % steps]


def _sample_fine_indices(frames: CandidateFrames, scores: torch.Tensor, min_step: float) -> list[int]:
    """Return new source indices between each query's best `frames` and their neighbors."""
    indices = frames.frame_indices
    fine_indices: list[int] = []
    for query_scores in scores:
        for best in rank_indices(query_scores)[: max(MIN_REFINED_FRAMES_PER_QUERY, REFINED_FRAMES // len(scores))]:
            for neighbor in indices[max(0, best - 1) : best + 2]:
                count = min(FINE_FRAMES_PER_SIDE, round(abs(neighbor - indices[best]) / min_step) - 1)
                fine_indices += np.linspace(indices[best], neighbor, max(0, count) + 2).round().astype(int).tolist()
    return sorted(set(fine_indices) - set(indices))
