"""Access to private APIs of other libraries. tests/compatibility/test_upstream_private_api.py checks each."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, TrainingArguments

# The private methods that this package's subclasses override or call, and the parameters that they require.
PRIVATE_METHODS = {
    "transformers.PreTrainedModel._get_files_timestamps": ("working_dir",),
    "transformers.PreTrainedModel._init_weights": ("module",),
    "transformers.Trainer._save": ("output_dir", "state_dict"),
    "transformers.Trainer._push_from_checkpoint": ("checkpoint_folder",),
    "trl.GRPOTrainer._generate": ("prompts",),
    "trl.GRPOTrainer._get_image_inputs": ("images", "input_ids"),
    "trl.GRPOTrainer._log_metric": ("name", "value"),
}


def set_attention_implementation(config: "PreTrainedConfig", implementation: str | None) -> str | None:
    """Set the attention implementation of the layers that share `config`, and return the previous one.

    The public `set_attn_implementation` requires a model, and can ignore the request with only a warning.
    """
    previous_implementation = config._attn_implementation
    config._attn_implementation = implementation
    return previous_implementation


def use_one_gpu_per_process(args: "TrainingArguments") -> None:
    """Prevent `Trainer` from wrapping the model in `DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)


def is_called_by_trl_tokenization() -> bool:
    """Return whether the caller's caller is TRL's text-only dataset preparation, which no argument reveals."""
    frame = sys._getframe(2)
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("trl.data_utils", "_tokenize")


def get_encoded_cell(value: object) -> object:
    """Return the encoded cell from which `datasets` created the video decoder `value`, or else `value`."""
    return getattr(value, "_hf_encoded", value)
