"""Inserting appended frames into a conversation or a rendered prompt, each group before its question."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..plan import AppendedFrames, Plan
from .adapter import ModelAdapter
from .base_processor import unwrap_processor
from .messages import Conversation, ParsedConversation, Part, is_video
from .template_parser import Turn, find_later_user_turns, render_placeholder


@dataclass
class ExpandedInput[Content]:
    """A conversation or a prompt that includes its appended frames.

    Attributes:
        plans: each video's plan and each `AppendedFrames`, in the order of their tokens.
        video_plans: the elements of `plans` that have a video placeholder.
        images: for a prompt, all images in the order of their placeholders.
    """

    content: Content
    plans: list[Plan] = field(default_factory=list)
    video_plans: list[Plan] = field(default_factory=list)
    images: list[object] = field(default_factory=list)

    def add_video(self, plan: Plan) -> None:
        self.plans.append(plan)
        self.video_plans.append(plan)

    def add_appended_frames(self, frames: AppendedFrames, parts: Sequence[Part]) -> None:
        self.plans.append(frames)
        self.video_plans += [frames] * sum(map(is_video, parts))


def _group_frames_by_turn(turns: Sequence[Turn], plans: Sequence[Plan]) -> dict[int, list[AppendedFrames]]:
    """Return the frames to insert at the start of each turn, by turn index."""
    frames_by_turn = defaultdict(list)
    video_turn_indices = [turn_index for turn_index, turn in enumerate(turns) for _ in range(turn.video_count)]
    for turn_index, plan in zip(video_turn_indices, plans, strict=True):
        later_turn_indices = find_later_user_turns(turns, turn_index)
        for frames in plan.appended:
            if frames.turn_offset > len(later_turn_indices):
                raise ValueError(
                    f"Expected {frames.turn_offset} user turns after the video, got {len(later_turn_indices)}. "
                    "Pass the same messages to apply_chat_template and process_vision_info."
                )
            if frames.turn_offset:
                frames_by_turn[later_turn_indices[frames.turn_offset - 1]].append(frames)
    return frames_by_turn


def _get_frames_after_video(plan: Plan) -> list[AppendedFrames]:
    return [frames for frames in plan.appended if frames.turn_offset == 0]


def insert_frames_into_messages(
    adapter: ModelAdapter,
    messages: Conversation | ParsedConversation,
    plans: Sequence[Plan],
    build_parts: Callable[[AppendedFrames], Sequence[Part]] | None = None,
) -> ExpandedInput[ParsedConversation]:
    """Return `messages` with the appended frames of `plans`. `build_parts` overrides the adapter's format."""
    conversation = ParsedConversation.from_messages(messages)
    frames_by_turn, remaining_plans = _group_frames_by_turn(conversation.turns, plans), iter(plans)
    expanded = ExpandedInput(ParsedConversation([]))

    def iterate_parts(frame_groups: Sequence[AppendedFrames]) -> Iterator[Part]:
        for frames in frame_groups:
            parts = (build_parts or adapter.build_appended_parts)(frames)
            expanded.add_appended_frames(frames, parts)
            yield from parts

    for turn_index, message in enumerate(conversation.messages):
        parts = list(iterate_parts(frames_by_turn[turn_index]))
        for part in message.parts:
            parts.append(part)
            if is_video(part):
                expanded.add_video(plan := next(remaining_plans))
                parts += iterate_parts(_get_frames_after_video(plan))
        has_new_parts = len(parts) > len(message.parts)
        expanded.content.messages.append(message.replace_content(parts) if has_new_parts else message)
    return expanded


def insert_frames_into_prompt(
    adapter: ModelAdapter, prompt: str, plans: Sequence[Plan], user_images: Iterator[object]
) -> ExpandedInput[str]:
    """Return `prompt` with the appended frames of `plans`. Its image placeholders consume `user_images`."""
    processor, turns = unwrap_processor(adapter.processor), adapter.parse_turns(prompt)
    video_suffix = render_placeholder(processor, "video").partition(processor.video_token)[2]
    image_placeholder = render_placeholder(processor, "image")
    # Each entry is a character offset, and the video that ends there or the frames to insert there.
    entries: list[tuple[int, Plan]] = []
    video_matches = re.finditer(f"{re.escape(processor.video_token)}(?:{re.escape(video_suffix)})?", prompt)
    for match, plan in zip(video_matches, plans, strict=True):
        entries += [(match.end(), entry) for entry in (plan, *_get_frames_after_video(plan))]
    for turn_index, frame_groups in _group_frames_by_turn(turns, plans).items():
        entries += [(turns[turn_index].offset, frames) for frames in frame_groups]

    expanded, start = ExpandedInput(""), 0

    def copy_text(end: int) -> None:
        expanded.content += prompt[start:end]
        for _ in range(prompt.count(processor.image_token, start, end)):
            if (image := next(user_images, None)) is None:
                raise ValueError(f"text has more {processor.image_token} placeholders than images has entries.")
            expanded.images.append(image)

    for offset, entry in sorted(entries, key=lambda entry: entry[0]):
        copy_text(offset)
        start = offset
        if not isinstance(entry, AppendedFrames):
            expanded.add_video(entry)
            continue
        parts = adapter.build_appended_parts(entry)
        expanded.add_appended_frames(entry, parts)
        placeholders = {"image": image_placeholder, "video": processor.video_token}
        expanded.content += "".join(placeholders.get(part["type"]) or part["text"] for part in parts)
        expanded.images += [part["image"] for part in parts if part["type"] == "image"]
    copy_text(len(prompt))
    return expanded
