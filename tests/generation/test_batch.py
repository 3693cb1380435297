"""Batched decoding, compared with `model.generate` and with sequential decoding."""

import copy

import pytest
import torch
from generation_helpers import build_prompt, generate_reference_ids, record_input_shapes
from helpers import build_base_inputs, build_ranking_scorer, create_aligned_frames
from tiny_models import build_tiny_model

from framerepeat_hf import FrameRepeatProcessor, Question, Revisor, VideoSession
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.generation import batch as batch_module
from framerepeat_hf.generation.decoding import GenerationRequest, TokenSampler
from framerepeat_hf.strategies import Strategy
from framerepeat_hf.video.sampling_config import SamplingConfig

DEVICES = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def assert_batch_matches_generate(model, base_processor):
    backbone, frames = CachedModelRunner(model, base_processor), create_aligned_frames(base_processor)
    sampler = TokenSampler(backbone)
    cases = [(frames, "Why?", 7), (frames[:4], "Why?", 3), (frames, "Why not?", 5), (frames, "Why?", 1)]
    cases += [(frames.flip(0), "Who is it?", 6), (frames[2:], "Where?", 4)]
    shapes, hook = record_input_shapes(model)
    completions = TokenSampler.generate_completions(
        [GenerationRequest(sampler, build_prompt(backbone, *case[:2]), case[2]) for case in cases]
    )
    hook.remove()
    for completion, (case_frames, question, count) in zip(completions, cases, strict=True):
        assert completion.ids == generate_reference_ids(
            model, build_base_inputs(base_processor, case_frames, question=question).to(model.device), sampler, count
        )
    return [rows for rows, _ in shapes]


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_batch_with_different_prompt_lengths_matches_generate(model, base_processor):
    assert max(assert_batch_matches_generate(model, base_processor)) > 1


@pytest.mark.parametrize(
    "device",
    [
        pytest.param(name, marks=pytest.mark.skipif(not found, reason=f"needs {name}"))
        for name, found in DEVICES.items()
    ],
)
def test_batch_matches_generate_on_accelerator(model, base_processor, device):
    device_model = copy.deepcopy(model).to(device)
    assert_batch_matches_generate(device_model, base_processor)
    backbone = CachedModelRunner(device_model, base_processor)
    prompt = build_prompt(backbone, create_aligned_frames(base_processor))
    first, second = (
        [completion.ids for completion in TokenSampler(backbone, 1.0, 0).sample_completions(prompt, 3, 4)]
        for _ in range(2)
    )
    assert first == second


@pytest.mark.requires_transformers_5_27
def test_batch_output_is_unchanged_by_offloading(qwen, model_directory, tmp_path):
    device_map = {"model": "disk", "lm_head": "disk"}
    offloaded = type(qwen[0]).from_pretrained(model_directory, device_map=device_map, offload_folder=tmp_path)
    backbones = CachedModelRunner(offloaded, qwen[1]), CachedModelRunner(*qwen)
    prompt = build_prompt(backbones[0], create_aligned_frames(qwen[1], 4))
    actual, expected = (TokenSampler(backbone, 1.0, 0).sample_completions(prompt, 2, 3) for backbone in backbones)
    assert [completion.ids for completion in actual] == [completion.ids for completion in expected]


@pytest.mark.requires_transformers_5_27
def test_batch_size_is_one_with_sliding_attention(qwen):
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    model = build_tiny_model("qwen2_5_vl", qwen[1], text_overrides=sliding)
    assert set(assert_batch_matches_generate(model, qwen[1])) == {1}


@pytest.mark.requires_transformers_5_27
def test_batch_matches_generate_with_onednn_linear(family, base_processor):
    assert_batch_matches_generate(
        build_tiny_model(family, base_processor, width=256, text_overrides={"initializer_range": 0.05}), base_processor
    )


@pytest.mark.requires_transformers_5_27
def test_batch_splits_when_capacity_is_exceeded(qwen, monkeypatch):
    backbone = CachedModelRunner(*qwen)
    prompt = build_prompt(backbone, create_aligned_frames(qwen[1]))
    expected = [
        sampler.generate_completion(prompt, 12).ids for sampler in TokenSampler(backbone, 1.0, 0).spawn_samplers(4)
    ]
    monkeypatch.setattr(batch_module, "MAX_EXTRA_BYTES", 16 * 256)  # 16 tokens' keys and values
    shapes, hook = record_input_shapes(qwen[0])
    assert [
        completion.ids for completion in TokenSampler(backbone, 1.0, 0).sample_completions(prompt, 4, 12)
    ] == expected
    hook.remove()
    assert {1, 4} < {rows for rows, _ in shapes}


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_batch_applies_emphasis_per_row(model, base_processor):
    backbone, frames = CachedModelRunner(model, base_processor), create_aligned_frames(base_processor, 4)
    prompts = [build_prompt(backbone, frames, emphasis=weights) for weights in ([50, 1, 1, 1], [1, 1, 1, 50], None)]
    sequential = [TokenSampler(backbone).generate_completion(prompt, 6).ids for prompt in prompts]
    requests = [GenerationRequest(TokenSampler(backbone), prompt, 6) for prompt in prompts]
    assert [completion.ids for completion in TokenSampler.generate_completions(requests)] == sequential
    assert len(set(map(tuple, sequential))) > 1


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_batched_rollouts_match_sequential_rollouts(model, base_processor, clip):
    revisor = Revisor(
        model, base_processor, max_trace_tokens=6, sparse_frames=2, dense_frames=2, draw_timestamps=False
    )
    frames, question = revisor.open_video(clip, SamplingConfig()), Question(clip, "What?", ["a fall", "a jump"])
    shapes, hook = record_input_shapes(model)
    batched = revisor.generate_rollouts(frames, question, TokenSampler(revisor.backbone, 1.0, 0).spawn_samplers(4))
    hook.remove()
    sequential = [
        revisor.generate_rollouts(frames, question, [sampler])[0]
        for sampler in TokenSampler(revisor.backbone, 1.0, 0).spawn_samplers(4)
    ]
    assert [result.transcript.prompt.ids for result in batched] == [
        result.transcript.prompt.ids for result in sequential
    ]
    assert len({result.transcript.prompt.ids for result in batched}) == 4 and max(shapes)[0] == 4
    if not revisor.backbone.prefix_cache.is_recurrent:
        # Only the constrained interval is prefilled twice.
        lengths = [len(result.transcript.generated) for result in batched]
        first_prompt_length = len(batched[0].transcript.prompt) - lengths[0]
        assert sum(shape.numel() for shape in shapes) <= first_prompt_length + sum(lengths) + 4 * len(
            "<time_interval>[0, 10]"
        )


@pytest.mark.requires_transformers_5_27
def test_batched_questions_match_sequential_questions(qwen, clip):
    processor = FrameRepeatProcessor.wrap(qwen[1], build_ranking_scorer(1, 2))
    names = ["none", "revisor", "repeat", "emphasis", "reflect"]
    jobs = [(Question("", text, ["x", "y"], "B"), Strategy.parse(name)) for text in ("Who?", "Why?") for name in names]
    batched = VideoSession(qwen[0], processor, clip, 4).ask_many(jobs, max_new_tokens=4)
    session = VideoSession(qwen[0], processor, clip, 4)
    sequential = [session.ask_many([job], max_new_tokens=4)[0] for job in jobs]
    assert [answer.reply for answer in batched] == [answer.reply for answer in sequential]
    assert [answer.log_prob for answer in batched] == pytest.approx(
        [answer.log_prob for answer in sequential], abs=1e-4
    )
    assert max(answer.new_tokens for answer in batched) <= 8


@pytest.mark.requires_transformers_5_27
def test_batched_answer_seconds_include_shared_computation(qwen, clip, monkeypatch):
    """`perf_counter` is replaced by a counter that only the hooks advance, so the result is deterministic."""
    model, now = copy.deepcopy(qwen[0]), [0.0]

    def advance_clock(amount):
        now[0] += amount

    def score_frames(video, question):
        advance_clock(1e6)
        return range(len(video))

    model.model.visual.register_forward_hook(lambda *_: advance_clock(1e4))
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: advance_clock(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    processor = FrameRepeatProcessor.wrap(qwen[1], score_frames)
    jobs = [(Question("", "Who?"), Strategy.parse(name)) for name in ("none", "repeat", "emphasis")]
    batched = VideoSession(model, processor, clip, 4).ask_many(jobs, max_new_tokens=3)
    for job, answer in zip(jobs, batched, strict=True):
        before = now[0]
        VideoSession(model, processor, clip, 4).ask_many([job], max_new_tokens=3)
        assert answer.seconds == pytest.approx(now[0] - before, abs=1e-3)
