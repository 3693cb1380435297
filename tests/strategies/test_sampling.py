"""Frame counts and sizes against the base processor, with the released models' settings."""

from fractions import Fraction
from unittest.mock import Mock

import pytest
import torch
from helpers import KeywordScorer, build_conversation, count_server_tokens, tokenize_chat
from indexed_videos import write_indexed_video
from tiny_models import build_real_size_processor, build_tiny_config, build_tiny_processor
from transformers.video_utils import VideoMetadata

from framerepeat_hf import FrameRepeatProcessor, VideoSession, to_openai_request
from framerepeat_hf.models.template_parser import Turn
from framerepeat_hf.strategies import AutoStrategy, ProcessorConfig, context
from framerepeat_hf.strategies import request as request_module
from framerepeat_hf.video import open_video
from framerepeat_hf.video.sampling_config import SamplingConfig

QUESTION = "Where is the red ball?"


def build_processor(name, **settings):
    return FrameRepeatProcessor.wrap(build_real_size_processor(name), KeywordScorer(red=range(7, 30)), **settings)


def get_grid(processor, plan):
    return processor.adapter.build_metadata_outputs([plan])["video_grid_thw"][0].tolist()


@pytest.fixture(scope="module")
def video_1080p(tmp_path_factory):
    """10 seconds of 1080p."""
    return write_indexed_video(tmp_path_factory.mktemp("video") / "a.mp4", range(30), 3, (1920, 1080))


@pytest.fixture(scope="module")
def long_video_720p(tmp_path_factory):
    """10 minutes of 720p."""
    return write_indexed_video(tmp_path_factory.mktemp("video") / "a.mp4", range(150), Fraction(1, 4), (1280, 720))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("arguments", [{"fps": 2}, {"fps": 0.5}, {"num_frames": 8}])
def test_call_arguments_match_base_processor_sampling(video_1080p, name, arguments):
    processor = build_processor(name, strategy="none")
    video_processor = processor.video_processor
    indices = video_processor.sample_frames(VideoMetadata(30, 3, duration=10), **arguments).tolist()
    frames = torch.zeros(1, 3, 1080, 1920, dtype=torch.uint8).expand(len(indices), -1, -1, -1)
    (expected_grid,) = video_processor([frames], do_sample_frames=False)["video_grid_thw"].tolist()
    for call in (arguments, {"videos_kwargs": arguments}):
        (request_plan,) = processor.plan_messages(build_conversation(video_1080p), arguments=call)
        assert request_plan.video.indices == indices
        assert get_grid(processor, request_plan) == expected_grid


def test_smolvlm_frame_limit_applies_at_high_fps(minutes):
    processor = FrameRepeatProcessor.wrap(build_tiny_processor("smolvlm"), strategy="none")
    assert processor.plan_messages(build_conversation(minutes), arguments={"fps": 4})[0].budget == 64


def test_input_is_rejected_only_above_max_position_embeddings(tmp_path):
    base_processor = build_real_size_processor("qwen2_5_vl")
    frames = torch.zeros(1, 3, 560, 1008, dtype=torch.uint8).expand(100, -1, -1, -1)
    assert FrameRepeatProcessor.wrap(base_processor).plan(frames, QUESTION, "none").budget == 100
    base_processor.save_pretrained(tmp_path)
    build_tiny_config(
        "qwen2_5_vl", base_processor.tokenizer, text_overrides={"max_position_embeddings": 32_768}
    ).save_pretrained(tmp_path)
    for processor in (
        FrameRepeatProcessor.from_pretrained(tmp_path),
        FrameRepeatProcessor.wrap(type(base_processor).from_pretrained(tmp_path)),
    ):
        with pytest.raises(ValueError, match="36,000 tokens, but the context limit is 32,768"):
            processor.plan(frames, QUESTION, "none")


def test_default_sampling_reduces_size_before_frame_count(long_video_720p):
    processor = build_processor("qwen2_5_vl")
    plan, base_plan = (processor.plan(long_video_720p, QUESTION, strategy) for strategy in ("auto", "none"))
    assert plan.budget == 128 and get_grid(processor, plan) == get_grid(processor, base_plan)
    assert len(plan.added) == 16
    token_count = processor.adapter.count_tokens_for_frames(128 + 2 * 16, processor.adapter.get_plan_input_size(plan))
    assert 28_000 < token_count < 32_768


def test_added_frames_are_enlarged_only_if_base_frames_are_downscaled(long_video_720p):
    processor = build_processor("qwen3_vl")
    plan = processor.plan(long_video_720p, QUESTION)
    assert plan.appended[0].video.frames[0].numel() > 1.5 * plan.video.frames[0].numel()
    plan = processor.plan(long_video_720p, QUESTION, nframes=8, max_pixels=320 * 576)
    assert plan.appended[0].video.frames.shape[1:] == plan.video.frames.shape[1:]


def test_later_turn_does_not_resize_earlier_video(long_video_720p):
    processor, messages = build_processor("qwen2_5_vl", strategy="none"), build_conversation(long_video_720p, QUESTION)
    later = [
        {"role": "assistant", "content": "It is red. " * 400},
        *build_conversation(long_video_720p, "And here?", nframes=2),
    ]
    before, after = (get_grid(processor, processor.plan_messages(chat)[0]) for chat in (messages, messages + later))
    assert before == after


def test_plain_request_counts_frames_as_image_tokens(minutes):
    processor = build_processor("qwen3_vl", context_length=8192)
    body = to_openai_request(processor, build_conversation(minutes, QUESTION), form="plain")
    assert 6000 < count_server_tokens(build_real_size_processor("qwen3_vl"), body) < 8192


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("has_subtitles", [True, False])
def test_oversized_text_is_rejected_before_scoring(qwen, clip, tmp_path, has_subtitles):
    path = tmp_path / "long.srt"
    path.write_text("".join(f"{index}\n00:00:01,000 --> 00:00:02,000\nLine {index}\n\n" for index in range(40_001)))
    sampling, question = ({"subtitles": path}, QUESTION) if has_subtitles else ({}, "Is it red? " * 20_000)
    processor = FrameRepeatProcessor.wrap(qwen[1], KeywordScorer())
    expected = f"subtitles={path} has" if has_subtitles else "text of the prompt has"
    with pytest.raises(ValueError, match=expected):
        tokenize_chat(processor, build_conversation(open_video(clip), question, **sampling))
    with pytest.raises(ValueError, match=expected):
        VideoSession(qwen[0], processor, clip, **sampling).ask(question)
    assert processor.scorer.function.scored_count == 0


def test_single_turn_text_is_tokenized_once_and_subtitles_are_read_once(clip, tmp_path, monkeypatch):
    path = tmp_path / "clip.srt"
    path.write_text("1\n00:00:01,000 --> 00:00:02,000\nGood morning\n")
    read_subtitles = Mock(wraps=request_module.read_subtitles)
    count_text_tokens = Mock(wraps=context.count_text_tokens)
    monkeypatch.setattr(request_module, "read_subtitles", read_subtitles)
    monkeypatch.setattr(context, "count_text_tokens", count_text_tokens)
    turns, videos = [Turn("user", ["", QUESTION * 20])], [(clip, SamplingConfig(subtitles=path))]
    adapter = build_processor("qwen3_vl").adapter
    (request,) = context.open_requests(ProcessorConfig(), adapter, AutoStrategy(), turns, videos)
    assert [cue.text for cue in request.cues] == ["Good morning"]
    assert read_subtitles.call_count == count_text_tokens.call_count == 1
