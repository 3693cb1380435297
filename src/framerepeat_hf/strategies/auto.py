"""The default strategy: keep every base frame, and add a few frames for each question."""

import math
from dataclasses import dataclass, replace

import torch

from ..plan import Plan
from ..query.events import split_into_events
from ..query.parser import Query
from ..query.speech_topics import refers_to_speech
from ..scoring import BaseScorer
from ..scoring.query_classifier import QueryType
from .base import Strategy
from .classification import get_query_type
from .conversation import QuestionTurn
from .cue_frames import MAX_CUE_SHARE, find_cue_frames
from .logits import compute_logits, get_unscorable_reason
from .placement import AFTER, IN_PLACE, PLACEMENTS, AddedFrames, build_plan, fit_added_frames
from .ranking import get_default_repeat_count
from .request import VideoRequest
from .search import SearchResult, search_frames
from .selection import select_added_frames
from .token_budget import get_max_added_frames

# On a model with one time step per video, each inserted unit delays all later frames by one step.
MAX_INSERTED_UNITS = 1
# In a long video the best frame is often a false match, so the added frames are spread over more peaks.
LONG_VIDEO_LOGIT_SCALE = 0.5


@dataclass(frozen=True)
class _SelectionResult:
    """One question's frame indices by priority. `reason` applies if there are none."""

    frame_indices: list[int]
    reason: str
    search_result: SearchResult | None = None


@dataclass(frozen=True)
class AutoStrategy(Strategy):
    """Keep the base frames, and add `k` of `candidates` frames, after the video or in place."""

    action = "auto"
    selects_frames = True

    k: int | None = None
    candidates: int | None = None
    placement: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placement not in (None, *PLACEMENTS):
            raise ValueError(f"placement must be {AFTER!r} or {IN_PLACE!r}, got {self.placement!r}.")

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        *earlier_questions, last_question = request.questions or [QuestionTurn(query)]
        additions: list[AddedFrames] = []
        for question in (*earlier_questions, replace(last_question, query=query)):
            placement = self._get_placement(request, question, scorer, is_first=not additions)
            selection = self._select_frames(request, question, placement, scorer)
            addition = AddedFrames(question, selection.frame_indices, placement)
            additions = fit_added_frames(request, additions, addition, self.k)
        plan, frame_indices = build_plan(request, additions)
        plan = replace(plan, question=query.text, reason=_format_reason(request, additions[-1], selection))
        if (result := selection.search_result) is None:
            return plan
        scores = result.scores.amax(0)
        frame_scores = scores[result.find_candidate_indices(frame_indices)]
        return replace(plan, scores=frame_scores, pool_timestamps=result.timestamps, pool_scores=scores.tolist())

    def classify_question(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> QueryType:
        return get_query_type(query, scorer, request.scorer_config)

    def _get_placement(self, request: VideoRequest, question: QuestionTurn, scorer: BaseScorer, is_first: bool) -> str:
        adapter = request.adapter
        if self.placement == AFTER and not request.can_append:
            raise ValueError(f"placement={AFTER!r} is not supported for {adapter.name}. Use placement={IN_PLACE!r}.")
        if question.follows_completion or not is_first:
            return AFTER
        # The last appended frame biases an answer about order. With pairs, insertion would halve the event count.
        can_insert_freely = adapter.frames_per_unit == 1 and adapter.supports_nonuniform_timestamps
        if not self.placement and can_insert_freely and self._is_order_question(request, question.query, scorer):
            return IN_PLACE
        would_shift_times = not adapter.supports_nonuniform_timestamps and (self.k or 0) > adapter.frames_per_unit
        repeats_in_place = request.decoded is not None and not would_shift_times
        return self.placement or (AFTER if request.can_append and not repeats_in_place else IN_PLACE)

    def _is_order_question(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> bool:
        is_scored = self.k != 0 and not get_unscorable_reason(query, scorer)
        return is_scored and self.classify_question(request, query, scorer) is QueryType.ORDER

    def _get_max_frames(self, request: VideoRequest, question: QuestionTurn, placement: str) -> int:
        """Return how many distinct frames `question` may add. In place, each one fills a whole unit."""
        unit_size = request.adapter.frames_per_unit if placement == IN_PLACE else 1
        if self.k is not None:
            return math.ceil(self.k / unit_size)
        shard_index, shard_count = question.shard
        max_units = len(range(shard_index, get_max_added_frames(request.budget) // unit_size, shard_count))
        if placement == IN_PLACE and not request.adapter.supports_nonuniform_timestamps:
            return min(max_units, MAX_INSERTED_UNITS)
        if placement == IN_PLACE and request.decoded is not None:
            return min(max_units, get_default_repeat_count(request.budget, unit_size) // unit_size)
        return max_units

    def _select_frames(
        self, request: VideoRequest, question: QuestionTurn, placement: str, scorer: BaseScorer
    ) -> _SelectionResult:
        query, max_frames = question.query, self._get_max_frames(request, question, placement)
        if placement == AFTER and not request.can_append:
            return _SelectionResult([], f"{request.adapter.name} supports added frames for the first question only")
        if not max_frames:
            return _SelectionResult([], "the limit on added frames is 0")
        max_cue_frames = math.ceil(MAX_CUE_SHARE * max_frames)
        if reason := get_unscorable_reason(query, scorer):
            return _SelectionResult(find_cue_frames(request, query, [], max_cue_frames), reason)
        query_type = self.classify_question(request, query, scorer)
        if query_type is QueryType.WHOLE_VIDEO:
            # A question such as "What does she say about the budget?" still refers to a moment of the speech.
            events = [query] if refers_to_speech(query.question) else []
            cue_indices = find_cue_frames(request, query, events, max_cue_frames)
            return _SelectionResult(cue_indices, "the question is about the whole video")
        events = split_into_events(query) if query_type is QueryType.ORDER else [query]
        cue_indices = find_cue_frames(request, query, events, max_cue_frames)
        result = search_frames(request, events, scorer, self.candidates, cue_indices)
        logits = torch.stack([compute_logits(scores, scorer) for scores in result.scores])
        logits *= LONG_VIDEO_LOGIT_SCALE if result.is_long_video else 1
        base_indices = result.find_candidate_indices(request.base_indices)
        selected = select_added_frames(logits, result.duplicate_group_ids, base_indices, max_frames, bool(self.k))
        frame_indices = list(dict.fromkeys(cue_indices + [result.frame_indices[index] for index in selected]))
        return _SelectionResult(frame_indices[:max_frames], "the scores have no peak", result)


def _format_reason(request: VideoRequest, addition: AddedFrames, selection: _SelectionResult) -> str:
    prefix, result = f"All {request.budget} base frames", selection.search_result
    if not addition.frame_indices:
        reason = "the context is full" if selection.frame_indices else selection.reason
        return f"{prefix} and no added one, since {reason}."
    origin = f"of {len(result.frame_indices)} scored frames" if result else "at the matching subtitles"
    location = "after the video" if addition.placement == AFTER else "in place"
    return f"{prefix}, and {len(addition.frame_indices)} {origin} added {location}."
