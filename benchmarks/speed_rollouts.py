"""Time eight REVISOR rollouts on SmolVLM2-256M, against release 0.1.0 from this clone's git history.

This model answers in a few tokens, so one row fixes the completion length to simulate a reasoning model.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as tf
from measure import SMOLVLM, print_row, time_call

# Release 0.1.0 also imports this module, so module-level imports must exist in both versions.
from framerepeat_hf import Question, Revisor

RELEASE, RELEASE_COMMIT = "0.1.0", "2fe0f92"
ROLLOUT_COUNT, TOKEN_COUNT = 8, 128
QUESTION = Question("examples/demo.mp4", "What is on the table?", ["a cup", "a dog", "a boat", "a clock"])


def generate_rollouts(revisor, question, rollout_count, suppress_eos):
    from framerepeat_hf.generation.decoding import TokenSampler
    from framerepeat_hf.video.sampling_config import SamplingConfig

    revisor.backbone.model.generation_config.update(do_sample=True, top_k=0, min_new_tokens=TOKEN_COUNT * suppress_eos)
    samplers = TokenSampler(revisor.backbone, None, seed=0).spawn_samplers(rollout_count)
    return revisor.generate_rollouts(revisor.open_video(question.video, SamplingConfig()), question, samplers)


def print_timing(generate, frame_count, suppress_eos):
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    settings = {"sparse_frames": frame_count, "dense_frames": frame_count, "max_trace_tokens": TOKEN_COUNT}
    revisor, results = Revisor(model, tf.AutoProcessor.from_pretrained(SMOLVLM), **settings), []
    seconds = time_call(lambda: results.extend(generate(revisor, QUESTION, ROLLOUT_COUNT, suppress_eos)))
    print(json.dumps([seconds, sum(result.new_tokens for result in results)]))


def time_in_subprocess(source_directory, module, *arguments):
    """Return `(seconds, token count)` of `module.generate_rollouts` with the package in `source_directory`."""
    code = f"import speed_rollouts, {module}; speed_rollouts.print_timing({module}.generate_rollouts, *{arguments})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([source_directory, str(Path(__file__).parent)])}
    process = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def main():
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.run(["git", "archive", RELEASE_COMMIT, "src"], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        for frame_count, suppress_eos in ((1, True), (4, False)):
            seconds, token_count = time_in_subprocess("src", "speed_rollouts", frame_count, suppress_eos)
            baseline_seconds, baseline_token_count = time_in_subprocess(
                f"{directory}/src", "releases.rollouts_0_1_0", frame_count, suppress_eos
            )
            completions = f"completions of {TOKEN_COUNT} tokens" if suppress_eos else "short completions"
            job = f"{ROLLOUT_COUNT} rollouts: {frame_count} + {frame_count} frames, {completions}"
            note = f"{token_count:,} tokens against {baseline_token_count:,}"
            print_row(job, seconds, f"release {RELEASE}", baseline_seconds, note)
