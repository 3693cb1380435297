"""Parsing a row's options and their labels, from one cell or from one column per option."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..query.option_lists import LETTERS, find_option_lists, split_option_labels
from ..utils.redaction import format_value
from .cell_parsers import Row, decode_cell, is_empty, parse_text

_LABEL_KEYS = ("label", "letter", "key", "id", "choice_id")
_TEXT_KEYS = ("text", "option", "choice", "content", "value")
_NUMBERED = re.compile(r"\(?(\d{1,2})(?:[.)] |、)\s*(\S.*)")
_SERIES_COLUMN = re.compile(r"(.*?)_?(\d+)|(|.*_|option|choice|candidate|opt|answer|ans|选项)([a-z])")
_PLURALS = {"options", "choices", "candidates", "opts", "answers"}
# The null values that pandas, databases and spreadsheets write.
_NULL_VALUES = {"nan", "NaN", "NULL", "null", "\\N", "#N/A", "<NA>"}


@dataclass(frozen=True)
class Choices:
    """Option texts and the labels by which the file's answers refer to them. The default labels are A, B, C."""

    texts: list[str]
    labels: list[str]
    was_reordered: bool = False


def read_choices(cell: object) -> Choices:
    items = decode_cell(cell)
    if isinstance(items, str):
        items = _split_option_text(items)
    labels = None
    if not isinstance(items, (list, tuple)):
        labels, items = _parse_option_mapping(items) if isinstance(items, Mapping) else (None, [])
    elif items and not isinstance(items[0], str) and all(isinstance(item, Mapping) for item in items):
        labels, items = _parse_option_objects(items)
    if len(items) < 2:
        raise ValueError(f'options must list 2 to 26 choices, as ["a", "b"] or a|b, got {format_value(cell)}')
    if len(items) > len(LETTERS):
        raise ValueError(f"expected at most {len(LETTERS)} options, one per letter, got {len(items)} options")
    texts = list(map(parse_text, items))
    if not "".join(texts).isprintable():
        # A line break inside an option would look like the start of another in a prompt.
        texts = [re.sub(r" *[\r\n]\s*", " ", text) for text in texts]
    if "" in texts:
        raise ValueError(f"option {(labels or LETTERS)[texts.index('')]} is empty; expected a non-empty string")
    if labeled := split_option_labels(texts) or _split_numeric_labels(texts):
        if labels is None:
            labels, texts = labeled
        elif labels == labeled[0]:
            texts = labeled[1]
    if labels is None:
        return Choices(texts, list(LETTERS[: len(texts)]))
    if len(set(labels)) < len(labels):
        raise ValueError(f"option labels must be unique, got {', '.join(labels)}")
    order = sorted(range(len(labels)), key=lambda i: (len(labels[i]), labels[i]))
    return Choices([texts[i] for i in order], [labels[i] for i in order], was_reordered=order != sorted(order))


def _split_option_text(cell: str) -> list[str]:
    for option_list in find_option_lists(cell):
        if option_list.start == 0 and ("|" not in cell or option_list.labels[1].starts_line):
            texts = [*option_list.texts[:-1], option_list.texts[-1] + cell[option_list.end :]]
            if re.search(r"(?:^|\s)\(?[A-Z][.)] ", texts[-1]):
                break  # The letters are not consecutive.
            return [f"{letter}. {text}" if text else "" for letter, text in zip(LETTERS, texts, strict=False)]
    return cell.split("|" if "|" in cell else "\n")


def _split_numeric_labels(texts: list[str]) -> tuple[list[str], list[str]] | None:
    labels, remainders = [], []
    for label, text in enumerate(texts, 1):
        if not (match := _NUMBERED.fullmatch(text)) or match[1] != str(label):
            return None
        labels.append(match[1])
        remainders.append(match[2])
    return labels, remainders


def _parse_label(key: object) -> str:
    if not (match := re.fullmatch(r"(?:OPTION|CHOICE)?[ _(]*([A-Z]|\d+)[.):]?", str(key).strip().upper())):
        raise ValueError(f"option keys must be letters or numbers, got {format_value(key)}")
    return match[1]


def _parse_option_mapping(options: Mapping[object, object]) -> tuple[list[str] | None, list[object]]:
    labels, texts = options.get("label"), options.get("text")
    if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
        return list(map(_parse_label, labels)), texts
    # Parquet stores the union of all rows' keys, with null for the absent ones.
    non_null = {key: text for key, text in options.items() if text is not None}
    return list(map(_parse_label, non_null)), list(non_null.values())


def _parse_option_objects(items: Sequence[Mapping[str, object]]) -> tuple[list[str] | None, list[object]]:
    text_keys = [key for key in _TEXT_KEYS if key in items[0]]
    if len(text_keys) != 1:
        raise ValueError(f'an option must be a string or {{"label", "text"}}, got {format_value(items[0])}')
    label_key = next((key for key in _LABEL_KEYS if key in items[0]), None)
    labels = [_parse_label(item[label_key]) for item in items] if label_key else None
    return labels, [item[text_keys[0]] for item in items]


@lru_cache(maxsize=256)
def group_columns(columns: tuple[str, ...]) -> dict[str, list[tuple[str, str]]]:
    """Group columns that differ only in a trailing letter or number, as sorted (label, column) pairs by prefix."""
    series = defaultdict(list)
    for column in columns:
        is_plural = column in _PLURALS and f"{column[:-1]}r" not in columns
        if not is_plural and (match := _SERIES_COLUMN.fullmatch(column)):
            prefix = (match[1] or match[3] or "").rstrip("_")
            series[prefix].append((str(int(match[2])) if match[2] else match[4], column))
    # Columns such as "x" and "y" are not options, unless the series extends beyond "g".
    last_letter = "z" if "h" in columns else "g"
    series[""] = [(label, column) for label, column in series[""] if label <= last_letter]
    groups = {prefix: pairs for prefix, pairs in series.items() if len(pairs) > 1}
    return {prefix: sorted(pairs, key=lambda pair: (len(pair[0]), pair[0])) for prefix, pairs in groups.items()}


def read_option_columns(row: Row, series: list[tuple[str, str]]) -> list[object]:
    """Return the cells of a column series, without the trailing empty cells of a row with fewer options."""
    labels = [label for label, _ in series]
    sequences = [list(LETTERS.lower()), *([str(base + i) for i in range(len(labels))] for base in (0, 1))]
    if all(labels != sequence[: len(labels)] for sequence in sequences):
        raise ValueError(f"option columns must be consecutive, got {', '.join(column for _, column in series)}")
    cells = [None if str(row.get(column)) in _NULL_VALUES else row.get(column) for _, column in series]
    while cells and is_empty(cells[-1]):
        cells.pop()
    return cells


def split_inline_options(text: str) -> tuple[str, list[str]]:
    """Split a question cell into the text before its option list, and the options."""
    lists = [option_list for option_list in find_option_lists(text) if option_list.is_upper_case]
    if not lists:
        return text, []
    question = re.sub(r"(?i)(?:options|choices|选项)[:：]$", "", text[: lists[-1].start].strip())
    return question.strip(), lists[-1].texts
