"""Detection of labeled option lists in text, with one option per line or inline."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

LETTERS = string.ascii_uppercase
# Nouns that label options, unlike "Speaker A:" or "Step 1:".
OPTION_NOUNS = "option|choice|candidate|alternative|caption|sentence|description|statement|选项"
_LABEL = re.compile(
    r"(?:[-•*] )?(?:\*\*)?(?:"
    r"(?:Option |选项)?(?:(?<![A-Za-z0-9.'’])|(?=（))"
    r"(?:[(（\[](?P<enclosed>[A-Za-z])[)）\]][.:]?|(?P<bare>[A-Za-z])(?P<sign>[.):：、．）]| -(?= )))"
    rf"|(?<![A-Za-z])(?P<noun>(?i:{OPTION_NOUNS})) ?"
    r"(?:\((?=\w\)))?(?P<label>(?<=[ (])[A-Z]|1?\d)(?:\)(?=[.:]))?(?:\*\*)?"
    r"(?P<noun_sign>[.):：、．）](?!\d)| -(?= ))"
    r")(?:\*\*)?"
)
# The lookbehind in `_LABEL` excludes "U.S.", and this pattern excludes "A.I." and "e.g.".
_ABBREVIATION = re.compile(r"[A-Za-z]\.[A-Za-z]\.")
_MAX_OPTION_LINES = 4


@dataclass(frozen=True)
class OptionLabel:
    """An option's letter or number with its punctuation, such as "A.", "(b)" or "Caption 1:".

    Attributes:
        index: The zero-based index of the option.
        style: Whether the letter is uppercase, its punctuation, and the preceding noun. A list has one style.
    """

    index: int
    style: tuple[bool, str, str]
    start: int
    end: int
    starts_line: bool
    is_number: bool = False


@dataclass(frozen=True)
class OptionList:
    """Consecutive labels (A, B, C) and their texts. The last text extends to the end of its line."""

    labels: list[OptionLabel]
    texts: list[str]
    end: int

    @property
    def start(self) -> int:
        return self.labels[0].start

    @property
    def is_upper_case(self) -> bool:
        return self.labels[0].style[0]

    @property
    def is_numbered(self) -> bool:
        return self.labels[0].is_number

    @property
    def has_speaker_style(self) -> bool:
        _, punctuation, noun = self.labels[0].style
        return noun not in ("option", "choice", "选项") if noun else punctuation in (":", "：")


def match_leading_label(text: str) -> OptionLabel | None:
    match = _LABEL.match(text)
    return _parse_label(match, starts_line=True) if match else None


def split_option_labels(options: Sequence[str], allow_nouns: bool = False) -> tuple[list[str], list[str]] | None:
    """Return the letters and the texts of `options`, or None unless each starts with a label that is not content.

    `allow_nouns` also splits labels such as "Caption A:". A dataset's options keep those, as its hash includes them.
    """
    labels = []
    for option in options:
        if not (label := match_leading_label(option)) or not option[label.end :].strip():
            return None
        if label.index < 0 or (label.style[2] and not allow_nouns):
            return None
        labels.append(label)
    if not labels:
        return None
    indices = [label.index for label in labels]
    texts = [option[label.end :].strip() for option, label in zip(options, labels, strict=True)]
    is_in_order = indices == list(range(len(labels)))
    if not (is_in_order and labels[0].style == (True, ".", "")):
        # "(a), (b)" and "(b), (a)" are permutations of items that the question lists.
        if any(nested.style == labels[0].style for text in texts for nested in _find_labels(text)):
            return None
        # "J. Watson" and "F. Crick" are names.
        is_near_start = 0 in indices and max(indices) < len(labels) + 3
        if len(set(indices)) < len(labels) or (labels[0].style[1] == "." and not is_near_start):
            return None
    return [chr(ord("A") + index) for index in indices], texts


def find_option_lists(text: str) -> list[OptionList]:
    """Return all option lists in `text`, sorted by start offset."""
    labels = _find_labels(text)
    lists = _group_labels(text, [label for label in labels if label.starts_line])
    is_covered = bytearray(len(text))
    for option_list in lists:
        is_covered[option_list.start : option_list.end] = b"\1" * (option_list.end - option_list.start)
    inline_lists = _group_labels(text, [label for label in labels if not is_covered[label.start]])
    lists += [inline for inline in inline_lists if all(inline.texts) and _is_after_question(text, inline)]
    return sorted(lists, key=lambda option_list: option_list.start)


def _parse_label(match: re.Match[str], starts_line: bool) -> OptionLabel | None:
    if symbol := match["label"]:
        index = int(symbol) - 1 if symbol.isdigit() else ord(symbol) - ord("A")
        style = (True, match["noun_sign"], match["noun"].lower())
        return OptionLabel(index, style, match.start(), match.end(), starts_line, symbol.isdigit())
    letter = match["enclosed"] or match["bare"]
    if match["bare"] and _ABBREVIATION.match(match.string, match.start("bare")):
        return None
    style = (letter.isupper(), match["sign"] or "()", "")
    return OptionLabel(ord(letter.upper()) - ord("A"), style, match.start(), match.end(), starts_line)


def _find_labels(text: str) -> list[OptionLabel]:
    line_starts = {match.end() for match in re.finditer(r"^[^\S\n]*", text, re.MULTILINE)}
    labels = (_parse_label(match, match.start() in line_starts) for match in _LABEL.finditer(text))
    return [label for label in labels if label]


def _group_labels(text: str, labels: list[OptionLabel]) -> list[OptionList]:
    runs: list[list[OptionLabel]] = []
    open_runs: dict[tuple[bool, str, str], list[OptionLabel]] = {}
    zero_based_styles = set()
    for label in labels:
        run = open_runs.get(label.style, [])
        if label.index < 0:
            # A zero-based list is ignored, because a number in a completion would be ambiguous.
            zero_based_styles.add(label.style)
        elif label.style in zero_based_styles:
            continue
        elif label.index == 0:
            # In "A. Vitamin A. B. Zinc", the second "A." is part of an option.
            if len(run) == 1 and not label.starts_line and not _is_after_punctuation(text, label):
                continue
            open_runs[label.style] = [label]
            runs.append(open_runs[label.style])
        elif label.index == len(run):
            if text.count("\n", run[-1].end, label.start) <= _MAX_OPTION_LINES:
                run.append(label)
            else:
                del open_runs[label.style]
    runs = [run for run in runs if len(run) > 1]
    next_starts = [run[0].start for run in runs[1:]] + [len(text)]
    return [_build_option_list(text, run, limit) for run, limit in zip(runs, next_starts, strict=False)]


def _build_option_list(text: str, labels: list[OptionLabel], next_list_start: int) -> OptionList:
    limit = next_list_start if next_list_start > labels[-1].end and not labels[-1].starts_line else len(text)
    line_end = text.find("\n", labels[-1].end, limit)
    ends = [label.start for label in labels[1:]] + [limit if line_end < 0 else line_end]
    texts = [text[label.end : end].strip() for label, end in zip(labels, ends, strict=True)]
    if not labels[1].starts_line:
        texts = [option.rstrip(",;，； ") for option in texts]
    return OptionList(labels, texts, ends[-1])


def _get_preceding_text(text: str, label: OptionLabel) -> str:
    return text[max(0, label.start - 40) : label.start].rstrip()


def _is_after_punctuation(text: str, label: OptionLabel) -> bool:
    return _get_preceding_text(text, label).endswith(tuple("?？:：.。!！_)）"))


def _is_after_question(text: str, option_list: OptionList) -> bool:
    """Return whether the list follows a question. The letters in "Did John A. Smith meet Mary B. Jones?" do not."""
    first, prefix = option_list.labels[0], _get_preceding_text(text, option_list.labels[0])
    if re.search("[?？]", option_list.texts[-1]) and not prefix.endswith(("?", "？")):
        return False
    if first.starts_line or _is_after_punctuation(text, first) or option_list.labels[1].starts_line:
        return True
    is_after_name = prefix.rpartition(" ")[2].istitle()
    return len(option_list.labels) > 2 and not is_after_name
