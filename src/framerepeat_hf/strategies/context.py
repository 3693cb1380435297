"""Allocation of a conversation's context to its text, its videos and their added frames."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ..data.subtitle_files import get_transcription_model
from ..data.subtitles import subtitle_text
from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..models.template_parser import Turn
from ..scoring import ScorerConfig
from ..video import FileSource, is_video_file
from ..video.sampling_config import SamplingConfig
from .base import Strategy
from .config import COMPLETION_TOKENS, ProcessorConfig
from .conversation import get_video_contexts, join_texts
from .request import VideoRequest, load_transcript, open_timed_source
from .text_tokens import count_text_tokens
from .transcript_budget import TranscriptBudget
from .transcripts import Transcript

TEMPLATE_TOKENS_PER_TURN = 8


def open_requests(
    config: ProcessorConfig,
    adapter: ModelAdapter,
    strategy: Strategy,
    turns: Sequence[Turn],
    videos: Sequence[tuple[object, SamplingConfig]],
    processor_kwargs: ProcessorKwargs | None = None,
    completion_tokens: int = 0,
    scorer_config: ScorerConfig | None = None,
    is_rendered: bool = False,
) -> list[VideoRequest]:
    """Return a request for each of a conversation's `videos`, with its questions, subtitles and spare tokens.

    A video is fitted to the turns before the next assistant turn, so later turns do not change its frames. The
    videos are fitted to the whole conversation only if it would otherwise exceed the context limit.

    With `is_rendered`, the text of `turns` already contains the subtitles.
    """
    limit, extra_tokens = config.get_context_limit(adapter), max(0, completion_tokens - COMPLETION_TOKENS)
    samplings = [sampling for _, sampling in videos]
    videos = [(_open_subtitled_file(video, sampling), sampling) for video, sampling in videos]
    full_text = join_texts(turns)
    if is_rendered:
        transcripts = [load_transcript(*video, scorer_config).match_rendered_text(full_text) for video in videos]
    else:
        budget = TranscriptBudget(config, adapter, strategy, processor_kwargs, scorer_config, extra_tokens)
        transcripts = load_prompt_transcripts(budget, turns, videos)

    @cache
    def count_prompt_tokens(text: str, video_count: int) -> int:
        subtitles = [] if is_rendered else [subtitle_text(entry.prompt_cues) for entry in transcripts[:video_count]]
        return count_text_tokens(adapter, "".join([text, *subtitles]), limit)

    def open_request(video: object, sampling: SamplingConfig, text: str, video_count: int) -> VideoRequest:
        budget_arguments = count_prompt_tokens(text, video_count), video_count, extra_tokens
        return config.open_request(adapter, video, sampling, strategy, processor_kwargs, *budget_arguments)

    # Counted first, so that text that cannot fit is rejected before it is parsed or scored.
    text_tokens = count_prompt_tokens(full_text, len(videos)) + TEMPLATE_TOKENS_PER_TURN * len(turns)
    available_tokens = limit - text_tokens - COMPLETION_TOKENS - extra_tokens
    contexts = get_video_contexts(turns)
    requests = [
        open_request(video, sampling, context.text, context.video_count)
        for (video, sampling), context in zip(videos, contexts, strict=True)
    ]
    repeat_costs = [request.count_tokens(strategy.count_extra_frames(request.budget, adapter)) for request in requests]
    if sum(request.base_tokens for request in requests) + sum(repeat_costs) > available_tokens:
        for index, request in enumerate(requests):
            if isinstance(request.source, FileSource):
                requests[index] = open_request(request.source, samplings[index], full_text, len(videos))
    spare_tokens = max(0, available_tokens - sum(request.base_tokens for request in requests)) // max(1, len(requests))
    requests = [replace(request, spare_tokens=spare_tokens, scorer_config=scorer_config) for request in requests]
    return [
        replace(request, questions=context.questions, transcript=transcript)
        for request, context, transcript in zip(requests, contexts, transcripts, strict=True)
    ]


def load_prompt_transcripts(
    budget: TranscriptBudget, turns: Sequence[Turn], videos: Sequence[tuple[object, SamplingConfig]]
) -> list[Transcript]:
    """Return the transcript of each of `videos`, with the cues that fit in the prompt."""
    videos = [(_open_transcribed_file(video, sampling), sampling) for video, sampling in videos]
    return budget.fit_transcripts(turns, videos, [load_transcript(*video, budget.scorer_config) for video in videos])


def _open_subtitled_file(video: object, sampling: SamplingConfig) -> object:
    """Open a file that has subtitles, since it is read more than once and may be a URL or a stream."""
    if sampling.subtitles and is_video_file(video):
        source = open_timed_source(video, sampling)[0]
        return source if isinstance(source, FileSource) else video
    return video


def _open_transcribed_file(video: object, sampling: SamplingConfig) -> object:
    return video if get_transcription_model(sampling.subtitles) is None else _open_subtitled_file(video, sampling)
