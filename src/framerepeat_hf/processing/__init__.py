"""`FrameRepeatProcessor`, which runs a strategy and passes the plan to a model adapter."""

from .inputs import PlannedInputs
from .processor import FrameRepeatProcessor, ensure_frame_repeat_processor

__all__ = ["FrameRepeatProcessor", "PlannedInputs", "ensure_frame_repeat_processor"]
