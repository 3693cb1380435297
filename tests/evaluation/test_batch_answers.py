"""`answer_questions` and `framerepeat ask --output`."""

import csv
import http.server
import json
import multiprocessing
import os
import shutil
import signal
import socket
import threading
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from accelerate import PartialState
from commands import run_command
from helpers import KeywordScorer, build_conversation, generate_greedily, tokenize_chat
from io_helpers import read_directory, serve_http
from tqdm.auto import tqdm

from framerepeat_hf import FrameRepeatProcessor, answer_questions, load_questions
from framerepeat_hf.runs.run_log import RunLog

pytestmark = pytest.mark.requires_transformers_5_27
ANSWER_COLUMNS = [
    *("model_answer", "model_letter", "model_completion", "evidence_times", "evidence_reason", "answer_error")
]
FLAGS = ["--num-frames", "4", "--max-new-tokens", "3", "--strategy", "repeat:random@k=1"]


@pytest.fixture(autouse=True)
def working_directory(clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for clip in clips:
        shutil.copy(clip, tmp_path)
    Path("corrupt.mp4").write_text("not a video")


@pytest.fixture
def run_answers(qwen):
    def run_answers(questions, output="out.csv", **kwargs):
        defaults = {"processor": qwen[1], "num_frames": 4, "max_new_tokens": 3, "strategy": "none"}
        return answer_questions(qwen[0], questions, output, **defaults | kwargs)

    return run_answers


def write_csv(rows, path="in.csv"):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path="out.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def write_questions(count):
    rows = [[f"clip{index % 3}.mp4", f"What is part {index}?"] for index in range(count)]
    return write_csv([["video", "question"], *rows, ["corrupt.mp4", "Who?"]])


def count_logged_rows(output="out.csv"):
    return Path(f".{output}.jsonl").read_text().count("\n") - 1


def test_default_strategy_matches_generate_loop(qwen, minutes, tmp_path):
    model, base_processor = qwen
    processor = FrameRepeatProcessor.wrap(base_processor, KeywordScorer(dog=range(300, 330), cat=range(700, 730)))
    rows = [{"video": minutes, "question": f"What does the {animal} do?"} for animal in ("dog", "cat")]
    results = answer_questions(model, rows, "out.jsonl", processor=processor, num_frames=8, max_new_tokens=4)
    assert list(map(json.loads, Path("out.jsonl").read_bytes().splitlines())) == results
    for result, start_time in zip(results, (60, 140), strict=True):
        inputs = tokenize_chat(processor, build_conversation(minutes, result["question"], nframes=8))
        expected = base_processor.decode(generate_greedily(model, base_processor, inputs, 4), skip_special_tokens=True)
        assert result["model_completion"] == expected.strip()
        assert result["evidence_times"] == pytest.approx(inputs.plans[0].added_timestamps)
        assert any(start_time <= time < start_time + 6 for time in result["evidence_times"])


def test_command_keeps_input_cells_and_lists_failed_rows(model_directory, caplog):
    rows = [
        ["Ticket", "Video", "Question", "Answer", "Options", "=Note"],
        ["007", "clip1.mp4", "x" * 40_000, "", "", "1.50"],
        ["008", "clip0", "Who enters?", "to do", "a man|a child", "=1+1"],
        ["009", "missing.mp4", "Who?", "", "", " a,b "],
        ["010", "clip1.mp4", "Where?", "3", "", "-5"],
        ["011", "corrupt.mp4", "Who?", "", "", ""],
        ["012", "clip0.mp4", "", "", "", ""],
        ["012", "clip0.mp4", "Who?", "", "a man|", ""],
    ]
    stdout = run_command("ask", write_csv(rows), "--model", model_directory, "--output", "out.csv", *FLAGS)
    assert stdout == "Wrote 7 rows to out.csv\n"
    header, *results = read_csv()
    rows[0][-1], rows[2][-1] = "'=Note", "'=1+1"
    assert header[6:] == ANSWER_COLUMNS and [result[:6] for result in [header, *results]] == rows
    assert [bool(result[8]) for result in results] == [False, True, False, True, False, False, False]
    assert len(json.loads(results[1][9])) >= 1
    expected_errors = {0: "token", 2: "missing.mp4: no such file", 4: "corrupt.mp4", 5: "'question'", 6: "option B"}
    for index, expected_error in expected_errors.items():
        assert expected_error in results[index][-1] and f"in.csv, line {index + 2}: " in caplog.text
    assert os.getcwd() not in Path("out.csv").read_text()


def test_letter_is_resolved_to_option_text(run_answers, qwen):
    bias = torch.zeros(qwen[0].lm_head.out_features)
    bias[qwen[1].tokenizer.convert_tokens_to_ids("B")] = 99
    with qwen[0].lm_head.register_forward_hook(lambda module, inputs, logits: logits + bias):
        run_answers([{"video": "clip0.mp4", "question": "Who?", "options": ["a man", "=a child"]}], max_new_tokens=1)
    assert read_csv()[1][3:7] == ["'=a child", "B", "B", "[]"] and not read_csv()[1][-1]


def test_earlier_answer_columns_are_kept(run_answers):
    first_rows = run_answers(write_questions(1), "first.parquet")
    second_rows = run_answers("first.parquet", "second.parquet")
    assert [row | {f"{name}_2": row[name] for name in ANSWER_COLUMNS} for row in first_rows] == second_rows
    assert pyarrow.parquet.read_table("second.parquet").to_pylist() == second_rows


def test_question_objects_and_revisor_flag(run_answers, question_file, model_directory):
    questions = load_questions(question_file)[:2]
    assert [(row["id"], row["answer"]) for row in run_answers(questions)] == [("1", "A"), ("2", "B")]
    flags = "--output review.jsonl --revisor --limit 1 --num-frames 4 --dense-frames 2 --max-new-tokens 2"
    run_command("ask", question_file, "--model", model_directory, *flags.split())
    assert len(json.loads(Path("review.jsonl").read_bytes())["evidence_times"]) == 2


def test_rerun_answers_only_new_edited_and_failed_rows(run_answers):
    run_answers(write_questions(3))
    header, *rows = read_csv("in.csv")
    rows[0][1] = "Is this edited?"
    write_csv([header, ["clip2.mp4", "Is this new?"], *rows[::-1]])
    shutil.copy("clip0.mp4", "corrupt.mp4")
    results = run_answers("in.csv")
    assert count_logged_rows() == 3 + 3
    assert results == run_answers("in.csv", "expected.csv")


def test_changed_settings_or_video_require_overwrite(run_answers):
    run_answers(write_questions(2))
    with pytest.raises(ValueError, match="num_frames was 4 and is now 6"):
        run_answers("in.csv", num_frames=6)
    shutil.copy("clip2.mp4", "clip0.mp4")
    with pytest.raises(ValueError, match="in.csv, line 2 .* has changed"):
        run_answers("in.csv")
    assert run_answers("in.csv", overwrite=True) == run_answers("in.csv", "expected.csv")


def test_inputs_and_edited_outputs_are_not_replaced(run_answers, tmp_path):
    run_answers(write_questions(1))
    with open("out.csv", "a") as file:
        file.write("a note\n")
    os.link("in.csv", "link.csv")
    Path("tables").mkdir()
    write_csv([["video", "question"], ["../clip0.mp4", "Who?"]], "tables/in.csv")
    expected_files = read_directory(tmp_path)
    for source, output in [("in.csv", "in.csv"), ("in.csv", "link.csv"), ("tables", "tables/out.csv")]:
        with pytest.raises(ValueError, match="is also an input"):
            run_answers(source, output, overwrite=True)
    with pytest.raises(FileExistsError, match="not an unmodified output"):
        run_answers("in.csv")
    assert read_directory(tmp_path) == expected_files


def test_no_table_is_written_if_every_row_fails(run_answers):
    with pytest.raises(ValueError, match="No question could be answered.*corrupt.mp4"):
        run_answers(write_questions(0))
    assert not Path("out.csv").exists()


def test_url_credentials_stay_in_input_column(run_answers, tmp_path, caplog, capsys):
    class VideoHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with serve_http(VideoHandler) as base_url:
        for secret in ("secret1", "secret2"):
            template = base_url.replace("//", f"//user:{secret}@") + "/{}.mp4?token=" + secret
            rows = [{"video": template.format(name), "question": "Who?"} for name in ("clip0", "absent", "clip1")]
            rows[2]["question"] = ""
            results = run_answers(rows)
    assert count_logged_rows() == 1 and "404" in results[1]["answer_error"]
    assert [result.pop("video") for result in results] == [row["video"] for row in rows]
    hidden_text = "".join(path.read_text() for path in tmp_path.glob(".out*"))
    assert "secret" not in f"{results}{hidden_text}{caplog.text}{capsys.readouterr()}"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("in.csv", "or --output with a question file"),
        ("in.csv --output out.csv --json", "--json applies to a single video"),
        ("clip0.mp4 Who? --output out.csv", "--output requires a question file"),
        ("clip0.mp4 Who? --index-base 0", "--index-base requires a question file"),
        ("in.csv --output out.csv --field video=clip", "has no column 'clip'"),
        ("in.csv --output out.xlsx", "output must end in one of"),
    ],
)
def test_invalid_arguments_fail_before_model_loads(arguments, expected_message):
    write_questions(1)
    assert expected_message in run_command("ask", *arguments.split(), "--model", "never/loaded", status=1)


def run_until_killed(arguments):
    """Run the command, and send SIGKILL while its second batch is appended, which leaves a truncated line."""
    append_rows, call_counts = RunLog.append_rows, iter(range(2))

    def append_or_kill(log, rows):
        append_rows(log, rows)
        if next(call_counts):
            os.truncate(log.path, log.path.stat().st_size - 20)
            os.kill(os.getpid(), signal.SIGKILL)

    RunLog.append_rows = append_or_kill
    tqdm.set_lock(threading.RLock())  # The default lock is shared with the parent, and SIGKILL does not release it.
    run_command(*arguments)


def run_rank(arguments, rank, port):
    """Run the command with the environment that `accelerate launch` sets for one of two processes."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    PartialState._reset_state()  # The fork inherits the parent's single-process state.
    assert run_command(*arguments) == ("Wrote 10 rows to out.csv\n" if rank == 0 else "")
    assert PartialState().num_processes == 2


def run_forked(function, *argument_tuples):
    """Call `function` in one process for each of `argument_tuples`, and return the exit codes."""
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=arguments) for arguments in argument_tuples]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=400)
        process.kill()
    return [process.exitcode for process in processes]


@pytest.fixture
def ask_arguments(model_directory):
    """The arguments that write out.csv, after an uninterrupted run has written expected.csv."""
    arguments = ["ask", write_questions(9), "--model", model_directory, "--device", "cpu", *FLAGS, "--output"]
    run_command(*arguments, "expected.csv")
    return [*arguments, "out.csv"]


def test_run_killed_twice_matches_uninterrupted_run(ask_arguments):
    for expected_row_count in (5, 8):
        assert run_forked(run_until_killed, [ask_arguments]) == [-signal.SIGKILL]
        assert count_logged_rows() == expected_row_count and not Path("out.csv").exists()
    run_command(*ask_arguments)
    assert count_logged_rows() == 9 and read_csv() == read_csv("expected.csv")


@pytest.mark.skipif(torch.cuda.is_available(), reason="A forked process cannot initialize CUDA.")
def test_two_processes_match_one_process(ask_arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    assert run_forked(run_rank, *([ask_arguments, rank, port] for rank in range(2))) == [0, 0]
    assert count_logged_rows() == 9 and read_csv() == read_csv("expected.csv")
