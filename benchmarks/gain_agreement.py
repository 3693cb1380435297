"""Compare each gain method with exact fp32 gains on real SmolVLM2: python benchmarks/gain_agreement.py SUITE

It resumes after each video. All methods use the fp32 vision features, so "bf16" refers to the language model.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
from real_video import MODEL, load_answering_model
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AutoProcessor

from framerepeat_hf import load_questions
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.gains import GainRequest, measure_gains
from framerepeat_hf.aoi.samples import open_video_request
from framerepeat_hf.data.questions import group_questions_by_video
from framerepeat_hf.evaluation.tables import create_interval_formatter, format_markdown_table
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.statistics import compute_paired_difference

REFERENCE = "exact, fp32"
CONFIGURATIONS = (REFERENCE, "local, fp32", "local, bf16", "exact, bf16", "gradient, fp32")


class BFloat16Emulation(TorchFunctionMode):
    """Accumulates bf16 products in fp32 and rounds the result, as GPUs do. Native bf16 is very slow on some CPUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (linear, scaled_dot_product_attention) or args[0].dtype != torch.bfloat16:
            return function(*args, **(kwargs or {}))
        args = [value.float() if torch.is_tensor(value) and value.is_floating_point() else value for value in args]
        return function(*args, **(kwargs or {})).bfloat16()


def measure_video(runners, processor, questions, frame_count, candidate_count):
    """Return each configuration's gains (questions, candidates) and CPU seconds."""
    plan = open_video_request(processor, GainSettings(frame_count), questions[0]).plan()
    candidates = np.linspace(0, frame_count - 1, candidate_count).round().astype(int).tolist()
    requests = [GainRequest.from_question(runners["fp32"], plan, question, candidates) for question in questions]
    tokens = runners["fp32"].tokenize_prompt(requests[0].build_prompt(plan))
    runners["fp32"].get_vision_features(tokens, 0, len(tokens))
    results = {}
    for configuration in CONFIGURATIONS:
        method, dtype = configuration.split(", ")
        runners[dtype].prefix_cache.clear()
        start_time = time.process_time()
        with BFloat16Emulation():
            gains = measure_gains(runners[dtype], requests, method)
        results[configuration] = {"gains": torch.stack(gains).tolist(), "seconds": time.process_time() - start_time}
    return results


def print_agreement(results):
    gains = {name: np.concatenate([result[name]["gains"] for result in results]) for name in CONFIGURATIONS}
    videos = [index for index, result in enumerate(results) for _ in result[REFERENCE]["gains"]]
    lines = []
    for name, values in gains.items():
        correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(values, gains[REFERENCE], strict=True)]
        interval = create_interval_formatter(1, 2)(compute_paired_difference(correlations, videos))
        seconds = sum(result[name]["seconds"] for result in results) / len(videos)
        lines.append([name, interval, f"{np.abs(values - gains[REFERENCE]).mean():.3f}", f"{seconds:.1f}"])
    print(f"{len(videos)} questions on {len(results)} videos; mean |gain| {np.abs(gains[REFERENCE]).mean():.3f}")
    print(format_markdown_table(["Method", "Mean Pearson", "Mean error", "CPU seconds per question"], lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--candidates", type=int, default=8, help="the number of uniformly spaced frames to measure")
    parser.add_argument("--videos", type=int, default=9, help="each has six questions")
    args = parser.parse_args()
    model, processor = load_answering_model(), AutoProcessor.from_pretrained(MODEL)
    half_model = copy.deepcopy(model)
    for parameter in half_model.parameters():  # Rotary frequencies are buffers, and stay in fp32.
        parameter.data = parameter.data.bfloat16()
    runners = {
        "fp32": CachedModelRunner(model, processor, DiskCache(args.suite / "cache")),
        "bf16": CachedModelRunner(half_model, processor),
    }
    runners["bf16"].feature_cache = runners["fp32"].feature_cache
    groups = list(group_questions_by_video(load_questions(args.suite / "test-answer-moment.jsonl")))
    results = []
    for index, questions in enumerate(groups[: args.videos]):
        path = args.suite / f"results/gains-{args.frames}-{args.candidates}-{index}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(measure_video(runners, processor, questions, args.frames, args.candidates)))
        results.append(json.loads(path.read_bytes()))
    print_agreement(results)


if __name__ == "__main__":
    main()
