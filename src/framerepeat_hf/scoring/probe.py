"""A training-free scorer that queries a small VLM with each frame separately."""

import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched

import torch

from ..generation import CachedModelRunner
from ..generation.loading import load_model
from ..plan import Plan
from ..query.option_lists import LETTERS
from ..query.parser import Query, ensure_query
from ..query.prompts import format_question_prompt
from ..utils.runtime import resolve_device
from ..video import Video
from .base import BaseScorer, Frames, ScorerConfig, iterate_chunks

DEFAULT_PROBE_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FRAMES_PER_BATCH = 16
MAX_DESCRIPTION_TOKENS = 32
# Tuned on the needle suite's training photos.
ANSWER_WEIGHT, PRIOR_DISCOUNT, RELEVANCE_WEIGHT = 3.0, 0.5, 2.0
DESCRIPTION_QUESTION = "What is visible in this frame?"
RELEVANCE_QUESTION = 'Does this image show what is needed to answer the question "{}" Answer yes or no.'


@dataclass
class ProbeScorer(BaseScorer):
    """Score each frame by its evidence for the likeliest option, or by its relevance to an open question.

    Args:
        model: the name of a supported VLM, which loads at first use, or a `CachedModelRunner` to share.
    """

    model: str | CachedModelRunner = DEFAULT_PROBE_MODEL
    scorer_config: ScorerConfig = field(default_factory=ScorerConfig)

    def __post_init__(self) -> None:
        self.model = os.path.expanduser(self.model) if isinstance(self.model, str) else self.model
        self._runners: dict[torch.device, CachedModelRunner] = {}
        self._lock = threading.Lock()

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.model.name_or_path

    def __reduce__(self) -> tuple[type, tuple[str, ScorerConfig]]:
        return type(self), (self.model_name, self.scorer_config)

    @property
    def backbone(self) -> CachedModelRunner:
        if isinstance(self.model, CachedModelRunner):
            return self.model
        from transformers import AutoProcessor

        config = self.scorer_config
        device = resolve_device(config.device)
        with self._lock, torch.inference_mode(False):
            if device not in self._runners:
                model = load_model(self.model, config.dtype or "auto", {"": device}, **config.hub_kwargs)
                processor = AutoProcessor.from_pretrained(self.model, trust_remote_code=False, **config.hub_kwargs)
                self._runners[device] = CachedModelRunner(model, processor, config.disk)
            return self._runners[device]

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        query = ensure_query(question)
        score_batch = self._score_options if query.options else self._score_relevance
        rows_by_digest: dict[str, torch.Tensor] = {}
        digests: list[str] = []
        for video in iterate_chunks(frames):
            chunk_digests = list(video.digests)
            digests += chunk_digests
            new_indices = {digest: index for index, digest in enumerate(chunk_digests) if digest not in rows_by_digest}
            for batch in batched(new_indices, FRAMES_PER_BATCH):
                plans = [_build_single_frame_plan(video, new_indices[digest]) for digest in batch]
                rows_by_digest.update(zip(batch, score_batch(plans, query), strict=True))
        rows = torch.stack([rows_by_digest[digest] for digest in digests])
        return _compute_evidence(*rows.unbind(1)) if query.options else rows

    def _score_choices(self, plans: list[Plan], text: str, choices: Sequence[str], has_options: bool) -> torch.Tensor:
        """Return log-probabilities (plans, choices), normalized over `choices`."""
        builder = self.backbone.prompt_builder
        prefix, tokens = builder.encode_answer_alternatives(choices)
        prompt = builder.build_question_prompt(plans[0], text, has_options) + prefix
        return self.backbone.compute_log_probs_per_plan(prompt, plans, [[token] for token in tokens]).log_softmax(-1)

    def _score_descriptions(self, plans: list[Plan], texts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the log-probabilities (plans, texts) of `texts` as frame descriptions, and their token counts."""
        builder = self.backbone.prompt_builder
        tokens = [builder.encode_answer(text)[:MAX_DESCRIPTION_TOKENS] or [builder.end_of_turn_id] for text in texts]
        prompt = builder.build_question_prompt(plans[0], DESCRIPTION_QUESTION, True)
        return self.backbone.compute_log_probs_per_plan(prompt, plans, tokens), torch.tensor([*map(len, tokens)])

    def _score_relevance(self, plans: list[Plan], query: Query) -> torch.Tensor:
        yes, no = self._score_choices(plans, RELEVANCE_QUESTION.format(query.question), ("Yes", "No"), False).T
        # A small model judges relevance poorly, but a question's tokens are likelier if their subject is visible.
        return self._score_descriptions(plans, [query.question])[0][:, 0] + RELEVANCE_WEIGHT * (yes - no)

    def _score_options(self, plans: list[Plan], query: Query) -> torch.Tensor:
        """Return the two inputs of `_compute_evidence`, with shape (plans, 2, options)."""
        prompt = format_question_prompt(query.question, query.options)
        answers = self._score_choices(plans, prompt, LETTERS[: len(query.options)], has_options=True)
        descriptions, lengths = self._score_descriptions(plans, query.options)
        return torch.stack([answers, descriptions / lengths], dim=1)


def _compute_evidence(answers: torch.Tensor, descriptions: torch.Tensor) -> torch.Tensor:
    """Return each frame's evidence for the option that has the strongest evidence in any frame.

    Args:
        answers: (frames, options), the log-probability of each option's letter.
        descriptions: (frames, options), the mean token log-probability of its text as a frame description. Unlike
            `answers`, it is not normalized, so it is low for all options if none is visible.
    """
    log_ratios = answers - answers.logsumexp(0) + math.log(len(answers))
    evidence = ANSWER_WEIGHT * log_ratios + descriptions - PRIOR_DISCOUNT * descriptions.mean(0)
    # Frames that support different options would cancel each other out when both are repeated.
    return evidence @ evidence.amax(0).softmax(0)


def _build_single_frame_plan(video: Video, frame_index: int) -> Plan:
    """Return a plan of one frame at timestamp 0, so that its score depends on its content only."""
    frames = video.frames[frame_index : frame_index + 1]
    return Plan.from_video(Video(frames, [0], [0.0], 1.0, 1, 1.0, video.from_images))
