"""Requests through vLLM's request policy, media reader and multimodal processor. `tox -e vllm` runs these."""

import json
import re
import shlex
from importlib.resources import files
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers as tf
from helpers import build_conversation, tokenize_chat
from indexed_videos import draw_frame, read_indices
from PIL import Image
from tiny_models import QWEN_TOKENS, build_byte_tokenizer, build_tiny_config

from framerepeat_hf import FrameRepeatProcessor, to_openai_request, to_vllm_input

pytest.importorskip("vllm")

from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.renderers.chat_utils.chat_message import parse_chat_messages
from vllm.renderers.hf import safe_apply_chat_template
from vllm.renderers.types import MultiModalRequestPolicy

QUESTION = "Where is the rocket?"
SERVING_DOCUMENT = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
COMMAND = shlex.split(re.search(r"^.*vllm serve Qwen.*$", SERVING_DOCUMENT.replace("\\\n", ""), re.MULTILINE)[0])
# The settings of Qwen2.5-VL-7B-Instruct and Qwen3-VL-8B-Instruct, with their context lengths.
QWEN3 = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SETTINGS = {
    "qwen2_5_vl": (
        tf.Qwen2_5_VLProcessor,
        tf.Qwen2VLVideoProcessor,
        {},
        (3136, 12_845_056),
        (3136, 12_845_056),
        32_768,
    ),
    "qwen3_vl": (
        tf.Qwen3VLProcessor,
        tf.Qwen3VLVideoProcessor,
        QWEN3,
        (65_536, 16_777_216),
        (4096, 25_165_824),
        262_144,
    ),
}


class VllmFrontend:
    """Converts a request body to the engine's input, using a model config without weights."""

    def __init__(self, family, directory):
        processor_class, video_processor_class, common, image_pixels, video_pixels, context = SETTINGS[family]
        image, video = (
            {"shortest_edge": min_pixels, "longest_edge": max_pixels}
            for min_pixels, max_pixels in (image_pixels, video_pixels)
        )
        tokenizer = build_byte_tokenizer(QWEN_TOKENS, image_token="<|image_pad|>", video_token="<|video_pad|>")
        tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{family}.jinja").read_text(encoding="utf-8")
        parts = tf.Qwen2VLImageProcessor(size=image, **common), tokenizer, video_processor_class(size=video, **common)
        processor_class(*parts, chat_template=tokenizer.chat_template).save_pretrained(directory)
        config = build_tiny_config(family, tokenizer, text_overrides={"max_position_embeddings": context})
        config.architectures = [processor_class.__name__.replace("Processor", "ForConditionalGeneration")]
        config.save_pretrained(directory)
        self.config = ModelConfig(str(directory))
        self.processor = MULTIMODAL_REGISTRY.create_processor(self.config)
        self.tokenizer = self.processor.info.get_tokenizer()

    def parse_request(self, body, flags):
        request = ChatCompletionRequest(**json.loads(json.dumps(body)))
        kwargs = {"mm_processor_kwargs": request.mm_processor_kwargs, "media_io_kwargs": request.media_io_kwargs}
        MultiModalRequestPolicy(trust_request_mm_kwargs="--trust-request-mm-kwargs" in flags).validate(**kwargs)
        chat, data, _ = parse_chat_messages(request.messages, self.config, content_format="openai", **kwargs)
        text = safe_apply_chat_template(self.config, self.tokenizer, chat, tokenize=False, add_generation_prompt=True)
        return {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": request.mm_processor_kwargs or {}}

    def process_request(self, request):
        items = self.processor.info.parse_mm_data(request["multi_modal_data"])
        ids = self.tokenizer.encode(request["prompt"], add_special_tokens=False)
        result = self.processor(ids, items, hf_processor_mm_kwargs=request["mm_processor_kwargs"])
        assert len(result["prompt_token_ids"]) < self.config.max_model_len
        return result


@pytest.fixture(scope="module", params=SETTINGS)
def server(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for assignment in COMMAND[: COMMAND.index("vllm")]:
            patch.setenv(*assignment.split("="))
        yield VllmFrontend(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def processor(server):
    def score_frames(video, question):
        return [-abs(time - 7) for time in video.timestamps]

    return FrameRepeatProcessor.from_pretrained(server.config.model, scorer=score_frames)


@pytest.fixture(scope="module")
def two_minute_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 3, options={"preset": "ultrafast", "g": "15"}, width=1280, height=720)
        for index in range(360):
            small = av.VideoFrame.from_ndarray(draw_frame(index))
            container.mux(stream.encode(small.reformat(1280, 720, "yuv420p", interpolation="POINT")))
        container.mux(stream.encode())
    return str(path)


def assert_matches_inputs(result, expected):
    assert result["prompt_token_ids"] == expected["input_ids"][0].tolist()
    (video,) = result["mm_kwargs"]["video"]
    assert video["video_grid_thw"].data.tolist() == expected["video_grid_thw"][0].tolist()
    if "second_per_grid_ts" in expected:
        assert float(video["second_per_grid_ts"].data) == pytest.approx(float(expected["second_per_grid_ts"]), 0.01)


def test_vllm_request_matches_local_tokens(server, processor, two_minute_video):
    messages = build_conversation(two_minute_video, QUESTION)
    body, expected = to_openai_request(processor, messages, form="vllm"), tokenize_chat(processor, messages)
    with pytest.raises(VLLMValidationError, match="trust-request-mm-kwargs"):
        server.parse_request(body, flags=[])
    request, (plan,) = server.parse_request(body, COMMAND), expected.plans
    frames = np.asarray(server.processor.info.parse_mm_data(request["multi_modal_data"])["video"].get(0)[0])
    assert read_indices(frames.transpose(0, 3, 1, 2)) == [plan.video.indices[index] for index in plan.video_order]
    assert len(frames) > 32 and plan.added and expected["input_ids"].shape[1] > 10_000
    assert_matches_inputs(server.process_request(request), expected)


def test_plain_request_requires_no_server_flags(server, processor, two_minute_video):
    request = server.parse_request(
        to_openai_request(processor, build_conversation(two_minute_video, QUESTION)), flags=[]
    )
    assert len(server.process_request(request)["mm_kwargs"]["image"]) > 32


def test_vllm_inputs_include_subtitles_and_images(server, processor, clip, tmp_path):
    (tmp_path / "clip.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nWe have lift-off.\n")
    messages = build_conversation(clip, QUESTION, nframes=40, subtitles=tmp_path / "clip.srt")
    messages[0]["content"].insert(0, {"type": "image", "image": Image.new("RGB", (300, 200), "red")})
    expected = tokenize_chat(processor, messages)
    assert "We have lift-off." in processor.decode(expected["input_ids"][0])
    assert_matches_inputs(
        server.process_request(server.parse_request(to_openai_request(processor, messages, form="vllm"), COMMAND)),
        expected,
    )
    assert_matches_inputs(server.process_request(to_vllm_input(processor, messages)), expected)


def test_fractional_frame_indices_preserve_timestamps(server, processor):
    metadata = {"frames_indices": [0, 0.9, 1.9, 2.9], "fps": 0.5, "total_num_frames": 4}
    messages = build_conversation(torch.zeros(4, 3, 64, 64, dtype=torch.uint8), QUESTION, video_metadata=metadata)
    body = to_openai_request(processor, messages, strategy="none", form="vllm")
    assert_matches_inputs(
        server.process_request(server.parse_request(body, COMMAND)),
        tokenize_chat(processor, messages, strategy="none"),
    )
