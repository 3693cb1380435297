"""Classify a query with a small head on the text features that the default scorer computes."""

from enum import StrEnum
from functools import cache

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, normalize

from ..query.parser import Query
from ..utils.caches import Tensors
from .base import ScorerConfig
from .encoder_backends import SIGLIP_ENCODER
from .modeling import CLASSIFIER_FILE
from .registry import PRETRAINED_DIRECTORY
from .similarity import SiglipScorer

WEIGHTS_PATH = PRETRAINED_DIRECTORY / CLASSIFIER_FILE
# The encoder's cost is linear in the text's length, so a longer question is truncated in the middle.
MAX_QUESTION_CHARACTERS = 1000


class QueryType(StrEnum):
    """What a query needs from the video. The members are in the order of the head's logits."""

    MOMENT = "moment"  # it names something to search for, such as an event, a time, a count or a cause
    ORDER = "order"  # it asks for the order of several events
    WHOLE_VIDEO = "whole-video"  # it concerns all of the content or what is absent, or names nothing to search for


def classify_query(query: Query, config: ScorerConfig | None = None, weights: Tensors | None = None) -> QueryType:
    """Return the type of `query`. `config` selects the encoder instance, whose feature cache the scorer shares.

    `weights` defaults to the bundled head.

    Raises:
        OSError: if SigLIP 2 cannot be loaded.
    """
    if not query.question.strip():
        return QueryType.MOMENT if query.options else QueryType.WHOLE_VIDEO
    scorer = SiglipScorer(SIGLIP_ENCODER, config or ScorerConfig())
    return classify_features(weights or load_weights(), *scorer.encode_text(get_encoder_input(query)))


def get_encoder_input(query: Query) -> str:
    """Return the lower-cased question, which is also the text that the default scorer encodes."""
    question, half_length = query.question, MAX_QUESTION_CHARACTERS // 2
    if len(question) > MAX_QUESTION_CHARACTERS:
        question = f"{question[:half_length]} {question[-half_length:]}"
    return question.lower()


@cache
def load_weights() -> Tensors:
    return load_file(WEIGHTS_PATH)


def build_network_inputs(token_features: torch.Tensor, pooled_feature: torch.Tensor) -> Tensors:
    """Return the input of each of the head's two networks, with shape `(length, 768)`."""
    # Token features retain single words such as "not". The pooled feature transfers better between languages.
    return {"tokens": token_features, "pooled": normalize(pooled_feature[None])}


def classify_features(weights: Tensors, token_features: torch.Tensor, pooled_feature: torch.Tensor) -> QueryType:
    """Apply the head to one text's fp32 CPU features, with shapes `(num_tokens, 768)` and `(768,)`."""
    # A caller's autocast must not change the result.
    with torch.autocast("cpu", enabled=False):
        inputs = build_network_inputs(token_features, pooled_feature)
        logits = torch.stack([_compute_logits(weights, name, features) for name, features in inputs.items()])
    return list(QueryType)[int(logits.sum(0).argmax())]


def _compute_logits(weights: Tensors, network_name: str, features: torch.Tensor) -> torch.Tensor:
    def apply_layer(layer_name: str, inputs: torch.Tensor) -> torch.Tensor:
        prefix = f"{network_name}.{layer_name}"
        return linear(inputs, weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])

    activations = apply_layer("hidden", normalize(apply_layer("whitening", features)))
    return apply_layer("output", activations.amax(0).relu())
