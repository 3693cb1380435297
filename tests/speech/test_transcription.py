import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from helpers import KeywordScorer, build_conversation, create_random_frames, render_prompt, tokenize_chat
from tiny_speech_models import TRANSCRIBED_TEXT, save_tiny_whisper, write_tone_video

from framerepeat_hf import FrameRepeatProcessor, VideoSession, load_questions
from framerepeat_hf.data.questions import group_questions_by_video, save_questions, validate_questions
from framerepeat_hf.data.subtitles import Cue, add_subtitles
from framerepeat_hf.scoring import ScorerConfig
from framerepeat_hf.speech import transcription
from framerepeat_hf.speech.whisper import WhisperTranscriber, is_speech_text
from framerepeat_hf.speech.windows import SAMPLE_RATE, AudioWindow, split_into_windows
from framerepeat_hf.utils.caches import DiskCache, FeatureCache
from framerepeat_hf.video import open_video

QUESTION = "What is shown when she talks about the party?"


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    return save_tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    return write_tone_video(tmp_path_factory.mktemp("talk") / "talk.mp4", [(5, 7), (47, 49)], 60, "-ar 16000")


@pytest.fixture(autouse=True)
def transcribed_windows(whisper_directory, monkeypatch):
    """Select the tiny Whisper and an empty memory cache. Return a list of each transcribed window's start."""
    starts, transcribe_window = [], WhisperTranscriber.transcribe_window

    def record_window(self, window):
        starts.append(window.start)
        return transcribe_window(self, window)

    monkeypatch.setattr(WhisperTranscriber, "transcribe_window", record_window)
    monkeypatch.setattr(transcription, "DEFAULT_WHISPER_MODEL", whisper_directory)
    clear_memory_cache(monkeypatch)
    return starts


@pytest.fixture
def processor(qwen):
    return FrameRepeatProcessor.wrap(qwen[1], KeywordScorer())


def clear_memory_cache(monkeypatch):
    monkeypatch.setattr(transcription, "_cache", FeatureCache(2**20))


def get_intervals(cues):
    return [(round(cue.start), round(cue.end)) for cue in cues]


def test_transcript_has_video_times_and_guides_added_frames(processor, talk):
    messages = build_conversation(talk, QUESTION, nframes=4, subtitles="transcribe")
    inputs = tokenize_chat(processor, messages)
    (plan,) = inputs.plans
    assert get_intervals(plan.cues) == [(5, 7), (47, 49)]
    assert [round(time) for time in plan.added_timestamps] == [6, 48]
    for prompt in (processor.decode(inputs["input_ids"][0]), render_prompt(processor, messages)):
        assert prompt.count(f" s] {TRANSCRIBED_TEXT}\n") == 2


def test_transcription_is_off_by_default(processor, talk, transcribed_windows):
    assert processor.plan(talk, QUESTION, nframes=4).cues == () and transcribed_windows == []


def test_trimmed_video_transcribes_only_its_windows(processor, talk, transcribed_windows):
    plan = processor.plan(Path(talk).read_bytes(), QUESTION, nframes=4, subtitles="transcribe", video_start=40)
    assert get_intervals(plan.cues) == [(47, 49)] and len(transcribed_windows) == 1


def test_video_without_speech_has_no_cues(processor, clip, tmp_path, transcribed_windows):
    for video in (clip, write_tone_video(tmp_path / "silent.mp4", []), create_random_frames()):
        plan, reference = (processor.plan(video, QUESTION, subtitles=value) for value in ("transcribe", None))
        assert plan.cues == () and plan.timestamps == reference.timestamps
        assert plan.reason == f"{reference.reason} No speech was found to transcribe."
    assert transcribed_windows == []


def test_cues_are_cached_by_content_and_model(talk, tmp_path, monkeypatch, transcribed_windows):
    config = ScorerConfig(disk=DiskCache(tmp_path / "cache"))
    cues = transcription.transcribe_video(open_video(talk), "", config)
    clear_memory_cache(monkeypatch)
    copy = shutil.copy(talk, tmp_path / "copy.mp4")
    assert transcription.transcribe_video(open_video(copy), "", config) == cues and len(transcribed_windows) == 2
    transcription.transcribe_video(open_video(copy), save_tiny_whisper(tmp_path / "other", bias=90.0), config)
    assert len(transcribed_windows) == 4
    shutil.copy(write_tone_video(tmp_path / "edited.mp4", [(2, 4)]), copy)
    assert get_intervals(transcription.transcribe_video(open_video(copy), "", config)) == [(2, 4)]


def test_partial_transcription_is_resumed(talk, tmp_path, monkeypatch, transcribed_windows):
    config = ScorerConfig(disk=DiskCache(tmp_path))
    transcription.transcribe_video(open_video(talk), "", config, end=20)
    clear_memory_cache(monkeypatch)
    assert len(transcription.transcribe_video(open_video(talk), "", config)) == len(transcribed_windows) == 2


def test_invalid_arguments_are_rejected(processor, talk, tmp_path):
    with pytest.raises(ValueError, match="subtitle_offset=3 requires a subtitle file"):
        processor.plan(talk, QUESTION, subtitles="transcribe", subtitle_offset=3)
    with pytest.raises(OSError, match="transcription model '.*missing' could not be loaded"):
        processor.plan(talk, QUESTION, subtitles=f"transcribe:{tmp_path}/missing")


@pytest.mark.parametrize(
    ("symbols", "expected_intervals", "expected_resume_time"),
    [
        ([0, "a", 2, 3, "b", 5], [(10, 12), (13, 15)], None),
        ([0, "a", 2, 3], [(10, 12)], 12),
        ([0, "a", 2, 2, "b"], [(10, 12)], 12),
        ([1, "a"], [(11, 20)], None),
    ],
)
def test_timestamp_tokens_are_parsed(whisper_directory, symbols, expected_intervals, expected_resume_time):
    transcriber = WhisperTranscriber.get_shared(whisper_directory, ScorerConfig())
    first_id = transcriber.model.generation_config.no_timestamps_token_id + 1
    token_ids = [256 if isinstance(symbol, str) else first_id + 50 * symbol for symbol in symbols]
    window = AudioWindow(10.0, np.zeros(10 * SAMPLE_RATE), np.ones(100, bool))
    segments, resume_time = transcriber._parse_segments(token_ids, window)
    assert segments == [Cue(*interval, TRANSCRIBED_TEXT) for interval in expected_intervals]
    assert resume_time == expected_resume_time


def test_repetition_loops_and_punctuation_are_not_speech():
    assert list(map(is_speech_text, ["No, no, no.", "好", "Thank you. " * 20, "...", "♪"])) == [True] * 2 + [False] * 3


@pytest.mark.parametrize("seed", range(5))
def test_windows_contain_each_utterance_whole(seed):
    rng = np.random.default_rng(seed)
    durations = np.stack([rng.choice([1, 2, 50], 12), rng.uniform(1, 10, 12)], axis=1)  # pause, utterance
    intervals = (durations.cumsum() * SAMPLE_RATE).astype(int).reshape(-1, 2)
    audio = rng.normal(0, 0.001, intervals.max() + SAMPLE_RATE).astype(np.float32)
    for start, end in intervals:
        audio[start:end] *= 100
    windows = list(split_into_windows(np.array_split(audio, 301)))
    for start, end in intervals / SAMPLE_RATE:
        assert sum(window.start <= start and end <= window.end for window in windows) == 1
    for window in windows:
        assert len(window.samples) <= 30 * SAMPLE_RATE
        assert np.array_equal(window.samples, audio[round(window.start * SAMPLE_RATE) :][: len(window.samples)])


def test_stationary_noise_and_clicks_have_no_windows():
    noise = np.random.default_rng(0).normal(0, 0.1, 40 * SAMPLE_RATE).astype(np.float32)
    hum, click = np.sin(np.arange(len(noise)) * 2 * np.pi * 50 / SAMPLE_RATE), np.arange(len(noise)) == 5000
    for audio in (noise, noise.cumsum() / 100, hum, click):
        assert list(split_into_windows([audio.astype(np.float32)])) == []


def test_memory_does_not_grow_with_audio_duration():
    tone = np.sin(np.arange(SAMPLE_RATE, dtype=np.float32))
    tracemalloc.start()
    try:
        window_count = sum(1 for _ in split_into_windows(tone * (second % 2) for second in range(3600)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert window_count >= 120 and peak_bytes < 20 * 2**20  # The whole hour has 220 MiB.


def test_question_rows_accept_transcribe(talk, tmp_path):
    row = {"video": talk, "question": QUESTION, "answer": "A slide"}
    questions = load_questions([row | {"subtitles": "transcribe"}, row])
    validate_questions(questions)
    save_questions(questions, tmp_path / "questions.jsonl")
    assert [question.subtitles for question in load_questions(tmp_path / "questions.jsonl")] == ["transcribe", None]
    assert len(group_questions_by_video(questions)) == 2
    with pytest.raises(ValueError, match="subtitles='transcribe' is not supported for training"):
        add_subtitles(questions[0])


@pytest.mark.requires_transformers_5_27
def test_session_transcribes_once(qwen, processor, talk, transcribed_windows):
    session = VideoSession(qwen[0], processor, talk, 4, subtitles="transcribe")
    for answer in (session.ask(QUESTION, max_new_tokens=1), session.chat(QUESTION, max_new_tokens=1)):
        assert [round(time) for time in answer.added_timestamps] == [6, 48]
    assert TRANSCRIBED_TEXT in session.history[0]["content"] and len(transcribed_windows) == 2


@pytest.mark.requires_transformers_5_27
def test_ask_and_eval_accept_transcribe_flag(model_directory, talk, tmp_path):
    flags = ["--model", model_directory, "--num-frames", 4, "--max-new-tokens", 1, "--transcribe"]
    record = json.loads(run_command("ask", talk, QUESTION, "--json", *flags))
    assert {6, 48} <= set(map(round, record["added_timestamps"]))
    row = {"video": talk, "question": QUESTION, "options": ["a cake", "a map"], "answer": "A"}
    (tmp_path / "questions.jsonl").write_text(json.dumps(row))
    run_command("ask", tmp_path / "questions.jsonl", "--output", tmp_path / "answers.jsonl", *flags)
    assert {6, 48} <= set(map(round, json.loads((tmp_path / "answers.jsonl").read_bytes())["evidence_times"]))
    arguments = ["eval", tmp_path / "questions.jsonl", "--output", tmp_path / "results.jsonl"]
    run_command(*arguments, *flags)
    assert "questions" in run_command(*arguments, *flags[:-1], status=1)
