"""The default strategy: which frames it adds, where, and for which questions."""

from dataclasses import dataclass

import pytest
import torch
from helpers import (
    KeywordScorer,
    assert_same_inputs,
    build_conversation,
    generate_greedily,
    render_prompt,
    tokenize_chat,
)
from indexed_videos import draw_frame, read_indices, write_indexed_video
from other_models import build_other_processor
from PIL import Image
from tiny_models import build_real_size_processor, build_tiny_model, build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, Strategy, VideoSession, read_video
from framerepeat_hf.scoring import SiglipScorer
from framerepeat_hf.scoring.query_classifier import classify_query
from framerepeat_hf.strategies import AutoStrategy, classification
from framerepeat_hf.strategies import base as strategy_module

wrap_processor = FrameRepeatProcessor.wrap
QUESTION = "What does the man in red hold?"
BASE_TIMES = [0, 3.3, 6.6, 9.9]


def test_auto_returns_base_inputs_for_whole_video_question(base_processor, clip):
    processor = wrap_processor(base_processor, KeywordScorer())
    messages = build_conversation(clip, "Summarize the video.", nframes=4)
    inputs = tokenize_chat(processor, messages)
    assert_same_inputs(inputs, tokenize_chat(processor, messages, strategy="none"))
    assert processor.scorer.function.scored_count == 0 and "whole video" in inputs.plans[0].reason


@pytest.mark.parametrize(
    "question",
    [QUESTION, "When does the red car appear?", "How many times does the red ball appear?", "red 什么时候出现？"],
)
def test_auto_adds_event_between_base_frames(base_processor, clip, question):
    plan = wrap_processor(base_processor, KeywordScorer(red=range(44, 58))).plan(clip, question, nframes=4)
    assert len(plan.added) >= 2 and all(4.4 <= time < 5.8 for time in plan.added_timestamps)
    assert plan.timestamps == sorted(BASE_TIMES + plan.added_timestamps) and not plan.repeated


def test_appended_frames_match_manually_passed_images(qwen, clip):
    base_processor = qwen[1]
    inputs = tokenize_chat(
        wrap_processor(base_processor, KeywordScorer(red=[50]), num_candidates=100, strategy="auto"),
        build_conversation(clip, QUESTION, nframes=4),
    )
    (frames,) = inputs.plans[0].appended
    assert read_indices(frames.video.frames) == [50]
    messages = build_conversation(clip, QUESTION, nframes=4)
    messages[0]["content"][1:1] = [
        {"type": "text", "text": "\nThe frames most relevant to the question:<5.0 seconds>"},
        {"type": "image", "image": Image.fromarray(frames.video.frames[0].permute(1, 2, 0).numpy())},
        {"type": "text", "text": "\nAnswer from these last frames if you can.\n"},
    ]
    assert_same_inputs(inputs, tokenize_chat(wrap_processor(base_processor, strategy="none"), messages))


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("strategy", ["auto", "auto@placement=in-place"])
def test_session_output_matches_generate(model, base_processor, clip, strategy):
    processor = wrap_processor(base_processor, KeywordScorer(red=range(44, 58)), strategy=strategy)
    inputs = tokenize_chat(processor, build_conversation(clip, QUESTION, nframes=4))
    expected = generate_greedily(model, base_processor, inputs, 4)
    session = VideoSession(model, processor, clip, 4)
    answer = session.ask(QUESTION, max_new_tokens=4, greedy=True)
    assert answer.added_timestamps == inputs.plans[0].added_timestamps != []
    assert answer.reply == base_processor.decode(expected, skip_special_tokens=True).strip()
    log_probs = session.backbone.compute_next_log_probs(
        session.backbone.tokenize_prompt(
            session.backbone.prompt_builder.build_question_prompt(answer.plan, QUESTION, False)
        )
    )
    torch.testing.assert_close(log_probs, model(**inputs).logits[0, -1].log_softmax(-1), atol=1e-4, rtol=0)


def test_beam_search_expands_appended_frames_with_prompt(clip):
    base_processor = build_tiny_processor("smolvlm")
    inputs = tokenize_chat(
        wrap_processor(base_processor, KeywordScorer(red=range(44, 58))), build_conversation(clip, QUESTION, nframes=4)
    )
    assert inputs["pixel_values"].shape[:2] == (1, len(inputs.plans[0].order))
    model = build_tiny_model("smolvlm", base_processor)
    output = model.generate(**inputs, num_beams=2, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(output.logits[0], model(**inputs).logits[:, -1].expand(2, -1), atol=1e-4, rtol=0)


def test_user_images_keep_order_among_added_frames(qwen, clip):
    processor = wrap_processor(qwen[1], KeywordScorer(red=range(44, 58)))
    images = [Image.new("RGB", (56, 56), name) for name in ("red", "blue")]
    messages = build_conversation(clip, QUESTION, nframes=4)
    messages[0]["content"].insert(0, {"type": "image", "image": images[0]})
    messages[0]["content"].append({"type": "image", "image": images[1]})
    batch = [messages, build_conversation(clip, "Is it red?", nframes=4)]
    expected = tokenize_chat(processor, batch, processor_kwargs={"padding": True})
    _, videos = processor.process_vision_info(batch)
    inputs = processor(
        text=render_prompt(processor, batch), images=images, videos=videos, padding=True, return_tensors="pt"
    )
    assert_same_inputs(inputs, expected)
    assert_same_inputs(
        tokenize_chat(processor, batch, processor_kwargs={"padding": True, "images": [images, []]}), expected
    )


def test_two_step_call_drops_added_frames_after_in_place_edit(base_processor, clip):
    processor = wrap_processor(base_processor, KeywordScorer(red=range(44, 58)))
    messages = build_conversation(clip, QUESTION, nframes=4)
    _, (frames,) = processor.process_vision_info(messages)
    frames.zero_()
    (plan,) = processor(text=render_prompt(processor, messages), videos=[frames]).plans
    assert plan.timestamps == BASE_TIMES and not plan.appended and not plan.video.frames.any()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_two_step_call_without_resize_accepts_image_files(name, tmp_path):
    files = [str(tmp_path / f"{index}.png") for index in range(12)]
    for index, file in enumerate(files):
        Image.fromarray(draw_frame(index, 301, 227)).save(file)
    processor = wrap_processor(build_real_size_processor(name), KeywordScorer(red=[5]))
    messages = build_conversation(files, QUESTION, nframes=4)
    _, videos = processor.process_vision_info(messages)
    inputs = processor(text=render_prompt(processor, messages), videos=videos, do_resize=False, return_tensors="pt")
    assert inputs["input_ids"].tolist() == tokenize_chat(processor, messages)["input_ids"].tolist()
    assert inputs.plans[0].added_timestamps == [2.5]


def test_two_videos_share_added_frame_limit(qwen, clips):
    messages = build_conversation(clips[0], "In which video is the red ball?", nframes=4)
    messages[0]["content"].insert(1, {"type": "video", "video": clips[1], "nframes": 4})
    inputs = tokenize_chat(wrap_processor(qwen[1], KeywordScorer(red=[*range(5, 30), *range(170, 195)])), messages)
    first, second = inputs.plans
    assert len(first.added) == len(second.added) == 2
    assert max(first.added_timestamps) < 3 < 7 <= min(second.added_timestamps)
    assert "frames of video 2 most relevant" in qwen[1].decode(inputs["input_ids"][0])


def test_batch_drops_added_frames_for_model_that_stacks_videos(clip):
    processor = wrap_processor(build_other_processor("llava_onevision"), KeywordScorer(red=range(44, 58)))
    batch = [build_conversation(clip, question, nframes=4) for question in (QUESTION, "Summarize the video.")]
    plans = tokenize_chat(processor, batch, processor_kwargs={"padding": True}).plans
    assert [plan.timestamps for plan in plans] == [BASE_TIMES] * 2


def test_auto_adds_no_frames_for_unsupported_language(qwen, clip):
    processor = wrap_processor(qwen[1], "clip")
    for question in ("那只猫是什么颜色？", "Какого цвета кошка?", "?? 🐈"):
        plan = processor.plan(clip, question, nframes=4)
        assert "does not support the question's language" in plan.reason and not plan.pool_scores and not plan.added
    assert processor.plan(clip, "Où est le chat?", nframes=4).pool_scores


def test_scorer_function_works_when_classifier_encoder_is_unavailable(qwen, clip, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(classification, "classify_query", classify_query)
    monkeypatch.setattr(classification, "_failed_downloads", set())
    qwen[1].save_pretrained(tmp_path)
    processor = FrameRepeatProcessor.from_pretrained(
        tmp_path, scorer=KeywordScorer(red=range(44, 58)), cache_dir=tmp_path / "empty"
    )
    assert all(processor.plan(clip, QUESTION, nframes=4).added for _ in range(2))
    assert caplog.text.count("query classifier is unavailable") == 1


def test_search_is_bounded_includes_base_frames_and_finds_peak(qwen, minutes):
    scored_times = []

    def score_frames(video, question):
        scored_times.extend(video.timestamps)
        return [-abs(time - 123.4) for time in video.timestamps]

    plan = wrap_processor(qwen[1], score_frames).plan(minutes, QUESTION, nframes=4)
    assert len(plan.pool_scores) < 60 and min(abs(time - 123.4) for time in plan.added_timestamps) < 1
    assert sorted(scored_times) == plan.pool_timestamps and set(plan.timestamps) <= set(scored_times)
    assert plan.scores.tolist() == pytest.approx([-abs(time - 123.4) for time in plan.timestamps])


def test_auto_finds_event_in_single_base_frame(qwen, minutes):
    processor = wrap_processor(qwen[1], KeywordScorer(red=[333]))
    assert processor.plan(minutes, QUESTION, nframes=4).added_timestamps == [pytest.approx(66.6)]


@pytest.mark.parametrize(
    "question",
    [
        "Which comes first?\nA. a dog\nB. a cat",
        "Does the dog appear before or after the cat?",
        "In what order do they appear?\nA. dog, cat\nB. cat, dog",
        "Put these in order: (1) the dog (2) the cat\nA. 1, 2\nB. 2, 1",
    ],
)
def test_auto_adds_each_event_of_order_question(qwen, clip, question):
    def score_frames(video, question):
        # The dog scores much higher than the cat, so a single query would select only dog frames.
        indices = read_indices(video.frames)
        return [("dog" in question) * 9 * (index < 30) + ("cat" in question) * (80 <= index < 88) for index in indices]

    times = wrap_processor(qwen[1], score_frames).plan(clip, question, nframes=4).added_timestamps
    assert any(time < 3 for time in times) and any(8 <= time < 8.8 for time in times)


def test_auto_inserts_frames_of_order_question_in_place_without_pairs(family, base_processor, clip):
    processor = wrap_processor(base_processor, KeywordScorer(red=range(44, 58), blue=range(10, 20)))
    question = "Which comes first, the red car or the blue car?"
    plan, appended_plan = (
        processor.plan(clip, question, name, nframes=4) for name in ("auto", "auto@placement=after")
    )
    assert plan.added_timestamps == appended_plan.added_timestamps != [] and appended_plan.appended
    assert (not plan.appended and plan.order == sorted(plan.order)) == (family == "smolvlm")


def test_auto_adds_one_frame_per_static_run(qwen, tmp_path):
    path = write_indexed_video(tmp_path / "static.mp4", [*range(30), *[500] * 40, *range(70, 200)])
    plan = wrap_processor(qwen[1], KeywordScorer(red=[500])).plan(path, QUESTION, nframes=64)
    assert read_indices(plan.appended[0].video.frames) == [500]


def test_auto_repeats_decoded_frames_in_place(base_processor, clip):
    frames = read_video(clip, 16)
    plan = wrap_processor(base_processor, KeywordScorer(red=[frames.indices[5]])).plan(frames, QUESTION)
    assert plan.timestamps == frames.timestamps and plan.added == plan.repeated == [5] and not plan.appended
    assert plan.order == sorted(plan.order) and len(plan.order) <= 18


def test_auto_adds_no_frames_for_constant_scores(qwen, clip):
    for video in (clip, read_video(clip, 4)):
        plan = wrap_processor(qwen[1], KeywordScorer(), num_frames=4).plan(video, QUESTION)
        assert (plan.timestamps, plan.order) == (BASE_TIMES, [0, 1, 2, 3]) and "have no peak" in plan.reason


def test_k_sets_added_frame_count(qwen, clip):
    processor = wrap_processor(qwen[1], KeywordScorer(red=range(30, 70)))
    assert [len(processor.plan(clip, QUESTION, f"auto@k={k}", nframes=4).added) for k in (0, 1, 9)] == [0, 1, 9]
    with pytest.raises(ValueError, match=r"k=60 exceeds the \d+ added frames"):
        wrap_processor(processor, context_length=1100).plan(clip, QUESTION, "auto@k=60@candidates=100", nframes=4)
    with pytest.raises(ValueError, match="placement must be 'after' or 'in-place'"):
        processor.plan(clip, QUESTION, "auto@placement=before")


def test_added_frames_are_dropped_when_prompt_exceeds_context(qwen, clip):
    processor = wrap_processor(qwen[1], KeywordScorer(red=range(30, 70)))
    messages = build_conversation(clip, QUESTION, nframes=4)
    # The planner does not count these images, which fill the context.
    messages[0]["content"] += [{"type": "image", "image": Image.new("RGB", (56, 56))}] * 200
    expected = tokenize_chat(processor, messages, strategy="none")
    inputs = tokenize_chat(wrap_processor(processor, context_length=expected["input_ids"].shape[1] + 1), messages)
    assert_same_inputs(inputs, expected)
    assert "context is full" in inputs.plans[0].reason


@pytest.mark.requires_transformers_5_27
def test_quoted_subtitles_are_inserted_in_prompt_and_add_frames(qwen, clip, tmp_path):
    model, base_processor = qwen
    path = tmp_path / "clip.srt"
    path.write_text(
        "1\n00:00:01,000 --> 00:00:02,000\nGood morning\n\n2\n00:00:07,000 --> 00:00:07,600\nMind the gap\n"
    )
    question = "What does the man in red hold when the subtitle 'mind the gap' appears?"
    processor = wrap_processor(base_processor, KeywordScorer(red=range(40, 50)))
    inputs = tokenize_chat(processor, build_conversation(clip, question, nframes=4, subtitles=str(path)))
    (plan,) = inputs.plans
    assert "Good morning" in base_processor.decode(inputs["input_ids"][0]) and plan.question == question
    assert {int(time) for time in plan.added_timestamps} == {4, 7}
    with_cues, without_cues = (VideoSession(model, processor, clip, 4, subtitles=file) for file in (path, None))
    assert with_cues.ask(question, max_new_tokens=1).timestamps == plan.timestamps
    lengths = [
        session.ask("Why?", None, "none", max_new_tokens=1).prompt_tokens for session in (with_cues, without_cues)
    ]
    assert lengths[0] > lengths[1] + 30


def test_custom_scorer_attributes_are_ignored(qwen, clip):
    class CustomScorer:
        temperature, features, can_read = 1e9, "a backbone", None

        def score(self, frames, question):
            return torch.cat([torch.tensor(KeywordScorer(red=range(44, 58))(video, question)) for video in frames])

    for strategy in ("auto", "focus"):
        expected = wrap_processor(qwen[1], KeywordScorer(red=range(44, 58))).plan(clip, QUESTION, strategy, nframes=4)
        actual = wrap_processor(qwen[1], CustomScorer()).plan(clip, QUESTION, strategy, nframes=4)
        assert actual.timestamps == expected.timestamps != BASE_TIMES


@pytest.mark.parametrize("peak_score, has_peak", [(0.02, False), (0.03, True)])
def test_focus_requires_significant_peak_at_scorer_temperature(qwen, clip, encoder_directory, peak_score, has_peak):
    class SinglePeakScorer(SiglipScorer):
        score_temperature = 0.008

        def score(self, frames, question):
            return peak_score * (torch.arange(len(frames)) == 5)

    plan = wrap_processor(qwen[1], SinglePeakScorer(encoder_directory)).plan(clip, QUESTION, "focus", nframes=8)
    assert (len(plan.timestamps) < 8) == has_peak


def test_custom_strategy_instance_and_string_are_dispatched(qwen, clip, monkeypatch, tmp_path):
    monkeypatch.setattr(strategy_module, "STRATEGIES", dict(strategy_module.STRATEGIES))

    class AutoSubclass(AutoStrategy):
        def plan(self, request, query, scorer):
            return request.plan(reason="The subclass ran.")

    @dataclass(frozen=True)
    class FractionStrategy(Strategy):
        action = "fraction"
        share: float = 0.5
        is_reversed: bool = False

        def plan(self, request, query, scorer):
            return request.plan(reason=f"{self.share} {self.is_reversed}")

    strategies = AutoSubclass(), FractionStrategy(share=0.25), "fraction@share=0.75@is_reversed=true"
    with pytest.raises(ValueError, match="no name rebuilds it"):
        wrap_processor(qwen[1], strategy=AutoSubclass()).save_pretrained(tmp_path / "saved")
    reasons = [wrap_processor(qwen[1], strategy=strategy).plan(clip, QUESTION).reason for strategy in strategies]
    assert reasons == ["The subclass ran.", "0.25 False", "0.75 True"]
