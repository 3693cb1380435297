"""Extraction of the topic that a question expects to be spoken about."""

import re

from .content_words import extract_content_words

_SPEECH_WORD = re.compile(
    r"\b(?:talk(?:s|ed|ing)?|speak(?:s|ing|ers?)?|spoken?|speech|say(?:s|ing)?|said|tell(?:s|ing)?|told|advice|topics?"
    r"|(?:mention|discuss|explain|warn|recommend|suggest|remark)(?:s|es|ed|ings?|ions?)?|explanations?|subtitles?"
    r"|(?:describ|announc|narrat|advis|introduc)(?:e|es|ed|ing|ions?|ors?|ements?)"
    r"|(?:brings?|bringing|brought) up|s?he covers)\b",
    re.IGNORECASE,
)
# In "Describe the car" or "Which option best describes the car?", the verb does not refer to the video's speech.
_REQUEST_VERB = re.compile(
    r"(?:^|[.!?] |\b(?:please|you|briefly|best|correctly|accurately) )(?:describe|explain|tell|say|suggest)s?\b",
    re.IGNORECASE,
)
_CLAUSE_BOUNDARY = re.compile(r"[,?]|\b(?:when|while|as|during|after|before)\b", re.IGNORECASE)
# These name the requested frame, not what is said.
_DISPLAY_WORDS = frozenset({"slide", "slides", "screen", "frame", "frames", "time", "moment", "part", "while"})


def refers_to_speech(question: str) -> bool:
    """Return whether `question` has a verb of speech, or asks about a slide, which accompanies speech."""
    return _has_speech_word(question) or bool(re.search(r"(?i)\bslides?\b", question))


def extract_topic(question: str) -> str:
    """Return the content words of the clauses that refer to speech, or else of the whole English `question`."""
    speech_clauses = filter(_has_speech_word, _CLAUSE_BOUNDARY.split(question))
    return _join_topic_words(" ".join(speech_clauses)) or _join_topic_words(question)


def _has_speech_word(text: str) -> bool:
    return bool(_SPEECH_WORD.search(_REQUEST_VERB.sub(" ", text)))


def _join_topic_words(text: str) -> str:
    return " ".join(word for word in extract_content_words(_SPEECH_WORD.sub(" ", text)) if word not in _DISPLAY_WORDS)
