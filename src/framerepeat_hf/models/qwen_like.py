"""Adapters for models that resize and patchify frames in the same way as Qwen2-VL."""

from collections.abc import Sequence

from transformers import BatchFeature

from ..plan import Plan
from .adapter import ProcessorCall, ProcessorKwargs
from .qwen import Qwen2VLAdapter, Qwen25VLAdapter

# Omni's processor overrides its video processor's `size` with these bounds on the tokens of a frame pair.
MIN_OMNI_TOKENS, MAX_OMNI_TOKENS = 128, 768


class Qwen25OmniAdapter(Qwen25VLAdapter):
    name = "Qwen2.5-Omni"
    end_of_turn_token = None
    model_types = ()
    supports_vllm = False
    supports_sanitizing = False
    max_context_length = 0
    default_frames_fps = 2

    @property
    def _default_video_kwargs(self) -> ProcessorKwargs:
        token_pixels = self.factor**2
        size = {"shortest_edge": MIN_OMNI_TOKENS * token_pixels, "longest_edge": MAX_OMNI_TOKENS * token_pixels}
        return {"size": size, **getattr(self.processor, "videos_kwargs", {})}

    def call_processor(self, call: ProcessorCall, plans: Sequence[Plan], kwargs: ProcessorKwargs) -> BatchFeature:
        inputs = call(**kwargs)
        # The base processor ignores metadata and uses one time step for all videos.
        for video_index, plan in enumerate(plans):
            inputs["video_second_per_grid"][video_index] = self._get_seconds_per_unit(plan)
        return inputs


class Qwen3OmniAdapter(Qwen25OmniAdapter):
    name = "Qwen3-Omni"
    default_frames_fps = 1


class Glm4VAdapter(Qwen2VLAdapter):
    name = "GLM-4V"
    context_length = 65_536
    unit_overhead_tokens = 6
    supports_appended_frames = False  # Images and videos share one token, so the model rejects a call with both.
    end_of_turn_token = None
    model_types = ()
    supports_vllm = False
