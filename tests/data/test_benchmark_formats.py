import json

import pytest

from framerepeat_hf import load_questions

OPTIONS = ["cat", "dog"]
MVBENCH_ROW = {"video": "x.mp4", "question": "Who?", "candidates": OPTIONS, "answer": "dog"}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def test_mvbench_start_and_end_set_video_bounds():
    row = MVBENCH_ROW | {"start": 1.5, "end": 4}
    (question,) = load_questions([row])
    assert (question.video_start, question.video_end, question.spans) == (1.5, 4, [])
    for change in ({"id": "a"}, {"answer": "B"}):
        (record,) = load_questions([row | change])
        assert (record.video_start, record.spans, record.benchmark) == (None, [(1.5, 4)], "")


def test_mvbench_directory_loads_with_tasks_frames_and_invalid_rows(tmp_path):
    letter_row = MVBENCH_ROW | {"candidates": ["t", "a", "c"], "answer": "a"}
    write_json(tmp_path / "json/character_order.json", [letter_row, MVBENCH_ROW | {"candidates": ["dog"]}])
    write_json(
        tmp_path / "json/episodic_reasoning.json", [MVBENCH_ROW | {"video": "s1", "start": 0, "end": 1, "fps": 3}]
    )
    video, frame = tmp_path / "video/perception/videos/x.mp4", tmp_path / "video/tvqa/frames_fps3_hq/s1/00001.jpg"
    for path in (video, frame):
        path.parent.mkdir(parents=True)
        path.touch()
    for video_root in (None, tmp_path, tmp_path / "video"):
        first, second = questions = load_questions(tmp_path / "json", video_root)
        assert (first.video, first.answer, first.groups) == (str(video), "B", {"task": ["character_order"]})
        assert (second.video, second.video_keys, second.video_end) == ((str(frame),), {"sample_fps": 3}, 1)
        assert len(questions.unusable) == 1 and "character_order.json, row 2" in questions.unusable[0]


def test_motionbench_skips_rows_with_withheld_answers(tmp_path):
    item = {"uid": "u", "start": None, "end": None, "question": "Who?\nA. cat\nB. dog"}
    row = {"key": "k", "video_path": "x.mp4", "question_type": "Action Order"}
    (tmp_path / "public-dataset").mkdir()
    (tmp_path / "public-dataset/x.mp4").touch()
    rows = [row | {"qa": [item | {"answer": answer}]} for answer in ("NA", "B", "NA")]
    (question,) = questions = load_questions(rows, tmp_path, skip_missing=True)
    assert (question.benchmark, question.options, question.answer) == ("MotionBench", OPTIONS, "B")
    assert ["withholds" in message for message in questions.unusable] == [True, True]


def test_activitynet_qa_joins_question_and_answer_files(tmp_path):
    rows = [{"video_name": "x", "question": "what is on it", "question_id": f"v_x_{index}"} for index in range(3)]
    answers = [{"answer": answer, "type": 8, "question_id": f"v_x_{index}"} for index, answer in [(1, "no"), (0, "e")]]
    paths = [write_json(tmp_path / "test_q.json", rows), write_json(tmp_path / "test_a.json", answers)]
    (tmp_path / "v_x.mkv").touch()
    for source in (paths[0], paths, tmp_path):
        questions = load_questions(source, skip_missing=True)
        assert [(question.id, question.answer) for question in questions] == [("v_x_0", "e"), ("v_x_1", "no")]
        assert "row 3: 'answer' is missing" in questions.unusable[0]


def test_qvhighlights_rows_are_grounding_questions():
    row = {"qid": 5, "query": "A cat jumps.", "vid": "x_0.0_150.0", "relevant_windows": [[2, 8], [20, 30]]}
    (question,) = load_questions([row], "/videos")
    assert (question.video, question.spans, question.id) == ("/videos/x_0.0_150.0.mp4", [(2, 8), (20, 30)], "5")
    assert question.is_grounding


def build_messages(user_content, answer="The answer is B."):
    turns = {"system": "Be brief.", "user": user_content, "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items()]


PROMPT = "<video>Who?\nA. cat\nB. dog\nAnswer with the letter."
CONTENT_PARTS = [{"type": "video", "video": "x.mp4", "text": None}, {"type": "text", "text": PROMPT}]
CONVERSATION = [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": "B"}]
VIDEO_R1_ROW = {"problem": "Who?", "data_type": "video", "options": ["A. cat", "B. dog"], "path": "./x.mp4"}
COT_VID_ROW = {"task_name": "t", "video_name": "/mnt/data/x.mp4", "question": "Who?", "candidates": OPTIONS}


@pytest.mark.parametrize(
    ("benchmark", "row"),
    [
        ("Video-R1", VIDEO_R1_ROW | {"solution": "<answer>B</answer>"}),
        ("ShareGPT", {"messages": build_messages(PROMPT), "videos": ["x.mp4"]}),
        ("ShareGPT", {"messages": build_messages(PROMPT, "<think>A?</think><answer>B</answer>"), "video": "x.mp4"}),
        ("ShareGPT", {"messages": build_messages(CONTENT_PARTS)}),
        ("ShareGPT", {"conversations": CONVERSATION, "videos": ["x.mp4"]}),
        ("LLaVA-Video-178K", {"conversations": [{"from": "system", "value": "Hi."}, *CONVERSATION], "video": "x.mp4"}),
        ("CoT-Vid", COT_VID_ROW | {"answer_number": 1, "answer": "dog"}),
        (
            "IG-VLM",
            {"video_name": "x", "question_id": 1, "question": "Who?", "a0": "cat", "a1": "dog", "answer": "dog"},
        ),
        ("", {"video": "x.mp4", "question": "Who?", "choices": OPTIONS, "answer": "B", "messages": []}),
    ],
)
def test_equivalent_formats_parse_to_equal_questions(tmp_path, benchmark, row):
    (tmp_path / "x.mp4").touch()
    (question,) = load_questions([row | {"frame_indices": [1, 2]}], tmp_path)
    assert (question.benchmark, question.video) == (benchmark, str(tmp_path / "x.mp4"))
    assert (question.question, question.options, question.answer) == ("Who?", OPTIONS, "B")
    assert question.video_keys == {"frame_indices": [1, 2]}


def test_open_chat_turn_preserves_text_and_video_keys():
    parts = [{"type": "video", "path": "x.mp4", "fps": 1, "video_end": 9}, {"type": "text", "text": "Who?"}]
    (question,) = load_questions([{"messages": build_messages(parts, "A cat.")}])
    assert (question.question, question.answer) == ("Who?", "A cat.")
    assert (question.video_keys, question.video_end) == ({"fps": 1}, 9)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": build_messages(PROMPT), "videos": ["x.mp4", "y.mp4"]}, "2 videos"),
        ({"messages": build_messages(PROMPT)[:2], "videos": ["x.mp4"]}, "no answer"),
        ({"messages": build_messages(PROMPT, "A or B"), "videos": ["x.mp4"]}, "does not select exactly one option"),
        ({"conversations": CONVERSATION[:1], "video": "x.mp4"}, "no answer"),
        (VIDEO_R1_ROW | {"solution": "<answer>B</answer>", "data_type": "image"}, "must be 'video', got 'image'"),
        (COT_VID_ROW | {"answer_number": 0, "answer": "dog"}, "not the index"),
    ],
)
def test_invalid_benchmark_row_is_recorded_as_unusable(row, cause):
    questions = load_questions([MVBENCH_ROW, row])
    assert len(questions) == 1 and "row 2" in questions.unusable[0] and cause in questions.unusable[0]
