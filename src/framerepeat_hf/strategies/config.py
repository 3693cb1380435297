"""The processor's configuration, which determines the default strategy and each video's token budget."""

import math
from dataclasses import dataclass, fields, replace

from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..utils.validation import drop_none_values, validate_count, validate_repeat_unit
from ..video import FileSource, VideoSource, is_video_file
from ..video.frame_lists import SampledSource
from ..video.sampling_config import SamplingConfig
from .base import SETTING_NAMES, Strategy
from .request import VideoRequest, is_in_memory
from .token_budget import TokenBudget

# Text tokens are reserved in steps, so that prompts which differ by a template or an instruction get the same frames.
TEXT_TOKEN_STEP, COMPLETION_TOKENS = 1024, 512
MIN_VIDEO_SHARE = 0.5  # of the default context, or of what long text leaves of the context limit


@dataclass(frozen=True)
class ProcessorConfig:
    """The arguments of `FrameRepeatProcessor.wrap`. None means unset."""

    strategy: str | Strategy | None = None  # an instance only if it has no string form
    num_repeats: int | None = None
    repeat_unit: str | None = None
    num_candidates: int | None = None
    min_gap: int | None = None
    num_frames: int | None = None
    keyframes: bool | None = None
    context_length: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_repeats", "min_gap"):
            validate_count(name, getattr(self, name), 0)
        for name in ("num_frames", "num_candidates", "context_length"):
            validate_count(name, getattr(self, name), 1)
        validate_repeat_unit("repeat_unit", self.repeat_unit)

    @property
    def strategy_settings(self) -> dict[str, object]:
        """The fields that are set and correspond to strategy fields."""
        return drop_none_values({name: getattr(self, name) for name in SETTING_NAMES})

    def resolve_strategy(self, strategy: str | Strategy | None = None) -> Strategy:
        """Return `strategy`, or else the configured one, with `strategy_settings` as its defaults."""
        if strategy is None:
            implied = "select-repeat" if self.num_candidates else "repeat" if self.strategy_settings else "auto"
            strategy = self.strategy or implied
        return Strategy.parse(strategy).apply_defaults(self.strategy_settings)

    def get_default_context_length(self, adapter: ModelAdapter) -> int:
        """Return the context length that default sampling is fitted to."""
        return self.context_length or min(adapter.context_length, adapter.position_limit)

    def get_context_limit(self, adapter: ModelAdapter) -> int:
        """Return the length above which an input is rejected."""
        return self.context_length or adapter.position_limit

    def open_request(
        self,
        adapter: ModelAdapter,
        video: object,
        sampling: SamplingConfig,
        strategy: Strategy,
        processor_kwargs: ProcessorKwargs | None = None,
        text_tokens: int = 0,
        video_count: int = 1,
        extra_completion_tokens: int = 0,
        reserves_added_frames: bool = True,
    ) -> VideoRequest:
        """Open one of `video_count` videos that share the context with `text_tokens` tokens of text."""
        if strategy.frames:
            sampling = replace(sampling, nframes=strategy.frames, fps=None, is_from_call=None)
        elif self.num_frames and not sampling.has_frame_count and _supports_num_frames(video, strategy):
            sampling = replace(sampling, nframes=self.num_frames, is_from_call=None)
        if sampling.keyframes is None:
            sampling = replace(sampling, keyframes=self.keyframes)
        default_length, limit = self.get_default_context_length(adapter), self.get_context_limit(adapter)
        reserved_tokens = count_reserved_tokens(text_tokens) + extra_completion_tokens
        max_tokens = limit - reserved_tokens
        if max_tokens <= 0:
            max_tokens = int(MIN_VIDEO_SHARE * (limit - text_tokens))
        default_tokens = min(max_tokens, max(default_length - reserved_tokens, int(MIN_VIDEO_SHARE * default_length)))
        token_budget = TokenBudget(
            default_tokens // video_count,
            max_tokens // video_count,
            limit,
            lambda frame_count: strategy.count_extra_frames(frame_count, adapter),
            reserves_added_frames,
        )
        return VideoRequest.from_video(adapter, video, sampling, processor_kwargs, token_budget)


def count_reserved_tokens(text_tokens: int) -> int:
    """Return the tokens that are reserved for `text_tokens` tokens of text and the completion."""
    return TEXT_TOKEN_STEP * math.ceil((text_tokens + COMPLETION_TOKENS) / TEXT_TOKEN_STEP)


def _supports_num_frames(video: object, strategy: Strategy) -> bool:
    """Return whether `video` is a file, or a list of image files from which `strategy` can select."""
    if isinstance(video, FileSource) or is_video_file(video):
        return True
    is_decoded = isinstance(video, SampledSource) or is_in_memory(video)
    return strategy.selects_frames and not is_decoded and (not isinstance(video, VideoSource) or video.from_images)


CONFIG_FIELDS = tuple(field.name for field in fields(ProcessorConfig))
