"""The decoding loop, compared with `model.generate`."""

import copy
import io
import sys
import threading
from collections import Counter

import pytest
import torch
from generation_helpers import build_prompt, generate_reference_ids
from helpers import build_base_inputs, build_conversation, create_aligned_frames, tokenize_chat
from scipy.stats import chisquare
from transformers import TextIteratorStreamer

from framerepeat_hf import FrameRepeatProcessor, VideoSession, read_video
from framerepeat_hf.cli import main
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.generation.decoding import TokenSampler
from framerepeat_hf.generation.prompt import build_user_turn
from framerepeat_hf.plan import Plan

pytestmark = pytest.mark.requires_transformers_5_27


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5},
        {"do_sample": True, "top_k": 0, "min_p": 0.3},
    ],
)
def test_sampling_follows_generation_config_unless_greedy(qwen, settings):
    model, base_processor = copy.deepcopy(qwen[0]), qwen[1]
    frames, sampler = create_aligned_frames(base_processor), TokenSampler(CachedModelRunner(*qwen))
    inputs = build_base_inputs(base_processor, frames)
    greedy_text = base_processor.decode(
        generate_reference_ids(model, inputs, sampler, 16), skip_special_tokens=True
    ).strip()
    model.generation_config.update(**settings)
    torch.manual_seed(1)
    expected = base_processor.decode(
        generate_reference_ids(model, inputs, sampler, 16), skip_special_tokens=True
    ).strip()
    session = VideoSession(model, base_processor, read_video(frames), strategy="none")
    torch.manual_seed(1)
    assert session.ask("What happens?", max_new_tokens=16).reply == expected != greedy_text
    assert session.ask("What happens?", max_new_tokens=16, greedy=True).reply == greedy_text


def test_samples_match_model_distribution(qwen):
    model, base_processor = copy.deepcopy(qwen[0]), qwen[1]
    model.generation_config.update(do_sample=True, top_k=2)
    backbone, frames = CachedModelRunner(model, base_processor), create_aligned_frames(base_processor, 2)
    sampler, inputs = TokenSampler(backbone, None, seed=0), build_base_inputs(base_processor, frames)
    settings = {
        "output_scores": True,
        "return_dict_in_generate": True,
        "suppress_tokens": sampler.suppressed_token_ids,
    }
    torch.manual_seed(0)
    output = model.generate(**inputs, max_new_tokens=2, num_return_sequences=40, **settings)
    probabilities = (
        model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True).sum(1).exp()
    )
    expected = dict(zip(map(tuple, output.sequences[:, -2:].tolist()), probabilities.tolist(), strict=True))
    counts = Counter(
        tuple(completion.ids) for completion in sampler.sample_completions(build_prompt(backbone, frames), 320, 2)
    )
    assert counts.keys() == expected.keys()
    observed_counts, expected_counts = [counts[ids] for ids in expected], [320 * p for p in expected.values()]
    assert chisquare(observed_counts, expected_counts, sum_check=False).pvalue > 1e-3


def test_float32_head_is_used_only_for_first_token(qwen):
    model, base_processor = copy.deepcopy(qwen[0]).bfloat16(), qwen[1]
    backbone, calls = CachedModelRunner(model, base_processor), []
    prompt = build_prompt(backbone, create_aligned_frames(base_processor))
    model.lm_head.register_forward_hook(lambda _, args, output: calls.append(output.dtype))
    completion = TokenSampler(backbone).generate_completion(prompt, 5)
    assert calls == [torch.bfloat16] * 4
    backbone.prefix_cache.clear()
    hidden = backbone.prefill_prompt(backbone.tokenize_prompt(prompt))[0]
    expected = (model.lm_head.weight.float() @ hidden.float()).log_softmax(-1)
    torch.testing.assert_close(completion.first_log_probs, expected)


def test_completion_is_truncated_at_context_length(qwen):
    model = copy.deepcopy(qwen[0])
    backbone = CachedModelRunner(model, qwen[1])
    prompt = build_prompt(backbone, create_aligned_frames(qwen[1]))
    model.config.text_config.max_position_embeddings = len(prompt) + 3
    completion = TokenSampler(backbone).generate_completion(prompt, 100)
    assert len(completion.ids) == 4 and completion.cut_off


class RecordingStreamer(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


def test_streamer_calls_match_generate(qwen, clip):
    processor, actual, expected = (
        FrameRepeatProcessor.wrap(qwen[1], strategy="none"),
        RecordingStreamer(),
        RecordingStreamer(),
    )
    qwen[0].generate(
        **tokenize_chat(processor, build_conversation(clip, nframes=4)), max_new_tokens=5, streamer=expected
    )
    VideoSession(qwen[0], processor, clip, 4).ask("What happens?", max_new_tokens=5, streamer=actual)
    assert actual == expected and len(actual) == 7


def test_streamer_ends_once_after_revisor_passes_or_error(qwen, clip):
    session, events = VideoSession(*qwen, clip, 4), RecordingStreamer()
    answer = session.ask("What?", ["x", "y"], "revisor", max_new_tokens=3, streamer=events)
    assert events.index("end") == len(events) - 1 == answer.new_tokens + 2
    streamer = TextIteratorStreamer(qwen[1].tokenizer, timeout=60)
    reader = threading.Thread(target=list, args=[streamer])
    reader.start()
    with pytest.raises(ValueError, match="max_new_tokens"):
        session.ask("What?", max_new_tokens=0, streamer=streamer)
    reader.join(30)
    assert not reader.is_alive()


class FakeTerminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.flushes = 0

    def isatty(self):
        return True

    def flush(self):
        self.flushes += 1


def test_ask_command_streams_to_tty(clip, model_directory, capsys, monkeypatch):
    arguments = [
        "ask",
        clip,
        "What?",
        "--model",
        model_directory,
        "--strategy",
        "none",
        "--think",
        "--max-new-tokens",
        "9",
    ]
    main(arguments)
    piped = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    main(arguments)
    assert terminal.getvalue().split() == piped.split() and "Cut off" in piped and terminal.flushes > 9


def test_greedy_decoding_matches_generate(model, base_processor):
    frames = create_aligned_frames(base_processor)
    backbone = CachedModelRunner(model, base_processor)
    prompt = backbone.prompt_builder.build_chat_prompt(
        [build_user_turn(Plan.from_video(read_video(frames)), "What happens?")]
    )
    sampler = TokenSampler(backbone)
    inputs = build_base_inputs(base_processor, frames)
    expected = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, suppress_tokens=sampler.suppressed_token_ids
    )
    for _ in range(2):
        assert [*prompt.ids, *sampler.generate_completion(prompt, 6).ids] == expected[0].tolist()
