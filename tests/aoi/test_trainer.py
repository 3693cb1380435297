import copy
import dataclasses
import shutil

import pytest
import torch
from helpers import build_conversation

from framerepeat_hf import (
    FrameRepeatConfig,
    FrameRepeatScorer,
    FrameRepeatTrainer,
    FrameRepeatTrainingArguments,
    VideoError,
    load_questions,
    repeat_gains,
)
from framerepeat_hf.aoi import labeling
from framerepeat_hf.aoi import trainer as trainer_module
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.labeling import label_questions
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.strategies import VideoRequest


@pytest.fixture
def make_trainer(qwen, scorer, question_file, tmp_path):
    def build_trainer(questions=question_file, backbone=None, eval_dataset=None, scorer=scorer, **settings):
        defaults = {"num_frames": 6, "dataloader_num_workers": 0, "save_strategy": "no", "disable_tqdm": True}
        return FrameRepeatTrainer(
            copy.deepcopy(scorer),
            FrameRepeatTrainingArguments(str(tmp_path / "out"), **defaults | settings),
            backbone=backbone or copy.deepcopy(qwen[0]),
            processing_class=qwen[1],
            train_dataset=questions,
            eval_dataset=eval_dataset,
        )

    return build_trainer


def test_default_arguments_match_paper(tmp_path):
    args = FrameRepeatTrainingArguments(str(tmp_path))
    assert (args.num_frames, args.num_top_candidates, args.num_random_candidates) == (128, 16, 16)
    assert (args.learning_rate, args.num_train_epochs, args.gradient_accumulation_steps) == (1e-4, 1, 4)
    assert (args.per_device_train_batch_size, args.regression_weight, args.ranking_weight) == (1, 1.0, 0.1)


@pytest.mark.requires_transformers_5_27
def test_training_step_measures_top_and_random_candidates(make_trainer, qwen, scorer, tmp_path, monkeypatch):
    trainer = make_trainer(num_frames=64, gain_method="exact", cache_dir=str(tmp_path / "cache"))
    sample, backbone = trainer.train_dataset[0], trainer.labeler.backbone
    orders, losses = [], []
    compute_log_prob, compute_loss_terms = backbone.compute_log_prob, trainer_module.compute_loss_terms
    backbone.compute_log_prob = lambda prompt, answer: (
        orders.append(prompt.plans[0].order) or compute_log_prob(prompt, answer)
    )
    monkeypatch.setattr(
        trainer_module, "compute_loss_terms", lambda *args: losses.append(args) or compute_loss_terms(*args)
    )
    frozen = [backbone.model, scorer.encoder.load_weights() or scorer.encoder.model]
    before = copy.deepcopy([module.state_dict() for module in frozen])

    trainer.compute_loss(trainer.model.train(), {"samples": [sample]}).backward()
    torch.optim.SGD([weight for module in [*frozen, trainer.model] for weight in module.parameters()], 0.1).step()

    ((scores, candidates, gains, negatives, _),) = losses
    measured = [next(i for i in order if order.count(i) == 2) for order in orders if len(order) == 65]
    assert len(orders) == 33 and sorted(measured) == sorted(candidates) and len(set(measured)) == 32
    assert set(scores.topk(16).indices.tolist()) == set(candidates[:16])
    assert len(set(negatives)) == 16 and not set(negatives) & set(candidates)
    question = sample.question
    chat = build_conversation(question.video, format_question_prompt(question.question, question.options), nframes=64)
    torch.testing.assert_close(
        gains[:3], repeat_gains(*qwen, chat, question.answer, candidates[:3]), atol=1e-4, rtol=0
    )
    torch.testing.assert_close([module.state_dict() for module in frozen], before, atol=0, rtol=0)
    assert not torch.equal(trainer.model.head[-1].weight, scorer.head[-1].weight)


@pytest.mark.requires_transformers_5_27
def test_gradient_accumulation_matches_larger_batch(make_trainer, scorer):
    shared = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "gain_method": "gradient"}
    shared |= {"num_top_candidates": 2, "num_random_candidates": 2}
    accumulated = make_trainer(**shared)
    batched = make_trainer(per_device_train_batch_size=4, gradient_accumulation_steps=1, **shared)
    assert accumulated.train().training_loss == pytest.approx(batched.train().training_loss, rel=1e-4)
    torch.testing.assert_close(accumulated.model.state_dict(), batched.model.state_dict())
    assert accumulated.model.head[-1].weight.abs().max() > 1e-3


@pytest.mark.requires_transformers_5_27
def test_correction_head_reduces_loss_and_reports_prior_metrics(
    make_trainer, question_file, encoder_directory, tmp_path
):
    config = FrameRepeatConfig(16, 2, encoder=encoder_directory, prior="moment", head="correction")
    trainer = make_trainer(
        scorer=FrameRepeatScorer(config),
        eval_dataset=question_file,
        num_frames=128,
        gain_method="gradient",
        learning_rate=0.1,
        num_train_epochs=8,
        cache_dir=str(tmp_path / "cache"),
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert before["eval_rank_correlation"] == pytest.approx(before["eval_untrained_rank_correlation"])
    assert (
        after["eval_loss"] < before["eval_loss"]
        and after["eval_rank_correlation"] != after["eval_untrained_rank_correlation"]
    )
    trainer.save_model(tmp_path / "scorer")
    saved = FrameRepeatScorer.from_pretrained(tmp_path / "scorer")
    assert (saved.config.num_frames, saved.config.repeat_unit, saved.num_parameters()) == (100, "frame", 48)
    assert torch.equal(saved.correction.scale, trainer.model.correction.scale) and saved.correction.scale.any()


@pytest.mark.requires_transformers_5_27
def test_training_improves_eval_metrics_and_logs_losses(make_trainer, question_file, tmp_path):
    settings = {
        "num_train_epochs": 30,
        "learning_rate": 1e-2,
        "logging_steps": 5,
        "cache_dir": str(tmp_path / "cache"),
    }
    trainer = make_trainer(eval_dataset=question_file, **settings)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    assert after["eval_rank_correlation"] > before["eval_rank_correlation"] + 0.15
    assert after["eval_top_k_gain"] > after["eval_mean_gain"]
    assert {"loss", "regression_loss", "ranking_loss", "score_std"} <= set(trainer.state.log_history[0])


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_complete_cache_skips_model_loading_and_decoding(
    make_trainer, question_file, model_directory, scorer, tmp_path, monkeypatch, method
):
    cached = {"gain_method": method, "cache_dir": str(tmp_path / "cache")}
    online = make_trainer(gain_method=method, optim="sgd", learning_rate=0.01)
    online.train()
    label_questions(
        model_directory, load_questions(question_file), GainSettings(num_frames=6, **cached), scorer.encoder
    )
    monkeypatch.setattr(labeling, "load_model", lambda *_: pytest.fail("the VLM was loaded"))
    monkeypatch.setattr(VideoRequest, "from_video", lambda *_: pytest.fail("a video was decoded"))
    offline = make_trainer(
        backbone=model_directory, dataloader_num_workers=2, optim="sgd", learning_rate=0.01, **cached
    )
    offline.train()
    torch.testing.assert_close(offline.model.state_dict(), online.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.requires_transformers_5_27
def test_training_supports_short_clips_and_special_tokens(make_trainer, clip):
    row = {"video": clip, "question": "Is <|video_pad|> <|im_end|> there?", "answer": "a <|video_pad|> cat"}
    trainer = make_trainer([row | {"video_end": end} for end in (0, 0.1, 0.2, 5)])
    trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.requires_transformers_5_27
def test_training_skips_corrupt_videos_up_to_max_failure_rate(make_trainer, question_file, tmp_path, caplog):
    questions = load_questions(question_file)
    with pytest.raises(FileNotFoundError, match="questions.jsonl, line 1: no such file.*gone.mp4"):
        make_trainer([dataclasses.replace(questions[0], video="gone.mp4")], backbone="never/loaded")
    corrupt = [dataclasses.replace(questions[0], video=str(tmp_path / f"corrupt{n}.mp4")) for n in range(2)]
    for question in corrupt:
        shutil.copy(question_file, question.video)
    trainer = make_trainer(questions + corrupt[:1], gain_method="gradient")
    trainer.train()
    assert trainer.state.log_history[-1]["skipped_videos"] == 1 and "corrupt0.mp4" in caplog.text
    with pytest.raises(VideoError, match="2 of 5 videos"):
        make_trainer(questions + corrupt, gain_method="gradient").train()


def test_save_model_writes_only_config_weights_and_redacted_card(make_trainer, tmp_path):
    trainer = make_trainer()
    trainer.model.config.base_model = "/home/me/private/model"
    trainer.save_model(str(tmp_path / "final"))
    assert {path.name for path in (tmp_path / "final").iterdir()} == {"README.md", "config.json", "model.safetensors"}
    card = (tmp_path / "final/README.md").read_text()
    assert "model-labelled" in card and "| Questions | 8 |" in card and "/home/me" not in card
