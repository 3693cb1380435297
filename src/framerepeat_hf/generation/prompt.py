"""Prompts as token ids with video plans, built with the model's processor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import ProcessorMixin

from ..answers.reasoning import THINK_OPEN_TAG
from ..models import get_model_adapter
from ..models.appended_frames import insert_frames_into_messages
from ..models.base_processor import unwrap_processor
from ..models.messages import Conversation, Message, get_message_parts, get_video_parts, insert_video_placeholders
from ..models.processor_proxy import create_planned_processor
from ..plan import Plan


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids, and the plans that provide the frames for their vision placeholders."""

    ids: tuple[int, ...]
    plans: tuple[Plan, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Prompt | Iterable[int]") -> "Prompt":
        if isinstance(other, Prompt):
            return Prompt(self.ids + other.ids, self.plans + other.plans)
        return Prompt(self.ids + tuple(other), self.plans)


def build_user_turn(*parts: Plan | str) -> Message:
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "video", "video": part} for part in parts
    ]
    return {"role": "user", "content": content}


class PromptBuilder:
    """Applies the chat template and tokenizes the result, without preprocessing pixels."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.adapter = get_model_adapter(processor)
        self.tokenizer = processor.tokenizer
        self._processor = unwrap_processor(processor)
        self.end_of_turn_id = self.tokenizer.convert_tokens_to_ids(self.adapter.end_of_turn)
        self._special_tokens = self.tokenizer.all_special_tokens

    def encode(self, text: str) -> list[int]:
        """Tokenize `text`, and treat any special token in it as ordinary text."""
        # `split_special_tokens=True` mutates the shared tokenizer, so it is passed only when needed.
        has_special_token = any(token in text for token in self._special_tokens)
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=has_special_token)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def build_chat_prompt(self, messages: Conversation, think: bool | None = None) -> Prompt:
        """Tokenize `messages`, whose videos must be `Plan` objects, and add the generation prompt."""
        for part in get_message_parts(messages):
            if part["type"] not in ("text", "video"):
                raise ValueError(f"messages may contain only 'text' and 'video' parts, got type={part['type']!r}.")
        sets_thinking = think is not None and "enable_thinking" in str(self._processor.chat_template)
        plans = [part["video"] for part in get_video_parts(messages)]
        expanded = insert_frames_into_messages(self.adapter, messages, plans)
        planned_processor = create_planned_processor(self._processor, expanded.video_plans, with_pixels=False)
        ids = planned_processor.apply_chat_template(
            insert_video_placeholders(self._processor, expanded.content),
            add_generation_prompt=True,
            tokenize=True,
            sanitize_control_tokens=True,
            processor_kwargs={"do_sample_frames": False},
            **({"enable_thinking": think} if sets_thinking else {}),
        )[0]
        return Prompt(tuple(map(int, ids)), tuple(expanded.plans))

    def has_open_reasoning(self, prompt: Prompt) -> bool:
        suffix = self.tokenizer.decode(prompt.ids[-2 * len(THINK_OPEN_TAG) :])
        return suffix.rstrip().endswith(THINK_OPEN_TAG.rstrip())

    @cached_property
    def is_thinking_template(self) -> bool:
        """Whether the generation prompt opens a reasoning block, as those of thinking models do."""
        return self.has_open_reasoning(self.build_chat_prompt([build_user_turn(".")], think=True))

    def build_question_prompt(self, plans: Plan | Sequence[Plan], text: str, has_options: bool) -> Prompt:
        videos = [plans] if isinstance(plans, Plan) else plans
        return self.build_direct_prompt([build_user_turn(*videos, text)], has_options)

    def build_direct_prompt(self, messages: Conversation, has_options: bool) -> Prompt:
        """Return a prompt whose next tokens are the answer. A reasoning block that the template opens is closed."""
        prompt = self.build_chat_prompt(messages, think=False)
        if self.has_open_reasoning(prompt):
            prompt += self.encode("\n</think>\n\n")
        return prompt + self.encode(self.adapter.answer_prefix) if has_options else prompt

    def encode_answer(self, text: str) -> list[int]:
        """Tokenize `text` as the continuation of a direct prompt."""
        return self.encode(f" {text}" if self.adapter.answer_prefix else text)

    def encode_answer_alternatives(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the common token prefix of the answers `texts`, and the next token of each."""
        answers = [self.encode_answer(text) for text in texts]
        prefix_length = next(i for i, tokens in enumerate(zip(*answers, strict=False)) if len(set(tokens)) > 1)
        return answers[0][:prefix_length], [answer[prefix_length] for answer in answers]

    def build_next_turn(self, *parts: Plan | str) -> Prompt:
        """Return the tokens after a completion: the end-of-turn token, a user turn and the generation prompt."""
        assistant_turn = {"role": "assistant", "content": [{"type": "text", "text": "."}]}
        prompt = self.build_chat_prompt([build_user_turn("."), assistant_turn, build_user_turn(*parts)], think=True)
        end_indices = [index for index, token_id in enumerate(prompt.ids) if token_id == self.end_of_turn_id]
        return Prompt(prompt.ids[end_indices[-2] :], prompt.plans)
