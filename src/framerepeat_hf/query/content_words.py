"""Extraction of content words, which can refer to something visible, from English or Chinese text."""

import re

from .lexicon import split_words

_FUNCTION_WORDS = split_words(
    """a about above according after again all also am an and any anything are as at based be been before being below
    both but by can could did do does doing done during else first for from go goes going had has have he her here him
    his how i if in into is it its last later like may me might more much my next now of ok okay on one or other our
    out over please s she should so some something sure than thank thanks that the their them then there these they
    this those to up us was we were what whats when where which who whom whose why will with within would yes you
    your"""
)
# These two sets refer to the video or the request itself, not to the content of a frame.
VIDEO_WORDS = split_words(
    "advertisement clip clips content contents documentary episode film footage movie video videos vlog"
)
_REQUEST_WORDS = split_words(
    """accordance accurate accurately appear appears appropriate best brief briefly capture captured choose convey
    conveyed correct correctly cover covered covers demonstrate demonstrated depict depicted depicts describe described
    describes description detail detailed details discuss discussed display displayed document entail event events
    explain feature featured focus focused focuses following given happen happened happening happens illustrate
    incorrect infer inferred information introduce introduced introduces learn learned likely matter mentioned message
    most occur occurs option options place point portray portrayed present presented provide provided record recorded
    regarding see seen sentence sentences short show showcase showcased showcasing showing shown shows statement
    statements story subject take takes taking tell telling topic topics true visible words write give"""
)
_CHINESE_STOP_WORDS = re.compile(
    "视频|影片|片段|画面|描述|介绍|内容|发生|出现|展示|看到|详细|一下|为什么|什么|哪些|哪一?[个项种]|下列|以下|下面|然后|之后|后来"
    "|接下来|怎么样?|可以|情景|场景|事情|某[个一]时刻|[这那个段的了是在中里有请呢吗吧啊和讲说他她它们我你能]"
)
_WORD = re.compile(r"[\u4e00-\u9fff]{1,2}|[^\W\d_\u4e00-\u9fff]+")
_STOP_WORDS = _FUNCTION_WORDS | VIDEO_WORDS | _REQUEST_WORDS


def extract_content_words(text: str) -> list[str]:
    """Return the lowercase words of `text` without stop words. Up to two ideographs count as one word."""
    return [word for word in _WORD.findall(_CHINESE_STOP_WORDS.sub(" ", text.lower())) if word not in _STOP_WORDS]
