import gc
import json
import math
import pickle
import random

import pyarrow
import pyarrow.parquet
import pytest

from framerepeat_hf import Question, load_questions
from framerepeat_hf.data.questions import save_questions, validate_questions

VALID_CSV = 'video,question,options,answer\nv.mp4,"Who, then?","[""cat"", ""the dog""]",B\n'


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("the dog", "the\xa0dog").replace(", then", ",\xa0then"),
        "\n" + VALID_CSV.replace("\n", "\n,,,\n\n"),
        "Video; QUESTION ;Options;Answer\nv.mp4;Who, then?;cat|the dog;b\n",
        "video\tquestion\tA\tB\tC\tanswer\nv.mp4\tWho, then?\tcat\tthe dog\t\t(B)\n",
        "video;question;option_1;option_2;answer\nv.mp4;Who, then?;cat;the dog;The Dog.\n",
        "video;question;options;answer\nv.mp4;Who, then?;['A. cat', 'B. the dog'];B. the dog\n",
        'Our "quiz, 2nd draft\nsep=;\n\n' + VALID_CSV,
        VALID_CSV + "video,question,options,answer\n",
        "video;question;choice1;choice2;choice3;answer\nv.mp4;Who, then?;cat;the dog;NaN;B\n",
        "video;question;Option-B;Option-A;answer\nv.mp4;Who, then?;the dog;cat;B\n",
        "video;question;answer_a;answer_b;x;y;answer\nv.mp4;Who, then?;cat;the dog;1;2;B\n",
        "video;question;candidates;answer\nv.mp4;Who, then?;A、cat|B、the dog;B\n",
        'video;question;options;answer\nv.mp4;Who, then?;"cat|the\ndog";B\n',
        'video;question;options;answer\nv.mp4;Who, then?;"A. cat\nB. the\ndog";B\n',
        'video;question;answer\nv.mp4;"Who, then?\nA. cat\nB. the dog";the dog\n',
        "video;question;options;answer\nv.mp4;Who, then?;A) cat B) the dog;B)\n",
    ],
)
def test_load_questions_parses_csv_dialects(tmp_path, text):
    (tmp_path / "q.csv").write_bytes(text.encode())
    expected = Question(str(tmp_path / "v.mp4"), "Who, then?", ["cat", "the dog"], "B", id="1")
    assert load_questions(tmp_path / "q.csv") == [expected]


ROW = {"video": "v.mp4", "question": "Who?", "options": ["cat", "dog"], "answer": "B"}


def test_load_questions_is_invariant_to_file_format(tmp_path):
    rows = [ROW | {"span": [1.0, 2.5]}, ROW | {"span": None, "answer": "cat"}]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    (tmp_path / "q.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "q.parquet")
    expected = load_questions(rows, tmp_path)
    assert [(question.answer, question.spans) for question in expected] == [("B", [(1, 2.5)]), ("A", [])]
    for name in ("q.json", "q.jsonl", "q.parquet"):
        assert load_questions(tmp_path / name) == expected
    assert load_questions(pytest.importorskip("datasets").Dataset.from_list(rows), tmp_path) == expected


def test_save_questions_round_trips(tmp_path):
    rows = [
        ROW | {"options": ["B", "A"], "answer": "B. A", "video_start": 0, "video_end": "1:00", "category": "x"},
        {"video": ["a.png", "b.png"], "question": "Someone waves.", "answer": [3, 4]},
        {"video": "https://example.com/v.mp4", "question": "Who?", "answer": "a cat"},
    ]
    questions = load_questions(rows, tmp_path)
    save_questions(questions, tmp_path / "q.jsonl")
    assert load_questions(tmp_path / "q.jsonl") == questions
    assert [question.is_grounding for question in questions] == [False, True, False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 1}, "ambiguous"),
        ({"answer": "A", "options": ["B", "A"]}, "ambiguous"),
        ({"answer": "A. dog"}, "ambiguous"),
        ({"answer": "cat", "options": ["cat", "cat"]}, "ambiguous"),
        ({"answer": "C"}, "matches no option.* or a letter A-B"),
        ({"answer": None}, "'answer' is missing"),
        ({"question": " "}, "'question' is missing"),
        ({"options": "cat, dog"}, "options must list"),
        ({"options": "['cat' 'dog' 'cow']"}, "commas"),
        ({"options": None}, "no 'options'"),
        ({"options": ["2", "3", "1", "0"], "answer": 1}, "ambiguous"),
        ({"options": ["B. Obama", "D. Trump"]}, "ambiguous"),
        ({"options": ["A. cat", "C. dog", "D. cow"]}, "matches no option.* or one of A, C, D"),
        ({"options": ["cat", math.nan, "dog"]}, "option B is empty"),
        ({"options": [["cat"], ["dog"]]}, "expected a string"),
        ({"options": [{"name": "cat"}, {"name": "dog"}]}, "an option must be"),
        ({"options": None, "option0": "", "option1": "cat", "option2": "dog"}, "option A is empty"),
        ({"options": None, "A": "cat", "B": "dog", "D": "cow"}, "option columns must be consecutive"),
        ({"options": None} | {f"option{i}": f"pet {i}" for i in range(30)}, "30 options"),
        ({"options": None, "answer": "dog", "pets": ["cat", "dog"]}, "'pets' may contain options"),
        ({"options": None, "answer": "dog", "pet1": "cat", "pet2": "dog"}, "'pet2' may contain options"),
        ({"options": None, "answer": "dog", "distractors": "cat"}, "may contain options"),
        ({"Answer": "A"}, "duplicate field 'answer'"),
        ({"subtitles": "Hello there."}, "must be the path"),
        ({"span": [5, 1]}, "must have start <= end"),
        ({"start": "1,5", "end": 3}, "invalid time '1,5'"),
        ({"question": "x" * 200_000}, "exceeds the limit of 100,000 characters"),
    ],
)
def test_invalid_row_error_includes_line_and_cause(tmp_path, change, cause):
    (tmp_path / "q.jsonl").write_text(f"{json.dumps(ROW)}\n\n{json.dumps(ROW | change)}\n")
    with pytest.raises(ValueError, match=f"q.jsonl, line 3: .*{cause}"):
        load_questions(tmp_path / "q.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("q.csv", VALID_CSV.encode("utf-16"), "UTF-8"),
        ("q.csv", VALID_CSV.replace('"Who, then?"', "Who, then?").encode(), "line 2: 5 cells"),
        ("q.csv", b"clip,text\na,b\n", "no supported format"),
        ("q.csv", b"", "no questions"),
        ("q.jsonl", b'{"video": \n', "line 1: not valid JSON"),
        ("q.parquet", b"nothing", "parquet"),
        ("q.xlsx", b"", "must end in"),
    ],
)
def test_invalid_file_error_includes_path_and_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=cause) as error:
        load_questions(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("options", "answer", "expected_options", "expected_answer"),
    [
        (["B. dog", "A. cat"], "A", ["cat", "dog"], "cat"),
        (["A. cat", "C. dog", "D. cow"], "C", ["cat", "dog", "cow"], "dog"),
        ("A. cat\nB. cow\nD. dog", "D", ["cat", "cow", "dog"], "dog"),
        (["a) cat", "b) dog"], "b", ["cat", "dog"], "dog"),
        (["A、猫", "B、狗"], "B、狗", ["猫", "狗"], "狗"),
        (["1. cat", "2. dog"], 2, ["cat", "dog"], "dog"),
        ([{"label": "B", "text": "dog"}, {"label": "A", "text": "cat"}], "B", ["cat", "dog"], "dog"),
        ({"label": ["A", "B"], "text": ["cat", "dog"]}, "B", ["cat", "dog"], "dog"),
        (["2", "3", "1", "0"], "1", ["2", "3", "1", "0"], "1"),
        ([10, 20], 20, ["10", "20"], "20"),
        (["J. Watson", "F. Crick"], "B", ["J. Watson", "F. Crick"], "F. Crick"),
        (["(a), (b)", "(b), (a)"], "B", ["(a), (b)", "(b), (a)"], "(b), (a)"),
        (["A. A. Smith", "B. B. Jones"], "B", ["A. Smith", "B. Jones"], "B. Jones"),
    ],
)
def test_label_normalization_preserves_answer_option(tmp_path, options, answer, expected_options, expected_answer):
    (question,) = questions = load_questions([ROW | {"options": options, "answer": answer}], tmp_path)
    assert (question.options, question.options["ABCD".index(question.answer)]) == (expected_options, expected_answer)
    save_questions(questions, tmp_path / "q.jsonl")
    assert load_questions(tmp_path / "q.jsonl") == questions


def test_shuffled_labels_preserve_answer_option():
    rng = random.Random(0)
    for _ in range(300):
        letters = ["A", *rng.sample("BCDE", rng.randint(1, 4))]
        rng.shuffle(letters)
        template, answer = rng.choice(["{}. ", "({}) ", "{}、", "{}: ", "{}) "]), rng.choice(letters)
        options = [f"{template.format(letter)}pet {ord(letter)}" for letter in letters]
        (question,) = load_questions([ROW | {"options": options, "answer": answer}])
        assert question.options["ABCDE".index(question.answer)] == f"pet {ord(answer)}"


def test_fuzzed_row_loads_or_raises_with_row_location():
    rng = random.Random(0)
    cells = [None, "", "[", "{}", "B", "a|b", 1, -1.5, True, [], [[]], [1, "x"], {"A": 1}, [{"text": 1}, {}], [{}, 2]]
    rows = [ROW | {"span": [1, 2], "groups": {}, "id": 1}, *({"question": "Who?"} | row for _, _, row in BENCHMARKS)]
    for _ in range(1500):
        row = dict(rng.choice(rows))
        row[rng.choice(list(row))] = rng.choice(cells)
        try:
            assert load_questions([row])[0].question
        except ValueError as error:
            assert "row 1" in str(error) or "no questions" in str(error)


def test_ambiguous_csv_digit_answer_requires_index_base(tmp_path):
    path, text = tmp_path / "q.csv", "video,question,options,answer\nv.mp4,How many?,2|3|1|0,1\n"
    path.write_text(text)
    with pytest.raises(ValueError, match="line 2: .*ambiguous.*index_base"):
        load_questions(path)
    assert [load_questions(path, index_base=base)[0].answer for base in (0, 1)] == ["B", "A"]
    path.write_text(text + "v.mp4,Who?,cat|dog,dog\n")
    assert [question.answer for question in load_questions(path)] == ["C", "B"]


def test_fields_argument_maps_column_names(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("Quiz\nClip,Prompt,pet 1,pet 2,Gold,answer\nv.mp4,Who?,cat,dog,2,a model's reply\n")
    fields = {"video": "Clip", "question": "Prompt", "options": "pet", "answer": "Gold"}
    assert load_questions(path, fields=fields, index_base=1) == load_questions([ROW], tmp_path)
    with pytest.raises(ValueError, match="line 3: answer='2' must be an index in the range 0-1"):
        load_questions(path, fields=fields, index_base=0)
    with pytest.raises(ValueError, match="q.csv has no column 'kind'"):
        load_questions(path, fields=fields | {"category": "kind"})
    with pytest.raises(ValueError, match="unknown field 'Clip'"):
        load_questions(path, fields={"Clip": "video"})


@pytest.mark.parametrize("content", [{"version": 2, "data": [ROW]}, {"1": ROW}, ROW])
def test_load_questions_unwraps_nested_json_rows(tmp_path, content):
    (tmp_path / "q.json").write_text(json.dumps(content))
    assert load_questions(tmp_path / "q.json") == load_questions([ROW], tmp_path)


def test_question_set_records_invalid_rows_and_missing_files(tmp_path):
    row = {"video": "x.mp4", "duration": 9, "question": "Who?", "answer": "dog", "question_type": "plotQA"}
    valid_row = row | {"candidates": ["cat", "dog"]}
    rows = [
        valid_row,
        valid_row | {"answer": "a puppy"},
        valid_row | {"video": "y.mp4"},
        valid_row | {"video": "z.mp4"},
    ]
    (tmp_path / "q.json").write_text(json.dumps([*rows, row | {"question_type": "summary"}]))
    (tmp_path / "x.mp4").touch()
    all_questions = load_questions(tmp_path / "q.json")
    with pytest.raises(FileNotFoundError, match=r"(?s)row 3: .*y.mp4.*row 4: .*z.mp4.*--skip-missing"):
        validate_questions(all_questions)
    filtered = load_questions(all_questions, skip_missing=True)
    for questions in (filtered, load_questions(filtered), filtered[:1], pickle.loads(pickle.dumps(filtered))):
        assert (questions, questions.num_skipped) == (all_questions[:1], 2)
        assert questions.missing == [str(tmp_path / "y.mp4"), str(tmp_path / "z.mp4")]
        assert "q.json, row 2: answer='a puppy'" in questions.unusable[0] and "judge" in questions.unusable[1]
    assert all_questions.missing == []
    with pytest.raises(FileNotFoundError, match="video root"):
        load_questions(tmp_path / "q.json", tmp_path / "elsewhere", skip_missing=True)
    with pytest.raises(ValueError, match="row 2: answer='a puppy'"):
        load_questions([valid_row, rows[1], rows[1]])


CHOICES, INLINE = ["cat", "dog"], "Who?\n(A) cat\n(B) dog"
LLAVA_TURNS = [
    {"from": "human", "value": "<image>\nWho?\nA. cat\nB. dog\nPlease provide your answer by stating the letter."},
    {"from": "gpt", "value": "B. dog"},
]
BENCHMARKS = [
    ("Video-MME", "data/x.mp4", {"video_id": "1", "videoID": "x", "options": ["A. cat", "B. dog"], "answer": "B"}),
    ("LongVideoBench", "videos/x.mp4", {"video_path": "x.mp4", "candidates": CHOICES, "correct_choice": 1}),
    (
        "LongVideoBench",
        "videos/x.mp4",
        {"video_path": "x.mp4", "option0": "cat", "option1": "dog", "option2": "N/A", "correct_choice": 1},
    ),
    ("MLVU", "x.mp4", {"video": "x.mp4", "candidates": CHOICES, "answer": "dog", "question_type": "plotQA"}),
    (
        "MLVU",
        "x.mp4",
        {"video_name": "x.mp4", "question": INLINE, "candidates": CHOICES, "answer": "B", "task_type": "ego"},
    ),
    (
        "LVBench",
        "x.mp4",
        {
            "key": "x",
            "qa": [
                {
                    "uid": 1,
                    "question": INLINE,
                    "answer": "B",
                    "question_type": ["a", "b"],
                    "time_reference": "08:17-None",
                }
            ],
        },
    ),
    (
        "Video-Holmes",
        "videos_cropped/x.mp4",
        {"video ID": "x", "Question ID": 1, "Question Type": "SR", "Options": {"A": "cat", "B": "dog"}, "Answer": "B"},
    ),
    ("LLaVA-Video-178K", "a/x.mp4", {"id": "x", "video": "a/x.mp4", "conversations": LLAVA_TURNS}),
    ("NExT-QA", "01/7.mp4", {"video": 7, "qid": 2, "type": "CW", "a0": "cat", "a1": "dog", "answer": 1}),
    ("NExT-GQA", "01/7.mp4", {"video_id": 7, "qid": 2, "type": "CW", "a0": "cat", "a1": "dog", "answer": "dog"}),
    ("PerceptionTest", "videos/x.mp4", {"video_name": "x", "question_id": 0, "options": CHOICES, "answer_id": 1}),
    (
        "STAR",
        "x.mp4",
        {
            "question_id": "Sequence_T1_2",
            "video_id": "x",
            "start": 1,
            "end": 4,
            "answer": "dog",
            "choices": [{"choice_id": 1, "choice": "dog"}, {"choice_id": 0, "choice": "cat"}],
        },
    ),
]


@pytest.mark.parametrize(("benchmark", "video", "row"), BENCHMARKS)
def test_load_questions_detects_benchmark_format(tmp_path, benchmark, video, row):
    (tmp_path / "map_vid_vidorID.json").write_text('{"7": "01/7"}')
    (tmp_path / "gsub_val.json").write_text('{"7": {"location": {"2": [[1, 2], [5, 6]]}}}')
    (tmp_path / "q.json").write_text(json.dumps([{"question": "Who?"} | row] * 2))
    first, second = load_questions(tmp_path / "q.json", "/videos")
    assert (first.benchmark, first.video) == (benchmark, f"/videos/{video}")
    assert (first.question, first.options, first.answer) == ("Who?", CHOICES, "B")
    assert first.spans == {"NExT-GQA": [(1, 2), (5, 6)], "LVBench": [(497, 497)]}.get(benchmark, [])
    assert first.video_end == (4 if benchmark == "STAR" else None)
    assert first.id != second.id


def test_charades_txt_and_video_mme_mkv_are_supported(tmp_path):
    (tmp_path / "q.txt").write_text("AB12 0.5 6.9##a person sits.\n")
    (question,) = load_questions(tmp_path / "q.txt")
    assert (question.question, question.spans, question.is_grounding) == ("a person sits.", [(0.5, 6.9)], True)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/x.mkv").touch()
    assert load_questions([{"question": "Who?"} | BENCHMARKS[0][2]], tmp_path)[0].video.endswith("data/x.mkv")


def test_load_questions_reenables_gc_after_error(tmp_path):
    (tmp_path / "q.jsonl").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        load_questions(tmp_path / "q.jsonl")
    assert gc.isenabled()
