"""Time `repeat_gains` against one uncached forward pass per candidate frame."""

import tempfile
from functools import partial

import torch
import transformers as tf
from helpers import build_base_inputs, compute_reference_log_prob
from measure import SMOLVLM, build_messages, format_peak_memory, print_row, profile_call, time_call
from speed_inputs import build_qwen_processor
from tiny_models import build_tiny_model, save_tiny_encoder

from framerepeat_hf import (
    FrameRepeatConfig,
    FrameRepeatScorer,
    FrameRepeatTrainer,
    FrameRepeatTrainingArguments,
    read_video,
    repeat_gains,
)

QUESTION = "What is on the table?\nA. a cup\nB. a cat\nC. a rocket\nD. a clock\nAnswer with the option's letter."
DEMO_PATH = "examples/demo.mp4"


def build_scaled_qwen(processor):
    """Return Qwen2.5-VL-7B at 1/8 width and 1/4 depth, which keeps the ratio of vision to language parameters."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    text = {"intermediate_size": 2368, "num_hidden_layers": 7, "num_attention_heads": 7, "rope_parameters": rope}
    vision = {"hidden_size": 160, "intermediate_size": 428, "depth": 8, "num_heads": 2, "fullatt_block_indexes": [7]}
    text["initializer_range"] = 0.02
    return build_tiny_model("qwen2_5_vl", processor, width=448, text_overrides=text, vision_overrides=vision)


def compute_correlation(first, second):
    return torch.corrcoef(torch.stack([first, second]))[0, 1].item()


def compare_gain_methods(name, model, processor, frames, candidates, answer, timed_pass_count):
    """Time each method. Every baseline pass costs the same, so `timed_pass_count` passes are extrapolated."""

    @torch.no_grad()
    def run_baseline_passes():
        for candidate in candidates[:timed_pass_count]:
            order = sorted([*range(len(frames)), candidate])
            model(**build_base_inputs(processor, frames, order, QUESTION, answer), logits_to_keep=4)

    messages = build_messages(read_video(frames), QUESTION)
    profiles = {
        method: profile_call(partial(repeat_gains, model, processor, messages, answer, candidates, method))
        for method in ("gradient", "local", "exact")
    }
    _, timed_seconds, baseline_peak_bytes = profile_call(run_baseline_passes)
    baseline = f"{len(candidates) + 1} passes ({timed_pass_count} timed)"
    baseline_seconds = timed_seconds / timed_pass_count * (len(candidates) + 1)
    for method, (gains, seconds, peak_bytes) in reversed(profiles.items()):
        note = format_peak_memory(peak_bytes, baseline_peak_bytes)
        if method == "gradient":
            note += f"; Pearson {compute_correlation(profiles['exact'][0], gains):.2f} with exact"
        print_row(f"`repeat_gains`, {method}: {name}", seconds, baseline, baseline_seconds, note)


def measure_training_step(model, processor):
    """Time decoding, `compute_loss` and the backward pass for one sample, with a tiny random encoder."""
    with tempfile.TemporaryDirectory() as directory:
        scorer = FrameRepeatScorer(FrameRepeatConfig(16, 2, encoder=save_tiny_encoder(f"{directory}/clip")))
        args = FrameRepeatTrainingArguments(
            directory, num_frames=32, max_pixels=168 * 224, cache_dir=f"{directory}/cache"
        )
        record = {"video": DEMO_PATH, "question": "What?", "options": ["x", "y"], "answer": "A"}
        trainer = FrameRepeatTrainer(scorer, args, backbone=model, processing_class=processor, train_dataset=[record])
        scorer.encoder.load_weights()
        cold_seconds, warm_seconds = (
            time_call(lambda: trainer.compute_loss(scorer.train(), {"samples": [trainer.train_dataset[0]]}).backward())
            for _ in range(2)
        )
    frames = read_video(DEMO_PATH, 32, size=(168, 196)).frames
    run_pass = partial(compute_reference_log_prob, model, processor, frames, range(32), "A", "What?")
    pass_seconds = min(time_call(run_pass) for _ in range(2))
    job, note = "Training step: random Qwen2.5-VL, 32 frames", f"{warm_seconds:.2g} s once its gains are cached"
    print_row(job, cold_seconds, "33 passes (1 timed)", 33 * pass_seconds, note)


def main():
    processor = build_qwen_processor("qwen2_5_vl")
    model = build_scaled_qwen(processor)
    frames = torch.randint(256, (128, 3, 224, 392), dtype=torch.uint8)
    compute_reference_log_prob(model, processor, frames[:2], range(2), "A")  # Warm-up.
    measure_training_step(model, processor)
    compare_gain_methods("random Qwen2.5-VL, 128 frames", model, processor, frames, list(range(0, 128, 4)), "A", 2)

    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM)
    frames = read_video(DEMO_PATH, 16).frames
    compare_gain_methods("SmolVLM2, 16 frames", model, processor, frames, list(range(16)), " Answer: A", 1)
