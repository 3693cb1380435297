import copy

import pytest
import torch
from helpers import build_ranking_scorer
from indexed_videos import read_indices

from framerepeat_hf import FrameRepeatProcessor, Revisor

pytestmark = pytest.mark.requires_transformers_5_27

OPTIONS = ["a fall", "a jump"]
FAST_SETTINGS = {"max_trace_tokens": 4, "draw_timestamps": False}


def count_vision_tokens(revisor, plan):
    adapter = revisor.backbone.adapter
    return adapter.count_tokens_for_frames(len(plan.order), adapter.get_plan_input_size(plan))


@pytest.mark.parametrize("budget", [8192, 60])
def test_review_frames_are_within_interval_and_token_budget(model, base_processor, clip, stub_completions, budget):
    prompts = stub_completions(
        "<think>hm</think><time_interval>[3, 6]</time_interval>", "<rethink>so</rethink><answer>B</answer>"
    )
    revisor = Revisor(model, base_processor, max_video_tokens=budget, **FAST_SETTINGS)
    result = revisor.answer(clip, "What?", OPTIONS)
    sparse, dense = prompts[1].plans
    assert (result.segment, result.answer, result.constrained, result.kept_format) == ((3, 6), "B", [], True)
    assert "hm" in result.initial_trace and "so" in result.final_trace
    assert read_indices(dense.video.frames) == [round(10 * time) for time in result.review_timestamps]
    assert (result.review_timestamps[0], result.review_timestamps[-1]) == (3, 6)
    assert max(count_vision_tokens(revisor, sparse), count_vision_tokens(revisor, dense)) <= budget
    if budget == 8192:
        assert len(dense.video) in (6, 7) and len(sparse.video) in (10, 11)
    review_text = base_processor.decode(prompts[1].ids)
    assert "<think>hm</think>" in review_text and "3.0 to 6.0 seconds" in review_text


def test_review_pass_reuses_cache_and_matches_generate(model, base_processor, clip):
    revisor, token_counts = Revisor(model, base_processor, **FAST_SETTINGS), []
    hook = model.model.register_forward_pre_hook(
        lambda _, args, kwargs: token_counts.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    transcript = revisor.answer(clip, "What?", OPTIONS, segments=[(2, 5)]).transcript
    hook.remove()
    prompt, is_generated = transcript.prompt, transcript.generated
    assert sum(token_counts) <= len(prompt)
    start = len(prompt) - len(is_generated) + next(i for i in range(4, len(is_generated)) if is_generated[i])
    adapter = revisor.backbone.adapter
    ids = torch.tensor([prompt.ids[:start]])
    inputs = adapter.build_metadata_outputs(prompt.plans) | adapter.build_pixel_inputs(prompt.plans)
    inputs = {name: torch.as_tensor(value) for name, value in inputs.items() if name != "video_metadata"}
    if "video_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = torch.tensor(base_processor.create_mm_token_type_ids(ids))
    expected = model.generate(
        ids, **inputs, max_new_tokens=4, do_sample=False, suppress_tokens=transcript.sampler.suppressed_token_ids
    )
    assert expected[0, start:].tolist() == list(prompt.ids[start : start + 4])


def test_constrained_decoding_returns_valid_interval_and_answer(model, base_processor, clip):
    result = Revisor(model, base_processor, max_trace_tokens=4).answer(
        clip, "What?", ["one", "other"], video_start=2.5, video_end=9
    )
    assert 2.5 <= result.segment[0] <= result.segment[1] - 2 <= 7
    assert result.answer in ("A", "B") and result.constrained == ["interval", "answer"] and not result.kept_format
    unconstrained = Revisor(model, base_processor, constrain=False, **FAST_SETTINGS).answer(
        clip, "What?", ["one", "other"]
    )
    assert (unconstrained.segment, unconstrained.answer, unconstrained.constrained) == (None, None, [])


@pytest.mark.parametrize(
    ("completion", "segment"),
    [("Look from 00:08 to 00:04.", (4, 8)), ("<time_interval>[7, 99]</time_interval>", (7, 10)), ("[5, 5]", (4, 6))],
)
def test_malformed_intervals_are_normalized(qwen, clip, stub_completions, completion, segment):
    stub_completions(completion, "<think>x</think><answer>A</answer>")
    result = Revisor(*qwen, **FAST_SETTINGS).answer(clip, "What?", OPTIONS)
    assert (result.segment, result.constrained, result.kept_format) == (segment, [], False)


def test_keep_context_false_drops_sparse_frames(qwen, clip, stub_completions):
    prompts = stub_completions("my trace <time_interval>[3, 6]</time_interval>", "A")
    Revisor(*qwen, keep_context=False, **FAST_SETTINGS).answer(clip, "What is it?", OPTIONS)
    assert [plan.video.timestamps[0] for plan in prompts[1].plans] == [3]
    assert "my trace" in qwen[1].decode(prompts[1].ids) and "What is it?" in qwen[1].decode(prompts[1].ids)


def test_bare_answer_is_omitted_from_review_prompt(qwen, clip, stub_completions):
    prompts = stub_completions("B. a jump", "A")
    result = Revisor(*qwen, keep_context=False, **FAST_SETTINGS).answer(clip, "What?", OPTIONS, segments=[(3, 6)])
    request = qwen[1].decode(prompts[1].ids)
    assert result.answer == "A" and "directly" in request and "reasoning so far" not in request


def test_segments_and_rounds_share_token_budget(qwen, clip, stub_completions):
    prompts = stub_completions(
        "<time_interval>[6, 9], [0, 3]</time_interval>", "<time_interval>[3, 6]</time_interval>", "<answer>A</answer>"
    )
    revisor = Revisor(*qwen, max_segments=2, max_rounds=3, max_video_tokens=60, **FAST_SETTINGS)
    result = revisor.answer(clip, "What?", OPTIONS)
    assert result.segments == [(0, 3), (6, 9), (3, 6)] and len(result.traces) == 3
    assert sum(count_vision_tokens(revisor, plan) for plan in prompts[-1].plans[1:]) <= 60


def test_scorer_proposes_segment_and_processor_repeats_frames(qwen, clip, stub_completions):
    prompts = stub_completions("<time_interval>[0, 2]</time_interval>", "A")
    processor = FrameRepeatProcessor.wrap(qwen[1], build_ranking_scorer(1, 0), num_repeats=2)
    revisor = Revisor(
        qwen[0], processor, scorer=lambda video, _: [-abs(time - 7.3) for time in video.timestamps], **FAST_SETTINGS
    )
    result = revisor.answer(clip, "What?", OPTIONS)
    assert result.segment == pytest.approx((6.3, 8.3), abs=0.11) and "[0, 2]" not in qwen[1].decode(prompts[1].ids)
    assert [list(plan.order[:4]) for plan in prompts[1].plans] == [[0, 0, 1, 1]] * 2


def test_option_letter_prefixes_are_normalized(qwen, clip, stub_completions):
    prompts = stub_completions("[3, 6]", "A")
    Revisor(*qwen, **FAST_SETTINGS).answer(clip, "What?", ["(A) a fall", "(B) a jump"])
    assert "What?\nA. a fall\nB. a jump" in qwen[1].decode(prompts[0].ids)


def test_timestamps_are_drawn_at_lower_left(qwen, clip, stub_completions):
    prompts = stub_completions("[3, 6]", "A")
    Revisor(*qwen).answer(clip, "What?", OPTIONS, max_pixels=200 * 336)
    for plan in prompts[1].plans:
        frames = plan.video.frames.int()
        rows, columns = (frames[:, 0] - frames[:, 1] > 50).any(0).nonzero().T
        assert rows.min() > 0.8 * frames.shape[2] and columns.max() < 0.3 * frames.shape[3]


def test_answer_uses_updated_weights(qwen, clip):
    model = copy.deepcopy(qwen[0])
    revisor = Revisor(model, qwen[1], **FAST_SETTINGS)
    revisor.answer(clip, "What?", OPTIONS)
    model.get_input_embeddings().weight.data.neg_()
    assert (
        revisor.answer(clip, "What?", OPTIONS).traces
        == Revisor(model, qwen[1], **FAST_SETTINGS).answer(clip, "What?", OPTIONS).traces
    )
