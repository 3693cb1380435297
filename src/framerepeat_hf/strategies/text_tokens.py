"""Token counts of a prompt's text and cues."""

from collections.abc import Sequence

from ..data.subtitles import Cue, format_cue
from ..models.adapter import ModelAdapter

MAX_UNCOUNTED_CHARACTERS = 128  # shorter text fits in the completion's reserve, so it is not tokenized
# No tokenizer averages more characters per token, so longer text is rejected without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32


def count_text_tokens(adapter: ModelAdapter, text: str, limit: int) -> int:
    """Return the token count of `text`. Raise `ValueError` if it reaches `limit`."""
    if len(text) <= MAX_UNCOUNTED_CHARACTERS:
        return 0
    if len(text) > MAX_CHARACTERS_PER_TOKEN * limit:
        size = f"{len(text):,} characters"
    elif (token_count := len(adapter.processor.tokenizer.encode(text, verbose=False))) >= limit:
        size = f"{token_count:,} tokens"
    else:
        return token_count
    raise ValueError(f"The text of the prompt has {size}, but the context limit is {limit:,} tokens. Shorten it.")


def count_cue_tokens(adapter: ModelAdapter, cues: Sequence[Cue], limit: int) -> list[int]:
    """Return the tokens of each cue's line. A line far above `limit` is truncated, and still exceeds it."""
    lines = [f"{format_cue(cue)[: MAX_CHARACTERS_PER_TOKEN * limit]}\n" for cue in cues]
    return list(map(len, adapter.processor.tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]))
