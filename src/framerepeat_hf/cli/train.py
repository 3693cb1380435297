"""The `filter`, `label`, `train` and `train-revisor` commands."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ..utils.runtime import get_distributed_state, resolve_device
from .common import get_cache_dir, get_dataclass_flags, get_provided_flags, read_questions
from .output_paths import TRAINING_PLOT_NAME, save_plot
from .training_run import TrainingRun

if TYPE_CHECKING:
    from ..scoring import FrameRepeatScorer

ARCHITECTURE_FLAGS = ("encoder", "text_encoder", "prior", "head")


def _get_gain_kwargs(args: Namespace) -> dict[str, Any]:
    from ..aoi.arguments import GainSettings

    return {"backbone_dtype": args.dtype, **get_dataclass_flags(args, GainSettings), "cache_dir": get_cache_dir(args)}


def _load_initial_scorer(args: Namespace) -> "FrameRepeatScorer":
    """Return `--scorer`, or a new scorer if an architecture flag is set, or else the default scorer."""
    from ..aoi.initialization import build_scorer, load_trainable_scorer
    from ..scoring import ScorerConfig

    architecture, scorer_config = get_provided_flags(args, ARCHITECTURE_FLAGS), ScorerConfig(device=args.device)
    if architecture and not args.scorer:
        return build_scorer(scorer_config, **architecture, **get_provided_flags(args, ["encoder_dtype"]))
    scorer = load_trainable_scorer(args.scorer, scorer_config)
    for name, value in architecture.items():
        if value != (stored_value := getattr(scorer.config, name)):
            flag = f"--{name.replace('_', '-')} {value}"
            raise ValueError(f"Cannot combine {flag} with --scorer {args.scorer}, which has {name}={stored_value!r}.")
    scorer.config.encoder_dtype = args.encoder_dtype or scorer.config.encoder_dtype
    return scorer


def run_filter_command(args: Namespace) -> None:
    questions = read_questions(args, args.questions, args.limit)
    from ..aoi.arguments import GainSettings
    from ..aoi.filtering import filter_questions

    flags = get_provided_flags(args, ("num_samples", "temperature", "seed", "device", "overwrite"))
    kept = filter_questions(args.model, questions, args.output, GainSettings(**_get_gain_kwargs(args)), **flags)
    get_distributed_state().print(f"Kept {len(kept)} of {len(questions)} questions in {args.output}")


def run_label_command(args: Namespace) -> None:
    questions = read_questions(args, args.questions, args.limit)
    from ..aoi.arguments import GainSettings
    from ..aoi.labeling import label_questions
    from ..generation.loading import ModelReference

    scorer, settings = _load_initial_scorer(args), GainSettings(**_get_gain_kwargs(args))
    model = ModelReference(args.model, args.device)
    failures = label_questions(model, questions, settings, scorer.encoder, prior=scorer.config.prior)
    get_distributed_state().print(f"The gains are in {settings.cache_dir}. Videos skipped: {len(failures.messages)}")


def run_train_command(args: Namespace) -> None:
    questions = read_questions(args, args.questions, args.limit)
    eval_questions = read_questions(args, args.eval_questions) if args.eval_questions else None
    run = TrainingRun(args, questions)
    plot_path = run.checkpoint_dir / TRAINING_PLOT_NAME
    args.output_manager.reserve_path(plot_path)
    from transformers import set_seed

    from ..aoi.arguments import FrameRepeatTrainingArguments
    from ..aoi.holdout import split_dataset
    from ..aoi.trainer import FrameRepeatTrainer
    from ..evaluation.history import format_quality_table
    from ..evaluation.plots import plot_training
    from ..evaluation.scorer_identity import get_encoder_identity
    from ..generation.fingerprints import compute_model_fingerprint
    from ..generation.loading import ModelReference

    # A run with few updates would otherwise log no loss.
    presets = _get_gain_kwargs(args) | {"logging_first_step": True}
    training_args = run.build_arguments(FrameRepeatTrainingArguments, presets)
    split = split_dataset(questions, eval_questions or [], training_args.holdout_fraction)
    set_seed(training_args.seed)
    scorer = _load_initial_scorer(args)
    identity = {
        "scorer": compute_model_fingerprint(scorer) if scorer.name_or_path else None,
        "prior": scorer.config.prior,
        "head": scorer.config.head,
        # --eval-questions disables the holdout, which changes the training set.
        "held_out_questions": len(questions) - len(split.train_questions),
    }
    run.start_or_resume(identity | get_encoder_identity(scorer.encoder), {"evaluation": split.description})
    trainer = FrameRepeatTrainer(
        scorer,
        training_args,
        backbone=ModelReference(args.model, args.device),
        train_dataset=questions,
        eval_dataset=eval_questions,
        card_notes=args.card_notes,
    )
    trainer.prints_comparison = False  # it is printed last
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint or True)
    metrics = trainer.evaluate()
    run.save_model(trainer)
    trainer.save_state()
    if trainer.is_world_process_zero():
        save_plot(args, plot_training(run.checkpoint_dir), plot_path)
        print(f"{split.description}\n\n{format_quality_table(metrics)}\n\n{trainer.comparison}\n")
        print(f"The scorer is in {run.output_dir}. To publish it: hf upload YOU/NAME {run.output_dir}")


def run_train_revisor_command(args: Namespace) -> None:
    questions = read_questions(args, args.questions, args.limit)
    eval_questions = read_questions(args, args.eval_questions) if args.eval_questions else None
    run = TrainingRun(args, questions)
    if args.device and resolve_device(args.device).index:
        raise ValueError(f"train-revisor requires GPU index 0, got --device {args.device}. Set CUDA_VISIBLE_DEVICES.")
    from ..generation.loading import resolve_dtype
    from ..revisor.config import RevisorConfig
    from ..revisor.trainer import RevisorTrainer, language_lora

    # Updates at a learning rate of 1e-6 are lost to rounding in bf16, so full fine-tuning uses fp32.
    dtype = "float32" if args.dtype == "auto" and not args.lora_rank else resolve_dtype(args.dtype, args.device)
    presets = get_dataclass_flags(args, RevisorConfig) | {"model_init_kwargs": {"dtype": dtype}}
    training_args = run.build_arguments(RevisorConfig, presets)
    run.start_or_resume({"lora_rank": args.lora_rank})
    peft_config = language_lora(args.lora_rank) if args.lora_rank else None
    trainer = RevisorTrainer(args.model, training_args, questions, eval_questions, peft_config=peft_config)
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint or True)
    if eval_questions:
        trainer.evaluate()
    run.save_model(trainer)
    trainer.accelerator.print(f"The model is in {run.output_dir}")
