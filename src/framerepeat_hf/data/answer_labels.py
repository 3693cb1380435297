"""Resolving a dataset's answer cell to the letter of an option."""

import re

from ..answers.option_labels import normalize_option_labels
from ..query.option_lists import LETTERS
from ..query.prompts import strip_option_labels
from ..utils.redaction import format_value
from .cell_parsers import parse_text
from .choices import Choices, read_choices

_LABELED_ANSWER = re.compile(
    r"(?i:option |choice )?[(（\[]?([A-Za-z]|\d{1,2})(?:[)）\]][.:]?|[.:、．：]|$)\s*(.*)", re.DOTALL
)
_INTEGER = re.compile(r"(\d+)(?:\.0+)?")


def read_options(cell: object) -> list[str]:
    """Parse the options of a direct question. Letters must be consecutive, so that answers use the same ones."""
    choices = read_choices(cell)
    if choices.labels[0].isalpha() and choices.labels != list(LETTERS[: len(choices.labels)]):
        raise ValueError(f"option labels must be consecutive letters from A, got {', '.join(choices.labels)}")
    return choices.texts


def read_answer(cell: object, options: list[str]) -> str:
    """Return the letter for "B", "b", "(B)", "B. its text" or the option's text."""
    return resolve_answer(cell, Choices(options, list(LETTERS[: len(options)])))


def resolve_answer(cell: object, choices: Choices, index_base: int | None = None, is_untyped: bool = False) -> str:
    """Return the letter of the only option that `cell` matches.

    Args:
        index_base: If set, an integer answer is an index with this base.
        is_untyped: Whether the file cannot distinguish the number 1 from the text "1", and can contain indices.
    """
    text, options = parse_text(cell), choices.texts
    integer = _INTEGER.fullmatch(text)
    if integer and index_base is not None:
        return resolve_index(cell, choices, index_base)
    matches = set(_match_text(text, options) or (_match_text(integer[1], options) if integer else ()))
    matches |= _match_label(integer[1] if integer else text, choices, has_text_match=bool(matches))
    if not matches and not choices.was_reordered:
        unlabeled = Choices(strip_option_labels(options), choices.labels)
        if (normalized_text := normalize_option_labels(text, unlabeled.texts)) != text:
            matches = _match_label(normalized_text, unlabeled, has_text_match=False)
    if integer and choices.labels[0].isalpha() and (not matches or is_untyped or not isinstance(cell, str)):
        indices = {int(integer[1]) - base for base in (0, 1)} & set(range(len(options)))
        if indices - matches:
            meanings = ("an option's text, or " if matches else "") + "a 0-based or 1-based index"
            raise ValueError(f"answer={text} is ambiguous: it can be {meanings}; use a letter, or give index_base")
    if len(matches) > 1:
        alternatives = " or ".join(f"'{choices.labels[index]}. {options[index]}'" for index in sorted(matches))
        raise ValueError(f"answer={format_value(text)} is ambiguous: it matches several options; use {alternatives}")
    if not matches:
        is_consecutive = choices.labels == list(LETTERS[: len(options)])
        labels = f"a letter A-{choices.labels[-1]}" if is_consecutive else f"one of {', '.join(choices.labels)}"
        raise ValueError(f"answer={format_value(text)} matches no option; expected an option's text or {labels}")
    return LETTERS[matches.pop()]


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def _match_text(text: str, options: list[str]) -> list[int]:
    if text in options:
        return [i for i, option in enumerate(options) if option == text]
    normalized_text = _normalize_text(text)
    candidates = (i for i, option in enumerate(options) if option[:1].casefold()[:1] == normalized_text[:1])
    return [i for i in candidates if _normalize_text(options[i]) == normalized_text]


def _match_label(text: str, choices: Choices, has_text_match: bool) -> set[int]:
    if not (match := _LABELED_ANSWER.fullmatch(text)):
        return set()
    label, remainder = match[1].upper(), match[2]
    # Options that are numbered in the file still have letters in a prompt.
    labels = list(LETTERS[: len(choices.texts)]) if label.isalpha() and choices.labels[0].isdigit() else choices.labels
    if label not in labels:
        return set()
    index = labels.index(label)
    if not remainder:
        # With the options "B. Obama" and "D. Trump", the answer B can refer to either.
        initials = {i for i, option in enumerate(choices.texts) if option.startswith(f"{label}. ")}
        return {index} | initials
    if index in _match_text(remainder, choices.texts):
        return {index}
    if has_text_match:
        return set()
    raise ValueError(f"answer={format_value(text)} is ambiguous: its text differs from the text of option {label}")


def resolve_text(cell: object, choices: Choices) -> str:
    """Resolve the answer of a benchmark that stores an option's text, even if that is a number or a letter."""
    if indices := _match_text(parse_text(cell), choices.texts):
        return LETTERS[indices[0]]
    return resolve_answer(cell, choices)


def resolve_label(cell: object, choices: Choices) -> str:
    """Resolve the answer of a benchmark whose answers start with a letter."""
    match = re.match(r"\(?([A-Z])(?:[.):]|$)", parse_text(cell))
    if match and match[1] in choices.labels:
        return LETTERS[choices.labels.index(match[1])]
    return resolve_answer(cell, choices)


def resolve_index(cell: object, choices: Choices, index_base: int = 0) -> str:
    integer = _INTEGER.fullmatch(parse_text(cell))
    max_index = len(choices.texts) - 1 + index_base
    if not integer or not index_base <= int(integer[1]) <= max_index:
        raise ValueError(f"answer={format_value(cell)} must be an index in the range {index_base}-{max_index}")
    if choices.was_reordered:
        raise ValueError(f"answer={format_value(cell)} is an ambiguous index: the option labels are not sorted")
    return LETTERS[int(integer[1]) - index_base]
