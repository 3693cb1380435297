"""Downloads from a loopback HTTP server: errors, timeouts and size limits."""

import contextlib
import functools
import http.server
import time
from pathlib import Path

import pytest
from indexed_videos import read_indices
from io_helpers import serve_http

from framerepeat_hf.video import VideoError, download, read_video


def create_slow_handler(prefix, chunk, chunk_count):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                self.wfile.write(prefix)
                for _ in range(chunk_count):
                    self.wfile.write(chunk)
                    time.sleep(0.01)

    return Handler


def test_read_video_downloads_http_url(clip):
    with serve_http(functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path(clip).parent)) as url:
        assert read_indices(read_video(f"{url}/{Path(clip).name}", 2).frames) == [0, 99]
        with pytest.raises(VideoError, match="absent.mp4.*404"):
            read_video(f"{url}/absent.mp4")


@pytest.mark.parametrize("prefix", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nA: "], ids=["body", "header"])
def test_stalled_download_times_out(monkeypatch, prefix):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.3)
    with (
        serve_http(create_slow_handler(prefix, b"x", 500)) as url,
        pytest.raises(VideoError, match="slow.mp4.*timed out"),
    ):
        read_video(f"{url}/slow.mp4")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("MAX_DOWNLOAD_SECONDS", "0.3", "timed out after 0.3 s"), ("MAX_VIDEO_BYTES", "50000", "memory limit")],
)
def test_download_enforces_time_and_size_limits(monkeypatch, variable, value, message):
    monkeypatch.setenv(f"FRAMEREPEAT_{variable}", value)
    handler = create_slow_handler(b"HTTP/1.0 200 OK\r\n\r\n", bytes(10_000), 500)
    with serve_http(handler) as url, pytest.raises(VideoError, match=message):
        read_video(f"{url}/live.ts")


def test_incomplete_download_is_rejected(clip):
    video_bytes = Path(clip).read_bytes()
    handler = create_slow_handler(
        b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % (len(video_bytes) + 1), video_bytes, 1
    )
    with serve_http(handler) as url, pytest.raises(VideoError, match="cut.mp4.*download failed"):
        read_video(f"{url}/cut.mp4")
