"""Decode a file, URL or frame list into a `Video` with presentation timestamps."""

from .base import VideoSource
from .file_source import READER_VERSION, FileSource
from .frame_lists import FRAME_LIST_FPS
from .frames import Size, Video, VideoError
from .input_files import is_url, is_video_file
from .pixels import resize_frames, to_channels_first, to_uint8
from .reader import DEFAULT_MAX_FRAMES, open_video, read_video, sample_uniform_indices, validate_positive_numbers

__all__ = [
    "DEFAULT_MAX_FRAMES",
    "FRAME_LIST_FPS",
    "READER_VERSION",
    "FileSource",
    "Size",
    "Video",
    "VideoError",
    "VideoSource",
    "validate_positive_numbers",
    "is_url",
    "is_video_file",
    "open_video",
    "read_video",
    "resize_frames",
    "sample_uniform_indices",
    "to_channels_first",
    "to_uint8",
]
