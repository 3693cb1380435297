import json
import random
from dataclasses import replace

import pytest

from framerepeat_hf import Question, load_questions
from framerepeat_hf.data.questions import hash_questions, save_questions, validate_questions
from framerepeat_hf.data.subtitles import Cue, quoted_cues, read_subtitles, subtitle_text
from framerepeat_hf.query.parser import Query
from framerepeat_hf.utils.storage import hash_values

SRT = """1
00:00:01,000 --> 00:00:02,500
<font color="white" size=".72c">Salt & pepper,</font>
<i>please</i>

2
00:01:03,000 --> 00:01:04,000
1984
"""
VTT = """WEBVTT
Kind: captions

STYLE
::cue { color: white }

first
00:01.000 --> 00:02.500 align:start position:0%
<v Ann>Salt &amp;<00:00:01.500><c> pepper,</c>
please

NOTE checked twice

second
00:01:03.000 --> 00:01:04.000
1984
"""
TIMESTAMP_CUES = [
    {"start": "00:00:01.000", "end": "00:00:02.500", "line": "Salt & pepper,\nplease"},
    {"start": "00:01:03.000", "end": "00:01:04.000", "line": "1984"},
]
SECONDS_CUES = [{"timestamp": [1.0, 2.5], "text": " Salt & pepper, please"}, {"timestamp": [63, 64], "text": "1984"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.srt", SRT),
        ("a.SRT", "\ufeff" + SRT.replace("\n", "\r\n")),
        ("a.vtt", VTT),
        ("a.json", json.dumps(TIMESTAMP_CUES)),
        ("a.json", json.dumps(SECONDS_CUES)),
    ],
)
def test_read_subtitles_is_invariant_to_file_format(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_subtitles(tmp_path / name) == (Cue(1, 2.5, "Salt & pepper, please"), Cue(63, 64, "1984"))
    assert read_subtitles(tmp_path / name, offset=60) == (Cue(3, 4, "1984"),)


def test_missing_cue_end_defaults_to_next_start(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"timestamp": [start, None], "text": "hi"} for start in (1, 5)]))
    assert read_subtitles(tmp_path / "a.json") == (Cue(1, 5, "hi"), Cue(5, 5, "hi"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.srt", b"just some text", "not valid SRT"),
        ("a.srt", SRT.replace("00:01:03,000 --> 00:01:04,000", "63 --> 64").encode(), "not valid SRT"),
        ("a.vtt", b"just some text", "not valid VTT"),
        ("a.srt", SRT.encode("utf-16"), "UTF-8"),
        ("a.json", b'[{"start": "00:00:01", "line": "hi"}]', "cue 1: 'end' is missing"),
        ("a.json", b"{}", "list of cues"),
        ("a.txt", b"", "must end in"),
    ],
)
def test_invalid_file_error_includes_path_and_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_subtitles(tmp_path / name)


LINES = [
    "So, I hope he doesn't",
    "mind the mess",
    "[Music]",
    "so",
    "the dogs' bowls are over by the old red door",
    "我们走吧",
]
CUES = [Cue(i, i + 1, text) for i, text in enumerate(LINES)]


@pytest.mark.parametrize(
    ("question", "indices"),
    [
        ("After the subtitle 'i hope he doesn’t mind,' what's in the man's hand?", [0, 1]),
        ('When "MIND THE MESS!" appears, who is there?', [1]),
        ("After the subtitle '[Music]' and before the subtitle ‘old red door’, who comes?", [2, 4]),
        ("When the subtitle says 'so', who is there?", [3]),
        ("When he says 'the dogs' bowls are over by the old red door', who is there?", [4]),
        ("When he says 'uh the dogs bowls are over by a door', who is there?", [4]),
        ("Who is there at bowls are over by the old red door?", [4]),
        ("字幕“我们走”出现时，谁在场？", [5]),
        ("Who holds the sign 'Music'?", []),
        ("Who is by the old red door?", []),
        ("When the subtitle 'ind the mes' appears, who is there?", []),
    ],
)
def test_quoted_cues_returns_matching_cues(question, indices):
    assert quoted_cues(question, CUES) == [CUES[i] for i in indices]


def test_quoted_cues_matches_random_word_ranges():
    rng = random.Random(0)
    for _ in range(200):
        cue_indices = sorted(rng.choices(range(8), k=30))
        cues = [Cue(i, i + 1, ", ".join(f"W{n}" for n in range(30) if cue_indices[n] == i)) for i in range(8)]
        start, end = sorted(rng.sample(range(31), 2))
        quote = " ".join(f"w{n}" for n in range(start, end))
        matches = [cue for cue in quoted_cues(f"Who says '{quote}'?", cues) if cue.text]
        assert matches == [cues[i] for i in sorted(set(cue_indices[start:end]))]


@pytest.mark.parametrize("options", [(), ("dog", "cat")])
def test_query_parse_excludes_subtitle_block(options):
    texts = [
        "Question: who?",
        "A. me\nB. you",
        "Subtitles:",
        "<image>",
        "it's 'open",
        "1 --> 2",
        "Answer me.",
        "Options:",
    ]
    text = subtitle_text([Cue(4000 * i, 4000 * i + 1, line) for i, line in enumerate(texts)])
    assert "[4000.0-4001.0 s] A. me B. you\n" in text and subtitle_text([]) == ""
    for query in (Query("A man comes in.\nWhich pet?", options), Query("Describe the pet.", options)):
        for prompt in (f"{text}\n{query.text}\nAnswer briefly.", f"{query.text}\n{text}"):
            assert Query.parse(prompt) == query


def test_subtitle_path_and_offset_are_loaded_and_saved(tmp_path):
    row = {"question": "Who?", "video_path": "x.mp4", "candidates": ["cat", "dog"], "correct_choice": 1}
    row |= {"subtitle_path": "x_en.json", "starting_timestamp_for_subtitles": 60}
    (question,) = questions = load_questions([row], tmp_path)
    assert (question.subtitles, question.subtitle_offset) == (str(tmp_path / "subtitles/x_en.json"), 60)
    with pytest.raises(FileNotFoundError, match="x_en.json"):
        validate_questions(questions)
    save_questions(questions, tmp_path / "q.jsonl")
    assert str(tmp_path) not in (tmp_path / "q.jsonl").read_text()
    assert load_questions(tmp_path / "q.jsonl") == questions


def test_video_mme_loads_subtitles_only_if_enabled(tmp_path):
    rows = [{"videoID": name, "question": "Who?", "options": ["A. cat", "B. dog"], "answer": "B"} for name in "xy"]
    with pytest.raises(ValueError, match="subtitles=True was passed, but no question has any"):
        load_questions(rows, tmp_path, subtitles=True)
    (tmp_path / "subtitle").mkdir()
    (tmp_path / "subtitle/x.srt").write_text(SRT)
    assert [question.subtitles for question in load_questions(rows, tmp_path)] == [None, None]
    paths = [question.subtitles for question in load_questions(rows, tmp_path, subtitles=True)]
    assert paths == [str(tmp_path / "subtitle/x.srt"), None]


def test_question_hash_includes_subtitles_if_present(tmp_path):
    base = Question("/videos/v.mp4", "Who?", ["cat", "dog"], "B", id="1")
    assert hash_questions([base]) == hash_values([("1", ["v.mp4"], "Who?", ["cat", "dog"], "B", [], None, None)])
    (tmp_path / "a.srt").write_text(SRT)
    (tmp_path / "b.srt").write_text(SRT.replace("Salt", "Sugar"))
    first, second = (replace(base, subtitles=str(tmp_path / name)) for name in ("a.srt", "b.srt"))
    assert (
        len({hash_questions([question]) for question in (base, first, second, replace(first, subtitle_offset=1))}) == 4
    )
