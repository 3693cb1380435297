import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from framerepeat_hf import evaluate, load_questions
from framerepeat_hf.data.questions import build_question
from framerepeat_hf.integrations.lmms_prompt import format_unparsed_completion, parse_task_prompt
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.strategies.conversation import build_query

QUESTION = "What is lit?\nA. a fuse\nB. a lamp"
SUBTITLES = "We have lift-off.\nAnswer me, please!"


@pytest.mark.parametrize(
    "prompt",
    [
        f"This video's subtitles are listed below: \n{SUBTITLES}\nSelect the best answer to the following "
        "multiple-choice question based on the video and the subtitles. "
        f"Respond with only the letter (A, B, C, or D) of the correct option.\n{QUESTION}\nThe best answer is:",
        f"{QUESTION}\nSubtitles:\n{SUBTITLES}",
        f"<subtitles>{SUBTITLES}</subtitles>\n{QUESTION} "
        "Answer with the option's letter from the given choices directly.",
    ],
    ids=["before", "after", "tagged"],
)
def test_task_subtitles_are_in_prompt_and_excluded_from_query(prompt):
    question, options = parse_task_prompt(prompt)
    assert SUBTITLES in question and "a fuse" not in question and options == ("a fuse", "a lamp")
    assert build_query(build_question(question, options)).text == QUESTION


@pytest.mark.parametrize(
    "target, expected",
    [("A", "B"), ("(B)", "A"), ("a fuse", "B"), (0, "B"), (1, "C"), ("2", "A"), (None, ""), (-1, "")],
)
def test_unparsed_completion_maps_to_incorrect_letter(target, expected):
    assert format_unparsed_completion(["a fuse", "a lamp", "a fire"], target) == (
        expected and f"{expected} (unparsed)"
    )


def test_parse_task_prompt_inverts_format_question_prompt():
    assert parse_task_prompt(format_question_prompt("What is lit?", ["a", "b"])) == ("What is lit?", ("a", "b"))


TASK = """
task: local_clips
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.get_video
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 16}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""


def test_lmms_eval_command_matches_evaluate(qwen, question_file, tmp_path):
    pytest.importorskip("lmms_eval")
    questions, strategy = load_questions(question_file), "auto:random@k=2"
    # A random model that generates only option letters, based on a hidden state's deviation from the mean.
    model, letters, states = copy.deepcopy(qwen[0]), qwen[1].tokenizer.convert_tokens_to_ids(list("ABC")), []
    model.lm_head.register_forward_pre_hook(lambda _, call: states.append(call[0][-1]))
    evaluate(model, questions, [strategy], tmp_path / "a.jsonl", processor=qwen[1], num_frames=6, max_new_tokens=1)
    mean = torch.nn.functional.normalize(torch.stack(states).mean(0), dim=0)
    rows = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    rows -= (rows @ mean)[:, None] * mean
    model.lm_head.weight.data.zero_()[letters] = torch.cat([rows, -rows.sum(0, keepdim=True)])
    model.generation_config.update(do_sample=True, temperature=50.0)  # The benchmark must ignore this.
    for part in (model, qwen[1]):
        part.save_pretrained(tmp_path / "model")
    docs = [
        {
            "video": question.video,
            "prompt": format_question_prompt(question.question, question.options),
            "answer": question.answer,
        }
        for question in questions
    ]
    (tmp_path / "task").mkdir()
    (tmp_path / "rows.json").write_text(json.dumps(docs))
    (tmp_path / "task/task.yaml").write_text(TASK.format(rows=tmp_path / "rows.json"))
    (tmp_path / "task/utils.py").write_text("def get_video(doc):\n    return [doc['video']]\n")
    flags = "--model framerepeat --tasks local_clips --include_path task --log_samples --output_path out"
    settings = f"pretrained=model,strategy={strategy},num_frames=6,max_new_tokens=1"
    command = [sys.executable, "-m", "lmms_eval", *flags.split(), "--model_args", settings]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    samples = list((tmp_path / "out").rglob("*samples*.jsonl"))
    assert samples, (result.stdout + result.stderr)[-3000:]
    lmms_answers = {
        row["doc_id"]: np.ravel(row["filtered_resps"])[0]
        for row in map(json.loads, samples[0].read_text().splitlines())
    }

    evaluate(
        str(tmp_path / "model"), questions, [strategy], tmp_path / "expected.jsonl", num_frames=6, max_new_tokens=1
    )
    expected_rows = RunLog(tmp_path / "expected.jsonl").read_entries()[1]
    assert lmms_answers == {
        index: expected_rows[question.id]["results"][strategy]["answer"] for index, question in enumerate(questions)
    }
    assert len(set(lmms_answers.values())) > 1

    model.lm_head.weight.data.zero_()  # The model no longer generates a letter.
    model.save_pretrained(tmp_path / "model")
    subprocess.run([*command, "--output_path", "unparsed"], cwd=tmp_path, capture_output=True, check=True)
    (samples,) = (tmp_path / "unparsed").rglob("*samples*.jsonl")
    for row in map(json.loads, samples.read_text().splitlines()):
        letter, note = np.ravel(row["filtered_resps"])[0].split()
        assert note == "(unparsed)" and letter in set("ABC") - {questions[row["doc_id"]].answer}
