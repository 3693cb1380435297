"""Training samples: a question and its uniformly sampled frames."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import ProcessorMixin

from ..data.questions import Question, validate_questions
from ..models import get_model_adapter
from ..models.base_processor import unwrap_processor
from ..plan import Plan
from ..strategies import VideoRequest
from ..strategies.request import get_sampling_config
from .arguments import GainSettings
from .gains import ANNOTATED


@dataclass
class Sample:
    question: Question
    plan: Plan | None = None  # None if all results are cached, or if decoding failed with `error`.
    error: str | None = None
    video_key: str | None = None  # The video's cache key at the time when `plan` was decoded.


def validate_training_questions(questions: Sequence[Question], gain_method: str | None = None) -> None:
    for question in questions:
        if gain_method == ANNOTATED and not question.spans:
            raise ValueError(f"{question.origin or question.id}: 'span' is required with gain_method={ANNOTATED!r}.")
        if gain_method != ANNOTATED and question.answer is None:
            raise ValueError(f"{question.origin or question.id}: 'answer' is required; 'span' alone is not enough.")
    validate_questions(questions)


def open_video_request(
    processor: ProcessorMixin, settings: GainSettings, question: Question, source: object = None
) -> VideoRequest:
    """Return the request for the uniformly sampled frames of `question.video`, which may be open as `source`."""
    config = get_sampling_config(question, nframes=settings.num_frames, max_pixels=settings.max_pixels)
    adapter = get_model_adapter(unwrap_processor(processor))
    return VideoRequest.from_video(adapter, question.video if source is None else source, config)
