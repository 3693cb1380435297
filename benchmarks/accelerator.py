"""Run the accelerator tests, and time scoring, gains and generation with random weights and no download.

The full size is SigLIP 2 B/16 and Qwen2.5-VL-7B in half precision, and is meant for a GPU with 80 GB.
On a CPU, or with `--small`, the models are tiny, and the run is only a smoke test.

    python benchmarks/accelerator.py [--device cuda] [--small]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers as tf
from measure import build_messages, print_row
from speed_rollouts import QUESTION, ROLLOUT_COUNT
from transformers.utils import is_torch_greater_or_equal

# isort: split
# Importing `measure` has added tests/support to `sys.path`.
from helpers import build_base_inputs, create_random_frames
from tiny_models import build_byte_tokenizer, build_tiny_config, build_tiny_processor

from framerepeat_hf import (
    FrameRepeatProcessor,
    Revisor,
    RevisorConfig,
    RevisorTrainer,
    VideoSession,
    read_video,
    repeat_gains,
)
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.generation.decoding import TokenSampler, run_generation_tasks
from framerepeat_hf.generation.prompt import build_user_turn
from framerepeat_hf.generation.runner import MIN_TORCH_FOR_CUDA_GRADIENTS
from framerepeat_hf.plan import Plan
from framerepeat_hf.revisor.trainer import language_lora
from framerepeat_hf.scoring import SiglipScorer
from framerepeat_hf.scoring.base import ScorerConfig
from framerepeat_hf.utils.runtime import get_synchronized_time, resolve_device, resolve_torch_dtype
from framerepeat_hf.video.sampling_config import SamplingConfig

ROOT = Path(__file__).parents[1]
TEST_TIMEOUT_SECONDS = 300
QWEN_7B = {
    "width": 3584,
    "text_overrides": {
        "vocab_size": 152_064,
        "intermediate_size": 18_944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "initializer_range": 0.02,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    "vision_overrides": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "initializer_range": 0.02,
    },
}
TINY_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass
class WorkloadConfig:
    qwen_overrides: dict
    siglip_overrides: dict  # The defaults of transformers are B/16.
    frame_count: int
    height: int
    width: int
    candidate_count: int
    token_count: int


FULL = WorkloadConfig(QWEN_7B, {}, frame_count=128, height=336, width=616, candidate_count=32, token_count=64)
SMALL = WorkloadConfig({}, TINY_TOWER, frame_count=4, height=56, width=84, candidate_count=2, token_count=4)


def time_device_call(device, function, *args, **kwargs):
    start_time = get_synchronized_time(device)
    function(*args, **kwargs)
    return get_synchronized_time(device) - start_time


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", "tests", "-k", "cuda or accelerator"]
    return subprocess.run(command, cwd=ROOT, timeout=TEST_TIMEOUT_SECONDS, check=False).returncode


def save_random_siglip(workload, directory):
    # The cost of an embedding lookup does not depend on the vocabulary size, so a byte tokenizer suffices.
    tokenizer = build_byte_tokenizer(["<pad>", "<start>", "<end>"])
    text_config = workload.siglip_overrides | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    model = tf.SiglipModel(tf.SiglipConfig(text_config=text_config, vision_config=workload.siglip_overrides))
    for component in (model, tokenizer, tf.SiglipImageProcessor()):
        component.save_pretrained(directory)


def measure_scoring(workload, device, directory):
    frame_count = workload.frame_count
    warm_up_video = read_video(create_random_frames(frame_count, workload.height, workload.width, seed=0))
    video = read_video(create_random_frames(frame_count, workload.height, workload.width, seed=1))
    durations = {}
    for dtype in ("auto", "float32"):
        scorer = SiglipScorer(directory, ScorerConfig(device=str(device), dtype=dtype))
        scorer.score(warm_up_video, "Who?")
        durations[dtype] = time_device_call(device, scorer.score, video, "What?")
    print_row(f"SigLIP 2: {frame_count} frames", durations["auto"], "in fp32", durations["float32"])


def build_random_qwen(workload, device):
    processor = build_tiny_processor("qwen2_5_vl")
    processor.video_processor.size["longest_edge"] = 2 * workload.height * workload.width
    dtype = torch.float32 if device.type == "cpu" else resolve_torch_dtype("auto", device)
    torch.manual_seed(0)
    with device:
        config = build_tiny_config("qwen2_5_vl", processor.tokenizer, **workload.qwen_overrides)
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.generation_config.update(min_new_tokens=workload.token_count)
    return model.eval().requires_grad_(False), processor


def supports_gradients(device):
    return device.type != "cuda" or is_torch_greater_or_equal(MIN_TORCH_FOR_CUDA_GRADIENTS, accept_dev=True)


def measure_default_call(workload, model, processor, encoder_directory):
    """Time the default processor call, which decodes and scores the demo video, against the prefill of its inputs."""
    scorer = SiglipScorer(encoder_directory, ScorerConfig(device=str(model.device)))
    wrapped = FrameRepeatProcessor.wrap(processor, scorer, num_frames=workload.frame_count // 2)
    # This loads the scorer and, if SigLIP 2 is in the Hub cache, the query classifier.
    wrapped.plan(create_random_frames(4, 56, 56), "Who opens the door?")
    kwargs = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    start_time = get_synchronized_time(model.device)
    inputs = wrapped.apply_chat_template(build_messages(str(ROOT / QUESTION.video)), **kwargs).to(model.device)
    seconds = get_synchronized_time(model.device) - start_time
    prefill_seconds = min(time_device_call(model.device, model, **inputs, logits_to_keep=1) for _ in range(2))
    print_row(f"Default processor call: {inputs['input_ids'].shape[1]} tokens", seconds, "prefill", prefill_seconds)


def measure_repeat_gains(workload, model, processor, frames):
    device, inputs = model.device, build_base_inputs(processor, frames).to(model.device)
    pass_seconds = min(time_device_call(device, model, **inputs, logits_to_keep=1) for _ in range(2))
    messages = build_messages(read_video(frames))

    def compute_gains(method, candidates):
        gains = repeat_gains(model, processor, messages, "A", candidates, method)
        if not gains.isfinite().all():
            raise ArithmeticError(f"Expected finite gains for method={method!r}, got {gains.tolist()}.")

    candidates = list(range(0, len(frames), len(frames) // workload.candidate_count))
    for method in ("local", "exact", "gradient") if supports_gradients(device) else ("local", "exact"):
        seconds, pass_count = time_device_call(device, compute_gains, method, candidates), len(candidates) + 1
        job = f"`repeat_gains`, {method}: {len(candidates)} of {len(frames)} frames"
        print_row(job, seconds, f"{pass_count} passes (1 timed)", pass_count * pass_seconds)


def measure_sampling(workload, model, processor, frames):
    device, inputs = model.device, build_base_inputs(processor, frames).to(model.device)
    generate_kwargs = {**inputs, "max_new_tokens": workload.token_count}
    baseline_seconds = min(time_device_call(device, model.generate, **generate_kwargs) for _ in range(2))

    def sample_completions(runner, count):
        prompt = runner.prompt_builder.build_chat_prompt(
            [build_user_turn(Plan.from_video(read_video(frames)), "What happens?")]
        )
        TokenSampler(runner, None).sample_completions(prompt, count, workload.token_count)

    for count in (1, ROLLOUT_COUNT):
        seconds = time_device_call(device, sample_completions, CachedModelRunner(model, processor), count)
        job = f"Completions: {count} of {workload.token_count} tokens, {len(frames)} frames"
        print_row(job, seconds, f"{count} x `generate` (1 timed)", count * baseline_seconds)


def measure_token_latency(workload, model, processor, frames):
    """Subtract the duration of a one-token completion, which leaves only decoding."""
    inputs, session = build_base_inputs(processor, frames).to(model.device), VideoSession(model, processor, frames)

    def time_token(generate):
        durations = [time_device_call(model.device, generate, max_new_tokens=n) for n in (1, 1, workload.token_count)]
        return (durations[2] - durations[1]) / (workload.token_count - 1)

    seconds = time_token(partial(session.ask, "What happens?", strategy="none"))
    print_row("One token in a session", seconds, "`generate`", time_token(partial(model.generate, **inputs)))


def measure_revisor_update(workload, model, processor):
    """Time one optimizer step on one question. It adds LoRA layers to `model`."""
    frame_count = max(2, workload.frame_count // 8)
    settings = {"sparse_frames": frame_count, "dense_frames": frame_count, "max_trace_tokens": workload.token_count}
    settings |= {"max_steps": 1, "gradient_accumulation_steps": ROLLOUT_COUNT, "max_refills": 0, "save_strategy": "no"}
    question = replace(QUESTION, video=str(ROOT / QUESTION.video), answer="A")
    with tempfile.TemporaryDirectory() as directory:
        args = RevisorConfig(directory, use_cpu=model.device.type == "cpu", **settings)
        trainer = RevisorTrainer(model, args, [question], processing_class=processor, peft_config=language_lora(16))
        is_cuda = model.device.type == "cuda"
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(model.device)
        seconds = time_device_call(model.device, trainer.train)
    note = f"peak {torch.cuda.max_memory_allocated(model.device) / 1e9:.1f} GB" if is_cuda else ""
    print_row(f"One REVISOR update: {ROLLOUT_COUNT} rollouts, LoRA", seconds, note=note)


def generate_rollouts_sequentially(revisor, frame_sampler, question, token_samplers):
    prompt = revisor.build_first_prompt(frame_sampler, question)
    for token_sampler in token_samplers:
        (transcript,) = run_generation_tasks([revisor.run_first_pass(frame_sampler, prompt, token_sampler)])
        run_generation_tasks([revisor.run_review_passes(frame_sampler, question, transcript)])


def measure_rollouts(workload, model, processor):
    model.generation_config.update(do_sample=True, top_k=0)
    frame_count = max(2, workload.frame_count // 8)
    settings = {"sparse_frames": frame_count, "dense_frames": frame_count, "max_trace_tokens": workload.token_count}

    def time_rollouts(generate):
        revisor = Revisor(model, processor, **settings)
        frame_sampler = revisor.open_video(ROOT / QUESTION.video, SamplingConfig())
        token_samplers = TokenSampler(revisor.backbone, None, seed=0).spawn_samplers(ROLLOUT_COUNT)
        return time_device_call(model.device, generate, revisor, frame_sampler, QUESTION, token_samplers)

    job = f"{ROLLOUT_COUNT} REVISOR rollouts: {workload.token_count} tokens per pass"
    print_row(
        job, time_rollouts(Revisor.generate_rollouts), "sequential", time_rollouts(generate_rollouts_sequentially)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the accelerator, if one is available")
    parser.add_argument("--small", action="store_true", help="use tiny models")
    args = parser.parse_args()
    device = resolve_device(args.device)
    workload = SMALL if args.small or device.type == "cpu" else FULL
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    size_name = "small" if workload is SMALL else "full"
    print(f"{device_name}, torch {torch.__version__}, {size_name} size, random weights", flush=True)
    exit_code = run_tests()
    model, processor = build_random_qwen(workload, device)
    with tempfile.TemporaryDirectory() as encoder_directory:
        save_random_siglip(workload, encoder_directory)
        measure_scoring(workload, device, encoder_directory)
        measure_default_call(workload, model, processor, encoder_directory)
    frames = create_random_frames(workload.frame_count, workload.height, workload.width)
    measure_repeat_gains(workload, model, processor, frames)
    measure_sampling(workload, model, processor, frames)
    measure_token_latency(workload, model, processor, frames)
    measure_rollouts(workload, model, processor)
    if device.type == "cuda":
        print(f"Peak inference memory: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")
    measure_revisor_update(workload, model, processor)
    sys.exit(f"pytest failed with exit code {exit_code}." if exit_code else 0)


if __name__ == "__main__":
    main()
