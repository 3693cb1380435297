"""Parsing, formatting and comparing time intervals, in seconds."""

import math
import re
from collections.abc import Sequence
from functools import cache
from string import ascii_lowercase

TimeInterval = tuple[float, float]
TIME_EPSILON = 1e-6
INTERVAL_OPEN_TAG, INTERVAL_CLOSE_TAG = "<time_interval>", "</time_interval>"
_NUMBER = r"\d{1,7}(?:\.\d+)?"
_UNIT = r"(?:hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)(?![a-z])"
_TIME = (
    rf"\d{{1,4}}(?::\d\d){{1,2}}(?:\.\d+)?(?: ?{_UNIT})?"
    rf"|{_NUMBER} ?{_UNIT}(?: ?{_NUMBER} ?{_UNIT}){{0,2}}|{_NUMBER}"
)
_RANGE = re.compile(
    rf"(?P<open>[\[(] *-?)?(?<![\d.:])(?P<start>{_TIME}) *(?:,|-+>?|–|—|−|→|~|(?:up )?to|and|until|till|through) *"
    rf"(?:the |about |around |approximately )?(?P<end>{_TIME})(?![\d:]|\.\d)"
)
# Between a keyword and its time: "_time: ", "s at " or " of the event is ".
_CONNECTIVE = r"[^\d\n.,;]{0,30}?"
_START_TIME = rf"(?<![a-z])(?:start|begin){_CONNECTIVE}(?P<start>{_TIME})(?![\d:]|\.\d)"
_END_TIME = rf"(?<![a-z])(?:end|finish|stop|until){_CONNECTIVE}(?P<end>{_TIME})(?![\d:]|\.\d)"
_LABELED_RANGES = (
    re.compile(rf"{_START_TIME}[^\d{{}}]{{1,120}}?{_END_TIME}"),
    re.compile(rf"\{{[^\d{{}}]{{0,120}}?{_END_TIME}[^\d{{}}]{{1,120}}?{_START_TIME}"),
)
_BARE_RANGE_CONTEXT = re.compile(r"\W*(?:(?:answer|from|between|time|interval)\W+)*")
_EVENT_VERB = re.compile(r"\b(?:happens|occurs|appears|takes place) (?:from|between) $")
_FOLLOWING_NOUN = re.compile(r" ?(?:%|(?!(?:in|of|and|when|where|as|while|then|is|the|with)\b)[^\W\d])")
# Applied in order to the lower-case text.
_NORMALIZATIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"""</?(?:answer|time|t|timestamp)>|<\|[a-z_]+\|>|[*`"'$]""", ""),
        (r"(?<=[\ds]>) ?(?=<\d)", " to "),
        (r"(?<=[\[,])\s+(?=\d)", " "),
        (r"[（【](?=\d)", "("),
        (r"(?<=[\d秒])，(?=\d)", ","),
        (r"\bt ?= ?(?=\d)", ""),
        (r"\bsecond (\d+(?:\.\d+)?)(?= (?:to|and|until) )", r"\1s"),
        (r"(?<=\ds )(to|and|until) second ", r"\1 "),
        (r"\bfrom: ?([\d.:]+s?),\s*to:", r"start \1 end"),
        (r"<\|?(\d[\d:.]* ?[a-z]*)\|?>", r"\1"),
        (r"(\d:\d\d:\d\d),(\d{3})(?![\d:])", r"\1.\2"),
        (r"(?<=\d)(?:st|nd|rd|th|-)(?= ?(?:second|minute))", ""),
        (r"(?<=[a-z\d]) mark\b", ""),
        (r"(?<=\d) ?(?:个?小时)", "h"),
        (r"(?<=\d) ?分钟?", "m"),
        (r"(?<=\d) ?秒钟?", "s"),
        (r"(\d[hms]?)[处时]?开始", r"\1"),
        (r"(?<=[\dhms])[，, ]*(?:一?直|持续)?[到至～] ?第?", " to "),
        (r"[开起]始", " start "),
        (r"(?<=[\dhms])[，, ]*[在于]第?(\d[\d:.hms]*)[处时]?结束", r" to \1"),
        (r"结束", " end "),
    ]
]


@cache
def _build_number_pattern() -> tuple[re.Pattern[str], dict[str, int]]:
    from num2words import num2words

    values = {num2words(value): value for value in range(100)}
    words = "|".join(word.replace("-", "[- ]") for word in sorted(values, key=len, reverse=True))
    return re.compile(rf"\b(?:{words})\b"), values


def _parse_seconds(text: str, default_unit: str) -> float:
    if ":" in text:
        return sum(float(part) * 60**i for i, part in enumerate(reversed(text.rstrip(ascii_lowercase).split(":"))))
    parts = re.findall(rf"({_NUMBER}) ?([hms])?", text)
    return sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit or default_unit] for number, unit in parts)


def _normalize_text(text: str) -> str:
    text = text.lower()
    for pattern, replacement in _NORMALIZATIONS:
        text = pattern.sub(replacement, text)
    return text


def _convert_to_seconds(match: re.Match[str]) -> TimeInterval:
    units = [] if ":" in match["end"] else re.findall(r"\d ?([hms])", match["end"])
    shared_unit = units[0] if len(units) == 1 else "s"
    return _parse_seconds(match["start"], shared_unit), _parse_seconds(match["end"], "s")


def _is_time_range(match: re.Match[str]) -> bool:
    """Return whether `match` denotes times. In free text, two bare integers can also be counts."""
    times, before, after = match["start"] + match["end"], match.string[: match.start()], match.string[match.end() :]
    if re.search("[:hms]", times) or match.groupdict().get("open"):
        return True
    if _FOLLOWING_NOUN.match(after):
        return False
    if match.re is not _RANGE:
        return True
    is_whole_text = _BARE_RANGE_CONTEXT.fullmatch(before) and not re.search(r"\w", after)
    return bool(is_whole_text or _EVENT_VERB.search(before[-30:])) or ("." in times and "," not in match[0])


def parse_interval(text: str) -> TimeInterval | None:
    """Return the interval if `text` is exactly one ascending range, such as "1.5-4.0" or "from 2 s to 5 s"."""
    if not re.search(r"\d\D+\d", text):
        return None
    text = re.sub(r"^(?:from |between |从第?)|[\]).。]+$", "", _normalize_text(text).strip())
    start, end = _convert_to_seconds(match) if (match := _RANGE.fullmatch(text)) else (0, 0)
    return (start, end) if start < end else None


def find_intervals(text: str) -> list[TimeInterval]:
    """Return the intervals in the last `<time_interval>` tag, or else the last interval in `text`."""
    is_tagged = INTERVAL_OPEN_TAG in text
    body = _normalize_text(
        text.rpartition(INTERVAL_OPEN_TAG)[2].partition(INTERVAL_CLOSE_TAG)[0] if is_tagged else text
    )
    pattern, values = _build_number_pattern()
    body = pattern.sub(lambda word: str(values[word[0].replace(" ", "-")]), body)
    matches = [match for regex in (_RANGE, *_LABELED_RANGES) for match in regex.finditer(body)]
    # If two patterns match the same end time, the first takes precedence.
    by_end = {match.end("end"): match for match in reversed(matches) if is_tagged or _is_time_range(match)}
    intervals = [(min(times), max(times)) for times in (_convert_to_seconds(by_end[end]) for end in sorted(by_end))]
    return intervals if is_tagged else intervals[-1:]


def fit_intervals(
    intervals: Sequence[TimeInterval], bounds: TimeInterval, min_length: float, max_count: int
) -> list[TimeInterval]:
    """Return the first `max_count` that intersect `bounds`: clamped, extended to `min_length`, merged and sorted."""
    low, high = bounds
    fitted: list[TimeInterval] = []
    for start, end in [(start, end) for start, end in intervals if start <= high and end >= low][:max_count]:
        start, end = max(start, low), min(end, high)
        if end - start < min_length:
            start = max(low, min((start + end - min_length) / 2, high - min_length))
            end = min(high, start + min_length)
        fitted.append((start, end))
    merged: list[TimeInterval] = []
    for start, end in sorted(fitted):
        if merged and start <= merged[-1][1]:
            previous_start, previous_end = merged.pop()
            start, end = previous_start, max(end, previous_end)
        merged.append((start, end))
    return merged


def format_intervals(intervals: Sequence[TimeInterval]) -> str:
    return (
        INTERVAL_OPEN_TAG
        + ", ".join(f"[{round(start, 1):g}, {round(end, 1):g}]" for start, end in intervals)
        + INTERVAL_CLOSE_TAG
    )


def _compute_max_overlap(predicted: TimeInterval | None, targets: Sequence[TimeInterval], use_union: bool) -> float:
    if predicted is None:
        return 0.0
    ratios = [0.0]
    for start, end in targets:
        overlap = min(end, predicted[1]) - max(start, predicted[0])
        length = max(end, predicted[1]) - min(start, predicted[0]) if use_union else predicted[1] - predicted[0]
        ratios.append(float(overlap >= 0) if math.isclose(length, 0) else overlap / length)
    return max(ratios)


def contains_time(intervals: Sequence[TimeInterval], time: float) -> bool:
    return any(start - TIME_EPSILON <= time <= end + TIME_EPSILON for start, end in intervals)


def compute_iou(predicted: TimeInterval | None, targets: Sequence[TimeInterval]) -> float:
    """Return the maximum intersection over union of `predicted` with any of `targets`."""
    return _compute_max_overlap(predicted, targets, use_union=True)


def compute_iop(predicted: TimeInterval | None, targets: Sequence[TimeInterval]) -> float:
    """Return the maximum intersection of `predicted` with any of `targets`, divided by the length of `predicted`."""
    return _compute_max_overlap(predicted, targets, use_union=False)
