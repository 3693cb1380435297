"""The `Strategy` base class and the parser of its string form, `ACTION:SCORER@SETTING=VALUE`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, get_args, get_type_hints

from ..models import ModelAdapter
from ..plan import Plan
from ..query.parser import Query
from ..scoring import BaseScorer
from ..scoring.registry import NAMED_SCORERS
from ..utils.validation import find_closest_match, validate_count, validate_repeat_unit
from ..video import validate_positive_numbers
from .request import VideoRequest

ORACLE_SCORER_NAMES = ("gain", "annotated")
# The strategy field that corresponds to each `ProcessorConfig` field.
SETTING_NAMES = {"num_repeats": "k", "repeat_unit": "unit", "num_candidates": "candidates", "min_gap": "gap"}
# A name with this difflib similarity to an action is a misspelled action, not a scorer.
MIN_TYPO_SIMILARITY = 0.75

STRATEGIES: dict[str, type["Strategy"]] = {}


@dataclass(frozen=True)
class Strategy:
    """Base class of strategies. A subclass sets `action`, which registers it, and implements `plan`.

    Attributes:
        scorer: a scorer name. None selects the processor's scorer.
        frames: the number of base frames, which overrides the video's sampling arguments.
    """

    action: ClassVar[str]
    takes_scorer: ClassVar[bool] = True
    selects_frames: ClassVar[bool] = False  # whether a plan can contain frames other than the base frames
    uses_attention_bias: ClassVar[bool] = False  # whether it requires `emphasize`
    requires_generation: ClassVar[bool] = False  # whether the model's output determines the frames

    scorer: str | None = None
    frames: int | None = None

    def __init_subclass__(cls) -> None:
        if "action" in vars(cls):
            STRATEGIES[cls.action] = cls

    def __post_init__(self) -> None:
        if self.scorer and not self.takes_scorer:
            raise ValueError(f"strategy={self.action!r} does not accept a scorer, got scorer={self.scorer!r}.")
        if self.scorer == "gain" and (self.selects_frames or self.requires_generation):
            raise ValueError(f"Invalid strategy={str(self)!r}: scorer='gain' is defined for the base frames only.")
        settings = vars(self)
        for name, min_value in {"k": 0, "gap": 0, "frames": 1, "candidates": 1}.items():
            validate_count(name, settings.get(name), min_value)
        validate_positive_numbers(strength=settings.get("strength"))
        validate_repeat_unit("unit", settings.get("unit"))

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        raise NotImplementedError

    def count_extra_frames(self, frame_count: int, adapter: ModelAdapter) -> int:
        """Return the maximum number of repeats for `frame_count` base frames, regardless of the context limit."""
        return 0

    @classmethod
    def get_setting_names(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name != "scorer"]

    def apply_defaults(self, settings: Mapping[str, object]) -> Self:
        """Return a copy whose unset fields have their values from the processor's `settings`."""
        values: dict[str, Any] = {SETTING_NAMES[name]: settings[name] for name in filter(self.uses_setting, settings)}
        return replace(self, **{name: value for name, value in values.items() if getattr(self, name) is None})

    def uses_setting(self, processor_setting: str) -> bool:
        return SETTING_NAMES[processor_setting] in self.get_setting_names() and not self.requires_generation

    def validate_no_oracle(self) -> None:
        if self.scorer in ORACLE_SCORER_NAMES:
            raise ValueError(f"strategy={str(self)!r} needs annotations, so only `framerepeat eval` supports it.")

    def __str__(self) -> str:
        settings = {name: getattr(self, name) for name in self.get_setting_names()}
        prefix = f"{self.action}:{self.scorer}" if self.scorer else self.action
        return prefix + "".join(f"@{name}={value}" for name, value in settings.items() if value is not None)

    @staticmethod
    def parse(text: "str | Strategy") -> "Strategy":
        """Parse a strategy string. A scorer name without an action selects `repeat`."""
        if isinstance(text, Strategy):
            return text
        if not isinstance(text, str):
            raise TypeError(f"strategy must be a Strategy or a string such as 'auto' or 'none', got {text!r}.")
        prefix, *settings = re.split(r"@(?=\w+=)", text.strip())
        strategy_class, scorer = _parse_action_and_scorer(prefix)
        values: dict[str, Any] = {}
        for name, _, value in (setting.partition("=") for setting in settings):
            if name not in strategy_class.get_setting_names():
                raise ValueError(f"Invalid strategy={text!r}: {_describe_unknown_setting(strategy_class, name)}")
            annotation = get_type_hints(strategy_class)[name]
            types = get_args(annotation) or (annotation,)
            try:
                values[name] = _parse_setting(value, types)
            except (KeyError, ValueError):
                expected = "true or false" if bool in types else "a number"
                raise ValueError(f"Invalid strategy={text!r}: {name} must be {expected}, got {value!r}.") from None
        return strategy_class(scorer or None, **values)


def _parse_setting(value: str, types: tuple[object, ...]) -> object:
    if bool in types:
        return {"true": True, "false": False}[value.lower()]
    return float(value) if float in types else int(value) if int in types else value


def serialize_strategy(strategy: Strategy) -> "str | Strategy":
    """Return `str(strategy)` if it round-trips through `Strategy.parse`, and otherwise the instance."""
    try:
        return str(strategy) if Strategy.parse(str(strategy)) == strategy else strategy
    except (AttributeError, NameError, TypeError, ValueError):
        return strategy


def _parse_action_and_scorer(prefix: str) -> tuple[type[Strategy], str]:
    action, _, scorer = prefix.partition(":")
    action = "only" if action == "select-only" else action
    if action in STRATEGIES:
        return STRATEGIES[action], scorer
    suggestion = find_closest_match(action.lower(), STRATEGIES, MIN_TYPO_SIMILARITY if action else 0)
    if suggestion and action not in (*NAMED_SCORERS, *ORACLE_SCORER_NAMES) and not os.path.isdir(prefix):
        raise ValueError(f"Unknown strategy={action!r}. Did you mean {suggestion!r}?")
    return STRATEGIES["repeat"], prefix


def _suggest_action(setting: str, action: str) -> str | None:
    """Return the action that has the field `setting` and is most similar to `action`."""
    actions = [name for name in STRATEGIES if setting in STRATEGIES[name].get_setting_names()]
    return find_closest_match(action, [name for name in actions if not STRATEGIES[name].requires_generation])


def _describe_unknown_setting(strategy_class: type[Strategy], name: str) -> str:
    if suggestion := _suggest_action(name, strategy_class.action):
        return f"{strategy_class.action!r} does not use {name}. Did you mean strategy={suggestion!r}?"
    suggestion = SETTING_NAMES.get(name) or find_closest_match(name, strategy_class.get_setting_names())
    return f"unknown setting {name!r}. Did you mean {suggestion!r}?"


def validate_settings_are_used(settings: Mapping[str, object], strategies: Sequence[Strategy]) -> None:
    """Raise `ValueError` for a processor setting that none of `strategies` uses."""
    for name, value in settings.items():
        if not any(strategy.uses_setting(name) for strategy in strategies):
            suggestion = _suggest_action(SETTING_NAMES[name], strategies[-1].action)
            actions = " or ".join(dict.fromkeys(repr(strategy.action) for strategy in strategies))
            raise ValueError(f"strategy={actions} does not use {name}={value!r}. Did you mean {suggestion!r}?")
