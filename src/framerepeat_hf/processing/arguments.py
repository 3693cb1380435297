"""Normalizing the videos, sampling arguments and metadata of a processor call."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from PIL import Image
from transformers import ProcessorMixin
from transformers.utils import logging

from ..data.subtitles import Cue, subtitle_text
from ..models import ModelAdapter
from ..models.base_processor import get_base_class
from ..models.escaping import escape_text, get_special_tokens
from ..models.messages import Conversation, Message, ParsedConversation, Part, build_text_part, is_video
from ..plan import Plan
from ..strategies.request import is_in_memory
from ..utils.validation import drop_none_values
from ..video import FRAME_LIST_FPS, Video, is_video_file, to_channels_first
from ..video.sampling_config import SOURCE_KEYS, SamplingConfig, parse_video_part

logger = logging.get_logger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
SAMPLING_ARGUMENTS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "video_metadata")
OUTPUT_ARGUMENTS = ("return_metadata", "return_tensors")
AUDIO_ARGUMENTS = ("use_audio_in_video", "load_audio_from_video")

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class VideoInput:
    source: Any
    sampling_config: SamplingConfig = SamplingConfig()
    is_in_message: bool = False

    @classmethod
    def from_part(cls, part: Part) -> Self:
        source, config = parse_video_part(part)
        if _is_frames_with_metadata(source):
            source, config = source[0], replace(config, video_metadata=source[1])
        return cls(source, config, is_in_message=True)


def insert_subtitles(
    processor: ProcessorMixin, conversation: ParsedConversation, video_cues: Iterator[Sequence[Cue]]
) -> ParsedConversation:
    """Follow each video with the next of `video_cues`, as a text part with special tokens escaped."""

    def expand_part(part: Part) -> list[Part]:
        cues = next(video_cues, ()) if is_video(part) else ()
        if not (is_video(part) and part.get("subtitles")):
            return [part]
        text = escape_text(subtitle_text(cues), get_special_tokens(processor))
        video_part = {**part, "subtitles": None}
        return [video_part, build_text_part(f"\n{text}\n")] if text else [video_part]

    return conversation.expand_parts(expand_part)


def insert_subtitle_parts(processor: ProcessorMixin, messages: Conversation, plans: Sequence[Plan]) -> list[Message]:
    conversation = ParsedConversation.from_messages(messages)
    return insert_subtitles(processor, conversation, (plan.cues for plan in plans)).to_messages()


def _is_frame(value: object) -> bool:
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        return path.startswith("data:image") or path.partition("?")[0].lower().endswith(IMAGE_SUFFIXES)
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _is_frames_with_metadata(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 2 or not isinstance(value[1], Mapping):
        return False
    return "frames_indices" in value[1] or "total_num_frames" in value[1]


def flatten_videos(videos: Any) -> list[VideoInput]:
    if videos is None:
        return []
    if isinstance(videos, Mapping) and "bytes" not in videos and any(key in videos for key in SOURCE_KEYS):
        return [VideoInput.from_part(videos)]
    if _is_frames_with_metadata(videos):
        return [VideoInput(videos[0], SamplingConfig(video_metadata=videos[1]))]
    is_nested = isinstance(videos, list | tuple) and not (videos and _is_frame(videos[0]))
    if is_nested or getattr(videos, "ndim", 0) == 5:
        return [video for element in videos for video in flatten_videos(element)]
    return [VideoInput(videos)]


def _merge_video_kwargs(kwargs: Arguments) -> dict[str, Any]:
    return {**(kwargs.get("common_kwargs") or {}), **kwargs, **(kwargs.get("videos_kwargs") or {})}


def validate_no_video_audio(kwargs: Arguments) -> None:
    for name in filter(_merge_video_kwargs(kwargs).get, AUDIO_ARGUMENTS):
        raise ValueError(
            f"{name}=True aligns the audio with uniformly sampled frames, so selected or repeated frames would be out "
            "of sync. Pass the audio track as a separate audio input, or use the base processor."
        )


def bind_positional_arguments(processor: ProcessorMixin, args: Sequence[object], kwargs: Arguments) -> dict[str, Any]:
    """Return all arguments by name. `args` follow the base processor's signature, which has `text` first on Omni."""
    names = list(inspect.signature(get_base_class(processor).__call__).parameters)[1:-1]
    if len(args) > len(names):
        raise TypeError(f"__call__() takes at most {len(names)} positional arguments, got {len(args)}.")
    positional_kwargs = dict(zip(names, args, strict=False))
    if duplicate_names := positional_kwargs.keys() & drop_none_values(kwargs).keys():
        raise TypeError(f"__call__() got multiple values for argument {min(duplicate_names)!r}.")
    return {**kwargs, **positional_kwargs}


def get_preprocessing_kwargs(adapter: ModelAdapter, kwargs: Arguments) -> dict[str, object]:
    """Return the `kwargs` that control how the base video processor resizes and normalizes frames."""
    names = {*adapter.video_processor.valid_kwargs.__annotations__} - {*SAMPLING_ARGUMENTS, *OUTPUT_ARGUMENTS}
    return drop_none_values({name: value for name, value in _merge_video_kwargs(kwargs).items() if name in names})


def remove_sampling_kwargs(kwargs: Arguments) -> dict[str, Any]:
    return {
        name: remove_sampling_kwargs(value) if name == "videos_kwargs" else value
        for name, value in kwargs.items()
        if name not in SAMPLING_ARGUMENTS
    }


def get_base_argument_names(processor: ProcessorMixin) -> set[str]:
    """Return the names of the keyword arguments of the base processor's `__call__`."""
    schemas: list[object] = [
        processor.valid_processor_kwargs,
        *processor.valid_processor_kwargs.__annotations__.values(),
        *(getattr(getattr(processor, name), "valid_kwargs", None) for name in processor.get_attributes()),
    ]
    return {"audio", "common_kwargs", *(name for schema in schemas for name in getattr(schema, "__annotations__", ()))}


def _broadcast_to_videos(name: str, value: object, video_count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        value = [value] * (1 if isinstance(value, Mapping) else video_count)
    values = [element for entry in value for element in (entry if isinstance(entry, list) else [entry])]
    if len(values) != video_count:
        raise ValueError(f"Expected one entry of {name} for each of {video_count} videos, got {len(values)}.")
    return values


def apply_sampling_kwargs(adapter: ModelAdapter, videos: list[VideoInput], kwargs: Arguments) -> list[VideoInput]:
    """Return `videos` with the call's sampling arguments as defaults for their sampling configs."""
    kwargs = _merge_video_kwargs(kwargs)
    fps_values = _broadcast_to_videos("fps", kwargs.get("fps"), len(videos))
    metadata_values = _broadcast_to_videos("video_metadata", kwargs.get("video_metadata"), len(videos))
    return [
        replace(video, sampling_config=_resolve_sampling_config(adapter, video, fps, metadata, kwargs))
        for video, fps, metadata in zip(videos, fps_values, metadata_values, strict=True)
    ]


def _resolve_sampling_config(
    adapter: ModelAdapter, video: VideoInput, fps: float | None, metadata: Any, kwargs: Arguments
) -> SamplingConfig:
    config = replace(video.sampling_config, video_metadata=video.sampling_config.video_metadata or metadata)
    frame_count = kwargs.get("num_frames")
    if is_video_file(video.source):
        if config.has_frame_count:
            return config
        bounds = {name: kwargs.get(name) for name in ("min_frames", "max_frames")}
        return replace(config, nframes=frame_count, fps=None if frame_count else fps, is_from_call=True, **bounds)

    is_decoded = is_in_memory(video.source)
    source_fps = (config.video_metadata or {}).get("fps")
    if frame_count and not config.has_frame_count and not (is_decoded and kwargs.get("do_sample_frames") is False):
        config = replace(config, nframes=frame_count)
    elif kwargs.get("do_sample_frames") and source_fps and is_decoded and not config.has_frame_count:
        frame_indices = adapter.sample_base_indices(len(to_channels_first(video.source)), source_fps, fps=fps)
        config = replace(config, frame_indices=frame_indices)
    fps = config.sample_fps or config.fps or fps
    if not (fps or source_fps or video.is_in_message or isinstance(video.source, Video)) and is_decoded:
        logger.warning_once(
            f"videos has frames without fps or video_metadata, so fps={adapter.default_frames_fps} is assumed, as in "
            "the base processor. Pass return_video_metadata=True to process_vision_info for correct timestamps."
        )
        fps = adapter.default_frames_fps
    return replace(config, sample_fps=fps or FRAME_LIST_FPS)
