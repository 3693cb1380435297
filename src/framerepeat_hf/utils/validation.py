"""Validation of argument names and values."""

import difflib
from collections.abc import Iterable, Mapping
from numbers import Integral


def drop_none_values[T](values: Mapping[str, T | None]) -> dict[str, T]:
    """Remove the None values, with which tables such as `datasets` fill missing fields."""
    return {key: value for key, value in values.items() if value is not None}


def find_closest_match(name: str, valid_names: Iterable[str], cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(name, sorted(valid_names), 1, cutoff)), None)


def validate_names(names: Iterable[str], valid_names: Iterable[str], context_name: str) -> None:
    valid_names = set(valid_names)
    for name in names:
        if name not in valid_names:
            suggestion = find_closest_match(name, valid_names)
            raise TypeError(f"{context_name} got an unexpected argument {name!r}. Did you mean {suggestion!r}?")


def validate_repeat_unit(name: str, value: object) -> None:
    if value not in (None, "frame", "pair"):
        raise ValueError(f"Expected {name} to be 'frame' or 'pair', got {value!r}.")


def validate_count(name: str, value: object, min_value: int) -> None:
    if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or int(value) < min_value):
        raise ValueError(f"Expected {name} to be an integer >= {min_value}, got {value!r}.")
