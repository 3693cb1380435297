"""Cached forward passes and batched decoding for a frozen VLM."""

from .prompt import Prompt
from .runner import CachedModelRunner

__all__ = ["CachedModelRunner", "Prompt"]
