"""Extraction of the question from the subtitles and instructions that surround it in a prompt."""

import re
from collections import defaultdict
from itertools import takewhile

from .lexicon import count_specific_words
from .sentence_splitter import TIMED_LINE, Sentence, join_sentences, split_sentences

MEDIA_PLACEHOLDER = re.compile(r"<(?:image|video)>")
_SUBTITLE_ELEMENT = re.compile(r"<(subtitles?|transcript|captions)>(?:(?!<\1>).)*?</\1>", re.DOTALL | re.IGNORECASE)
_TIMING_LINE = re.compile(r"[\d:.,]+ ?--> ?[\d:.,]+(?: \w+:\S+)*\s*")
_FIRST_OPTION = re.compile(r"\(?A[.)]")
_CAPTION_MARKER = re.compile(r">>|[♪♫]|[\[(](?i:music|applause|laughter|laughs|inaudible)[\])]")
# More unlabeled lines than this above a question are treated as a transcript, not as its context.
_MAX_CONTEXT_LINES = 8


def remove_delimited_subtitles(prompt: str) -> str:
    """Remove subtitles that are enclosed in a tag, have a timestamp on each line, or follow the question."""
    prompt = _SUBTITLE_ELEMENT.sub("", prompt)
    lines = prompt.split("\n")
    sentences = split_sentences(prompt)
    last_label_line = max((sentence.line for sentence in sentences if sentence.is_question_label), default=-1)
    removed_lines: set[int] = set()
    has_question = in_transcript = False
    for sentence in sentences:
        if sentence.line in removed_lines:
            continue
        if sentence.is_subtitle_heading and not (sentence.is_list_item or in_transcript):
            start = sentence.line
            end = _skip_timed_lines(lines, start + 1) if sentence.is_full_line else start + 1
            if end > start + 1:
                removed_lines.update(range(start, end))
            elif has_question and start > last_label_line and lines[start].lstrip().startswith(sentence.text):
                removed_lines.update(range(start, _find_options_line(lines, start + 1)))
            else:
                in_transcript = True
        has_question = has_question or (not in_transcript and (sentence.is_question or sentence.is_question_label))
    return "\n".join(line for index, line in enumerate(lines) if index not in removed_lines)


def _skip_timed_lines(lines: list[str], index: int) -> int:
    # In SRT and VTT, the text is on the lines after the timing line.
    while index < len(lines) and TIMED_LINE.match(lines[index]) and not _TIMING_LINE.fullmatch(lines[index]):
        index += 1
    return index


def _find_options_line(lines: list[str], index: int) -> int:
    while index < len(lines) and not _FIRST_OPTION.match(lines[index]):
        index += 1
    return index


def find_question(text: str, has_options: bool) -> str:
    """Return the question in `text`, which is a prompt without its options."""
    # Text between placeholders is subtitles. A single placeholder only locates the video.
    parts = MEDIA_PLACEHOLDER.split(text)
    is_interleaved = len(parts) > 2 and any(part.strip() for part in parts[1:-1])
    if is_interleaved and parts[-1].strip():
        text = parts[-1]
    text = MEDIA_PLACEHOLDER.sub("", text)
    sentences = split_sentences(text)
    while has_options and len(sentences) > 1 and sentences[-1].is_options_label:
        sentences.pop()
    if not sentences:
        return ""
    has_transcript = is_interleaved or any(map(_is_subtitle, sentences[:-1]))
    first, last = _find_core_range(sentences, has_options, has_transcript)
    context = _extract_context(sentences[:first], sentences[first], has_transcript)
    core = [part for part in sentences[first : last + 1] if part is sentences[last] or not part.is_instruction]
    # A continuation is part of the question, such as a list of events to order.
    continuation = takewhile(_is_continuation, sentences[last + 1 :])
    return join_sentences(text, [*context, *core, *continuation])


def _is_continuation(sentence: Sentence) -> bool:
    return not (sentence.is_instruction or sentence.is_options_label or _is_subtitle(sentence))


def _is_subtitle(sentence: Sentence) -> bool:
    return sentence.is_subtitle_heading or sentence.is_timed


def _find_core_range(sentences: list[Sentence], has_options: bool, has_transcript: bool) -> tuple[int, int]:
    """Return the indices of the first and last sentences that certainly belong to the question."""
    is_template = _compute_template_mask(sentences)
    content = [i for i, sentence in enumerate(sentences) if not (is_template[i] or sentence.is_list_item)]
    content = [i for i in content if not sentences[i].is_question_label and re.search(r"\w", sentences[i].text)]
    questions = [i for i in content if sentences[i].is_question]
    last = len(sentences) - 1
    if has_transcript:
        # Subtitles can contain questions too, so only one at the end of the text counts.
        questions = [i for i in questions if sentences[i].line == sentences[content[-1]].line]
        if has_options and questions and sentences[questions[-1]].line < sentences[last].line - 1:
            questions = []
    if questions:
        return questions[-1], questions[-1]
    # "Select the option that describes the red car" has the form of an instruction, but it is the question.
    if has_options and not sentences[last].is_list_item and count_specific_words(sentences[last].text):
        return last, last
    if content:
        labels = [i for i in range(content[-1]) if sentences[i].is_question_label]
        first = min(i for i in content if not labels or i > labels[-1])
        is_long = sentences[content[-1]].line - sentences[first].line > _MAX_CONTEXT_LINES
        return content[-1] if is_long or (has_transcript and not labels) else first, content[-1]
    candidates = [i for i, sentence in enumerate(sentences) if not sentence.is_list_item]
    if not candidates:
        return 0, last
    best_index = max(candidates, key=lambda i: (count_specific_words(sentences[i].text), i))
    return best_index, best_index


def _compute_template_mask(sentences: list[Sentence]) -> list[bool]:
    """Flag each instruction, and each non-question between two instructions on the same line."""
    indices_by_line = defaultdict(list)
    for i, sentence in enumerate(sentences):
        if sentence.is_instruction and not sentence.is_question_label:
            indices_by_line[sentence.line].append(i)
    mask = [False] * len(sentences)
    for indices in indices_by_line.values():
        starts_line = indices[0] == 0 or sentences[indices[0] - 1].line != sentences[indices[0]].line
        is_only_line = sentences[0].line == sentences[-1].line
        for i in range(indices[0], indices[-1] + 1):
            is_between = starts_line and not is_only_line and not sentences[i].is_question
            mask[i] = sentences[i].is_instruction or is_between
    return mask


def _extract_context(preceding: list[Sentence], core: Sentence, has_transcript: bool) -> list[Sentence]:
    """Return the sentences between the last label, subtitle or instruction line and the question."""
    context: list[Sentence] = []
    is_delimited = not has_transcript
    for index in reversed(range(len(preceding))):
        sentence = preceding[index]
        if sentence.is_question_label:
            return context[::-1]
        if _is_subtitle(sentence):
            if sentence.line == core.line:
                return []
            is_delimited = False
            break
        starts_line = index == 0 or preceding[index - 1].line != sentence.line
        if not sentence.is_instruction:
            context.append(sentence)
        elif sentence.line != core.line and (starts_line or has_transcript):
            if not sentence.text.endswith((":", "：")):
                context = [other for other in context if other.line != sentence.line]
            is_delimited = True
            break
    context.reverse()
    same_line = [other for other in context if other.line == core.line]
    if _is_transcript([other for other in context if other.line != core.line and not other.is_list_item], core):
        return same_line
    if is_delimited and _count_lines(context) <= _MAX_CONTEXT_LINES:
        return context
    paragraph = [other for other in context if other.paragraph == core.paragraph]
    if len(paragraph) < len(context) and _count_lines(paragraph) <= _MAX_CONTEXT_LINES:
        return paragraph
    return same_line


def _is_transcript(sentences: list[Sentence], core: Sentence) -> bool:
    """Return whether lines without a heading or timestamps have caption markers or the style of ASR output."""
    if any(_CAPTION_MARKER.match(sentence.text) for sentence in sentences):
        return True
    is_asr_style = all(re.match(r"[a-z]|I[ ']", line.text) and line.text[-1] not in ".:,;" for line in sentences)
    has_lower_case_line = any(sentence.text[0].islower() for sentence in sentences)
    return is_asr_style and has_lower_case_line and _count_lines(sentences) > 1 and core.text[0].isupper()


def _count_lines(sentences: list[Sentence]) -> int:
    return len({sentence.line for sentence in sentences if not sentence.is_list_item})
