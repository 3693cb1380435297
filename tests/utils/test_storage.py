"""Atomicity and integrity of the disk cache, text files and run logs."""

import errno
import json
import multiprocessing
import random

import pytest
import torch
from io_helpers import limit_file_size

from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.storage import write_text


def test_disk_cache_never_returns_corrupt_entry(tmp_path):
    cache, rng, value = DiskCache(tmp_path), random.Random(0), torch.arange(20.0)
    cache.put("gains", "abc", {"gains": value})
    (path,) = tmp_path.rglob("*.safetensors")
    original = path.read_bytes()
    for offset in range(len(original)):
        for corrupted in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 1 << rng.randrange(8)]) + original[offset + 1 :],
        ):
            path.write_bytes(corrupted)
            try:
                entry = cache.get("gains", "abc")
            except ValueError as error:
                assert "format version" in str(error)
                continue
            assert entry is None or torch.equal(entry["gains"], value)


def test_write_error_preserves_existing_data(tmp_path):
    cache, log = DiskCache(tmp_path), RunLog(tmp_path / "run.jsonl")
    cache.put("gains", "abc", {"gains": torch.ones(1)})
    write_text(tmp_path / "file.txt", "before")
    log.start_or_resume({"k": 1})
    log.append_rows([{"id": "1"}])
    for write in (
        lambda: cache.put("gains", "abc", {"gains": torch.zeros(1000)}),
        lambda: write_text(tmp_path / "file.txt", "x" * 1000),
        lambda: log.append_rows([{"id": "2", "text": "x" * 1000}]),
    ):
        with pytest.raises(OSError) as error, limit_file_size(500):
            write()
        assert error.value.errno == errno.EFBIG and str(tmp_path) in str(error.value)
    log.append_rows([{"id": "3"}])
    assert cache.get("gains", "abc")["gains"].tolist() == [1]
    assert (tmp_path / "file.txt").read_text() == "before"
    assert list(log.start_or_resume({"k": 1})) == ["1", "3"]


def write_entries(directory, name):
    cache, log = DiskCache(directory), RunLog(directory / "run.jsonl")
    log.start_or_resume({})
    for index in range(50):
        cache.put("gains", "shared", {"gains": torch.full((1000,), float(index))})
        assert len(cache.get("gains", "shared")["gains"].unique()) == 1
        log.append_rows([{"id": f"{name}{index}"}])


def replace_entry_until_stopped(stop, directory):
    cache, rng = DiskCache(directory), random.Random(0)
    while not stop.is_set():
        size = rng.randrange(1, 2000)
        cache.put("gains", "shared", {"gains": torch.full((size,), size)})


def test_disk_cache_read_is_atomic_during_concurrent_writes(tmp_path):
    cache, context = DiskCache(tmp_path), multiprocessing.get_context("fork")
    cache.put("gains", "shared", {"gains": torch.tensor([1])})
    stop = context.Event()
    writer = context.Process(target=replace_entry_until_stopped, args=(stop, tmp_path))
    writer.start()
    try:
        observed_sizes = set()
        while len(observed_sizes) < 300 and writer.is_alive():
            gains = cache.get("gains", "shared")["gains"]
            assert gains.unique().tolist() == [len(gains)]
            observed_sizes.add(len(gains))
    finally:
        stop.set()
        writer.join()
    assert writer.exitcode == 0


def test_concurrent_writers_lose_no_records(tmp_path):
    writers = [
        multiprocessing.get_context("fork").Process(target=write_entries, args=(tmp_path, name)) for name in "ab"
    ]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert len(RunLog(tmp_path / "run.jsonl").read_entries()[1]) == 100


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([{"format_version": 2, "settings": {"k": 2}}], "k was 2 and is now 1"),
        ([{"format_version": 1, "settings": {"k": 1}}], "can be read but not resumed"),
        ([{"format_version": 3, "settings": {"k": 1}}], "format version 3"),
        ([{"video": "v.mp4"}], "not a framerepeat results file"),
        ([{"format_version": 1, "settings": {"k": 1}}, "damage", {"id": "1"}], "line 2 is corrupt"),
    ],
)
def test_run_log_rejects_incompatible_file_without_modifying_it(tmp_path, lines, cause):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    (tmp_path / "run.jsonl").write_text(text)
    with pytest.raises(ValueError, match=cause):
        RunLog(tmp_path / "run.jsonl").start_or_resume({"k": 1})
    assert (tmp_path / "run.jsonl").read_text() == text
