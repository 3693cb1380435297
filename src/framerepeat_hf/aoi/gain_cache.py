"""The disk cache of gains and frame features, keyed by video content."""

import logging
from contextlib import nullcontext
from dataclasses import fields, replace

import torch
from transformers import ProcessorMixin

from ..data.questions import Question
from ..models import get_model_adapter
from ..models.base_processor import unwrap_processor
from ..utils.caches import DiskCache, Tensors
from ..utils.storage import hash_values
from ..video import READER_VERSION, is_url
from ..video.input_files import hash_content
from .arguments import GainSettings
from .format_1 import Format1Migration
from .gains import ANNOTATED, format_prompt_text, get_gain_group_size, resolve_gain_method, resolve_repeat_unit
from .samples import Sample

GAINS_NAMESPACE, FEATURES_NAMESPACE = "gains", "videos"
logger = logging.getLogger(__name__)


def _is_fully_measured(gains: torch.Tensor | None) -> bool:
    return gains is not None and not gains.isnan().any()


class GainCache:
    """Loads and stores a question's gains and features. It holds no model, so DataLoader workers can use it."""

    def __init__(
        self,
        processor: ProcessorMixin,
        settings: GainSettings,
        model_key: str,
        encoder_key: str,
        format_1_model_key: str | None = None,
    ) -> None:
        self.processor, self.encoder_key = unwrap_processor(processor), encoder_key
        self.settings = GainSettings(**{field.name: getattr(settings, field.name) for field in fields(GainSettings)})
        self.disk = DiskCache(settings.cache_dir) if settings.cache_dir else None
        self.url_hashes: dict[str, str] = {}  # The content hash of each URL's latest download.
        adapter = get_model_adapter(processor)
        self.gain_method = resolve_gain_method(adapter, settings.gain_method, settings.repeat_unit)
        self.repeat_unit = resolve_repeat_unit(self.gain_method, settings.repeat_unit)
        group_size = get_gain_group_size(adapter, self.gain_method, self.repeat_unit)
        method = processor.chat_template, self.gain_method, group_size
        self._sampling_key = hash_values(settings.num_frames, settings.max_pixels, adapter.preprocessing_config)
        self._method_key = hash_values(model_key, *method)
        format_1_method_key = hash_values(format_1_model_key or model_key, *method)
        self._migration = Format1Migration(self.processor, self.settings, format_1_method_key)
        self._exact_cache = None
        if settings.gain_method is None and self.gain_method != "exact":
            exact_settings = replace(self.settings, gain_method="exact")
            self._exact_cache = GainCache(processor, exact_settings, model_key, encoder_key, format_1_model_key)
            self._exact_cache.url_hashes = self.url_hashes

    def _get_content_hash(self, file: str) -> str:
        if not is_url(file):
            return hash_content(file, self.disk.directory if self.disk else None)
        if file not in self.url_hashes:
            self.url_hashes[file] = hash_content(file)
        return self.url_hashes[file]

    def _get_video_inputs(self, question: Question) -> list[object]:
        content_hashes = list(map(self._get_content_hash, question.files))
        inputs: list[object] = [self._sampling_key, content_hashes, question.video_start, question.video_end]
        return [*inputs, question.video_keys] if question.video_keys else inputs

    def get_video_key(self, question: Question) -> str:
        return hash_values(*self._get_video_inputs(question), READER_VERSION)

    def get_features_key(self, question: Question) -> str:
        return hash_values(self.get_video_key(question), self.encoder_key)

    def get_gains_key(self, question: Question) -> str:
        prompt = format_prompt_text(question)
        return hash_values(self.get_video_key(question), self._method_key, prompt, question.answer)

    def load_cached_features(self, question: Question) -> Tensors | None:
        """Return the frames' `features` and `timestamps`."""
        if not self.disk:
            return None
        dtypes = {"features": torch.float32, "timestamps": torch.float64}
        return self.disk.get_typed_entry(FEATURES_NAMESPACE, self.get_features_key(question), **dtypes)

    def load_cached_gains(self, question: Question) -> torch.Tensor | None:
        """Return one gain per frame, with NaN for unmeasured frames.

        If no method is set, complete exact gains take precedence, so that they need not be measured again.
        """
        if not self.disk:
            return None
        exact_gains = self._exact_cache.load_cached_gains(question) if self._exact_cache else None
        if _is_fully_measured(exact_gains):
            return exact_gains
        key = self.get_gains_key(question)
        if entry := self.disk.get_typed_entry(GAINS_NAMESPACE, key, gains=torch.float32):
            return entry["gains"]
        video_inputs = self._get_video_inputs(question)
        return self._migration.migrate_gains(self.disk, question, video_inputs, format_prompt_text(question), key)

    def is_complete(self, question: Question) -> bool:
        if self.gain_method != ANNOTATED and not _is_fully_measured(self.load_cached_gains(question)):
            return False
        return self.load_cached_features(question) is not None

    def _has_unchanged_video(self, sample: Sample) -> bool:
        is_unchanged = sample.video_key in (None, self.get_video_key(sample.question))
        if not is_unchanged:
            name = sample.question.origin or sample.question.id
            logger.warning("The video of question %s changed after decoding, so its results are not cached.", name)
        return is_unchanged

    def store_features(self, sample: Sample, entry: Tensors) -> None:
        if self.disk and self._has_unchanged_video(sample):
            with self.disk.ignore_write_errors():
                self.disk.put(FEATURES_NAMESPACE, self.get_features_key(sample.question), entry)

    def store_gains(self, sample: Sample, gains: torch.Tensor, raise_write_errors: bool) -> None:
        if self.disk and self._has_unchanged_video(sample):
            key = self.get_gains_key(sample.question)
            with nullcontext() if raise_write_errors else self.disk.ignore_write_errors(), self.disk.get_lock():
                # Another process may have stored the gains of other frames in the meantime.
                if entry := self.disk.get_typed_entry(GAINS_NAMESPACE, key, gains=torch.float32):
                    gains = torch.where(entry["gains"].isnan(), gains, entry["gains"])
                self.disk.put(GAINS_NAMESPACE, key, {"gains": gains})
