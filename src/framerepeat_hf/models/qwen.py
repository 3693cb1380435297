"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Qwen4, which encode frames in pairs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, ProcessorMixin
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from ..plan import AppendedFrames, Plan
from ..utils.caches import Tensors
from ..utils.validation import drop_none_values
from ..video.frames import Size
from ..video.sampling_config import SamplingConfig
from .adapter import NativeAdapter, ProcessorKwargs

RESIZE_SETTINGS = ("resample", "cap_pixels_per_frame", "max_video_tokens")
SCALING_SETTINGS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
IMAGE_TOKEN_TYPE, VIDEO_TOKEN_TYPE = 1, 2


class Qwen2VLAdapter(NativeAdapter):
    name = "Qwen2-VL"
    context_length = 32_768
    end_of_turn_token: str | None = "<|im_end|>"
    model_types: tuple[str, ...] = ("qwen2_vl",)
    supports_vllm = True
    supports_arbitrary_size = True

    def __init__(self, processor: ProcessorMixin, as_images: bool = False) -> None:
        super().__init__(processor, as_images)
        self.frames_per_unit = self.video_processor.temporal_patch_size
        self.factor = self.video_processor.patch_size * self.video_processor.merge_size
        self.has_default_sampling = bool(self.video_processor.do_sample_frames)

    def get_decoding_size(self, frame_count: int, size: Size, config: SamplingConfig, kwargs: ProcessorKwargs) -> Size:
        has_base_sampling = config.is_from_call if config.has_frame_count else self.has_default_sampling
        if has_base_sampling and not config.has_frame_size:
            return self.get_input_size(frame_count, size, kwargs)
        requested_size = config.get_frame_size(frame_count, size, self.factor)
        if config.resized_height or config.total_pixels:
            return requested_size
        bounded_size = self.get_input_size(frame_count, requested_size, kwargs)
        # The per-frame bounds of a video part do not raise the processor's upper limit.
        return min(requested_size, bounded_size, key=math.prod) if config.has_frame_size else bounded_size

    def get_input_size(self, frame_count: int, size: Size, kwargs: ProcessorKwargs) -> Size:
        if not self._get_setting("do_resize", kwargs):
            return size
        bounds = drop_none_values(
            {"shortest_edge": kwargs.get("min_pixels"), "longest_edge": kwargs.get("max_pixels")}
        )
        # Resizing an empty batch returns the base processor's output size without any computation.
        resized = self.video_processor.resize(
            videos=torch.empty(0, max(frame_count, self.frames_per_unit), 3, *size),
            size=SizeDict(**dict(self._get_setting("size", kwargs)) | bounds),
            factor=self.factor,
            temporal_factor=self.frames_per_unit,
            **{name: self._get_setting(name, kwargs) for name in RESIZE_SETTINGS},
        )
        return resized.shape[-2], resized.shape[-1]

    def scale_to_tokens(self, size: Size, token_count: int) -> Size:
        return smart_resize(*size, self.factor, self.factor**2, token_count * self.factor**2)

    def get_image_size(self, size: Size) -> Size:
        # The image processor has separate bounds, and upscales small frames.
        bounds = self.processor.image_processor.size
        return smart_resize(*size, self.factor, bounds["shortest_edge"], bounds["longest_edge"])

    def count_unit_tokens(self, size: Size) -> int:
        return size[0] * size[1] // self.factor**2

    def count_image_tokens(self, size: Size) -> int:
        return self.count_unit_tokens(self.get_image_size(size))

    def get_plan_input_size(self, plan: Plan) -> Size:
        if not isinstance(plan, AppendedFrames):
            return super().get_plan_input_size(plan)
        height, width = plan.video.frames.shape[-2:]
        return self.get_image_size((height, width))

    def _get_grid(self, plan: Plan, unit_count: int) -> list[int]:
        return [unit_count, *(side // self.video_processor.patch_size for side in self.get_plan_input_size(plan))]

    def _get_grids(self, plans: Sequence[Plan]) -> torch.Tensor:
        return torch.tensor([self._get_grid(plan, len(self.get_unit_frame_indices(plan))) for plan in plans])

    def build_metadata_outputs(self, plans: Sequence[Plan]) -> dict[str, object]:
        return super().build_metadata_outputs(plans) | {"video_grid_thw": self._get_grids(plans)}

    def _iterate_patches(self, plan: Plan, frame_indices: Sequence[int]) -> Iterator[torch.Tensor]:
        """Yield each unit's patches. Processing one unit at a time keeps intermediate tensors in the CPU cache."""
        processor, kwargs, unit_size = self.video_processor, plan.processor_kwargs, self.frames_per_unit
        height, width = self.get_plan_input_size(plan)
        size, resample = SizeDict(height=height, width=width), self._get_setting("resample", kwargs)
        scaling = [self._get_setting(name, kwargs) for name in SCALING_SETTINGS]
        for start in range(0, len(frame_indices), unit_size):
            frames = plan.get_frames(frame_indices[start : start + unit_size]).to(self._get_setting("device", kwargs))
            frames = BaseVideoProcessor.resize(processor, frames[None], size, resample)
            frames = processor.rescale_and_normalize(frames, *scaling)
            yield processor.patchify(frames, processor.patch_size, processor.merge_size, unit_size)[0][0]

    def build_pixel_inputs(self, plans: Sequence[Plan]) -> Tensors:
        patch_count = int(self._get_grids(plans).prod(1).sum())
        patches, offset = torch.empty(0), 0
        for plan in plans:
            for unit_patches in self._iterate_patches(plan, plan.video_order):
                if not offset:
                    patches = unit_patches.new_empty(patch_count, unit_patches.shape[1])
                patches[offset : offset + len(unit_patches)] = unit_patches
                offset += len(unit_patches)
        return {"pixel_values_videos": patches}

    def encode_units(
        self, model: PreTrainedModel, plan: Plan, units: Sequence[Sequence[int]], device: torch.device
    ) -> list[Tensors]:
        frame_indices = [frame_index for unit in units for frame_index in unit]
        if isinstance(plan, AppendedFrames):
            images = self.processor.image_processor(list(plan.get_frames(frame_indices)), return_tensors="pt").to(
                device
            )
            output = model.model.get_image_features(images["pixel_values"], images["image_grid_thw"], return_dict=True)
        else:
            patches = torch.cat([*self._iterate_patches(plan, frame_indices)])
            grid = torch.tensor([self._get_grid(plan, len(units))], device=device)
            output = model.model.get_video_features(patches.to(device), grid, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([torch.cat([*layer]).to(device) for layer in layers])
        return [{"features": unit} for unit in features.chunk(len(units), dim=1)]

    def _build_rope_inputs(self, plans: Sequence[Plan]) -> Tensors:
        return {"video_grid_thw": self._get_grids(plans)}

    def compute_position_ids(
        self, model: PreTrainedModel, input_ids: torch.Tensor, plans: Sequence[Plan]
    ) -> torch.Tensor:
        self.validate_model_type(model)
        is_video, is_image = input_ids[None] == self.placeholder_id, input_ids[None] == self.processor.image_token_id
        videos = [plan for plan in plans if not isinstance(plan, AppendedFrames)]
        inputs = self._build_rope_inputs(videos) if videos else {}
        if grids := [
            self._get_grid(plan, 1) for plan in plans if isinstance(plan, AppendedFrames) for _ in plan.order
        ]:
            inputs["image_grid_thw"] = torch.tensor(grids)
        token_types = is_video * VIDEO_TOKEN_TYPE + is_image * IMAGE_TOKEN_TYPE
        return model.model.get_rope_index(input_ids[None], token_types, **inputs)[0]


@dataclass
class UniformRateMetadata(VideoMetadata):
    """Metadata whose `sampled_fps` excludes repeats, which would otherwise shift every temporal position id."""

    budget: int = 0

    @property
    def sampled_fps(self) -> float:
        return self.budget / self.total_num_frames * self.fps


class Qwen25VLAdapter(Qwen2VLAdapter):
    name = "Qwen2.5-VL"
    model_types: tuple[str, ...] = ("qwen2_5_vl",)
    max_context_length = 128_000
    supports_nonuniform_timestamps = False

    def build_metadata(self, plan: Plan) -> VideoMetadata:
        return UniformRateMetadata(**plan.video.metadata(plan.video_order), budget=plan.budget)

    def _get_seconds_per_unit(self, plan: Plan) -> float:
        return self.frames_per_unit / self.build_metadata(plan).sampled_fps

    def _build_rope_inputs(self, plans: Sequence[Plan]) -> Tensors:
        seconds = [self._get_seconds_per_unit(plan) for plan in plans]
        return super()._build_rope_inputs(plans) | {"second_per_grid_ts": torch.tensor(seconds)}


class Qwen3VLAdapter(Qwen2VLAdapter):
    """Qwen3-VL, Qwen3.5 and Qwen4, dense and mixture-of-experts."""

    name = "Qwen3-VL"
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
    context_length = 262_144
    unit_overhead_tokens = 12
