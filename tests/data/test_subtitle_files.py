import json
import random

import pytest

from framerepeat_hf import Question, load_questions
from framerepeat_hf.data.questions import validate_questions
from framerepeat_hf.data.subtitles import Cue, read_subtitles


def format_timing(start, end, suffix):
    separator = "." if suffix == "vtt" else ","
    times = (f"00:{int(time // 60):02}:{time % 60:06.3f}".replace(".", separator) for time in (start, end))
    return " --> ".join(times)


def format_cues(cues, suffix, has_identifiers=True):
    blocks = ["WEBVTT"] if suffix == "vtt" else []
    for index, (start, end, text) in enumerate(cues):
        identifier = f"{index + 1}\n" if has_identifiers else ""
        blocks.append(f"{identifier}{format_timing(start, end, suffix)}\n{text}")
    return "\n\n".join(blocks) + "\n"


def read_text_as_cues(tmp_path, text, suffix):
    path = tmp_path / f"subtitles.{suffix}"
    path.write_bytes(text.encode())
    return [(cue.start, cue.end, cue.text) for cue in read_subtitles(path)]


def build_rolling_cues(lines, has_transition_cues):
    cues = []
    for index, line in enumerate(lines):
        first_word, *words = line.split()
        tagged_line = first_word + "".join(f"<00:00:01.500><c> {word}</c>" for word in words)
        cues.append((2 * index, 2 * index + 1.99, f"{lines[index - 1] if index else ' '}\n{tagged_line}"))
        if has_transition_cues:
            cues.append((2 * index + 1.99, 2 * index + 2, f"{line}\n "))
    return cues


@pytest.mark.parametrize("suffix", ["vtt", "srt"])
@pytest.mark.parametrize("has_transition_cues", [True, False])
def test_rolling_captions_are_deduplicated_to_first_timestamp(tmp_path, suffix, has_transition_cues):
    rng = random.Random(0)
    for _ in range(60):
        # With two words, lines often repeat or are prefixes of each other.
        lines = [" ".join(rng.choices(["go", "on"], k=rng.randint(1, 3))) for _ in range(rng.randint(2, 12))]
        text = format_cues(build_rolling_cues(lines, has_transition_cues), suffix, has_identifiers=suffix == "srt")
        cues = read_text_as_cues(tmp_path, text, suffix)
        assert [(start, text) for start, _, text in cues] == [(2 * index, line) for index, line in enumerate(lines)]


def test_incremental_captions_are_deduplicated(tmp_path):
    words = ["the", "kettle", "is", "on"]
    cues = [(index, index + 1, " ".join(words[: index + 1])) for index in range(4)]
    assert [text for _, _, text in read_text_as_cues(tmp_path, format_cues(cues, "srt"), "srt")] == words


@pytest.mark.parametrize("texts", [["No.", "No.", "No."], ["No.", "No. Stop."], ["la\nla", "la\nla", "Bravo"]])
def test_repeated_speech_is_preserved(tmp_path, texts):
    cues = [(index, index + 1, text) for index, text in enumerate(texts)]
    expected = [(start, end, text.replace("\n", " ")) for start, end, text in cues]
    assert read_text_as_cues(tmp_path, format_cues(cues, "srt"), "srt") == expected


LITERAL_TEXTS = [
    "if x < y and y > z",
    "if a <b and b> c",
    "if u <v and v> w",
    "the set {1, 2, 3}",
    r"C:\new\home",
    r"C:\New\hosts",
    r"{\frac{1}{2}} and {\alpha}",
    "vector<int> and <stdio.h>",
    "<inaudible> I <3 you",
    "page?a=1&copy=2 for R&D",
    "from 00:01:02,000 to 00:01:05,000",
    "from 00:01:02.000 to 00:01:05.000",
    "the cue 00:01:02.000 --> 00:01:05.000 is late",
    "10:30 - 11:00",
    "input --> output",
    "NOTE the door",
    "1984",
    "2",
]


@pytest.mark.parametrize("suffix", ["vtt", "srt"])
@pytest.mark.parametrize("has_identifiers", [True, False])
@pytest.mark.parametrize("text", LITERAL_TEXTS)
def test_cue_text_is_preserved(tmp_path, suffix, has_identifiers, text):
    cues = [(1, 2, text), (3, 4.5, "middle"), (5, 6, text)]
    assert read_text_as_cues(tmp_path, format_cues(cues, suffix, has_identifiers), suffix) == cues


@pytest.mark.parametrize(
    "text",
    [
        r"{\an8}{\i1}Hello{\i0} there",
        r"{\pos(10,20)\c&H00FF00&}Hello there",
        "<v.loud Ann Lee>Hello</v> <lang en-GB><c.yellow.bg_blue>there</c></lang>",
        '<FONT color="#fff"><B>Hello</B></FONT><br/>there',
        "Hello&nbsp;there",
    ],
)
def test_styling_is_removed(tmp_path, text):
    assert read_text_as_cues(tmp_path, format_cues([(1, 2, text)], "srt"), "srt") == [(1, 2, "Hello there")]


@pytest.mark.parametrize("suffix", ["vtt", "srt"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\r\n"),
        ("\n", "\r"),
        ("\n", "\n\n"),
        ("\n", "  \n"),
        ("\n\n", "\n"),
        ("500\n", "500\n\n"),
        ("one\n", "one\n\n"),
        (" --> ", "-->"),
        (" --> ", " –> "),
        ("00:00:0", "0:00:0"),
        ("500\n", "5\n"),
    ],
)
def test_read_subtitles_is_invariant_to_whitespace(tmp_path, suffix, old, new):
    text = format_cues([(1, 2.5, "one\nline"), (3, 4.5, "1984"), (5, 6.5, "last")], suffix).replace(old, new)
    assert read_text_as_cues(tmp_path, text, suffix) == [(1, 2.5, "one line"), (3, 4.5, "1984"), (5, 6.5, "last")]


@pytest.mark.parametrize("timing", ["00:00:03:000 --> 00:00:04:000", "00:00:03,000 -->", "00:00:03,000 00:00:04,000"])
def test_malformed_timing_line_is_rejected(tmp_path, timing):
    with pytest.raises(ValueError, match="subtitles.srt: not valid SRT: line 6"):
        read_text_as_cues(tmp_path, f"{format_cues([(1, 2, 'one')], 'srt')}\n2\n{timing}\ntwo\n", "srt")


@pytest.mark.parametrize(
    "content",
    [
        {"text": " Hi.", "language": "en", "segments": [{"id": 0, "start": 1.0, "end": 2.5, "text": " Hi."}]},
        {"text": " Hi.", "chunks": [{"timestamp": [1.0, 2.5], "text": " Hi."}]},
        {"transcription": [{"offsets": {"from": 1000, "to": 2500}, "text": " Hi."}]},
        [{"start": 1, "duration": 1.5, "text": "Hi."}],
        [{"start": "00:00:01,000", "end": "00:00:02,500", "text": "Hi."}],
    ],
)
def test_read_subtitles_parses_asr_json(tmp_path, content):
    (tmp_path / "speech.json").write_text(json.dumps(content))
    assert read_subtitles(tmp_path / "speech.json") == (Cue(1, 2.5, "Hi."),)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("bad.srt", format_cues([(1, 2, "café")], "srt").encode("cp1252"), "not UTF-8"),
        ("bad.vtt", b"no cues", "not valid VTT"),
        ("bad.json", rb'[{"start": 1, "end": 2, "text": "\ud83d"}]', "lone surrogate"),
    ],
)
def test_invalid_subtitle_file_error_includes_row_location(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    row = {"video": "v.mp4", "question": "Who?", "answer": "a cat"}
    rows = [row, row | {"subtitles": name}]
    with pytest.raises(ValueError, match=f"row 2: .*{name}.*{cause}"):
        load_questions(rows, tmp_path)
    questions = load_questions(rows, tmp_path, skip_invalid=True)
    assert len(questions) == 1 and name in questions.unusable[0]
    for validate in (load_questions, validate_questions):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            validate([Question("v.mp4", "Who?", subtitles=str(tmp_path / name))])
