"""Transcription of a video file, cached by content."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import astuple
from functools import partial

import torch

from ..data.timed_text import Cue
from ..scoring import ScorerConfig
from ..utils.caches import DiskCache, FeatureCache, Tensors, hash_tensor
from ..utils.progress import create_progress_bar
from ..utils.storage import hash_values
from ..video import FileSource
from .whisper import WhisperTranscriber
from .windows import SAMPLE_RATE, split_into_windows

DEFAULT_WHISPER_MODEL = "openai/whisper-base"
# Increment with every change that alters the cues of any file.
TRANSCRIBER_VERSION = 1
NAMESPACE = "transcripts"

_cache = FeatureCache(32 * 2**20)


def transcribe_video(
    source: FileSource, model_name: str, config: ScorerConfig, start: float | None = None, end: float | None = None
) -> tuple[Cue, ...]:
    """Return the cues of the audio windows that overlap `start` to `end` seconds. Without audio, no model loads.

    Args:
        model_name: the Hub id or directory of a Whisper model. An empty string selects the default.
        config: the device, the Hub arguments and the disk cache.
    """
    if not source.has_audio:
        return ()
    model_name = model_name or DEFAULT_WHISPER_MODEL
    try:
        transcriber = WhisperTranscriber.get_shared(model_name, config)
    except (OSError, ValueError) as error:
        raise OSError(f"The transcription model {model_name!r} could not be loaded ({error}).") from error
    start, end = float(start or 0), math.inf if end is None else float(end)

    def iterate_cues() -> Iterator[Cue]:
        progress = create_progress_bar("Transcribing", math.ceil(min(end, source.duration)), "s")
        with progress, closing(source.iterate_audio(SAMPLE_RATE)) as blocks:
            for window in split_into_windows(blocks):
                if window.start > end:
                    break
                if window.end >= start:
                    # Each window is cached too, so that an interrupted transcription resumes.
                    key = transcriber.fingerprint, window.start, hash_tensor(torch.tensor(window.samples))
                    yield from _get_cached_cues(key, partial(transcriber.transcribe_window, window), config.disk)
                progress.update(min(int(window.end), progress.total) - progress.n)

    key = transcriber.fingerprint, source.fingerprint, start, end
    return _get_cached_cues(key, lambda: list(iterate_cues()), config.disk)


def _get_cached_cues(key: object, compute: Callable[[], list[Cue]], disk: DiskCache | None) -> tuple[Cue, ...]:
    def compute_entry(_: list[int]) -> list[Tensors]:
        data = bytearray(json.dumps([astuple(cue) for cue in compute()]).encode())
        return [{"json": torch.frombuffer(data, dtype=torch.uint8)}]

    (entry,) = _cache.get_or_compute([hash_values(TRANSCRIBER_VERSION, key)], compute_entry, 1, disk, NAMESPACE)
    return tuple(Cue(*fields) for fields in json.loads(entry["json"].numpy().tobytes()))
