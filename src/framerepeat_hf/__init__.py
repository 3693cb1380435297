"""Repeat the frames that matter: FrameRepeat and REVISOR for transformers video models."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Maps each export to its module. Exports load on first use, so the CLI starts quickly and extras stay optional.
_EXPORTS = {
    "Video": "video",
    "VideoError": "video",
    "read_video": "video",
    "process_vision_info": "processing.vision_info",
    "Question": "data.questions",
    "load_questions": "data.loading",
    "parse_answer": "answers.parser",
    "build_needle_suite": "evaluation.needle_suite",
    "FrameRepeatConfig": "scoring.modeling",
    "FrameRepeatScorer": "scoring.modeling",
    "Plan": "plan",
    "Strategy": "strategies",
    "FrameRepeatProcessor": "processing",
    "emphasize": "emphasis",
    "DataCollatorForVideoChat": "finetuning.collator",
    "repeat_gains": "aoi.gains",
    "aoi_loss": "aoi.loss",
    "FrameRepeatTrainer": "aoi.trainer",
    "FrameRepeatTrainingArguments": "aoi.arguments",
    "Revisor": "revisor.inference",
    "RevisorSettings": "revisor.settings",
    "RevisorConfig": "revisor.config",
    "RevisorTrainer": "revisor.trainer",
    "VideoSession": "session",
    "answer_questions": "evaluation.batch_answers",
    "search_videos": "search",
    "evaluate": "evaluation.run",
    "to_vllm_input": "integrations.vllm",
    "to_openai_request": "integrations.vllm",
}

if TYPE_CHECKING:
    from .answers.parser import parse_answer as parse_answer
    from .aoi.arguments import FrameRepeatTrainingArguments as FrameRepeatTrainingArguments
    from .aoi.gains import repeat_gains as repeat_gains
    from .aoi.loss import aoi_loss as aoi_loss
    from .aoi.trainer import FrameRepeatTrainer as FrameRepeatTrainer
    from .data.loading import load_questions as load_questions
    from .data.questions import Question as Question
    from .emphasis import emphasize as emphasize
    from .evaluation.batch_answers import answer_questions as answer_questions
    from .evaluation.needle_suite import build_needle_suite as build_needle_suite
    from .evaluation.run import evaluate as evaluate
    from .finetuning.collator import DataCollatorForVideoChat as DataCollatorForVideoChat
    from .integrations.vllm import to_openai_request as to_openai_request
    from .integrations.vllm import to_vllm_input as to_vllm_input
    from .plan import Plan as Plan
    from .processing import FrameRepeatProcessor as FrameRepeatProcessor
    from .processing.vision_info import process_vision_info as process_vision_info
    from .revisor.config import RevisorConfig as RevisorConfig
    from .revisor.inference import Revisor as Revisor
    from .revisor.settings import RevisorSettings as RevisorSettings
    from .revisor.trainer import RevisorTrainer as RevisorTrainer
    from .scoring.modeling import FrameRepeatConfig as FrameRepeatConfig
    from .scoring.modeling import FrameRepeatScorer as FrameRepeatScorer
    from .search import search_videos as search_videos
    from .session import VideoSession as VideoSession
    from .strategies import Strategy as Strategy
    from .video import Video as Video
    from .video import VideoError as VideoError
    from .video import read_video as read_video
else:
    # Hidden from type checkers, which cannot evaluate it. `import *` omits the exports that require an extra.
    __all__ = sorted(_EXPORTS.keys() - {"RevisorConfig", "RevisorTrainer"})

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if "transformers" in sys.modules:
    import_module(f"{__name__}.scoring.modeling")  # registers the scorer with the Auto classes
