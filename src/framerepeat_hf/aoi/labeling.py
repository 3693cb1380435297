"""Computing the gains and features that are not cached, during training or ahead of it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched

import torch
from transformers import AutoProcessor, PreTrainedModel, ProcessorMixin

from ..answers.intervals import contains_time
from ..data.questions import Question, group_questions_by_video
from ..generation import CachedModelRunner
from ..generation.fingerprints import compute_model_fingerprint, hash_weights
from ..generation.loading import ModelReference, load_model, resolve_dtype
from ..plan import Plan
from ..runs.runner import DecodeFailureTracker, iterate_video_groups
from ..scoring.encoders import Encoder
from ..scoring.priors import encode_prior_texts
from ..strategies.conversation import build_query
from ..utils.caches import DiskCache, Tensors
from ..utils.storage import hash_values
from ..video import FileSource, is_url
from .arguments import GainSettings
from .format_1 import compute_format_1_model_key
from .gain_cache import GainCache
from .gains import ANNOTATED, GainRequest, measure_gains
from .samples import Sample, open_video_request, validate_training_questions

MODELS_NAMESPACE = "models"
# The questions of a batch share prefixes. An interrupted run loses at most one batch.
QUESTIONS_PER_BATCH = 16


def load_sample(cache: GainCache, question: Question) -> Sample:
    """Decode the question's video, and record the cache key of the decoded content."""
    source = None
    if isinstance(question.video, str) and is_url(question.video):
        source = FileSource(question.video)
        cache.url_hashes[question.video] = source.content_hash
    video_key = cache.get_video_key(question) if cache.disk else None
    plan = open_video_request(cache.processor, cache.settings, question, source).plan()
    return Sample(question, plan, video_key=video_key)


class GainLabeler:
    """Returns features and gains from the cache, and loads and runs the models only on a cache miss."""

    def __init__(
        self,
        backbone: PreTrainedModel | str | ModelReference,
        processor: ProcessorMixin | None,
        settings: GainSettings,
        encoder: Encoder,
        raise_write_errors: bool = False,
    ) -> None:
        if isinstance(backbone, str | os.PathLike):
            backbone = ModelReference(os.path.expanduser(backbone))
        self._model = backbone
        self.name = backbone.name if isinstance(backbone, ModelReference) else backbone.name_or_path
        self.processor = processor or AutoProcessor.from_pretrained(self.name)
        self.settings, self.encoder, self._raise_write_errors = settings, encoder, raise_write_errors
        self.disk = DiskCache(settings.cache_dir) if settings.cache_dir else None
        model_key = format_1_model_key = ""
        if self.disk and settings.gain_method != ANNOTATED:
            model_key, format_1_model_key = self._get_model_keys(self.disk)
        self.cache = GainCache(self.processor, settings, model_key, encoder.fingerprint, format_1_model_key)

    @cached_property
    def backbone(self) -> CachedModelRunner:
        model = self._model
        if isinstance(model, ModelReference):
            model = load_model(model.name, self.settings.backbone_dtype, model.device)
        return CachedModelRunner(model, self.processor, self.disk)

    def _compute_model_keys(self) -> list[str]:
        return [hash_weights(self.backbone.model), compute_format_1_model_key(self.backbone.model)]

    def _get_model_keys(self, disk: DiskCache) -> list[str]:
        """Return the weight hashes. They are cached by checkpoint, so that a complete cache never loads the VLM."""
        if not isinstance(self._model, ModelReference):
            return self._compute_model_keys()
        dtype = resolve_dtype(self.settings.backbone_dtype, self._model.device)
        checkpoint_key = hash_values(compute_model_fingerprint(self.name), dtype)
        if entry := disk.get_typed_entry(MODELS_NAMESPACE, checkpoint_key, hashes=torch.uint8):
            return [bytes(row).hex() for row in entry["hashes"].tolist()]
        model_keys = self._compute_model_keys()
        hashes = torch.tensor([list(bytes.fromhex(key)) for key in model_keys], dtype=torch.uint8)
        with disk.ignore_write_errors():
            disk.put(MODELS_NAMESPACE, checkpoint_key, {"hashes": hashes})
        return model_keys

    def _get_plan(self, sample: Sample) -> Plan:
        if sample.plan is None:
            vars(sample).update(vars(load_sample(self.cache, sample.question)))
        assert sample.plan is not None
        return sample.plan

    def _get_frame_entry(self, sample: Sample) -> Tensors:
        if (entry := self.cache.load_cached_features(sample.question)) is None:
            video = self._get_plan(sample).video
            timestamps = torch.tensor(video.timestamps, dtype=torch.float64)
            entry = {"features": self.encoder.encode_frames(video, self.disk), "timestamps": timestamps}
            self.cache.store_features(sample, entry)
        return entry

    def get_span_mask(self, sample: Sample) -> torch.Tensor:
        """Return whether each frame lies in one of the question's annotated spans."""
        timestamps = self._get_frame_entry(sample)["timestamps"].tolist()
        return torch.tensor([contains_time(sample.question.spans, time) for time in timestamps])

    def get_scorer_inputs(self, sample: Sample, prior: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the scorer's inputs: frame features, question token features and prior text features."""
        frame_features = self._get_frame_entry(sample)["features"]
        query = build_query(sample.question)
        token_features, _ = self.encoder.encode_text(query.text, self.disk)
        text_features = encode_prior_texts(lambda text: self.encoder.encode_text(text, self.disk)[1], query, prior)
        return frame_features, token_features, text_features

    def get_gains(self, samples: Sequence[Sample], frame_count: int, candidates: Sequence[int]) -> list[torch.Tensor]:
        """Return the gains of the frame indices `candidates` for each of `samples`, which share one video."""
        if (method := self.cache.gain_method) == ANNOTATED:
            return [self.get_span_mask(sample)[list(candidates)].float() for sample in samples]
        cached = (self.cache.load_cached_gains(sample.question) for sample in samples)
        all_gains = [torch.full((frame_count,), torch.nan) if gains is None else gains for gains in cached]
        requests = {}
        for index, (sample, gains) in enumerate(zip(samples, all_gains, strict=True)):
            if missing := [candidate for candidate in candidates if gains[candidate].isnan()]:
                requested = None if method == "gradient" else missing
                requests[index] = GainRequest.from_question(
                    self.backbone, self._get_plan(sample), sample.question, requested
                )
        if requests:
            measured = measure_gains(self.backbone, list(requests.values()), method, self.cache.repeat_unit)
            for (index, request), values in zip(requests.items(), measured, strict=True):
                all_gains[index][list(request.candidates)] = values
                self.cache.store_gains(samples[index], all_gains[index], self._raise_write_errors)
        return [gains[list(candidates)] for gains in all_gains]


def label_questions(
    backbone: PreTrainedModel | str | ModelReference,
    questions: Sequence[Question],
    settings: GainSettings,
    encoder: Encoder,
    prior: str = "question",
) -> DecodeFailureTracker:
    """Store every frame's gain, and the features that a scorer with `encoder` and `prior` needs, in the cache."""
    if not settings.cache_dir:
        raise ValueError(f"Labeling requires a cache directory to write to, got cache_dir={settings.cache_dir!r}.")
    validate_training_questions(questions, settings.gain_method)
    labeler = GainLabeler(backbone, None, settings, encoder, raise_write_errors=True)
    failures = DecodeFailureTracker(questions, settings.max_failure_rate)
    groups = {id(group[0]): group for group in group_questions_by_video(questions)}

    # A cache lookup hashes the video file, so it is part of the prefetch instead of running for all videos first.
    def load_pending_samples(first_question: Question) -> list[Sample]:
        pending = [question for question in groups[id(first_question)] if not labeler.cache.is_complete(question)]
        if not pending:
            return []
        sample = load_sample(labeler.cache, first_question)
        return [replace(sample, question=question) for question in pending]

    for _, samples in iterate_video_groups(questions, lambda _: False, load_pending_samples, failures, "Labeling"):
        for batch in batched(samples, QUESTIONS_PER_BATCH):
            frame_counts = [len(labeler.get_scorer_inputs(sample, prior)[0]) for sample in batch]
            labeler.get_gains(batch, frame_counts[0], range(frame_counts[0]))
    return failures
