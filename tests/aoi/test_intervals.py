import copy
import dataclasses
import math

import pytest
import torch

from framerepeat_hf import FrameRepeatTrainer, FrameRepeatTrainingArguments, load_questions, read_video
from framerepeat_hf.aoi import labeling
from framerepeat_hf.aoi import trainer as trainer_module
from framerepeat_hf.aoi.loss import INTERVAL_TEMPERATURE, compute_interval_loss


@pytest.fixture
def make_trainer(model_directory, scorer, question_file, tmp_path):
    def build_trainer(questions=question_file, **settings):
        defaults = {"num_frames": 12, "dataloader_num_workers": 0, "save_strategy": "no", "disable_tqdm": True}
        args = FrameRepeatTrainingArguments(str(tmp_path / "out"), **defaults | settings)
        return FrameRepeatTrainer(copy.deepcopy(scorer), args, backbone=model_directory, train_dataset=questions)

    return build_trainer


def test_interval_loss_matches_reference():
    scores, is_annotated = [0.1, -0.05, 0.2, 0.0], [True, False, False, True]
    weights = [math.exp(score / INTERVAL_TEMPERATURE) for score in scores]
    actual = compute_interval_loss(torch.tensor(scores), torch.tensor(is_annotated))
    assert actual.item() == pytest.approx(-math.log((weights[0] + weights[3]) / sum(weights)), rel=1e-5)


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize(("spans", "has_loss"), [([(2, 4)], True), ([], False), ([(0.01, 0.02)], False)])
def test_interval_loss_is_added_only_if_frame_lies_in_span(spans, has_loss, make_trainer, question_file):
    first, *others = load_questions(question_file)
    questions = [dataclasses.replace(first, spans=spans), *others]
    trainers = [make_trainer(questions, interval_weight=weight, num_frames=6) for weight in (0, 2)]
    plain, total = (
        trainer.compute_loss(trainer.model, {"samples": [trainer.train_dataset[0]]}) for trainer in trainers
    )
    video = read_video(first.video, 6)
    mask = torch.tensor([2 <= time <= 4 for time in video.timestamps])
    scores = trainers[0].model(*trainers[0].labeler.get_scorer_inputs(trainers[0].train_dataset[0], "question"))
    expected = 2 * compute_interval_loss(scores, mask).item() if has_loss else 0
    assert (total - plain).item() == pytest.approx(expected, abs=1e-4)


def test_annotated_method_trains_without_answers_model_or_second_decode(
    make_trainer, question_file, tmp_path, monkeypatch
):
    questions = [dataclasses.replace(question, answer=None) for question in load_questions(question_file)]
    settings = {"gain_method": "annotated", "interval_weight": 1, "cache_dir": str(tmp_path / "cache")}
    monkeypatch.delattr(labeling, "load_model")
    trainer = make_trainer(questions, learning_rate=0.01, num_train_epochs=10, **settings)
    initial_loss = trainer.evaluate()["eval_interval_loss"]
    for module in (labeling, trainer_module):
        monkeypatch.delattr(module, "load_sample")
    trainer.train()
    assert trainer.evaluate()["eval_interval_loss"] < initial_loss
    trainer.save_model(str(tmp_path / "scorer"))
    card = (tmp_path / "scorer/README.md").read_text()
    assert "the dataset's intervals" in card and "model-labelled" not in card


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gain_method": "annotated"}, r"questions.jsonl.*'span' is required"), ({"interval_weight": 1}, "'span'")],
)
def test_missing_spans_raise(settings, message, make_trainer, question_file):
    questions = [dataclasses.replace(question, spans=[]) for question in load_questions(question_file)]
    with pytest.raises(ValueError, match=message):
        make_trainer(questions, **settings)
