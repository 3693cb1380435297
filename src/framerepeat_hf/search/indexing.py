"""The features of a video's frames at a fixed rate, from the feature index that all scorers share."""

import os
from dataclasses import dataclass

import numpy as np
import torch

from ..scoring.candidates import CandidateFrames
from ..scoring.encoders import Encoder
from ..utils.caches import DiskCache
from ..utils.storage import get_file_hash, hash_values
from ..video import FileSource, VideoError, VideoSource
from ..video.base import TIME_TOLERANCE
from ..video.file_source import compute_source_fingerprint
from ..video.input_files import find_local_path

TIMELINE_NAMESPACE = "timelines"
DEFAULT_FPS, MIN_DEFAULT_FRAMES = 0.25, 4
# The index is written after this many frames, which bounds the work that a killed process loses.
FRAMES_PER_WRITE = 512


@dataclass(frozen=True)
class IndexedVideo:
    """The sampled frames of a video.

    Attributes:
        timestamps: the time at which each frame is first displayed, in seconds.
        boundaries: frame `i` represents the seconds from `boundaries[i]` to `boundaries[i + 1]`.
        features: unnormalized features with shape `(num_frames, width)`.
    """

    timestamps: list[float]
    boundaries: list[float]
    features: torch.Tensor


def index_video(video: str, fps: float | None, encoder: Encoder, disk: DiskCache) -> IndexedVideo:
    """Return the frames of `video` at `fps`. Only those that are missing from the index are decoded and encoded."""
    fps = None if fps is None else float(fps)
    if (path := find_local_path(video)) and os.path.isfile(path):
        try:
            fingerprint = compute_source_fingerprint(get_file_hash(path))
        except OSError as error:
            raise VideoError(f"{video}: the file cannot be read ({error.strerror}).") from error
        if indexed_video := _load_indexed_video(fingerprint, fps, encoder, disk):
            return indexed_video
    source = FileSource(video)
    frame_indices, boundaries = _sample_timeline(source, fps or _get_default_fps(source.duration))
    blocks = (
        frame_indices[start : start + FRAMES_PER_WRITE] for start in range(0, len(frame_indices), FRAMES_PER_WRITE)
    )
    frame_range = range(len(source.times))
    candidates = (CandidateFrames(source, block.tolist(), source.size, frame_range, True) for block in blocks)
    features = torch.cat([encoder.encode_frames(frames, disk) for frames in candidates])
    timestamps = source.times[frame_indices].astype(np.float64)
    # Opening a file demuxes all of it, which would dominate the time of a later search.
    timeline = {"frame_indices": frame_indices, "timestamps": timestamps, "boundaries": boundaries}
    with disk.ignore_write_errors():
        entry = {name: torch.from_numpy(values) for name, values in timeline.items()}
        disk.put(TIMELINE_NAMESPACE, hash_values(source.fingerprint, fps), entry)
    return IndexedVideo(timestamps.tolist(), boundaries.tolist(), features)


def _load_indexed_video(fingerprint: str, fps: float | None, encoder: Encoder, disk: DiskCache) -> IndexedVideo | None:
    """Return None unless the timeline and the features of all its frames are cached."""
    dtypes = {"frame_indices": torch.int64, "timestamps": torch.float64, "boundaries": torch.float64}
    timeline = disk.get_typed_entry(TIMELINE_NAMESPACE, hash_values(fingerprint, fps), **dtypes)
    if timeline is None:
        return None
    frame_indices, features = timeline["frame_indices"].tolist(), encoder.load_indexed_features(fingerprint, disk)
    if not features.keys() >= set(frame_indices):
        return None
    rows = torch.stack([features[frame_index] for frame_index in frame_indices])
    return IndexedVideo(timeline["timestamps"].tolist(), timeline["boundaries"].tolist(), rows)


def _get_default_fps(duration: float) -> float:
    fps = DEFAULT_FPS
    while 0 < duration * fps < MIN_DEFAULT_FRAMES:
        fps *= 2
    return fps


def _sample_timeline(source: VideoSource, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct frame indices at multiples of `1 / fps` seconds, and their `IndexedVideo.boundaries`."""
    # With fixed times instead of a fixed count, a multiple of `fps` reuses every indexed frame.
    # A frame is sampled if a multiple of the interval elapses while it is displayed.
    elapsed_intervals = np.floor((np.append(source.times, source.duration) - TIME_TOLERANCE) * fps)
    frame_indices = np.flatnonzero(np.diff(elapsed_intervals) > 0).astype(np.int64)
    if len(frame_indices) < 2:
        # The first frame is often black, so a single sample is taken from the middle.
        frame_indices = source.get_frame_indices_at(np.array([source.duration / 2])).astype(np.int64)
    # At a variable rate a frame can be displayed for minutes, so a boundary is the midpoint of the unsampled gap.
    midpoints = (source.times[frame_indices[:-1] + 1] + source.times[frame_indices[1:]]) / 2
    return frame_indices, np.array([0, *midpoints, source.duration], dtype=np.float64)
