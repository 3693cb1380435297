import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run_command
from PIL import Image

from framerepeat_hf import FrameRepeatScorer, load_questions
from framerepeat_hf.cli.common import load_processor, replace_parameters_with_flags
from framerepeat_hf.cli.parser import parse_arguments


def is_valid_plot(path):
    with Image.open(path) as image:
        return image.width > 500 and len(image.getcolors(2**20)) > 10


@pytest.mark.requires_transformers_5_27
def test_ask_prints_answers_and_plots_plan(clip, model_directory, tmp_path):
    common_flags = "--model", model_directory, "--scorer", "random", "--num-frames", 4, "--max-new-tokens", 3
    question = "Does it cost $5 or $\\frac?"
    record = json.loads(
        run_command(
            "ask",
            clip,
            question,
            *common_flags,
            "--strategy",
            "repeat",
            "--options",
            "x",
            "y",
            "--json",
            "--plot",
            tmp_path / "a.png",
        )
    )
    assert "answer" in record and len(record["repeated_timestamps"]) == 2 and is_valid_plot(tmp_path / "a.png")
    assert set(record["repeated_timestamps"]) <= {0, 3.3, 6.6, 9.9}
    assert (
        run_command("ask", clip, "One?", "Two?", *common_flags, "--strategy", "emphasis", "--think").count(
            "Repeated: "
        )
        == 2
    )
    assert (
        len(
            json.loads(run_command("ask", clip, "One?", *common_flags, "--num-candidates", 20, "--json"))["timestamps"]
        )
        == 4
    )


@pytest.mark.requires_transformers_5_27
def test_ask_with_revisor_reports_and_plots_segment(clip, model_directory, tmp_path):
    arguments = (
        "ask",
        clip,
        "What?",
        "--model",
        model_directory,
        "--revisor",
        "--max-new-tokens",
        3,
        "--options",
        "one",
        "two",
    )
    record = json.loads(run_command(*arguments, "--json", "--plot", tmp_path / "a.png"))
    assert record["answer"] in "AB" and 0 <= record["segment"][0] < record["segment"][1] <= 10
    assert is_valid_plot(tmp_path / "a.png") and "Watched again" in run_command(*arguments, "--scorer", "random")


@pytest.mark.requires_transformers_5_27
def test_score_and_analyze_print_results_and_write_plots(clip, model_directory, tmp_path):
    record = json.loads(
        run_command("score", clip, "What?", "--scorer", "random", "--json", "--plot", tmp_path / "s.png")
    )
    best_timestamp = max(zip(record["scores"], record["timestamps"], strict=True))[1]
    assert (
        record["moments"][0]["start"] <= best_timestamp == record["moments"][0]["peak"] <= record["moments"][0]["end"]
    )
    lines = run_command(
        "score", clip, "When is it?", "--scorer", f"probe:{model_directory}", "--model", model_directory
    ).splitlines()
    assert 1 <= len(lines) <= 5 and lines[0].startswith("1. 0:0")
    flags = "--options", "x", "y", "--answer", "y", "--num-frames", 4, "--max-new-tokens", 4
    assert "Key frame" in run_command(
        "analyze", clip, "What?", "--model", model_directory, *flags, "--plot", tmp_path / "a.png"
    )
    assert is_valid_plot(tmp_path / "s.png") and is_valid_plot(tmp_path / "a.png")


@pytest.mark.requires_transformers_5_27
def test_train_from_yaml_writes_scorer_that_ask_and_eval_load(
    question_file, model_directory, encoder_directory, clip, tmp_path
):
    config = {
        "model": model_directory,
        "encoder": encoder_directory,
        "num_frames": 4,
        "cache_dir": str(tmp_path / "cache"),
    }
    flags = [part for name, value in config.items() for part in (f"--{name.replace('_', '-')}", value)]
    run_command("label", question_file, *flags)
    config |= {
        "learning_rate": 0.5,
        "dataloader_num_workers": 0,
        "bf16": False,
        "eval_questions": [str(question_file)],
    }
    (tmp_path / "train.yaml").write_text(json.dumps(config))
    train = "train", question_file, "--config", tmp_path / "train.yaml", "--output-dir", tmp_path / "scorer"
    stdout = run_command(*train, "--learning-rate", "2e-3", "--prior", "options")
    assert "the 8 evaluation questions" in stdout and "| Untrained | Trained |" in stdout
    assert FrameRepeatScorer.from_pretrained(tmp_path / "scorer").config.prior == "options"
    assert {path.name for path in (tmp_path / "scorer").iterdir()} == {"README.md", "config.json", "model.safetensors"}
    assert "| learning_rate | 0.002 |" in (tmp_path / "scorer/README.md").read_text()
    assert FrameRepeatScorer.from_pretrained(tmp_path / "scorer").head[-1].weight.any()
    assert is_valid_plot(tmp_path / "scorer-checkpoints/training_curves.png")
    assert "learning_rate was '0.002' and is now '0.5'; prior was 'options'" in run_command(*train, status=1)
    assert "Added: " in run_command(
        "ask", clip, "What?", "--model", model_directory, "--scorer", tmp_path / "scorer", "--max-new-tokens", 1
    )

    flags = "--strategies", f"random,{tmp_path / 'scorer'}", "--k", 1, 2, "--num-frames", 4, "--max-new-tokens", 1
    table = run_command("eval", question_file, "--model", model_directory, *flags, "--output", tmp_path / "r.jsonl")
    assert (
        "random@k=2" in table
        and is_valid_plot(tmp_path / "r.png")
        and run_command("report", tmp_path / "r.jsonl") == table
    )
    assert run_command("report", tmp_path / "r.jsonl", "--group", "category=odd").startswith(
        "4 questions with category=odd"
    )


def test_train_revisor_writes_adapter_that_ask_loads(question_file, model_directory, clip, tmp_path):
    pytest.importorskip("trl")
    trainer_flags = (
        "--num-generations 2 --gradient-accumulation-steps 2 --max-trace-tokens 2 --sparse-frames 2 --max-steps 1"
    )
    run_command(
        "train-revisor",
        question_file,
        "--model",
        model_directory,
        "--output-dir",
        tmp_path / "out",
        "--lora-rank",
        2,
        *trainer_flags.split(),
    )
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    arguments = (
        "train-revisor",
        question_file,
        "--model",
        model_directory,
        "--output-dir",
        tmp_path / "out",
        *trainer_flags.split(),
    )
    assert "lora_rank was 2 and is now 4" in run_command(*arguments, "--lora-rank", 4, status=1)
    assert "Watched again" in run_command(
        "ask", clip, "What?", "--model", tmp_path / "out", "--revisor", "--max-new-tokens", 2
    )


@pytest.mark.parametrize("command", ["train", "label", "filter", "eval", "train-revisor"])
def test_missing_video_is_rejected_before_model_loads(question_file, tmp_path, command):
    with question_file.open("a") as file:
        file.write('{"video": "gone.mp4", "question": "?", "options": ["x", "y"], "answer": "A"}\n')
    output = [] if command == "label" else ["--output", tmp_path / "out.jsonl"]
    error = run_command(command, question_file, "--model", "never/loaded", *output, status=1)
    assert error.count("\n") == 1 and "line 9" in error and "gone.mp4" in error


def test_invalid_arguments_print_single_line_error_and_preserve_inputs(question_file, clip, tmp_path):
    model = "--model", "never/loaded"
    for arguments, expected_message in [
        (("ask", question_file, "What?", *model), "not a video"),
        (("ask", clip, " ", *model), "empty"),
        (("score", clip, "What?", "--scorer", "nonsense"), "'nonsense'"),
        (("score", clip, "What?", "--plot", clip), "--plot"),
        (("filter", question_file, *model, "--output", question_file), "also an input"),
        (("train", question_file, *model, "--output-dir", tmp_path), "contains the input questions.jsonl"),
        (("report", question_file), "not a framerepeat results file"),
    ]:
        error = run_command(*arguments, status=1)
        assert error.count("\n") == 1 and expected_message in error
    assert len(load_questions(question_file)) == 8


def test_parse_arguments_expands_tilde_in_paths_only(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = {"questions": "~/q.jsonl", "model": "~/m", "output_dir": "~/x", "eval_questions": ["~/e.csv"]}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"deepspeed": "~/z.json", "card_notes": "~"}))
    args = parse_arguments(["train", "--config=~/c.yaml", "--video-root=~"])
    paths = [*args.questions, args.model, args.output_dir, *args.eval_questions, args.video_root]
    assert paths == [str(tmp_path / name) for name in ("q.jsonl", "m", "x", "e.csv", "")]
    assert args.trainer_flags == [f"--deepspeed={tmp_path}/z.json"] and args.card_notes == "~"
    args = parse_arguments(
        ["ask", "http://127.0.0.1/v?at=~/a", "~", "--model=m", "--strategy=repeat:~/s@k=1", "--plot=~/a.png"]
    )
    assert (args.strategy, args.plot) == (f"repeat:{tmp_path}/s@k=1", f"{tmp_path}/a.png")
    assert (args.video, args.questions) == ("http://127.0.0.1/v?at=~/a", ["~"])


@pytest.mark.requires_transformers_5_27
def test_dataset_flags_load_csv_with_custom_columns(clip, model_directory, tmp_path):
    (tmp_path / "q.csv").write_text(f"clip,question,pet1,pet2,answer\n{clip},Who?,x,y,1\ngone.mp4,Why?,x,y,0\n")
    arguments = [
        "eval",
        tmp_path / "q.csv",
        "--model",
        model_directory,
        "--output",
        tmp_path / "r.jsonl",
        "--num-frames",
        2,
    ]
    arguments += ["--strategies", "none", "--max-new-tokens", 1]
    assert "--field FIELD=COLUMN" in run_command(*arguments, status=1)
    (tmp_path / "c.yaml").write_text("field: {video: clip, options: pet}")
    arguments += ["--config", tmp_path / "c.yaml"]
    assert "--index-base" in run_command(*arguments, status=1)
    assert "--skip-missing" in run_command(*arguments, "--index-base", 0, status=1)
    arguments += ["--index-base", 0, "--skip-missing"]
    assert "error: --subtitles " in run_command(*arguments, "--subtitles", status=1)
    report = run_command(*arguments)
    assert "1 skipped for 1 missing file" in report and f"- {tmp_path}/gone.mp4" in report
    assert (
        '"answer": "B"' in (tmp_path / "r.jsonl").read_text() and run_command("report", tmp_path / "r.jsonl") == report
    )


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set index_base or video_root.", "set --index-base or --video-root."),
        ("use `skip_invalid=True`", "use --skip-invalid"),
        ("subtitles=True, but no subtitles", "--subtitles, but no subtitles"),
        ("map the fields with `fields`", "map the fields with --field FIELD=COLUMN"),
        ("pass fields={'video': 'clip'}.", "pass --field FIELD=COLUMN."),
    ],
)
def test_error_messages_name_flags_instead_of_parameters(message, expected):
    assert replace_parameters_with_flags(message) == expected


@pytest.mark.parametrize("message", ["/data/video_root/q.csv", "video_root.csv", "got 'index_base'", "my_index_base"])
def test_parameter_replacement_preserves_paths_and_quoted_values(message):
    assert replace_parameters_with_flags(message) == message


@pytest.mark.parametrize("command", ["train", "label", "filter", "eval", "train-revisor"])
def test_unavailable_device_error_names_device(command, question_file, model_directory, tmp_path):
    output = [] if command == "label" else ["--output", tmp_path / "out.jsonl"]
    error = run_command(command, question_file, "--model", model_directory, *output, "--device", "cuda:99", status=1)
    assert "no device 'cuda:99'" in error


def test_scorer_device_defaults_to_device_flag(model_directory):
    def load_scorer(*flags):
        return load_processor(
            parse_arguments(["ask", "v", "?", "--model", model_directory, "--device", "cpu:0", *flags])
        ).scorer

    assert (load_scorer().scorer_config.device, load_scorer("--scorer-device", "cpu").scorer_config.device) == (
        "cpu:0",
        "cpu",
    )
    assert load_scorer("--scorer", "random").seed == 0


def test_help_report_and_star_import_skip_unneeded_dependencies():
    code = """
import sys
import framerepeat_hf.cli
framerepeat_hf.cli.parser.build_parser().format_help()
assert not {"numpy", "filelock", "yaml"} & set(sys.modules)
from framerepeat_hf import load_questions
assert framerepeat_hf.cli.main(["report", sys.argv[1]]) == 0
assert "torch" not in sys.modules
from framerepeat_hf import *
assert not {"trl", "lmms_eval", "open_clip"} & set(sys.modules)
sys.modules["trl"] = None
try:
    framerepeat_hf.RevisorTrainer
except ImportError as error:
    print(error)
"""
    results = Path(__file__).parents[1] / "fixtures/format-1/results.jsonl"
    stdout = subprocess.run([sys.executable, "-c", code, results], capture_output=True, text=True, check=True).stdout
    assert 'pip install ".[revisor]"' in stdout
