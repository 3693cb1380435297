"""Placement of each question's added frames in the context and in a plan that keeps every base frame."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import torch

from ..plan import AppendedFrames, Plan
from ..video import Video, resize_frames
from .conversation import QuestionTurn
from .request import VideoRequest
from .token_budget import MIN_ADDED_FRAMES, count_added_frame_tokens

PLACEMENTS = AFTER, IN_PLACE = "after", "in-place"
# The instruction is conditional, since a count or a duration requires the whole video.
INSTRUCTION = "Answer from these last frames if you can."
TEXT_TOKENS_PER_ADDITION = 32  # the heading and the instruction


@dataclass(frozen=True)
class AddedFrames:
    """The frames that one question adds, as indices into the source."""

    question: QuestionTurn
    frame_indices: list[int]
    placement: str


def fit_added_frames(
    request: VideoRequest, earlier: list[AddedFrames], latest: AddedFrames, k: int | None
) -> list[AddedFrames]:
    """Truncate `latest` to the context and sort it. Evict the oldest of `earlier` while too few frames would fit."""
    input_size = request.input_size

    def count_frame_tokens(addition: AddedFrames) -> int:
        appended_size = request.added_frame_size if addition.placement == AFTER and request.can_append else None
        return count_added_frame_tokens(request.adapter, input_size, appended_size)

    def count_free_tokens(additions: list[AddedFrames]) -> int:
        costs = [len(added.frame_indices) * count_frame_tokens(added) for added in additions if added.frame_indices]
        return request.spare_tokens - sum(costs) - TEXT_TOKENS_PER_ADDITION * len(costs)

    frame_tokens, frame_count = max(1, count_frame_tokens(latest)), len(latest.frame_indices)
    if request.max_tokens is not None:
        frame_count = min(frame_count, max(0, request.max_tokens - request.base_tokens) // frame_tokens)
    required_tokens = frame_tokens * (frame_count if k else min(frame_count, MIN_ADDED_FRAMES))
    while earlier and count_free_tokens(earlier) < required_tokens:
        earlier = earlier[1:]
    frame_count = min(frame_count, count_free_tokens(earlier) // frame_tokens)
    if k and frame_count < len(latest.frame_indices):
        raise ValueError(
            f"{request.source.name}: k={k} exceeds the {frame_count} added frames that fit in the context. "
            "Reduce k, nframes or max_pixels."
        )
    return [*earlier, replace(latest, frame_indices=sorted(latest.frame_indices[:frame_count]))]


def build_plan(request: VideoRequest, additions: Sequence[AddedFrames]) -> tuple[Plan, list[int]]:
    """Return the plan, with zero scores and no reason, and the source index of each of its frames."""
    added_indices = {frame_index for addition in additions for frame_index in addition.frame_indices}
    if not added_indices:
        return request.plan(), request.base_indices
    new_indices = sorted(added_indices.difference(request.base_indices))
    unsorted_indices = request.base_indices + new_indices
    time_order = sorted(range(len(unsorted_indices)), key=unsorted_indices.__getitem__)
    frame_indices = sorted(unsorted_indices)
    plan = request.plan(_merge_videos(request.video, request.read(new_indices), time_order) if new_indices else None)
    base = [plan_index for plan_index, index in enumerate(time_order) if index < request.budget]

    inserted, appended_order, appended = [], [], []
    for addition in additions:
        added = [frame_indices.index(frame_index) for frame_index in addition.frame_indices]
        if addition.placement == IN_PLACE:
            inserted += added
        elif added:
            appended_order += added
            appended.append(_build_appended_frames(request, plan, added, addition))
    order = _insert_units(base, inserted, plan.timestamps, request.adapter.frames_per_unit) + appended_order
    repeated = sorted({*base} & {*inserted, *appended_order})
    plan = replace(plan, order=order, base=base, added=added, repeated=repeated, appended=tuple(appended))
    return plan, frame_indices


def _merge_videos(base: Video, new: Video, time_order: list[int]) -> Video:
    frames = [*base.frames, *new.frames]
    indices = base.indices + new.indices
    timestamps = base.timestamps + new.timestamps
    return replace(
        base,
        frames=torch.stack([frames[index] for index in time_order]),
        indices=[indices[index] for index in time_order],
        timestamps=[timestamps[index] for index in time_order],
    )


def _build_appended_frames(request: VideoRequest, plan: Plan, added: list[int], frames: AddedFrames) -> AppendedFrames:
    size, question = request.added_frame_size, frames.question
    video = plan.video.take(added) if size == request.size else request.read(frames.frame_indices, size)
    video_label = f" of video {question.video_number}" if question.video_number else ""
    return replace(
        AppendedFrames.from_video(video, plan.processor_kwargs),
        pixels=None if plan.pixels is None else resize_frames(plan.pixels[added].float(), size),
        turn_offset=question.turn_offset,
        heading=f"The frames{video_label} most relevant to the question:",
        instruction=INSTRUCTION,
    )


def _insert_units(base: list[int], inserted: list[int], timestamps: list[float], unit_size: int) -> list[int]:
    """Return `base` with a whole unit of each inserted frame between two units, so that no base unit changes."""
    units = list(batched(base, unit_size))
    unit_times = torch.tensor([sum(timestamps[index] for index in unit) / len(unit) for unit in units])
    before_unit: defaultdict[int, list[int]] = defaultdict(list)
    for plan_index in sorted(inserted):
        before_unit[int((unit_times <= timestamps[plan_index]).sum())] += [plan_index] * unit_size
    order = [plan_index for unit_index, unit in enumerate(units) for plan_index in (*before_unit[unit_index], *unit)]
    if trailing := before_unit[len(units)]:
        order += base[-1:] * (-len(base) % unit_size) + trailing
    return order
