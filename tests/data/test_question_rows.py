import json
import random
import traceback
from argparse import Namespace
from dataclasses import replace

import pytest

from framerepeat_hf import Question, load_questions
from framerepeat_hf.cli.common import read_questions
from framerepeat_hf.cli.parser import parse_arguments
from framerepeat_hf.data.default_format import FIELDS
from framerepeat_hf.data.questions import (
    build_question,
    group_questions_by_video,
    hash_questions,
    save_questions,
    validate_questions,
)
from framerepeat_hf.runs.outputs import OutputManager
from framerepeat_hf.utils.redaction import redact_urls

ROW = {"video": "v.mp4", "question": "Who?", "options": ["cat", "dog"], "answer": "B"}


def write_jsonl(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def test_skip_invalid_lists_each_invalid_row(tmp_path):
    rows = [ROW, ROW | {"answer": "C"}, '{"video": ', [1], {"other": 1}, ROW | {"question": "\ud83d"}, ROW]
    path = write_jsonl(tmp_path / "q.jsonl", rows)
    with pytest.raises(ValueError, match="line 2: .*skip_invalid=True"):
        load_questions(path)
    questions = load_questions(path, skip_invalid=True)
    assert [question.id for question in questions] == ["1", "7"]
    assert [message.partition(": ")[0] for message in questions.unusable] == [f"{path}, line {n}" for n in range(2, 7)]
    with pytest.raises(ValueError, match="row 1: answer='C'"):
        load_questions(rows[1:2], skip_invalid=True)


def test_skip_invalid_lists_a_csv_row_with_extra_cells(tmp_path):
    (tmp_path / "q.csv").write_text("video,question,answer\nv.mp4,Who, then?,a cat\nv.mp4,Who?,a dog\n")
    questions = load_questions(tmp_path / "q.csv", skip_invalid=True)
    assert [question.answer for question in questions] == ["a dog"] and "line 2: 4 cells" in questions.unusable[0]


@pytest.mark.parametrize("command", ["eval", "filter", "label", "train", "train-revisor"])
def test_every_command_accepts_skip_invalid(tmp_path, command):
    (tmp_path / "v.mp4").touch()
    (tmp_path / "config.yaml").write_text("skip_invalid: true")
    path = str(write_jsonl(tmp_path / "q.jsonl", [ROW, ROW | {"answer": "C"}]))

    def read_with_flags(*flags):
        args = parse_arguments([command, path, "--model=m", *([] if command == "label" else ["--output=o"]), *flags])
        return read_questions(
            Namespace(**vars(args), output_manager=OutputManager(command, [], False)), args.questions
        )

    with pytest.raises(ValueError, match="line 2: .*pass --skip-invalid"):
        read_with_flags()
    for flag in ("--skip-invalid", f"--config={tmp_path / 'config.yaml'}"):
        questions = read_with_flags(flag)
        assert (len(questions), len(questions.unusable)) == (1, 1)


@pytest.mark.parametrize(
    "change", [{"question": "Who \ud83d?"}, {"options": ["\ude00", "dog"]}, {"id": "\ud83d"}, {"category": "\ud83d"}]
)
def test_lone_surrogate_error_includes_row_location(tmp_path, change):
    with pytest.raises(ValueError, match="line 2: .*lone surrogate") as error:
        load_questions(write_jsonl(tmp_path / "q.jsonl", [ROW | {"question": "Who 😀?"}, ROW | change]))
    assert str(error.value).isprintable()


def test_lone_surrogate_is_rejected_in_a_direct_question(capsys):
    with pytest.raises(ValueError, match="lone surrogate"):
        build_question("Who?", ["cat", "\ud83d"])
    with pytest.raises(ValueError, match="7: .*lone surrogate"):
        validate_questions([Question("v.mp4", "\ud83d", id="7")])
    with pytest.raises(SystemExit):
        parse_arguments(["ask", "v.mp4", "caf\udce9?", "--model=m"])
    assert "not valid UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Which letter is on the sign?", "e", "e"),
        ("Which grade does she get?", "A", "A"),
        ("Who?", "<think>Hm.</think><answer>a cat</answer>", "a cat"),
        ("When does the cat jump?", "1.5-4.0", (1.5, 4)),
        ("Who?", "1.5-4.0", (1.5, 4)),
        ("A person opens a door.", "2 - 5", (2, 5)),
        ("When does the cat jump?", "00:01.5 – 00:04", (1.5, 4)),
        ("When does the cat jump?", "from 1.5 to 4 seconds", (1.5, 4)),
        ("When does the cat jump?", "1.5, 4.0", (1.5, 4)),
        ("When does the cat jump?", "<answer>[1.5, 4.0]</answer>", (1.5, 4)),
        ("How many people are there?", "2-3", "2-3"),
        ("How long does it take?", "1.5-4.0 seconds", "1.5-4.0 seconds"),
        ("What is the score?", "1-3", "1-3"),
        ("What is on the board?", "1-3", "1-3"),
        ("When was it built?", "1990-1995", "1990-1995"),
        ("When was it filmed?", "2021-03-04", "2021-03-04"),
        ("What time is the shop open?", "9:00-17:00", "9:00-17:00"),
    ],
)
def test_open_answer_parses_as_text_or_interval(tmp_path, question, answer, expected):
    (record,) = questions = load_questions([{"video": "v.mp4", "question": question, "answer": answer}], tmp_path)
    assert (record.answer, record.spans) == ((expected, []) if isinstance(expected, str) else (None, [expected]))
    save_questions(questions, tmp_path / "q.jsonl")
    assert load_questions(tmp_path / "q.jsonl") == questions


@pytest.mark.parametrize("answer", ["4.0-1.5", "1,5-4,0"])
def test_malformed_interval_answer_is_rejected(answer):
    with pytest.raises(ValueError, match="row 1: .*ascending interval"):
        load_questions([{"video": "v.mp4", "question": "When does the cat jump?", "answer": answer}])


def test_letter_answer_without_options_requires_open_ended_file():
    rows = [{"video": "v.mp4", "question": "What is on it?", "answer": answer} for answer in ("cat", "dog", "e")]
    assert load_questions(rows)[2].answer == "e"
    for other_rows in ([rows[2]], [ROW | {"answer": "dog"}] * 2):
        with pytest.raises(ValueError, match="no 'options'"):
            load_questions([*other_rows, rows[2]])


@pytest.mark.parametrize(
    ("change", "expected_options"),
    [
        ({"answer": "<answer>B</answer>"}, ["cat", "dog"]),
        ({"answer": "Option 2"}, ["cat", "dog"]),
        (
            {"options": None, "question": "Who?\nOption 1: cat\nOption 2: dog", "answer": "Option 2: dog"},
            ["cat", "dog"],
        ),
        ({"options": None, "question": "Who?\nCaption A: cat\nCaption B: dog", "answer": "Caption B"}, ["cat", "dog"]),
        (
            {"options": ["Caption A: cat", "Caption B: dog"], "answer": "Caption B"},
            ["Caption A: cat", "Caption B: dog"],
        ),
    ],
)
def test_labeled_answer_resolves_to_option(change, expected_options):
    (question,) = load_questions([ROW | change])
    assert (question.question, question.options, question.answer) == ("Who?", expected_options, "B")


@pytest.mark.parametrize(
    ("video", "file"),
    [("m", "m.mp4"), ("m_210.0_360.0", "m_210.0_360.0.mp4"), (7, "7.webm"), ("m", "m.MOV"), (["m"], "m.mkv")],
)
def test_video_id_resolves_to_file_path(tmp_path, video, file):
    (tmp_path / file).touch()
    rows = [{"vid": video, "question": "Who?", "answer": "a cat"}]
    assert load_questions(rows, tmp_path, fields={"video": "vid"}, skip_missing=True)[0].video == str(tmp_path / file)


def test_image_directory_is_a_frame_list_in_natural_order(tmp_path):
    (tmp_path / "clip").mkdir()
    for name in ("10.jpg", "2.jpg", "notes.txt", "._2.jpg"):
        (tmp_path / "clip" / name).touch()
    (question,) = load_questions([ROW | {"video": "clip", "fps": 5}], tmp_path)
    assert question.video == (str(tmp_path / "clip/2.jpg"), str(tmp_path / "clip/10.jpg"))
    assert question.video_keys == {"sample_fps": 5}


def test_data_uri_is_not_joined_to_the_video_root():
    first, second = load_questions(
        [ROW | {"video": f"data:video/jpeg;base64,{payload}/A,B"} for payload in "xy"], skip_missing=True
    )
    assert first.video == "data:video/jpeg;base64,x/A,B"
    assert hash_questions([first]) != hash_questions([replace(second, id=first.id)])


@pytest.mark.parametrize("cell", ["[3, 40]", "3|40", '"3,40"', "[ 3 40]"])
def test_video_keys_are_read_from_a_csv(tmp_path, cell):
    cell = cell if cell[0] == '"' else f'"{cell}"'
    path = tmp_path / "q.csv"
    path.write_text(f"video,question,answer,frame_indices,max_pixels,keyframes\nv.mp4,Who?,cat,{cell},4096.0,FALSE\n")
    assert load_questions(path)[0].video_keys == {"frame_indices": [3, 40], "max_pixels": 4096, "keyframes": False}


def test_video_keys_affect_grouping_hashing_and_serialization(tmp_path):
    rows = [ROW, ROW | {"frame_indices": [0, 1]}, ROW | {"frame_indices": [0, 2]}, ROW | {"fps": 1}]
    questions = load_questions(rows, tmp_path)
    assert len(group_questions_by_video(questions + questions)) == 4
    assert len({hash_questions([replace(question, id="1")]) for question in questions}) == 4
    save_questions(questions, tmp_path / "q.jsonl")
    assert load_questions(tmp_path / "q.jsonl") == questions


def test_row_video_keys_override_run_settings():
    from framerepeat_hf.strategies.request import get_sampling_config
    from framerepeat_hf.video.sampling_config import KEY_NAMES, SamplingConfig

    assert set(KEY_NAMES) <= set(FIELDS)
    rows = [ROW | {"frame_indices": [3, 40]}, ROW | {"fps": 1}, ROW | {"max_pixels": 9}]
    assert [get_sampling_config(question, nframes=8, max_pixels=5) for question in load_questions(rows)] == [
        SamplingConfig(frame_indices=[3, 40], max_pixels=5, subtitle_offset=0),
        SamplingConfig(fps=1, max_pixels=5, subtitle_offset=0),
        SamplingConfig(nframes=8, max_pixels=9, subtitle_offset=0),
    ]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"frame_indices": [1, -2]}, "'frame_indices' must be"),
        ({"frame_indices": [1.5]}, "'frame_indices' must be"),
        ({"frame_indices": []}, "'frame_indices' must be"),
        ({"nframes": 0}, "'nframes' must be"),
        ({"max_pixels": "50.000"}, "'max_pixels' must be"),
        ({"fps": "1,5"}, "'fps' must be"),
        ({"keyframes": [1, 2]}, "'keyframes' must be"),
        ({"frame_indices": [1], "fps": 1}, "mutually exclusive"),
        ({"resized_width": 28}, "together"),
        ({"sample_fps": 1}, "frame list"),
        ({"video_start": 5, "video_end": 1}, "greater than"),
        ({"video": ["a.mp4", "b.mp4"]}, "2 video files"),
    ],
)
def test_invalid_video_key_error_includes_row_location(keys, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        load_questions([ROW | keys])


URL = "https://name:SECRET/SECRET@example.com/v.srt?signature=SECRET"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("q.jsonl", json.dumps(ROW | {field: URL})) for field in ("options", "answer", "span", "subtitles", "fps")),
        ("q.jsonl", json.dumps({"id": "x" * 95, "video": URL, "question": ""})),
        ("q.jsonl", json.dumps(ROW | {"video": [[URL]]})),
        ("q.jsonl", json.dumps(ROW | {"video": URL.replace("https", "rtsp")})),
        ("q.jsonl", f'{{"video": "{URL}" "question"}}'),
        ("q.json", f'[{{"video": "{URL}",}}]'.replace("/", "\\/")),
        ("q.csv", f"{URL},Who?,cat\n{URL},Who?,dog\n"),
    ],
)
def test_errors_omit_url_credentials_and_queries(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    for source in (tmp_path / name, URL):
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            validate_questions(load_questions(source))
        assert "secret" not in "".join(traceback.format_exception(error.value, limit=0)).casefold()


def test_redact_urls_omits_credentials_from_any_slice():
    rng = random.Random(0)
    text = f"before ['{URL}', 'b'] after"
    assert redact_urls(text) == "before ['https://***@example.com/v.srt?***', 'b'] after"
    for _ in range(200):
        assert not set(redact_urls(text, *sorted(rng.sample(range(len(text)), 2)))) & set("SECRT")
