"""Answering many questions about one video."""

from .answer import Answer
from .video_session import VideoSession

__all__ = ["Answer", "VideoSession"]
