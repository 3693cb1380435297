"""Adapters that pass the planned frames and their metadata to the base processor's public call."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch
from transformers import BatchFeature, ProcessorMixin

from ..plan import Plan
from ..video.frames import Size, limit_shorter_side
from ..video.sampling_config import SamplingConfig
from .adapter import SIZE_FACTOR, ModelAdapter, ProcessorCall, ProcessorKwargs, get_input_frames

# The default sampling for files of which the base processor would use every frame.
DEFAULT_FPS, MAX_DEFAULT_FRAMES = 2, 32


class GenericAdapter(ModelAdapter):
    name = "this model"
    context_length = 32_768

    def __init__(self, processor: ProcessorMixin, as_images: bool = False) -> None:
        super().__init__(processor, as_images)
        self.frames_per_unit = getattr(self.video_processor, "temporal_patch_size", None) or 1
        self._unit_token_counts: dict[Size, int] = {}

    def sample_default_indices(self, frame_count: int, source_fps: float) -> list[int]:
        do_sample_frames = self.video_processor.do_sample_frames
        if do_sample_frames and frame_count >= (self._get_setting("num_frames", {}) or 0):
            return super().sample_default_indices(frame_count, source_fps)
        # A base processor with a fixed `num_frames` rejects a file that has fewer frames.
        target_count = frame_count if do_sample_frames else round(frame_count / source_fps * DEFAULT_FPS)
        sample_count = max(1, min(target_count, frame_count, MAX_DEFAULT_FRAMES))
        return np.linspace(0, frame_count - 1, sample_count).round().astype(int).tolist()

    def get_decoding_size(self, frame_count: int, size: Size, config: SamplingConfig, kwargs: ProcessorKwargs) -> Size:
        if config.has_frame_size:
            return config.get_frame_size(frame_count, size, SIZE_FACTOR)
        bounds = dict(self._get_setting("size", kwargs) or {})
        sides = [bounds[name] for name in ("height", "width", "shortest_edge") if bounds.get(name)]
        # The processor would discard any resolution above its `size`.
        return limit_shorter_side(size, max(sides)) if sides and self._get_setting("do_resize", kwargs) else size

    def count_unit_tokens(self, size: Size) -> int:
        """Measure how many tokens a second unit adds to a video, including the unit's text tokens."""
        if size not in self._unit_token_counts:
            one_unit, two_units = (self._count_video_tokens(count * self.frames_per_unit, size) for count in (1, 2))
            self._unit_token_counts[size] = two_units - one_unit
        return self._unit_token_counts[size]

    def _count_video_tokens(self, frame_count: int, size: Size) -> int:
        return self._count_tokens(
            text=[self.processor.video_token],
            videos=[torch.zeros(frame_count, 3, *size, dtype=torch.uint8)],
            video_metadata=[{"total_num_frames": frame_count, "fps": 1, "frames_indices": list(range(frame_count))}],
            do_sample_frames=False,
        )

    def call_processor(self, call: ProcessorCall, plans: Sequence[Plan], kwargs: ProcessorKwargs) -> BatchFeature:
        frame_counts = sorted({len(plan.video_order) for plan in plans})
        if self.stacks_videos and len(frame_counts) > 1:
            raise ValueError(
                f"{self.name} requires the same number of frames in each video of a call, got {frame_counts} "
                "including repeats. Pass one video per call, or a strategy such as 'repeat@frames=16@k=2'."
            )
        metadata = [self.build_metadata(plan) for plan in plans]
        overrides: ProcessorKwargs = {"video_metadata": metadata, "do_sample_frames": False}
        if isinstance(videos_kwargs := kwargs.get("videos_kwargs"), Mapping):
            overrides = {"videos_kwargs": {**videos_kwargs, **overrides}}
        return call(**{**kwargs, **overrides, "videos": [get_input_frames(plan) for plan in plans]})

    def encode_units(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(f"Computing vision features separately is not supported for {self.name}.")


class LlavaOneVisionAdapter(GenericAdapter):
    name = "LLaVA-OneVision"
    stacks_videos = True


class LlavaNextVideoAdapter(GenericAdapter):
    name = "LLaVA-NeXT-Video"
    context_length = 4096
    stacks_videos = True


class InternVLAdapter(GenericAdapter):
    name = "InternVL"
    supports_sanitizing = False
    stacks_videos = True


class Gemma4Adapter(GenericAdapter):
    name = "Gemma 4"
    context_length = 131_072
