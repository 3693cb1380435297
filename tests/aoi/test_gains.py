import copy
from dataclasses import replace

import pytest
import torch
from helpers import build_conversation, compute_reference_log_prob, create_aligned_frames

from framerepeat_hf import FrameRepeatProcessor, read_video, repeat_gains
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.generation import runner as runner_module
from framerepeat_hf.generation.prompt import build_user_turn
from framerepeat_hf.plan import Plan


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("count", [8, 5])
def test_exact_gains_match_separate_forward_passes(model, base_processor, count):
    frames, candidates = create_aligned_frames(base_processor, count), [3, 0, count - 1, 2]
    gains = repeat_gains(model, base_processor, build_conversation(read_video(frames)), "a cat", candidates)
    base = compute_reference_log_prob(model, base_processor, frames, range(count), "a cat")
    expected = [
        compute_reference_log_prob(model, base_processor, frames, sorted([*range(count), i]), "a cat") - base
        for i in candidates
    ]
    assert gains.abs().max() > 1e-2
    assert gains.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.requires_transformers_5_27
def test_pair_unit_repeats_both_frames(family, model, base_processor):
    frames = create_aligned_frames(base_processor, 6)
    gains = repeat_gains(
        model, base_processor, build_conversation(read_video(frames)), "B", [2, 3], repeat_unit="pair"
    )
    order = [0, 1, 2, 2, 3, 4, 5] if family == "smolvlm" else [0, 1, 2, 3, 2, 3, 4, 5]
    expected = compute_reference_log_prob(model, base_processor, frames, order, "B") - compute_reference_log_prob(
        model, base_processor, frames, range(6), "B"
    )
    assert gains[0].item() == pytest.approx(expected, abs=1e-4)


def register_token_counter(model):
    counter = {"tokens": 0}

    def count_tokens(module, args, kwargs):
        counter["tokens"] += kwargs["input_ids"].numel()

    return counter, model.model.register_forward_pre_hook(count_tokens, with_kwargs=True)


@pytest.mark.requires_transformers_5_27
def test_batched_questions_share_video_prefixes(model, base_processor):
    video = read_video(create_aligned_frames(base_processor))
    chats = [build_conversation(video, question) for question in ("Who?", "Why?", "When?")]
    counter, hook = register_token_counter(model)
    sequential = [repeat_gains(model, base_processor, chat, "A") for chat in chats]
    sequential_tokens, counter["tokens"] = counter["tokens"], 0
    batched = repeat_gains(model, base_processor, chats, ["A"] * 3)
    hook.remove()
    torch.testing.assert_close(batched, sequential, atol=1e-4, rtol=0)
    assert counter["tokens"] < 0.8 * sequential_tokens


@pytest.mark.requires_transformers_5_27
def test_gains_are_independent_of_prefill_chunk_size(model, base_processor, monkeypatch):
    chat = build_conversation(read_video(create_aligned_frames(base_processor, 6)))
    expected = repeat_gains(model, base_processor, chat, "B", [0, 4])
    monkeypatch.setattr(runner_module, "PREFILL_CHUNK_SIZE", 7)
    torch.testing.assert_close(repeat_gains(model, base_processor, chat, "B", [0, 4]), expected, atol=1e-4, rtol=0)


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_gradient_gains_equal_finite_differences(family, model, base_processor):
    video, step = read_video(create_aligned_frames(base_processor, 6)), 0.02
    gains = repeat_gains(
        model, base_processor, build_conversation(video), "a cat", method="gradient", repeat_unit="pair"
    )
    backbone = CachedModelRunner(model, base_processor)

    def compute_biased_log_prob(unit, bias):
        weights = [2.718281828**bias if i // backbone.adapter.frames_per_unit == unit else 1.0 for i in range(6)]
        prompt = backbone.prompt_builder.build_chat_prompt(
            [build_user_turn(replace(Plan.from_video(video), emphasis=weights), "What happens?")]
        )
        return backbone.compute_log_prob(prompt, backbone.prompt_builder.encode("a cat"))

    for frame in range(6):
        unit = frame // backbone.adapter.frames_per_unit
        slope = (compute_biased_log_prob(unit, step) - compute_biased_log_prob(unit, -step)) / (2 * step)
        assert gains[frame].item() == pytest.approx(slope * 0.6931, abs=3e-3)
    assert gains.abs().max() > 1e-2
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.requires_transformers_5_27
def test_repeat_gains_rejects_prompt_exceeding_context_length(qwen):
    model = copy.deepcopy(qwen[0])
    model.config.text_config.max_position_embeddings = 50
    with pytest.raises(ValueError, match="context length of 50.*num_frames"):
        repeat_gains(model, qwen[1], build_conversation(create_aligned_frames(qwen[1])), "A")


@pytest.mark.requires_transformers_5_27
def test_repeat_gains_ignores_processor_strategy(qwen, clip):
    model, base_processor = qwen
    chat = build_conversation(clip, nframes=4)
    wrapped = FrameRepeatProcessor.wrap(base_processor, "random", num_repeats=2)
    assert torch.equal(repeat_gains(model, wrapped, chat, "A"), repeat_gains(model, base_processor, chat, "A"))


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_bfloat16_model_returns_float32_gains_correlated_with_reference(qwen, method):
    model, base_processor = qwen
    chat = build_conversation(read_video(create_aligned_frames(base_processor)))
    bfloat16_gains = repeat_gains(copy.deepcopy(model).bfloat16(), base_processor, chat, "a cat", method=method)
    assert bfloat16_gains.dtype == torch.float32
    assert (
        torch.corrcoef(
            torch.stack([bfloat16_gains, repeat_gains(model, base_processor, chat, "a cat", method=method)])
        )[0, 1]
        > 0.9
    )


@pytest.mark.requires_transformers_5_27
def test_gains_are_unchanged_by_offloading(qwen, model_directory, tmp_path):
    from transformers import AutoModelForImageTextToText

    model, base_processor = qwen
    device_map = {"model": "disk", "lm_head": "disk"}
    offloaded = AutoModelForImageTextToText.from_pretrained(
        model_directory, device_map=device_map, offload_folder=tmp_path
    )
    chat = build_conversation(read_video(create_aligned_frames(base_processor, 4)))
    for method in ("exact", "gradient"):
        expected = repeat_gains(model, base_processor, chat, "A", method=method)
        torch.testing.assert_close(repeat_gains(offloaded, base_processor, chat, "A", method=method), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_cuda_gains_match_cpu_gains(model, base_processor, method):
    chat = build_conversation(read_video(create_aligned_frames(base_processor)))
    cuda_gains = repeat_gains(copy.deepcopy(model).cuda(), base_processor, chat, "a cat", method=method)
    torch.testing.assert_close(
        cuda_gains, repeat_gains(model, base_processor, chat, "a cat", method=method), atol=2e-2, rtol=0
    )


@pytest.mark.requires_transformers_5_27
def test_cuda_gradient_gains_require_minimum_torch_version(monkeypatch):
    runner_module.check_gradient_support(torch.device("cuda"))
    monkeypatch.setattr(runner_module, "MIN_TORCH_FOR_CUDA_GRADIENTS", "99.0")
    runner_module.check_gradient_support(torch.device("cpu"))
    with pytest.raises(RuntimeError, match="require torch>=99.0.*gain_method='exact'"):
        runner_module.check_gradient_support(torch.device("cuda"))


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": [8]}, "candidates .* got 8"),
        ({"method": "fast"}, "'fast'"),
        ({"answer": ""}, "non-empty answer"),
    ],
)
def test_repeat_gains_rejects_invalid_arguments(qwen, arguments, message):
    chat = build_conversation(read_video(create_aligned_frames(qwen[1])))
    with pytest.raises(ValueError, match=message):
        repeat_gains(*qwen, chat, **{"answer": "A"} | arguments)
