"""Splitting a question about order into one query for each event."""

import re
from collections.abc import Sequence

from .content_words import extract_content_words
from .parser import Query

MAX_EVENTS = 8
# Bounds the matching time of the patterns on long input.
MAX_CHARACTERS = 2000

_ITEM_LABEL = re.compile(r"(?:^|\s)(?:\(?\d[.)]|\([a-z]\)|[a-z]\))\s*|[①-⑨]")
_ITEM_SEPARATOR = re.compile(r"-+>|→|[,;，；、]|\b(?:then|finally|first|next|lastly)\b", re.IGNORECASE)
_ALTERNATIVES = re.compile(
    r"(?:[,:]|\b(?:first|does|did|is|was))\s+(.{1,200}?),?\s+(?:before or after|or)\s+(.+)$", re.I
)


def split_into_events(query: Query) -> list[Query]:
    """Return one query for each event that `query` lists, or `query` alone if it lists fewer than two."""
    question = query.question[-MAX_CHARACTERS:]
    list_items = _ITEM_LABEL.split(question)[1:]
    match = _ALTERNATIVES.search(question)
    parts = [part for option in query.options for part in _ITEM_SEPARATOR.split(option)]
    # The options are either permutations of the same events, or one event each.
    are_permutations = len(_get_distinct_events(parts)) < len([part for part in parts if extract_content_words(part)])
    for items in (list_items, match.groups() if match else (), parts if are_permutations else query.options):
        if len(events := _get_distinct_events(items)) > 1:
            return [Query(event) for event in events[:MAX_EVENTS]]
    return [query]


def _get_distinct_events(items: Sequence[str]) -> list[str]:
    events = (item.strip(" \n.,;?。？").lower() for item in items if extract_content_words(_ITEM_LABEL.sub(" ", item)))
    return list(dict.fromkeys(events))
