"""Calling the base processor on conversations or rendered prompts, with the frames of their plans."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from transformers import BatchFeature, ProcessorMixin

from ..data.subtitles import Cue
from ..models import get_model_adapter
from ..models.appended_frames import insert_frames_into_messages, insert_frames_into_prompt
from ..models.base_processor import unwrap_processor
from ..models.escaping import MEDIA_TOKEN_PATTERN, escape_conversation, find_untrusted_tokens
from ..models.messages import DUMMY_VIDEO, ParsedConversation, Part, insert_video_placeholders, is_image
from ..models.processor_proxy import create_planned_processor
from ..models.versions import is_transformers_5_27_available
from ..plan import Plan
from .arguments import Arguments, insert_subtitles, remove_sampling_kwargs


def process_prompts(
    processor: ProcessorMixin, prompts: Sequence[str], plans: Sequence[Plan], kwargs: Arguments
) -> BatchFeature:
    """Return the base processor's output for `prompts`, the list form of `kwargs["text"]`."""
    kwargs = remove_sampling_kwargs(kwargs)
    if any(plan.appended for plan in plans):
        adapter, remaining_plans = get_model_adapter(processor), iter(plans)
        user_images = _flatten_images(kwargs["images"])
        expanded_prompts = []
        for prompt in prompts:
            prompt_plans = list(islice(remaining_plans, prompt.count(processor.video_token)))
            expanded_prompts.append(insert_frames_into_prompt(adapter, prompt, prompt_plans, user_images))
        prompts = [expanded.content for expanded in expanded_prompts]
        plans = [plan for expanded in expanded_prompts for plan in expanded.video_plans]
        images = [*(image for expanded in expanded_prompts for image in expanded.images), *user_images]
        kwargs |= {"text": prompts, "images": images or None}
    videos = [[DUMMY_VIDEO] * prompt.count(processor.video_token) for prompt in prompts]
    return create_planned_processor(processor, plans)(videos=videos, **kwargs)


def process_conversations(
    processor: ProcessorMixin,
    conversations: Sequence[ParsedConversation],
    is_batch: bool,
    plans: Sequence[Plan],
    processor_kwargs: Arguments,
    template_kwargs: Arguments,
    video_cues: Sequence[Sequence[Cue]] = (),
) -> Any:
    """Return the output of the base `apply_chat_template`.

    Without `plans`, video tokens are not expanded, and `video_cues` has each video's subtitles.
    """
    has_videos, processor_kwargs = any(chat.video_parts for chat in conversations), dict(processor_kwargs)
    if has_videos:
        remaining_cues = iter([plan.cues for plan in plans] or video_cues)
        conversations = [insert_subtitles(processor, chat, remaining_cues) for chat in conversations]
        template_kwargs = remove_sampling_kwargs(template_kwargs)
        processor_kwargs = remove_sampling_kwargs(processor_kwargs)
    conversations, template_kwargs = _sanitize_special_tokens(processor, conversations, template_kwargs)
    if any(plan.appended for plan in plans):
        if images := processor_kwargs.pop("images", None):
            bind_image = partial(_bind_image, _flatten_images(images))
            conversations = [chat.expand_parts(bind_image) for chat in conversations]
        adapter, remaining_plans = get_model_adapter(processor), iter(plans)
        expanded_chats = [
            insert_frames_into_messages(adapter, chat, list(islice(remaining_plans, len(chat.video_parts))))
            for chat in conversations
        ]
        conversations = [expanded.content for expanded in expanded_chats]
        plans = [plan for expanded in expanded_chats for plan in expanded.video_plans]
    if has_videos:
        batch = [insert_video_placeholders(processor, chat, escape_video_token=bool(plans)) for chat in conversations]
    else:
        batch = [chat.to_messages() for chat in conversations]
    proxy = create_planned_processor(processor, plans) if plans else unwrap_processor(processor)
    messages = batch if is_batch else batch[0]
    return proxy.apply_chat_template(messages, processor_kwargs=processor_kwargs, **template_kwargs)


def _sanitize_special_tokens(
    processor: ProcessorMixin, conversations: Sequence[ParsedConversation], template_kwargs: Arguments
) -> tuple[Sequence[ParsedConversation], Arguments]:
    """Return conversations and template arguments that tokenize special tokens in untrusted text as text."""
    tokens = {token for chat in conversations for token in find_untrusted_tokens(processor, chat)}
    if not tokens or template_kwargs.get("sanitize_control_tokens") is not None:
        return conversations, template_kwargs
    parts = [part for chat in conversations for part in chat.parts]
    if not template_kwargs.get("tokenize") and all(part.get("type") == "text" for part in parts):
        # In a text-only conversation, literal placeholders mark the images and videos of the later call.
        tokens = {token for token in tokens if not MEDIA_TOKEN_PATTERN.search(token)}
    supports_sanitizing = is_transformers_5_27_available() and get_model_adapter(processor).supports_sanitizing
    allows_sanitizing = template_kwargs.get("tokenize") and not template_kwargs.get("return_assistant_tokens_mask")
    has_split_token = any(not any(token in (part.get("text") or "") for part in parts) for token in tokens)
    if supports_sanitizing and allows_sanitizing and not has_split_token:
        return conversations, {**template_kwargs, "sanitize_control_tokens": True}
    return [escape_conversation(chat, tokens) for chat in conversations], template_kwargs


def _flatten_images(images: Any) -> Iterator[object]:
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        for image in images:
            yield from _flatten_images(image)
    elif images is not None:
        yield images


def _bind_image(images: Iterator[object], part: Part) -> list[Part]:
    """Move the next of `images` into an image part, so that inserted frames do not change the image order."""
    if not is_image(part):
        return [part]
    if (image := next(images, None)) is None:
        raise ValueError("conversation has more image parts than processor_kwargs['images'] has entries.")
    return [{"type": "image", "image": image}]
