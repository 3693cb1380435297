"""Training starts from the deployed scorer, is compared with it, and is evaluated under the deployed strategy."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run_command
from helpers import build_conversation
from indexed_videos import write_indexed_video
from scipy.stats import ttest_1samp

from framerepeat_hf import (
    FrameRepeatConfig,
    FrameRepeatProcessor,
    FrameRepeatScorer,
    FrameRepeatTrainer,
    FrameRepeatTrainingArguments,
    evaluate,
    load_questions,
    repeat_gains,
)
from framerepeat_hf.aoi import labeling
from framerepeat_hf.aoi.comparison import ScorerComparison
from framerepeat_hf.aoi.initialization import load_trainable_scorer
from framerepeat_hf.cli.parser import parse_arguments
from framerepeat_hf.cli.train import _load_initial_scorer
from framerepeat_hf.query.prompts import append_options, format_question_prompt
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer, modeling, registry, similarity
from framerepeat_hf.scoring.encoder_backends import CLIP_ENCODER, SIGLIP_ENCODER
from framerepeat_hf.scoring.registry import NAMED_SCORERS, PRETRAINED_DIRECTORY
from framerepeat_hf.strategies import VideoRequest
from framerepeat_hf.utils.statistics import PairedDifference

PAPER_CONFIG = Path(__file__).parents[2] / "examples/framerepeat_paper.yaml"
DEFAULT_ARCHITECTURE = "correction", "moment", SIGLIP_ENCODER, "auto"
PAPER_ARCHITECTURE = "attention", "question", CLIP_ENCODER, "float32"


@pytest.fixture(scope="module")
def dataset_file(tmp_path_factory):
    """Two questions about each of six videos."""
    directory, rows = tmp_path_factory.mktemp("dataset"), []
    for index in range(6):
        video = write_indexed_video(directory / f"{index}.mp4", range(index, 1000, 47 + index))
        for text in ("Who falls?", f"What is in box {index}?"):
            rows.append({"video": video, "question": text, "options": ["cat", "tree"], "answer": "AB"[index % 2]})
    (directory / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return directory / "questions.jsonl"


@pytest.fixture
def make_trainer(qwen, dataset_file, tmp_path):
    def build_trainer(model=None, eval_dataset=None, **settings):
        defaults = {"num_frames": 6, "dataloader_num_workers": 0, "save_strategy": "no", "disable_tqdm": True}
        defaults |= {"holdout_fraction": 0.5, "learning_rate": 1.0, "max_steps": 1}
        args = FrameRepeatTrainingArguments(str(tmp_path / "out"), **defaults | settings)
        datasets = {"train_dataset": dataset_file, "eval_dataset": eval_dataset}
        return FrameRepeatTrainer(model, args, backbone=copy.deepcopy(qwen[0]), processing_class=qwen[1], **datasets)

    return build_trainer


def get_architecture(config):
    return config.head, config.prior, config.encoder, config.encoder_dtype


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", DEFAULT_ARCHITECTURE),
        ("--head correction", DEFAULT_ARCHITECTURE),
        ("--scorer siglip", DEFAULT_ARCHITECTURE),
        ("--scorer pretrained --head correction", DEFAULT_ARCHITECTURE),
        ("--encoder-dtype float32", (*DEFAULT_ARCHITECTURE[:3], "float32")),
        ("--head attention", PAPER_ARCHITECTURE),
        (f"--config {PAPER_CONFIG}", PAPER_ARCHITECTURE),
        ("--prior options", ("attention", "options", CLIP_ENCODER, "float32")),
        (f"--encoder {SIGLIP_ENCODER}", ("attention", "question", SIGLIP_ENCODER, "float32")),
    ],
)
def test_flags_select_initial_architecture(flags, expected, monkeypatch):
    monkeypatch.setitem(NAMED_SCORERS, "siglip", lambda _, config: SiglipScorer(scorer_config=config))
    monkeypatch.setattr(registry, "PRETRAINED_DIRECTORY", PRETRAINED_DIRECTORY)
    args = parse_arguments(["train", "q.jsonl", "--model=m", "--output=o", *flags.split()])
    assert get_architecture(_load_initial_scorer(args).config) == expected
    assert get_architecture(FrameRepeatConfig()) == PAPER_ARCHITECTURE


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scorer pretrained --head attention", "Cannot combine --head attention"),
        ("--scorer random", "not trainable"),
    ],
)
def test_invalid_initial_scorer_raises(flags, message):
    with pytest.raises(ValueError, match=message):
        _load_initial_scorer(parse_arguments(["label", "q.jsonl", "--model=m", *flags.split()]))


@pytest.mark.parametrize("strategy", ["auto", "focus", "repeat"])
def test_untrained_checkpoint_plans_as_its_prior(strategy, qwen, minutes, encoder_directory, tmp_path, monkeypatch):
    for module in (modeling, similarity):  # so that the calibrated thresholds apply to the tiny encoder
        monkeypatch.setattr(module, "SIGLIP_ENCODER", encoder_directory)
    load_trainable_scorer("siglip", ScorerConfig()).save_pretrained(tmp_path)
    processors = [FrameRepeatProcessor.wrap(qwen[1], name, num_frames=8) for name in (str(tmp_path), "siglip")]
    assert all(processor.scorer.score_temperature for processor in processors)
    for text in ("Who falls?", append_options("What is in the box?", ["cat", "tree"]), "Summarize the video."):
        actual, expected = (processor.plan(minutes, text, strategy) for processor in processors)
        assert (actual.timestamps, actual.order, actual.reason) == (
            expected.timestamps,
            expected.order,
            expected.reason,
        )


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("has_other_encoder", [False, True])
def test_comparison_matches_reference(has_other_encoder, make_trainer, qwen, encoder_directory, tmp_path, capsys):
    model = None
    if has_other_encoder:
        encoder = shutil.copytree(encoder_directory, tmp_path / "encoder")
        model = FrameRepeatScorer(FrameRepeatConfig(16, 2, encoder=encoder))
    trainer = make_trainer(model, eval_top_k=2, cache_dir=str(tmp_path / "cache"))
    trainer.train()
    trainer.save_model(tmp_path / "scorer")
    held_out, differences = trainer.eval_dataset.questions, {}
    assert not {row.video for row in held_out} & {row.video for row in trainer.train_dataset.questions}
    processors = [FrameRepeatProcessor.wrap(qwen[1], name, num_frames=6) for name in (tmp_path / "scorer", "siglip")]
    for row in held_out:
        conversation = build_conversation(row.video, format_question_prompt(row.question, row.options), nframes=6)
        gains = repeat_gains(*qwen, conversation, row.answer, method="local")
        plans = (
            processor.plan(row.video, append_options(row.question, row.options), "repeat") for processor in processors
        )
        gain, baseline_gain = (gains[plan.scores.topk(2).indices].mean().item() for plan in plans)
        differences.setdefault(row.video, []).append(gain - baseline_gain)
    # With clusters of equal size, the clustered interval is the t interval of the cluster means.
    video_means = np.mean(list(differences.values()), axis=1)
    expected = video_means.mean(), *ttest_1samp(video_means, 0).confidence_interval()
    comparison = trainer.comparison
    assert list(vars(comparison.difference).values()) == pytest.approx(expected, abs=1e-5)
    assert (comparison.question_count, comparison.video_count) == (6, 3) and "`pretrained`" in str(comparison)
    assert (
        str(comparison) in capsys.readouterr().out and str(comparison) in (tmp_path / "scorer/README.md").read_text()
    )


@pytest.mark.requires_transformers_5_27
def test_baseline_is_initial_checkpoint_without_its_path(make_trainer, scorer, tmp_path):
    torch.nn.init.normal_(scorer.head[-1].weight, std=100)
    scorer.save_pretrained(tmp_path / "initial")
    trainer = make_trainer(str(tmp_path / "initial"), learning_rate=0)
    trainer.train()
    assert (trainer.comparison.changed_count, trainer.comparison.verdict) == (0, "inconclusive")
    assert "Keep the initial checkpoint `initial`" in str(trainer.comparison)


@pytest.mark.requires_transformers_5_27
def test_unavailable_default_scorer_falls_back_to_untrained_scorer(make_trainer, scorer, tmp_path, monkeypatch):
    default_scorer = FrameRepeatScorer(FrameRepeatConfig(16, 2, encoder=str(tmp_path / "missing")))
    monkeypatch.setitem(NAMED_SCORERS, "pretrained", lambda *_: default_scorer)
    trainer = make_trainer(scorer)
    trainer.train()
    assert trainer.comparison.baseline_name == "the untrained scorer" and trainer.comparison.question_count == 6


@pytest.mark.requires_transformers_5_27
def test_evaluation_on_training_videos_gives_no_verdict(make_trainer, dataset_file):
    trainer = make_trainer(eval_dataset=dataset_file, holdout_fraction=None)
    trainer.train()
    assert trainer.comparison.verdict == "not measured" and len(trainer.train_dataset) == 12


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((0.1, 0.3), "better"), ((-0.3, -0.1), "worse"), ((-0.1, 0.5), "inconclusive"), ((None, None), "inconclusive")],
)
def test_verdict_follows_interval(bounds, expected):
    text = str(ScorerComparison("X", PairedDifference(0.2, *bounds), 0.0, 9, 3, 5))
    assert f"Verdict: {expected}." in text and ("Keep X" in text) == (expected != "better")


@pytest.mark.requires_transformers_5_27
def test_default_commands_share_cache_and_resume_with_same_verdict(
    dataset_file, model_directory, tmp_path, monkeypatch
):
    flags = dataset_file, "--model", model_directory, "--num-frames", 4, "--cache-dir", tmp_path / "cache"
    run_command("label", *flags)
    monkeypatch.setattr(labeling, "load_model", lambda *_: pytest.fail("the VLM was loaded"))
    monkeypatch.setattr(VideoRequest, "from_video", lambda *_: pytest.fail("a video was decoded"))
    train = "train", *flags, "--output-dir", tmp_path / "scorer", "--dataloader-num-workers", 0, "--learning-rate", 1
    stdout = run_command(*train, "--holdout-fraction", 0.5)
    report = stdout[stdout.index("Held out 3 of 6 videos") :]
    card = (tmp_path / "scorer/README.md").read_text()
    assert report.count("Verdict: ") == stdout.count("Verdict: ") == card.count("Verdict: ") == 1
    assert "| Questions | 6 |" in card and "| Head | `correction` |" in card
    assert run_command(*train, "--holdout-fraction", 0.5).endswith(report)
    assert "held_out_questions was 6 and is now 0" in run_command(*train, "--holdout-fraction", 0, status=1)


@pytest.mark.requires_transformers_5_27
def test_eval_runs_checkpoint_as_from_pretrained_or_reports_difference(qwen, model_directory, question_file, tmp_path):
    scorer, checkpoint = load_trainable_scorer(None, ScorerConfig()), str(tmp_path / "scorer")
    scorer.config.base_model = model_directory
    scorer.save_pretrained(checkpoint)
    (question,) = questions = load_questions(question_file)[:1]

    def run_evaluation(strategies, **kwargs):
        output, processor = tmp_path / "results.jsonl", FrameRepeatProcessor.wrap(qwen[1], **kwargs)
        settings = {"processor": processor, "num_frames": 4, "max_new_tokens": 1, "overwrite": True}
        summary = evaluate(qwen[0], questions, strategies, output, **settings)
        return str(summary), json.loads(output.read_text().splitlines()[-1])["results"]

    report, results = run_evaluation([f"auto:{checkpoint}", "repeat:clip"])
    text = append_options(question.question, question.options)
    plan = FrameRepeatProcessor.from_pretrained(checkpoint).plan(question.video, text, nframes=4)
    assert results[f"auto:{checkpoint}"]["added_timestamps"] == plan.added_timestamps != []
    assert "ran under" not in report
    assert f"{checkpoint} ran under repeat, but" in run_evaluation([checkpoint, "auto"])[0]
    assert f"{checkpoint} ran under only, but" in run_evaluation(["only"], scorer=checkpoint)[0]
