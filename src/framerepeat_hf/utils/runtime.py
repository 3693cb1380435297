"""Devices, dtypes, distributed processes and optional dependencies."""

import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import TrainingArguments

DTYPE_NAMES = ("float32", "bfloat16", "float16")
# Windows has no fork, and the system libraries of macOS are not fork-safe.
CAN_FORK = sys.platform == "linux"


def get_default_device() -> torch.device:
    """Return this process's accelerator, or the CPU in a DataLoader worker: a fork cannot initialize CUDA."""
    if torch.utils.data.get_worker_info() is not None:
        return torch.device("cpu")
    if torch.cuda.is_available():
        # Select by rank, because models can load before the launcher sets each process's current device.
        rank = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        return torch.device("cuda", rank if is_distributed() else torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() and not is_distributed() else "cpu")


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, or the default device for None. Raise `ValueError` if it is unavailable."""
    if name is None:
        return get_default_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"Invalid device {name!r}. Expected a value such as 'cpu', 'cuda:1' or 'mps'.") from None
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        has_device_type = accelerator is not None and accelerator.type == device.type
        if not has_device_type or (device.index or 0) >= torch.accelerator.device_count():
            raise ValueError(f"This machine has no device {str(name)!r}.")
    return device


def resolve_torch_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype `name`. "auto" selects the fastest dtype that `device` supports natively."""
    name = str(name).removeprefix("torch.")
    if name in DTYPE_NAMES:
        return getattr(torch, name)
    if name != "auto":
        raise ValueError(f"Invalid dtype {name!r}. Supported values are auto, {', '.join(DTYPE_NAMES)}.")
    if device.type == "cpu":
        has_bf16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
        return torch.bfloat16 if has_bf16 else torch.float32
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def get_synchronized_time(device: torch.device) -> float:
    """Wait for the operations queued on `device`, and return `time.perf_counter()`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def get_distributed_state() -> Any:
    from accelerate import PartialState

    # Shards of videos finish hours apart, so the last barrier needs a long timeout.
    state_kwargs = {"timeout": timedelta(days=7), "cpu": not torch.cuda.is_available()}
    return PartialState(**state_kwargs) if is_distributed() else PartialState()


def get_process_shard[T](items: Sequence[T]) -> Sequence[T]:
    state = get_distributed_state()
    return items[state.process_index :: state.num_processes]


def set_worker_start_method(args: "TrainingArguments") -> None:
    """Fork the DataLoader's workers by default. The other start methods run an unguarded main script again."""
    if CAN_FORK and args.dataloader_num_workers and not getattr(args, "dataloader_multiprocessing_context", None):
        args.dataloader_multiprocessing_context = "fork"


def require_extra(extra: str, *modules: str) -> None:
    if missing_modules := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f'Cannot import {" and ".join(missing_modules)}. Run pip install ".[{extra}]" in the repository.'
        )
