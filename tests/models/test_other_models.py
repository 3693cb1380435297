"""Adapters that support only the processor, and the feature table in docs/models.md."""

import copy
import pickle
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers as tf
from helpers import (
    KeywordScorer,
    assert_same_inputs,
    build_conversation,
    build_ranking_scorer,
    create_random_frames,
    render_prompt,
    tokenize_chat,
)
from indexed_videos import read_indices
from other_models import OTHER_FAMILIES, build_other_model, build_other_processor
from tiny_models import build_tiny_model, build_tiny_processor

from framerepeat_hf import (
    FrameRepeatProcessor,
    Revisor,
    VideoSession,
    emphasize,
    repeat_gains,
    to_openai_request,
    to_vllm_input,
)
from framerepeat_hf.models import MODEL_ADAPTERS, GenericAdapter, get_model_adapter
from framerepeat_hf.models.adapter import NativeAdapter
from framerepeat_hf.models.versions import is_transformers_5_27_available

wrap = FrameRepeatProcessor.wrap
parametrize_families = pytest.mark.parametrize("name", OTHER_FAMILIES)


@cache
def get_model_and_processor(name):
    if name not in tf.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {name}.")
    processor = build_other_processor(name) if name in OTHER_FAMILIES else build_tiny_processor(name)
    return (build_other_model if name in OTHER_FAMILIES else build_tiny_model)(name, processor), processor


def compute_first_logits(model, inputs):
    return model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]


@parametrize_families
def test_none_strategy_matches_base_processor(name):
    base_processor = get_model_and_processor(name)[1]
    texts = [
        render_prompt(base_processor, build_conversation("video", question))
        for question in ("Why?", "What happens then?")
    ]
    videos = [create_random_frames(4, 120, 200), create_random_frames(4, 50, 70).float()]
    metadata = [{"fps": 6.0, "frames_indices": [0, 3, 6, 9], "total_num_frames": 12} for _ in videos]
    # Omni ignores metadata and requires `fps`.
    for timing in ({}, {"video_metadata": metadata, **({"fps": 2.0} if "omni" in name else {})}):
        call = {"text": texts, "videos": videos, "padding": True, "return_tensors": "pt", "do_sample_frames": False}
        assert_same_inputs(
            wrap(base_processor, strategy="none")(**call, **timing), base_processor(**call, **copy.deepcopy(timing))
        )


@parametrize_families
def test_repeats_match_manually_duplicated_frames_and_generate(name):
    model, base_processor = get_model_and_processor(name)
    frames, order = create_random_frames(4, 56, 84), [0, 1, 1, 2, 3, 3]
    inputs = tokenize_chat(
        wrap(base_processor, build_ranking_scorer(3, 1), num_repeats=2), build_conversation(frames, sample_fps=0.5)
    )
    expected = base_processor(
        text=[render_prompt(base_processor, build_conversation("video"))],
        videos=[frames[order]],
        video_metadata=[{"fps": 0.5, "frames_indices": order, "total_num_frames": 6}],
        do_sample_frames=False,
        return_tensors="pt",
        **({"fps": 0.5} if "omni" in name else {}),
    )
    assert_same_inputs(inputs, expected)
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


FOLLOW_UP = "Where is the launch pad?"


def score_by_time_distance(video, question):
    assert question in ("Where is the rocket?", FOLLOW_UP)
    return [-abs(time - 4.2) for time in video.timestamps]


@parametrize_families
def test_all_entry_points_return_identical_inputs(name, clip):
    processor = wrap(get_model_and_processor(name)[1], score_by_time_distance, num_frames=4)
    system, assistant = ({"role": role, "content": "Which pet?"} for role in ("system", "assistant"))
    messages = [
        system,
        *build_conversation(clip, "Where is the rocket?"),
        assistant,
        {"role": "user", "content": FOLLOW_UP},
    ]
    expected, text = tokenize_chat(processor, messages), render_prompt(processor, messages)
    (plan,) = expected.plans
    assert min(abs(plan.timestamps[index] - 4.2) for index in {*plan.order} - {*plan.base}) < 0.6
    assert [index / 10 for index in read_indices(plan.video.frames)] == pytest.approx(plan.timestamps)
    _, videos, video_kwargs = processor.process_vision_info(messages, True, True)
    by_position = (text, None) if "omni" in name else (None, text)
    for inputs in (
        processor(text=text, videos=[clip], return_tensors="pt"),
        processor(*by_position, [clip], return_tensors="pt"),
        processor(text=text, videos=videos, return_tensors="pt", **video_kwargs),
        tokenize_chat(pickle.loads(pickle.dumps(processor)), messages),
    ):
        assert_same_inputs(inputs, expected)
    assert processor.plan(clip, "Where is the rocket?").timestamps == plan.timestamps


@parametrize_families
def test_pipeline_and_reloaded_processor_apply_repeats(name, clip, tmp_path):
    model, base_processor = get_model_and_processor(name)
    processor, messages = wrap(base_processor, "random", num_repeats=2), build_conversation(clip, nframes=2)
    processor.save_pretrained(tmp_path)
    expected, recorded_ids = tokenize_chat(processor, messages), []
    assert_same_inputs(tokenize_chat(FrameRepeatProcessor.from_pretrained(tmp_path), messages), expected)
    pipe = tf.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    with model.register_forward_pre_hook(lambda _, __, call: recorded_ids.append(call["input_ids"]), with_kwargs=True):
        pipe(text=messages, max_new_tokens=1)
    assert torch.equal(recorded_ids[0], expected["input_ids"])


@parametrize_families
@pytest.mark.parametrize("turn_count", [1, 2])
def test_model_generates_from_added_frames(name, turn_count, clip):
    model, base_processor = get_model_and_processor(name)
    processor, messages = wrap(base_processor, KeywordScorer(red=range(44, 58))), []
    messages += build_conversation(clip, "When is the red ball shown?", nframes=4)
    if turn_count == 2:
        messages += [{"role": "assistant", "content": [{"type": "text", "text": "Later."}]}]
        messages += [{"role": "user", "content": [{"type": "text", "text": "Who holds the red ball?"}]}]
    inputs, base_inputs = (tokenize_chat(processor, messages, strategy=strategy) for strategy in ("auto", "none"))
    assert len(inputs.plans[0].order) > 4
    assert not torch.allclose(compute_first_logits(model, inputs), compute_first_logits(model, base_inputs))


@parametrize_families
def test_default_sampling_fits_context_length(name, clip):
    processor = wrap(get_model_and_processor(name)[1], "random", strategy="repeat")
    adapter, full = processor.adapter, processor.plan(clip, "What?")
    token_budget = adapter.count_tokens_for_frames(len(full.order), adapter.get_plan_input_size(full)) // 2
    inputs = tokenize_chat(wrap(processor, context_length=1024 + token_budget), build_conversation(clip))
    (plan,) = inputs.plans
    token_count = inputs["input_ids"].shape[1] - len(render_prompt(processor, build_conversation(clip))) // 3
    # Omni upscales this small clip, so fitting first reduces the frames to their source size.
    has_all_frames = len(plan.video) == len(full.video) and "omni" in name
    assert token_count < token_budget + 40 and (
        has_all_frames or (len(plan.video) >= 2 and token_count > 0.5 * token_budget)
    )


@parametrize_families
def test_processor_accepts_three_frame_video(name, clip):
    inputs = tokenize_chat(
        wrap(get_model_and_processor(name)[1], strategy="none"), build_conversation(clip, video_end=0.25)
    )
    assert 1 <= len(inputs.plans[0].video) <= 3


@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_placeholder_in_question_is_tokenized_as_text(name):
    model, base_processor = get_model_and_processor(name)
    question = f"Is {base_processor.video_token} or {base_processor.image_token} there?"
    inputs = tokenize_chat(wrap(base_processor, "random"), build_conversation(create_random_frames(2), question))
    assert question in base_processor.decode(inputs["input_ids"][0], skip_special_tokens=True).replace("\u200b", "")
    assert compute_first_logits(model, inputs).isfinite().all()


def test_unregistered_processor_uses_generic_adapter(monkeypatch):
    base_processor, messages = get_model_and_processor("gemma4")[1], build_conversation(create_random_frames(4))
    expected = tokenize_chat(wrap(base_processor, "random"), messages)
    monkeypatch.delitem(MODEL_ADAPTERS, "Gemma4Processor")
    assert type(get_model_adapter(base_processor)) is GenericAdapter
    assert_same_inputs(tokenize_chat(wrap(base_processor, "random"), messages), expected)


def test_repeats_preserve_glm_resolution_and_omni_time_steps():
    large = build_conversation(create_random_frames(8, 180, 320))
    base_inputs, repeated = (
        tokenize_chat(wrap(get_model_and_processor("glm4v")[1], "random", num_repeats=k), large) for k in (0, 8)
    )
    assert len(repeated["pixel_values_videos"]) == 2 * len(base_inputs["pixel_values_videos"])
    chats = [build_conversation(create_random_frames(2), sample_fps=rate) for rate in (4, 0.5)]
    processor = wrap(get_model_and_processor("qwen2_5_omni")[1], "random", num_repeats=2)
    assert tokenize_chat(processor, chats, processor_kwargs={"padding": True})["video_second_per_grid"].tolist() == [
        0.5,
        4,
    ]


@pytest.mark.parametrize("name", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_omni_rejects_video_audio_and_accepts_separate_audio(name, clip):
    base_processor = get_model_and_processor(name)[1]
    processor, messages = wrap(base_processor, "random", num_frames=2), build_conversation(clip)
    text = render_prompt(base_processor, messages)
    for call in (
        lambda: tokenize_chat(processor, messages, load_audio_from_video=True),
        lambda: tokenize_chat(processor, messages, processor_kwargs={"use_audio_in_video": True}),
        lambda: processor(text=text, videos=clip, use_audio_in_video=True),
    ):
        with pytest.raises(ValueError, match="out of sync"):
            call()
    waveform = torch.linspace(0, 900, 16_000).sin().numpy()
    inputs = processor(text=base_processor.audio_token + text, videos=clip, audio=[waveform], return_tensors="pt")
    expected = base_processor(text=base_processor.audio_token, audio=[waveform], return_tensors="pt")
    assert torch.equal(inputs["input_features"], expected["input_features"]) and inputs.plans


@parametrize_families
def test_unequal_frame_counts_raise_only_for_stacked_videos(name):
    model, base_processor = get_model_and_processor(name)
    processor, messages = wrap(base_processor, strategy="none"), build_conversation(create_random_frames(2))
    messages[0]["content"].insert(0, {"type": "video", "video": create_random_frames(4)})
    if name.startswith(("llava", "internvl")):
        with pytest.raises(ValueError, match=r"same number of frames.*\[2, 4\]"):
            tokenize_chat(processor, messages)
    else:
        assert compute_first_logits(model, tokenize_chat(processor, messages)).isfinite().all()


@pytest.mark.requires_transformers_5_27
def test_repeat_gains_rejects_mismatched_model_type(qwen):
    with pytest.raises(ValueError, match="not be exact on a qwen3_vl model"):
        repeat_gains(get_model_and_processor("qwen3_vl")[0], qwen[1], build_conversation(create_random_frames(2)), "A")


def run_emphasized_forward(model, processor, messages):
    with emphasize(model, processor, messages) as inputs:
        model(**inputs)


FEATURES = {
    "Choosing and repeating": lambda model, processor, chat: compute_first_logits(
        model, tokenize_chat(processor, chat)
    ),
    "Plain request": lambda _, processor, chat: to_openai_request(processor, chat, form="plain"),
    "vLLM video": lambda _, processor, chat: to_vllm_input(processor, chat),
    "Emphasis": run_emphasized_forward,
    "`VideoSession`": lambda model, processor, _: VideoSession(model, processor, FRAMES).ask("Who?", max_new_tokens=1),
    "Exact gains": lambda model, processor, chat: repeat_gains(model, processor, chat, "A", [0]),
    "Gradient gains": lambda model, processor, chat: repeat_gains(model, processor, chat, "A", method="gradient"),
    "REVISOR": lambda model, processor, _: Revisor(model, processor),
}
FRAMES = create_random_frames(2, 56, 56)
MODELS_DOCUMENT = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
HEADER, _, *ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]] for line in MODELS_DOCUMENT.splitlines() if line.startswith("|")
]


def test_adapter_without_abstract_methods_cannot_be_instantiated(qwen):
    class IncompleteAdapter(NativeAdapter):
        pass

    with pytest.raises(TypeError, match="abstract.*build_pixel_inputs.*count_unit_tokens.*get_decoding_size"):
        IncompleteAdapter(qwen[1])


def test_support_table_lists_every_adapter_and_feature():
    assert HEADER[3:] == list(FEATURES)
    assert {adapter_class.name for adapter_class in MODEL_ADAPTERS.values()} <= {row[0] for row in ROWS}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_support_table_matches_behavior(row):
    model, base_processor = get_model_and_processor(row[1].strip("`"))
    processor = wrap(base_processor, "random")
    assert f"{processor.context_length:,}" == row[2]
    for (feature, run_feature), cell in zip(FEATURES.items(), row[3:], strict=True):
        if cell == "no":
            with pytest.raises(ValueError, match="not be exact|sparse layers|Qwen-VL families only"):
                run_feature(model, processor, build_conversation(FRAMES))
        elif is_transformers_5_27_available() or feature in list(FEATURES)[:4]:
            run_feature(model, processor, build_conversation(FRAMES))
        else:
            with pytest.raises(ImportError, match="transformers 5.27 or newer"):
                run_feature(model, processor, build_conversation(FRAMES))
