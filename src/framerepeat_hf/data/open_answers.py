"""Classifying the answer of a row without options as text, a time interval, or the label of an undetected option."""

import re

from ..answers.intervals import TimeInterval, parse_interval
from ..query.lexicon import is_question

OPTION_LETTER = re.compile(r"\(?[A-Ha-h]\)?")
_LETTER_QUESTION = re.compile(
    r"\b(?:letters?|alphabet|characters? (?:is|are) (?:on|shown|drawn)|initials?|symbols?|grades?|vitamins?|notes?"
    r"|chords?|keys?|variables?|blood type|written|writes?|wrote|printed|typed?|spell\w*|labell?ed|marked"
    r"|(?:which|what) (?:gate|block|row|section|wing|platform|class))\b|字母|等级|维生素|写",
    re.IGNORECASE,
)
_OPTION_REFERENCE = re.compile(r"\b(?:options?|choices?|following)\b|选项", re.IGNORECASE)
_QUANTITY_QUESTION = re.compile(
    r"\bhow (?!do|did|is\b|are\b)\w+|\b(?:prices?|costs?|scores?|ratings?|ages?|ratio|odds|versions?|temperature|ph"
    r"|duration|values?|numbers?|hours|years?|dates?|(?<!time )range)\b|多少|多久|多长|几个|比分|价格",
    re.IGNORECASE,
)
_INTERVAL_QUESTION = re.compile(
    r"^when\b|\b(?:interval|segment|timestamps?|time (?:range|span|period)|moment|locali[sz]e|start and end)\b"
    r"|什么时候|何时|时间段",
    re.IGNORECASE,
)
_AUXILIARY_VERB = re.compile(r"(?:is|are|was|were|does|do|did|can|has|have|where)\b", re.IGNORECASE)
_SUBJECT = re.compile(r"(?:an?|the|person|someone)\b", re.IGNORECASE)
_DECIMAL_RANGE = re.compile(r"\d+[.,]\d+ ?[-–] ?\d+[.,]\d+")
_YEAR_RANGE = re.compile(r"(?:1[4-9]|20)\d\d\D+(?:1[4-9]|20)\d\d")


def is_letter_question(question: str) -> bool:
    """Return whether a single letter is a plausible answer in itself, as for "Which letter is on the sign?"."""
    return bool(_LETTER_QUESTION.search(question)) and not _OPTION_REFERENCE.search(question)


def parse_interval_answer(answer: str, question: str) -> TimeInterval | None:
    """Return the interval that `answer` is, or None for text, such as "2-3" after "How many people are there?"."""
    is_range = parse_interval(answer) or _DECIMAL_RANGE.fullmatch(answer)
    if not is_range or _YEAR_RANGE.fullmatch(answer) or not _is_interval_expected(question, answer):
        return None
    if not (interval := parse_interval(answer)):
        raise ValueError(f"answer={answer!r} must be an ascending interval with decimal points, such as 1.5-4.0")
    return interval


def _is_interval_expected(question: str, answer: str) -> bool:
    if _INTERVAL_QUESTION.search(question):
        return True
    is_interrogative = is_question(question) or _AUXILIARY_VERB.match(question)
    if _QUANTITY_QUESTION.search(question) and (is_interrogative or not _SUBJECT.match(question)):
        return False
    # A declarative sentence is a grounding query. After any other question, only fractions or units imply seconds.
    has_time_notation = re.search(r"\d\.\d|\d ?(?:s|秒)", answer) and "," not in answer
    return bool(has_time_notation) or not is_interrogative
