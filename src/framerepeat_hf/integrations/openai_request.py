"""Converting messages to the body of a request to an OpenAI-compatible server."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from PIL import Image

from ..models import ModelAdapter
from ..models.messages import Conversation, Part, build_text_part, is_image, is_video, parse_conversations
from ..plan import Plan
from ..processing import FrameRepeatProcessor
from ..processing.arguments import SAMPLING_ARGUMENTS
from ..processing.vision_info import export_frames
from ..strategies import Strategy
from ..video.sampling_config import KEY_NAMES
from . import serving_utils

FORMS = ("vllm", "plain")
TICKS_PER_FRAME = 1000
METADATA_FIELDS = ("frames_indices", "total_num_frames", "duration")
# Arguments with which a server would sample or resize a video. The frames in a request are already final.
FRAME_ARGUMENTS = {*SAMPLING_ARGUMENTS, *KEY_NAMES, *METADATA_FIELDS, "size", "do_resize"}


def to_openai_request(
    processor: FrameRepeatProcessor,
    messages: Conversation,
    model: str | None = None,
    *,
    strategy: str | Strategy | None = None,
    form: Literal["vllm", "plain"] | None = None,
    **fields: object,
) -> dict[str, Any]:
    """Return one conversation as the JSON body of a request to `/v1/chat/completions`.

    Args:
        processor: selects the frames.
        messages: the conversation.
        model: the served model's name. Defaults to the processor's model.
        strategy: overrides the processor's strategy.
        form: "plain" sends the frames as images and their timestamps as text, and requires no server flag.
            "vllm" sends one video, with the same tokens as a local call, to a vLLM server that was started with
            `--trust-request-mm-kwargs`. The default is "plain".
        fields: other fields of the body, such as `max_tokens`.
    """
    serving_utils.validate_processor_type(processor)
    form = form or "plain"
    if form not in FORMS:
        raise ValueError(f"form must be 'vllm' or 'plain', got {form!r}.")
    _validate_no_frame_arguments(fields)
    (conversation,), _ = parse_conversations(messages)
    if form == "plain":
        conversation, plans = serving_utils.plan_conversation(processor, conversation, strategy, as_images=True)
        videos = [_build_frame_parts(processor.adapter, plan) for plan in plans]
    else:
        if len(conversation.video_parts) != 1:
            raise ValueError(
                f"form='vllm' requires exactly one video in messages, got {len(conversation.video_parts)}, because a "
                "request has the metadata of one video. Use form='plain'."
            )
        conversation, (video,) = serving_utils.plan_for_vllm(processor, conversation, strategy)
        video_part, metadata = _build_vllm_video_part(*video)
        videos = [[video_part]]
        mm_processor_kwargs = serving_utils.build_mm_processor_kwargs(conversation)
        for name, defaults in (("media_io_kwargs", {"video": metadata}), ("mm_processor_kwargs", mm_processor_kwargs)):
            overrides = fields.get(name)
            fields[name] = _merge_recursively(defaults, overrides) if isinstance(overrides, Mapping) else defaults
    remaining_videos = iter(videos)

    def convert_part(part: Part) -> list[Part]:
        if is_video(part):
            return next(remaining_videos)
        if is_image(part):
            return [_build_image_url_part(serving_utils.load_image_part(part))]
        return [build_text_part(part["text"]) if part.get("type") == "text" else part]

    messages = conversation.expand_parts(convert_part).to_messages()
    return {"model": model or processor.tokenizer.name_or_path, "messages": messages, **fields}


def _validate_no_frame_arguments(fields: Mapping[str, Any]) -> None:
    processor_kwargs = fields.get("mm_processor_kwargs") or {}
    kwargs_by_location = {
        "mm_processor_kwargs": processor_kwargs,
        "mm_processor_kwargs['videos_kwargs']": processor_kwargs.get("videos_kwargs") or {},
        "media_io_kwargs['video']": (fields.get("media_io_kwargs") or {}).get("video") or {},
    }
    for location, kwargs in kwargs_by_location.items():
        if names := FRAME_ARGUMENTS & kwargs.keys():
            raise ValueError(
                f"{location}[{min(names)!r}] would have no effect, because frames are sampled and resized before the "
                "request is sent. Set fps, nframes or max_pixels in the message's video part instead."
            )


def _merge_recursively(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **overrides}
    for name, value in overrides.items():
        if name in defaults and isinstance(value, Mapping):
            merged[name] = _merge_recursively(defaults[name], value)
    return merged


def _build_image_url_part(image: Image.Image | torch.Tensor) -> Part:
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{serving_utils.encode_jpeg(image)}"}}


def _build_frame_parts(adapter: ModelAdapter, plan: Plan) -> list[Part]:
    frames, _ = export_frames(adapter, plan)
    parts = [build_text_part("Frames of a video, each after its time:")]
    for frame, frame_index in zip(frames, plan.video_order, strict=True):
        parts += [build_text_part(f"\n{plan.timestamps[frame_index]:.1f} s:"), _build_image_url_part(frame)]
    return [*parts, build_text_part("\n")]


def _build_vllm_video_part(frames: torch.Tensor, metadata: dict[str, Any]) -> tuple[Part, dict[str, Any]]:
    del metadata["video_backend"]  # In a request, this key would select the server's decoder.
    metadata["num_frames"] = len(frames)  # Otherwise the server keeps 32 frames, regardless of its flags.
    if not all(isinstance(index, int) for index in metadata["frames_indices"]):
        # The server accepts only integer indices, so the same timestamps are expressed at a higher fps.
        metadata["frames_indices"] = [round(index * TICKS_PER_FRAME) for index in metadata["frames_indices"]]
        metadata["fps"] *= TICKS_PER_FRAME
        metadata["total_num_frames"] *= TICKS_PER_FRAME
    url = "data:video/jpeg;base64," + ",".join(map(serving_utils.encode_jpeg, frames))
    return {"type": "video_url", "video_url": {"url": url}}, metadata
