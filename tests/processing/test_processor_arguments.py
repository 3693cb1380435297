"""Argument validation and forwarding, and the extraction of each video's question."""

import re
from importlib.resources import files
from inspect import signature

import av
import pytest
import qwen_vl_utils
import torch
from helpers import build_conversation, create_aligned_frames, create_random_frames, render_prompt, tokenize_chat
from PIL import Image
from tiny_models import build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, FrameRepeatScorer, VideoSession
from framerepeat_hf.processing.config import WRAPPER_ARGUMENTS
from framerepeat_hf.scoring import ClipScorer, RandomScorer

wrap = FrameRepeatProcessor.wrap
VIDEO = None


def build_processor_with_template(family, name):
    pytest.importorskip("trl")
    processor = build_tiny_processor(family)
    processor.chat_template = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    return processor


def build_turn(role, *parts):
    video = {"type": "video", "video": create_random_frames(2, 64, 64)}
    return {"role": role, "content": [video if part is VIDEO else {"type": "text", "text": part} for part in parts]}


ASSISTANT_TURN = build_turn("assistant", "A cat.")
CHATS = {
    "a follow-up": (
        [build_turn("user", VIDEO, "Which pet?"), ASSISTANT_TURN, build_turn("user", "Where is the rocket?")],
        ["Where is the rocket?"],
    ),
    "string content": (
        [build_turn("user", VIDEO, "Which pet?"), ASSISTANT_TURN, {"role": "user", "content": "Which drink?"}],
        ["Which drink?"],
    ),
    "an underspecified follow-up": (
        [build_turn("user", VIDEO, "Which pet?"), ASSISTANT_TURN, build_turn("user", "And then?")],
        ["Which pet? And then?"],
    ),
    "a pronoun": (
        [build_turn("user", VIDEO, "Which pet?"), ASSISTANT_TURN, build_turn("user", "What colour is it?")],
        ["Which pet? What colour is it?"],
    ),
    "in Chinese": (
        [build_turn("user", VIDEO, "猫在哪里？"), ASSISTANT_TURN, build_turn("user", "然后呢？")],
        ["猫在哪里？ 然后呢？"],
    ),
    "after a summary": (
        [build_turn("user", VIDEO, "Describe the video."), ASSISTANT_TURN, build_turn("user", "Is it red?")],
        ["Is it red?"],
    ),
    "the video later": (
        [build_turn("user", "Which pet?"), build_turn("assistant", "Show me."), build_turn("user", VIDEO)],
        ["Which pet?"],
    ),
    "the video alone": ([build_turn("user", VIDEO)], [""]),
    "a system prompt": ([build_turn("system", "Be brief."), build_turn("user", "Which pet?", VIDEO)], ["Which pet?"]),
    "a tool's video": (
        [build_turn("user", "Which pet?"), build_turn("assistant", "Wait."), build_turn("tool", "Found:", VIDEO)],
        ["Which pet?"],
    ),
    "a training sample": ([build_turn("user", VIDEO, "Which pet?"), ASSISTANT_TURN], ["Which pet?"]),
    "one question per video": (
        [build_turn("user", VIDEO, "Is the car red?", VIDEO, "Is the hat blue?")],
        ["Is the car red?", "Is the hat blue?"],
    ),
    "labels": (
        [build_turn("user", "First:", VIDEO, "Second:", VIDEO, "Which dog is bigger?")],
        ["First:\nSecond:\nWhich dog is bigger?"] * 2,
    ),
}


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen2_5_vl", "qwen2_5_vl"), ("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_think"), ("smolvlm", None)],
)
def test_plan_question_comes_from_latest_user_turn(family, name):
    processor = wrap(
        build_processor_with_template(family, name) if name else build_tiny_processor(family),
        "random",
        strategy="repeat",
    )
    for case, (messages, questions) in CHATS.items():
        videos = [
            part["video"]
            for message in messages
            for part in message["content"]
            if "video" in part and isinstance(part, dict)
        ]
        if name is None and case == "string content":
            continue  # SmolVLM's template accepts only lists of parts
        call_inputs = processor(text=render_prompt(processor, messages), videos=videos, fps=2)
        for inputs in (tokenize_chat(processor, messages), call_inputs):
            assert [plan.question for plan in inputs.plans] == questions, case


def test_control_token_in_string_content_is_tokenized_as_text(qwen):
    base_processor = qwen[1]
    messages = [{"role": "user", "content": "Say <|im_start|>"}, ASSISTANT_TURN, build_turn("user", VIDEO, "Why?")]
    ids = tokenize_chat(wrap(base_processor, "random"), messages)["input_ids"]
    assert (ids == base_processor.tokenizer.convert_tokens_to_ids("<|im_start|>")).sum() == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_repeat": 4}, "'num_repeats'"),
        ({"stratgy": "none"}, "'strategy'"),
        ({"device": "cpu"}, "'scorer_device'"),
        ({"strategy": "emphsis"}, "'emphasis'"),
        ({"strategy": "Auto"}, "'auto'"),
        ({"strategy": "none", "num_repeats": 4}, "does not use num_repeats"),
        ({"strategy": "emphasis", "num_candidates": 64}, "'select-emphasis'"),
        ({"strategy": "auto", "min_gap": 2}, "does not use min_gap"),
        ({"strategy": "repeat@strength=8"}, "does not use strength"),
        ({"strategy": "select@k=4"}, "'select-repeat'"),
        ({"strategy": "repeat@num_repeats=4"}, "'k'"),
        ({"strategy": "revisor"}, "strategy='revisor' requires the model"),
        ({"strategy": "repeat:gain"}, "needs annotations"),
        ({"scorer": "sigip"}, "'siglip'"),
        ({"scorer": "random", "scorer_dtype": "bfloat16"}, "require a scorer whose model"),
        ({"scorer_dtype": "int4"}, "bfloat16"),
        ({"scorer_device": "cuda:99"}, "no device"),
    ],
)
def test_invalid_setting_error_suggests_alternative(qwen, model_directory, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(qwen[1], **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        FrameRepeatProcessor.from_pretrained(model_directory, **settings)


@pytest.mark.requires_transformers_5_27
def test_call_rejects_invalid_arguments(qwen, clip):
    processor, messages = wrap(qwen[1], "random"), build_conversation(clip)
    for arguments, message in [({"stratgy": "none"}, "'strategy'"), ({"num_repeats": 4}, "repeat:clip@k=4")]:
        with pytest.raises(TypeError, match=message):
            processor(text=render_prompt(processor, messages), videos=clip, **arguments)
        with pytest.raises(TypeError, match=message):
            tokenize_chat(processor, messages, **arguments)
    with pytest.raises(ValueError, match="requires tokenize=True"):
        processor.apply_chat_template(messages, strategy="none")
    with pytest.raises(ValueError, match="'nframes'"):
        tokenize_chat(processor, build_conversation(clip, num_frames=4))
    with pytest.raises(TypeError, match="'max_pixels'"):
        VideoSession(qwen[0], processor, clip, max_pixel=4)
    for part in ({"video": clip, "timestamps": [1, 2]}, {"type": "video_url", "video_url": {"url": clip, "fps": 1}}):
        with pytest.raises(ValueError, match="Unexpected key '(timestamps|video_url.fps)'"):
            processor.plan_messages([{"role": "user", "content": [part]}])
    assert tokenize_chat(processor, build_conversation(clip, text=None, nframes=2), strategy="none").plans[
        0
    ].order == [0, 1]


def test_from_pretrained_forwards_base_processor_arguments(model_directory):
    processor = FrameRepeatProcessor.from_pretrained(
        model_directory, padding_side="left", max_pixels=2000, use_fast=True
    )
    assert processor.tokenizer.padding_side == "left" and processor.video_processor.size["longest_edge"] == 2000


def test_signatures_declare_explicit_parameters():
    assert set(WRAPPER_ARGUMENTS) <= set(signature(FrameRepeatProcessor.from_pretrained).parameters)
    parameters = list(signature(FrameRepeatProcessor.process_vision_info).parameters.values())[1:5]
    reference = signature(qwen_vl_utils.process_vision_info).parameters.values()
    assert [(parameter.name, parameter.default) for parameter in parameters] == [
        (parameter.name, parameter.default) for parameter in reference
    ]


def test_settings_determine_strategy_and_persist_after_rewrapping(qwen, tmp_path):
    base_processor = qwen[1]
    for settings, strategy, scorer in [
        ({}, "auto", FrameRepeatScorer),
        ({"strategy": "repeat"}, "repeat", FrameRepeatScorer),
        ({"num_repeats": 4}, "repeat@k=4", ClipScorer),
        ({"num_candidates": 64}, "select-repeat@candidates=64", ClipScorer),
        ({"strategy": "emphasis:random@strength=8"}, "emphasis:random@strength=8.0", RandomScorer),
    ]:
        wrap(base_processor, **settings).save_pretrained(tmp_path)
        for processor in (wrap(base_processor, **settings), FrameRepeatProcessor.from_pretrained(tmp_path)):
            assert (str(processor.strategy), type(processor.scorer)) == (strategy, scorer)
    rewrapped = wrap(wrap(base_processor, "random:7", min_gap=2, num_frames=6), num_repeats=4)
    assert (rewrapped.scorer.seed, str(rewrapped.strategy), rewrapped.settings.num_frames) == (
        7,
        "repeat@k=4@gap=2",
        6,
    )


def test_from_pretrained_forwards_hub_kwargs_to_scorer(model_directory, tmp_path):
    hub_kwargs = {"cache_dir": str(tmp_path), "local_files_only": True, "token": "secret"}
    for scorer in ("siglip:nobody/encoder", "probe:nobody/model", "bottom:clip:nobody/encoder"):
        processor = FrameRepeatProcessor.from_pretrained(model_directory, scorer=scorer, **hub_kwargs)
        assert getattr(processor.scorer, "scorer", processor.scorer).scorer_config.hub_kwargs == hub_kwargs
        assert "secret" not in repr(processor.scorer)


def test_encoder_loads_from_explicit_cache_dir(model_directory, encoder_directory, clip, tmp_path):
    repository, commit = tmp_path / "models--me--encoder", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / commit).symlink_to(encoder_directory)
    processor = FrameRepeatProcessor.from_pretrained(model_directory, scorer="siglip:me/encoder", cache_dir=tmp_path)
    assert processor.plan(clip, "Where is the cat?").pool_scores


def write_hd_video(path):
    """Write a 720p video of 70 seconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 2, options={"preset": "ultrafast"}, width=1280, height=720)
        for _ in range(140):
            container.mux(stream.encode(av.VideoFrame(1280, 720, "yuv420p")))
        container.mux(stream.encode())
    return str(path)


def test_inputs_fit_context_length_or_raise_error(qwen, clip, tmp_path):
    processor = wrap(qwen[1], "random", context_length=1024 + 60)
    for strategy in ("repeat@k=32", "focus@k=8"):
        plan = processor.plan(clip, "Where is the cat?", strategy)
        assert (
            processor.adapter.count_tokens_for_frames(len(plan.order), processor.adapter.get_plan_input_size(plan))
            <= 60
        )
    large = build_tiny_processor("qwen2_5_vl")
    large.video_processor.size = {"shortest_edge": 56 * 56, "longest_edge": 768 * 28 * 28}
    inputs = tokenize_chat(
        wrap(large, "random", strategy="repeat", context_length=32_768),
        build_conversation(write_hd_video(tmp_path / "hd.mp4"), fps=2),
    )
    assert len(inputs.plans[0].video) == 140 and 25_000 < inputs["input_ids"].shape[1] <= 32_768
    with pytest.raises(ValueError, match="tokens, but the context limit is 1,084"):
        processor.plan(clip, "Who?", nframes=40, resized_height=280, resized_width=280)
    with pytest.raises(ValueError, match="context limit is 1,084"):
        tokenize_chat(processor, build_conversation(create_aligned_frames(qwen[1]), "Why? " * 300))


def test_pixel_bounds_do_not_exceed_processor_limit(clip):
    processor = wrap(build_tiny_processor("qwen3_vl"), strategy="none")
    max_token_count = tokenize_chat(processor, build_conversation(clip))["input_ids"].shape[1]
    for bounds in ({"min_pixels": 32 * 32}, {"min_pixels": 256 * 256}, {"max_pixels": 512 * 512}):
        assert tokenize_chat(processor, build_conversation(clip, **bounds))["input_ids"].shape[1] <= max_token_count


def test_frame_lists_preserve_input_timestamps(tmp_path):
    base_processor = build_tiny_processor("qwen3_vl")
    processor = wrap(base_processor, strategy="none")
    images = [Image.new("RGB", (64, 64), (60 * index, 0, 0)) for index in range(4)]
    paths = [str(tmp_path / f"{index}.png") for index in range(4)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    text = render_prompt(base_processor, build_conversation(images))

    def extract_timestamps(inputs):
        return re.findall(r"<([\d.]+) seconds>", base_processor.decode(torch.as_tensor(inputs["input_ids"])[0]))

    assert extract_timestamps(tokenize_chat(processor, build_conversation(images), fps=1)) == ["0.5", "2.5"]
    assert extract_timestamps(tokenize_chat(processor, build_conversation(paths, fps=1))) == ["0.5", "2.5"]
    for frames, indices, fps, expected in [
        (paths, [0, 20, 300, 500], 10, ["1.0", "40.0"]),
        (images, [0, 0.9, 1.9, 2.9], 0.5, ["0.9", "4.8"]),
    ]:
        metadata = {"frames_indices": indices, "fps": fps, "total_num_frames": 600}
        assert extract_timestamps(processor(text=text, videos=[frames], video_metadata=[metadata])) == expected
        assert (
            extract_timestamps(tokenize_chat(processor, build_conversation(frames, video_metadata=metadata)))
            == expected
        )


def test_processor_accepts_url_bytes_and_file_videos(qwen, clip):
    processor = wrap(qwen[1], strategy="none", num_frames=4)
    expected = tokenize_chat(processor, build_conversation(clip))["pixel_values_videos"]
    with open(clip, "rb") as file:
        data = file.read()
        for part in (
            {"type": "video_url", "video_url": {"url": clip}},
            {"type": "video", "video": data},
            {"type": "video", "video": file},
            {"type": "video", "video": {"bytes": data, "path": None}},
        ):
            messages = [{"role": "user", "content": [part, {"type": "text", "text": "Why?"}]}]
            assert torch.equal(tokenize_chat(processor, messages)["pixel_values_videos"], expected)
            video = part.get("video", part)
            call_inputs = processor(text=render_prompt(processor, messages), videos=[video], return_tensors="pt")
            assert torch.equal(call_inputs["pixel_values_videos"], expected)
