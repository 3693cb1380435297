"""Validation that training does not shard the model's parameters across processes."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import TrainingArguments


def validate_no_sharding(args: "TrainingArguments", trainer_name: str) -> None:
    """Raise `ValueError` if `args` or the launcher's environment enables ZeRO-3 or FSDP."""
    from transformers.integrations import is_deepspeed_zero3_enabled

    plugin = getattr(args, "deepspeed_plugin", None)
    launcher_stage = _is_enabled("ACCELERATE_USE_DEEPSPEED") and os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    if args.fsdp or _is_enabled("ACCELERATE_USE_FSDP"):
        method = "FSDP"
    elif launcher_stage == "3" or getattr(plugin, "zero_stage", None) == 3 or is_deepspeed_zero3_enabled():
        method = "ZeRO-3"
    else:
        return
    raise ValueError(
        f"{trainer_name} cannot train with {method}: each process runs a different number of forward passes, so "
        "parameters cannot be sharded. Use DDP, or ZeRO stage 1 or 2."
    )


def _is_enabled(environment_variable: str) -> bool:
    return os.environ.get(environment_variable, "").lower() in ("1", "true", "yes")
