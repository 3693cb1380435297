"""HTTP downloads with a size limit and timeouts."""

import logging
import os
import re
import threading
import time
from http.client import responses
from typing import IO

import requests
import urllib3

from ..utils.storage import BLOCK_BYTES
from .frames import VideoError, validate_byte_count

MAX_SECONDS_VARIABLE = "FRAMEREPEAT_MAX_DOWNLOAD_SECONDS"
DEFAULT_MAX_SECONDS = 900.0
# A download has stalled once fewer than STALL_BYTES arrive in STALL_SECONDS.
STALL_SECONDS = 30.0
STALL_BYTES = 2**15


class _DownloadThread(threading.Thread):
    """A socket timeout restarts with every byte, even in the headers, so the calling thread enforces the timeouts."""

    def __init__(self, url: str, video_name: str, file: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self.url, self.video_name, self.file = url, video_name, file
        self.received_bytes = 0
        self.is_cancelled = False
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            with requests.get(self.url, stream=True, timeout=2 * STALL_SECONDS) as response:
                response.raise_for_status()
                content_length = response.raw.length_remaining or 0
                while not self.is_cancelled and (block := response.raw.read1(BLOCK_BYTES, decode_content=True)):
                    self.received_bytes += len(block)
                    byte_count = max(content_length, self.received_bytes)
                    validate_byte_count(byte_count, self.video_name, "the download", "Pass a local path")
                    self.file.write(block)
        except Exception as error:
            self.error = error


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Remove the query string, which urllib3 logs for each request."""
    if isinstance(threading.current_thread(), _DownloadThread):
        record.msg, record.args = re.sub(r"[?;]\S+", "", record.getMessage()), None
    return True


for _logger_name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger_name).addFilter(_redact_log_record)


def download_file(url: str, name: str, file: IO[bytes]) -> None:
    """Write the content at `url` to `file`. Error messages show `name` instead of the URL."""
    thread = _DownloadThread(url, name, file)
    thread.start()
    try:
        _wait_for_download(thread, name)
    finally:
        thread.is_cancelled = True
    if isinstance(thread.error, requests.RequestException | urllib3.exceptions.HTTPError):
        # The original exception contains the URL or a signed redirect target, so it is not chained.
        raise VideoError(f"{name}: the download failed ({_describe_error(thread.error)}).") from None
    if thread.error:
        raise thread.error


def _describe_error(error: BaseException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {responses.get(error.response.status_code, '')}".strip()
    root_cause = error
    while cause := root_cause.__cause__ or root_cause.__context__:
        root_cause = cause
    return f"{type(error).__name__}: {getattr(root_cause, 'strerror', None) or type(root_cause).__name__}"


def _wait_for_download(thread: _DownloadThread, name: str) -> None:
    max_seconds = float(os.environ.get(MAX_SECONDS_VARIABLE, DEFAULT_MAX_SECONDS))
    deadline = time.monotonic() + max_seconds
    while True:
        previous_bytes = thread.received_bytes
        thread.join(min(STALL_SECONDS, deadline - time.monotonic()))
        if not thread.is_alive():
            return
        if time.monotonic() >= deadline:
            raise VideoError(
                f"{name}: the download timed out after {max_seconds:g} s. "
                f"Pass a local path, or increase {MAX_SECONDS_VARIABLE}."
            )
        new_bytes = thread.received_bytes - previous_bytes
        if new_bytes < STALL_BYTES:
            raise VideoError(f"{name}: the download timed out; received {new_bytes:,} bytes in {STALL_SECONDS:g} s.")
