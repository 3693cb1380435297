"""Time scoring and answering with real weights, on MSR-VTT clips that were not used for tuning."""

import tempfile
from dataclasses import replace
from functools import partial

import recipe
import torch
import transformers as tf
from joined_clips import build_excerpt
from measure import SMOLVLM, build_messages, print_row, time_call

from framerepeat_hf import FrameRepeatProcessor, Revisor, VideoSession, emphasize, read_video
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.filtering import filter_questions
from framerepeat_hf.generation import CachedModelRunner, Prompt
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.scoring import ClipScorer, ProbeScorer, SiglipScorer

FRAME_COUNT, SAMPLE_COUNT = 8, 5


def measure_clip_scorer():
    path, _ = build_excerpt(160, 4)
    video = read_video(path, recipe.TIMED_FRAME_COUNT, size=(336, 616))
    for scorer in (ClipScorer(), SiglipScorer()):
        scorer.score(read_video("examples/demo.mp4", 1), "Who?")  # The baselines also exclude weight loading.
    seconds = time_call(lambda: ClipScorer().score(video, "What?"))
    baseline_seconds = len(video) * recipe.measure_seconds_per_frame(path)
    print_row(f"`clip` scorer: {len(video)} frames", seconds, "open_clip", baseline_seconds)


def generate_baseline_answer(model, base_processor, question, frame_count, **generate_kwargs):
    video = read_video(question.video, frame_count)
    messages = build_messages("video", format_question_prompt(question.question, question.options))
    text = base_processor.apply_chat_template(messages, add_generation_prompt=True)
    video_kwargs = {"videos": [video.frames], "video_metadata": [video.metadata()], "do_sample_frames": False}
    inputs = base_processor(text=text, **video_kwargs, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=3, **generate_kwargs)


def measure_session(model, base_processor, strategy, first_clip_index, clip_count):
    """Time decoding, scoring and answering. The baseline costs the same for every question, so one is timed."""
    path, questions = build_excerpt(first_clip_index, clip_count)
    baseline_seconds = time_call(lambda: generate_baseline_answer(model, base_processor, questions[0], FRAME_COUNT))
    ask = partial(VideoSession(model, base_processor, path, FRAME_COUNT, strategy=strategy).ask, max_new_tokens=3)
    durations = [time_call(partial(ask, question.question, question.options)) for question in questions[:4]]
    job = f"`VideoSession`, `{strategy}`, {clip_count} clips, {FRAME_COUNT} frames"
    print_row(f"{job}: one question", durations[0], "base model", baseline_seconds)
    print_row(f"{job}: four questions", sum(durations), "base model (1 timed)", 4 * baseline_seconds)


def measure_filtering(model, base_processor):
    _, questions = build_excerpt(190, 1)
    sampling = {"do_sample": True, "num_return_sequences": SAMPLE_COUNT}
    baseline_seconds = time_call(lambda: generate_baseline_answer(model, base_processor, questions[0], 4, **sampling))
    with tempfile.TemporaryDirectory() as directory:
        arguments = model, questions, f"{directory}/kept.jsonl", GainSettings(num_frames=4), SAMPLE_COUNT
        seconds = time_call(lambda: filter_questions(*arguments, processor=base_processor))
    print_row(f"`filter`: {SAMPLE_COUNT} samples, 4 frames", seconds, "`num_return_sequences`", baseline_seconds)


def measure_emphasis(model, base_processor):
    path, (question,) = build_excerpt(191, 1)
    video, text = read_video(path, FRAME_COUNT), format_question_prompt(question.question, question.options)
    processor = FrameRepeatProcessor.wrap(base_processor, strategy="emphasis")
    runner = CachedModelRunner(model, base_processor)
    print_row(f"`probe` scorer: {FRAME_COUNT} frames", time_call(lambda: ProbeScorer(runner).score(video, text)))

    # Both sides exclude the vision tower, which maximizes the relative overhead of emphasis.
    prompt = runner.prompt_builder.build_question_prompt(processor.plan(video, text, "none"), text, True)
    tokens = runner.tokenize_prompt(prompt)
    vision_inputs = runner.adapter.build_feature_inputs(runner.get_vision_features(tokens, 0, len(tokens)))
    generate_kwargs = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "use_cache": True}
    durations = {1: [], 4: []}
    for strength in (1, 4) * 3:
        with emphasize(model, processor, build_messages(video, text), strength) as inputs:
            generate = partial(model.generate, inputs["input_ids"], **vision_inputs, **generate_kwargs)
            durations[strength].append(time_call(generate))
    job = "`generate` under `emphasize`: 24 tokens"
    print_row(job, min(durations[4]), "no emphasis", min(durations[1]), "language model only")


def measure_revisor_prefill(model, base_processor):
    """Time stage 2 on a segment that shares no frame with stage 1, so that all of its frames are encoded."""
    settings = {"sparse_frames": 4, "dense_frames": 4, "max_trace_tokens": 8, "draw_timestamps": False}
    revisor = Revisor(model, base_processor, **settings)
    path, (question,) = build_excerpt(192, 1)
    transcript = revisor.answer(path, question.question, question.options, segments=[(4, 6)], greedy=True).transcript
    is_generated, token_ids = transcript.generated, transcript.prompt.ids
    first_length = len(token_ids) - len(is_generated) + is_generated.index(False)
    second_length = len(token_ids) - is_generated[::-1].index(False, 1)
    first_stage = revisor.backbone.tokenize_prompt(Prompt(token_ids[:first_length], transcript.prompt.plans[:1]))
    second_stage = revisor.backbone.tokenize_prompt(replace(transcript.prompt, ids=token_ids[:second_length]))
    warm_runner, cold_runner = CachedModelRunner(model, base_processor), CachedModelRunner(model, base_processor)
    warm_runner.compute_next_log_probs(first_stage)
    seconds = time_call(lambda: warm_runner.compute_next_log_probs(second_stage))
    baseline_seconds = time_call(lambda: cold_runner.compute_next_log_probs(second_stage))
    print_row("`Revisor`: stage 2 prefill, 4 + 4 frames", seconds, "an uncached pass", baseline_seconds)


def main():
    measure_clip_scorer()
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    base_processor = tf.AutoProcessor.from_pretrained(SMOLVLM)
    measure_session(model, base_processor, "auto", 170, 8)
    measure_session(model, base_processor, "emphasis", 180, 4)
    measure_filtering(model, base_processor)
    measure_emphasis(model, base_processor)
    measure_revisor_prefill(model, base_processor)
