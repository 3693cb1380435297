import random
import shutil
from dataclasses import replace

import pytest

from framerepeat_hf import FrameRepeatTrainingArguments
from framerepeat_hf.aoi.holdout import split_dataset
from framerepeat_hf.data.questions import Question
from framerepeat_hf.runs import runner


def create_questions(directory, video_count, seed=0):
    """Return 1 to 3 questions per video, whose text is the video's index. Many files have equal sizes."""
    rng, questions = random.Random(seed), []
    directory.mkdir(exist_ok=True)
    for index in range(video_count):
        path = directory / f"{index}.mp4"
        path.write_bytes(rng.randbytes(rng.randint(20, 40)))
        questions += [Question(str(path), str(index), id=f"{index}-{row}") for row in range(rng.randint(1, 3))]
    return questions


def get_video_indices(questions):
    return {question.question for question in questions}


@pytest.mark.parametrize("seed", range(5))
def test_split_keeps_copies_and_segments_together_and_ignores_order_and_paths(seed, tmp_path):
    questions = create_questions(tmp_path / "videos", 40, seed)
    shutil.copytree(tmp_path / "videos", tmp_path / "copies")
    copies = [replace(row, video=str(tmp_path / f"copies/{row.question}.mp4"), video_start=1) for row in questions]
    combined = random.Random(seed).sample(questions + copies, 2 * len(questions))
    split = split_dataset(combined, [], None)
    held_out = get_video_indices(split.eval_questions)
    assert len(held_out) == 4 and split.unseen_questions == split.eval_questions
    assert split.train_questions == [row for row in combined if row.question not in held_out]
    assert len(split.train_questions) + len(split.eval_questions) == len(combined)
    for variant in (questions, copies[::-1]):
        assert get_video_indices(split_dataset(variant, [], None).eval_questions) == held_out


def test_split_ignores_url_signatures_and_downloads_nothing(monkeypatch):
    monkeypatch.setattr(runner, "hash_content", lambda *_: pytest.fail("a video was downloaded"))

    def get_held_out_indices(signature):
        urls = [f"https://example.invalid/{index}.mp4?signature={signature}" for index in range(30)]
        questions = [Question(url, str(index)) for index, url in enumerate(urls)]
        return get_video_indices(split_dataset(questions, [], None).eval_questions)

    assert get_held_out_indices("a") == get_held_out_indices("b") and len(get_held_out_indices("a")) == 3


@pytest.mark.parametrize(
    ("video_count", "fraction", "expected_count"),
    [(1, None, 0), (14, None, 0), (15, None, 2), (100, None, 10), (100, 0, 0), (4, 0.5, 2), (3, 0.99, 2), (2, 0.9, 0)],
)
def test_holdout_size(video_count, fraction, expected_count, tmp_path):
    questions = create_questions(tmp_path, video_count)
    split = split_dataset(questions, [], fraction)
    assert len(get_video_indices(split.unseen_questions)) == expected_count
    assert len(get_video_indices(split.train_questions)) == video_count - expected_count
    assert len(split.eval_questions) == (len(split.unseen_questions) or min(64, len(questions)))
    assert ("does not measure generalization" in split.description) == (not expected_count)


def test_eval_set_disables_holdout_and_excludes_training_videos_from_verdict(tmp_path):
    questions = create_questions(tmp_path, 30)
    train_questions = [row for row in questions if int(row.question) < 25]
    eval_questions = [row for row in questions if int(row.question) >= 23]
    split = split_dataset(train_questions, eval_questions, None)
    assert (split.train_questions, split.eval_questions) == (train_questions, eval_questions)
    assert get_video_indices(split.unseen_questions) == {"25", "26", "27", "28", "29"}
    assert "The verdict excludes" in split.description
    with pytest.raises(ValueError, match="holdout_fraction=0.2 cannot be combined"):
        split_dataset(train_questions, eval_questions, 0.2)


@pytest.mark.parametrize("fraction", [-0.1, 1, 10, float("nan")])
def test_invalid_holdout_fraction_raises(fraction, tmp_path):
    with pytest.raises(ValueError, match="holdout_fraction must be"):
        FrameRepeatTrainingArguments(str(tmp_path), holdout_fraction=fraction)
