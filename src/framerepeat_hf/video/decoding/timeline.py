"""Convert container timestamps to monotonic display times. All values are in seconds."""

import math
from collections.abc import Sequence

import numpy as np

# In these formats the clock can be reset at any point. FFmpeg treats a gap of over 10 s as a discontinuity.
BROADCAST_FORMATS = ("mpegts", "mpeg")
MAX_BROADCAST_GAP = 10.0
MAX_OVERLAP = 0.1
# The maximum number of frames by which reordering displaces a frame.
REORDER_WINDOW = 32
MIN_PERIOD = 1e-4


def split_at_discontinuities(timestamps: Sequence[float], format_name: str, period: float = 0.0) -> list[list[float]]:
    max_gap = MAX_BROADCAST_GAP if format_name in BROADCAST_FORMATS else math.inf
    segments = [[timestamps[0]]]
    for timestamp in timestamps[1:]:
        segment = segments[-1]
        is_reset = timestamp < segment[-1] - MAX_OVERLAP and _is_clock_reset(timestamp, segment, period)
        if is_reset or timestamp > segment[-1] + max_gap:
            segments.append([timestamp])
        else:
            segment.append(timestamp)
    return segments


def _is_clock_reset(timestamp: float, segment: list[float], period: float) -> bool:
    """A reordered timestamp fills a gap between recent timestamps, whereas one after a clock reset does not."""
    recent = segment[-REORDER_WINDOW:]
    return timestamp < min(recent) or min(abs(timestamp - other) for other in recent) <= period / 2 + MIN_PERIOD


def compute_display_times(timestamps: Sequence[float | None], period: float, format_name: str) -> np.ndarray:
    """Return strictly increasing times from 0 for frames with `timestamps` and a typical frame `period`.

    The decoder's output order is authoritative. If the container stores no presentation timestamps, the decoded
    timestamps are permuted, and sorting restores them.
    """
    filled = _fill_missing_timestamps(timestamps, period)
    segments = split_at_discontinuities(filled, format_name, period)
    if len(segments) == 1 and len(set(filled)) <= len(filled) / 2:
        # Mostly duplicate timestamps carry no information.
        return np.arange(len(filled)) * period
    segment_times, start = [], 0.0
    for segment in segments:
        times = np.sort(segment) - min(segment) + start
        segment_times.append(times)
        start = times[-1] + (np.median(np.diff(times)) if len(segment) > 1 else period)
    # Offset duplicate timestamps, so that a timestamp identifies one frame.
    ramp = np.arange(len(filled)) * MIN_PERIOD
    return np.maximum.accumulate(np.concatenate(segment_times) - ramp) + ramp


def _fill_missing_timestamps(timestamps: Sequence[float | None], period: float) -> list[float]:
    start_times = (timestamp - index * period for index, timestamp in enumerate(timestamps) if timestamp is not None)
    first_timestamp = next(start_times, 0.0)
    filled: list[float] = []
    for timestamp in timestamps:
        expected = filled[-1] + period if filled else first_timestamp
        filled.append(expected if timestamp is None else timestamp)
    return filled


def is_variable_rate(times: np.ndarray) -> bool:
    """Return whether any timestamp deviates from a constant frame rate by over half a frame period."""
    if len(times) < 3:
        return False
    uniform_times = np.linspace(times[0], times[-1], len(times))
    return bool(np.abs(times - uniform_times).max() > (uniform_times[1] - uniform_times[0]) / 2)
