"""`framerepeat report --html`. The tests parse the page and its JSON data, and need no browser."""

import base64
import hashlib
import json
import random
import shutil
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from indexed_videos import draw_frame, read_indices, write_indexed_video
from PIL import Image

from framerepeat_hf import FrameRepeatProcessor, Question, RevisorSettings, evaluate
from framerepeat_hf.evaluation.html_report import thumbnails
from framerepeat_hf.evaluation.html_report.sources import RecordedVideo
from framerepeat_hf.evaluation.rows import build_result_row
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.runs.runner import VideoFingerprints
from framerepeat_hf.session import Answer

FIXTURES = Path(__file__).parents[1] / "fixtures"
MARKUP = '</script><!--<script><img src=x onerror="alert(1)">&amp; {{ 1 }} 猫\u2028'


class ReportPage(HTMLParser):
    """Runs the command and parses its page. `elements` has each element's tag, attributes and text."""

    def __init__(self, results_path, output_directory, *flags):
        super().__init__()
        run_command("report", results_path, "--html", output_directory / "report.html", *flags)
        self.source = (output_directory / "report.html").read_text(encoding="utf-8")
        self.elements = []
        self.feed(self.source)
        self.data = json.loads(self.get_texts("script")[0])
        self.questions = self.data["questions"]

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), ""])

    def handle_data(self, text):
        if self.elements and text.strip():
            self.elements[-1][2] += text

    def get_texts(self, tag):
        return [text for element_tag, _, text in self.elements if element_tag == tag]

    def read_strip(self, question_index, strategy_index, name):
        """Return the index that is encoded in the pixels of each thumbnail of a strip."""
        frames = self.questions[question_index]["results"][strategy_index]["strips"][name]["frames"]
        images = [Image.open(BytesIO(base64.b64decode(self.data["images"][index]))) for _, index in frames]
        return read_indices(np.stack(images).transpose(0, 3, 1, 2))


def write_results(path, questions, answers, **settings):
    """Write a results file from one `{strategy name: Answer}` for each question."""
    log, fingerprints = RunLog(path), VideoFingerprints(questions)
    strategies = [{"name": name} for name in answers[0]]
    log.start_or_resume({"strategies": strategies, "num_questions": len(questions), **settings})
    log.append_rows(
        [
            build_result_row(question, answers_by_name)
            | {"id": str(index), "fingerprint": fingerprints.get_fingerprint(question)}
            for index, (question, answers_by_name) in enumerate(zip(questions, answers, strict=True))
        ]
    )
    return path


def build_answers(baseline="A", candidate="B"):
    return {"none": Answer(baseline, timestamps=[0, 9.9]), "auto": Answer(candidate, timestamps=[0, 4.2, 9.9])}


@pytest.fixture
def video(clip, tmp_path):
    (tmp_path / "videos/day 1").mkdir(parents=True)
    return Path(shutil.copy(clip, tmp_path / "videos/day 1/clip.mp4"))


@pytest.fixture
def results_path(video, tmp_path):
    return write_results(tmp_path / "r.jsonl", [Question(str(video), "Who?", ["x", "y"], "B")], [build_answers()])


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("is_frame_list", [False, True])
def test_thumbnails_match_frames_of_processor_plan(is_frame_list, qwen, clip, tmp_path):
    video, video_keys, sampling = clip, {}, {"video_start": 2.0}
    if is_frame_list:
        video, video_keys = tuple(str(tmp_path / f"{index}.png") for index in range(30)), {"sample_fps": 3.0}
        for index, path in enumerate(video):
            Image.fromarray(draw_frame(index)).save(path)
    processor = FrameRepeatProcessor.wrap(qwen[1], "random")
    question = Question(video, "Which animal appears?", answer="cat", video_keys=video_keys, **sampling)
    settings = {"num_frames": 4, "max_new_tokens": 1, "revisor": RevisorSettings(sparse_frames=4, max_trace_tokens=2)}
    names = ["auto", "repeat@k=1", "only@k=2", "revisor"]
    evaluate(qwen[0], [question], names, tmp_path / "r.jsonl", processor=processor, **settings)
    page = ReportPage(tmp_path / "r.jsonl", tmp_path)
    plan, repeat_plan = (
        processor.plan(video, question.question, strategy=name, nframes=4, **sampling, **video_keys)
        for name in names[:2]
    )
    assert page.read_strip(0, 0, "base") == read_indices(plan.get_frames(plan.base))
    assert page.read_strip(0, 1, "added") == read_indices(plan.get_frames(plan.added))
    assert page.read_strip(0, 2, "repeated") == read_indices(repeat_plan.get_frames(repeat_plan.repeated))
    results = page.questions[0]["results"]
    assert [result["omitted_count"] for result in results[:4]] == [0, 0, 0, 2]
    reviewed_frames, fps = results[4]["strips"]["added"]["frames"], video_keys.get("sample_fps", 10)
    assert page.read_strip(0, 4, "added") == [round(timestamp * fps) for timestamp, _ in reviewed_frames]
    assert str(tmp_path) not in page.source


def test_changes_are_classified_for_each_question_type(clip, tmp_path):
    choice, open_question = Question(clip, "Who?", ["x", "y", "z"], "B"), Question(clip, "Who?", answer="cat")
    cases = [
        (choice, build_answers("A", "B"), "improved"),
        (choice, build_answers("B", None), "regressed"),
        (choice, build_answers("A", "C"), "changed"),
        (choice, build_answers("B", "B"), "unchanged"),
        (open_question, build_answers("dog", "a cat"), "improved"),
        (open_question, build_answers("dog", "bird"), "changed"),
        (
            Question(clip, "A cat jumps.", spans=[(1, 3)]),
            {"none": Answer(segment=(1, 3)), "auto": Answer(segment=(2, 3))},
            "regressed",
        ),
    ]
    questions, answers, expected = zip(*cases, strict=True)
    page = ReportPage(write_results(tmp_path / "r.jsonl", questions, answers), tmp_path)
    assert tuple(question["results"][1]["change"] for question in page.questions) == expected
    assert [result["answer"] for result in page.questions[0]["results"]] == ["A. x", "B. y"]
    assert [result["answer"] for result in page.questions[-1]["results"]] == ["1.0–3.0 s", "2.0–3.0 s"]
    assert len(page.data["images"]) == 3


def test_user_text_creates_no_elements(clip, tmp_path):
    pages = []
    for index, text in enumerate(["text", MARKUP]):
        question = Question(clip, text, answer=text, groups={text: [text]})
        answers = dict.fromkeys(["none", text], Answer(text, timestamps=[0]))
        pages.append(
            ReportPage(write_results(tmp_path / f"{index}.jsonl", [question], [answers], model=text), tmp_path)
        )
    expected_elements, elements = ([(tag, list(attributes)) for tag, attributes, _ in page.elements] for page in pages)
    assert elements == expected_elements
    question = pages[1].questions[0]
    assert question["question"] == question["expected"] == question["results"][1]["answer"] == MARKUP
    assert {MARKUP, f"{MARKUP}={MARKUP} (ROUGE-L)"} <= set(pages[1].get_texts("th"))


def test_content_security_policy_allows_only_embedded_resources(results_path, tmp_path):
    page = ReportPage(results_path, tmp_path)
    (policy,) = (attributes["content"] for _, attributes, _ in page.elements if "http-equiv" in attributes)
    script_hash, style_hash = (
        base64.b64encode(hashlib.sha256(page.get_texts(tag)[-1].encode()).digest()).decode()
        for tag in ("script", "style")
    )
    assert policy == (
        f"default-src 'none'; img-src data:; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'"
    )


def test_page_omits_local_directories(video, tmp_path):
    names = ["none", "/private/my runs/scorer", "/private/b/scorer", "bottom:~/private/scorer@k=2", "you/scorer"]
    settings = {"model": "/private/model/", "scorers": {names[1]: {"name": names[1]}, "": "C:\\private\\clip"}}
    answers = dict.fromkeys(names, Answer("cat", timestamps=[0]))
    path = write_results(tmp_path / "r.jsonl", [Question(str(video), "Who?", answer="cat")], [answers], **settings)
    page = ReportPage(path, tmp_path)
    assert page.data["strategies"] == ["none", "scorer", "scorer (2)", "bottom:scorer@k=2", "you/scorer"]
    assert "private" not in page.source and str(tmp_path) not in page.source


@pytest.mark.parametrize("cause", ["not found", "content differs"])
def test_missing_or_changed_video_has_no_frames(cause, results_path, video, tmp_path, caplog):
    video.unlink()
    if cause == "content differs":
        write_indexed_video(video, range(100, 200))
    page = ReportPage(results_path, tmp_path)
    assert page.data["images"] == [] and cause in page.questions[0]["frame_error"] and cause in caplog.text
    assert page.questions[0]["results"][1]["strips"]["added"]["frames"] == [[4.2, None]]


@pytest.mark.requires_transformers_5_27
def test_changed_image_of_frame_list_has_no_frames(qwen, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for index, path in enumerate(paths):
        Image.fromarray(draw_frame(index)).save(path)
    question = Question(tuple(map(str, paths)), "Who?", answer="cat")
    evaluate(qwen[0], [question], [], tmp_path / "r.jsonl", processor=qwen[1], max_new_tokens=1)
    assert ReportPage(tmp_path / "r.jsonl", tmp_path).read_strip(0, 0, "base") == [0, 1]
    Image.fromarray(draw_frame(7)).save(paths[1])
    assert ReportPage(tmp_path / "r.jsonl", tmp_path).data["images"] == []


def test_video_root_finds_moved_video_by_content(results_path, video, clips, tmp_path):
    (tmp_path / "videos").rename(tmp_path / "moved")
    video.parent.mkdir(parents=True)
    shutil.copy(clips[1], video)
    page = ReportPage(results_path, tmp_path, "--video-root", tmp_path / "moved")
    assert (page.read_strip(0, 0, "base"), page.read_strip(0, 1, "added")) == ([0, 99], [42])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("4.2", "4.25", "timestamp"), ('"num_questions"', '"reader_version": 1, "num_questions"', "video reader")],
)
def test_different_timeline_has_no_frames(old, new, cause, results_path, tmp_path):
    results_path.write_text(results_path.read_text().replace(old, new))
    page = ReportPage(results_path, tmp_path)
    assert page.data["images"] == [] and cause in page.questions[0]["frame_error"]


@pytest.mark.parametrize(("version", "text", "cause"), [(1, None, "format 1"), (2, "Which comes first?", "not found")])
def test_stored_formats_render(version, text, cause, tmp_path):
    page = ReportPage(FIXTURES / f"format-{version}/results.jsonl", tmp_path)
    (question,) = page.questions
    assert question["question"] == text and cause in question["frame_error"]
    assert question["results"][1]["strips"] == {"repeated": {"count": 2, "frames": [[0, None], [0.5, None]]}}
    assert {"none", "repeat", "Accuracy"} <= set(page.get_texts("th"))


def test_row_without_base_timestamps_has_only_added_frames(results_path, tmp_path):
    header, row = map(json.loads, results_path.read_text().splitlines())
    for result in row["results"].values():
        del result["timestamps"]
    row["results"]["auto"]["added_timestamps"] = [4.2]
    results_path.write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")
    page = ReportPage(results_path, tmp_path)
    assert page.questions[0]["results"][0]["strips"] == {} and page.read_strip(0, 1, "added") == [42]


def test_changed_answers_keep_frames_at_size_limit(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_THUMBNAILS", 4)
    questions = [Question(clip, "Who?", ["x", "y"], "B") for clip in clips[:2]]
    path = write_results(tmp_path / "r.jsonl", questions, [build_answers("A", "A"), build_answers("A", "B")])
    page = ReportPage(path, tmp_path)
    assert "limit" in page.questions[0]["frame_error"] and page.read_strip(1, 1, "added") == [142]
    assert len(page.data["images"]) == 3


def test_thumbnail_selection_respects_limit(monkeypatch):
    generator = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr(thumbnails, "MAX_THUMBNAILS", generator.randint(1, 600))
        questions = [
            (RecordedVideo((str(generator.randrange(5)),), ""), [range(generator.randrange(200)) for _ in range(2)])
            for _ in range(generator.randrange(12))
        ]
        strip_length, question_count, timestamps_by_video = thumbnails.select_thumbnails(questions)
        assert sum(map(len, timestamps_by_video.values())) <= thumbnails.MAX_THUMBNAILS
        assert question_count == len(questions) or strip_length == min(thumbnails.STRIP_LENGTHS)
        for video, strips in questions[:question_count]:
            for strip in strips:
                displayed = set(thumbnails.subsample_timestamps(strip, strip_length))
                assert len(displayed) == min(len(strip), strip_length) and displayed <= timestamps_by_video[video]


def test_group_flag_selects_questions(clip, tmp_path):
    questions = [Question(clip, label, answer="cat", groups={"category": [label]}) for label in "ab"]
    path = write_results(tmp_path / "r.jsonl", questions, [build_answers()] * 2)
    assert [row["question"] for row in ReportPage(path, tmp_path, "--group", "category=b").questions] == ["b"]
    assert ReportPage(path, tmp_path, "--group", "category=c").questions == []


def test_invalid_flags_raise_errors_and_keep_files(results_path, tmp_path):
    page_path = tmp_path / "notes.html"
    page_path.write_text("notes")
    for arguments, message in [
        ([results_path, "--html", page_path], "--overwrite"),
        ([results_path, "--html", results_path, "--overwrite"], "must end in .html"),
        ([results_path, "--video-root", tmp_path], "without --html"),
        ([results_path, "--html", page_path, "--video-root", tmp_path / "missing"], "must be a directory"),
        ([tmp_path, "--html", page_path], "requires a results file"),
    ]:
        assert message in run_command("report", *arguments, status=1)
    assert page_path.read_text() == "notes" and RunLog(results_path).has_header()
    run_command("report", results_path, "--html", page_path, "--overwrite")
    assert page_path.read_text(encoding="utf-8").startswith("<!DOCTYPE html>")
