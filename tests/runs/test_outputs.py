"""Commands overwrite only their own unmodified outputs, and never an input."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import run_command
from io_helpers import read_directory
from PIL import Image

from framerepeat_hf import build_needle_suite, evaluate, load_questions
from framerepeat_hf.runs.outputs import OutputManager

RESULTS_PATH = Path(__file__).parents[1] / "fixtures/format-1/results.jsonl"
MODEL_FLAGS = "--model", "never/loaded"


@pytest.fixture
def directory(question_file, clip, tmp_path, monkeypatch):
    """A working directory with files that no command wrote."""
    monkeypatch.chdir(tmp_path)
    for name in ("r.png", "a-2.png", "analysis.png", "training_curves.png"):
        Image.new("RGB", (8, 8)).save(name)
    for name in ("notes.jsonl", "kept.answers.jsonl", "other/config.json", "out-checkpoints/checkpoint-1/x"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"user_data": 1}\n')
    shutil.copy(clip, "video.webp")
    os.link("video.webp", "hard.png")
    os.link("questions.jsonl", "hard.jsonl")
    os.symlink("questions.jsonl", "soft.jsonl")
    os.symlink("other", "soft-directory")
    Path("set").mkdir()
    shutil.copy("questions.jsonl", "set/all.jsonl")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "expected_name"),
    [
        ("filter questions.jsonl --output notes.jsonl", "notes.jsonl"),
        ("filter questions.jsonl --output kept.jsonl", "kept.answers.jsonl"),
        ("eval questions.jsonl --output r.jsonl", "r.png"),
        ("train questions.jsonl --output-dir other", "other"),
        ("train questions.jsonl --output-dir soft-directory", "soft-directory"),
        ("train questions.jsonl --output-dir out", "out-checkpoints"),
        ("train-revisor questions.jsonl --output-dir other", "other"),
        ("ask video.webp One? --plot r.png", "r.png"),
        ("ask video.webp One? Two? --plot a.png", "a-2.png"),
        ("score video.webp One? --plot r.png", "r.png"),
        ("analyze video.webp One?", "analysis.png"),
        ("report other", "training_curves.png"),
    ],
)
def test_unrecognized_output_requires_overwrite(directory, command, expected_name):
    before = read_directory(directory)
    error = run_command(*command.split(), *(() if command.startswith("report") else MODEL_FLAGS), status=1)
    assert expected_name in error and "--overwrite" in error and read_directory(directory) == before


@pytest.mark.parametrize(
    "command",
    [
        "filter set --output set/all.jsonl",
        "filter set --output set/new.jsonl",
        "filter questions.jsonl --output hard.jsonl",
        "eval questions.jsonl --output soft.jsonl",
        "score video.webp One? --plot video.webp",
        "ask video.webp One? --plot hard.png",
        "train set/all.jsonl --output-dir set",
        "train questions.jsonl --scorer other --output-dir soft-directory",
        "train questions.jsonl --scorer out-checkpoints/checkpoint-1 --output-dir out",
    ],
)
def test_overwrite_rejects_output_that_is_an_input(directory, command):
    before = read_directory(directory)
    assert (
        "input" in run_command(*command.split(), *MODEL_FLAGS, "--overwrite", status=1)
        and read_directory(directory) == before
    )


def test_eval_rejects_same_path_for_plot_and_results(directory):
    assert "both" in run_command(
        "eval", "questions.jsonl", *MODEL_FLAGS, "--output", "new.png", "--overwrite", status=1
    )


def test_evaluate_validates_output_path(directory):
    before, questions = read_directory(directory), load_questions("questions.jsonl")
    with pytest.raises(FileExistsError, match="notes.jsonl"):
        evaluate("never/loaded", questions, [], "notes.jsonl")
    with pytest.raises(ValueError, match="also an input"):
        evaluate("never/loaded", questions, [], "hard.jsonl", overwrite=True)
    assert read_directory(directory) == before


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".svg", ".pdf", ".webp"])
def test_plot_is_overwritten_only_while_it_matches_manifest(clip, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    arguments = "report", RESULTS_PATH, "--plot", path
    run_command(*arguments)
    run_command(*arguments)
    if suffix == ".svg":
        ElementTree.parse(path)
    elif suffix != ".pdf":
        Image.open(path).verify()
    assert "`framerepeat score`" in run_command("score", clip, "One?", "--plot", path, status=1)
    path.write_bytes(path.read_bytes() + b" ")
    assert "--overwrite" in run_command(*arguments, status=1)
    run_command(*arguments, "--overwrite")
    assert set(tmp_path.iterdir()) == {path, tmp_path / f".{path.name}.framerepeat"}


def test_command_that_fails_before_plotting_writes_no_manifest(directory):
    before = read_directory(directory)
    assert "trainer_state.json" in run_command("report", "other", "--plot", "r.png", "--overwrite", status=1)
    assert read_directory(directory) == before


def test_plot_replaces_symlink_without_recording_its_target(directory):
    os.symlink("r.png", "link.png")
    before = Path("r.png").read_bytes()
    for flags in (["--overwrite"], []):
        run_command("report", RESULTS_PATH, "--plot", "link.png", *flags)
    assert "--overwrite" in run_command("report", RESULTS_PATH, "--plot", "r.png", status=1)
    assert Path("r.png").read_bytes() == before


def test_overwritten_plot_needs_no_flag_on_next_run(directory):
    for flags in (["--overwrite"], []):
        run_command("report", RESULTS_PATH, "--plot", "r.png", *flags)
    assert Image.open("r.png").width > 500


@pytest.mark.parametrize("command", ["eval", "filter", "train", "train-revisor"])
def test_concurrent_run_cannot_reserve_locked_output(directory, model_directory, command):
    os.symlink(directory, "alias")
    with OutputManager(command) as output_manager:
        output_manager.reserve_path("alias/new.jsonl")
        error = run_command(command, "questions.jsonl", "--model", model_directory, "--output", "new.jsonl", status=1)
    assert "new.jsonl is locked by another run" in error


def test_needle_suite_overwrites_only_unmodified_suite(directory):
    for shade in range(8):
        Path(f"photos/{shade}").mkdir(parents=True)
        Image.new("RGB", (8, 8), (20 * shade,) * 3).save(f"photos/{shade}/a.png")
    before = read_directory(directory)
    assert "questions.jsonl exists" in run_command("needles", "photos", "--output", ".", "--num-videos", 1, status=1)
    with pytest.raises(ValueError, match="also an input"):
        build_needle_suite("photos", "photos", 1, overwrite=True)
    assert read_directory(directory) == before
    first, second = (build_needle_suite("photos", "suite", 1, seed=seed) for seed in (0, 1))
    assert first != second == load_questions("suite/questions.jsonl")
    with open("suite/questions.jsonl", "a") as file:
        file.write("\n")
    with pytest.raises(FileExistsError):
        build_needle_suite("photos", "suite", 1)
    assert build_needle_suite("photos", "suite", 1, overwrite=True) == first
