"""Time the default scorer on MSR-VTT clips, against the baseline in recipe.py and against denser uniform sampling."""

from functools import partial

import recipe
import torch
from joined_clips import build_hour_video, concatenate_videos, get_clip_path, load_annotations
from measure import WORK_DIRECTORY, build_messages, print_row, time_call
from real_video import MODEL
from speed_inputs import build_qwen_processor
from transformers import AutoModel

from framerepeat_hf import FrameRepeatProcessor, read_video
from framerepeat_hf.generation.loading import load_model
from framerepeat_hf.scoring.encoder_backends import SIGLIP_ENCODER

QUESTION = "What is the man in the red shirt holding?"


def measure_processor_calls(path):
    baseline_seconds = 128 * recipe.measure_seconds_per_frame(path)
    base_processor = build_qwen_processor("qwen2_5_vl")
    frames = read_video(path, 129, size=(336, 616)).frames
    text = base_processor.apply_chat_template(build_messages("video", QUESTION))
    for dtype in ("auto", "float32"):
        processor = FrameRepeatProcessor.wrap(base_processor, scorer_dtype=dtype)
        call_processor = partial(processor, text=text, fps=2, return_tensors="pt")
        call_processor(videos=[frames[128:]])  # The baseline also excludes weight loading.
        seconds = time_call(partial(call_processor, videos=[frames[:128]]))
        dtype_name = str(processor.scorer.encoder.dtype).removeprefix("torch.")
        job = f"Processor call: 128 decoded frames, scored in {dtype_name}"
        print_row(job, seconds, "the recipe", baseline_seconds)


def measure_int8_encoder(path):
    """Compare int8 dynamic quantization, which the scorer does not use, with bf16."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    pixels = read_video(path, recipe.TIMED_FRAME_COUNT, size=(224, 224)).frames.bfloat16() / 127.5 - 1
    tower = AutoModel.from_pretrained(SIGLIP_ENCODER, dtype=torch.bfloat16).vision_model.requires_grad_(False)
    expected, bf16_seconds = tower(pixels).pooler_output, time_call(lambda: tower(pixels))
    quantize_(tower.encoder, Int8DynamicActivationInt8WeightConfig())
    cosine = torch.cosine_similarity(tower(pixels).pooler_output.float(), expected.float()).mean()
    job = "SigLIP 2 in int8 through torchao: 16 frames"
    print_row(job, time_call(lambda: tower(pixels)), "bf16", bf16_seconds, f"cosine {cosine:.3f}")


def measure_end_to_end_latency(clip_paths):
    """Time one answer from a file path, with loaded weights and an empty feature cache."""
    path, model = concatenate_videos(clip_paths, WORK_DIRECTORY / "sixteen.mp4"), load_model(MODEL, "bfloat16")
    processor = FrameRepeatProcessor.from_pretrained(MODEL)

    def generate_answer(video_path, strategy, frame_count):
        messages = build_messages(str(video_path), QUESTION, nframes=frame_count)
        kwargs = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, strategy=strategy, **kwargs)
        model.generate(**inputs.to(model.dtype), max_new_tokens=2)

    generate_answer(clip_paths[-1], "auto", 1)
    seconds = time_call(lambda: generate_answer(path, "auto", 8))
    baseline_seconds = time_call(lambda: generate_answer(path, "none", 32))
    job = "File to answer: SmolVLM2-500M in bf16, 16 clips, 8 frames"
    print_row(job, seconds, "32 uniform frames", baseline_seconds)


def main():
    path, clip_intervals = build_hour_video(load_annotations())
    measure_processor_calls(path)
    measure_int8_encoder(path)
    measure_end_to_end_latency([get_clip_path(clip) for clip, *_ in clip_intervals[:16]])
