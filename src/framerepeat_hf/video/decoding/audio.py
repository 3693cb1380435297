"""Decode a file's audio as mono samples on the timeline of its video frames."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby

import av
import numpy as np
from av.audio.frame import AudioFrame
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from ..frames import VideoError
from ..input_files import LocalFile
from .container import get_nominal_fps, get_time_base, open_stream, read_packets
from .index import has_estimated_pts
from .sequential_decoder import SequentialDecoder
from .timeline import split_at_discontinuities

# In seconds. A smaller difference between a frame's timestamp and the sample count is rounding, not a gap.
MAX_DRIFT = 0.1
# In seconds. After a clock reset, audio can start this much before the video.
MAX_AUDIO_LEAD = 2.0


@dataclass(frozen=True)
class _ClockSegment:
    """A range of container timestamps without a discontinuity, which is displayed from `display_start`."""

    start: float
    end: float
    display_start: float


def decode_audio(file: LocalFile, sample_rate: int, duration: float, is_continuous: bool) -> Iterator[np.ndarray]:
    """Yield blocks of float32 samples. Sample 0 coincides with the first frame, and gaps are filled with silence.

    Args:
        duration: the video's duration in seconds, which bounds the inserted silence.
        is_continuous: whether the video's timestamps are known to have no discontinuity.
    """
    segments = _find_clock_segments(file, is_continuous)
    with open_stream(file) as (container, _):
        if not container.streams.audio:
            return
        stream = max(container.streams.audio, key=lambda stream: bool(stream.disposition & Disposition.default))
        if stream.codec_context is None:
            raise VideoError(f"{file.name}: no decoder is available for the codec of audio stream {stream.index}.")
        sample_count, previous_time = 0, -np.inf
        for frame in _resample_frames(_decode_frames(container, stream), sample_rate):
            samples, gap = frame.to_ndarray()[0], 0
            if frame.time is not None:
                if len(segments) > 1 and _starts_next_segment(frame.time, previous_time, *segments[:2]):
                    segments = segments[1:]
                previous_time, time = frame.time, frame.time - segments[0].start + segments[0].display_start
                gap = round(time * sample_rate) - sample_count if time <= duration else 0
            if sample_count and abs(gap) <= MAX_DRIFT * sample_rate:
                gap = 0
            for offset in range(0, gap, sample_rate):
                yield np.zeros(min(sample_rate, gap - offset), np.float32)
            yield (samples := np.nan_to_num(samples[max(0, -gap) :], posinf=0, neginf=0))
            sample_count += max(0, gap) + len(samples)


def _find_clock_segments(file: LocalFile, is_continuous: bool) -> list[_ClockSegment]:
    with open_stream(file) as (container, stream):
        time_base, period = get_time_base(stream), 1 / get_nominal_fps(stream)
        first_frame = next(iter(SequentialDecoder(container, stream)))
        origin = ((first_frame.dts if has_estimated_pts(stream) else first_frame.pts) or 0) * time_base
    if is_continuous:
        return [_ClockSegment(origin, np.inf, 0.0)]
    with open_stream(file) as (container, stream):
        timestamps = [packet.pts * time_base for packet in read_packets(container, stream) if packet.pts is not None]
        first, *later = split_at_discontinuities(timestamps or [origin], container.format.name, period)
    segments = [_ClockSegment(origin, max(first) + period, 0.0)]
    for times in later:
        display_start = segments[-1].display_start + segments[-1].end - segments[-1].start
        segments.append(_ClockSegment(min(times), max(times) + period, display_start))
    return segments


def _starts_next_segment(time: float, previous_time: float, current: _ClockSegment, following: _ClockSegment) -> bool:
    return time < previous_time - MAX_DRIFT or current.end < following.start - MAX_AUDIO_LEAD <= time


def _decode_frames(container: InputContainer, stream: AudioStream) -> Iterator[AudioFrame]:
    for packet in chain(read_packets(container, stream), [None]):
        with suppress(av.FFmpegError):  # A corrupt packet becomes a gap.
            yield from stream.decode(packet)


def _resample_frames(frames: Iterator[AudioFrame], sample_rate: int) -> Iterator[AudioFrame]:
    # A resampler accepts one input format, and a broadcast can switch between stereo and surround.
    for _, group in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", "mono", sample_rate)
        for frame in chain(group, [None]):
            yield from resampler.resample(frame)
