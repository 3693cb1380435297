"""Planning the videos of a call. Every entry point of the processor uses `VideoPlanner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from transformers import BatchFeature

from ..data.subtitles import Cue
from ..models import ModelAdapter
from ..models.messages import ParsedConversation
from ..models.template_parser import Turn
from ..plan import Plan
from ..scoring.registry import ScorerRegistry
from ..strategies import ProcessorConfig, Strategy
from ..strategies.context import load_prompt_transcripts, open_requests
from ..strategies.transcript_budget import TranscriptBudget
from .arguments import Arguments, VideoInput, apply_sampling_kwargs, get_preprocessing_kwargs, validate_no_video_audio
from .config import validate_strategy
from .inputs import PlannedInputs, find_token_spans
from .vision_info import restore_plan

FULL_CONTEXT_REASON = "All base frames and no added one, since the context is full."
STACKED_VIDEOS_REASON = "All base frames and no added one, since this model needs one frame count for all videos."
PENDING_EMPHASIS_REASON = "Frames with equal attention: these inputs have not been passed to emphasize()."


@dataclass(frozen=True)
class VideoPlanner:
    """Applies one strategy to the videos of one call."""

    adapter: ModelAdapter
    settings: ProcessorConfig
    scorers: ScorerRegistry
    strategy: Strategy

    def __post_init__(self) -> None:
        validate_strategy(self.strategy)
        if self.strategy.uses_attention_bias:
            self.adapter.validate_exact_support("Emphasis")

    def plan_conversations(self, conversations: Sequence[ParsedConversation], kwargs: Arguments) -> list[Plan]:
        videos = [VideoInput.from_part(part) for conversation in conversations for part in conversation.video_parts]
        return self.plan_turns([conversation.turns for conversation in conversations], videos, kwargs)

    def select_prompt_cues(
        self, conversations: Sequence[ParsedConversation], kwargs: Arguments
    ) -> list[Sequence[Cue]]:
        """Return the `cues` that each video's plan would have, without scoring any frame."""
        parts = [part for conversation in conversations for part in conversation.video_parts]
        if not any(part.get("subtitles") for part in parts):
            return []
        # A part without subtitles is not opened, and may be a placeholder without a source.
        videos = [VideoInput.from_part(part) if part.get("subtitles") else VideoInput("") for part in parts]
        videos = apply_sampling_kwargs(self.adapter, videos, kwargs)
        remaining_sources = ((video.source, video.sampling_config) for video in videos)
        budget = TranscriptBudget(
            self.settings,
            self.adapter,
            self.strategy,
            get_preprocessing_kwargs(self.adapter, kwargs),
            self.scorers.scorer_config,
        )
        transcripts = []
        for chat in conversations:
            sources = list(islice(remaining_sources, len(chat.video_parts)))
            transcripts += load_prompt_transcripts(budget, chat.turns, sources)
        return [transcript.prompt_cues for transcript in transcripts]

    def plan_turns(
        self, batch: list[list[Turn]], videos: list[VideoInput], kwargs: Arguments, is_rendered: bool = False
    ) -> list[Plan]:
        """Return one plan for each of `videos`. With `is_rendered`, the turns already contain any subtitles."""
        validate_no_video_audio(kwargs)
        video_counts = [sum(turn.video_count for turn in turns) for turns in batch]
        if sum(video_counts) != len(videos):
            raise ValueError(
                f"text has {sum(video_counts)} video placeholders for {len(videos)} videos. Pass the output of "
                "apply_chat_template as text, so that each video can be scored against its question."
            )
        remaining_videos = iter(apply_sampling_kwargs(self.adapter, videos, kwargs))
        plans = []
        for turns, video_count in zip(batch, video_counts, strict=True):
            plans += self._plan_videos(turns, list(islice(remaining_videos, video_count)), kwargs, is_rendered)
        if self.adapter.stacks_videos and not self.adapter.as_images and len({len(plan.order) for plan in plans}) > 1:
            return [plan.remove_added_frames(STACKED_VIDEOS_REASON) for plan in plans]
        return plans

    def _plan_videos(
        self, turns: list[Turn], videos: list[VideoInput], kwargs: Arguments, is_rendered: bool
    ) -> list[Plan]:
        preprocessing_kwargs = get_preprocessing_kwargs(self.adapter, kwargs)
        restored_plans = [restore_plan(self.adapter, video, preprocessing_kwargs) for video in videos]
        if all(restored_plans) and not any(video.sampling_config.subtitles for video in videos):
            return list(filter(None, restored_plans))
        sources = [(video.source, video.sampling_config) for video in videos]
        arguments = self.settings, self.adapter, self.strategy, turns, sources, preprocessing_kwargs
        requests = open_requests(*arguments, scorer_config=self.scorers.scorer_config, is_rendered=is_rendered)
        scorer = self.scorers.get_scorer(self.strategy.scorer)
        return [
            request.transcript.annotate_plan(plan or self.strategy.plan(request, request.questions[-1].query, scorer))
            for plan, request in zip(restored_plans, requests, strict=True)
        ]

    def build_inputs(self, plans: list[Plan], process: Callable[[list[Plan]], BatchFeature]) -> PlannedInputs:
        """Return `process(plans)`. If it exceeds the context, retry without added frames or raise `ValueError`."""
        inputs, context_limit = process(plans), self.settings.get_context_limit(self.adapter)
        if plans and (token_count := max(map(len, inputs["input_ids"]))) > context_limit:
            if any(plan.base is not None for plan in plans):
                # Planning cannot count the tokens of a conversation's images, audio or tools.
                return self.build_inputs([plan.remove_added_frames(FULL_CONTEXT_REASON) for plan in plans], process)
            raise ValueError(
                f"The prompt has {token_count:,} tokens, which exceeds the context length of {context_limit:,}. Use "
                "fewer or smaller frames or less text, or pass context_length if the model supports more positions."
            )
        if not (self.strategy.uses_attention_bias or any(plan.emphasis for plan in plans)):
            return PlannedInputs.from_batch_feature(inputs, plans)
        pending_plans = [
            replace(plan, emphasis=None, repeated=[]).replace_reason(PENDING_EMPHASIS_REASON)
            if plan.emphasis
            else plan
            for plan in plans
        ]
        inputs = PlannedInputs.from_batch_feature(inputs, pending_plans)
        inputs.emphasized_plans, inputs.spans = plans, find_token_spans(self.adapter, inputs["input_ids"], plans)
        return inputs
