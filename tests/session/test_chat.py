"""Multi-turn conversations: frames are added for each turn, and a session prefills only new tokens."""

import pytest
from helpers import KeywordScorer, build_conversation, generate_greedily, tokenize_chat
from other_models import build_other_processor

from framerepeat_hf import FrameRepeatProcessor, VideoSession, read_video

QUESTIONS = ["Is there a red car?", "Is there also a blue bicycle?", "Where is the green door?"]


def wrap_processor(processor, **settings):
    scorer = KeywordScorer(red=range(10, 25), blue=range(44, 58), green=range(75, 90))
    return FrameRepeatProcessor.wrap(processor, scorer, **settings)


def build_chat(video, questions, completions=("Yes.",) * 9, **sampling_kwargs):
    messages = build_conversation(video, questions[0], **sampling_kwargs)
    for completion, question in zip(completions, questions[1:], strict=False):
        messages += [{"role": "assistant", "content": completion}, {"role": "user", "content": question}]
    return messages


def test_each_user_turn_starts_with_its_appended_frames(qwen, clip):
    inputs = tokenize_chat(wrap_processor(qwen[1]), build_chat(clip, QUESTIONS, nframes=4))
    user_turns = qwen[1].decode(inputs["input_ids"][0]).split("<|im_start|>user\n")[1:]
    (plan,) = inputs.plans
    for turn, question, frames, (start, end) in zip(
        user_turns, QUESTIONS, plan.appended, [(1, 2.5), (4.4, 5.8), (7.5, 9)], strict=True
    ):
        assert all(
            start <= time < end and f"<{time:.1f} seconds>" in turn.partition(question)[0]
            for time in frames.timestamps
        )
    assert plan.added_timestamps == plan.appended[-1].timestamps


def test_whole_video_query_preserves_earlier_appended_frames(qwen, clip):
    (plan,) = tokenize_chat(
        wrap_processor(qwen[1]), build_chat(clip, [QUESTIONS[0], "Summarize the video."], nframes=4)
    ).plans
    assert not plan.added and [frames.turn_offset for frames in plan.appended] == [0]


def test_decoded_video_preserves_first_turn_repeats(qwen, clip):
    video = read_video(clip, 16)
    first, second = (
        tokenize_chat(wrap_processor(qwen[1]), build_chat(video, QUESTIONS[:count])).plans[0] for count in (1, 2)
    )
    assert first.order == second.video_order and 4.4 <= second.added_timestamps[0] < 5.8


def test_adapter_without_appended_frames_preserves_first_turn_plan(clip):
    processor = wrap_processor(build_other_processor("internvl"))
    first, second = (
        tokenize_chat(processor, build_chat(clip, QUESTIONS[:count], nframes=4)).plans[0] for count in (1, 2)
    )
    assert first.timestamps == second.timestamps and first.added and "first question only" in second.reason


def test_full_context_evicts_oldest_appended_frames(qwen, clip):
    questions = QUESTIONS * 3
    (plan,) = tokenize_chat(wrap_processor(qwen[1], context_length=1300), build_chat(clip, questions, nframes=4)).plans
    offsets = [frames.turn_offset for frames in plan.appended]
    assert offsets[0] > 0 and offsets == list(range(offsets[0], len(questions)))


def test_max_tokens_limits_each_turn_without_eviction(qwen, clip):
    (plan,) = tokenize_chat(wrap_processor(qwen[1]), build_chat(clip, QUESTIONS, nframes=4, max_tokens=50)).plans
    assert [len(frames.order) for frames in plan.appended] == [2, 2, 2]


def test_assistant_mask_covers_only_completions(qwen, clip):
    generation = "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}{% endgeneration %}"
    chat_template = qwen[1].chat_template.replace(
        "{% if turn.content is string %}", generation + "{% elif turn.content is string %}"
    )
    messages = [*build_chat(clip, QUESTIONS[:2], nframes=4), {"role": "assistant", "content": "No."}]
    inputs = tokenize_chat(
        wrap_processor(qwen[1]), messages, chat_template=chat_template, return_assistant_tokens_mask=True
    )
    assert qwen[1].decode(inputs["input_ids"][inputs["assistant_masks"].bool()]) == "Yes.No."


@pytest.mark.requires_transformers_5_27
def test_session_chat_matches_generate_on_full_conversation(model, base_processor, clip):
    processor, completions = wrap_processor(base_processor), []
    session = VideoSession(model, processor, clip, 4)
    for count, question in enumerate(QUESTIONS, 1):
        inputs = tokenize_chat(processor, build_chat(clip, QUESTIONS[:count], completions, nframes=4))
        length = inputs["input_ids"].shape[1]
        expected = generate_greedily(model, base_processor, inputs, 3)
        answer = session.chat(question, max_new_tokens=3, greedy=True)
        assert (answer.prompt_tokens, answer.added_timestamps) == (length, inputs.plans[0].added_timestamps)
        assert answer.reply == base_processor.decode(expected, skip_special_tokens=True).strip()
        completions.append(answer.reply)
    assert [message["content"] for message in session.history[::2]] == QUESTIONS


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("method", ["ask", "chat"])
def test_session_prefills_video_tokens_once(qwen, clip, method):
    model, base_processor = qwen
    session, video_token_counts = VideoSession(model, wrap_processor(base_processor), clip, 8), []

    def count_video_tokens(module, args, kwargs):
        video_token_counts[-1] += int((kwargs["input_ids"] == base_processor.video_token_id).sum())

    with model.model.register_forward_pre_hook(count_video_tokens, with_kwargs=True):
        for question in QUESTIONS:
            video_token_counts.append(0)
            assert getattr(session, method)(question, max_new_tokens=2).added_timestamps
    assert video_token_counts[0] > 0 and video_token_counts[1:] == [0, 0]


@pytest.mark.requires_transformers_5_27
def test_failed_chat_call_leaves_history_unchanged(qwen, clip):
    session = VideoSession(qwen[0], wrap_processor(qwen[1]), clip, 4)
    with pytest.raises(ValueError, match="The text of the prompt has"):
        session.chat("red " * 100_000)
    assert session.history == []
