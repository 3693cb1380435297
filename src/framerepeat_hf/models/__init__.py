"""One adapter for each model family, which converts a `Plan` to tokens, pixel values and position ids."""

from transformers import ProcessorMixin

from .adapter import ModelAdapter
from .generic import Gemma4Adapter, GenericAdapter, InternVLAdapter, LlavaNextVideoAdapter, LlavaOneVisionAdapter
from .qwen import Qwen2VLAdapter, Qwen3VLAdapter, Qwen25VLAdapter
from .qwen_like import Glm4VAdapter, Qwen3OmniAdapter, Qwen25OmniAdapter
from .smolvlm import SmolVLMAdapter

MODEL_ADAPTERS: dict[str, type[ModelAdapter]] = {
    "Qwen2VLProcessor": Qwen2VLAdapter,
    "Qwen2_5_VLProcessor": Qwen25VLAdapter,
    "Qwen3VLProcessor": Qwen3VLAdapter,
    "SmolVLMProcessor": SmolVLMAdapter,
    "Qwen2_5OmniProcessor": Qwen25OmniAdapter,
    "Qwen3OmniMoeProcessor": Qwen3OmniAdapter,
    "Glm4vProcessor": Glm4VAdapter,
    "Glm46VProcessor": Glm4VAdapter,
    "LlavaOnevisionProcessor": LlavaOneVisionAdapter,
    "LlavaNextVideoProcessor": LlavaNextVideoAdapter,
    "InternVLProcessor": InternVLAdapter,
    "Gemma4Processor": Gemma4Adapter,
}


def get_model_adapter(processor: ProcessorMixin, as_images: bool = False) -> ModelAdapter:
    """Return the adapter for `processor`. With `as_images`, it counts each frame's tokens as an image's."""
    for processor_class in type(processor).__mro__:
        if processor_class.__name__ in MODEL_ADAPTERS:
            return MODEL_ADAPTERS[processor_class.__name__](processor, as_images)
    if all(getattr(processor, name, None) is not None for name in ("video_processor", "video_token", "tokenizer")):
        return GenericAdapter(processor, as_images)
    raise TypeError(
        f"A processor of type {type(processor).__name__} is not supported. Expected the AutoProcessor of a chat "
        "model that accepts videos, such as Qwen2-VL, Qwen3-VL or SmolVLM2."
    )


__all__ = ["MODEL_ADAPTERS", "ModelAdapter", "get_model_adapter"]
