"""The base classes of model adapters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from PIL import Image
from transformers import BatchFeature, PreTrainedModel, ProcessorMixin
from transformers.utils import ModelOutput
from transformers.video_utils import VideoMetadata

from ..plan import AppendedFrames, Plan
from ..utils.caches import Tensors
from ..utils.validation import drop_none_values
from ..video.frames import Size
from ..video.sampling_config import SamplingConfig
from .base_processor import unwrap_processor
from .messages import Part, build_text_part
from .template_parser import Turn, split_turns_by_end_token, split_turns_by_headers
from .versions import require_newer_transformers

ProcessorKwargs = Mapping[str, object]
ProcessorCall = Callable[..., BatchFeature]

PIXEL_SETTINGS = (
    *("do_resize", "size", "max_image_size", "resample", "cap_pixels_per_frame", "max_video_tokens", "patch_size"),
    *("merge_size", "temporal_patch_size", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)
SIZE_FACTOR = 28  # The default of qwen-vl-utils, which defines the size keys of a video part.
IMAGE_OVERHEAD_TOKENS = 12  # An image's timestamp and delimiter tokens.
CACHED_MODEL_FEATURES = "VideoSession, gains, REVISOR or the probe scorer"


@dataclass
class VisionOutput(ModelOutput):
    """The fields of a vision encoder's output that the language model uses."""

    pooler_output: list[torch.Tensor] | None = None
    deepstack_features: list[list[torch.Tensor]] | None = None


def build_image_parts(frames: AppendedFrames) -> list[Part]:
    """Return `frames` as image parts, each preceded by its timestamp in Qwen3-VL's format."""
    parts = [build_text_part(f"\n{frames.heading}")]
    for timestamp, image in zip(frames.timestamps, get_input_frames(frames), strict=True):
        parts += [build_text_part(f"<{timestamp:.1f} seconds>"), {"type": "image", "image": image}]
    return [*parts, build_text_part(f"\n{frames.instruction}\n")]


def get_input_frames(plan: Plan) -> torch.Tensor:
    """Return the frames of `plan.video_order` in the call's `input_data_format`."""
    frames = plan.get_frames(plan.video_order)
    return frames.movedim(1, -1) if plan.processor_kwargs.get("input_data_format") == "channels_last" else frames


class ModelAdapter(ABC):
    """Frame sampling, token counts and input formats of one processor class and its models.

    A unit is a group of `frames_per_unit` frames that the vision encoder processes independently of other frames.
    """

    name: str
    frames_per_unit = 1
    context_length: int  # The token count that default sampling is fitted to.
    max_context_length = 0  # `max_position_embeddings` of the released models, if it exceeds `context_length`.
    unit_overhead_tokens = 0  # Text tokens that the processor adds to each unit.
    end_of_turn_token: str | None = None  # Set if all of the family's chat templates use the same token.
    model_types: tuple[str, ...] = ()  # Models whose tokens, features and position ids are reproduced exactly.
    answer_prefix = ""  # The text that the model generates before a direct answer.
    vision_modality: Literal["image", "video"] = "video"
    default_frames_fps = 24  # The frame rate that the base processor assumes for frames without metadata.
    has_default_sampling = True  # Whether a file without sampling arguments uses `sample_default_indices`.
    stacks_videos = False  # Whether the videos of a call are stacked into one tensor.
    supports_nonuniform_timestamps = True
    supports_mixed_inputs = True  # Whether one call accepts both images and videos.
    supports_appended_frames = False  # Whether added frames can follow the video as images of bounded size.
    supports_sanitizing = True  # Whether `sanitize_control_tokens` also applies to media placeholders.
    supports_vllm = False
    supports_arbitrary_size = False  # Whether the model accepts frames at their decoded size.

    def __init__(self, processor: ProcessorMixin, as_images: bool = False) -> None:
        self.processor = processor
        self.as_images = as_images
        self._image_token_counts: dict[Size, int] = {}

    @property
    def video_processor(self) -> Any:
        return self.processor.video_processor

    def parse_turns(self, prompt: str) -> list[Turn]:
        """Return the turns of a rendered prompt without markup. Text without a chat template is one user turn."""
        if self.end_of_turn_token:
            return split_turns_by_end_token(self.processor, prompt, self.end_of_turn_token)
        return split_turns_by_headers(unwrap_processor(self.processor), prompt)

    @property
    def position_limit(self) -> int:
        """The maximum input length: from the model's config if one was found, else the family's."""
        config_limit = getattr(self.processor, "max_position_embeddings", None)
        return config_limit or max(self.context_length, self.max_context_length)

    @property
    def _default_video_kwargs(self) -> ProcessorKwargs:
        """The arguments that the processor passes to its video processor by default."""
        return {}

    def _get_setting(self, name: str, kwargs: ProcessorKwargs) -> Any:
        settings = {**self._default_video_kwargs, **drop_none_values(kwargs)}
        value = settings.get(name, getattr(self.video_processor, name, None))
        return tuple(value) if isinstance(value, list) else value

    def sample_default_indices(self, frame_count: int, source_fps: float) -> list[int]:
        """Return the frame indices for a file without sampling arguments. Requires `has_default_sampling`."""
        return self.sample_base_indices(frame_count, source_fps)

    def sample_base_indices(self, frame_count: int, source_fps: float, **sampling_kwargs: object) -> list[int]:
        """Return the indices that the base processor samples from `frame_count` frames."""
        metadata = VideoMetadata(frame_count, source_fps, duration=frame_count / source_fps)
        frame_indices = self.video_processor.sample_frames(metadata, **drop_none_values(sampling_kwargs))
        return [int(frame_index) for frame_index in frame_indices]

    @abstractmethod
    def get_decoding_size(self, frame_count: int, size: Size, config: SamplingConfig, kwargs: ProcessorKwargs) -> Size:
        """Return the size at which to decode `frame_count` frames whose source size is `size`."""

    def get_input_size(self, frame_count: int, size: Size, kwargs: ProcessorKwargs) -> Size:
        """Return the size to which the base processor resizes `frame_count` frames of `size`."""
        return size

    def get_plan_input_size(self, plan: Plan) -> Size:
        # `budget` sets the size, so that neither repeats nor selection change the resolution.
        height, width = plan.video.frames.shape[-2:]
        return self.get_input_size(plan.budget, (height, width), plan.processor_kwargs)

    def scale_to_tokens(self, size: Size, token_count: int) -> Size | None:
        """Return `size` scaled down to at most `token_count` tokens, or None if a frame's token count is fixed."""
        return None

    def get_image_size(self, size: Size) -> Size:
        """Return the base processor's output size for an image of `size`, if `supports_arbitrary_size`."""
        return size

    @abstractmethod
    def count_unit_tokens(self, size: Size) -> int:
        """Return the number of vision tokens in a unit whose input size is `size`."""

    def count_image_tokens(self, size: Size) -> int:
        # Measured with the processor, because many processors split an image into tiles.
        if size not in self._image_token_counts:
            image = Image.new("RGB", size[::-1])
            self._image_token_counts[size] = self._count_tokens(text=[self.processor.image_token], images=[[image]])
        return self._image_token_counts[size]

    def _count_tokens(self, **kwargs: object) -> int:
        return len(unwrap_processor(self.processor)(**kwargs, return_tensors="pt")["input_ids"][0])

    def count_tokens_for_frames(self, frame_count: int, size: Size) -> int:
        """Return the vision and text tokens of `frame_count` frames whose input size is `size`."""
        if self.as_images:
            return frame_count * (self.count_image_tokens(size) + IMAGE_OVERHEAD_TOKENS)
        unit_count = math.ceil(frame_count / self.frames_per_unit)
        return unit_count * (self.count_unit_tokens(size) + self.unit_overhead_tokens)

    def count_appended_tokens(self, size: Size) -> int:
        """Return the vision and text tokens of one appended frame of `size`."""
        return self.count_image_tokens(size) + IMAGE_OVERHEAD_TOKENS

    def build_appended_parts(self, frames: AppendedFrames) -> list[Part]:
        return build_image_parts(frames)

    def expand_video_token(self, expand: Callable[[Tensors], str], video_inputs: Tensors, plan: Plan) -> str:
        """Return the text that replaces the video token of `plan`. `expand` is the base processor's method."""
        return expand(video_inputs)

    def get_unit_frame_indices(self, plan: Plan) -> list[list[int]]:
        """Return the frame indices of each unit. An incomplete last unit is padded with its last frame."""
        unit_size = 1 if isinstance(plan, AppendedFrames) else self.frames_per_unit
        padded_order = plan.video_order + plan.video_order[-1:] * (-len(plan.video_order) % unit_size)
        return [padded_order[start : start + unit_size] for start in range(0, len(padded_order), unit_size)]

    def build_metadata(self, plan: Plan) -> VideoMetadata:
        return VideoMetadata(**plan.video.metadata(plan.video_order))

    def call_processor(self, call: ProcessorCall, plans: Sequence[Plan], kwargs: ProcessorKwargs) -> BatchFeature:
        """Return the model inputs for `plans`. `kwargs["videos"]` has one `DUMMY_VIDEO` for each plan."""
        return call(**kwargs)

    def validate_exact_support(self, feature: str) -> None:
        if not self.model_types:
            raise ValueError(
                f"{feature} would not be exact on {self.name}. Use FrameRepeatProcessor with a strategy that "
                "selects or repeats frames, such as strategy='auto', and call model.generate."
            )

    def validate_model_type(self, model: PreTrainedModel) -> None:
        if model.config.model_type not in self.model_types:
            raise ValueError(
                f"{CACHED_MODEL_FEATURES} would not be exact on a {model.config.model_type} model. With this "
                f"processor, config.model_type must be one of: {', '.join(self.model_types)}."
            )

    @property
    def end_of_turn(self) -> str:
        """`end_of_turn_token` for the cached model. Raises an error if that model would not be exact."""
        self.validate_exact_support(CACHED_MODEL_FEATURES)
        require_newer_transformers(CACHED_MODEL_FEATURES)
        return str(self.end_of_turn_token)

    @property
    def placeholder_id(self) -> int:
        return self.processor.image_token_id if self.vision_modality == "image" else self.processor.video_token_id

    def get_modality(self, plan: Plan) -> str:
        return "image" if isinstance(plan, AppendedFrames) else self.vision_modality

    @property
    def preprocessing_config(self) -> dict[str, object]:
        """The settings that determine pixel values, for cache keys that are stable across transformers releases."""
        settings = self.video_processor.to_dict()
        return {name: settings[name] for name in PIXEL_SETTINGS if settings.get(name) is not None}

    @abstractmethod
    def encode_units(
        self, model: PreTrainedModel, plan: Plan, units: Sequence[Sequence[int]], device: torch.device
    ) -> list[Tensors]:
        """Return each unit's vision features, (layers, tokens, width): the embedding, then any DeepStack layers."""

    def build_feature_inputs(self, features: Mapping[str, torch.Tensor]) -> dict[str, object]:
        """Return the model arguments that replace pixel values, from each modality's (layers, tokens, width)."""
        outputs = {
            modality: VisionOutput(pooler_output=[layers[0]], deepstack_features=[[layer] for layer in layers[1:]])
            for modality, layers in features.items()
        }
        return {"mm_encoder_outputs": outputs} if outputs else {}

    def compute_position_ids(
        self, model: PreTrainedModel, input_ids: torch.Tensor, plans: Sequence[Plan]
    ) -> torch.Tensor:
        """Return the position ids for `input_ids` (L,), with shape (1, L), or (3, 1, L) for M-RoPE."""
        self.validate_model_type(model)
        return torch.arange(len(input_ids))[None]


class NativeAdapter(ModelAdapter):
    """An adapter that computes the video processor's outputs itself, so that repeats keep the resolution."""

    supports_appended_frames = True

    @abstractmethod
    def build_pixel_inputs(self, plans: Sequence[Plan]) -> Tensors:
        """Return the video processor's pixel outputs for `plans`."""

    def build_metadata_outputs(self, plans: Sequence[Plan]) -> dict[str, object]:
        """Return the video processor's other outputs for `plans`."""
        return {"video_metadata": [self.build_metadata(plan) for plan in plans]}
