"""Training settings for REVISOR. The defaults are the paper's."""

from dataclasses import dataclass, fields

import torch

from ..runs.runner import DEFAULT_MAX_FAILURE_RATE
from ..utils.redaction import HubTokenRedactionMixin
from ..utils.runtime import require_extra
from .settings import RevisorSettings

require_extra("revisor", "trl", "peft", "datasets")

from trl import GRPOConfig  # noqa: E402


@dataclass
class RevisorConfig(HubTokenRedactionMixin, RevisorSettings, GRPOConfig):
    """`GRPOConfig` and `RevisorSettings`, with the weights of the three functions in `rewards`.

    Attributes:
        max_refills: the maximum number of times that a group with equal rewards is replaced by another question's.
        max_pixels: the maximum number of pixels per frame.
        max_failure_rate: the maximum fraction of videos that may fail to decode.
    """

    answer_weight: float = 0.6
    sufficiency_weight: float = 0.3
    format_weight: float = 0.1
    max_refills: int = 2
    max_pixels: int | None = None
    max_failure_rate: float = DEFAULT_MAX_FAILURE_RATE

    learning_rate: float = 1e-6
    num_train_epochs: float = 1.0
    num_generations: int = 8
    per_device_train_batch_size: int = 1
    gradient_accumulation_steps: int = 32
    loss_type: str = "dapo"
    epsilon_high: float | None = 0.28
    beta: float = 0.0
    log_multimodal: bool = False
    bf16: bool | None = None

    def __post_init__(self) -> None:
        RevisorSettings.__post_init__(self)
        unsupported = {
            "keep_context=False": not self.keep_context,
            "use_vllm": self.use_vllm,
            "mask_truncated_completions": self.mask_truncated_completions,
            "log_multimodal": self.log_multimodal,
            "top_p, top_k or min_p": self.top_p != 1 or self.top_k or self.min_p,
            "repetition_penalty": self.repetition_penalty != 1,
            "generation_kwargs": self.generation_kwargs,
        }
        if names := [name for name, is_set in unsupported.items() if is_set]:
            raise ValueError(f"RevisorTrainer does not support {names[0]}. Use the default value.")
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            has_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = has_gpu and not self.fp16 and torch.cuda.is_bf16_supported()
        self.reward_weights = [self.answer_weight, self.sufficiency_weight, self.format_weight]
        GRPOConfig.__post_init__(self)

    @property
    def n_gpu(self) -> int:
        """At most one GPU per process. With more, `Trainer` would use DataParallel, which TRL rejects."""
        return min(super().n_gpu, 1)

    @property
    def revisor_settings(self) -> RevisorSettings:
        return RevisorSettings(**{field.name: getattr(self, field.name) for field in fields(RevisorSettings)})
