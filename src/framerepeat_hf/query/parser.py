"""Parsing a prompt into the scorer's input: the complete question and its options."""

import re
from bisect import bisect_left
from dataclasses import dataclass

from .option_lists import LETTERS, OptionList, find_option_lists
from .prompts import append_options
from .question_extractor import find_question, remove_delimited_subtitles
from .sentence_splitter import Sentence, split_sentences

_BULLET = re.compile(r"(?:[-•*] |\(?\d{1,2}[.)、]|[①-⑳])\s*")
_WRAPPED_LINES = re.compile(r"(?:\n(?:[ \t]+\S|[a-z]).*)+")
# The start offset, the texts and the end offset of a prompt's options.
_ParsedOptions = tuple[int, tuple[str, ...], int]


@dataclass(frozen=True)
class Query:
    """A question and its options, without their labels."""

    question: str
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, prompt: str) -> "Query":
        """Parse the text of one user turn, excluding its subtitles and instructions."""
        prompt = remove_delimited_subtitles(prompt.replace("\r\n", "\n"))
        sentences = split_sentences(prompt)
        parsed = _parse_labeled_options(prompt, sentences) or _parse_bulleted_options(prompt, sentences)
        if parsed is None:
            return cls(find_question(prompt, has_options=False))
        start, options, end = parsed
        question_starts = [sentence.start for sentence in sentences if sentence.is_question]
        if question_starts and question_starts[0] >= start and question_starts[-1] >= end:
            preceding = [sentence for sentence in sentences if sentence.end <= start and not sentence.is_options_label]
            remainder = prompt[: preceding[-1].end if preceding else 0] + prompt[end:]
            return cls(find_question(remainder, has_options=False), options)
        return cls(find_question(prompt[:start], has_options=True), options)

    @property
    def text(self) -> str:
        """The question, followed by one line for each labeled option."""
        return append_options(self.question, self.options)


def ensure_query(question: str | Query) -> Query:
    return question if isinstance(question, Query) else Query.parse(question)


def get_query_text(question: str | Query) -> str:
    return question.text if isinstance(question, Query) else question


def _select_option_list(prompt: str, sentences: list[Sentence]) -> OptionList | None:
    """Return the last list that is not a dialogue. Uppercase labels take precedence over (a), (b) in a question."""
    last_question_start = max((sentence.start for sentence in sentences if sentence.is_question), default=-1)
    heading = next((sentence for sentence in sentences if sentence.is_subtitle_heading), None)
    starts = [sentence.start for sentence in sentences]
    candidates = []
    for candidate in find_option_lists(prompt):
        index = bisect_left(starts, candidate.start)
        is_in_transcript = heading is not None and heading.start < candidate.start
        is_ambiguous = candidate.has_speaker_style or is_in_transcript or not candidate.is_upper_case
        if candidate.end <= last_question_start and is_ambiguous:
            continue
        if candidate.has_speaker_style and index and sentences[index - 1].is_subtitle_heading:
            continue
        candidates.append(candidate)
    return max(candidates, key=lambda candidate: (candidate.is_upper_case, candidate.start), default=None)


def _parse_labeled_options(prompt: str, sentences: list[Sentence]) -> _ParsedOptions | None:
    option_list = _select_option_list(prompt, sentences)
    if option_list is None:
        return None
    # No label terminates the last option: it can wrap, or share its line with an instruction.
    last_option, end = option_list.texts[-1], option_list.end
    wrapped = _WRAPPED_LINES.match(prompt, end)
    parts = split_sentences(wrapped[0]) if wrapped else []
    if wrapped and not any(part.is_instruction or part.is_question or part.is_list_item for part in parts):
        last_option, end = last_option + wrapped[0].rstrip(), wrapped.end()
    for sentence in split_sentences(last_option)[1:]:
        if sentence.is_instruction and sentence.text[0].isalpha() and not sentence.text[0].islower():
            last_option = last_option[: sentence.start].rstrip()
            break
    return option_list.start, (*option_list.texts[:-1], last_option), end


def _parse_bulleted_options(prompt: str, sentences: list[Sentence]) -> _ParsedOptions | None:
    """Parse the bulleted or numbered items under a label such as "Options:"."""
    label_indices = [index for index, sentence in enumerate(sentences) if sentence.is_options_label]
    if not label_indices:
        return None
    options, end = [], 0
    for sentence in sentences[label_indices[-1] + 1 :]:
        if not (bullet := _BULLET.match(prompt, sentence.start, sentence.end)):
            break
        options.append(prompt[bullet.end() : sentence.end])
        end = sentence.end
    return (sentences[label_indices[-1]].start, tuple(options), end) if 2 <= len(options) <= len(LETTERS) else None
