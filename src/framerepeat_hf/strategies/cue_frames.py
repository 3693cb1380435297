"""The frames at the cues that a question quotes or paraphrases."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from ..data.subtitles import Cue, quoted_cues
from ..query.parser import Query
from ..query.speech_topics import extract_topic, refers_to_speech
from ..speech.similarity import score_cues
from .ranking import rank_indices
from .request import VideoRequest

FRAMES_PER_CUE, MAX_CUE_SHARE = 3, 0.5
# Cosines above the median cue's, tuned on the design split of benchmarks/narrated_slides.py. A question that does not
# refer to speech needs the higher one, since its cue frames would replace frames that the scorer found.
MIN_SPEECH_SIMILARITY, MIN_SIMILARITY = 0.15, 0.3
MAX_SIMILARITY_GAP = 0.05  # between the best cue and another one that is kept


def find_cue_frames(request: VideoRequest, query: Query, events: Sequence[Query], max_frames: int) -> list[int]:
    """Return at most `max_frames` source indices at the cues that `query` quotes, or else that `events` paraphrase."""
    if not request.cues:
        return []
    cues = (quoted_cues(query.question, request.cues) or _find_similar_cues(request, query, events))[:max_frames]
    per_cue = max(1, min(FRAMES_PER_CUE, max_frames // max(1, len(cues))))
    times = [cue.start + (cue.end - cue.start) * (step + 0.5) / per_cue for cue in cues for step in range(per_cue)]
    indices = request.source.get_frame_indices_at(np.array(times)).clip(request.span[0], request.span[-1])
    if not request.can_select:
        indices = np.array(request.base_indices)[np.abs(indices[:, None] - request.base_indices).argmin(1)]
    return sorted(set(indices.tolist()))


def _find_similar_cues(request: VideoRequest, query: Query, events: Sequence[Query]) -> list[Cue]:
    """Return the matching cues by priority. The events are served round-robin."""
    min_similarity = MIN_SPEECH_SIMILARITY if refers_to_speech(query.question) else MIN_SIMILARITY
    matches = []
    for event in events:
        scores = score_cues(extract_topic(event.question), request.cues, request.scorer_config)
        match_count = int((scores >= max(min_similarity, float(scores.max()) - MAX_SIMILARITY_GAP)).sum())
        matches.append([request.cues[index] for index in rank_indices(scores)[:match_count]])
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*matches)))))
