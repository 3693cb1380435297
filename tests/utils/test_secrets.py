"""Credentials are redacted from results, logs, errors and pickles."""

import copy
import functools
import logging
import pickle
import re
import shutil
import traceback
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler

import pytest
from io_helpers import serve_http

from framerepeat_hf import FrameRepeatProcessor, Question, VideoError, evaluate, read_video
from framerepeat_hf.runs.runner import DecodeFailureTracker
from framerepeat_hf.utils.redaction import redact_url, redact_urls


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:secret@host.test:8080/a@b.mp4?signature=secret#secret", "https://host.test:8080/a@b.mp4"),
        ("https://host.test:8080/a.mp4?mail=a@secret/b", "https://host.test:8080/a.mp4"),
        ("HTTP://secret@[::1]:80/a.mp4;session=secret", "HTTP://[::1]:80/a.mp4"),
        ("rtsp://user:sec@ret@host.test/a", "rtsp://host.test/a"),
        ("s3://key:sec/ret@bucket/a.mp4", "s3://bucket/a.mp4"),
        ("file:///videos/what?.mp4", "file:///videos/what?.mp4"),
        ("videos/user:a@b?.mp4", "videos/user:a@b?.mp4"),
    ],
)
def test_redact_url_removes_credentials_and_query(url, expected):
    assert redact_url(url) == expected
    message = redact_urls(f"Cannot open '{url}': timeout.")
    assert re.sub(r"\*\*\*@|[?#;]\*\*\*", "", message) == f"Cannot open '{expected}': timeout."


@pytest.mark.requires_transformers_5_27
def test_evaluation_omits_credentials_and_resumes_after_rotation(qwen, clip, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    shutil.copy(clip, tmp_path / "a.mp4")
    with serve_http(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:

        def run_evaluation(secret):
            base_url = url.replace("//", f"//user:{secret}@")
            names = ("a.mp4", "absent.mp4")
            questions = [Question(f"{base_url}/{name}?signature={secret}", "Who?", ["x", "y"], "A") for name in names]
            evaluate(qwen[0], questions, [], tmp_path / "r.jsonl", processor=qwen[1], num_frames=2, max_new_tokens=1)
            return (tmp_path / "r.jsonl").read_text()

        results = run_evaluation("hunter1")
        assert run_evaluation("hunter2") == results
    assert f"{url}/a.mp4" in results and "absent.mp4: the download failed (HTTP 404 Not Found)" in caplog.text
    assert "hunter" not in results + caplog.text


@pytest.mark.parametrize("path", ["redirect", "disconnect"])
def test_download_errors_omit_credentials(path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "disconnect" not in self.path:
                self.send_response(302 if "redirect" in self.path else 403)
                self.send_header("Location", "/storage?signature=hunter2")
                self.end_headers()

    with serve_http(Handler) as url:
        source = f"{url.replace('//', '//user:hunter1@')}/{path}?signature=hunter1"
        with pytest.raises(VideoError, match=f"{url}/{path}: the download failed") as error_info:
            read_video(source)
    assert "hunter" not in "".join(traceback.format_exception(error_info.value))


def test_failure_tracker_distinguishes_urls_by_query():
    questions = [Question(f"https://host.test/video?id={index}", "Who?") for index in range(3)]
    failures = DecodeFailureTracker(questions)
    failures.record_failure("https://host.test/video: the download failed.", questions[0])
    with pytest.raises(VideoError, match="2 of 3 videos"):
        failures.record_failure("https://host.test/video: the download failed.", questions[1])


@pytest.mark.parametrize("name", ["siglip", "probe:nobody/model", "bottom:clip", "checkpoint"])
def test_hub_token_is_omitted_from_pickles_and_kept_in_copies(model_directory, scorer, tmp_path, name):
    scorer.save_pretrained(tmp_path)
    name = tmp_path if name == "checkpoint" else name
    processor = FrameRepeatProcessor.from_pretrained(
        model_directory, scorer=name, token="hf_secret", local_files_only=True
    )
    pickled = pickle.dumps(processor)
    assert b"hf_secret" not in pickled and pickle.loads(pickled).scorer.scorer_config.hub_kwargs == {
        "local_files_only": True
    }
    assert copy.deepcopy(processor).scorer.scorer_config.hub_kwargs["token"] == "hf_secret"
