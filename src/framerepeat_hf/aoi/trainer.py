"""`FrameRepeatTrainer`: Add-One-In training of a scorer against a frozen backbone."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from huggingface_hub import HfApi
from scipy.stats import spearmanr
from transformers import EvalPrediction, PreTrainedModel, ProcessorMixin, Trainer, set_seed

from ..data.loading import QuestionSource, load_questions
from ..data.questions import Question
from ..generation.loading import ModelReference
from ..runs.checkpoints import CheckpointResumeMixin
from ..runs.runner import DecodeFailureTracker
from ..runs.sharding import validate_no_sharding
from ..scoring import FrameRepeatScorer, ScorerConfig
from ..strategies.ranking import get_default_repeat_count, rank_indices
from ..utils.compat import use_one_gpu_per_process
from ..utils.runtime import get_default_device, set_worker_start_method
from ..utils.storage import write_directory_atomically, write_text
from ..utils.temporary import create_temporary_path
from ..video import VideoError
from .arguments import FrameRepeatTrainingArguments
from .card import render_model_card
from .comparison import BaselineComparator, ScorerComparison
from .gain_cache import GainCache
from .holdout import split_dataset
from .initialization import load_trainable_scorer
from .labeling import GainLabeler, load_sample
from .loss import compute_interval_loss, compute_loss_terms, sample_candidates
from .samples import Sample, validate_training_questions

TRAIN_METRICS = ("regression_loss", "ranking_loss", "interval_loss", "score_std")
EVAL_METRICS = ("rank_correlation", "top_k_gain", "untrained_rank_correlation", "untrained_top_k_gain", "mean_gain")
METRICS = (*TRAIN_METRICS, *EVAL_METRICS)
CARD_SETTINGS = (
    *("num_frames", "num_top_candidates", "num_random_candidates", "num_negatives"),
    *("margin", "regression_weight", "ranking_weight", "interval_weight"),
    *("learning_rate", "weight_decay", "num_train_epochs", "seed"),
)


@dataclass
class SampleDataset(torch.utils.data.Dataset[Sample]):
    questions: Sequence[Question]
    cache: GainCache

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Sample:
        question = self.questions[index]
        try:
            return Sample(question) if self.cache.is_complete(question) else load_sample(self.cache, question)
        except (VideoError, FileNotFoundError) as error:
            return Sample(question, error=str(error))


def _collate_samples(samples: list[Sample]) -> dict[str, Any]:
    # Not named "labels", which would change how Trainer scales the loss.
    return {"samples": samples}


def _load_valid_questions(source: QuestionSource | None, gain_method: str | None) -> list[Question]:
    questions = [] if source is None else load_questions(source)
    validate_training_questions(questions, gain_method)
    return questions


def _compute_mean_metrics(prediction: EvalPrediction) -> dict[str, float]:
    rows = np.asarray(prediction.predictions)
    columns = {name: values[~np.isnan(values)] for name, values in zip(METRICS, rows.T, strict=True)}
    return {name: float(values.mean()) for name, values in columns.items() if len(values)}


class FrameRepeatTrainer(CheckpointResumeMixin, Trainer):
    """Trains a scorer on the repeat gains of a frozen VLM.

    Args:
        model: a `FrameRepeatScorer`, a checkpoint or a scorer name. Defaults to the processor's default scorer.
            `FrameRepeatScorer()` is the paper's.
        backbone: the VLM or its name. A name is loaded only on a gain cache miss.
        processing_class: the backbone's processor. Loaded from the backbone's name by default.
        train_dataset, eval_dataset: any input or result of `load_questions`. Without `eval_dataset`,
            `args.holdout_fraction` of the videos are held out.
        card_notes: extra text for the model card, such as a description of the dataset.
        kwargs: passed to `Trainer`.

    Attributes:
        comparison: after `train`, the paired comparison with the initial checkpoint, or else the default scorer.
        prints_comparison: whether `train` prints it.
    """

    comparison: ScorerComparison | None = None
    prints_comparison = True

    def __init__(
        self,
        model: FrameRepeatScorer | str | None = None,
        args: FrameRepeatTrainingArguments | None = None,
        *,
        backbone: PreTrainedModel | str | ModelReference,
        processing_class: ProcessorMixin | None = None,
        train_dataset: QuestionSource | None = None,
        eval_dataset: QuestionSource | None = None,
        card_notes: str = "",
        **kwargs: Any,
    ) -> None:
        args = args or FrameRepeatTrainingArguments("framerepeat-scorer")
        if not isinstance(args, FrameRepeatTrainingArguments):
            raise TypeError(f"args must be FrameRepeatTrainingArguments, not {type(args).__name__}.")
        validate_no_sharding(args, "FrameRepeatTrainer")
        train_questions = _load_valid_questions(train_dataset, args.gain_method)
        eval_questions = _load_valid_questions(eval_dataset, args.gain_method)
        if args.interval_weight and train_questions and not any(question.spans for question in train_questions):
            raise ValueError(f"interval_weight={args.interval_weight} requires a training question with a 'span'.")
        self.split = split = split_dataset(train_questions, eval_questions, args.holdout_fraction)
        set_seed(args.seed)
        if not isinstance(model, FrameRepeatScorer):
            model = load_trainable_scorer(model, ScorerConfig())
        if isinstance(backbone, torch.nn.Module):
            backbone.eval().requires_grad_(False)
            if not args.use_cpu and not getattr(backbone, "hf_device_map", None) and backbone.device.type == "cpu":
                backbone.to(get_default_device())
        self.labeler = GainLabeler(backbone, processing_class, args, model.encoder)
        self._comparator = BaselineComparator(model, self.labeler)
        name = self.labeler.name
        model.config.base_model = str(Path(name).resolve()) if name and Path(name).is_dir() else name or None
        self.failures = DecodeFailureTracker(train_questions + eval_questions, args.max_failure_rate)
        self.card_notes = card_notes
        self._unlogged_metrics: dict[str, list[float]] = defaultdict(list)
        # The samples are not tensors, so DataParallel cannot split a batch.
        use_one_gpu_per_process(args)
        set_worker_start_method(args)
        super().__init__(
            model,
            args,
            data_collator=_collate_samples,
            train_dataset=SampleDataset(split.train_questions, self.labeler.cache) if split.train_questions else None,
            eval_dataset=SampleDataset(split.eval_questions, self.labeler.cache) if split.eval_questions else None,
            **{"compute_metrics": _compute_mean_metrics, **kwargs},
        )
        self.model_accepts_loss_kwargs = False

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Return the mean Add-One-In loss of a batch. The outputs are one row of `METRICS` per sample."""
        losses, rows = zip(*(self._compute_sample_loss(model, sample) for sample in inputs["samples"]), strict=True)
        loss = torch.stack(losses).mean()
        return (loss, torch.tensor(rows, device=loss.device)) if return_outputs else loss

    def _compute_sample_loss(self, model: torch.nn.Module, sample: Sample) -> tuple[torch.Tensor, list[float]]:
        args = self.args
        if sample.error:
            self.failures.record_failure(sample.error, sample.question)
            # Under DDP every process must send gradients, so a skipped sample contributes zeros.
            zeros = torch.zeros(1, self.model.config.hidden_size)
            return model(zeros, zeros, zeros[0]).sum() * 0, [np.nan] * len(METRICS)
        frame_features, token_features, text_features = self.labeler.get_scorer_inputs(sample, self.model.config.prior)
        if model.training:
            self.model.config.num_frames = max(self.model.config.num_frames or 0, len(frame_features))
        scores = model(frame_features, token_features, text_features)
        # Seeded by the sample, so that neither batching nor resuming changes the candidates.
        epoch = int(self.state.epoch or 0) if model.training else "eval"
        rng = random.Random(f"{args.seed}-{epoch}-{sample.question.id}")
        counts = args.num_top_candidates, args.num_random_candidates, args.num_negatives
        candidates, negatives = sample_candidates(scores.detach(), *counts, rng)
        (gains,) = self.labeler.get_gains([sample], len(scores), candidates)
        regression_loss, ranking_loss = compute_loss_terms(scores, candidates, gains, negatives, args.margin)
        loss = args.regression_weight * regression_loss + args.ranking_weight * ranking_loss
        interval_loss = torch.tensor(torch.nan)
        if args.interval_weight and (span_mask := self.labeler.get_span_mask(sample)).any():
            interval_loss = compute_interval_loss(scores, span_mask)
            loss = loss + args.interval_weight * interval_loss
        row = [value.item() for value in (regression_loss, ranking_loss, interval_loss, scores.std(correction=0))]
        if model.training:
            for name, value in zip(TRAIN_METRICS, row, strict=True):
                self._unlogged_metrics[name] += [] if np.isnan(value) else [value]
            row += [np.nan] * len(EVAL_METRICS)
        else:
            for compared_scores in (scores, self.model.compute_prior(frame_features, text_features)):
                row += self._evaluate_ranking(compared_scores.cpu(), candidates, gains)
            row.append(gains.mean().item())
        return loss, row

    def _evaluate_ranking(self, scores: torch.Tensor, candidates: list[int], gains: torch.Tensor) -> list[float]:
        candidate_scores = scores[candidates]
        has_variance = candidate_scores.max() > candidate_scores.min() and gains.max() > gains.min()
        correlation = float(spearmanr(candidate_scores, gains)[0]) if has_variance else 0.0
        top_k = self.args.eval_top_k or get_default_repeat_count(len(scores), 1)
        return [correlation, gains[rank_indices(candidate_scores)[:top_k]].mean().item()]

    def prediction_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], *_: object, **__: object
    ) -> tuple[Any, Any, Any]:
        with torch.no_grad():
            loss, rows = self.compute_loss(model, inputs, return_outputs=True)
        return loss, rows, rows[:, 0]

    def evaluate(self, eval_dataset: QuestionSource | SampleDataset | None = None, **kwargs: Any) -> dict[str, float]:
        if eval_dataset is not None and not isinstance(eval_dataset, SampleDataset):
            eval_dataset = SampleDataset(
                _load_valid_questions(eval_dataset, self.args.gain_method), self.labeler.cache
            )
        return super().evaluate(eval_dataset, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            for name in TRAIN_METRICS:
                if values := gather_object(self._unlogged_metrics.pop(name, [])):
                    logs[name] = sum(values) / len(values)
        self.failures.gather_failures()
        if self.failures.messages:
            logs["skipped_videos"] = len(self.failures.messages)
        super().log(logs, *args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        self.model.config.num_frames, self.model.config.repeat_unit = None, self.labeler.cache.repeat_unit
        self.comparison = None  # so that no checkpoint's card has the verdict of an earlier call
        output = super().train(resume_from_checkpoint, **kwargs)
        self.model.config.num_frames = self._get_max_frame_count()
        if not self.split.unseen_questions:  # otherwise the comparison logs them
            self.failures.log_failures()
        self.comparison = self._comparator.compare_scorer(self.model, self.split, self.args.eval_top_k, self.failures)
        if self.prints_comparison and self.is_world_process_zero():
            print(self._format_evaluation())
        return output

    def _format_evaluation(self) -> str:
        return f"{self.split.description}\n\n{self.comparison}" if self.comparison else ""

    def _get_max_frame_count(self) -> int:
        """Return the largest frame count of a training sample, which is below `num_frames` for short videos."""
        if max_count := max(gather_object([self.model.config.num_frames or 0])):
            return max_count
        # A run that resumes from its last step has processed no sample.
        samples = (self.train_dataset[index] for index in range(len(self.train_dataset)))
        prior = self.model.config.prior
        counts = (len(self.labeler.get_scorer_inputs(sample, prior)[0]) for sample in samples if not sample.error)
        return max(counts, default=self.args.num_frames)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Save only the config, the weights and the model card, so that the directory can be uploaded."""
        with write_directory_atomically(output_dir or self.args.output_dir) as staging_directory:
            self.model.save_pretrained(staging_directory, state_dict=state_dict)
            write_text(staging_directory / "README.md", self._render_card())

    def _render_card(self) -> str:
        config, args = self.model.config, self.args
        evaluations = [entry for entry in self.state.log_history if "eval_loss" in entry]
        settings = {
            "Backbone": config.base_model,
            "Encoder": config.encoder,
            "Text encoder": config.text_encoder,
            "Head": config.head,
            "Prior": f"{config.prior}, weight {config.prior_weight:g}",
            "Questions": len(self.train_dataset or ()),
            "Updates": self.state.global_step,
            "Batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "gain_method": self.labeler.cache.gain_method,
            "repeat_unit": self.labeler.cache.repeat_unit,
            **{name: getattr(args, name) for name in CARD_SETTINGS},
            **{f"eval_{name}": entry.get(f"eval_{name}") for entry in evaluations[-1:] for name in EVAL_METRICS},
        }
        parameter_count, evaluation = self.model.num_parameters(), self._format_evaluation()
        return render_model_card(
            config.base_model, args.hub_model_id, parameter_count, settings, self.card_notes, evaluation
        )

    def create_model_card(self, *_: object, **__: object) -> None:
        if self.is_world_process_zero():
            write_text(Path(self.args.output_dir) / "README.md", self._render_card())

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # The base method would add a pickle of the arguments to the repository.
        if self.args.hub_strategy != "end":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")

    def push_to_hub(self, commit_message: str = "Upload FrameRepeat scorer", token: Any = None, **kwargs: Any) -> Any:
        """Upload the config, the weights and the card to `args.hub_model_id`."""
        if not self.is_world_process_zero():
            return None
        api = HfApi(token=token or self.args.hub_token)
        name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        repo_id = api.create_repo(name, private=self.args.hub_private_repo, exist_ok=True).repo_id
        temporary_prefix = create_temporary_path(tempfile.gettempdir()).name
        with tempfile.TemporaryDirectory(prefix=temporary_prefix) as directory:
            self._save(directory)
            revision = kwargs.get("revision") or self.args.hub_revision
            return api.upload_folder(
                repo_id=repo_id, folder_path=directory, commit_message=commit_message, revision=revision
            )
