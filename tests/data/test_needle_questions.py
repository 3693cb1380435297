from PIL import Image

from framerepeat_hf import build_needle_suite, load_questions, read_video


def test_needle_suite_round_trips_and_answers_match_frames(tmp_path):
    for shade in range(20):
        (tmp_path / f"photos/{shade}").mkdir(parents=True)
        Image.new("RGB", (8, 8), (12 * shade,) * 3).save(tmp_path / f"photos/{shade}/a.png")
    questions = build_needle_suite(tmp_path / "photos", tmp_path / "suite", 6, num_frames=24)
    assert load_questions(tmp_path / "suite/questions.jsonl") == questions
    assert build_needle_suite(tmp_path / "photos", tmp_path / "suite", 6, num_frames=24) == questions
    assert len({question.question for question in questions}) > 3
    for question in questions[::3]:
        video = read_video(question.video)
        frame_labels = [str(round(frame[0, 9, 9].item() / 12)) for frame in video.frames]
        expected_label = question.options["ABCD".index(question.answer)]
        assert 4 <= len(set(frame_labels)) - 1 <= 16
        if question.spans:
            assert [label for label in frame_labels if label in question.options] == [expected_label]
            assert video.timestamps[frame_labels.index(expected_label)] == question.spans[0][0]
        else:
            assert max(frame_labels, key=frame_labels.count) == expected_label
