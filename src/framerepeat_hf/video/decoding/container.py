"""Open a container, select its video stream and demux its packets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
from av import Packet
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from ..frames import VideoError
from ..input_files import LocalFile

PYAV_MAJOR_VERSION = int(av.__version__.split(".")[0])
# Playlists, concat scripts and image patterns reference other files, so only self-contained formats are allowed.
SUPPORTED_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,gif,apng,ogg,asf,mxf,nut,rm,dv,ivf,yuv4mpegpipe,h264,hevc,m4v"
# Before version 19, PyAV by default rejects a file whose metadata is not UTF-8.
METADATA_KWARGS: dict[str, Any] = {"metadata_errors": "ignore"} if PYAV_MAJOR_VERSION < 19 else {}
# A corrupt audio stream can raise hundreds of errors between two frames. More mean that the demuxer is stuck.
MAX_CONSECUTIVE_ERRORS = 20_000


@contextmanager
def open_stream(file: LocalFile) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open the default video stream. FFmpeg's errors inside the block become `VideoError`."""
    container_options = {"format_whitelist": SUPPORTED_FORMATS, "protocol_whitelist": "file"}
    try:
        container = av.open(f"file:{file.path}", container_options=container_options, **METADATA_KWARGS)
    except av.FFmpegError as error:
        raise VideoError(
            f"{file.name}: not a video file in a supported format, or truncated ({error.strerror})."
        ) from error
    with container:
        streams = get_video_streams(container)
        if not streams:
            cause = "the file contains audio only" if container.streams.audio else "the file is not a video"
            raise VideoError(f"{file.name}: no video stream; {cause}.")
        stream = max(streams, key=_get_stream_priority)
        if stream.codec_context is None:
            raise VideoError(f"{file.name}: no decoder is available for the codec of video stream {stream.index}.")
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise VideoError(f"{file.name}: the video is corrupt or truncated ({error.strerror}).") from error


def get_video_streams(container: InputContainer) -> list[VideoStream]:
    """Return the video streams, excluding cover art."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def _get_stream_priority(stream: VideoStream) -> tuple[bool, bool, int]:
    is_still = stream.frames == 1 or stream.disposition & (Disposition.still_image | Disposition.timed_thumbnails)
    codec = stream.codec_context
    return not is_still, bool(stream.disposition & Disposition.default), codec.width * codec.height if codec else 0


def read_packets(container: InputContainer, stream: Stream | None = None) -> Iterator[Packet]:
    """Yield the non-empty packets of `stream` (default: all streams), skipping those that fail to demux."""
    error_count = 0
    while True:
        try:
            for packet in container.demux() if stream is None else container.demux(stream):
                if packet.size:
                    error_count = 0
                    yield packet
            return
        except av.FFmpegError:
            error_count += 1
            if error_count > MAX_CONSECUTIVE_ERRORS:
                raise


def get_nominal_fps(stream: VideoStream) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def get_time_base(stream: Stream) -> float:
    return float(stream.time_base or 0)
