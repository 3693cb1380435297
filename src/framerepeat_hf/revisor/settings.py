"""The settings that REVISOR inference and training share."""

from dataclasses import dataclass

from ..video.reader import validate_positive_numbers


@dataclass
class RevisorSettings:
    """Frame sampling and decoding settings.

    Attributes:
        sparse_fps, dense_fps: the frame rate of the first pass, and of the review passes.
        max_video_tokens: the token budget of the first pass, and of all review passes together. It is reduced if
            the model's context length requires it.
        sparse_frames, dense_frames: the maximum frame count of the first pass, and of all review passes together.
        min_segment_seconds: shorter segments are extended to this duration.
        max_segments: the maximum number of segments per round.
        max_rounds: the maximum number of review passes.
        max_trace_tokens: `max_new_tokens` of each pass. By default, the passes share an eighth of the context.
        keep_context: keep the first pass in the context. With False, as in the paper, a review pass receives only
            the question, the previous trace and the review frames.
        constrain: use constrained decoding if a completion has no valid interval or answer.
        draw_timestamps: draw each frame's timestamp on it.
    """

    sparse_fps: float = 1.0
    dense_fps: float = 2.0
    max_video_tokens: int = 8192
    sparse_frames: int | None = None
    dense_frames: int | None = None
    min_segment_seconds: float = 2.0
    max_segments: int = 1
    max_rounds: int = 1
    max_trace_tokens: int | None = None
    keep_context: bool = True
    constrain: bool = True
    draw_timestamps: bool = True

    def __post_init__(self) -> None:
        names = RevisorSettings.__dataclass_fields__
        validate_positive_numbers(**{name: getattr(self, name) for name in names if names[name].type is not bool})
