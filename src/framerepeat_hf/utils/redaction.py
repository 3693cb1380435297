"""Redaction of credentials in messages, stored files and pickles."""

import copy
import re
from typing import Self

_URL = re.compile(
    r"""
    (?P<scheme>(?!file:)[a-z][a-z0-9+.-]+://)
    (?:[^/?\#:@\[]*:(?!\d*(?:[/?\#]|$))[^@]*@)?  # a password, which may contain an unescaped slash
    (?:[^/?\#]*@)?
    (?P<location>[^?\#;]*).*
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# A URL that was joined to a directory has a single slash after its scheme, and JSON may escape slashes.
_URL_IN_TEXT = re.compile(
    r"(?<=[a-zA-Z0-9]{2})(?<!file):(?:\\?/){1,2}"
    # A colon that starts no port starts a password, which may contain an unescaped slash.
    r"(?P<credentials>(?:[^/\s:@]*:(?!\d*[/\\])[^@\s]{0,256}?)?[^/\s]{0,1024}(?=@))?"
    r"""[^?#;\s'"]*(?:[?#;](?P<query>[^\s"]*[^\s"',:\]}]))?"""
)
_MASK = "\0"


def redact_url(source: str) -> str:
    """Return a URL without its user information, parameters, query and fragment, and any other string unchanged."""
    match = _URL.fullmatch(source)
    return match["scheme"] + match["location"] if match else source


def _mask_secrets(match: re.Match[str]) -> str:
    text = match[0]
    for group in ("credentials", "query"):
        if secret := match[group]:
            start = match.start(group) - match.start()
            text = text[:start] + _MASK * len(secret) + text[start + len(secret) :]
    return text


def redact_urls(text: str, start: int = 0, end: int | None = None) -> str:
    """Return `text[start:end]` with `***` for each URL's credentials and query, even if the slice cuts the URL."""
    return re.sub(f"{_MASK}+", "***", _URL_IN_TEXT.sub(_mask_secrets, text)[start:end])


def format_value(value: object, max_length: int = 200) -> str:
    """Return the redacted `repr` of `value`, truncated to about `max_length` characters."""
    return redact_urls(repr(value), end=max_length)


class HubTokenRedactionMixin:
    """Omits `hub_token` from pickled `TrainingArguments`, which `Trainer` saves and uploads. Copies keep it."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"hub_token": None}

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = copy.copy(self)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone
