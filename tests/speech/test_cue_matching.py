"""Cues guide the added frames by meaning, and a long transcript is reduced to an excerpt."""

import json
import random

import pytest
from helpers import KeywordScorer, build_conversation, render_prompt, tokenize_chat

from framerepeat_hf import FrameRepeatProcessor, VideoSession, to_vllm_input
from framerepeat_hf.data.subtitles import read_subtitles, subtitle_text
from framerepeat_hf.query.speech_topics import extract_topic
from framerepeat_hf.speech import similarity

PARTY_QUESTION = "What slide is up when she talks about the party?"
CONTEXT_LENGTH = 4096


def write_subtitles(path, cue_count, texts_by_index):
    """Write `cue_count` cues of equal duration for a video of 200 seconds."""
    step = 200 / cue_count
    texts = [texts_by_index.get(index, f"filler {index}") for index in range(cue_count)]
    rows = [{"timestamp": [index * step, (index + 1) * step], "text": text} for index, text in enumerate(texts)]
    path.write_text(json.dumps(rows))
    return str(path)


@pytest.fixture
def subtitles(tmp_path):
    # The cue at 150 s has a cosine of 0.2 with "car".
    texts = {3: "our celebration", 9: "we are recruiting", 15: "car" + " money" * 5}
    return write_subtitles(tmp_path / "short.json", 20, texts)


@pytest.fixture
def long_subtitles(tmp_path):
    return write_subtitles(tmp_path / "long.json", 400, {123: "our celebration", 311: "we are recruiting"})


@pytest.fixture
def processor(qwen):
    return FrameRepeatProcessor.wrap(qwen[1], KeywordScorer(red=range(500, 600)), context_length=CONTEXT_LENGTH)


def get_cue_indices(plan):
    return [int(time // 10) for time in plan.added_timestamps]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What slide is up when she talks about the holiday party?", "holiday party"),
        ("When the budget is discussed, what is the man holding?", "budget"),
        ("Which slide covers hiring?", "hiring"),
        ("What does the speaker talk about?", ""),
    ],
)
def test_topic_is_taken_from_speech_clause(question, expected):
    assert extract_topic(question) == expected


@pytest.mark.parametrize(
    ("question", "expected_cue_indices"),
    [
        (PARTY_QUESTION, [3, 3]),
        ("Which slide covers hiring?", [9, 9]),
        ("Does she mention the party before or after hiring?", [3, 9]),
        ("Summarize what she says about hiring.", [9, 9]),
        ("Summarize the party video.", []),
        ("What is shown when she mentions the car?", [15, 15]),
        ("Where is the car?", []),
        ("Describe the car.", []),
        ("What is shown when she talks about dinosaurs?", []),
    ],
)
def test_paraphrase_adds_frames_at_its_cue(processor, minutes, subtitles, question, expected_cue_indices):
    plan = processor.plan(minutes, question, "auto@candidates=8", nframes=4, subtitles=subtitles)
    assert get_cue_indices(plan) == expected_cue_indices


def test_focus_keeps_paraphrased_cue(processor, minutes, subtitles):
    plan = processor.plan(minutes, PARTY_QUESTION, "focus@candidates=8", nframes=4, subtitles=subtitles)
    assert sum(30 <= time < 40 for time in plan.timestamps) >= 2


def test_cues_take_half_of_added_frames_and_none_from_unrelated_question(processor, minutes, subtitles):
    def build_plan(question, subtitles):
        return processor.plan(minutes, question, "auto@candidates=60", nframes=4, subtitles=subtitles)

    unrelated, reference = (build_plan("Where is the red car?", path) for path in (subtitles, None))
    assert unrelated.timestamps == reference.timestamps and len(reference.added) == 4
    related = build_plan("Who wears red when she talks about the party?", subtitles)
    assert [index if index < 10 else "red" for index in get_cue_indices(related)] == [3, 3, "red", "red"]


def test_unavailable_encoder_falls_back_to_quotes(processor, minutes, subtitles, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(similarity, "SENTENCE_ENCODER", str(tmp_path / "missing"))
    for question, expected in [(PARTY_QUESTION, []), ("Who says 'we are recruiting'?", [9, 9])]:
        plan = processor.plan(minutes, question, "auto@candidates=8", nframes=4, subtitles=subtitles)
        assert get_cue_indices(plan) == expected
    assert caplog.text.count("Subtitles match only when quoted") == 1


def test_all_entry_points_use_same_excerpt(processor, minutes, long_subtitles):
    messages = build_conversation(minutes, PARTY_QUESTION, nframes=4, subtitles=long_subtitles)
    inputs = tokenize_chat(processor, messages)
    (plan,) = inputs.plans
    assert f"the prompt has {len(plan.cues)} of 400 cues" in plan.reason
    assert "our celebration" in subtitle_text(plan.cues) and all(61 <= time <= 62 for time in plan.added_timestamps)
    assert {int(cue.start // 50) for cue in plan.cues} == {0, 1, 2, 3}
    text = render_prompt(processor, messages)
    for prompt in (processor.decode(inputs["input_ids"][0]), text, to_vllm_input(processor, messages)["prompt"]):
        assert f"{subtitle_text(plan.cues)}\n" in prompt and prompt.count(" s] ") == len(plan.cues)
    for videos in (processor.process_vision_info(messages)[1], messages[0]["content"][:1]):
        two_step_inputs = processor(text=[text], videos=videos, return_tensors="pt")
        assert two_step_inputs["input_ids"].equal(inputs["input_ids"])
        assert two_step_inputs.plans[0].reason == plan.reason
    assert plan.remove_added_frames("No frames.").reason == f"No frames. {plan.subtitle_note}"


def test_transcript_that_fits_beside_video_is_kept_whole(processor, minutes, tmp_path):
    path = write_subtitles(tmp_path / "medium.json", 90, {})
    plan = processor.plan(minutes, "What is said?", "none", nframes=4, subtitles=path)
    assert len(subtitle_text(plan.cues)) > CONTEXT_LENGTH / 2
    assert plan.cues == read_subtitles(path) and plan.subtitle_note == ""


@pytest.mark.parametrize("seed", range(6))
def test_excerpt_preserves_invariants_of_auto(qwen, minutes, tmp_path, seed):
    rng = random.Random(seed)
    context_length, cue_count = rng.choice([2048, 3000, 4096]), rng.choice([50, 100, 400])
    path = write_subtitles(tmp_path / "cues.json", cue_count, {rng.randrange(cue_count): "celebration"})
    sampling = rng.choice([{"nframes": 4}, {"nframes": 16}, {"max_frames": 12}]) | {"subtitles": path}
    processor = FrameRepeatProcessor.wrap(qwen[1], KeywordScorer(), context_length=context_length)
    messages = build_conversation(minutes, PARTY_QUESTION, **sampling)
    inputs = tokenize_chat(processor, messages, strategy="auto@candidates=8")
    (plan,), (reference,) = inputs.plans, processor.plan_messages(messages, "none")
    assert [plan.timestamps[index] for index in plan.base] == reference.timestamps and plan.cues == reference.cues
    assert 0 < len(plan.added) <= 4 and "celebration" in subtitle_text(plan.cues)
    later_turns = [{"role": "assistant", "content": "A cake."}, {"role": "user", "content": "Who mentions hiring?"}]
    first_ids = inputs["input_ids"][0]
    later_ids = tokenize_chat(processor, messages + later_turns, strategy="auto@candidates=8")["input_ids"][0]
    assert later_ids[: len(first_ids)].equal(first_ids) and len(later_ids) <= context_length


def test_two_videos_share_context(processor, minutes, long_subtitles):
    messages = build_conversation(minutes, PARTY_QUESTION, nframes=4, subtitles=long_subtitles)
    messages[0]["content"].insert(0, messages[0]["content"][0])
    inputs = tokenize_chat(processor, messages, strategy="none")
    assert all("our celebration" in subtitle_text(plan.cues) for plan in inputs.plans)
    assert inputs["input_ids"].shape[1] < CONTEXT_LENGTH


@pytest.mark.requires_transformers_5_27
def test_session_selects_excerpt_per_question_and_keeps_it_in_chat(qwen, processor, minutes, long_subtitles):
    session = VideoSession(qwen[0], processor, minutes, 4, subtitles=long_subtitles)
    expected = processor.plan(minutes, PARTY_QUESTION, nframes=4, subtitles=long_subtitles)
    hiring_question = "Which slide is up when hiring is discussed?"
    assert "recruiting" in subtitle_text(session.ask(hiring_question, max_new_tokens=1).plan.cues)
    first, second = (session.chat(question, max_new_tokens=1) for question in (PARTY_QUESTION, hiring_question))
    assert first.plan.reason == expected.reason and first.plan.cues == second.plan.cues == expected.cues
    assert subtitle_text(expected.cues) in session.history[0]["content"]
    assert {int(time) for time in second.added_timestamps} == {155}
