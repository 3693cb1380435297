"""Tests that require subprocesses: SIGKILL, `accelerate launch` and the `hf` command."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from fake_hub import serve_fake_hub
from safetensors.torch import load_file

from framerepeat_hf import FrameRepeatConfig, FrameRepeatScorer, load_questions, read_video
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.labeling import GainLabeler
from framerepeat_hf.cli import main
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.scoring.encoder_backends import get_encoder

pytestmark = pytest.mark.requires_transformers_5_27

BIN_DIRECTORY = Path(sys.executable).parent


def run_with_kills(arguments, get_progress, kill_count=3):
    """Kill the command `kill_count` times, a random delay after `get_progress()` changes, then run it to the end."""
    rng, killed_count = random.Random(0), 0
    for _ in range(kill_count):
        before = get_progress()
        process = multiprocessing.get_context("fork").Process(target=main, args=(arguments,))
        process.start()
        deadline = time.monotonic() + 60
        while process.is_alive() and get_progress() == before and time.monotonic() < deadline:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        process.join()
        killed_count += process.exitcode == -signal.SIGKILL
    assert killed_count
    assert main(arguments) == 0


def load_outputs(command, directory):
    if command == "train":
        return load_file(directory / "out/model.safetensors")
    if command == "label":
        return {path.name: load_file(path)["gains"] for path in (directory / "cache/gains").glob("*/[!.]*")}
    rows = RunLog(directory / ("out.jsonl" if command == "eval" else "out.answers.jsonl")).read_entries()[1]
    if command == "eval":
        return {name: [result["log_prob"] for result in row["results"].values()] for name, row in rows.items()}
    return {name: list("".join(map(str, row["answers"])).encode()) for name, row in rows.items()}


@pytest.mark.parametrize("command", ["train", "label", "filter", "eval"])
def test_killed_and_resumed_run_matches_uninterrupted_run(
    command, question_file, model_directory, encoder_directory, tmp_path
):
    def build_arguments(directory):
        cache_flags = f"--encoder {encoder_directory} --cache-dir {directory}/cache"
        command_flags = {
            "train": f"{cache_flags} --output-dir {directory}/out --save-steps 1 --gradient-accumulation-steps 2 "
            "--learning-rate 0.01 --optim sgd --num-train-epochs 3 --num-top-candidates 2 "
            "--num-random-candidates 1 --dataloader-num-workers 0",
            "label": cache_flags,
            "filter": f"--output {directory}/out.jsonl --num-samples 2",
            "eval": f"--output {directory}/out.jsonl --strategies random --max-new-tokens 2",
        }[command]
        return [command, str(question_file), "--model", model_directory, "--num-frames", "6", *command_flags.split()]

    def get_progress():
        with contextlib.suppress(FileNotFoundError):
            written = [
                *interrupted.glob("out-checkpoints/checkpoint-*"),
                *list(interrupted.glob("cache/gains/*/*")) * (command == "label"),
            ]
            return written, [
                path.stat().st_size for path in interrupted.glob("*.jsonl") if path.read_text().count("\n") > 1
            ]

    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert main(build_arguments(uninterrupted)) == 0
    run_with_kills(build_arguments(interrupted), get_progress)
    assert len(load_outputs(command, uninterrupted)) >= 8
    torch.testing.assert_close(
        load_outputs(command, interrupted), load_outputs(command, uninterrupted), atol=1e-4, rtol=0
    )


LAUNCH_SCRIPT = """
import json, sys
from framerepeat_hf.cli import main
sys.exit(any(main(arguments) for arguments in json.loads(sys.argv[1])))
"""


def launch_two_processes(commands, working_directory):
    """Run each of `commands` under one `accelerate launch`, on the CPU and the loopback interface."""
    (working_directory / "launched.py").write_text(LAUNCH_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # --multi_gpu starts the processes through torchrun; without a GPU they communicate over gloo.
    launch = f"launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port} launched.py"
    result = subprocess.run(
        [BIN_DIRECTORY / "accelerate", *launch.split(), json.dumps([command.split() for command in commands])],
        cwd=working_directory,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stderr[-6000:]


def test_distributed_commands_shard_questions_and_skip_corrupt_video(
    question_file, model_directory, encoder_directory, tmp_path
):
    shutil.copy(question_file, tmp_path / "corrupt.mp4")
    with question_file.open("a") as file:
        file.write('{"video": "corrupt.mp4", "question": "?", "options": ["x", "y"], "answer": "A"}\n')
    common_flags, cache_flags = (
        f"{question_file} --model {model_directory} --num-frames 4",
        f"--encoder {encoder_directory} --cache-dir",
    )
    step_flags = "--gradient-accumulation-steps 1 --logging-steps 1 --interval-weight 1"
    commands = [
        f"train {common_flags} {cache_flags} online --output-dir scorer {step_flags}",
        f"label {common_flags} {cache_flags} labels",
        f"filter {common_flags} --output kept.jsonl --num-samples 2",
        f"eval {common_flags} --output results.jsonl --strategies random --max-new-tokens 1",
        f"ask {common_flags} --output answers.jsonl --strategy random --max-new-tokens 1",
    ]
    if importlib.util.find_spec("trl"):
        trainer_flags = "--num-generations 2 --gradient-accumulation-steps 2 --max-trace-tokens 2 --sparse-frames 2"
        trainer_flags += " --max-steps 2"
        commands.append(f"train-revisor {question_file} --model {model_directory} --output revisor {trainer_flags}")
    launch_two_processes(commands, tmp_path)
    answer_rows = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [row["model_completion"] is None for row in answer_rows] == [False] * 8 + [True]
    state = json.loads((tmp_path / "scorer-checkpoints/trainer_state.json").read_text())
    assert state["global_step"] == 5 and state["log_history"][-1]["skipped_videos"] == 1
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "scorer/model.safetensors").values())
    settings = GainSettings(num_frames=4, cache_dir=str(tmp_path / "labels"))
    reader = GainLabeler(model_directory, None, settings, get_encoder(encoder_directory)).cache
    assert [reader.is_complete(question) for question in load_questions(question_file)] == [True] * 8 + [False]
    for name in ("results.jsonl", "kept.answers.jsonl"):
        assert len((tmp_path / name).read_text().splitlines()) == 1 + 8


ZERO_2_FLAG = f"--deepspeed {Path(__file__).parents[2] / 'examples/zero2.json'}"
# SGD without clipping detects a wrong gradient scale, to which AdamW is invariant. The large epsilon keeps AdamW
# from amplifying the rounding error of gradients that are zero in exact arithmetic.
OPTIMIZER_FLAGS = {
    "sgd": "--optim sgd --learning-rate 0.1 --max-grad-norm 0",
    "adamw": "--learning-rate 0.003 --adam-epsilon 1e-4 --max-grad-norm 0.05",
}
requires_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="Run tox -e deepspeed.")


@pytest.fixture
def build_train_command(question_file, model_directory, scorer, tmp_path):
    """Return a function that builds a command for two epochs of 10 questions, one of which has a corrupt video."""
    scorer.save_pretrained(tmp_path / "initial")
    shutil.copy(question_file, tmp_path / "corrupt.mp4")
    row = json.loads(question_file.read_text().splitlines()[0])
    with question_file.open("a") as file:
        file.writelines(json.dumps(row | edit) + "\n" for edit in ({"video": "corrupt.mp4"}, {"question": "Why?"}))

    def build_train_command(name, process_count, flags, initial_scorer="initial"):
        return (
            f"train {question_file} --eval-questions {question_file} --model {model_directory} --num-frames 6 "
            f"--scorer {tmp_path / initial_scorer} --cache-dir {tmp_path}/cache-{process_count} "
            f"--output-dir {tmp_path / name} --gradient-accumulation-steps {4 // process_count} --num-train-epochs 2 "
            "--num-top-candidates 2 --num-random-candidates 1 --dataloader-num-workers 0 --save-steps 2 "
            f"--save-total-limit 3 {flags}"
        )

    return build_train_command


def load_weight_vector(directory):
    weights = load_file(directory / "model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@requires_deepspeed
@pytest.mark.parametrize("engine_flag", ["", ZERO_2_FLAG], ids=["ddp", "zero2"])
def test_engine_weights_match_single_process(engine_flag, build_train_command, tmp_path):
    runs = {**OPTIMIZER_FLAGS}
    runs["resumed"] = f"{runs['adamw']} --resume-from-checkpoint {tmp_path}/adamw-checkpoints/checkpoint-2"
    commands = [build_train_command(name, 2, f"{flags} {engine_flag}") for name, flags in runs.items()]
    launch_two_processes(commands, tmp_path)
    # Only the ZeRO engine writes one optimizer partition for each process.
    partitions = list(tmp_path.glob("adamw-checkpoints/checkpoint-6/*/zero_pp_rank_*_optim_states.pt"))
    assert len(partitions) == (2 if engine_flag else 0)
    assert not (tmp_path / "resumed-checkpoints/checkpoint-2").exists()
    for name, flags in OPTIMIZER_FLAGS.items():
        assert main(build_train_command(f"single-{name}", 1, flags).split()) == 0
    for name, reference_name in {"sgd": "sgd", "adamw": "adamw", "resumed": "adamw"}.items():
        expected = load_weight_vector(tmp_path / f"single-{reference_name}")
        assert (expected - load_weight_vector(tmp_path / "initial")).abs().max() > 1e-3
        torch.testing.assert_close(load_weight_vector(tmp_path / name), expected, atol=1e-6, rtol=0)


@requires_deepspeed
def test_engine_zero2_trains_both_heads_in_bf16_and_revisor(
    build_train_command, question_file, model_directory, encoder_directory, tmp_path
):
    config = FrameRepeatConfig(hidden_size=16, encoder=encoder_directory, head="correction", prior="moment")
    FrameRepeatScorer(config).save_pretrained(tmp_path / "correction")
    initial_scorers, flags = ("initial", "correction"), OPTIMIZER_FLAGS["adamw"]
    commands = [
        build_train_command(f"zero-{name}", 2, f"{flags} --bf16 true {ZERO_2_FLAG}", name) for name in initial_scorers
    ]
    commands.append(
        f"train-revisor {question_file} --model {model_directory} --output revisor --num-generations 2 --max-steps 2 "
        f"--gradient-accumulation-steps 2 --max-trace-tokens 2 --sparse-frames 2 --bf16 true {ZERO_2_FLAG}"
    )
    launch_two_processes(commands, tmp_path)
    for name in initial_scorers:
        assert main(build_train_command(f"single-{name}", 1, flags, name).split()) == 0
        expected = load_weight_vector(tmp_path / f"single-{name}")
        update_norm = (expected - load_weight_vector(tmp_path / name)).norm()
        # DeepSpeed saves the weights in bf16.
        rounding_error = (expected.bfloat16() - expected).norm()
        error = (load_weight_vector(tmp_path / f"zero-{name}") - expected).norm()
        assert error < rounding_error + 0.1 * update_norm < 0.5 * update_norm
    assert len(list(tmp_path.glob("revisor-checkpoints/checkpoint-2/*/*zero_pp_rank_*_optim_states.pt"))) == 2
    assert load_weight_vector(tmp_path / "revisor").isfinite().all()


LOAD_AND_PUSH_SCRIPT = """
import sys
from framerepeat_hf import *
processor = FrameRepeatProcessor.from_pretrained("you/uploaded")
print(processor.plan(read_video(sys.argv[1], 4), "What?", "repeat").scores.tolist())
args = FrameRepeatTrainingArguments("unused", hub_model_id="you/pushed")
FrameRepeatTrainer("you/uploaded", args, backbone=sys.argv[2]).push_to_hub()
"""


def test_scorer_round_trips_through_hub(question_file, model_directory, encoder_directory, clip, tmp_path):
    flags = f"--model {model_directory} --encoder {encoder_directory} --num-frames 4 --cache-dir {tmp_path}/cache"
    assert main(["train", str(question_file), *flags.split(), "--output-dir", f"{tmp_path}/scorer"]) == 0
    with serve_fake_hub() as (url, repos):
        environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "hf_test"}
        environment |= {
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "HF_HUB_DOWNLOAD_TIMEOUT": "60",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
        for command in (
            [BIN_DIRECTORY / "hf", "upload", "you/uploaded", "scorer"],
            [sys.executable, "-c", LOAD_AND_PUSH_SCRIPT, clip, model_directory],
        ):
            result = subprocess.run(
                command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stderr[-3000:]
    expected = FrameRepeatScorer.from_pretrained(tmp_path / "scorer").score(read_video(clip, 4), "What?")
    assert json.loads(result.stdout.splitlines()[0]) == pytest.approx(expected.tolist())
    assert set(repos["you/uploaded"]) == set(repos["you/pushed"]) == {"README.md", "config.json", "model.safetensors"}
    assert repos["you/pushed"]["model.safetensors"] == repos["you/uploaded"]["model.safetensors"]
    assert not any(str(tmp_path.parent).encode() in content for content in repos["you/uploaded"].values())
