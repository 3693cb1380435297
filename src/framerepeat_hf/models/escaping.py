"""Escaping special tokens in untrusted text, for prompts that are tokenized by a later call."""

import re
from collections.abc import Collection

from transformers import ProcessorMixin

from .messages import ParsedConversation, ParsedMessage, Part

# Inserted into a special token, this invisible character makes every tokenizer treat the token as text.
ZERO_WIDTH_SPACE = "\u200b"
UNTRUSTED_ROLES = ("user", "tool")
MEDIA_TOKEN_PATTERN = re.compile("image|img|video|vision|audio", re.IGNORECASE)


def get_special_tokens(processor: ProcessorMixin) -> set[str]:
    """Return the special tokens and `video_token`, which some tokenizers do not register as a token."""
    added_tokens = processor.tokenizer.added_tokens_decoder.values()
    return {processor.video_token, *(token.content for token in added_tokens if token.special)}


def find_untrusted_tokens(processor: ProcessorMixin, conversation: ParsedConversation) -> set[str]:
    """Return the special tokens that occur in the text of user and tool messages."""
    text = "\n".join("".join(turn.texts) for turn in conversation.turns if turn.role in UNTRUSTED_ROLES)
    return {token for token in get_special_tokens(processor) if token in text}


def escape_text(text: str, tokens: Collection[str]) -> str:
    for token in tokens:
        text = text.replace(token, token[0] + ZERO_WIDTH_SPACE + token[1:])
    return text


def escape_conversation(conversation: ParsedConversation, tokens: Collection[str]) -> ParsedConversation:
    """Return `conversation` with `tokens` escaped in the text of user and tool messages."""

    def escape_part(part: Part) -> list[Part]:
        if not isinstance(text := part.get("text"), str):
            return [part]
        # Templates concatenate text parts, so a token can also span two parts.
        is_split = any(text.endswith(token[:length]) for token in tokens for length in range(1, len(token)))
        return [{**part, "text": escape_text(text, tokens) + ZERO_WIDTH_SPACE * is_split}]

    def escape_message(message: ParsedMessage) -> ParsedMessage:
        if not tokens or message.raw["role"] not in UNTRUSTED_ROLES:
            return message
        if isinstance(content := message.raw.get("content"), str):
            return message.replace_content(escape_text(content, tokens))
        return message.expand_parts(escape_part)

    return ParsedConversation([escape_message(message) for message in conversation.messages])
