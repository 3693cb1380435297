"""`save_pretrained` is atomic and stores no local path, and loading never silently drops settings."""

import os
import shutil
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import huggingface_hub.constants
import pytest
import torch
from fake_hub import add_to_hub_cache
from helpers import create_random_frames
from io_helpers import limit_file_size, read_directory, serve_http

from framerepeat_hf import (
    FrameRepeatProcessor,
    FrameRepeatScorer,
    FrameRepeatTrainer,
    FrameRepeatTrainingArguments,
    evaluate,
    read_video,
)
from framerepeat_hf.processing.serialization import load_settings
from framerepeat_hf.utils.path_aliases import encode_path_alias, resolve_path_alias


@pytest.mark.parametrize("is_processor", [False, True])
def test_failed_save_leaves_directory_unchanged(qwen, scorer, tmp_path, is_processor):
    FrameRepeatProcessor.wrap(qwen[1], "random:3").save_pretrained(tmp_path / "existing")
    (tmp_path / "existing/config.json").write_text("{}")
    before = read_directory(tmp_path)
    scorer.register_buffer("padding", torch.zeros(100_000))
    saved = FrameRepeatProcessor.wrap(qwen[1], scorer) if is_processor else scorer
    for name in ("new", "existing"):
        with pytest.raises(Exception, match="File too large"), limit_file_size(100_000):
            saved.save_pretrained(tmp_path / name)
    assert read_directory(tmp_path) == before and os.listdir(tmp_path) == ["existing"]
    saved.save_pretrained(tmp_path / "existing")
    assert before.keys() < read_directory(tmp_path).keys()


@pytest.mark.parametrize(("default_scorer", "prefix"), [(None, ""), ("random:3", ""), (None, "bottom:")])
def test_save_pretrained_includes_strategy_checkpoint(qwen, scorer, tmp_path, default_scorer, prefix):
    torch.nn.init.normal_(scorer.head[-1].weight)
    scorer.save_pretrained(tmp_path / "scorer")
    video = read_video(create_random_frames(4))
    processor = FrameRepeatProcessor.wrap(qwen[1], default_scorer, strategy=f"repeat:{prefix}{tmp_path}/scorer@k=2")
    processor.save_pretrained(tmp_path / "saved")
    expected = processor.plan(video, "What?")
    shutil.rmtree(tmp_path / "scorer")
    assert not any(str(tmp_path.parent).encode() in content for content in read_directory(tmp_path).values())
    qwen[0].config.save_pretrained(tmp_path / "saved")  # The tokenizer requires it in offline mode.
    add_to_hub_cache(tmp_path, "me/processor", "a" * 40, tmp_path / "saved")
    for name in ((tmp_path / "saved").rename(tmp_path / "moved"), "me/processor"):
        plan = FrameRepeatProcessor.from_pretrained(name, cache_dir=tmp_path).plan(video, "What?")
        assert plan.order == expected.order and torch.equal(plan.scores, expected.scores)


def test_save_pretrained_rejects_unnamed_strategy_instance(qwen, tmp_path):
    processor = FrameRepeatProcessor.wrap(qwen[1])
    processor.settings = replace(processor.settings, strategy=processor.strategy)
    with pytest.raises(ValueError, match="cannot be saved"):
        processor.save_pretrained(tmp_path / "saved")
    assert not os.listdir(tmp_path)


def test_save_pretrained_stores_alias_for_local_encoder_path(qwen, encoder_directory, tmp_path):
    FrameRepeatProcessor.wrap(qwen[1], strategy=f"repeat:clip:{encoder_directory}").save_pretrained(tmp_path)
    assert "/" not in (tmp_path / "framerepeat_config.json").read_text()
    assert FrameRepeatProcessor.from_pretrained(tmp_path).strategy.scorer == f"clip:{encoder_directory}"
    name = f"open_clip:ViT-B-32/{tmp_path}/weights.pt"
    assert str(tmp_path) not in encode_path_alias(name) and resolve_path_alias(encode_path_alias(name)) == name
    assert encode_path_alias("open_clip:ViT-B-32/openai") == "open_clip:ViT-B-32/openai"


@pytest.mark.parametrize("status, is_mirror", [(403, False), (404, False), (404, True)])
def test_load_settings_distinguishes_hub_error_from_missing_file(
    model_directory, tmp_path, monkeypatch, status, is_mirror
):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            if not is_mirror:
                self.send_header("X-Repo-Commit", "a" * 40)
            if status == 404 and not is_mirror:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

        do_GET = do_HEAD

    add_to_hub_cache(tmp_path, "me/model", "a" * 40, model_directory)
    hub_kwargs = {"cache_dir": tmp_path, "token": False}
    with serve_http(Handler) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"HF_HUB_OFFLINE": False, "HF_HUB_ETAG_TIMEOUT": 60, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (settings | {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        if status == 403:
            with pytest.raises(OSError, match="Cannot check whether me/model has a framerepeat_config.json"):
                load_settings("me/model", True, hub_kwargs)
        assert load_settings("me/model", True, hub_kwargs | {"local_files_only": status == 403})[2] is None


@pytest.mark.requires_transformers_5_27
def test_path_arguments_expand_home_directory(model_directory, scorer, question_file, tmp_path, monkeypatch):
    home, working_directory = tmp_path / "home", tmp_path / "working"
    shutil.copytree(model_directory, home / "model")
    shutil.copytree(scorer.config.encoder, home / "encoder")
    working_directory.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(working_directory)
    scorer.save_pretrained("~/initial")
    args = FrameRepeatTrainingArguments(
        "~/run", num_frames=2, cache_dir="~/cache", max_steps=1, dataloader_num_workers=0
    )
    trainer = FrameRepeatTrainer("~/initial", args, backbone="~/model", train_dataset=question_file)
    trainer.train()
    trainer.train(resume_from_checkpoint="~/run/checkpoint-1")
    trainer.save_model("~/trained")
    assert FrameRepeatScorer.from_pretrained("~/trained").config.base_model == str(home / "model")
    FrameRepeatProcessor.from_pretrained("~/model", scorer="~/trained").save_pretrained("~/processor")
    FrameRepeatProcessor.from_pretrained("~/processor").plan(create_random_frames(2), "What?", "repeat").plot(
        "~/plan.png"
    )
    evaluate("~/model", question_file, ["repeat:clip:~/encoder"], "~/r.jsonl", num_frames=2, max_new_tokens=1)
    assert not os.listdir(working_directory)
    assert {"cache", "plan.png", "processor", "r.jsonl", "trained"} <= set(os.listdir(home))
