"""Splitting a chat-formatted row, such as ShareGPT's, into one row for each user turn and its answer."""

from collections.abc import Mapping

from ..query.question_extractor import MEDIA_PLACEHOLDER
from ..utils.redaction import format_value
from .cell_parsers import Row, decode_cell, is_empty, parse_list, parse_object, parse_text

_USER_ROLES, _ASSISTANT_ROLES = ("user", "human"), ("assistant", "gpt", "model")
_VIDEO_SOURCE_KEYS = ("video", "url", "path", "video_url")


def split_conversation(row: Row) -> list[Row]:
    """Return rows with `question`, `answer`, `video` and the other fields of the video content part."""
    turns: list[str] = []
    video_parts: list[Row] = []
    for turn in map(parse_object, parse_list(row["messages" if "messages" in row else "conversations"])):
        role = turn.get("role") or turn.get("from")
        if role == "system":
            continue
        expected_roles = _ASSISTANT_ROLES if len(turns) % 2 else _USER_ROLES
        if role not in expected_roles:
            raise ValueError(f"expected a turn with the role {expected_roles[0]!r}, got {format_value(role)}")
        text, parts = _read_content(turn.get("content") or turn["value"])
        turns.append(text)
        video_parts += parts
    if not (pairs := pair_turns(turns)):
        raise ValueError("the conversation has no answer; expected at least 2 turns, got 0")
    videos = decode_cell(row.get("videos", []))
    videos = list(videos) if isinstance(videos, list | tuple) else [videos]
    if (video_count := max(len(videos), len(video_parts))) > 1:
        raise ValueError(f"expected one video per conversation, got {video_count} videos")
    row = row | ({"video": videos[0]} if videos else {}) | (_read_video_part(video_parts[0]) if video_parts else {})
    return [
        row | {"question": MEDIA_PLACEHOLDER.sub("", question).strip(), "answer": answer} for question, answer in pairs
    ]


def pair_turns[T](turns: list[T]) -> list[tuple[T, T]]:
    if len(turns) % 2:
        raise ValueError(f"the last user turn has no answer; expected an even number of turns, got {len(turns)}")
    return list(zip(turns[::2], turns[1::2], strict=True))


def _read_content(content: object) -> tuple[str, list[Row]]:
    """Return a turn's text and its video parts."""
    if not isinstance(content, list | tuple):
        return parse_text(content), []
    texts, video_parts = [], []
    for part in map(parse_object, content):
        if part.get("type") in ("video", "video_url"):
            video_parts.append(part)
        elif part.get("type") == "text":
            texts.append(parse_text(part["text"]))
        else:
            raise ValueError(f"content part type must be 'text' or 'video', got {format_value(part.get('type'))}")
    return "\n".join(texts), video_parts


def _read_video_part(part: Row) -> Row:
    fields = {name: value for name, value in part.items() if not is_empty(value)}
    if video := next((fields[name] for name in _VIDEO_SOURCE_KEYS if name in fields), None):
        fields["video"] = video["url"] if isinstance(video, Mapping) else video
    return fields
