"""Parsing a rendered prompt into the turns of its conversation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from transformers import ProcessorMixin

from ..utils.generic import count_common_prefix

_TURN_HEADER = re.compile(r"\s*(?:<\|im_start\|>)?(user|assistant|system|tool)(?:: ?|\n)", re.IGNORECASE)
_TOOL_RESPONSE = re.compile(r"\s*<tool_response>")
_MARKUP = re.compile(r"(?:Picture|Video) \d+: (?=<\|vision_(?:start|bos)\|>)|<\|\w+\|>|<image>")
# A private-use character that marks the content when a chat template is rendered to find its delimiters.
_CONTENT_MARKER = "\U000f0011"


@dataclass(frozen=True)
class Turn:
    """One turn of a conversation. There is one video between consecutive `texts`.

    Attributes:
        offset: in a rendered prompt, the index of the first character of the turn's content.
    """

    role: str
    texts: list[str]
    offset: int = 0

    @property
    def video_count(self) -> int:
        return len(self.texts) - 1

    @property
    def text(self) -> str:
        return "\n".join(filter(None, map(str.strip, self.texts)))

    @property
    def is_from_user(self) -> bool:
        # Templates wrap a tool response in a user turn.
        return self.role == "user" and not _TOOL_RESPONSE.match(self.texts[0])

    @property
    def is_question(self) -> bool:
        return self.is_from_user and bool(self.text)


def find_later_user_turns(turns: Sequence[Turn], turn_index: int) -> list[int]:
    """Return the indices of the user turns after `turn_index`."""
    return [index for index in range(turn_index + 1, len(turns)) if turns[index].is_from_user]


def split_turns_by_end_token(processor: ProcessorMixin, prompt: str, end_token: str) -> list[Turn]:
    """Parse a prompt whose turns start with their role and end with `end_token`."""
    turns, offset = [], 0
    for text in prompt.split(end_token):
        header = _TURN_HEADER.match(text)
        role, header_length = (header[1].lower(), header.end()) if header else ("user", 0)
        texts = [_MARKUP.sub("", segment) for segment in text[header_length:].split(processor.video_token)]
        turns.append(Turn(role, texts, offset + header_length))
        offset += len(text) + len(end_token)
    return turns


def split_turns_by_headers(processor: ProcessorMixin, prompt: str) -> list[Turn]:
    """Parse a prompt by the headers that its chat template renders before user and assistant turns."""
    roles_by_header, separator = _find_turn_headers(processor)
    segments = re.split(f"({'|'.join(map(re.escape, roles_by_header))})", prompt) if roles_by_header else [prompt]
    turn_roles = [roles_by_header[header] for header in segments[1::2]]
    first_role = "system" if "user" in turn_roles else "user"
    special_tokens = [token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special]
    markup = re.compile("|".join([_MARKUP.pattern, *map(re.escape, special_tokens)]))
    offsets = [0, *accumulate(map(len, segments))][::2]
    return [
        Turn(
            role,
            [markup.sub("", segment) for segment in content.split(processor.video_token)],
            offset + len(separator) * content.startswith(separator),
        )
        for role, content, offset in zip([first_role, *turn_roles], segments[::2], offsets, strict=True)
    ]


def render_placeholder(processor: ProcessorMixin, modality: str) -> str:
    """Return the text that the chat template renders for one "image" or "video" part."""
    if not processor.chat_template:
        return getattr(processor, f"{modality}_token")
    marker_part = {"type": "text", "text": _CONTENT_MARKER}
    chat = [{"role": "user", "content": [marker_part, {"type": modality}, marker_part]}]
    return processor.apply_chat_template(chat, tokenize=False).split(_CONTENT_MARKER)[1]


def _find_turn_headers(processor: ProcessorMixin) -> tuple[dict[str, str], str]:
    """Return the role of each turn header, and the whitespace between a user header and its content."""
    if not processor.chat_template:
        return {}, ""
    content = [{"type": "text", "text": _CONTENT_MARKER}]
    chat = [{"role": role, "content": content} for role in ("user", "assistant", "user")]
    prompt = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prefix, before_assistant, before_user, suffix = prompt.split(_CONTENT_MARKER)
    # Text that precedes only one occurrence is a system prompt, an end-of-turn token or a reasoning block.
    user_header = prefix[len(prefix) - count_common_prefix(prefix[::-1], before_user[::-1]) :].strip()
    assistant_header = suffix[: count_common_prefix(before_assistant, suffix)].strip()
    roles_by_header = {user_header: "user", assistant_header: "assistant"}
    roles_by_header.pop("", None)
    return roles_by_header, before_user[len(before_user.rstrip()) :]
