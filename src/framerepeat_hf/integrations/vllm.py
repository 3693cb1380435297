"""Converting messages to vLLM inputs. vLLM does not call `FrameRepeatProcessor`, so frames are planned here."""

from typing import Any

from ..models.messages import Conversation, is_image, parse_conversations
from ..processing import FrameRepeatProcessor
from ..strategies import Strategy
from .openai_request import to_openai_request
from .serving_utils import build_mm_processor_kwargs, load_image_part, plan_for_vllm, validate_processor_type

__all__ = ["to_openai_request", "to_vllm_input"]


def to_vllm_input(
    processor: FrameRepeatProcessor,
    messages: Conversation,
    *,
    strategy: str | Strategy | None = None,
    **template_kwargs: Any,
) -> dict[str, Any]:
    """Return one conversation as an input for `vllm.LLM.generate`.

    Args:
        processor: selects the frames and renders the prompt.
        messages: the conversation.
        strategy: overrides the processor's strategy.
        template_kwargs: arguments for `apply_chat_template`, such as `enable_thinking`.
    """
    validate_processor_type(processor)
    (conversation,), _ = parse_conversations(messages)
    conversation, videos = plan_for_vllm(processor, conversation, strategy)
    media = {
        "video": [(frames.permute(0, 2, 3, 1).contiguous().numpy(), metadata) for frames, metadata in videos],
        "image": [load_image_part(part) for part in conversation.parts if is_image(part)],
    }
    prompt = processor.apply_chat_template(conversation.to_messages(), add_generation_prompt=True, **template_kwargs)
    return {
        "prompt": prompt,
        "multi_modal_data": {modality: inputs for modality, inputs in media.items() if inputs},
        "mm_processor_kwargs": build_mm_processor_kwargs(conversation),
    }
