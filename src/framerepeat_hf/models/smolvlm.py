"""SmolVLM2, which encodes each frame as an image of a fixed size."""

from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from ..plan import AppendedFrames, Plan
from ..utils.caches import Tensors
from ..video.frames import Size, limit_shorter_side
from ..video.sampling_config import SamplingConfig
from .adapter import SIZE_FACTOR, NativeAdapter, ProcessorKwargs
from .messages import Part

FIXED_KWARGS = {"do_resize": True, "do_pad": False, "do_sample_frames": False, "input_data_format": "channels_first"}


class SmolVLMAdapter(NativeAdapter):
    name = "SmolVLM2"
    model_types = ("smolvlm",)
    context_length = 8192
    unit_overhead_tokens = 14
    end_of_turn_token = "<end_of_utterance>"
    answer_prefix = " Answer:"
    vision_modality = "image"
    supports_mixed_inputs = False

    @property
    def _image_size(self) -> int:
        return self.video_processor.max_image_size["longest_edge"]

    def get_decoding_size(self, frame_count: int, size: Size, config: SamplingConfig, kwargs: ProcessorKwargs) -> Size:
        if config.has_frame_size:
            return config.get_frame_size(frame_count, size, SIZE_FACTOR)
        # The processor would discard any resolution above its fixed input size.
        return limit_shorter_side(size, self._image_size)

    def get_input_size(self, frame_count: int, size: Size, kwargs: ProcessorKwargs) -> Size:
        return self._image_size, self._image_size

    def count_unit_tokens(self, size: Size) -> int:
        return self.processor.image_seq_len

    def count_appended_tokens(self, size: Size) -> int:
        return super().count_appended_tokens(size) if self.as_images else self.count_tokens_for_frames(1, size)

    def build_appended_parts(self, frames: AppendedFrames) -> list[Part]:
        # The base processor rejects images in a call with videos, and would split each image into tiles.
        return [{"type": "video", "video": frames}]

    def expand_video_token(self, expand: Callable[[Tensors], str], video_inputs: Tensors, plan: Plan) -> str:
        if isinstance(plan, AppendedFrames):
            return self._format_appended_frames(plan)
        if "pixel_values" in video_inputs:
            # In transformers 5.19, the processor takes a video's frame count from the padded `pixel_values`.
            video_inputs = {**video_inputs, "pixel_values": video_inputs["pixel_values"][:, : len(plan.video_order)]}
        return expand(video_inputs)

    def _format_appended_frames(self, frames: AppendedFrames) -> str:
        processor = self.processor
        tokens = processor.fake_image_token, processor.image_token, processor.global_image_token
        image = get_image_prompt_string(0, 0, processor.image_seq_len, *tokens)
        clock_times = [divmod(int(timestamp), 60) for timestamp in frames.timestamps]
        lines = [f"Frame from {minutes:02d}:{seconds:02d}:{image}" for minutes, seconds in clock_times]
        return "\n".join([frames.heading, *lines]) + f"\n\n{frames.instruction}\n"

    def _compute_pixels(self, plan: Plan, frame_indices: Sequence[int]) -> torch.Tensor:
        # Frames are always resized, because each has a fixed number of tokens in the prompt.
        kwargs = {**plan.processor_kwargs, **FIXED_KWARGS}
        return self.video_processor([plan.get_frames(frame_indices)], **kwargs)["pixel_values"][0]

    def build_pixel_inputs(self, plans: Sequence[Plan]) -> Tensors:
        # Appended frames extend the previous row, because beam search repeats whole rows.
        rows: list[list[tuple[Plan, int]]] = []
        for plan in plans:
            if not isinstance(plan, AppendedFrames):
                rows.append([])
            rows[-1] += [(plan, frame_index) for frame_index in plan.video_order]
        shape = len(rows), max(map(len, rows))
        device = torch.device(str(plans[0].processor_kwargs.get("device") or "cpu"))
        pixels = torch.zeros(*shape, 3, self._image_size, self._image_size, device=device)
        for row_pixels, row in zip(pixels, rows, strict=True):
            for column, (plan, frame_index) in enumerate(row):
                is_repeat = column and row[column - 1] == row[column]
                row_pixels[column] = (
                    row_pixels[column - 1] if is_repeat else self._compute_pixels(plan, [frame_index])[0]
                )
        mask = torch.ones(*shape, self._image_size, self._image_size, dtype=torch.int64, device=device)
        return {"pixel_values": pixels, "pixel_attention_mask": mask}

    def encode_units(
        self, model: PreTrainedModel, plan: Plan, units: Sequence[Sequence[int]], device: torch.device
    ) -> list[Tensors]:
        pixels = self._compute_pixels(plan, [unit[0] for unit in units]).to(device)
        output = model.model.get_image_features(pixels[:, None], return_dict=True)
        return [{"features": frame[None]} for frame in output.pooler_output]
