"""`DataCollatorForVideoChat`: batches of video conversations, with labels on the assistant's turns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import ProcessorMixin

from ..models.escaping import escape_conversation, find_untrusted_tokens
from ..processing.arguments import get_base_argument_names
from ..processing.processor import ensure_frame_repeat_processor
from ..processing.templating import process_conversations
from ..utils.validation import validate_names
from .delimiters import TurnDelimiters
from .rows import ChatRow

IGNORE_INDEX = -100
TOKEN_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
FIXED_PROCESSOR_KWARGS = {"padding": True, "padding_side": "right"}
FIXED_TEMPLATE_KWARGS = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": False}
RESERVED_ARGUMENTS = {*FIXED_PROCESSOR_KWARGS, *FIXED_TEMPLATE_KWARGS, "truncation", "max_length", "text_kwargs"}


class DataCollatorForVideoChat:
    """Collates conversations for `Trainer` and TRL's `SFTTrainer`, with labels on the assistant's turns only.

    A row has `messages`, or `prompt` and `completion`. Its frames are those that `processor` selects at inference,
    before the last answer exists. Rows are padded on the right, and never truncated.

    Args:
        processor: a `FrameRepeatProcessor`. A base processor gives the base frames only.
        chat_template_kwargs: template variables, such as `enable_thinking`. A column of this name overrides them.
        processor_kwargs: arguments of the processor's call, such as `fps` or `pad_to_multiple_of`.
    """

    def __init__(
        self,
        processor: ProcessorMixin,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.processor = ensure_frame_repeat_processor(processor, "none")
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.processor_kwargs = dict(processor_kwargs or {})
        if reserved_names := RESERVED_ARGUMENTS & {*self.chat_template_kwargs, *self.processor_kwargs}:
            raise ValueError(
                f"DataCollatorForVideoChat does not accept {min(reserved_names)!r}: it tokenizes and pads each batch, "
                "and never truncates. To shorten rows, set the processor's num_frames or context_length."
            )
        validate_names(self.processor_kwargs, get_base_argument_names(self.processor), "processor_kwargs")
        if self.processor.strategy.uses_attention_bias:
            raise ValueError(
                f"strategy='{self.processor.strategy}' biases attention, which a batch cannot pass to the model. "
                "Use a strategy that adds or repeats frames, such as 'auto'."
            )

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the model inputs and `labels`, which is -100 outside the assistant's turns."""
        rows = [ChatRow.from_dict(example) for example in examples]
        template_kwargs = self._get_template_kwargs(rows)
        delimiters = TurnDelimiters.from_processor(self.processor, template_kwargs)
        for row in rows:
            self._validate_answers(row, delimiters)
        batch = self._build_inputs(rows, template_kwargs)
        if not delimiters.closes_turns:
            self._append_token(batch, delimiters.end_token_id)
        labels = torch.full_like(batch["input_ids"], IGNORE_INDEX)
        for row_index, row in enumerate(rows):
            token_ids = batch["input_ids"][row_index, : batch["attention_mask"][row_index].sum()]
            for token_slice in self._find_target_slices(row, token_ids.tolist(), delimiters):
                labels[row_index, token_slice] = token_ids[token_slice]
        return {**batch, "labels": labels}

    def _get_template_kwargs(self, rows: Sequence[ChatRow]) -> dict[str, Any]:
        first, *others = (self.chat_template_kwargs | row.template_kwargs for row in rows)
        for row, template_kwargs in zip(rows[1:], others, strict=True):
            if template_kwargs != first:
                raise ValueError(
                    f"{row.name} differs from the first row of its batch in 'tools' or 'chat_template_kwargs'. Use "
                    "the same values in all rows, or a batch size of 1."
                )
        return first

    def _validate_answers(self, row: ChatRow, delimiters: TurnDelimiters) -> None:
        processor, messages = self.processor, row.conversation.messages
        terminator = processor.tokenizer.decode(delimiters.terminator).strip()
        reserved_texts = [terminator, processor.video_token, getattr(processor, "image_token", None)]
        for index in row.answer_indices:
            location = f"{row.name}: the assistant message at index {index}"
            if any(part.get("type") != "text" for part in messages[index].parts):
                raise ValueError(f"{location} must have only parts of type 'text'.")
            for text in filter(None, reserved_texts):
                if text in messages[index].turn.text:
                    raise ValueError(f"{location} contains {text!r}, which the chat template reserves. Remove it.")
            next_role = messages[index + 1].raw["role"] if index + 1 < len(messages) else "user"
            if not delimiters.closes_turns and next_role != "user":
                raise ValueError(
                    f"{location} is followed by role={next_role!r}. This chat template has no end-of-turn token, so "
                    "the next role must be 'user'."
                )

    def _build_inputs(self, rows: Sequence[ChatRow], template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        processor, planner = self.processor, self.processor.create_planner()
        # Planned without the last answer, whose length would otherwise change the token budget of the frames.
        plans = planner.plan_conversations([row.prompt for row in rows], self.processor_kwargs)
        # transformers' sanitizing would also split the special tokens in every answer of the batch.
        chats = [
            escape_conversation(row.conversation, find_untrusted_tokens(processor, row.conversation)) for row in rows
        ]
        kwargs = self.processor_kwargs | FIXED_PROCESSOR_KWARGS, {**template_kwargs, **FIXED_TEMPLATE_KWARGS}
        # A dict, because the plans' frames would be copied out of each DataLoader worker.
        return dict(
            planner.build_inputs(plans, lambda plans: process_conversations(processor, chats, True, plans, *kwargs))
        )

    def _append_token(self, batch: dict[str, Any], token_id: int) -> None:
        """Insert `token_id` before the padding of each row."""
        lengths = batch["attention_mask"].sum(dim=1, keepdim=True)
        missing_count = max(0, int(lengths.max()) + 1 - batch["input_ids"].shape[1])
        column_count = missing_count * (self.processor_kwargs.get("pad_to_multiple_of") or 1)
        for name in batch.keys() & TOKEN_INPUT_NAMES:
            value = self.processor.tokenizer.pad_token_id if name == "input_ids" else 0
            batch[name] = pad(batch[name], (0, column_count), value=value)
        batch["input_ids"].scatter_(1, lengths, token_id)
        batch["attention_mask"].scatter_(1, lengths, 1)

    def _find_target_slices(self, row: ChatRow, token_ids: list[int], delimiters: TurnDelimiters) -> list[slice]:
        slices = delimiters.find_answer_slices(token_ids)
        if len(slices) != len(row.answer_indices):
            raise ValueError(
                f"{row.name} has {len(row.answer_indices)} assistant messages, but its tokens contain the header "
                f"{self.processor.tokenizer.decode(delimiters.header)!r} {len(slices)} times. No message may contain "
                "this header, and the chat template must render it before each assistant message."
            )
        pairs = zip(row.answer_indices, slices, strict=True)
        return [token_slice for index, token_slice in pairs if index >= row.first_target_index]
