"""Parsing the selected option from a model's completion."""

import re
from collections.abc import Sequence

from ..query.option_lists import LETTERS
from ..query.prompts import strip_option_labels
from ..query.sentence_splitter import split_completion_sentences
from .option_labels import normalize_option_labels
from .option_mentions import find_option_letters, find_option_texts, is_negated, remove_negated_options, split_clauses
from .reasoning import extract_text_after_reasoning

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|$)|\\boxed\{(.*?)\}", re.DOTALL | re.I)
_BOXED = re.compile(r"<\|begin_of_box\|>(.*?)(?:<\|end_of_box\|>|$)", re.DOTALL)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</s>|<end_of_(?:utterance|turn)>")
_WORD = re.compile(r"[+-]?\w+")
_CLAUSE_START = re.compile(r"[.!?。\n,，]|\b(?:so|therefore|thus)\b|所以|因此")
_ANSWER_STATEMENT = re.compile(
    r"\b(?:answer|(?:correct|best|right|final|my) (?:option|choice))"
    r"(?:(?: to [^.\n:]{1,60}?| here)?\s*(?:is|would be|should be|must be)\b\s*:?|\s*[:=-]|(?= *\n))"
    r"|\b(?:correct|best|better|(?:more|most) (?:suitable|accurate|appropriate|fitting))(?: matching)? "
    r"(?:caption|sentence|description|statement|match)\b[^.\n:]{0,60}? (?:is|would be)\b"
    r"\s*:?(?=[\s-]*(?:Option |[A-Z]:))"
    r"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with)\b"
    r"|(?:答案|(?:正确|最佳)的?选项)(?:应该|应当|应)?(?:[是为选]|(?= ?[:\n(A-Z])|\]):?"
    r"|(?<![不别没])选择?(?= ?\(?[A-Z])",
    re.IGNORECASE,
)
_LEADING_LETTER = re.compile(
    r"(?:(?i:option|choice)\s+|选项 ?)?[(\[]?([A-Z])(?![A-Za-z0-9'’]|[-.][A-Za-z]\b|-\w)[)\]]?"
)
_ANOTHER_LETTER = re.compile(
    r"\s*(?:[,/&、和]|或者?|还是|,? ?\b(?:or|and)\b(?: maybe| possibly| perhaps)?)\s*(?:(?i:option) |选项)?"
    r"\(?[A-Z]\)?\s*(?:[.,、。(\n]|or\b|are\b|both\b|都|$)"
)
_RETRACTION = re.compile(
    r"\b(?:actually|wait|in fact|instead|on second|turns out|however|but)\b|其实|实际上|但|不过", re.I
)
_CONCLUSION = re.compile(r"(?:so|therefore|thus|hence|overall)\b|所以|因此|综上", re.IGNORECASE)
_JUSTIFICATION = re.compile(
    r"(?:This|That)(?: \w+)? (?:is|can)\b|(?:We|You|I) can (?:tell|see this)|The reason|这是因为|因为"
)
_REBUTTAL = re.compile(
    r" (?:describes|says|states|suggests|claims|mentions|implies)\b[^.\n]*?\b(?:but|whereas|however)\b"
)
_UNDECIDED = re.compile(r"\W*(?:not\b|either\b|neither\b|none\b|unclear|unknown|uncertain|不|无法)", re.IGNORECASE)
_UNCERTAINTY = re.compile(
    r"\b(?:can ?not|can't|unable to|not possible to) (?:tell|say|determine|be)|not sure|无法|不确定"
)
_DISJUNCTION = re.compile(r"\bor\b|或")
# The result for a retracted or undecided answer. It has several letters, so it ends the search without an answer.
_AMBIGUOUS = set(LETTERS)
_FULL_WIDTH = str.maketrans(
    "（）【】：．" + "".join(chr(ord("Ａ") + i) for i in range(len(LETTERS))), "()[]:." + LETTERS, '*`$"“”'
)


def extract_final_text(completion: str, starts_in_reasoning: bool = False) -> str:
    """Return the text after the reasoning, or the content of its last answer tag. Unclosed reasoning has no text.

    Set `starts_in_reasoning` if the prompt opened the reasoning block, so that `completion` has no opening tag.
    """
    text = extract_text_after_reasoning(completion, starts_in_reasoning)
    if tagged := _TAGGED.findall(text):
        text = "".join(tagged[-1])
    if boxed := _BOXED.findall(text):
        text = boxed[-1]
    return text.strip()


def parse_answer(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that `text` selects by label or by text, or None if that is ambiguous."""
    options = [option.translate(_FULL_WIDTH) for option in strip_option_labels([str(option) for option in options])]
    text = _SPECIAL_TOKEN.sub("", re.sub(r"\\text\w*\{", "", extract_final_text(text))).strip()
    # Quotation marks are removed afterwards, because in 'the caption "A man"' they show that A is not a label.
    text = normalize_option_labels(text.replace("*", ""), options).translate(_FULL_WIDTH).strip()
    # The first parser that finds any letter determines the result, which must be a single letter.
    for parse in (_parse_exact_match, _parse_statement, _parse_prefix, _parse_citations, _parse_option_texts):
        if letters := parse(text, options):
            return letters.pop() if len(letters) == 1 else None
    return None


def parse_completion(completion: str, options: Sequence[str] | None, starts_in_reasoning: bool = False) -> str | None:
    """Return the selected letter if there are `options`, or else the result of `extract_final_text`."""
    text = extract_final_text(completion, starts_in_reasoning)
    return parse_answer(text, options) if options else text or None


def is_bare_answer(completion: str, options: Sequence[str]) -> bool:
    """Return whether `completion` selects an option and contains nothing else."""
    if not options or (letter := parse_answer(completion, options)) is None:
        return False
    full_answer = f"the answer is {letter} {options[LETTERS.index(letter)]}"
    return set(re.findall(r"\w+", completion.casefold())) <= set(re.findall(r"\w+", full_answer.casefold()))


def _parse_exact_match(text: str, options: list[str]) -> set[str]:
    label = text.strip(" .()[]:。").upper()
    if len(label) == 1 and label in LETTERS[: len(options)]:
        return {label}
    words = _WORD.findall(text.casefold())
    return {LETTERS[i] for i, option in enumerate(options) if words and _WORD.findall(option.casefold()) == words}


def _parse_statement(text: str, options: list[str]) -> set[str]:
    """Parse the last "The answer is" that refers to an option, unlike "This answer is based on ..."."""
    for statement in reversed(list(_ANSWER_STATEMENT.finditer(text))):
        prefix = _CLAUSE_START.split(text[max(0, statement.start() - 80) : statement.start()])[-1]
        line = text[statement.end() : statement.end() + 2000].lstrip(" \n:#>").partition("\n")[0]
        if not line or is_negated(prefix):
            continue
        sentence = split_completion_sentences(line, options)[0]
        letters = _parse_exact_match(sentence, options) or _match_leading_letter(line, options)
        if not letters and _UNDECIDED.match(remove_negated_options(sentence, options)):
            return _parse_citations(sentence, options) or _AMBIGUOUS
        if letters := letters or _parse_citations(sentence, options) or _parse_option_texts(sentence, options):
            return _discard_if_retracted(letters, text[statement.end() :], options)
    return set()


def _match_leading_letter(text: str, options: list[str]) -> set[str]:
    match = _LEADING_LETTER.match(text)
    if not match or match[1] not in LETTERS[: len(options)]:
        return set()
    letter, tail = match[1], text[match.end() :]
    if match[0] in ("A", "I") and re.match(r" +(?!because|since|as\b|is\b|or\b|and\b)\w", tail):
        return set()
    if _ANOTHER_LETTER.match(tail) or tail.startswith(("?", "？")):
        return _AMBIGUOUS
    # In "B. dog", the letter and the text conflict if the dog is option A.
    text_letters = _parse_exact_match(tail.partition("\n")[0].lstrip(".:) "), options)
    if len(tail.strip(" .:)")) > 1 and text_letters and letter not in text_letters:
        return _AMBIGUOUS
    clause = split_clauses(re.split(r"[.。\n]", tail)[0])[0]
    is_subject = re.match(r" ?(?:\([^()]*\) )?(?:[a-z]|[一-鿿])", clause)
    if is_subject and is_negated(clause, options):
        return set()
    if _REBUTTAL.match(tail):
        return _AMBIGUOUS
    if alternative := re.match(r"[^.\n]{0,80}?\bor \(?([A-Z])[.)]", tail.lstrip(".:) ")):
        return {letter, alternative[1]}
    return {letter}


def _parse_prefix(text: str, options: list[str]) -> set[str]:
    # A completion that enumerates the options also starts with a letter.
    if len(set(re.findall(r"^(?:Option )?\(?([A-Z])[.):、]", text, re.MULTILINE))) > 1:
        return set()
    letters = _match_leading_letter(text, options)
    if len(letters) == 1 and _parse_citations(text, options) - letters and re.match(r"Option|选项", text):
        return set()
    return _discard_if_retracted(letters, text, options)


def _discard_if_retracted(letters: set[str], text: str, options: list[str]) -> set[str]:
    """Return `letters`, unless a later sentence selects another letter, as in "B. Wait, it is C."."""
    for sentence in split_completion_sentences(text, options)[1:] if letters else ():
        is_revision = _RETRACTION.search(sentence) or _CONCLUSION.match(sentence)
        if is_revision and _parse_citations(sentence, options) - letters:
            return _AMBIGUOUS
    return letters


def _parse_citations(text: str, options: list[str]) -> set[str]:
    """Return the letters that `text` cites and does not negate. A concluding sentence overrides earlier ones."""
    letters: set[str] = set()
    negated: set[str] = set()
    affirmed: set[str] = set()
    sentences = split_completion_sentences(text, options)
    for sentence in sentences:
        affirmed = set()
        for clause in split_clauses(sentence):
            if cited := find_option_letters(clause, options):
                (negated if is_negated(clause, options) else affirmed).update(cited)
        letters |= affirmed
        letters -= negated - affirmed
    if len(affirmed) == 1 and (_CONCLUSION.match(sentences[-1]) or len(sentences[-1].strip(" .()")) == 1):
        return affirmed
    # In an enumeration of the options, a letter that is not negated is still not selected.
    is_list = len(set(re.findall(r"^\(?([A-Z])[.):、]", text, re.MULTILINE))) > 1
    return _AMBIGUOUS if is_list else letters


def _parse_option_texts(text: str, options: list[str]) -> set[str]:
    """Return the letters of the options whose text `text` contains and does not negate."""
    sentences = split_completion_sentences(text, options)
    affirmed = [_find_affirmed_options(sentence, options) for sentence in sentences]
    if not any(affirmed):
        return set()
    if len(affirmed[-1]) == 1 and _CONCLUSION.match(sentences[-1]):
        return affirmed[-1]
    first_letters = affirmed[0]
    if not first_letters:
        # After the first sentence, an option's words can occur by chance.
        return set() if is_negated(text, options) else find_option_texts(text, options)
    is_justified = len(sentences) > 1 and _JUSTIFICATION.match(sentences[1])
    for sentence, letters in zip(sentences[1:], affirmed[1:], strict=True):
        is_revision = _RETRACTION.search(sentence) or _CONCLUSION.match(sentence)
        if letters - first_letters and (is_revision or not is_justified):
            return first_letters | letters
        if not is_justified and _is_retraction(sentence, first_letters, options):
            return _AMBIGUOUS
    return first_letters


def _is_retraction(sentence: str, letters: set[str], options: list[str]) -> bool:
    if _UNCERTAINTY.search(sentence):
        return True
    is_mentioned = bool(find_option_texts(sentence, options) & letters)
    return is_mentioned and not _find_affirmed_options(sentence, options) & letters


def _find_affirmed_options(sentence: str, options: list[str]) -> set[str]:
    """Return the letters of the affirmed option texts. A negation extends to the sentence's end or to "but"."""
    letters = set()
    for part in re.split(r", but |而是", sentence):
        for clause in split_clauses(part):
            if is_negated(clause, options):
                break
            mentioned = find_option_texts(clause, options)
            if mentioned and _DISJUNCTION.search(clause) and not any(map(_DISJUNCTION.search, options)):
                return _AMBIGUOUS if len(mentioned) == 1 else mentioned
            letters |= mentioned
    return letters
