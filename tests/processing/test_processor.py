import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import qwen_vl_utils
import torch
import transformers as tf
from helpers import (
    assert_same_inputs,
    build_base_inputs,
    build_conversation,
    build_ranking_scorer,
    create_aligned_frames,
    create_random_frames,
    render_prompt,
    tokenize_chat,
)
from indexed_videos import read_indices
from PIL import Image

from framerepeat_hf import FrameRepeatProcessor, process_vision_info, read_video
from framerepeat_hf.models.versions import is_transformers_5_27_available
from framerepeat_hf.scoring import candidates

wrap = FrameRepeatProcessor.wrap


class SpyScorer:
    def __init__(self):
        self.questions, self.videos = [], []

    def __call__(self, video, question):
        self.questions.append(question)
        self.videos.append(video)
        return torch.arange(len(video))


def get_pixel_values(inputs):
    return inputs.get("pixel_values_videos", inputs.get("pixel_values"))


@pytest.mark.parametrize("form", ["uint8", "float", "numpy", "images"])
def test_zero_repeats_match_base_processor(base_processor, form):
    # In transformers 5.19, SmolVLM2's prompt states the longest video's frame count for every video of a batch.
    has_padded_count = "Smol" in type(base_processor).__name__ and not is_transformers_5_27_available()
    videos = [create_random_frames(9, 120, 200), create_random_frames(9 if has_padded_count else 4, 50, 70)]
    convert = {
        "uint8": lambda frames: frames,
        "float": lambda frames: frames.float(),
        "numpy": lambda frames: frames.permute(0, 2, 3, 1).numpy(),
        "images": lambda frames: [Image.fromarray(frame) for frame in frames.permute(0, 2, 3, 1).numpy()],
    }[form]
    texts = [
        render_prompt(base_processor, build_conversation("video", question))
        for question in ("Why?", "What happens then?")
    ]
    metadata = [
        {"fps": 30.0, "frames_indices": list(range(0, 7 * len(video), 7)), "total_num_frames": 70} for video in videos
    ]
    for extra in ({}, {"video_metadata": metadata}):
        kwargs = {
            "text": texts,
            "videos": [[convert(video)] for video in videos],
            "padding": True,
            "return_tensors": "pt",
        }
        kwargs |= {"do_sample_frames": False}
        assert_same_inputs(
            wrap(base_processor, num_repeats=0)(**kwargs, **extra), base_processor(**kwargs, **copy.deepcopy(extra))
        )


@pytest.mark.parametrize(
    ("selected_indices", "order"), [((5, 2), [0, 1, 2, 2, 3, 4, 5, 5, 6, 7]), ((7,), [*range(8), 7])]
)
def test_repeats_match_manually_duplicated_frames(model, base_processor, selected_indices, order):
    frames = create_aligned_frames(base_processor)
    processor = wrap(base_processor, build_ranking_scorer(*selected_indices), num_repeats=len(selected_indices))
    inputs = tokenize_chat(processor, build_conversation(read_video(frames)))
    assert_same_inputs(inputs, build_base_inputs(base_processor, frames, order))
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_repeats_preserve_resolution_and_time_step(family, base_processor):
    kwargs = {
        "text": render_prompt(base_processor, build_conversation("video")),
        "videos": [create_random_frames(8, 180, 320)],
        "fps": [1.5],
    }
    base_inputs, repeated = (
        wrap(base_processor, "random", num_repeats=k)(**kwargs, return_tensors="pt") for k in (0, 8)
    )
    assert get_pixel_values(repeated).numel() == 2 * get_pixel_values(base_inputs).numel()
    if family == "qwen2_5_vl":
        assert (
            repeated["second_per_grid_ts"].tolist()
            == base_inputs["second_per_grid_ts"].tolist()
            == pytest.approx([2 / 1.5])
        )


def test_repeat_unit_pair_duplicates_both_frames(qwen):
    frames = create_aligned_frames(qwen[1], 6)
    inputs = tokenize_chat(
        wrap(qwen[1], build_ranking_scorer(3), repeat_unit="pair"), build_conversation(read_video(frames))
    )
    assert_same_inputs(inputs, build_base_inputs(qwen[1], frames, [0, 1, 2, 3, 2, 3, 4, 5]))


@pytest.mark.parametrize("reader", [process_vision_info, qwen_vl_utils.process_vision_info])
@pytest.mark.parametrize("recipe", ["qwen2", "qwen2.5", "qwen3", "tuples"])
def test_call_accepts_qwen_readme_recipes(model, base_processor, reader, recipe):
    images = [Image.fromarray(frame) for frame in create_random_frames(20).permute(0, 2, 3, 1).numpy()]
    messages, spy = build_conversation(images, resized_height=64, resized_width=64), SpyScorer()
    patch = getattr(base_processor.video_processor, "patch_size", 14)
    loaded_images, videos, video_kwargs = reader(messages, True, recipe in ("qwen3", "tuples"), patch)
    if recipe == "qwen3":
        videos, metadata = map(list, zip(*videos, strict=True))
        video_kwargs |= {"video_metadata": metadata, "do_resize": False}
    video_kwargs = {} if recipe == "qwen2" else video_kwargs
    processor = wrap(base_processor, spy, num_repeats=2)
    inputs = processor(
        text=[render_prompt(processor, messages)],
        images=loaded_images,
        videos=videos,
        padding=True,
        return_tensors="pt",
        **video_kwargs,
    )
    assert (spy.questions, spy.videos[0].frames.dtype, len(spy.videos[0])) == (["What happens?"], torch.uint8, 20)
    assert spy.videos[0].timestamps[2] == (2 / 24 if recipe == "qwen2" else 1)
    assert (
        inputs["video_grid_thw"][0, 0] * 2 if "video_grid_thw" in inputs else get_pixel_values(inputs).shape[1]
    ) == 22
    assert model(**inputs).logits.isfinite().all()


def test_file_sampling_uses_part_keys_and_call_arguments(family, base_processor, clip):
    spy = SpyScorer()
    processor = wrap(base_processor, spy, strategy="repeat")
    tokenize_chat(processor, build_conversation(clip))
    tokenize_chat(
        processor,
        build_conversation(clip, nframes=4, video_start=2, video_end=5, resized_height=224, resized_width=448),
    )
    tokenize_chat(processor, build_conversation(clip), processor_kwargs={"num_frames": 6})
    tokenize_chat(processor, build_conversation(clip), fps=1)
    tokenize_chat(processor, build_conversation(clip, frame_indices=[7, 3]))
    processor(text=render_prompt(base_processor, build_conversation(clip)), videos=clip, videos_kwargs={"fps": 0.4})
    assert list(map(len, spy.videos)) == [10 if family == "smolvlm" else 20, 4, 6, 10, 2, 4]
    assert read_indices(spy.videos[1].frames) == [20, 30, 40, 50]
    assert spy.videos[1].frames.shape[2:] == (224, 448)
    assert spy.videos[4].timestamps == [0.3, 0.7]


def test_default_sampling_fits_context_length(base_processor, clip):
    adapter = wrap(base_processor).adapter
    processor = wrap(base_processor, "random", strategy="repeat")
    full = processor.plan(clip, "What?")
    context = 1024 + adapter.count_tokens_for_frames(len(full.order), adapter.get_plan_input_size(full)) // 2
    plan = wrap(processor, context_length=context).plan(clip, "What?")
    assert 2 <= len(plan.video) < len(full.video)
    assert adapter.count_tokens_for_frames(len(plan.order), adapter.get_plan_input_size(plan)) <= context - 1024


def test_inputs_without_video_match_base_processor(base_processor):
    image = {"type": "image", "image": Image.new("RGB", (64, 64), "red")}
    for content in ([image, {"type": "text", "text": "What?"}], "Hello"):
        messages = [{"role": "user", "content": content}]
        assert_same_inputs(tokenize_chat(wrap(base_processor), messages), tokenize_chat(base_processor, messages))


def test_special_tokens_in_question_are_tokenized_as_text(model, base_processor):
    eos_token = base_processor.tokenizer.eos_token
    question = f"Is {base_processor.video_token} or {base_processor.image_token} or {eos_token} there?"
    inputs = tokenize_chat(
        wrap(base_processor, "random"), build_conversation(create_aligned_frames(base_processor, 2), question)
    )
    text = base_processor.decode(inputs["input_ids"][0], skip_special_tokens=True)
    assert question in (text if is_transformers_5_27_available() else text.replace("\u200b", ""))
    assert model(**inputs).logits.isfinite().all()


def test_pipeline_calls_scorer(model, base_processor, clip):
    spy = SpyScorer()
    pipe = tf.pipeline("image-text-to-text", model=model, processor=wrap(base_processor, spy), device="cpu")
    (output,) = pipe(text=build_conversation(clip, nframes=4), max_new_tokens=2)
    assert output["generated_text"][-1]["role"] == "assistant"
    assert spy.questions == ["What happens?"]


def test_trl_dataset_tokenization_rejects_video_conversations(qwen, clip, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    messages = [*build_conversation(clip), {"role": "assistant", "content": [{"type": "text", "text": "A fall."}]}]
    dataset = datasets.Dataset.from_list([{"messages": messages}])
    arguments = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[])
    with pytest.raises(ValueError, match="discards the video's pixels.*DataCollatorForVideoChat"):
        trl.SFTTrainer(
            copy.deepcopy(qwen[0]),
            arguments,
            train_dataset=dataset,
            processing_class=FrameRepeatProcessor.wrap(qwen[1]),
        )


class PromptDataset(torch.utils.data.Dataset):
    def __init__(self, processor, clip):
        self.processor, self.clip = processor, clip

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return dict(
            tokenize_chat(self.processor, build_conversation(self.clip, f"Question {index}?", nframes=4 + 2 * index))
        )


def test_inputs_match_across_pickling_workers_and_threads(family, base_processor, scorer, clip):
    processor = wrap(base_processor, scorer)
    assert (
        isinstance(processor, type(base_processor))
        and not hasattr(base_processor, "settings")
        and "tokenizer" in repr(processor)
    )
    data = PromptDataset(processor, clip)
    with ThreadPoolExecutor(8) as pool:
        from_threads = list(pool.map(data.__getitem__, range(8)))
    # A forkserver worker spends seconds on imports, so only one family uses it.
    context = "forkserver" if family == "qwen2_5_vl" else "fork"
    from_workers = list(
        torch.utils.data.DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context=context)
    )
    copied = pickle.loads(pickle.dumps(data))
    for index in range(8):
        for other in (from_threads, from_workers, copied):
            assert_same_inputs(other[index], data[index])


def test_save_pretrained_round_trip(base_processor, scorer, clip, tmp_path):
    for name, scorer_argument in {"network": scorer, "named": "bottom:random:3"}.items():
        processor = wrap(base_processor, scorer_argument, num_repeats=3)
        processor.save_pretrained(tmp_path / name)
        loaded = FrameRepeatProcessor.from_pretrained(tmp_path / name)
        assert_same_inputs(
            tokenize_chat(loaded, build_conversation(clip)), tokenize_chat(processor, build_conversation(clip))
        )
        assert type(tf.AutoProcessor.from_pretrained(tmp_path / name)) is type(base_processor)


def test_from_pretrained_requires_scorer_after_saving_function_scorer(qwen, tmp_path):
    wrap(qwen[1], build_ranking_scorer(1), num_repeats=3).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Pass scorer="):
        FrameRepeatProcessor.from_pretrained(tmp_path)
    assert FrameRepeatProcessor.from_pretrained(tmp_path, scorer="random").settings.num_repeats == 3


def test_from_pretrained_loads_base_processor_of_scorer_checkpoint(scorer, model_directory, tmp_path):
    scorer.config.base_model = model_directory
    scorer.save_pretrained(tmp_path)
    processor = FrameRepeatProcessor.from_pretrained(tmp_path)
    assert isinstance(processor, tf.Qwen2_5_VLProcessor) and processor.scorer.config.hidden_size == 16


@pytest.mark.parametrize("chunk_bytes", [candidates.CHUNK_BYTES, 300_000])
def test_selection_includes_frames_between_uniform_samples(family, base_processor, clip, monkeypatch, chunk_bytes):
    monkeypatch.setattr(candidates, "CHUNK_BYTES", chunk_bytes)
    sizes = []

    def score_frames(video, question):
        sizes.append(video.frames.nbytes)
        return [{47: 2, 48: 1}.get(index, 0) for index in read_indices(video.frames)]

    processor = wrap(base_processor, score_frames, num_candidates=100, num_frames=8, num_repeats=1)
    video, plan = processor.prepare(clip, "When?")
    assert max(sizes) <= chunk_bytes
    assert read_indices(video.frames) == video.indices and len(video) == 8
    assert [video.timestamps[index] for index in plan.repeated] == [4.7]
    # Qwen2.5-VL assumes uniformly spaced frames, so each must stay near its uniform sample.
    assert (48 in video.indices) == (family != "qwen2_5_vl")
    inputs = tokenize_chat(processor, build_conversation(clip))
    if family == "smolvlm":
        assert base_processor.decode(inputs["input_ids"][0]).count("00:04") == 3
    if family == "qwen2_5_vl":
        assert inputs["second_per_grid_ts"].tolist() == [2.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_repeats": -1}, "num_repeats"),
        ({"repeat_unit": "triple"}, "repeat_unit"),
        ({"scorer": lambda video, question: [1]}, "each of 8 frames"),
        ({"scorer": lambda video, question: [float("nan")] * 8}, "NaN"),
    ],
)
def test_invalid_settings_raise_descriptive_errors(qwen, settings, message):
    with pytest.raises(ValueError, match=message):
        wrap(qwen[1], **settings).plan(read_video(create_random_frames()), "What?")


def test_unsupported_processor_and_missing_placeholder_raise_errors(qwen):
    with pytest.raises(TypeError, match="not supported.*Qwen2-VL"):
        wrap(qwen[1].tokenizer)
    with pytest.raises(ValueError, match="0 video placeholders for 1 videos"):
        wrap(qwen[1], "random")(text="What?", videos=[create_random_frames()])


def test_repeated_calls_leak_no_file_descriptors_threads_or_memory(qwen, scorer, clip):
    processor, process = wrap(qwen[1], scorer), psutil.Process()

    def measure_resources(call_count):
        for index in range(call_count):
            tokenize_chat(processor, build_conversation(clip, f"What {index % 9}?", nframes=2, video_end=0.1))
        gc.collect()
        return process.num_fds(), process.num_threads(), process.memory_info().rss

    (files, threads, memory), after = measure_resources(50), measure_resources(1000)
    assert after[0] <= files and after[1] <= threads and after[2] < memory + 50e6
