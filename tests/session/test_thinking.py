"""Models whose chat template opens a `<think>` block, tested with Qwen's released templates."""

import copy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import build_conversation, compute_reference_log_prob, create_aligned_frames
from tiny_models import build_tiny_model, build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, Revisor, VideoSession, read_video, repeat_gains
from framerepeat_hf.answers.reasoning import find_open_block, remove_reasoning
from framerepeat_hf.generation.outputs import Completion

pytestmark = pytest.mark.skipif(find_spec("trl") is None, reason="TRL provides the chat templates.")

OPTIONS = ["dog", "cat"]
THINK_PREFIX = "assistant\n<think>\n"
WORDS = ["<think>", "</think>", "<answer>", "</answer>", "<time_interval>", "</time_interval>", "Maybe the answer is"]
REVISOR_KWARGS = {"sparse_frames": 2, "dense_frames": 2, "draw_timestamps": False}


def read_chat_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_vl"])
def thinking_model(request):
    processor = build_tiny_processor(request.param, WORDS)
    if request.param == "qwen3_5":
        processor.chat_template = read_chat_template("qwen3_5_think")
    else:
        # TRL has the Instruct template. The Thinking one also opens the block, and has no switch to prevent that.
        head, _, tail = read_chat_template("qwen3_vl").rpartition("assistant\\n")
        processor.chat_template = head + "assistant\\n<think>\\n" + tail
    return build_tiny_model(request.param, processor), processor


def build_scripted_model(thinking_model, *completions, after=THINK_PREFIX):
    """Return a model biased to generate each (prompt suffix, completion) pair, or a completion after `after`."""
    model, processor = copy.deepcopy(thinking_model[0]), thinking_model[1]
    biases = []
    for completion in completions:
        prefix_ids, text = map(
            processor.tokenizer.encode, (after, completion) if isinstance(completion, str) else completion
        )
        biases += [[prefix_ids + text[:count], 100.0 * count] for count in range(1, len(text) + 1)]
    model.generation_config.sequence_bias = biases
    return model, processor


def ask_question(model, clip, **settings):
    return VideoSession(*model, clip, 2, strategy="none").ask("Which?", OPTIONS, **settings)


def test_gains_are_computed_after_closed_reasoning_block(thinking_model):
    model, processor = thinking_model
    frames = create_aligned_frames(processor, 4)
    gains = repeat_gains(model, processor, build_conversation(read_video(frames)), "B", [1])
    closing_processor = copy.copy(processor)
    closing_processor.chat_template += "{{ '\\n</think>\\n\\n' }}"

    def compute_gain(base_processor):
        return compute_reference_log_prob(
            model, base_processor, frames, [0, 1, 1, 2, 3], "B"
        ) - compute_reference_log_prob(model, base_processor, frames, range(4), "B")

    assert gains.item() == pytest.approx(compute_gain(closing_processor), abs=1e-4)
    assert gains.item() != pytest.approx(compute_gain(processor), abs=1e-3)


def test_stop_string_inside_reasoning_is_ignored(thinking_model, clip):
    text = "<think> </think> <answer>A</answer>?</think><answer>B</answer>"
    answer = ask_question(build_scripted_model(thinking_model, text + "more"), clip, think=True)
    assert (answer.answer, answer.reply, answer.cut_off) == ("B", "<think>\n" + text, False)


@pytest.mark.parametrize("text", ["Maybe the answer is A, but wait", "x</think>Maybe the answer is A, but wait"])
def test_truncated_completion_sets_cut_off_and_has_no_answer(thinking_model, clip, text):
    answer = ask_question(
        build_scripted_model(thinking_model, text),
        clip,
        think=True,
        max_new_tokens=len(thinking_model[1].tokenizer.encode(text)),
    )
    assert (answer.answer, answer.cut_off) == (None, True) and answer.reply.endswith(text)


def test_direct_prompt_ends_with_empty_reasoning_block(thinking_model, clip):
    answer = ask_question(build_scripted_model(thinking_model, "B<|im_end|>", after="<think>\n\n</think>\n\n"), clip)
    assert (answer.answer, answer.reply, answer.cut_off) == ("B", "B", False)


@pytest.mark.parametrize(
    ("text", "letter"),
    [("B", "B"), (" B. a cat that", "B"), ("(A) the", "A"), ("A cat that", None), ("The answer is A, but", None)],
)
def test_truncated_direct_completion_requires_leading_letter(text, letter):
    completion = Completion([], text, False, torch.zeros(0), cut_off=True)
    assert (
        completion.parse_answer(OPTIONS, direct=True) == letter
        and completion.parse_answer(OPTIONS, direct=False) is None
    )


@pytest.mark.parametrize(
    ("text", "outside", "block"),
    [
        ("a<think>b</think>c<rethink>d", "ac", "rethink"),
        ("<think>\nuse <rethink>x</rethink> and <think> </think> then", "", "think"),
        ("<think>\n\n</think>B", "B", None),
    ],
)
def test_reasoning_block_requires_matching_closing_tag(text, outside, block):
    assert (remove_reasoning(text), find_open_block(text)) == (outside, block)


def test_revisor_ignores_and_closes_truncated_reasoning(thinking_model, clip):
    text = "[3, 6]Maybe the answer is A, but wait"
    limit = len(thinking_model[1].tokenizer.encode(text))
    result = Revisor(*build_scripted_model(thinking_model, text), max_trace_tokens=limit, **REVISOR_KWARGS).answer(
        clip, "Which?", OPTIONS
    )
    assert result.cut_off and result.constrained == ["interval", "answer"] and not result.kept_format
    transcript = thinking_model[1].decode(result.transcript.prompt.ids)
    assert f"{text}\n</think>\n\n<time_interval>[" in transcript and f"{text}\n</think>\n\n<answer>" in transcript
    unconstrained = Revisor(
        *build_scripted_model(thinking_model, text), max_trace_tokens=limit, constrain=False, **REVISOR_KWARGS
    )
    result = unconstrained.answer(clip, "Which?", OPTIONS)
    assert (result.answer, result.segments, result.cut_off) == (None, [], True)


@pytest.mark.parametrize("keep_context", [True, False])
def test_revisor_parses_tags_outside_reasoning(thinking_model, clip, keep_context):
    first = "<time_interval>[0,2]</time_interval></think><time_interval>[3,6]</time_interval>"
    second = "<answer>A</answer></think><answer>B</answer>"
    turn = f".<|im_end|>\n<|im_start|>{THINK_PREFIX}"
    model = build_scripted_model(thinking_model, ("</time_interval>" + turn, first), ("</answer>" + turn, second))
    revisor = Revisor(*model, keep_context=keep_context, **REVISOR_KWARGS)
    result = revisor.answer(clip, "Which?", OPTIONS)
    assert (result.segment, result.answer, result.constrained) == ((3, 6), "B", [])
    assert result.kept_format and not result.cut_off


def test_explicit_segments_are_inserted_after_reasoning_block(thinking_model, clip):
    revisor = Revisor(*build_scripted_model(thinking_model, "hmm"), max_trace_tokens=3, **REVISOR_KWARGS)
    result = revisor.answer(clip, "Which?", OPTIONS, segments=[(3, 6)])
    assert result.initial_trace.startswith("<think>\nhmm\n</think>\n\n<time_interval>[3")


def test_sampling_reserves_tokens_for_reasoning():
    base_processor = build_tiny_processor("qwen3_vl", WORDS)
    base_processor.chat_template = read_chat_template("qwen3_5_think")
    base_processor.video_processor.size["longest_edge"] = 2**30
    base_processor.video_processor.fps = 8
    model, _ = build_scripted_model(
        (build_tiny_model("qwen3_vl", base_processor), base_processor), "</think>B<|im_end|>"
    )
    processor = FrameRepeatProcessor.wrap(base_processor, strategy="none", context_length=4096)
    session = VideoSession(model, processor, str(Path(__file__).parents[2] / "examples/demo.mp4"))
    direct, reasoned = session.ask("Why?", max_new_tokens=1), session.ask("Why?", think=True)
    assert reasoned.prompt_tokens <= min(4096 * 3 / 4, direct.prompt_tokens - 256) and reasoned.answer == "B"
