"""Float32 forward passes through a half-precision model, without a float32 copy of the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode


class Float32Mode(TorchFunctionMode):
    """Upcasts embeddings, and each linear layer's weights for the duration of its call."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is linear and args[0].dtype == torch.float32:
            args = tuple(None if tensor is None else tensor.float() for tensor in args)
        output = function(*args, **(kwargs or {}))
        return output.float() if function is embedding else output
