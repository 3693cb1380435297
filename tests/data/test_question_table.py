"""Loading rows for batch answering, and writing them back."""

import csv
import datetime
import decimal
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from framerepeat_hf import load_questions
from framerepeat_hf.data.question_table import load_question_table
from framerepeat_hf.data.table_writer import TableFormat, escape_formula, write_table


@pytest.fixture(autouse=True)
def video_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").touch()


def copy_table(input_path, output_path):
    table = load_question_table(input_path)
    rows = [row.cells for row in table.rows]
    write_table(output_path, rows, list({name: None for row in rows for name in row}), table.table_format)


def read_csv(path, **kwargs):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **kwargs))


def load_question(**cells):
    (question,) = load_question_table([{"video": "a.mp4", "question": "Who?"} | cells]).questions
    return question


@pytest.mark.parametrize("seed", range(12))
def test_random_csv_cells_round_trip(seed, tmp_path):
    rng = random.Random(seed)
    separator, encoding = rng.choice(",;\t|"), rng.choice(["utf-8", "utf-8-sig"])
    pieces = [
        "007",
        "1.50",
        "1e5",
        " ",
        '"',
        "'",
        ",",
        ";",
        "\t",
        "\n",
        "\r\n",
        "\r",
        "é",
        "猫",
        "NULL",
        "\u2028",
        "\\",
    ]
    header = ["", "Answer", "Video", "Price ($)", "", " Question ", "Price (€)", "start", "line", "category", "id"]
    rows = [header]
    for _ in range(20):
        cells = {"Video": "a.mp4", " Question ": "Who?"}
        rows.append([cells.get(name) or "".join(rng.choices(pieces, k=rng.randrange(4))) for name in header])
    with (tmp_path / "in.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    copy_table(tmp_path / "in.csv", tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv", delimiter=separator) == rows
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf") == (encoding == "utf-8-sig")
    assert [question.question for question in load_question_table("in.csv").questions] == ["Who?"] * 20


def test_space_before_quoted_cell_is_skipped(tmp_path):
    (tmp_path / "in.csv").write_bytes(b'Survey\r\n\r\nvideo, question\r\na.mp4, "Who,\r\nand where?"\r\n,\r\n')
    (row,) = load_question_table("in.csv").rows
    assert list(row.cells.values()) == ["a.mp4", "Who,\r\nand where?"]
    assert (row.question.question, row.origin) == ("Who,\nand where?", "in.csv, line 5")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " \r\n=1", "＝1", "-1e5*A1", "- a list"])
def test_formula_is_escaped_in_cells_and_header(text, tmp_path):
    write_table(tmp_path / "out.csv", [{text: text}], [text], TableFormat())
    assert read_csv(tmp_path / "out.csv") == [[f"'{text}"]] * 2


@pytest.mark.parametrize("text", ["-5", "+1.50", "-1,5", "-3e-4", "-12%", "-", "a=b", "'=1", ""])
def test_literal_is_not_escaped(text):
    assert escape_formula(text) == text


def test_parquet_keeps_column_types(tmp_path):
    expected = pyarrow.table(
        {
            "count": pyarrow.array([None, 7], pyarrow.int8()),
            "video": pyarrow.array(["a.mp4"] * 2).dictionary_encode(),
            "question": ["Who?", "=Why?"],
            "price": [decimal.Decimal("1.50"), None],
            "date": [datetime.date(2020, 1, 2)] * 2,
            "empty": pyarrow.array([None, None], pyarrow.float32()),
        }
    )
    pyarrow.parquet.write_table(expected, "in.parquet")
    copy_table("in.parquet", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").equals(expected)
    copy_table("in.parquet", tmp_path / "out.tsv")
    assert read_csv(tmp_path / "out.tsv", delimiter="\t")[1] == ["", "a.mp4", "Who?", "1.50", "2020-01-02", ""]


def test_json_values_round_trip_and_mixed_parquet_columns_become_text(tmp_path):
    columns = {"id": ["007", 8], "big": [2**70, 1], "flag": [1.5, True], "object": [{}, {}], "text": ["\ud800", "猫"]}
    rows = [{"video": "a.mp4", "question": "Who?"} | {name: columns[name][i] for name in columns} for i in range(2)]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    copy_table("in.json", tmp_path / "out.jsonl")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())) == rows
    copy_table("in.json", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet", columns=list(columns)).to_pydict() == {
        "id": ["007", "8"],
        "big": [str(2**70), "1"],
        "flag": ["1.5", "true"],
        "object": ["{}", "{}"],
        "text": ["\\ud800", "猫"],
    }


@pytest.mark.parametrize("answer", ["", "B", "7", "to do", "[unknown]", {"key": 1}])
def test_answer_cell_does_not_affect_question(answer):
    for cells in ({}, {"options": "a man|a child"}, {"question": "Who?\nA. a man\nB. a child"}):
        question = load_question(**cells, answer=answer)
        assert question == load_question(**cells)
        assert (question.question, question.options) == ("Who?", ["a man", "a child"] if cells else [])


def test_only_interval_answer_or_span_makes_grounding_question():
    assert load_question(answer="[1, 2]").is_grounding and load_question(span=[1, 2]).is_grounding
    assert not load_question(start=1, end=2).is_grounding
    assert not load_question(span=[1, 2], answer="a man").is_grounding


def test_benchmark_row_with_several_questions_yields_one_row_each():
    items = [{"question": f"Who is {index}?\n(A) a man\n(B) a child", "answer": "A"} for index in range(2)]
    source = [{"key": "a", "qa": items}]
    table = load_question_table(source)
    assert [row.cells for row in table.rows] == [source[0] | {"question": f"Who is {index}?"} for index in range(2)]
    assert [question.options for question in table.questions] == [item.options for item in load_questions(source)]


def test_ids_are_unique_and_independent_of_row_order():
    rows = [{"video": video, "question": "Who?"} for video in ("a.mp4", "x/a.mp4", "y/a.mp4")]
    ids = [question.id for question in load_question_table([*rows, rows[0]]).questions]
    assert len(set(ids)) == 4
    assert [question.id for question in load_question_table(rows[::-1]).questions] == ids[:3][::-1]


def test_default_subtitles_change_id_of_question_without_subtitles():
    table = load_question_table([{"video": "a.mp4", "question": "Who?", "subtitles": name} for name in ("a.srt", "")])
    original_questions = table.questions
    table.set_default_subtitles("b.srt")
    assert table.questions[0] == original_questions[0]
    assert table.questions[1].subtitles == "b.srt" and table.questions[1].id != original_questions[1].id


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("video,question\na.mp4,Who?\na.mp4,Who, and where?\n", "in.csv, line 3: 3 cells, expected 2"),
        ("clip,prompt\na.mp4,Who?\n", "in.csv, line 2: the columns clip, prompt match no supported format"),
        ("video,question\nb.mp4,Who?\n", "Every question has a missing file"),
        ("video,question\n", "Found no questions in in.csv"),
    ],
)
def test_unusable_file_raises_error(text, expected_message, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=expected_message):
        load_question_table("in.csv")
