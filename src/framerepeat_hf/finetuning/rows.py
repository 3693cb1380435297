"""Parsing a dataset row in one of TRL's conversational formats."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..models.messages import ParsedConversation, Part
from ..utils.validation import drop_none_values

MAX_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class ChatRow:
    """A conversation that ends with an assistant message.

    Attributes:
        name: identifies the row in error messages. A collator does not know a row's index in the dataset.
        first_target_index: the index of the first message that can have labels.
        template_kwargs: the row's `chat_template_kwargs` and `tools`.
    """

    name: str
    conversation: ParsedConversation
    first_target_index: int
    template_kwargs: dict[str, Any]

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> Self:
        row = _drop_nested_none_values(row)
        prompt, targets = _get_messages(row)
        conversation = ParsedConversation.from_messages([*prompt, *targets])
        question = next((turn.text for turn in conversation.turns if turn.is_question), "")
        name = f"The row with id={row['id']!r}" if "id" in row else f"The row {question[:MAX_QUOTED_CHARACTERS]!r}"
        for modality in ("video", "image"):
            conversation = _bind_media_column(conversation, row, modality, name)
        answer_indices = [index for index, turn in enumerate(conversation.turns) if turn.role == "assistant"]
        if not answer_indices or answer_indices[-1] < len(prompt):
            raise ValueError(f"{name} has no message with role='assistant' to compute the loss on.")
        # Later messages have no labels, but a strategy would select frames for their question.
        conversation = ParsedConversation(conversation.messages[: answer_indices[-1] + 1])
        template_kwargs = dict(row.get("chat_template_kwargs", {}))
        if tools := row.get("tools"):
            template_kwargs["tools"] = json.loads(tools) if isinstance(tools, str) else tools
        return cls(name, conversation, len(prompt), template_kwargs)

    @property
    def prompt(self) -> ParsedConversation:
        """The messages from which the model would generate the last answer."""
        return ParsedConversation(self.conversation.messages[:-1])

    @property
    def answer_indices(self) -> list[int]:
        return [index for index, turn in enumerate(self.conversation.turns) if turn.role == "assistant"]


def _drop_nested_none_values(value: Any) -> Any:
    # Arrow gives every part the keys of all parts, and chat templates test `"video" in part`.
    if isinstance(value, Mapping):
        return {key: _drop_nested_none_values(element) for key, element in drop_none_values(value).items()}
    return list(map(_drop_nested_none_values, value)) if isinstance(value, list) else value


def _get_messages(row: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return the messages that never have labels, and the remaining messages."""
    if not isinstance(row, Mapping):
        raise TypeError(f"Expected each row to be a dict with the key 'messages', got {type(row).__name__}.")
    columns = ["messages"] if "messages" in row else ["prompt", "completion"]
    if not all(column in row for column in columns):
        raise ValueError(
            f"Expected the column 'messages', or 'prompt' and 'completion', got {sorted(row)}. Set "
            "remove_unused_columns=False, and for SFTTrainer also dataset_kwargs={'skip_prepare_dataset': True}."
        )
    for column in columns:
        messages = row[column]
        if not isinstance(messages, list | tuple) or not all(_is_message(message) for message in messages):
            raise ValueError(
                f"Expected the column {column!r} to be a list of dicts with 'role' and 'content', got "
                f"{str(messages)[:MAX_QUOTED_CHARACTERS]!r}."
            )
    return ([], row["messages"]) if "messages" in row else (row["prompt"], row["completion"])


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _bind_media_column(
    conversation: ParsedConversation, row: Mapping[str, Any], modality: str, row_name: str
) -> ParsedConversation:
    """Move the entries of the column `videos`, `video`, `images` or `image` into the parts without a source."""
    column = modality if modality in row else f"{modality}s"
    sources = [row[column]] if column == modality else list(row.get(column, []))
    parts = [part for part in conversation.parts if part.get("type") in (modality, f"{modality}_url")]

    def is_placeholder(part: Part) -> bool:
        source_keys = modality, f"{modality}_url", "url", "path", "base64"
        return part.get("type") == modality and part.keys().isdisjoint(source_keys)

    placeholder_count = sum(map(is_placeholder, parts))
    if parts and not placeholder_count:
        return conversation
    if placeholder_count != len(sources):
        raise ValueError(
            f"{row_name} has {placeholder_count} parts {{'type': {modality!r}}} without a source, but {len(sources)} "
            f"entries in the column {column!r}. Expected one part for each entry."
        )
    return conversation.expand_parts(
        lambda part: [{**part, modality: sources.pop(0)} if is_placeholder(part) else part]
    )
