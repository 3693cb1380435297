"""Migration of gains that were cached in format 1."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, ProcessorMixin

from ..data.questions import Question
from ..generation.fingerprints import hash_weight_samples
from ..models.qwen import Qwen2VLAdapter
from ..strategies.request import get_sampling_config
from ..utils.caches import DiskCache
from ..utils.storage import hash_values
from .arguments import GainSettings
from .samples import open_video_request


def compute_format_1_model_key(model: PreTrainedModel) -> str:
    """Hash samples of the weights. This misses some changes, so no new entry is stored under it."""
    return hash_weight_samples(model, model.named_parameters())


class Format1Migration:
    def __init__(self, processor: ProcessorMixin, settings: GainSettings, method_key: str) -> None:
        self._processor, self._settings, self._method_key = processor, settings, method_key
        self._is_compatible: dict[str, bool] = {}

    def migrate_gains(
        self, disk: DiskCache, question: Question, video_inputs: Sequence[object], prompt: str, new_key: str
    ) -> torch.Tensor | None:
        """Return the format 1 gains of `question` if its frames are unchanged, and copy them to `new_key`."""
        video_key = hash_values(*video_inputs)
        old_key = hash_values(video_key, self._method_key, prompt, question.answer)
        if not (entry := disk.get_typed_entry("gains", old_key, gains=torch.float32)):
            return None
        if video_key not in self._is_compatible:
            self._is_compatible[video_key] = self._has_unchanged_frames(question)
        if not self._is_compatible[video_key]:
            return None
        if isinstance(question.video, str):
            # The check decodes the file. With the copy, later runs skip it.
            with disk.ignore_write_errors(), disk.get_lock():
                if not disk.get("gains", new_key):
                    disk.put("gains", new_key, entry)
        return entry["gains"]

    def _has_unchanged_frames(self, question: Question) -> bool:
        settings = self._settings
        request = open_video_request(self._processor, settings, question)
        old_size = request.size
        if settings.max_pixels and isinstance(request.adapter, Qwen2VLAdapter):
            # Format 1 ignored the processor's size limit if `max_pixels` was set.
            config = get_sampling_config(question, nframes=settings.num_frames, max_pixels=settings.max_pixels)
            old_size = config.get_frame_size(request.budget, request.source.size, request.adapter.factor)
        if isinstance(question.video, str) and request.source.is_format_1_compatible:
            _ = request.video  # Some corruption is detected only by decoding.
        return old_size == request.size and request.source.is_format_1_compatible
