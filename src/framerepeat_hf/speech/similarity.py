"""The semantic similarity of cues to a text, by a sentence encoder."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch.nn.functional import max_pool1d, normalize, pad
from transformers import AutoModel, AutoTokenizer

from ..data.timed_text import Cue
from ..scoring import ScorerConfig
from ..utils.caches import DiskCache, FeatureCache, Tensors
from ..utils.progress import iterate_batches
from ..utils.storage import hash_values
from .pretrained import LazyModel

logger = logging.getLogger(__name__)

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TEXT_TOKENS, BATCH_SIZE = 256, 32
MIN_MEDIAN_CUES = 9  # A shorter transcript can have a single topic, so it is padded with zero scores.
NAMESPACE = "cues"

_cache = FeatureCache(128 * 2**20)
# Hashes of the arguments with which the encoder failed to load. Without a network, each retry is slow.
_failed_loads: set[str] = set()


class SentenceEncoder(LazyModel):
    auto_class, preprocessor_class = AutoModel, AutoTokenizer

    def encode_texts(self, texts: Sequence[str], disk: DiskCache | None = None) -> torch.Tensor:
        """Return unit vectors with shape `(len(texts), width)`. The whole sequence is one cache entry."""

        def compute_entry(_: list[int]) -> list[Tensors]:
            batches = iterate_batches(texts, BATCH_SIZE, "Encoding subtitles", "text")
            return [{"features": torch.cat([self._encode_batch(batch) for batch in batches])}]

        (entry,) = _cache.get_or_compute([hash_values(self.fingerprint, texts)], compute_entry, 1, disk, NAMESPACE)
        return entry["features"]

    def _encode_batch(self, texts: list[str]) -> torch.Tensor:
        with self.run_inference():
            inputs = self.preprocessor(
                texts, padding=True, truncation=True, max_length=MAX_TEXT_TOKENS, return_tensors="pt"
            ).to(self.device)
            return normalize((self.model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)).cpu()


def score_cues(text: str, cues: Sequence[Cue], config: ScorerConfig | None) -> torch.Tensor:
    """Return each cue's cosine similarity to `text` above the median. All are 0 if the encoder cannot be loaded."""
    config = config or ScorerConfig()
    load_key = hash_values(SENTENCE_ENCODER, config.hub_kwargs)
    if not text or not cues or load_key in _failed_loads:
        return torch.zeros(len(cues))
    texts = [cue.text for cue in cues]
    try:
        encoder = SentenceEncoder.get_shared(SENTENCE_ENCODER, config)
        features = encoder.encode_texts([*texts, *map(" ".join, pairwise(texts))], config.disk)
        cosines = (features * encoder.encode_texts([text])).sum(1)
    except OSError as error:
        _failed_loads.add(load_key)
        logger.warning("Subtitles match only when quoted, since %s is unavailable: %s", SENTENCE_ENCODER, error)
        return torch.zeros(len(cues))
    scores, pair_scores = cosines[: len(cues)], cosines[len(cues) :]
    if len(pair_scores):
        # A cue is often part of a sentence, so it is averaged with the better of its two pairs.
        scores = (scores + max_pool1d(pair_scores[None], 2, stride=1, padding=1)[0]) / 2
    # The median removes what all cues share with `text`, such as a language.
    padded_scores = pad(scores, (0, max(0, MIN_MEDIAN_CUES - len(cues))))
    return scores - padded_scores.median().clamp(min=0)
