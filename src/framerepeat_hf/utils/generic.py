"""Generic helpers that do not import torch."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from unicodedata import east_asian_width


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns, where a wide character occupies two."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


@contextmanager
def disable_gc() -> Iterator[None]:
    """Suspend garbage collection, which is slow while many long-lived objects are allocated."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def escape_surrogates(text: str) -> str:
    """Return `text` with lone surrogates as backslash escapes, so that it can be encoded as UTF-8."""
    return text.encode(errors="backslashreplace").decode()
