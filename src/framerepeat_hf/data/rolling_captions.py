"""Deduplicating rolling captions, such as YouTube's automatic ones, in which each cue repeats the previous line."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from .timed_text import Cue

_MAX_GAP_SECONDS = 0.1
# YouTube repeats each finished line in a cue of 10 ms.
_MAX_TRANSITION_SECONDS = 0.05
_MIN_GROWING_CUE_COUNT = 3
# The fraction is near 1 for continuous speech, and near 1/2 if a pause follows every line.
_MIN_REPEATING_FRACTION = 1 / 3


def deduplicate_rolling_captions(cues: Sequence[Cue]) -> list[Cue]:
    """Return each line once, in its first cue. In a file that does not roll, a repeated line is repeated speech."""
    pairs = list(pairwise(cues))
    overlaps = [_find_overlap(previous, cue) for previous, cue in pairs]
    repeating_pairs = [pair for pair, overlap in zip(pairs, overlaps, strict=True) if overlap]
    if len(repeating_pairs) < _MIN_REPEATING_FRACTION * len(pairs) or not _is_rolling(repeating_pairs):
        return list(cues)
    return [
        replace(cue, text=cue.text.removeprefix(overlap).lstrip())
        for cue, overlap in zip(cues, ["", *overlaps], strict=True)
    ]


def _find_overlap(previous: Cue, cue: Cue) -> str:
    """Return the trailing lines of `previous` with which `cue` starts."""
    if cue.start - previous.end > _MAX_GAP_SECONDS and "\n" not in cue.text:
        return ""
    lines = previous.text.split("\n")
    suffixes = ["\n".join(lines[index:]) for index in range(len(lines))]
    # The order matters for repeated speech: prefer an overlap that is followed by a new line.
    overlaps = [suffix for suffix in suffixes if cue.text.startswith(f"{suffix}\n")]
    overlaps += [suffix for suffix in suffixes if f"{cue.text} ".startswith(f"{suffix} ")]
    return overlaps[0] if overlaps else ""


def _is_rolling(repeating_pairs: Sequence[tuple[Cue, Cue]]) -> bool:
    changed_pairs = [(previous, cue) for previous, cue in repeating_pairs if previous.text != cue.text]
    return (
        len(changed_pairs) >= _MIN_GROWING_CUE_COUNT
        or any("\n" in cue.text for _, cue in changed_pairs)
        or any(0 < cue.end - cue.start <= _MAX_TRANSITION_SECONDS for _, cue in repeating_pairs)
    )
