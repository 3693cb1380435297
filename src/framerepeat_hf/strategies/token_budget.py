"""Fitting of a video's frame count and frame size to a token budget."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from qwen_vl_utils.vision_process import VIDEO_MAX_TOKEN_NUM, VIDEO_MIN_TOKEN_NUM

from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..video import FileSource, Size, VideoSource
from ..video.sampling_config import SamplingConfig

MIN_ADDED_FRAMES, MAX_ADDED_FRAMES, BASE_FRAMES_PER_ADDED_FRAME = 4, 16, 4
ENLARGED_FRAME_TOKENS = 4096  # if the base frames are downscaled, one question's added frames may have this total
MAX_RESERVED_SHARE = 1 / 3
SIZE_KWARGS = {"size", "min_pixels", "max_pixels"}


def get_max_added_frames(base_frame_count: int) -> int:
    return min(MAX_ADDED_FRAMES, max(MIN_ADDED_FRAMES, base_frame_count // BASE_FRAMES_PER_ADDED_FRAME))


def count_added_frame_tokens(adapter: ModelAdapter, input_size: Size, appended_size: Size | None) -> int:
    """Return the tokens of one added frame: an image of `appended_size`, or if that is None, a whole video unit."""
    if appended_size is None:
        return adapter.count_tokens_for_frames(1, input_size)
    return adapter.count_appended_tokens(appended_size)


@dataclass(frozen=True)
class TokenBudget:
    """The token limits of one video."""

    default_tokens: int  # for default sampling
    max_tokens: int  # for an explicit frame count, which is fitted by downscaling
    context_limit: int  # above which the video is rejected
    count_repeats: Callable[[int], int]  # the strategy's repeats for a given number of base frames
    # Whether to reserve tokens for `auto`'s added frames. All strategies do, so that their base frames are equal.
    reserves_added_frames: bool = True


@dataclass
class TokenBudgetSolver:
    """Reduce the frame size, and then the frame count, until the video fits `budget` and `sampling.max_tokens`."""

    adapter: ModelAdapter
    source: VideoSource
    sampling: SamplingConfig
    call_kwargs: ProcessorKwargs
    budget: TokenBudget | None

    def __post_init__(self) -> None:
        self.is_file = isinstance(self.source, FileSource)
        self.is_scaled = self.is_file or self.sampling.has_frame_size or self.sampling.max_tokens is not None
        self.can_append = self.adapter.supports_appended_frames or self.adapter.as_images
        has_final_size = self.is_scaled and self.adapter.supports_arbitrary_size
        self.resolved_kwargs = {**self.call_kwargs, "do_resize": False} if has_final_size else dict(self.call_kwargs)

    def fit_frame_count_and_size(self, frame_count: int) -> tuple[int, Size]:
        budget, size = self.budget, self._get_size(frame_count)
        if self.sampling.max_tokens is not None:
            frame_count, size = self._fit_to_tokens(frame_count, self.sampling.max_tokens)
        elif budget and self.is_file and not self.sampling.has_frame_count:
            frame_count, size = self._fit_to_tokens(frame_count, budget.default_tokens)
        elif budget and self._count_tokens(frame_count, size) > budget.max_tokens:
            size = self._fit_size(frame_count, budget.max_tokens)
        if budget and (token_count := self._count_tokens(frame_count, size)) > budget.context_limit:
            raise ValueError(
                f"{self.source.name}: {frame_count + budget.count_repeats(frame_count)} frames require "
                f"{token_count:,} tokens, but the context limit is {budget.context_limit:,}. Reduce nframes, "
                "max_pixels or num_repeats, or pass context_length if the model supports a longer context."
            )
        return frame_count, size

    def get_added_frame_size(self, frame_count: int, size: Size) -> Size:
        """Return the size at which appended frames are decoded, given `frame_count` base frames of `size`."""
        adapter, sampling = self.adapter, self.sampling
        if not adapter.supports_arbitrary_size:
            return size
        size = adapter.get_input_size(frame_count, size, self.resolved_kwargs)
        has_explicit_size = sampling.has_frame_size or sampling.max_tokens or self.call_kwargs.keys() & SIZE_KWARGS
        if self.budget and not has_explicit_size:
            total_tokens = min(ENLARGED_FRAME_TOKENS, int(MAX_RESERVED_SHARE * self.budget.default_tokens))
            frame_tokens = max(1, min(VIDEO_MAX_TOKEN_NUM, total_tokens // get_max_added_frames(frame_count)))
            scaled_size = adapter.scale_to_tokens(self.source.size, frame_tokens) or size
            size = max(
                size, adapter.get_input_size(adapter.frames_per_unit, scaled_size, self.call_kwargs), key=math.prod
            )
        return adapter.get_image_size(size)

    def _get_size(self, frame_count: int, max_unit_tokens: int | None = None) -> Size:
        if not self.is_scaled:
            return self.source.size
        size = self.adapter.get_decoding_size(frame_count, self.source.size, self.sampling, self.call_kwargs)
        has_fixed_size = self.sampling.resized_height or self.sampling.min_pixels or self.sampling.total_pixels
        if max_unit_tokens is None or has_fixed_size:
            return size
        return min(size, self.adapter.scale_to_tokens(self.source.size, max_unit_tokens) or size, key=math.prod)

    def _count_tokens(self, frame_count: int, size: Size) -> int:
        repeat_count = self.budget.count_repeats(frame_count) if self.budget else 0
        input_size = self.adapter.get_input_size(frame_count, size, self.resolved_kwargs)
        return self.adapter.count_tokens_for_frames(frame_count + repeat_count, input_size)

    def _is_within_limit(self, frame_count: int, max_unit_tokens: int | None, max_tokens: int) -> bool:
        adapter, size = self.adapter, self._get_size(frame_count, max_unit_tokens)
        if self._count_tokens(frame_count, size) > max_tokens:
            return False
        # A single unit is accepted even if it leaves no tokens for added frames.
        if not (self.budget and self.budget.reserves_added_frames) or frame_count <= adapter.frames_per_unit:
            return True
        input_size = adapter.get_input_size(frame_count, size, self.resolved_kwargs)
        appended_size = self.get_added_frame_size(frame_count, size) if self.can_append else None
        frame_tokens = count_added_frame_tokens(adapter, input_size, appended_size)
        if not self.can_append:
            frame_tokens //= adapter.frames_per_unit  # the limit on added frames counts every frame of a unit
        reserved_tokens = min(get_max_added_frames(frame_count) * frame_tokens, MAX_RESERVED_SHARE * max_tokens)
        return adapter.count_tokens_for_frames(frame_count, input_size) + reserved_tokens <= max_tokens

    def _fit_size(self, frame_count: int, max_tokens: int) -> Size:
        """Return the largest size that fits, or else the smallest that qwen-vl-utils allows."""
        if self._is_within_limit(frame_count, None, max_tokens):
            return self._get_size(frame_count)
        unit_tokens = range(VIDEO_MIN_TOKEN_NUM, max(VIDEO_MIN_TOKEN_NUM, max_tokens) + 1)
        fitting_count = bisect_right(
            unit_tokens, False, key=lambda tokens: not self._is_within_limit(frame_count, tokens, max_tokens)
        )
        return self._get_size(frame_count, unit_tokens[max(0, fitting_count - 1)])

    def _fit_to_tokens(self, frame_count: int, max_tokens: int) -> tuple[int, Size]:
        while not self._is_within_limit(frame_count, VIDEO_MIN_TOKEN_NUM, max_tokens):
            frame_count -= self.adapter.frames_per_unit
            if frame_count < 1:
                raise ValueError(f"{self.source.name}: a single frame exceeds max_tokens={max_tokens}.")
        return frame_count, self._fit_size(frame_count, max_tokens)
