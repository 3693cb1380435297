"""Settings for labeling and training. Except for `gain_method`, the defaults are those of the paper's Table 5."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..runs.runner import DEFAULT_MAX_FAILURE_RATE
from ..utils.redaction import HubTokenRedactionMixin
from ..utils.runtime import CAN_FORK
from .gains import ANNOTATED, GAIN_METHODS, check_gain_method
from .loss import DEFAULT_MARGIN


def _make_field(default: Any, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass
class GainSettings:
    """The settings that determine the gains. `label` and `train` must use the same values to share a cache."""

    num_frames: int = _make_field(128, "Frames sampled from each video.")
    max_pixels: int | None = _make_field(None, "Maximum pixels per frame.")
    gain_method: str | None = _make_field(None, "'local' (the default), 'exact', 'gradient' or 'annotated'.")
    repeat_unit: str | None = _make_field(None, "'frame', or 'pair' (the default of 'local') for Qwen's fused pairs.")
    backbone_dtype: str = _make_field("auto", "The dtype of a backbone that is loaded by name.")
    cache_dir: str | None = _make_field(None, "Directory that caches gains and features.")
    max_failure_rate: float = _make_field(DEFAULT_MAX_FAILURE_RATE, "Maximum fraction of undecodable videos.")

    def __post_init__(self) -> None:
        if self.gain_method is not None:
            check_gain_method(self.gain_method, (*GAIN_METHODS, ANNOTATED))


@dataclass
class FrameRepeatTrainingArguments(HubTokenRedactionMixin, GainSettings, TrainingArguments):
    """`TrainingArguments`, `GainSettings` and the settings of the loss."""

    num_top_candidates: int = _make_field(16, "Top-scoring frames to measure.")
    num_random_candidates: int = _make_field(16, "Randomly sampled other frames to measure.")
    num_negatives: int = _make_field(16, "Unmeasured frames used as negatives (not from the paper).")
    margin: float = _make_field(DEFAULT_MARGIN, "Ranking loss margin (not from the paper).")
    regression_weight: float = _make_field(1.0, "The weight of the regression loss.")
    ranking_weight: float = _make_field(0.1, "The weight of the ranking loss.")
    interval_weight: float = _make_field(0.0, "The weight of the loss on annotated spans (not from the paper).")
    eval_top_k: int | None = _make_field(None, "The k of the top_k_gain metric. Defaults to N/16.")
    holdout_fraction: float | None = _make_field(None, "Fraction of videos held out if there is no eval set: 0.1.")

    learning_rate: float = _make_field(1e-4, "The initial learning rate.")
    num_train_epochs: float = _make_field(1.0, "Number of training epochs.")
    per_device_train_batch_size: int = _make_field(1, "Questions per training batch per device.")
    per_device_eval_batch_size: int = _make_field(1, "Questions per evaluation batch per device.")
    gradient_accumulation_steps: int = _make_field(4, "Batches per optimizer step.")
    bf16: bool | None = _make_field(None, "Mixed precision. Enabled by default if the GPU supports it.")
    logging_steps: float = _make_field(10, "Optimizer steps between log lines.")
    save_steps: float = _make_field(50, "Optimizer steps between checkpoints.")
    save_total_limit: int | None = _make_field(2, "Checkpoints to keep.")
    dataloader_num_workers: int = _make_field(2 if CAN_FORK else 0, "Processes that decode videos; 2 on Linux.")
    dataloader_pin_memory: bool = _make_field(False, "Frames are preprocessed on the CPU, so pinning has no benefit.")
    remove_unused_columns: bool = _make_field(False, "Samples are records, not columns.")
    ddp_find_unused_parameters: bool | None = _make_field(False, "Every step uses all parameters.")

    def __post_init__(self) -> None:
        GainSettings.__post_init__(self)
        counts = self.num_top_candidates, self.num_random_candidates, self.num_negatives
        if min(counts) < 0 or sum(counts[:2]) < 2:
            raise ValueError(
                "num_top_candidates, num_random_candidates and num_negatives must be non-negative, and the first two "
                f"must sum to at least 2, got {counts}."
            )
        if not 0 <= (self.holdout_fraction or 0) < 1:
            raise ValueError(f"holdout_fraction must be at least 0 and less than 1, got {self.holdout_fraction}.")
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            has_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = has_gpu and not self.fp16 and torch.cuda.is_bf16_supported()
        TrainingArguments.__post_init__(self)
