"""Chat messages, and their parsed form that planning, escaping and frame insertion share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from transformers import ProcessorMixin

from .template_parser import Turn

Part = Mapping[str, Any]
Message = Mapping[str, Any]
Conversation = Sequence[Message]

# The base processor requires one video for each video token. A planned processor substitutes the plans' frames.
DUMMY_VIDEO = torch.zeros(1, 3, 1, 1, dtype=torch.uint8)
# A private-use character that replaces a video token in message text until the real ones are expanded.
ESCAPED_VIDEO_TOKEN = "\U000f0010"


def is_video(part: Part) -> bool:
    return part.get("type") in ("video", "video_url") or part.get("video") is not None


def is_image(part: Part) -> bool:
    return part.get("type") in ("image", "image_url")


def build_text_part(text: str) -> Part:
    return {"type": "text", "text": text}


@dataclass(frozen=True)
class ParsedMessage:
    """A message as the chat template receives it (`raw`), and its content as a list of parts."""

    raw: Message
    parts: list[Part]

    @classmethod
    def from_message(cls, message: Message) -> Self:
        content = message.get("content") or []
        parts = [content] if isinstance(content, str) else content
        return cls(message, [build_text_part(part) if isinstance(part, str) else part for part in parts])

    @property
    def turn(self) -> Turn:
        texts = [""]
        for part in self.parts:
            if is_video(part):
                texts.append("")
            else:
                # Chat templates concatenate adjacent text parts without a separator.
                texts[-1] += part.get("text") or ""
        return Turn(self.raw["role"], texts)

    def replace_content(self, content: str | list[Part]) -> "ParsedMessage":
        parts = [build_text_part(content)] if isinstance(content, str) else content
        return ParsedMessage({**self.raw, "content": content}, parts)

    def expand_parts(self, expand: Callable[[Part], Sequence[Part]]) -> "ParsedMessage":
        """Return a copy with each part replaced by `expand(part)`. String content is unchanged."""
        if not isinstance(self.raw.get("content"), list | tuple):
            return self
        return self.replace_content([new_part for part in self.parts for new_part in expand(part)])


@dataclass(frozen=True)
class ParsedConversation:
    messages: list[ParsedMessage]

    @classmethod
    def from_messages(cls, messages: "Conversation | ParsedConversation") -> "ParsedConversation":
        if isinstance(messages, ParsedConversation):
            return messages
        return cls([ParsedMessage.from_message(message) for message in messages])

    @cached_property
    def turns(self) -> list[Turn]:
        return [message.turn for message in self.messages]

    @cached_property
    def parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.parts]

    @cached_property
    def video_parts(self) -> list[Part]:
        return [part for part in self.parts if is_video(part)]

    def expand_parts(self, expand: Callable[[Part], Sequence[Part]]) -> "ParsedConversation":
        return ParsedConversation([message.expand_parts(expand) for message in self.messages])

    def to_messages(self) -> list[Message]:
        return [message.raw for message in self.messages]


def normalize_conversations(messages: Any) -> tuple[list[Conversation], bool]:
    """Return one conversation or a batch as a list of conversations, and whether it was a batch."""
    if not len(messages):
        raise ValueError("Expected a conversation with at least one message, got an empty sequence.")
    is_batch = isinstance(messages[0], list | tuple) or hasattr(messages[0], "messages")
    return [getattr(chat, "messages", chat) for chat in (messages if is_batch else [messages])], is_batch


def parse_conversations(messages: Conversation | Sequence[Conversation]) -> tuple[list[ParsedConversation], bool]:
    conversations, is_batch = normalize_conversations(messages)
    return [ParsedConversation.from_messages(conversation) for conversation in conversations], is_batch


def get_message_parts(messages: Conversation) -> list[Part]:
    return ParsedConversation.from_messages(messages).parts


def get_video_parts(messages: Conversation) -> list[Part]:
    return ParsedConversation.from_messages(messages).video_parts


def map_parts(messages: Conversation, convert: Callable[[Part], Part]) -> list[Message]:
    return ParsedConversation.from_messages(messages).expand_parts(lambda part: [convert(part)]).to_messages()


def insert_video_placeholders(
    processor: ProcessorMixin, conversation: ParsedConversation, escape_video_token: bool = True
) -> list[Message]:
    """Return the messages for a planned processor. Only that processor reverses `escape_video_token`."""

    def escape_text(text: str) -> str:
        # transformers sanitizes the video token itself if it is a special token.
        if not escape_video_token or processor.video_token in processor.tokenizer.all_special_tokens:
            return text
        return text.replace(processor.video_token, ESCAPED_VIDEO_TOKEN)

    def convert_part(part: Part) -> list[Part]:
        if is_video(part):
            return [{"type": "video", "video": DUMMY_VIDEO}]
        return [{**part, "text": escape_text(part["text"])} if part.get("type") == "text" else part]

    def convert_message(message: ParsedMessage) -> ParsedMessage:
        if isinstance(content := message.raw.get("content"), str):
            return message.replace_content(escape_text(content))
        return message.expand_parts(convert_part)

    return [convert_message(message).raw for message in conversation.messages]
