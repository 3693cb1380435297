"""Temporary paths that encode their host and PID, so that the files of a killed process can be removed later."""

import os
import re
import shutil
import socket
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import xxhash

PREFIX = ".framerepeat-"
_NAME = re.compile(rf"{re.escape(PREFIX)}(?P<host>[0-9a-f]{{8}})-(?P<pid>[0-9]{{1,9}})-[0-9a-f]{{32}}")
# The processes of another host or container cannot be looked up, so its files expire by age.
MAX_FOREIGN_AGE_SECONDS = 24 * 3600


@cache
def _get_host_id() -> str:
    pid_namespace = ""
    with suppress(OSError):
        pid_namespace = os.readlink("/proc/self/ns/pid")
    return xxhash.xxh32_hexdigest(f"{socket.gethostname()} {pid_namespace}".encode())


def create_temporary_path(directory: str | Path, suffix: str = "") -> Path:
    """Return an unused path in `directory`, after removing the temporary files of dead processes there."""
    with suppress(OSError):
        for name in os.listdir(directory):
            if owner := _NAME.match(name):
                _remove_if_orphaned(Path(directory, name), owner["host"], int(owner["pid"]))
    return Path(directory, f"{PREFIX}{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex}{suffix}")


def _remove_if_orphaned(path: Path, host_id: str, pid: int) -> None:
    with suppress(OSError):  # it may belong to another user, or be deleted already
        if host_id == _get_host_id():
            is_orphaned = not psutil.pid_exists(pid)
        else:
            status = path.lstat()
            is_orphaned = time.time() - max(status.st_atime, status.st_mtime) > MAX_FOREIGN_AGE_SECONDS
        if is_orphaned and path.is_dir():
            shutil.rmtree(path)
        elif is_orphaned:
            path.unlink()
