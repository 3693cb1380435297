"""Locating assistant turns in token ids. Few video models' chat templates have `{% generation %}` markers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers import ProcessorMixin

from ..models.base_processor import unwrap_processor
from ..models.escaping import get_special_tokens
from ..models.messages import build_text_part
from ..utils.generic import count_common_prefix

# A private-use character, which marks the content when the chat template is rendered to find its delimiters.
_CONTENT_MARKER = "\U000f0012"


@dataclass(frozen=True)
class TurnDelimiters:
    """The token ids that a chat template renders around an assistant turn.

    Attributes:
        header: precedes every assistant turn, and includes the end of the previous turn.
        generation_prompt: `header` and any tokens that the template prefills, such as `<think>`.
        terminator: follows an assistant turn. It is one special token, or else the text before a user turn.
        end_token_id: the token that ends generation.
        closes_turns: whether the template renders `end_token_id` after the last turn. GLM-4V's does not.
    """

    header: list[int]
    generation_prompt: list[int]
    terminator: list[int]
    end_token_id: int
    closes_turns: bool

    @classmethod
    def from_processor(cls, processor: ProcessorMixin, template_kwargs: Mapping[str, Any]) -> Self:
        tokenizer = processor.tokenizer

        def render_delimiters(*roles: str) -> list[str]:
            chat = [{"role": role, "content": [build_text_part(_CONTENT_MARKER)]} for role in roles]
            kwargs = {**template_kwargs, "tokenize": False, "add_generation_prompt": roles[-1] == "user"}
            return unwrap_processor(processor).apply_chat_template(chat, **kwargs).split(_CONTENT_MARKER)[1:]

        def encode_delimiter(text: str) -> list[int]:
            # After a word, as in a conversation: SentencePiece prepends a space to the start of a text.
            word_length = len(tokenizer.encode("x", add_special_tokens=False))
            return tokenizer.encode(f"x{text}", add_special_tokens=False)[word_length:]

        def strip_trailing_whitespace(token_ids: list[int]) -> list[int]:
            # Whitespace can merge with the first token of the content.
            while token_ids and not tokenizer.decode(token_ids[-1:]).strip():
                token_ids = token_ids[:-1]
            return token_ids

        delimiters = render_delimiters("user", "assistant", "user")
        before_answer, after_answer, generation_prompt = map(encode_delimiter, delimiters)
        after_last_answer = encode_delimiter(render_delimiters("user", "assistant")[-1])
        header = strip_trailing_whitespace(before_answer[: count_common_prefix(before_answer, generation_prompt)])
        special_ids = set(tokenizer.convert_tokens_to_ids(list(get_special_tokens(processor))))
        end_token_ids = [token_id for token_id in after_answer if token_id in special_ids][:1]
        terminator = end_token_ids or strip_trailing_whitespace(after_answer)
        end_token_id = end_token_ids[0] if end_token_ids else tokenizer.eos_token_id
        if not header or not terminator or end_token_id is None:
            raise ValueError(
                "processor.chat_template must delimit assistant turns and support add_generation_prompt, but it "
                f"renders {delimiters} after a user, an assistant and a user message."
            )
        return cls(header, generation_prompt, terminator, end_token_id, end_token_id in after_last_answer)

    def find_answer_slices(self, token_ids: list[int]) -> list[slice]:
        """Return the tokens that the model would generate in each assistant turn, including `end_token_id`."""
        slices = []
        header_index = _find_subsequence(token_ids, self.header, 0)
        while header_index < len(token_ids):
            start = header_index + count_common_prefix(token_ids[header_index:], self.generation_prompt)
            stop = _find_subsequence(token_ids, self.terminator, start) + (self.terminator == [self.end_token_id])
            slices.append(slice(start, min(stop, len(token_ids))))
            header_index = _find_subsequence(token_ids, self.header, start)
        return slices


def _find_subsequence(token_ids: list[int], pattern: list[int], start: int) -> int:
    """Return the first index of `pattern` at or after `start`, or `len(token_ids)` if there is none."""
    indices = range(start, len(token_ids))
    return next((index for index in indices if token_ids[index : index + len(pattern)] == pattern), len(token_ids))
