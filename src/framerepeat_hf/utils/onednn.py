"""fp32 linear layers through oneDNN, which on AMD CPUs is up to twice as fast as torch's default."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

MIN_WIDTH = 256  # in a narrower model, the layout conversion costs more time than it saves


def _apply_onednn_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_dense_cpu_weight = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.is_cpu
    if is_dense_cpu_weight and input.numel() and input.dtype == weight.dtype == torch.float32:
        return linear(input.to_mkldnn(), weight, bias).to_dense()
    return linear(input, weight, bias)


class _OneDnnLinearMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        implementation: Callable[..., object] = _apply_onednn_linear if func is linear else func
        return implementation(*args, **(kwargs or {}))


def use_onednn_linear(weight: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context in which this thread's linear layers use oneDNN, if the CPU and `weight` support it."""
    is_supported_weight = weight.is_cpu and weight.dtype == torch.float32 and weight.shape[1] >= MIN_WIDTH
    if not is_supported_weight or torch.is_grad_enabled():
        return nullcontext()
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _OneDnnLinearMode() if has_onednn and torch.backends.cpu.get_cpu_capability() == "AVX512" else nullcontext()
