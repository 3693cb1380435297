"""Planning and image encoding that all server inputs share."""

import base64
from io import BytesIO

import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image
from transformers.image_utils import load_image

from ..models.adapter import build_image_parts
from ..models.appended_frames import insert_frames_into_messages
from ..models.escaping import escape_conversation, find_untrusted_tokens
from ..models.messages import ParsedConversation, Part, is_image
from ..plan import Plan
from ..processing import FrameRepeatProcessor
from ..processing.arguments import insert_subtitles
from ..processing.vision_info import FramesWithMetadata, export_frames
from ..strategies import Strategy
from ..video import to_uint8

JPEG_QUALITY = 95


def validate_processor_type(processor: object) -> None:
    if not isinstance(processor, FrameRepeatProcessor):
        raise TypeError(f"Expected processor to be a FrameRepeatProcessor, got {type(processor).__name__}.")


def plan_conversation(
    processor: FrameRepeatProcessor, conversation: ParsedConversation, strategy: str | Strategy | None, as_images: bool
) -> tuple[ParsedConversation, list[Plan]]:
    """Return `conversation` with subtitles, appended frames and escaped special tokens, and its videos' plans."""
    if processor.settings.resolve_strategy(strategy).uses_attention_bias:
        raise ValueError("Emphasis requires a model hook, which servers lack. Use strategy='auto' or 'repeat'.")
    plans = processor.create_planner(strategy, as_images).plan_conversations([conversation], {})
    tokens = find_untrusted_tokens(processor, conversation)
    conversation = escape_conversation(
        insert_subtitles(processor, conversation, (plan.cues for plan in plans)), tokens
    )
    return insert_frames_into_messages(processor.adapter, conversation, plans, build_image_parts).content, plans


def plan_for_vllm(
    processor: FrameRepeatProcessor, conversation: ParsedConversation, strategy: str | Strategy | None
) -> tuple[ParsedConversation, list[FramesWithMetadata]]:
    """Return the conversation of `plan_conversation`, and each video's frames (T, 3, H, W) with their metadata."""
    adapter = processor.adapter
    if not adapter.supports_vllm:
        raise ValueError(
            f"vLLM video inputs are supported for the Qwen-VL families only, got {adapter.name}. "
            "Use to_openai_request with form='plain'."
        )
    conversation, plans = plan_conversation(processor, conversation, strategy, as_images=False)
    videos = [export_frames(adapter, plan) for plan in plans]
    return conversation, [(frames, metadata | {"do_sample_frames": False}) for frames, metadata in videos]


def build_mm_processor_kwargs(conversation: ParsedConversation) -> dict[str, object]:
    # Resizing again would lower the resolution to compensate for the repeats. Images must still be resized.
    has_images = any(map(is_image, conversation.parts))
    resize_kwargs = {"videos_kwargs": {"do_resize": False}} if has_images else {"do_resize": False}
    return {"do_sample_frames": False, **resize_kwargs}


def load_image_part(part: Part) -> Image.Image:
    source = next(part[key] for key in ("image", "url", "path", "image_url") if part.get(key) is not None)
    if isinstance(source, torch.Tensor):
        return to_pil_image(to_uint8(source[None])[0])
    source = source["url"] if isinstance(source, dict) else source
    return load_image(source if isinstance(source, Image.Image) else str(source).removeprefix("file://"))


def encode_jpeg(image: Image.Image | torch.Tensor) -> str:
    """Return an image or a uint8 frame (3, H, W) as a base64-encoded JPEG."""
    pil_image = image if isinstance(image, Image.Image) else to_pil_image(image)
    pil_image.save(buffer := BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()
