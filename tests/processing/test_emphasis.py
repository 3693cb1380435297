import copy
import math
import random
import statistics
import threading
import time

import pytest
import torch
import transformers
from helpers import (
    assert_same_inputs,
    build_base_inputs,
    build_conversation,
    build_ranking_scorer,
    create_aligned_frames,
    tokenize_chat,
)
from packaging.version import Version
from torch.overrides import TorchFunctionMode

from framerepeat_hf import FrameRepeatProcessor, VideoSession, emphasize, read_video
from framerepeat_hf.emphasis import THREAD_TIMEOUT_SECONDS
from framerepeat_hf.generation.attention import KeyBias, use_attention_bias
from framerepeat_hf.strategies.ranking import compute_soft_weights


@pytest.fixture
def processor(base_processor):
    return FrameRepeatProcessor.wrap(base_processor, build_ranking_scorer(2), num_repeats=1)


@torch.no_grad()
def compute_reference_logits(model, inputs, adapter, weights):
    """Return the logits of eager attention with the bias added to a full attention mask."""
    model, ids = copy.deepcopy(model), inputs["input_ids"][0]
    model.set_attn_implementation("eager")
    tokens = (ids == adapter.placeholder_id).nonzero()[:, 0]
    bias = torch.zeros(len(ids), len(ids))
    unit_size = adapter.frames_per_unit
    for unit, columns in enumerate(tokens.chunk(len(weights) // unit_size)):
        bias[tokens[-1] + 1 :, columns] = math.log(max(weights[unit * unit_size : (unit + 1) * unit_size]))
    for layer in model.get_decoder().layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"] + bias}),
                with_kwargs=True,
            )
    return model(**inputs).logits


@pytest.mark.requires_dense_attention
def test_emphasize_matches_reference_attention_mask(model, base_processor, processor):
    frames = create_aligned_frames(base_processor, 6)
    base_inputs = build_base_inputs(base_processor, frames)
    implementation = model.config.get_text_config()._attn_implementation
    unbiased_logits = model(**base_inputs).logits
    with emphasize(model, processor, build_conversation(read_video(frames)), strength=5) as inputs:
        logits = model(**inputs).logits
    assert_same_inputs(inputs, base_inputs)
    expected = compute_reference_logits(model, base_inputs, processor.adapter, [1, 1, 5, 1, 1, 1])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(logits, unbiased_logits, atol=1e-3)
    assert torch.equal(model(**base_inputs).logits, unbiased_logits)
    assert model.config.get_text_config()._attn_implementation == implementation


@pytest.mark.requires_dense_attention
def test_soft_emphasis_weights_attention_by_score(model, base_processor):
    frames, scores = create_aligned_frames(base_processor, 6), [0.1, 0.0, 0.9, 0.2, 0.9, 0.5]
    processor = FrameRepeatProcessor.wrap(base_processor, lambda *_: scores, num_repeats=1)
    powers = [math.exp(1.5 * score / statistics.stdev(scores)) for score in scores]
    weights = [1 + 15 * power / sum(powers) for power in powers]
    weights = [weight / statistics.mean(weights) for weight in weights]
    with emphasize(model, processor, build_conversation(read_video(frames), "Why?"), strength=16, soft=True) as inputs:
        logits = model(**inputs).logits
    torch.testing.assert_close(
        logits, compute_reference_logits(model, inputs, processor.adapter, weights), atol=1e-4, rtol=0
    )


def test_soft_weights_preserve_ranking_and_unit_mean():
    rng = random.Random(0)
    for _ in range(200):
        scores = torch.tensor(rng.choices([-math.inf, math.inf, 0.0, 1.0, rng.random(), -1e6], k=rng.randint(1, 9)))
        count = rng.randint(0, 4)
        weights = torch.tensor(compute_soft_weights(scores, count, 16))
        assert weights.min() > 0 and weights.mean() == pytest.approx(1)
        assert (weights[scores.argsort()].diff() >= -1e-6).all()
        assert compute_soft_weights(scores, count, 1) == [1] * len(scores)


@pytest.mark.requires_dense_attention
def test_unit_strength_and_zero_bias_match_unbiased_logits(model, base_processor, processor):
    frames = create_aligned_frames(base_processor, 6)
    expected = model(**build_base_inputs(base_processor, frames)).logits
    with emphasize(model, processor, build_conversation(read_video(frames)), strength=1) as inputs:
        assert torch.equal(model(**inputs).logits, expected)
    with use_attention_bias(model, KeyBias(torch.zeros(inputs["input_ids"].shape), [30], [0])):
        torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_batched_beam_and_session_outputs_match_single_generation(model, base_processor, processor):
    chats = [build_conversation(read_video(create_aligned_frames(base_processor, n, n)), "Why?" * n) for n in (4, 8)]
    settings = {"max_new_tokens": 4, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    settings["suppress_tokens"] = [base_processor.image_token_id, processor.adapter.placeholder_id]

    def generate_scores(messages, **kwargs):
        with emphasize(model, processor, messages, strength=9) as inputs:
            return torch.stack(model.generate(**inputs, **settings, **kwargs).scores, dim=1)

    single_scores = torch.cat([generate_scores(chat) for chat in chats])
    torch.testing.assert_close(generate_scores(chats), single_scores, atol=1e-4, rtol=0)
    if model.config.model_type == "qwen3_5" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("In this release, beam search on Qwen3.5 differs from single generation even without emphasis.")
    torch.testing.assert_close(
        generate_scores(chats, num_beams=2)[::2, 0].softmax(-1), single_scores[:, 0].softmax(-1), atol=1e-4, rtol=0
    )
    session = VideoSession(model, processor, read_video(create_aligned_frames(base_processor, 8, 8)))
    session.ask("Why?" * 8, strategy="emphasis@strength=2", max_new_tokens=4)
    completion = session.ask("Why?" * 8, strategy="emphasis@strength=9", max_new_tokens=4).reply
    assert completion == base_processor.decode(single_scores[1].argmax(-1), skip_special_tokens=True).strip()


def test_emphasize_allocates_no_quadratic_tensor(qwen):
    model, base_processor = qwen
    shapes = []

    class ShapeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            shapes.append(getattr(result, "shape", ()))
            return result

    processor = FrameRepeatProcessor.wrap(base_processor, "random")
    with emphasize(
        model, processor, build_conversation(read_video(create_aligned_frames(base_processor, 240)))
    ) as inputs:
        vision = model.model.get_video_features(inputs.pop("pixel_values_videos"), inputs["video_grid_thw"])
        with ShapeRecorder():
            model(**inputs, mm_encoder_outputs={"video": vision}, logits_to_keep=1)
    assert inputs["input_ids"].shape[1] > 720
    assert max(sum(side >= 720 for side in shape) for shape in shapes) == 1


def test_emphasize_rejects_nesting_and_restores_model_after_error(qwen):
    model, base_processor = qwen
    arguments = (
        model,
        FrameRepeatProcessor.wrap(base_processor, "random"),
        build_conversation(create_aligned_frames(base_processor)),
    )
    with pytest.raises(RuntimeError, match="already"), emphasize(*arguments), emphasize(*arguments):
        pass
    assert model.config.get_text_config()._attn_implementation == "sdpa"
    assert not vars(model).keys() & {"generate", "forward"}
    with pytest.raises(ValueError, match="strength"), emphasize(*arguments, strength=0):
        pass


@pytest.mark.requires_transformers_5_27
@pytest.mark.requires_dense_attention
def test_session_emphasis_reuses_cached_video_prefix(model, base_processor, processor, clip):
    session, prefilled_ids = VideoSession(model, processor, clip, num_frames=32), []
    session.ask("Who?", ["x", "y"], "emphasis:random", max_new_tokens=1)
    hook = model.model.register_forward_pre_hook(
        lambda _, args, kwargs: prefilled_ids.append(kwargs["input_ids"]), with_kwargs=True
    )
    answer = session.ask("Why?", ["x", "y"], "emphasis:random:1", max_new_tokens=1)
    hook.remove()
    assert not any((ids == processor.adapter.placeholder_id).any() for ids in prefilled_ids)
    assert len(answer.repeated_timestamps) == 1


@pytest.mark.requires_transformers_5_27
def test_session_completion_matches_generate(model, base_processor, processor, clip):
    inputs = tokenize_chat(processor, build_conversation(clip, nframes=6))
    expected = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answer = VideoSession(model, processor, clip, 6).ask("What happens?", max_new_tokens=5)
    assert answer.reply == base_processor.decode(expected, skip_special_tokens=True).strip()
    assert answer.repeated_timestamps == [4.0]


@pytest.mark.parametrize("is_bound_before_block", [False, True])
def test_emphasize_waits_for_generate_in_another_thread(qwen, is_bound_before_block):
    model, base_processor = qwen
    inputs = tokenize_chat(
        FrameRepeatProcessor.wrap(base_processor, "random"),
        build_conversation(create_aligned_frames(base_processor)),
        strategy="emphasis",
    )
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    with emphasize(model, inputs):
        expected = model.generate(**inputs, **settings).logits
    outputs = []
    delays = iter([3 * THREAD_TIMEOUT_SECONDS])
    settings["logits_processor"] = [lambda _, scores: time.sleep(next(delays, 0.02)) or scores]
    generate = model.generate
    with emphasize(model, inputs):
        generate = generate if is_bound_before_block else model.generate
        thread = threading.Thread(target=lambda: outputs.append(generate(**inputs, **settings)))
        thread.start()
    thread.join()
    assert torch.equal(torch.stack(outputs[0].logits), torch.stack(expected))


def test_emphasize_rejects_unsupported_inputs(qwen):
    model, base_processor = qwen
    processor, chat = (
        FrameRepeatProcessor.wrap(base_processor, "random"),
        build_conversation(create_aligned_frames(base_processor)),
    )
    with pytest.raises(ValueError, match="static"), emphasize(model, processor, chat) as inputs:
        model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="strategy='emphasis'"), emphasize(model, tokenize_chat(processor, chat)):
        pass
    with pytest.raises(TypeError, match="emphasis@strength=8"), emphasize(model, inputs, strength=8):
        pass
    chats = [chat, build_conversation(create_aligned_frames(base_processor, 2))]
    padded = tokenize_chat(
        processor, chats, strategy="emphasis", processor_kwargs={"padding": True, "padding_side": "right"}
    )
    with pytest.raises(ValueError, match="padding_side='left'"), emphasize(model, padded):
        pass
