"""Lexical classification of a sentence as a question or an instruction, for prompts whose layout is ambiguous.

The lexicon holds single words, not phrases, so it generalizes to unseen templates. An imperative alone is not an
instruction ("Think about the man in red"), and neither is a word such as "answer" alone ("He writes an answer").
"""

import re


def split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMPERATIVE_VERBS = split_words(
    """analyse analyze answer avoid base be begin check choose conclude consider do don't enclose end ensure explain
    finish follow format give include indicate justify keep let let's limit look make mark output pay pick place print
    provide put read reason reply respond return review say select show start state study think type use view watch
    wrap write"""
)
_ANSWER_WORDS = split_words(
    """answer answers answering boxed choice choices explanation format json markdown option options output question
    questions reasoning reply respond response responses"""
)
# These describe the format of an answer, but a question can also refer to a letter or a word on screen.
_FORMAT_WORDS = split_words(
    "letter letters word words phrase sentence sentences paragraph digit digits character tags"
)
_TASK_WORDS = split_words(
    """accurate accurately assistant below brief briefly candidate candidates carefully closely concise concisely
    directly following frames guess help helpful hint instruction instructions note please possible provided
    requirements rules sampled short step task thank thanks think watch"""
)
_STOP_WORDS = split_words(
    """a about above after all an and any anything appropriate are as at attention b based before best between both by
    c can capital carefully clip content correct corresponding could d detail details e each either else entire exactly
    extra final first for from given here i if in information integer is it its just likely me more most multiple must
    no not nothing now number of on one only or other out provided right s should single subtitles suitable sure text
    than that the then these this three through to two under uniformly using very video what which whole will with
    within without would yes you your"""
)
_ADVERBS = split_words("also always and carefully directly finally first just never now only then")
_QUESTION_WORDS = {"how", "what", "which", "who", "whom", "whose", "why"}
_WORD = re.compile(r"[a-z]+(?:'t|(?<=let)'s)?|[^\W\d_a-z]+")
_DIRECTIVE = re.compile(
    r"\b(?:your?|please|(?:answer|reply|response|output)s? (?:should|must)|(?:multiple|single).choice)\b"
)
_ATTENTION_VERB = re.compile(
    r"(?:please )?(?:look|watch|think|consider|pay|read|study|check|follow|note|analy[sz]e)\b"
)
_TASK_REFERENCE = re.compile(
    r"\b(?:your?|following|below|this question|(?:and|then|before|to) (?:answer|respond|reply|select|choose|give))"
)
_ROLE_PROMPT = re.compile(
    r"(?:you are|you're|act as) (?:an?|the|given)\b|you(?: will|'ll) |your (?:task|job)|你是|你将"
)
# Instructions that mention neither the answer nor its format. "Do not count the driver" is part of the question.
_BEHAVIOR_RULE = re.compile(
    r"\b(?:hallucinat|speculat|fabricat|confabulat|apologi[sz]|editoriali[sz]|rambl)\w+"
    r"|\b(?:make|making) (?:(?:\w+ ){1,2}up\b|up (?:any|facts|details|things|information)|(?:any |no )?assumptions)"
    r"|\b(?:do not|don't|never|avoid|no) (?:invent|guess|assum|lie\b|refus|elaborat|hedg|repeat yourself|preamble)"
    r"|\b(?:be|stay|remain) (?:as |very )?(?:honest|truthful|factual|objective|precise|specific|thorough|verbose"
    r"|succinct|polite|neutral|confident|faithful|detailed)\b"
    r"|\b(?:outside|external|prior) knowledge|\bstick to the facts|\brely (?:only|solely) on"
    r"|\bif (?:you are |you're )?(?:unsure|uncertain|not sure)|\bif you (?:do not|don't) know"
    r"|(?:不要|请勿|禁止|不得|切勿)(?:编造|捏造|虚构|猜测|臆测|胡编|瞎编|产生幻觉)"
)
_RULE_PREFIX = re.compile(r"(?:please|never|no|if|stay|remain|stick|rely|you (?:must|should))\b|[请不禁切]")
_MARKUP = re.compile(r"</?(?:think|answer|rethink|time_interval)>|\\boxed|\[start, end\]|\[UNUSED_TOKEN".lower())

_CHINESE_ANSWER = "回答|答案|作答|回复|选项|选择题|单选题|问题|输出|格式|推理|解释"
_CHINESE_TASK = "思考|仔细|认真|观看|简短|简洁|简要|字母|要求|注意|谢谢|助手|候选"
_CHINESE_STOP_WORDS = (
    "视频|内容|字幕|根据|以下|下列|下面|正确|最佳|最终|合适|选择|直接|给出|逐步|进行|过程"
    "|[请只仅需的是为一个步地并后再先这段和与不要用中从出选]"
)
_CHINESE_IMPERATIVE = re.compile(
    r"请|你|务必|不要|无需|不需要|必须|以下是|下面是|(?:^|，)(?:只|仅|直接|根据|从|用|以|将|把|先|回答|选择|输出|给出)"
)
_CHINESE_GENERIC = re.compile(f"{_CHINESE_ANSWER}|{_CHINESE_TASK}|{_CHINESE_STOP_WORDS}")
_GENERIC_WORDS = _IMPERATIVE_VERBS | _ANSWER_WORDS | _FORMAT_WORDS | _TASK_WORDS | _STOP_WORDS | _ADVERBS


def count_specific_words(sentence: str) -> int:
    """Return the number of words in `sentence` that are not typical of a prompt template."""
    words = _WORD.findall(_CHINESE_GENERIC.sub(" ", sentence.lower()))
    return sum(word not in _GENERIC_WORDS for word in words)


def is_question(sentence: str) -> bool:
    first_word = _WORD.search(sentence.lower())
    return "?" in sentence or "？" in sentence or bool(first_word and first_word[0] in _QUESTION_WORDS)


def _is_imperative(sentence: str) -> bool:
    """Return whether one of the first three clauses is imperative, as in "Based on the video, choose one"."""
    for clause in sentence.lower().split(",")[:3]:
        verbs = [word for word in _WORD.findall(clause)[:3] if word not in _ADVERBS]
        if verbs and verbs[0] in _IMPERATIVE_VERBS:
            return True
    return False


def is_instruction(sentence: str) -> bool:
    """Return whether `sentence` specifies how to answer, as opposed to what to find in the video."""
    text = sentence.lower().replace("’", "'")
    words = set(_WORD.findall(text))
    mentions_answer = bool(words & _ANSWER_WORDS or re.search(_CHINESE_ANSWER, text))
    is_generic = not count_specific_words(text)
    if is_question(sentence):
        is_second_person = words & {"you", "your"} or "你" in text
        return bool(is_second_person and (mentions_answer or "help" in words)) and is_generic
    if _MARKUP.search(text) or _ROLE_PROMPT.match(text):
        return True
    is_imperative = _is_imperative(text)
    if _BEHAVIOR_RULE.search(text) and (is_imperative or _RULE_PREFIX.match(text)):
        return True
    if _ATTENTION_VERB.match(text) and not is_generic and not _TASK_REFERENCE.search(text):
        return False  # "Look at the question on the board."
    if mentions_answer:
        return bool(is_imperative or is_generic or _DIRECTIVE.search(text) or _CHINESE_IMPERATIVE.search(text))
    mentions_task = words & _FORMAT_WORDS or words & _TASK_WORDS or is_imperative or re.search(_CHINESE_TASK, text)
    return bool(mentions_task) and is_generic
