"""A faster `process_vision_info`, and the transfer of plans between the steps of Qwen's two-step recipe."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from qwen_vl_utils import vision_process

from ..models.adapter import ModelAdapter, ProcessorKwargs
from ..models.messages import Conversation, ParsedConversation, parse_conversations
from ..plan import Plan
from ..strategies.token_budget import SIZE_KWARGS
from ..utils.validation import drop_none_values
from ..video import FRAME_LIST_FPS, Video, open_video, resize_frames, to_channels_first, to_uint8
from ..video.sampling_config import SamplingConfig, parse_video_part
from .arguments import VideoInput

# The recipe may pass nothing but the frame tensor to the processor, so the plan must be an attribute of that tensor.
PLAN_ATTRIBUTE = "framerepeat_plan"
# The `video_backend` of metadata that describes its plan completely. Unlike an attribute, it survives a copy.
PLANNED_BACKEND = "framerepeat"
EDITED_FRAMES_REASON = "All base frames and no added one, since the frames were edited after they were planned."
DEFAULT_PATCH_SIZE = 14

VisionInfo = tuple[Any, ...]
FramesWithMetadata = tuple[torch.Tensor, dict[str, Any]]


class PlannedMetadata(dict[str, Any]):
    """The fields of `VideoMetadata`. The plan is an attribute instead of a key, so base processors accept it."""


def process_vision_info(
    conversations: Conversation | Sequence[Conversation],
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = DEFAULT_PATCH_SIZE,
) -> VisionInfo:
    """Load the images and uniformly sampled video frames of chat messages, like qwen-vl-utils' function.

    `FrameRepeatProcessor.process_vision_info` also selects frames for the question.

    Args:
        conversations: a conversation or a batch of conversations.
        return_video_kwargs: whether to also return the keyword arguments for the processor's call.
        return_video_metadata: whether to return each video as a `(frames, metadata)` pair.
        image_patch_size: 14, or 16 for Qwen3-VL and later.

    Returns:
        `(images, videos)`, followed by the keyword arguments if `return_video_kwargs`. Each video is a float32
        tensor (T, 3, H, W) in 0-255. An empty list is returned as None.
    """
    parsed_conversations, _ = parse_conversations(conversations)
    videos = []
    for conversation in parsed_conversations:
        for part in conversation.video_parts:
            video = _read_uniform_frames(*parse_video_part(part), image_patch_size * vision_process.SPATIAL_MERGE_SIZE)
            videos.append((video.frames.float(), video.metadata()))
    images = load_images(parsed_conversations, image_patch_size)
    return build_vision_info(images, videos, return_video_kwargs, return_video_metadata)


def _read_uniform_frames(video: object, config: SamplingConfig, factor: int) -> Video:
    source = open_video(video, config.sample_fps or FRAME_LIST_FPS)
    frame_range = source.get_frame_range(config.video_start, config.video_end)
    frame_indices, size = config.sample_indices(source, frame_range), source.size
    if isinstance(video, list | tuple):
        # qwen-vl-utils first resizes a frame list as images, and pads it to an even length.
        size = vision_process.smart_resize(*size, 2 * factor, config.min_pixels, config.max_pixels)
        padding = len(frame_indices) % vision_process.FRAME_FACTOR
        frame_indices = frame_indices + frame_indices[-1:] * padding
        frame_range = range(frame_range.start, frame_range.stop + padding)
    return source.read(frame_indices, config.get_frame_size(len(frame_indices), size, factor), frame_range)


def load_images(conversations: Sequence[ParsedConversation], patch_size: int) -> list[Image.Image]:
    images = []
    for conversation in conversations:
        for part in map(drop_none_values, conversation.parts):
            if isinstance(part.get("image"), os.PathLike):
                part["image"] = os.fspath(part["image"])
            if "image" in part or "image_url" in part:
                images.append(vision_process.fetch_image(part, image_patch_size=patch_size))
            elif part.get("type") == "image":
                raise ValueError(f"Expected the key 'image' or 'image_url' in an image part, got keys {list(part)}.")
    return images


def build_vision_info(
    images: list[Image.Image], videos: list[FramesWithMetadata], return_kwargs: bool, return_metadata: bool
) -> VisionInfo:
    outputs = images or None, (videos if return_metadata else [frames for frames, _ in videos]) or None
    if not return_kwargs:
        return outputs
    fps_values = [len(frames) / metadata["total_num_frames"] * metadata["fps"] for frames, metadata in videos]
    return *outputs, {"do_sample_frames": False, **({} if return_metadata else {"fps": fps_values})}


def export_frames(adapter: ModelAdapter, plan: Plan) -> FramesWithMetadata:
    """Return the plan's video as uint8 frames at their input size, and metadata that base processors accept."""
    order = plan.video_order
    metadata = plan.video.metadata(order)
    # Qwen2.5-VL's time step depends on len(frames) / total_num_frames, so the total scales with the repeats.
    scale = 1 if adapter.supports_nonuniform_timestamps else len(order) / plan.budget
    metadata["total_num_frames"] = max(len(order), round(metadata["total_num_frames"] * scale))
    metadata["duration"] = metadata["duration"] or plan.video.total_frames / plan.video.fps
    return _resize_to_input_size(adapter, plan)[order], metadata


def _resize_to_input_size(adapter: ModelAdapter, plan: Plan) -> torch.Tensor:
    frames = plan.video.frames
    return resize_frames(frames, adapter.get_plan_input_size(plan)) if adapter.supports_arbitrary_size else frames


def export_frames_with_plan(adapter: ModelAdapter, plan: Plan) -> FramesWithMetadata:
    """Return `export_frames` as float32, with `plan` attached for `restore_plan`."""
    frames, metadata = export_frames(adapter, plan)
    frames, metadata = frames.float(), PlannedMetadata(metadata)
    if not plan.appended:
        metadata["video_backend"] = PLANNED_BACKEND
    setattr(frames, PLAN_ATTRIBUTE, plan)
    setattr(metadata, PLAN_ATTRIBUTE, plan)
    return frames, metadata


def restore_plan(adapter: ModelAdapter, video: VideoInput, kwargs: ProcessorKwargs) -> Plan | None:
    """Return the plan attached to `video`, updated with its current pixels and the call's `kwargs`, or None."""
    metadata = video.sampling_config.video_metadata or {}
    plan = getattr(video.source, PLAN_ATTRIBUTE, None) or getattr(metadata, PLAN_ATTRIBUTE, None)
    if plan is None and metadata.get("video_backend") != PLANNED_BACKEND:
        return None
    if adapter.supports_arbitrary_size and not kwargs.keys() & SIZE_KWARGS:
        kwargs = {**kwargs, "do_resize": False}
    pixels = to_channels_first(video.source)
    frames = to_uint8(pixels)
    if plan is None or len(frames) != len(plan.video_order):
        plan = _reconstruct_plan(Video.from_metadata(frames, metadata, FRAME_LIST_FPS))
    order, planned_frames = plan.video_order, _resize_to_input_size(adapter, plan)
    is_uint8 = torch.equal(frames.to(pixels), pixels)
    if is_uint8 and torch.equal(planned_frames[order], frames):
        return replace(plan, video=replace(plan.video, frames=planned_frames), pixels=None, processor_kwargs=kwargs)
    # Frames added from the file would reveal content that an edit, such as a blur, has removed.
    edited_indices = [order.index(frame_index) for frame_index in sorted(set(order))]
    if plan.appended:
        edited_indices = [order.index(frame_index) for frame_index in plan.base or ()]
        plan = plan.remove_added_frames(EDITED_FRAMES_REASON)
    plan = replace(plan, video=replace(plan.video, frames=frames[edited_indices]))
    return replace(plan, pixels=None if is_uint8 else pixels[edited_indices], processor_kwargs=kwargs)


def _reconstruct_plan(video: Video) -> Plan:
    """Return the plan whose repeats are the duplicates in `video.indices`."""
    unique_indices = list(dict.fromkeys(video.indices))
    order = [unique_indices.index(index) for index in video.indices]
    return replace(
        Plan.from_video(video.take([video.indices.index(index) for index in unique_indices])),
        order=order,
        budget=len(order),  # `export_frames` scaled total_num_frames to match.
        repeated=[frame_index for frame_index in range(len(unique_indices)) if order.count(frame_index) > 1],
        reason="The frames that process_vision_info chose.",
    )
