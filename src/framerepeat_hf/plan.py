"""The result of a strategy for one video: the model's input frames, and the reason for their selection."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import TYPE_CHECKING, Self

import torch

from .data.timed_text import Cue
from .video.frames import Video

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_REPR_TIMESTAMPS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The model's input frames for one video.

    Attributes:
        video: all input frames, in temporal order and without repeats.
        order: the input sequence as indices into `video.frames`: first the video's, then the `appended` frames'.
        scores: one score for each frame of `video`, with shape (N,). All zero if no frame was scored.
        repeated: the indices of the repeated or emphasized frames, in temporal order.
        emphasis: an attention multiplier for each frame, if any frame is emphasized.
        reason: a short sentence that explains the selection.
        question: the question and options that the frames were scored against.
        pool_timestamps: the timestamps of all scored frames, including those that were not selected.
        pool_scores: the scores of those frames.
        budget: the equivalent number of uniformly sampled frames. It sets the resolution and Qwen2.5-VL's time step.
        processor_kwargs: keyword arguments for the base video processor.
        pixels: the caller's frames, if converting them to uint8 would change their values.
        added: the indices of the frames that `auto` added for `question`, in temporal order.
        appended: the added frames that follow the video as images, with one entry for each question of a chat.
        base: the indices of the base processor's frames, if `auto` added any frame.
        cues: the subtitles in the prompt.
        subtitle_note: the last sentence of `reason`, if cues were omitted or no speech was found.
    """

    video: Video
    order: list[int]
    scores: torch.Tensor
    budget: int
    repeated: list[int] = field(default_factory=list)
    emphasis: list[float] | None = None
    reason: str = ""
    question: str = ""
    pool_timestamps: list[float] = field(default_factory=list)
    pool_scores: list[float] = field(default_factory=list)
    processor_kwargs: Mapping[str, object] = field(default_factory=dict)
    pixels: torch.Tensor | None = None
    added: list[int] = field(default_factory=list)
    appended: tuple["AppendedFrames", ...] = ()
    base: list[int] | None = None
    cues: tuple[Cue, ...] = ()
    subtitle_note: str = ""

    @classmethod
    def from_video(cls, video: Video, processor_kwargs: Mapping[str, object] | None = None) -> Self:
        """Return a plan that uses each frame of `video` once."""
        count = len(video)
        return cls(video, list(range(count)), torch.zeros(count), count, processor_kwargs=processor_kwargs or {})

    @property
    def timestamps(self) -> list[float]:
        """The timestamps of the input frames without repeats, in seconds."""
        return self.video.timestamps

    @property
    def repeated_timestamps(self) -> list[float]:
        return [self.timestamps[frame_index] for frame_index in self.repeated]

    @property
    def added_timestamps(self) -> list[float]:
        return [self.timestamps[frame_index] for frame_index in self.added]

    @property
    def video_order(self) -> list[int]:
        """The part of `order` that is passed to the model as a video."""
        return self.order[: len(self.order) - sum(len(frames.order) for frames in self.appended)]

    def remove_added_frames(self, reason: str) -> "Plan":
        """Return the plan with only the base frames, and with `reason` if any frame was removed."""
        if self.base is None:
            return self
        return replace(
            self,
            video=self.video.take(self.base),
            order=list(range(len(self.base))),
            scores=self.scores[self.base],
            pixels=None if self.pixels is None else self.pixels[self.base],
            repeated=[],
            added=[],
            appended=(),
            base=None,
        ).replace_reason(reason)

    def replace_reason(self, reason: str) -> Self:
        return replace(self, reason=f"{reason} {self.subtitle_note}".strip())

    def get_frames(self, frame_indices: Sequence[int]) -> torch.Tensor:
        """Return the frames at `frame_indices`, with shape (N, 3, H, W)."""
        frames = self.video.frames if self.pixels is None else self.pixels
        first, last = frame_indices[0], frame_indices[-1]
        if list(frame_indices) == list(range(first, last + 1)):
            return frames[first : last + 1].contiguous()  # A slice avoids a copy.
        return frames[list(frame_indices)].contiguous()

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the input frames, with added frames marked, above the scores over time.

        Args:
            path: a file to save the figure to. Its suffix determines the format.
        """
        from .visualization.plans import plot_plan

        return plot_plan(self, path)

    def __repr__(self) -> str:
        parts = [f"{len(self.video)} frames from {self.timestamps[0]:.1f} to {self.timestamps[-1]:.1f} s"]
        if timestamps := self.added_timestamps or self.repeated_timestamps:
            label = "added" if self.added else "emphasized" if self.emphasis else "repeated"
            listed = ", ".join(f"{timestamp:.1f}" for timestamp in timestamps[:MAX_REPR_TIMESTAMPS])
            suffix = (
                f" and {len(timestamps) - MAX_REPR_TIMESTAMPS} more" if len(timestamps) > MAX_REPR_TIMESTAMPS else ""
            )
            parts.append(f"{label} at {listed} s{suffix}")
        return f"Plan({', '.join(parts)}: {self.reason})"

    def _repr_png_(self) -> bytes:
        from .visualization.style import save_figure

        save_figure(self.plot(), buffer := BytesIO())
        return buffer.getvalue()


@dataclass(frozen=True, eq=False, repr=False)
class AppendedFrames(Plan):
    """The frames added for one question, at a separate size. Each is passed as an image after its timestamp.

    Attributes:
        turn_offset: 0 inserts the frames after the video, and n at the start of the nth later user turn.
        heading: the text before the frames.
        instruction: the text between the frames and the question.
    """

    turn_offset: int = 0
    heading: str = ""
    instruction: str = ""
