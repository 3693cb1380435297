"""Splitting audio at its pauses into windows that Whisper transcribes independently."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

SAMPLE_RATE = 16_000
STEPS_PER_SECOND = 10
STEP_SAMPLES = SAMPLE_RATE // STEPS_PER_SECOND
MAX_WINDOW_STEPS, MIN_WINDOW_STEPS, PADDING_STEPS, PAUSE_STEPS = 300, 150, 3, 5
# Speech fluctuates, unlike hiss and hum, so a step is active if its power exceeds the noise floor by this factor.
MIN_POWER_RATIO, NOISE_FLOOR_QUANTILE = 2.0, 0.1
MIN_POWER = 1e-8  # -80 dBFS
MIN_ACTIVE_STEPS = 2  # A single step is a click.


@dataclass(frozen=True)
class AudioWindow:
    """At most 30 seconds of audio from `start` seconds, and whether each of its steps is louder than the noise."""

    start: float
    samples: np.ndarray
    is_active: np.ndarray

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / SAMPLE_RATE

    def find_activity(self, start: float, end: float) -> tuple[float, float] | None:
        """Return the interval from `start` to `end` without leading and trailing silence, or None if it is silent."""
        times = self.start + np.flatnonzero(self.is_active) / STEPS_PER_SECOND
        times = times[(times + 1 / STEPS_PER_SECOND > start) & (times < end)]
        if len(times) < MIN_ACTIVE_STEPS:
            return None
        return max(start, float(times[0])), min(end, float(times[-1]) + 1 / STEPS_PER_SECOND)

    def slice_steps(self, first: int, stop: int | None = None) -> "AudioWindow":
        samples = self.samples[first * STEP_SAMPLES : None if stop is None else stop * STEP_SAMPLES]
        return AudioWindow(self.start + first / STEPS_PER_SECOND, samples, self.is_active[first:stop])


def split_into_windows(blocks: Iterable[np.ndarray]) -> Iterator[AudioWindow]:
    """Yield the parts of `blocks` that are not silent. At most one window and one block are held in memory."""
    blocks, buffer, first_step = iter(blocks), np.zeros(0, np.float32), 0
    while len(buffer := _fill_buffer(buffer, blocks)) >= STEP_SAMPLES:
        step_count = min(len(buffer) // STEP_SAMPLES, MAX_WINDOW_STEPS)
        samples = buffer[: step_count * STEP_SAMPLES]
        # Differencing removes rumble, whose power fluctuates like that of speech.
        power = np.square(np.diff(samples.reshape(step_count, -1)), dtype=np.float64).mean(1)
        is_active = power > max(MIN_POWER, MIN_POWER_RATIO * np.quantile(power, NOISE_FLOOR_QUANTILE))
        # Whisper was trained to start within a second, so leading silence would shift its timestamps.
        stop = int(is_active.argmax() if is_active.any() else step_count) - PADDING_STEPS
        if stop <= 0:
            stop = _find_pause(power) if step_count == MAX_WINDOW_STEPS else step_count
            window = AudioWindow(first_step / STEPS_PER_SECOND, samples, is_active).slice_steps(0, stop)
            if window.find_activity(window.start, window.end):
                yield window
        buffer, first_step = buffer[stop * STEP_SAMPLES :], first_step + stop


def _fill_buffer(buffer: np.ndarray, blocks: Iterator[np.ndarray]) -> np.ndarray:
    parts, sample_count = [buffer], len(buffer)
    while sample_count < MAX_WINDOW_STEPS * STEP_SAMPLES and (block := next(blocks, None)) is not None:
        parts.append(block)
        sample_count += len(block)
    return np.concatenate(parts)


def _find_pause(power: np.ndarray) -> int:
    """Return the step in the middle of the last pause, or else of the quietest interval, after the minimum length."""
    totals = np.convolve(power[MIN_WINDOW_STEPS:], np.ones(PAUSE_STEPS), "valid")
    return MIN_WINDOW_STEPS + int(np.flatnonzero(totals <= MIN_POWER_RATIO * totals.min())[-1]) + PAUSE_STEPS // 2
