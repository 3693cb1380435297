"""Detection of the options that a completion mentions, by letter or by text, and of negation."""

import re
from collections.abc import Sequence

from ..query.option_lists import LETTERS

_DETERMINERS = {"a", "an", "the", "his", "her", "its", "their"}
_WORD = re.compile(r"[一-鿿]|(?:(?<!\w)[+-](?=\d))?[^\W一-鿿]+(?:[.'’][^\W一-鿿]+)*")
_NEGATION = re.compile(
    r"\b(?:not|no|never|neither|nor|none|cannot|unable|unsure|unclear|uncertain|impossible|unlikely|whether|if|wrong"
    r"|incorrect|false|rul\w+ out|eliminat\w+|exclud\w+|reject\w*|discard\w*|unlike|except|without|absent|lacks?"
    r"|maybe|perhaps|might|could|either|tempting|distractor|misleading|fails?|doubt\w*|assum\w+|suppose|consider\w*"
    r"|inaccurate|inappropriate|unsuitable|untrue|irrelevant|worse"
    r"|less (?:accurate|likely|suitable|appropriate|fitting)"
    r"|rather than|instead of|other than)\b|n['’]t\b|[?？]"
    r"|不|没|未|无法|并非|错|排除|如果|是否|也许|或许|可能|还是",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(
    r"[;；，]|, (?=(?:so|but|not|which|as|and not|it is|it's)\b)| (?=(?:because|since|rather than|instead of) )"
)
_CAPITAL = re.compile(r"(?<![A-Za-z0-9'’-])[A-Z](?![A-Za-z0-9'’]|-\w)")
_OPTION_PREFIX = re.compile(r"(?:\b(?:options?|choices?) |选项 ?|选择? ?)\(?$", re.IGNORECASE)
_VERB_PREFIX = re.compile(
    r"(?:\b(?:is|be|it's|say|think|so|therefore,?|thus,?|hence,?|choice:|option:|final:)|是|为):? ?$", re.IGNORECASE
)
_CONJUNCTION_PREFIX = re.compile(r"(?:\b(?:or|and)|[,/&、或和]) ?$")
_CONJUNCTION_SUFFIX = re.compile(r" ?(?:(?:or|and)\b|[/&、或和])")
_CORRECT_SUFFIX = re.compile(
    r"\)? ?(?:is (?:the )?(?:correct|right|best|answer|most (?:likely|accurate|appropriate))|(?:选项)?是?正确)"
)


def _normalize_words(text: str) -> str:
    """Return the case-folded words of `text`, padded with spaces and without articles or possessives."""
    tokens = _WORD.findall(text.casefold())
    return f" {' '.join([token for token in tokens if token not in _DETERMINERS] or tokens)} "


def split_clauses(sentence: str) -> list[str]:
    """Split `sentence` into parts that are negated separately. A conditional sentence is one clause."""
    if re.match(r"\s*(?:[Ii]f|[Uu]nless)\b|如果", sentence):
        return [sentence]
    return _CLAUSE_END.split(sentence)


def remove_negated_options(text: str, options: Sequence[str]) -> str:
    """Remove the texts of options that contain a negation, so that it is not attributed to the completion."""
    for option in sorted(options, key=len, reverse=True):
        if _NEGATION.search(option):
            text = re.sub(rf"(?<![a-z]){re.escape(option.rstrip('.。'))}(?![a-z])", " ", text, flags=re.IGNORECASE)
    return text


def is_negated(text: str, options: Sequence[str] = ()) -> bool:
    """Return whether `text` contains a negation or an expression of uncertainty outside the texts of `options`."""
    return bool(_NEGATION.search(remove_negated_options(text, options)))


def find_option_texts(text: str, options: Sequence[str]) -> set[str]:
    """Return the letters of the options whose text occurs in `text`. "red car" does not also match "car"."""
    remainder, letters = _normalize_words(text), set()
    phrases = [_normalize_words(option) for option in options]
    for phrase in sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase)):
        if phrase.strip() and phrase in remainder:
            letters |= {LETTERS[index] for index, other in enumerate(phrases) if other == phrase}
            remainder = remainder.replace(phrase, " | ")
    return letters


def find_option_letters(clause: str, options: Sequence[str]) -> set[str]:
    """Return the uppercase letters that refer to options, unlike those in "A man", "I see" and "vitamin C"."""
    letters, conjoined_letters = set(), set()
    for match in _CAPITAL.finditer(clause):
        letter = match[0]
        if letter not in LETTERS[: len(options)]:
            continue
        before, after = clause[max(0, match.start() - 12) : match.start()], clause[match.end() : match.end() + 400]
        option = options[LETTERS.index(letter)]
        has_text = after[:1] in tuple(".):、") and _normalize_words(after).startswith(_normalize_words(option))
        is_enclosed = before.endswith(("(", "[")) and after.startswith((")", "]"))
        ends_statement = not after.strip(" .。!") or after.startswith(". ")
        is_isolated = ends_statement and (not before.strip() or _VERB_PREFIX.search(before))
        if has_text or is_enclosed or is_isolated or _OPTION_PREFIX.search(before) or _CORRECT_SUFFIX.match(after):
            letters.add(letter)
        elif _CONJUNCTION_PREFIX.search(before) or _CONJUNCTION_SUFFIX.match(after):
            conjoined_letters.add(letter)
    # In "option A or B", the second letter is an option too.
    return letters | conjoined_letters if letters else set()
