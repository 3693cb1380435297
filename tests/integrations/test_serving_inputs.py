import base64
import json
import re
from io import BytesIO

import numpy as np
import pytest
from helpers import (
    KeywordScorer,
    assert_same_inputs,
    build_conversation,
    build_ranking_scorer,
    count_server_tokens,
    tokenize_chat,
)
from indexed_videos import read_indices
from other_models import OTHER_FAMILIES, build_other_processor
from PIL import Image
from tiny_models import build_tiny_processor
from transformers.image_utils import load_image

from framerepeat_hf import FrameRepeatProcessor, to_openai_request, to_vllm_input

EXPECTED_INDICES = [0, 33, 33, 66, 66, 99]


@pytest.fixture
def subtitles(tmp_path):
    (tmp_path / "clip.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nWe have lift-off.\n")
    return tmp_path / "clip.srt"


def test_vllm_input_reproduces_repeat_inputs_with_base_processor(family, base_processor, clip):
    processor, messages = (
        FrameRepeatProcessor.wrap(base_processor, build_ranking_scorer(1, 2), num_repeats=2),
        build_conversation(clip, nframes=4),
    )
    if family == "smolvlm":
        with pytest.raises(ValueError, match="Qwen"):
            to_vllm_input(processor, messages)
        return
    request = to_vllm_input(processor, messages)
    ((frames, metadata),) = request["multi_modal_data"]["video"]
    assert read_indices(frames.transpose(0, 3, 1, 2)) == metadata["frames_indices"] == EXPECTED_INDICES
    assert metadata.pop("do_sample_frames") is False
    call = {"text": request["prompt"], "videos": [frames], "video_metadata": [metadata], "return_tensors": "pt"}
    assert_same_inputs(base_processor(**call, **request["mm_processor_kwargs"]), tokenize_chat(processor, messages))


def test_vllm_request_serializes_repeats_and_frame_indices(qwen, clip):
    processor = FrameRepeatProcessor.wrap(qwen[1], build_ranking_scorer(1, 2), num_repeats=2)
    body = json.loads(
        json.dumps(
            to_openai_request(processor, build_conversation(clip, nframes=4), "served", form="vllm", max_tokens=9)
        )
    )
    video, text = body["messages"][0]["content"]
    media_type, data = video["video_url"]["url"].split(",", 1)
    frames = np.stack([Image.open(BytesIO(base64.b64decode(jpeg))) for jpeg in data.split(",")])
    assert (media_type, text["text"], body["model"], body["max_tokens"]) == (
        "data:video/jpeg;base64",
        "What happens?",
        "served",
        9,
    )
    assert (
        read_indices(frames.transpose(0, 3, 1, 2))
        == body["media_io_kwargs"]["video"]["frames_indices"]
        == EXPECTED_INDICES
    )
    with pytest.raises(ValueError, match="exactly one video in messages, got 2"):
        to_openai_request(processor, build_conversation(clip) * 2, form="vllm")


def parse_plain_frames(content):
    """Return the timestamps and frame indices of a plain request's images."""
    times = [float(match) for part in content for match in re.findall(r"^\n([\d.]+) s:$", part.get("text", ""))]
    urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
    frames = [np.array(load_image(url)).transpose(2, 0, 1) for url in urls]
    return times, [read_indices([frame])[0] for frame in frames]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm", *OTHER_FAMILIES])
def test_plain_request_has_timestamped_images_within_context_length(name, clips, subtitles):
    base_processor = build_other_processor(name) if name in OTHER_FAMILIES else build_tiny_processor(name)
    processor = FrameRepeatProcessor.wrap(base_processor, build_ranking_scorer(1, 2), num_repeats=2)
    messages = build_conversation(clips[0], nframes=4, subtitles=subtitles) + build_conversation(clips[1], nframes=4)
    body = json.loads(json.dumps(to_openai_request(processor, messages, "served", form="plain", max_tokens=9)))
    first, second = (message["content"] for message in body["messages"])
    assert set(body) == {"model", "messages", "max_tokens"}
    assert parse_plain_frames(first) == ([index / 10 for index in EXPECTED_INDICES], EXPECTED_INDICES)
    assert parse_plain_frames(second)[1] == [100 + index for index in EXPECTED_INDICES]
    assert "We have lift-off." in first[-2]["text"] and first[-1]["text"] == "What happens?"

    def count_request_tokens(processor):
        body = to_openai_request(processor, build_conversation(clips[0]), form="plain", strategy="repeat:random")
        return count_server_tokens(base_processor, body)

    token_budget = count_request_tokens(processor) * 2 // 3
    # The test tokenizer uses one token per character of the timestamps and the heading.
    assert (
        count_request_tokens(FrameRepeatProcessor.wrap(processor, context_length=1024 + token_budget))
        < token_budget + 100
    )


def test_vllm_input_and_request_include_subtitles(qwen, clip, subtitles):
    processor, messages = FrameRepeatProcessor.wrap(qwen[1], "random"), build_conversation(clip, subtitles=subtitles)
    assert "We have lift-off." in to_vllm_input(processor, messages)["prompt"]
    assert "We have lift-off." in str(to_openai_request(processor, messages, form="vllm")["messages"])


def test_openai_request_merges_fields_and_validates_form(qwen, clip):
    processor, messages = FrameRepeatProcessor.wrap(qwen[1], "random"), build_conversation(clip, nframes=40)
    body = to_openai_request(
        processor, messages, "m", form="vllm", media_io_kwargs={"video": {"custom": 1}, "image": {"custom": 2}}
    )
    video = body["media_io_kwargs"]["video"]
    assert video["num_frames"] == len(video["frames_indices"]) == 40 and video["custom"] == 1
    assert set(to_openai_request(processor, messages)) == {"model", "messages"}
    for arguments, message in [({"form": "images"}, "'plain'"), ({"form": "plain", "strategy": "emphasis"}, "hook")]:
        with pytest.raises(ValueError, match=message):
            to_openai_request(processor, messages, **arguments)


@pytest.mark.parametrize("form", ["plain", "vllm"])
@pytest.mark.parametrize(
    "fields",
    [
        {"mm_processor_kwargs": {"fps": 0.2}},
        {"mm_processor_kwargs": {"videos_kwargs": {"max_pixels": 9}}},
        {"media_io_kwargs": {"video": {"num_frames": 2}}},
    ],
)
def test_openai_request_rejects_sampling_arguments(qwen, clip, form, fields):
    with pytest.raises(ValueError, match="would have no effect"):
        to_openai_request(FrameRepeatProcessor.wrap(qwen[1]), build_conversation(clip), form=form, **fields)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "internvl"])
def test_plain_request_appends_added_frames_after_base_frames(name, clip):
    base_processor = build_other_processor(name) if name in OTHER_FAMILIES else build_tiny_processor(name)
    processor = FrameRepeatProcessor.wrap(base_processor, KeywordScorer(red=range(44, 58)))
    (message,) = to_openai_request(processor, build_conversation(clip, "Is it red?", nframes=4))["messages"]
    base_times, indices = parse_plain_frames(message["content"])
    added_times = re.findall(r"<([\d.]+) seconds>", "".join(part.get("text", "") for part in message["content"]))
    assert base_times == [0, 3.3, 6.6, 9.9] and indices[:4] == [0, 33, 66, 99] and len(indices) > 5
    assert [round(10 * float(time)) for time in added_times] == indices[4:] and set(indices[4:]) <= set(range(44, 58))


def test_vllm_input_reproduces_auto_inputs_with_base_processor(qwen, clip):
    processor = FrameRepeatProcessor.wrap(qwen[1], KeywordScorer(red=range(44, 58)))
    messages = build_conversation(clip, "Is it red?", nframes=4)
    request = to_vllm_input(processor, messages)
    ((frames, metadata),), images = request["multi_modal_data"]["video"], request["multi_modal_data"]["image"]
    del metadata["do_sample_frames"]
    call = {"text": request["prompt"], "videos": [frames], "images": images, "return_tensors": "pt"}
    inputs = qwen[1](
        **call, videos_kwargs={"video_metadata": [metadata], "do_sample_frames": False, "do_resize": False}
    )
    assert_same_inputs(inputs, tokenize_chat(processor, messages))
