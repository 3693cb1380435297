"""Time building model inputs and loading questions, against transformers, qwen-vl-utils and datasets."""

import base64
import io
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import qwen_vl_utils
import torch
import transformers as tf
from measure import SMOLVLM, WORK_DIRECTORY, build_messages, create_video, print_row, time_call, time_call_pair
from PIL import Image
from tiny_models import build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor, load_questions, read_video, to_openai_request

NOTE = "scoring excluded"


def build_qwen_processor(family):
    """Return a processor with Qwen's published pixel limits and a byte-level tokenizer."""
    processor = build_tiny_processor(family)
    min_pixels, max_pixels = (3136, 12_845_056) if family == "qwen2_5_vl" else (4096, 25_165_824)
    size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    processor.video_processor = type(processor.video_processor)(size=size, cap_pixels_per_frame=False)
    return processor


def wrap_processor(base_processor):
    return FrameRepeatProcessor.wrap(base_processor, lambda video, _: torch.arange(len(video)), strategy="repeat")


def measure_processor_call(name, base_processor, shape, dtype):
    frames = torch.randint(256, shape, dtype=dtype)
    text = base_processor.apply_chat_template(build_messages("video"))
    kwargs = {"text": [text], "do_sample_frames": False, "return_tensors": "pt"}
    processor = wrap_processor(base_processor)
    order = processor.plan(read_video(frames), "").order
    baselines = {"base processor, no repeats": frames}
    if len(frames) < 16:
        # With few frames, the repeats are a large fraction of the work.
        baselines[f"base processor, the same {len(order)} frames"] = frames[order]
    for baseline, baseline_frames in baselines.items():
        call_base_processor = partial(base_processor, videos=[baseline_frames], **kwargs)
        durations = time_call_pair(partial(processor, videos=[frames], **kwargs), call_base_processor, 10)
        print_row(f"Processor call: {name}", durations[0], baseline, durations[1], NOTE)


def measure_file_inputs(base_processor):
    messages = build_messages(create_video("1min.mp4", loops=3), nframes=64, max_pixels=360 * 640)

    def build_inputs():
        processor = wrap_processor(base_processor)
        processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")

    def build_baseline_inputs():
        _, videos = qwen_vl_utils.process_vision_info(messages)
        base_processor(text=[base_processor.apply_chat_template(messages)], videos=videos, return_tensors="pt")

    def build_request():
        to_openai_request(wrap_processor(base_processor), messages, form="vllm")

    def build_baseline_request():
        for frame in qwen_vl_utils.process_vision_info(messages)[1][0]:
            Image.fromarray(frame.byte().permute(1, 2, 0).numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=95)
            base64.b64encode(jpeg.getvalue())

    durations = time_call_pair(build_inputs, build_baseline_inputs, 1)
    print_row("`apply_chat_template`: 64 frames from a path", durations[0], "Qwen's recipe", durations[1], NOTE)
    durations = time_call_pair(build_request, build_baseline_request, 2)
    job = "`to_openai_request`: 64 frames from a path"
    print_row(job, durations[0], "qwen-vl-utils and Pillow", durations[1], NOTE)


def measure_question_loading(row_count):
    path = WORK_DIRECTORY / f"questions-{row_count}.jsonl"
    shared_fields = {"options": ["a fall", "a jump", "a wave", "nothing"], "answer": "B"}
    rows = ({"video": f"{index // 5}.mp4", "question": f"What is in part {index}?"} for index in range(row_count))
    path.write_text("".join(json.dumps(row | shared_fields) + "\n" for row in rows))
    with tempfile.TemporaryDirectory() as cache_directory:
        baseline_seconds = time_call(lambda: list(datasets.Dataset.from_json(str(path), cache_dir=cache_directory)))
    seconds = time_call(lambda: load_questions(path))
    print_row(f"`load_questions`: {row_count:,} rows", seconds, "`datasets`, no validation", baseline_seconds)


def run_help_command(program):
    subprocess.run([Path(sys.executable).with_name(program), "--help"], capture_output=True, check=True)


def main():
    qwen2_5, qwen3 = build_qwen_processor("qwen2_5_vl"), build_qwen_processor("qwen3_vl")
    smolvlm = tf.AutoProcessor.from_pretrained(SMOLVLM)
    measure_processor_call("Qwen2.5-VL, 128 float frames", qwen2_5, (128, 3, 336, 616), torch.float32)
    measure_processor_call("Qwen2.5-VL, 4 float frames", qwen2_5, (4, 3, 336, 616), torch.float32)
    measure_processor_call("Qwen3-VL, 64 frames of 720p", qwen3, (64, 3, 720, 1280), torch.uint8)
    measure_processor_call("SmolVLM2, 16 frames", smolvlm, (16, 3, 360, 640), torch.uint8)
    measure_file_inputs(qwen2_5)
    for row_count in (20_000, 200_000):
        measure_question_loading(row_count)
    durations = time_call_pair(lambda: run_help_command("framerepeat"), lambda: run_help_command("hf"), 3)
    print_row("`framerepeat --help`", durations[0], "`hf --help`", durations[1])
