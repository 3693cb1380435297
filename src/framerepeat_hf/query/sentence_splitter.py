"""Sentence splitting for prompts, whose layout matters, and for completions, which are prose."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from . import lexicon
from .option_lists import LETTERS, OPTION_NOUNS

# The length limit bounds the matching time for an unclosed quotation.
_QUOTE = re.compile(
    r"""(?<![^\W一-鿿])(?:"[^"\n]{1,400}"|['‘](?:[^'‘’\n]|(?<=\w)['’](?=[a-z])){1,400}['’](?![a-z]))"""
    r"|“[^“”\n]{1,400}”|「[^「」\n]{1,400}」"
)
_PROMPT_SENTENCE_END = re.compile(
    r"[?？。！：][?!？！)）*]*|[.!][)*]*(?=\s[^a-z])|(?<![A-Z])(?<![A-Z][a-z])[.!](?=\s)|(?<!\d):\**|:(?!\d)\**"
    r'|"(?= [A-Z][a-z])|\.(?=(?:Options?|Choices|Question):)|\S(?= (?:(?:Answer|Please|Respond|Reply) [a-z]|请))'
)
_COMPLETION_SENTENCE_END = re.compile(r"(?<=[.!?]) +(?=\S)(?![a-z])|(?<=[.!?])(?<!\b[A-Z]\.) +|(?<=[。！？])|\n+")
_QUESTION_LABEL = re.compile(
    r"[#*\s]*(?:(?:(?:the|my|user|user's) )?(?:question|query|q|问题|题目|问) ?\d{0,4}(?: is)?\**(?:[:：]\**|$)"
    r"|[\[【<](?:question|问题|题目)[\]】>][:：]?)",
    re.IGNORECASE,
)
_OPTIONS_LABEL = re.compile(r"\W*(?:\w+ )?(?:options?|choices|candidates|answers|\w{0,2}选项)(?: are)?\W*", re.I)
_SUBTITLES = re.compile(
    r"\b(?:subtitles|captions|transcript(?:ion)?s?|dialogue|asr)\b|^\W*subtitle\W*$|字幕|台词", re.I
)
_LIST_MARKER = re.compile(
    r"[-•*] |[①-⑳]|[(（]?(?:\d{1,2}|[a-zA-Z]|[ivxIVX]{2,4})(?:[)）、]|\.(?!\S))"
    rf"|(?i:{OPTION_NOUNS}) (?:[A-Z]|\d{{1,2}}):"
)
_TIME = r"(?:\d{1,3}(?::\d\d){1,2}(?:[.,]\d+)?|\d{1,6}(?:\.\d+)? ?s?)"
TIMED_LINE = re.compile(
    rf"[\[(<](?=[^\])>]{{0,30}}[:s.]){_TIME}(?: ?(?:-+>?|–|,|to) ?{_TIME})?[\])>]|{_TIME} ?--> ?\d"
)


@dataclass
class Sentence:
    """A sentence of a prompt. Quotations are masked in `text`, because they do not affect the prompt's layout."""

    text: str
    start: int
    end: int
    line: int
    paragraph: int
    is_list_item: bool
    is_timed: bool
    is_full_line: bool

    @cached_property
    def is_instruction(self) -> bool:
        return not self.is_list_item and lexicon.is_instruction(self.text)

    @cached_property
    def is_question(self) -> bool:
        return lexicon.is_question(self.text) and not (self.is_list_item or self.is_timed or self.is_instruction)

    @property
    def is_question_label(self) -> bool:
        return bool(_QUESTION_LABEL.fullmatch(self.text))

    @property
    def is_options_label(self) -> bool:
        return bool(_OPTIONS_LABEL.fullmatch(self.text))

    @cached_property
    def is_subtitle_heading(self) -> bool:
        """Whether this is a heading such as "Subtitles:", "## Transcript" or "The subtitles are listed below:"."""
        if not _SUBTITLES.search(self.text) or lexicon.is_question(self.text):
            return False
        is_short = len(self.text.split()) <= 3 and len(self.text) <= 24
        if self.text.rstrip("*").endswith((":", "：")):
            return is_short or self.is_full_line
        return is_short and self.is_full_line and self.text[0] in "#[【<*"


def split_sentences(text: str) -> list[Sentence]:
    """Split a prompt into sentences. A label such as "Question:" counts as a sentence."""
    sentences = []
    masked_text = _QUOTE.sub(lambda quote: '"' + "x" * (len(quote[0]) - 2) + '"', text)
    line_start = paragraph = 0
    for line_index, line in enumerate(masked_text.split("\n")):
        content = line.strip()
        if not content:
            paragraph += 1
        is_list_item, is_timed = bool(_LIST_MARKER.match(content)), bool(TIMED_LINE.match(content))
        ends = [] if is_list_item or is_timed else [match.end() for match in _PROMPT_SENTENCE_END.finditer(line)]
        for begin, end in zip([0, *ends], [*ends, len(line)], strict=True):
            if sentence := line[begin:end].strip():
                start = line_start + line.index(sentence, begin)
                location = (start, start + len(sentence), line_index, paragraph)
                sentences.append(
                    Sentence(sentence, *location, is_list_item, is_timed, is_full_line=sentence == content)
                )
        line_start += len(line) + 1
    return sentences


def split_completion_sentences(text: str, options: Sequence[str]) -> list[str]:
    """Split a completion into sentences. The period between an option's label and its text is not a boundary."""
    for letter, option in zip(LETTERS, options, strict=False):
        text = re.sub(rf"\b{letter}\. (?=(?i:{re.escape(option.rstrip('.'))})\b)", f"{letter}.\xa0", text)
    return [sentence for sentence in _COMPLETION_SENTENCE_END.split(text) if sentence.strip()]


def join_sentences(text: str, sentences: list[Sentence]) -> str:
    """Concatenate `sentences`, preserving the whitespace of `text` between adjacent ones."""
    parts = []
    for previous, sentence in zip([None, *sentences], sentences, strict=False):
        if previous is not None:
            gap = text[previous.end : sentence.start]
            if gap.strip():
                gap = " " if previous.line == sentence.line else "\n"
            parts.append(gap)
        parts.append(text[sentence.start : sentence.end])
    return "".join(parts)
