"""All entry points produce the same plan, for every strategy."""

import copy
import pickle
import re
from dataclasses import dataclass

import pytest
import torch
from helpers import assert_same_inputs, build_conversation, render_prompt, tokenize_chat
from indexed_videos import draw_frame, read_indices, write_indexed_video
from PIL import Image
from tiny_models import build_tiny_processor
from transformers.video_utils import VideoMetadata

from framerepeat_hf import FrameRepeatProcessor, Strategy, VideoSession, emphasize, read_video, to_vllm_input
from framerepeat_hf.strategies import base as strategy_module
from framerepeat_hf.strategies.base import STRATEGIES

wrap = FrameRepeatProcessor.wrap
QUESTION, OPTIONS = "Where is the rocket?", ["on a pad", "in the sky"]
PROMPT = f"{QUESTION}\nA. on a pad\nB. in the sky\nAnswer with the option's letter from the given choices directly."
PLANNING_STRATEGIES = [
    pytest.param(name, marks=[pytest.mark.requires_dense_attention] if strategy_class.uses_attention_bias else [])
    for name, strategy_class in STRATEGIES.items()
    if not strategy_class.requires_generation
]


class TwoPeakScorer:
    """Scores frames by timestamp, with two peaks, and counts the scored frames."""

    def __init__(self):
        self.scored_count = 0

    def __call__(self, video, question):
        assert question == f"{QUESTION}\nA. on a pad\nB. in the sky"
        self.scored_count += len(video)
        return [2 / (1 + abs(time - 4.2)) + 1 / (1 + abs(time - 7.7)) for time in video.timestamps]


def get_plan_fields(plan):
    return plan.timestamps, plan.order, plan.added, plan.repeated, plan.emphasis, plan.reason, plan.scores.tolist()


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    return write_indexed_video(tmp_path_factory.mktemp("long") / "long.mp4", range(200), fps=2)


@pytest.fixture(scope="module")
def frame_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for index in range(24):
        Image.fromarray(draw_frame(index)).save(directory / f"{index}.png")
    return [str(directory / f"{index}.png") for index in range(24)]


def build_inputs_in_two_steps(processor, messages, return_metadata=True):
    images, videos, video_kwargs = processor.process_vision_info(messages, True, return_metadata)
    scored_count = processor.scorer.function.scored_count
    if return_metadata:
        videos, video_kwargs["video_metadata"] = map(list, zip(*videos, strict=True))
    inputs = processor(
        text=[render_prompt(processor, messages)], images=images, videos=videos, return_tensors="pt", **video_kwargs
    )
    assert processor.scorer.function.scored_count == scored_count
    return inputs


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("strategy", ["auto", "repeat"])
@pytest.mark.parametrize("input_type", ["path", "frame files", "decoded"])
def test_all_entry_points_produce_same_plan(model, base_processor, long_file, frame_files, input_type, strategy):
    video = {"path": long_file, "frame files": frame_files, "decoded": read_video(long_file, 12).frames}[input_type]
    processor = wrap(base_processor, TwoPeakScorer(), strategy=strategy)
    if input_type == "path":
        unconstrained_plan = processor.plan(video, PROMPT, "none")
        token_budget = (
            processor.adapter.count_tokens_for_frames(
                unconstrained_plan.budget, processor.adapter.get_plan_input_size(unconstrained_plan)
            )
            // 3
        )
        processor = wrap(processor, context_length=1024 + token_budget)
        assert processor.plan(video, PROMPT).budget < unconstrained_plan.budget
    messages = build_conversation(video, PROMPT)
    expected = tokenize_chat(processor, messages)
    fps_kwargs = {} if input_type == "path" else {"fps": 2}
    for inputs in (
        processor(text=render_prompt(processor, messages), videos=[video], return_tensors="pt", **fps_kwargs),
        build_inputs_in_two_steps(processor, messages),
        build_inputs_in_two_steps(processor, messages, return_metadata=False),
    ):
        assert_same_inputs(inputs, expected)
        assert get_plan_fields(inputs.plans[0]) == get_plan_fields(expected.plans[0])
    answer = VideoSession(model, processor, video).ask(QUESTION, OPTIONS, max_new_tokens=1)
    for plan in (answer.plan, processor.prepare(video, PROMPT)[1], processor.plan(video, PROMPT)):
        assert get_plan_fields(plan) == get_plan_fields(expected.plans[0])
    assert expected.plans[0].repeated or expected.plans[0].added
    if processor.adapter.supports_vllm:
        ((_, metadata),) = to_vllm_input(processor, messages)["multi_modal_data"]["video"]
        assert metadata["frames_indices"] == [
            expected.plans[0].video.indices[index] for index in expected.plans[0].video_order
        ]


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("strategy", PLANNING_STRATEGIES)
def test_model_inputs_match_plan_for_each_strategy(model, base_processor, clip, strategy):
    processor = wrap(base_processor, TwoPeakScorer(), num_frames=8)
    inputs = tokenize_chat(processor, build_conversation(clip, PROMPT), strategy=strategy)
    (plan,) = inputs.plans
    assert [index / 10 for index in read_indices(plan.video.frames)] == pytest.approx(plan.timestamps)
    assert plan.video_order == sorted(plan.video_order) and set(plan.order) == set(range(len(plan.video)))
    assert len(plan.order) - len(plan.added) <= 8 + Strategy.parse(strategy).count_extra_frames(8, processor.adapter)
    vision_tokens = int((inputs["input_ids"] == processor.adapter.placeholder_id).sum())
    tokens_per_unit = processor.adapter.count_unit_tokens(processor.adapter.get_plan_input_size(plan))
    frames = plan.video_order if processor.adapter.supports_mixed_inputs else plan.order
    assert vision_tokens == tokens_per_unit * -(-len(frames) // processor.adapter.frames_per_unit)
    assert plan.reason.endswith(".") and len(repr(plan)) < 200
    assert Strategy.parse(str(Strategy.parse(strategy))) == Strategy.parse(strategy)

    answer = VideoSession(model, processor, clip).ask(QUESTION, OPTIONS, strategy, max_new_tokens=1)
    if STRATEGIES[strategy].uses_attention_bias:
        assert plan.emphasis is None and not re.search("stress|emphasized", repr(plan))
        with emphasize(model, inputs):
            emphasized_logits = model(**inputs).logits
        with emphasize(model, processor, build_conversation(clip, PROMPT), strategy=strategy) as built_inputs:
            assert torch.equal(model(**built_inputs).logits, emphasized_logits)
        assert not torch.equal(model(**inputs).logits, emphasized_logits)
    assert get_plan_fields(answer.plan) == get_plan_fields(inputs.plans[0])


def test_strategy_subclass_is_registered_by_action(qwen, clip, monkeypatch):
    monkeypatch.setattr(strategy_module, "STRATEGIES", dict(STRATEGIES))

    @dataclass(frozen=True)
    class EndingStrategy(Strategy):
        action = "ending"

        def plan(self, request, query, scorer):
            return request.plan(request.read(list(request.span)[-request.budget :]), reason="The last frames.")

    inputs = tokenize_chat(wrap(qwen[1], strategy="ending@frames=4"), build_conversation(clip))
    assert inputs.plans[0].timestamps == pytest.approx([9.6, 9.7, 9.8, 9.9])


def test_plans_persist_across_input_copies_and_are_not_model_kwargs(qwen, clip, tmp_path):
    model, base_processor = qwen
    inputs = tokenize_chat(wrap(base_processor, TwoPeakScorer()), build_conversation(clip, PROMPT, nframes=4))
    assert set(inputs) == {
        *tokenize_chat(wrap(base_processor, strategy="none"), build_conversation(clip)),
        "pixel_values",
        "image_grid_thw",
    }
    for copied_inputs in (
        inputs.to("cpu"),
        pickle.loads(pickle.dumps(inputs)),
        copy.deepcopy(inputs),
        copy.copy(inputs),
    ):
        assert get_plan_fields(copied_inputs.plans[0]) == get_plan_fields(inputs.plans[0])
        assert model(**copied_inputs).logits.isfinite().all()
    assert tokenize_chat(wrap(base_processor), [{"role": "user", "content": "Hello"}]).plans == []
    for plan in (inputs.plans[0], wrap(base_processor).plan(clip, "Sum up the video for $5 or $\\frac.", "none")):
        assert plan.plot(tmp_path / "plan.png").axes and Image.open(tmp_path / "plan.png").width > 500
        assert plan._repr_png_().startswith(b"\x89PNG")


def test_copied_planned_frames_are_not_rescored(base_processor, clip):
    processor, messages = wrap(base_processor, TwoPeakScorer()), build_conversation(clip, PROMPT, nframes=8)
    expected = tokenize_chat(processor, messages)
    _, ((frames, metadata),) = processor.process_vision_info(messages, return_video_metadata=True)
    processor.scorer.function.scored_count = 0
    inputs = processor(
        text=render_prompt(processor, messages), videos=[(frames.numpy(), metadata)], return_tensors="pt"
    )
    assert_same_inputs(inputs, expected)
    assert processor.scorer.function.scored_count == 0 and inputs.plans[0].order == expected.plans[0].order
    with pytest.raises(ValueError, match="planned by process_vision_info"):
        processor(text=render_prompt(processor, messages), videos=[frames], strategy="repeat")


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_none_strategy_matches_base_processor_sampling(name, clip, long_file):
    base_processor = build_tiny_processor(name)
    for path in (clip, long_file):
        full_video = read_video(path, 1000)
        metadata = full_video.metadata() | {"frames_indices": None}
        text = render_prompt(base_processor, build_conversation(path))
        call_kwargs = {"do_sample_frames": True, "return_tensors": "pt"}
        expected = base_processor(text=text, videos=[[full_video.frames]], video_metadata=[metadata], **call_kwargs)
        inputs = tokenize_chat(wrap(base_processor, strategy="none"), build_conversation(path))
        sampled = base_processor.video_processor.sample_frames(VideoMetadata(**metadata))
        assert inputs.plans[0].video.indices == list(sampled)
        assert torch.equal(inputs["input_ids"], expected["input_ids"])
        assert {key: value.shape for key, value in inputs.items()} == {
            key: value.shape for key, value in expected.items()
        }
