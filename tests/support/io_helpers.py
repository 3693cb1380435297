"""File system and HTTP helpers that several test modules share."""

import http.server
import resource
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def read_directory(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@contextmanager
def limit_file_size(size):
    """Make writes beyond `size` bytes fail, to simulate a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def serve_http(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def edit_weights(directory):
    weights = load_file(path := Path(directory, "model.safetensors"))
    max(weights.values(), key=torch.numel).view(-1)[1] += 1
    save_file(weights, path, {"format": "pt"})
