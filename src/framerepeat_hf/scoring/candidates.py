"""Candidate frames, which are decoded lazily and in chunks."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ..utils.progress import create_progress_bar
from ..video import Size, Video, VideoSource

CHUNK_BYTES = 256 * 2**20


@dataclass(frozen=True)
class CandidateFrames:
    """An iterable over the frames at `frame_indices`, in chunks of bounded size."""

    source: VideoSource
    frame_indices: list[int]
    size: Size  # at which the model would get the frames
    frame_range: range
    # Whether a scorer may decode at its encoder's input size, and encode each run of static frames once.
    allows_approximation: bool = False
    # If set, a scorer with `supports_drafts` encodes all other frames as drafts.
    shortlist: frozenset[int] | None = None

    def __len__(self) -> int:
        return len(self.frame_indices)

    @property
    def timestamps(self) -> list[float]:
        return self.source.times[self.frame_indices].tolist()

    def __iter__(self) -> Iterator[Video]:
        return self.iterate_chunks(max(1, CHUNK_BYTES // (3 * self.size[0] * self.size[1])))

    def iterate_chunks(self, chunk_length: int) -> Iterator[Video]:
        """Yield chunks of `chunk_length` frames, prefetching the next one in a thread."""
        chunks = (self.frame_indices[start : start + chunk_length] for start in range(0, len(self), chunk_length))
        with ThreadPoolExecutor(1) as executor, create_progress_bar("Scoring", len(self), "frame") as progress:
            futures = (executor.submit(self.source.read, chunk, self.size, self.frame_range) for chunk in chunks)
            future = next(futures, None)
            while future is not None:
                video = future.result()
                future = next(futures, None)
                yield video
                progress.update(len(video))


def group_duplicate_runs(rows: torch.Tensor, is_duplicate: Callable[..., torch.Tensor]) -> list[int]:
    """Return the index of the first row of each row's run. Comparing with that row lets a slow drift end a run."""
    run_starts = [0]
    for index in range(1, len(rows)):
        run_starts.append(run_starts[-1] if is_duplicate(rows[index], rows[run_starts[-1]]) else index)
    return run_starts
