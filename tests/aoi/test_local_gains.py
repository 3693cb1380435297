import copy

import pytest
import torch
from helpers import build_base_inputs, build_conversation, create_aligned_frames

from framerepeat_hf import FrameRepeatTrainingArguments, Question, read_video, repeat_gains
from framerepeat_hf.aoi import local_gains
from framerepeat_hf.aoi.gains import GainRequest, measure_gains
from framerepeat_hf.aoi.labeling import GainLabeler
from framerepeat_hf.aoi.samples import Sample
from framerepeat_hf.scoring import SiglipScorer

ANSWER = "a cat"
NON_DENSE_FAMILIES = ("qwen3_5", "qwen4")

pytestmark = pytest.mark.requires_transformers_5_27


@pytest.fixture
def dense_model(family, model):
    if family in NON_DENSE_FAMILIES:
        pytest.skip(f"{family} has recurrent or sparse layers, and gets exact gains.")
    return model


def run_with_projection_hook(model, inputs, answer_length, hook):
    """Return the answer's log-probability, with `hook` on the text model's key and value projections."""
    projections = [module for name, module in model.get_decoder().named_modules() if name[-6:] in ("k_proj", "v_proj")]
    handles = [module.register_forward_hook(hook) for module in projections]
    with torch.no_grad():
        log_probs = model(**inputs).logits[0, -answer_length - 1 : -1].log_softmax(-1)
    for handle in handles:
        handle.remove()
    return log_probs.gather(1, inputs["input_ids"][0, -answer_length:, None]).sum().item()


def compute_reference_local_gain(model, processor, frames, frame_index):
    """Two full passes on the base processor's inputs. The second takes the first's unrotated later keys and values."""
    step = getattr(processor.video_processor, "temporal_patch_size", 1)
    order = [*range(len(frames)), *[len(frames) - 1] * (len(frames) % step)]
    unit_count, stop = len(order) // step, (frame_index // step + 1) * step
    baseline = build_base_inputs(processor, frames, answer=ANSWER)
    repeated = build_base_inputs(processor, frames, order[:stop] + order[stop - step :], answer=ANSWER)
    placeholder = processor.video_token_id if step > 1 else processor.image_token_id
    vision_tokens = (baseline["input_ids"][0] == placeholder).nonzero()[:, 0]
    if step == 1:
        # Local gains keep the baseline's frame count in SmolVLM2's introduction.
        start = (repeated["input_ids"][0] == placeholder).nonzero()[0, 0]
        ids = torch.cat([baseline["input_ids"][:, : vision_tokens[0]], repeated["input_ids"][:, start:]], dim=1)
        repeated.update(input_ids=ids, attention_mask=torch.ones_like(ids))
    unit_ends = vision_tokens.reshape(unit_count, -1)[:, -1] + 1
    # Negative indices address the same tokens in both prompts.
    later = slice(*(unit_ends[[frame_index // step, -1]] - baseline["input_ids"].shape[1]).tolist())
    recorded = {}

    def record_output(module, args, output):
        recorded[module] = output.clone()

    def restore_output(module, args, output):
        output[:, later] = recorded[module][:, later]

    answer_length = len(processor.tokenizer.encode(ANSWER, add_special_tokens=False))
    baseline_log_prob = run_with_projection_hook(model, baseline, answer_length, record_output)
    return run_with_projection_hook(model, repeated, answer_length, restore_output) - baseline_log_prob


@pytest.mark.parametrize("frame_count", [8, 5])
def test_local_gains_equal_the_reference_implementation(dense_model, base_processor, frame_count):
    frames, candidates = create_aligned_frames(base_processor, frame_count), [3, 0, frame_count - 1, 2]
    conversation = build_conversation(read_video(frames))
    gains = repeat_gains(dense_model, base_processor, conversation, ANSWER, candidates, method="local")
    expected = [compute_reference_local_gain(dense_model, base_processor, frames, index) for index in candidates]
    assert gains.abs().max() > 1e-2
    assert gains.tolist() == pytest.approx(expected, abs=1e-4)


def test_local_gains_are_independent_of_batching(dense_model, base_processor, monkeypatch):
    videos = [read_video(create_aligned_frames(base_processor, 6, seed)) for seed in (0, 1)]
    conversations = [
        build_conversation(videos[index], text) for index, text in [(0, "Who?"), (1, "Why?"), (0, "How so?")]
    ]
    answers = ["A", ANSWER, "B or C"]
    batched = repeat_gains(dense_model, base_processor, conversations, answers, method="local")
    monkeypatch.setattr(local_gains, "TOKENS_PER_BATCH", 1)
    expected = [
        repeat_gains(dense_model, base_processor, *pair, method="local")
        for pair in zip(conversations, answers, strict=True)
    ]
    torch.testing.assert_close(batched, expected, atol=1e-4, rtol=0)


def test_local_gains_in_bfloat16_are_closer_to_float32_than_exact_gains(dense_model, base_processor):
    half_model = copy.deepcopy(dense_model)
    for parameter in half_model.parameters():
        parameter.data = parameter.data.bfloat16()
    full_model = copy.deepcopy(half_model).float()
    conversation = build_conversation(read_video(create_aligned_frames(base_processor, 12)))

    def measure_rounding_error(method):
        half, full = (
            repeat_gains(model, base_processor, conversation, ANSWER, method=method, repeat_unit="pair")
            for model in (half_model, full_model)
        )
        return (half - full).abs().mean()

    assert measure_rounding_error("local") < measure_rounding_error("exact")


def test_local_gains_are_exact_with_recurrent_or_sparse_layers(family, model, base_processor):
    conversation = build_conversation(read_video(create_aligned_frames(base_processor, 4)))
    local, exact = (
        repeat_gains(model, base_processor, conversation, "B", [0], method, "pair") for method in ("local", "exact")
    )
    assert torch.allclose(local, exact, atol=1e-5, rtol=0) == (family in NON_DENSE_FAMILIES)


def test_local_gains_reject_single_frames_on_qwen(qwen):
    conversation = build_conversation(create_aligned_frames(qwen[1]))
    with pytest.raises(ValueError, match="repeat_unit='pair', got 'frame'"):
        repeat_gains(*qwen, conversation, "B", method="local", repeat_unit="frame")


def test_labeler_defaults_to_local_gains_of_requested_candidates(qwen, clips, encoder_directory, tmp_path):
    settings = FrameRepeatTrainingArguments(tmp_path, num_frames=8, cache_dir=str(tmp_path))
    labeler = GainLabeler(*qwen, settings, SiglipScorer(encoder_directory).encoder)
    sample = Sample(Question(str(clips[0]), "What?", ["x", "y"], "A"))
    (gains,) = labeler.get_gains([sample], 8, [5, 0])
    request = GainRequest.from_question(labeler.backbone, sample.plan, sample.question)
    torch.testing.assert_close(
        gains, measure_gains(labeler.backbone, [request], "local")[0][[5, 0]], atol=1e-4, rtol=0
    )
    assert labeler.cache.load_cached_gains(sample.question).isfinite().nonzero().flatten().tolist() == [0, 5]
    assert (labeler.cache.gain_method, labeler.cache.repeat_unit) == ("local", "pair")
