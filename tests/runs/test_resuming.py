"""A run resumes only if every input that determines its results is unchanged."""

import base64
import copy
import functools
import linecache
import os
import runpy
import shutil
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from commands import run_command
from io_helpers import edit_weights, serve_http
from PIL import Image

from framerepeat_hf import FrameRepeatProcessor, Question, Strategy, VideoError, evaluate
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.filtering import filter_questions
from framerepeat_hf.aoi.gain_cache import GainCache
from framerepeat_hf.aoi.labeling import GainLabeler
from framerepeat_hf.data.questions import save_questions
from framerepeat_hf.evaluation.scorer_identity import get_scorer_identity
from framerepeat_hf.runs.outputs import OutputManager
from framerepeat_hf.runs.runner import VideoFingerprints
from framerepeat_hf.scoring import ClipScorer, ScorerConfig
from framerepeat_hf.strategies.base import STRATEGIES


@pytest.fixture
def question(clip, tmp_path):
    return Question(str(shutil.copy(clip, tmp_path / "v.mp4")), "Who?", ["x", "y"], "A", id="1")


@pytest.fixture
def update_results(qwen, tmp_path):
    """Return a function that evaluates into one results file, and returns whether that file changed."""

    def update_results(*questions, scorer="random", model=qwen[0], **kwargs):
        path, processor = tmp_path / "r.jsonl", FrameRepeatProcessor.wrap(qwen[1], scorer)
        before = path.exists() and path.read_bytes()
        evaluate(model, questions, ["repeat"], path, processor=processor, num_frames=2, max_new_tokens=1, **kwargs)
        return path.read_bytes() != before

    return update_results


@pytest.mark.requires_transformers_5_27
def test_resume_rejects_changed_video_and_categories(update_results, question, clips, tmp_path):
    assert update_results(question) and not update_results(question)
    copied_directory = shutil.copytree(
        tmp_path, tmp_path.with_name(f"{tmp_path.name}-root"), copy_function=shutil.copy
    )
    moved_question = replace(question, video=str(copied_directory / "v.mp4"))
    assert not update_results(moved_question)
    with pytest.raises(ValueError, match="categories changed"):
        update_results(replace(question, groups={"category": ["new"]}))
    for changed in (moved_question, question):
        shutil.copy(clips[1], changed.video)
        with pytest.raises(ValueError, match="v.mp4.* has changed"):
            update_results(changed)
    assert update_results(question, overwrite=True) and not update_results(question)


@pytest.mark.requires_transformers_5_27
def test_resume_evaluates_repaired_video(update_results, question, clips, tmp_path):
    (tmp_path / "corrupt.mp4").write_text("no video")
    corrupt_question = replace(question, video=str(tmp_path / "corrupt.mp4"), id="2")
    update_results(question, corrupt_question)
    shutil.copy(clips[1], corrupt_question.video)
    assert update_results(question, corrupt_question)


@pytest.mark.requires_transformers_5_27
def test_resume_rejects_changed_frame_file(update_results, question, tmp_path):
    frames = tuple(str(tmp_path / f"{index}.bmp") for index in range(2))
    for frame in frames:
        Image.new("RGB", (32, 32), "red").save(frame)
    update_results(replace(question, video=frames))
    status = os.stat(frames[1])
    Image.new("RGB", (32, 32), "blue").save(frames[1])
    os.utime(frames[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ValueError, match="frame list.* has changed"):
        update_results(replace(question, video=frames))


@pytest.mark.requires_transformers_5_27
def test_url_fingerprint_depends_on_content(update_results, qwen, question, clips, tmp_path):
    with serve_http(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        url_question = replace(question, video=f"{url}/v.mp4")
        assert update_results(url_question) and not update_results(url_question)
        key = GainCache(qwen[1], GainSettings(), "", "").get_gains_key(url_question)
        shutil.copy(clips[1], question.video)
        assert GainCache(qwen[1], GainSettings(), "", "").get_gains_key(url_question) != key
        with pytest.raises(ValueError, match="has changed"):
            update_results(url_question)


@pytest.mark.requires_transformers_5_27
def test_changed_weight_invalidates_run_and_gain_cache(update_results, qwen, scorer, question, tmp_path):
    modified_model = copy.deepcopy(qwen[0])
    max(modified_model.parameters(), key=torch.numel).data.view(-1)[1] += 1
    update_results(question)
    with pytest.raises(ValueError, match="weights changed"):
        update_results(question, model=modified_model)
    settings = GainSettings(cache_dir=str(tmp_path))
    readers = [GainLabeler(model, qwen[1], settings, scorer.encoder).cache for model in (qwen[0], modified_model)]
    assert readers[0].get_gains_key(question) != readers[1].get_gains_key(question)


@pytest.mark.requires_transformers_5_27
def test_scorer_identity_depends_on_config_encoder_weights_and_dtype(
    update_results, scorer, question, encoder_directory, tmp_path
):
    update_results(question, scorer=scorer)
    assert not update_results(question, scorer=copy.deepcopy(scorer))
    scorer.config.prior_weight = -5.0
    with pytest.raises(ValueError, match="scorers.*checkpoint changed"):
        update_results(question, scorer=scorer)
    encoder = str(shutil.copytree(encoder_directory, tmp_path / "encoder"))
    identity = get_scorer_identity(ClipScorer(encoder))
    assert identity != get_scorer_identity(ClipScorer(encoder, ScorerConfig(dtype="bfloat16")))
    edit_weights(encoder)
    assert identity != get_scorer_identity(ClipScorer(encoder))


def import_source(path, source):
    path.write_text(source)
    linecache.checkcache(str(path))
    return runpy.run_path(str(path))


@pytest.mark.requires_transformers_5_27
def test_resume_rejects_scorer_without_fingerprint_and_preserves_results(update_results, question, tmp_path):
    def score_frames(video, _):
        return [0, 1]

    assert update_results(question, scorer=score_frames)
    results = (tmp_path / "r.jsonl").read_bytes()
    with pytest.raises(ValueError, match="score_frames has no `fingerprint`.*overwrite"):
        update_results(question, scorer=score_frames)
    assert (tmp_path / "r.jsonl").read_bytes() == results
    score_frames.fingerprint = "1"
    assert update_results(question, scorer=score_frames, overwrite=True) and not update_results(
        question, scorer=score_frames
    )
    score_frames.fingerprint = "2"
    with pytest.raises(ValueError, match="code changed.*overwrite"):
        update_results(question, scorer=score_frames)


@pytest.mark.requires_transformers_5_27
def test_resume_rejects_changed_scorer_source_with_same_fingerprint(update_results, question, tmp_path):
    source = "def score(video, question):\n    return [0, 1]\nscore.fingerprint = '1'\n"
    assert update_results(question, scorer=import_source(tmp_path / "scorer.py", source)["score"])
    assert not update_results(question, scorer=import_source(tmp_path / "scorer.py", f"\n\n{source}")["score"])
    with pytest.raises(ValueError, match="code changed"):
        update_results(
            question, scorer=import_source(tmp_path / "scorer.py", source.replace("0, 1", "10, 1"))["score"]
        )


@pytest.mark.requires_transformers_5_27
def test_custom_strategy_resumes_only_with_a_fingerprint(qwen, question, tmp_path, request):
    class CustomStrategy(type(Strategy.parse("none"))):
        action = "custom-resume"

    request.addfinalizer(lambda: STRATEGIES.pop(CustomStrategy.action))

    def run_evaluation(**kwargs):
        kwargs |= {"processor": qwen[1], "num_frames": 2, "max_new_tokens": 1}
        evaluate(qwen[0], [question], [CustomStrategy.action], tmp_path / "r.jsonl", **kwargs)
        return (tmp_path / "r.jsonl").read_bytes()

    run_evaluation()
    with pytest.raises(ValueError, match="CustomStrategy has no `fingerprint`"):
        run_evaluation()
    CustomStrategy.fingerprint = "1"
    assert run_evaluation(overwrite=True) == run_evaluation()


def test_video_modified_during_run_raises_video_error(question, clips):
    fingerprints = VideoFingerprints([question])
    fingerprints.get_fingerprint(question)
    shutil.copy(clips[1], question.video)
    with pytest.raises(VideoError, match="changed during the run"):
        fingerprints.open_video(question)


def test_data_uri_fingerprint_is_unchanged_by_opening_video(question):
    uri = f"data:video/mp4;base64,{base64.b64encode(Path(question.video).read_bytes()).decode()}"
    question = replace(question, video=uri)
    fingerprints = VideoFingerprints([question])
    fingerprints.open_video(question)
    assert fingerprints.get_fingerprint(question) == VideoFingerprints([question]).get_fingerprint(question)


def test_filter_preserves_output_when_answers_file_is_missing(question, model_directory, tmp_path):
    output = tmp_path / "kept.jsonl"
    with OutputManager("filter") as output_manager, output_manager.record_write(output):
        save_questions([question], output)
    content = output.read_bytes()
    with pytest.raises(ValueError, match="kept.answers.jsonl is missing.*overwrite"):
        filter_questions(model_directory, [question], output, GainSettings(num_frames=2))
    assert output.read_bytes() == content


@pytest.mark.requires_transformers_5_27
@pytest.mark.parametrize("command", ["filter", "train"])
def test_commands_reject_resume_with_changed_seed_video_or_weights(
    command, question, clips, model_directory, encoder_directory, tmp_path
):
    model, output = shutil.copytree(model_directory, tmp_path / "model"), tmp_path / "out.jsonl"
    save_questions([question], tmp_path / "q.jsonl")
    arguments = [
        command,
        tmp_path / "q.jsonl",
        "--model",
        model,
        "--num-frames",
        2,
        "--output",
        output,
        "--device",
        "cpu",
    ]
    arguments += ["--encoder", encoder_directory, "--dataloader-num-workers", 0] * (command == "train")
    stdout = run_command(*arguments)
    output_file = output / "model.safetensors" if command == "train" else output
    content = output_file.read_bytes()
    assert ("1 of the training questions" if command == "train" else "Kept") in stdout
    assert run_command(*arguments) and output_file.read_bytes() == content
    assert "seed was" in run_command(*arguments, "--seed", 5, status=1)
    shutil.copy(clips[1], question.video)
    assert "v.mp4) has changed" in run_command(*arguments, status=1)
    run_command(*arguments, "--overwrite")
    edit_weights(model)
    assert "weights changed" in run_command(*arguments, status=1)
    if command == "train":
        shutil.rmtree(f"{output}-checkpoints")
        assert "contains a model trained with different settings or inputs" in run_command(*arguments, status=1)
