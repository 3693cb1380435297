"""Finding the cues that a question quotes, and formatting cues as prompt text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from .questions import Question
from .subtitle_files import get_transcription_model
from .subtitle_files import read_subtitles as read_subtitles
from .timed_text import Cue as Cue

_HEADING = "Subtitles:"
_WORD = re.compile(r"[぀-ヿ一-鿿]|[^\W_぀-ヿ一-鿿]+")
# An apostrophe opens a quote only before a word, and closes one only after a word.
_QUOTE = re.compile(
    r""""([^"]{1,1000})"|“([^“”]{1,1000})”|[「『]([^「『」』]{1,1000})[」』]"""
    r"|(?<![A-Za-z0-9])['‘](?!\s)(.{1,1000}?)['’](?![A-Za-z0-9])",
    re.DOTALL,
)
_SPEECH = re.compile(
    r"\b(?:subtitle|caption|say|said|mention|phrase|narrat|spoke|speak|voice|hear|utter|sing)|字幕|说|提到",
    re.IGNORECASE,
)
# A shorter quote can be a name or on-screen text, unless the question refers to speech.
_MIN_QUOTE_WORDS = 3
# This many consecutive words count as a quote, even without quotation marks or inside an inexact quote.
_MIN_NGRAM_LENGTH = 6


def quoted_cues(question: str, cues: Sequence[Cue]) -> list[Cue]:
    """Return the cues that `question` quotes, in order. A quote can span cues; case and punctuation are ignored."""
    transcript = _TranscriptIndex(cues)
    quotes = [_split_words(quote[quote.lastindex or 0]) for quote in _QUOTE.finditer(question)]
    min_word_count = 1 if _SPEECH.search(question) else _MIN_QUOTE_WORDS
    indices: set[int] = set()
    for quote in quotes:
        if len(quote) >= min_word_count:
            indices |= transcript.match_cue(quote) or transcript.match_phrase(quote) or transcript.match_ngram(quote)
    if not indices:
        indices = transcript.match_ngram(_split_words(question))
    return [cues[index] for index in sorted(indices)]


def _split_words(text: str) -> list[str]:
    return _WORD.findall(re.sub("['’]", "", text.casefold()))


class _TranscriptIndex:
    """The concatenated words of all cues, so that a quote can span cues. Its methods return cue indices."""

    def __init__(self, cues: Sequence[Cue]) -> None:
        self.parts = ["".join(f" {word}" for word in _split_words(cue.text)) for cue in cues]
        self.ends = list(accumulate(map(len, self.parts)))
        self.text = "".join(self.parts) + " "

    def match_cue(self, words: list[str]) -> set[int]:
        """Match complete cues, so that the quote 'so' selects a one-word cue and not every occurrence of "so"."""
        phrase = " " + " ".join(words)
        return {index for index, part in enumerate(self.parts) if part == phrase}

    def match_phrase(self, words: list[str]) -> set[int]:
        phrase = f" {' '.join(words)} "
        indices: set[int] = set()
        start = self.text.find(phrase)
        while start >= 0:
            first, last = bisect_right(self.ends, start), bisect_right(self.ends, start + len(phrase) - 2)
            indices.update(range(first, last + 1))
            start = self.text.find(phrase, start + 1)
        return indices

    def match_ngram(self, words: list[str]) -> set[int]:
        """Match the longest contiguous subsequence of `words`, if it has at least `_MIN_NGRAM_LENGTH` words."""
        longest: list[str] = []
        start, length = 0, _MIN_NGRAM_LENGTH
        while start + length <= len(words):
            if f" {' '.join(words[start : start + length])} " in self.text:
                longest = words[start : start + length]
                length += 1
            else:
                start += 1
        return self.match_phrase(longest) if longest else set()


def add_subtitles(question: Question, cues: Sequence[Cue] | None = None) -> Question:
    """Return `question` with `cues` prepended to its text. By default, they are read from `question.subtitles`."""
    if cues is None:
        if get_transcription_model(question.subtitles) is not None:
            raise ValueError(
                f"{question.origin or question.id}: subtitles={question.subtitles!r} is not supported for training or "
                "filtering. Pass an SRT, VTT or JSON file."
            )
        cues = read_subtitles(question.subtitles, question.subtitle_offset) if question.subtitles else ()
        cues = filter_cues(cues, question.video_start, question.video_end)
    if not cues:
        return question
    return replace(question, question=f"{subtitle_text(cues)}\n{question.question}", subtitles=None)


def filter_cues(cues: Sequence[Cue], start: float | None, end: float | None) -> tuple[Cue, ...]:
    return tuple(cue for cue in cues if cue.end >= (start or 0) and (end is None or cue.start <= end))


def subtitle_text(cues: Sequence[Cue]) -> str:
    """Format `cues` as a prompt block with a heading and one timed line per cue. `Query.parse` excludes it."""
    return "\n".join([_HEADING, *map(format_cue, cues)]) if cues else ""


def format_cue(cue: Cue) -> str:
    return f"[{cue.start:.1f}-{cue.end:.1f} s] {' '.join(cue.text.split())}"
