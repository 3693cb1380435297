"""Fitting a conversation's transcripts to the context that its text and its videos leave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..data.subtitles import subtitle_text
from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..models.template_parser import Turn
from ..query.parser import Query
from ..scoring import ScorerConfig
from ..video.sampling_config import SamplingConfig
from .base import Strategy
from .config import COMPLETION_TOKENS, ProcessorConfig, count_reserved_tokens
from .conversation import VideoContext, get_video_contexts, join_texts
from .text_tokens import count_cue_tokens, count_text_tokens
from .token_budget import count_added_frame_tokens, get_max_added_frames
from .transcripts import HEADING_TOKENS, Transcript, select_excerpt

# The share of the context limit for the text with its excerpts, and the minimum share for the excerpts alone.
MAX_TEXT_SHARE, MIN_EXCERPT_SHARE = 1 / 2, 1 / 4
MAX_UNFITTED_BYTES = 256  # a shorter transcript is kept whole, without opening its video


@dataclass(frozen=True)
class TranscriptBudget:
    """Keeps a transcript whole if it fits beside its video, and otherwise selects an excerpt."""

    config: ProcessorConfig
    adapter: ModelAdapter
    strategy: Strategy
    processor_kwargs: ProcessorKwargs | None
    scorer_config: ScorerConfig | None
    extra_completion_tokens: int = 0

    def fit_transcripts(
        self, turns: Sequence[Turn], videos: Sequence[tuple[object, SamplingConfig]], transcripts: Sequence[Transcript]
    ) -> list[Transcript]:
        """Fit each transcript to the turns before the next assistant turn, so that later turns do not change it.

        They are fitted to the whole conversation only if it would otherwise exceed the context limit.
        """
        fitted, limit = list(transcripts), self.config.get_context_limit(self.adapter)
        sizes = [len(subtitle_text(transcript.cues).encode()) for transcript in transcripts]
        if not (indices := [index for index, size in enumerate(sizes) if size > MAX_UNFITTED_BYTES]):
            return fitted
        full_text = join_texts(turns)
        token_count = count_text_tokens(self.adapter, full_text, limit)
        contexts = get_video_contexts(turns)
        for index in indices:
            fitted[index], video_tokens = self._fit_transcript(transcripts[index], *videos[index], contexts[index])
            token_count += video_tokens
        if token_count + COMPLETION_TOKENS > limit:
            for index in indices:
                context = replace(contexts[index], text=full_text, video_count=len(videos))
                fitted[index], _ = self._fit_transcript(transcripts[index], *videos[index], context)
        return fitted

    def _fit_transcript(
        self, transcript: Transcript, video: object, sampling: SamplingConfig, context: VideoContext
    ) -> tuple[Transcript, int]:
        """Return the fitted transcript, and the tokens that it and the base frames require."""
        adapter, video_count, extra_tokens = self.adapter, context.video_count, self.extra_completion_tokens
        limit = self.config.get_context_limit(adapter)
        text_tokens = count_text_tokens(adapter, context.text, limit)
        reserved_tokens = count_reserved_tokens(text_tokens) + extra_tokens
        excerpt_tokens = int(max(MAX_TEXT_SHARE * limit - reserved_tokens, MIN_EXCERPT_SHARE * limit)) // video_count
        token_counts = count_cue_tokens(adapter, transcript.cues, limit)
        transcript_tokens = HEADING_TOKENS + sum(token_counts)

        # The video is fitted first, so that a long transcript does not displace its frames.
        prompt_tokens = text_tokens + min(transcript_tokens, excerpt_tokens) * video_count
        request = self.config.open_request(
            adapter, video, sampling, self.strategy, self.processor_kwargs, prompt_tokens, video_count, extra_tokens
        )
        video_tokens = request.count_tokens(request.budget + self.strategy.count_extra_frames(request.budget, adapter))
        appended_size = request.added_frame_size if request.can_append else None
        frame_tokens = count_added_frame_tokens(adapter, request.input_size, appended_size)
        # In a context below one reservation step, only the text itself is reserved.
        available_tokens = limit - (reserved_tokens if reserved_tokens < limit else text_tokens)
        free_tokens = available_tokens // video_count - video_tokens
        # Every strategy leaves tokens for the added frames of `auto`, so that all get the same excerpt.
        added_tokens = get_max_added_frames(request.budget) * frame_tokens
        free_tokens = max(free_tokens - added_tokens, min(free_tokens // 2, excerpt_tokens))
        if transcript_tokens <= free_tokens:
            return transcript, video_tokens + transcript_tokens
        max_tokens = max(0, min(excerpt_tokens, free_tokens))
        queries = [question.query for question in context.questions if not question.follows_completion]
        query = queries[-1] if queries else Query("")
        excerpt = select_excerpt(transcript.cues, token_counts, query, max_tokens, self.scorer_config)
        return transcript.replace_prompt_cues(excerpt), video_tokens + max_tokens
