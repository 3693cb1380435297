"""Rewriting references to options, such as "Caption B" or "option 2", as "Option B"."""

import re
from collections.abc import Sequence

from ..query.option_lists import LETTERS, OPTION_NOUNS

_REFERENCE = re.compile(
    rf"(?<![A-Za-z])(?P<noun>(?i:{OPTION_NOUNS}))(?: (?:#|\((?=\d+\))|[Nn]umber |[Nn]o\. ?)?|(?<=项))"
    r"(?P<label>[A-Z]|[1-9]\d?|(?<= )[b-h](?=[.:)]|$)|(?<= )a(?=[.:)]|$))(?![A-Za-z0-9'’%]|[.,:-]\d)"
    r"(?:(?<=\(\d)\))?(?P<alternatives>(?:(?:,? or |,? and |, |/| ?[或和] ?)[1-9]\b(?![.:]\d))*)"
)
_GENERIC_NOUNS = ("option", "choice", "选项")
# In "he repeats the sentence 3 times", the number is a count. A label is followed by a verb or a conjunction.
_CONTINUES_NOUN_PHRASE = re.compile(
    r" (?!(?:is|was|would|does|fits|matches|describes|captures|seems|says|states|suggests|best|better|more|most"
    r"|because|since|as|or|and|nor|over|in|for|which|\w+ly)\b)[a-z]"
)


def normalize_option_labels(text: str, options: Sequence[str]) -> str:
    """Return `text` with each unambiguous reference to one of `options` in the form "Option B"."""

    def replace_reference(match: re.Match[str]) -> str:
        noun, label = match["noun"].lower(), match["label"].upper()
        index = int(label) - 1 if label.isdigit() else LETTERS.index(label)
        remainder = text[match.start("label") :].casefold()
        # In "the caption A man runs", the letter starts an option's text.
        starts_option = any(
            len(option) > 3 and remainder.startswith(option.rstrip(".").casefold()) for option in options
        )
        if index >= len(options) or starts_option or _is_option_content(noun, label, options):
            return match[0]
        if noun not in _GENERIC_NOUNS and label not in LETTERS[1:] and _CONTINUES_NOUN_PHRASE.match(text, match.end()):
            return match[0]
        alternatives = re.sub(r"\d", lambda digit: LETTERS[int(digit[0]) - 1], match["alternatives"])
        if label.isdigit() and label in options and options[index] != label:
            return f"Option {LETTERS[index]} or {LETTERS[options.index(label)]}"
        return f"Option {LETTERS[index]}{alternatives}"

    return _REFERENCE.sub(replace_reference, text)


def _is_option_content(noun: str, label: str, options: Sequence[str]) -> bool:
    """Return whether the options refer to items that the question lists, as "Statement 1 only" and "1 and 2" do."""
    if any(match["noun"].lower() == noun for option in options for match in _REFERENCE.finditer(option)):
        return True
    if noun in _GENERIC_NOUNS or not label.isdigit():
        return False
    return sum(bool(re.search(r"\b\d\b", option)) for option in options) > 1
