"""Assignment of a conversation's questions to its videos."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.questions import Question
from ..models.template_parser import Turn, find_later_user_turns
from ..query.content_words import VIDEO_WORDS, extract_content_words
from ..query.parser import Query
from ..query.prompts import append_options

_PRONOUN_PATTERN = re.compile(r"(?i)\b(?:it|its|he|him|his|she|her|they|them|their|that|those)\b|[他她它那]")
_VIDEO_WORD_PATTERN = re.compile(rf"(?i)\b(?:{'|'.join(sorted(VIDEO_WORDS))})\b|视频")
MAX_FOLLOW_UP_CONTENT_WORDS = 2  # in a question with a pronoun that refers to an earlier question
MIN_QUESTION_WORDS = 4  # in a question without a question mark


@dataclass(frozen=True)
class QuestionTurn:
    """A question about one video, and its location in the conversation.

    Attributes:
        turn_offset: 0 in the turn that contains the video, and n in the nth later user turn.
        follows_completion: whether an assistant turn lies in between, so that the video's tokens must not change.
        video_number: 1-based if the conversation has several videos so far, and otherwise None.
        shard: this video's index among the videos that share the question's added frames, and their count.
    """

    query: Query
    turn_offset: int = 0
    follows_completion: bool = False
    video_number: int | None = None
    shard: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class VideoContext:
    """A video's questions in turn order, and the conversation's text and video count up to the next assistant turn."""

    questions: tuple[QuestionTurn, ...]  # at least one, whose query may be empty
    text: str
    video_count: int


def join_texts(turns: Sequence[Turn]) -> str:
    return "".join(text for turn in turns for text in turn.texts)


def get_video_contexts(turns: Sequence[Turn]) -> list[VideoContext]:
    """Return one context for each video. A later turn can only append to a video's questions."""
    video_turns = [turn_index for turn_index, turn in enumerate(turns) for _ in range(turn.video_count)]
    queries = _parse_queries(turns) if video_turns else {}
    contexts = []
    for video_index, video_turn in enumerate(video_turns):
        assistant_turns = (index for index in range(video_turn + 1, len(turns)) if turns[index].role == "assistant")
        completion_turn = next(assistant_turns, len(turns))
        # A video that has no question before the next assistant turn inherits the last question before it.
        inherits_question = queries.keys().isdisjoint(range(video_turn, completion_turn))
        questions = []
        for turn_offset, turn_index in enumerate([video_turn, *find_later_user_turns(turns, video_turn)]):
            has_question = turn_index in queries or (turn_offset == 0 and inherits_question)
            question_turn = max((index for index in queries if index <= turn_index), default=None)
            if question_turn is None or not has_question:
                continue
            query, video_count = queries[question_turn], sum(index <= turn_index for index in video_turns)
            shard = video_index, video_count
            if turn_offset == 0 and (video_queries := _parse_query_per_video(turns[turn_index])):
                query, shard = video_queries[video_index - video_turns.index(video_turn)], (0, 1)
            video_number = video_index + 1 if video_count > 1 else None
            questions.append(QuestionTurn(query, turn_offset, turn_index > completion_turn, video_number, shard))
        video_count = sum(index < completion_turn for index in video_turns)
        text = join_texts(turns[:completion_turn])
        contexts.append(VideoContext(tuple(questions) or (QuestionTurn(Query("")),), text, video_count))
    return contexts


def _parse_query_per_video(turn: Turn) -> list[Query]:
    """Return one query per video if each of several videos in `turn` has a question, and otherwise an empty list."""
    # A video's text follows it, or precedes it if the turn ends with a video.
    texts = turn.texts[1:] if turn.texts[-1].strip() else turn.texts[:-1]
    has_question_per_video = turn.is_question and turn.video_count > 1 and all(map(_is_question, texts))
    return list(map(Query.parse, texts)) if has_question_per_video else []


def _is_question(text: str) -> bool:
    return "?" in text or "？" in text or len(text.split()) >= MIN_QUESTION_WORDS


def _is_follow_up(query: Query) -> bool:
    if query.options:
        return False
    if words := extract_content_words(query.question):
        return len(words) <= MAX_FOLLOW_UP_CONTENT_WORDS and bool(_PRONOUN_PATTERN.search(query.question))
    # "And then?" continues the previous question, and "Describe the video" does not.
    return not _VIDEO_WORD_PATTERN.search(query.question)


def _parse_queries(turns: Sequence[Turn]) -> dict[int, Query]:
    """Return the queries by turn index. A follow-up is prefixed with the previous question."""
    queries, previous_question = {}, ""
    for turn_index, turn in enumerate(turns):
        if turn.is_question:
            query = Query.parse(turn.text)
            if _is_follow_up(query) and extract_content_words(previous_question):
                query = Query(f"{previous_question} {query.question}")
            queries[turn_index], previous_question = query, query.question
    return queries


def build_query(question: Question) -> Query:
    """Return the query that the processor would parse from the prompt of `question`."""
    query = Query.parse(append_options(question.question, question.options))
    return Query(query.question, tuple(question.options)) if question.options else query
