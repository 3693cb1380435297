"""Cleanup of orphaned temporary files."""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch

from framerepeat_hf.utils import temporary
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.storage import write_atomically, write_directory_atomically, write_text
from framerepeat_hf.video import open_video


def write_until_killed(directory, data, signal_number):
    sources = [open_video(data)]
    with write_atomically(directory / "file.txt") as path, write_directory_atomically(directory / "model") as staging:
        for file in (path, staging / "weights"):
            file.write_text(sources[0].name)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        Path.replace = lambda *_: os.kill(os.getpid(), signal_number)
        DiskCache(directory / "cache").put("index", "aa", {"features": torch.ones(1)})


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_temporary_files_of_killed_process_are_removed(clip, tmp_path, monkeypatch, signal_number):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    data = Path(clip).read_bytes()
    live_source = open_video(data)
    process = multiprocessing.get_context("fork").Process(
        target=write_until_killed, args=(tmp_path, data, signal_number)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal_number and len(list(tmp_path.rglob(f"{temporary.PREFIX}*"))) == 5
    write_text(tmp_path / "other", "text")
    DiskCache(tmp_path / "cache").put("index", "bb", {"features": torch.ones(1)})
    other_source = open_video(data)
    assert set(map(str, tmp_path.rglob(f"{temporary.PREFIX}*"))) == {live_source.path, other_source.path}


def test_temporary_files_of_other_host_expire_by_age(tmp_path):
    recent, expired = (tmp_path / f"{temporary.PREFIX}{'0' * 8}-{pid}-{'0' * 32}" for pid in (999_999_999, 1))
    for path in (recent, expired):
        path.touch()
    os.utime(expired, (0, 0))
    write_text(tmp_path / "file.txt", "text")
    assert recent.exists() and not expired.exists()
