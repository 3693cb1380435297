"""Similarity priors: scores from frame features and text features, without training."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import normalize

from ..query.content_words import extract_content_words
from ..query.parser import Query, ensure_query, get_query_text

PRIORS = ("question", "options", "moment")
SIGLIP_TEMPERATURE = 0.008  # the difference in SigLIP 2's cosine similarity that equals one logit
# The text that describes the event is mixed in at this weight, so that a wrong option alone cannot select a frame.
DESCRIPTION_WEIGHT = 0.5
OPTION_MEAN_DIVISOR = 3  # if only the options describe the event, what they have in common is discounted


def encode_prior_texts(encode: Callable[[str], torch.Tensor], question: str | Query, prior: str) -> torch.Tensor:
    """Return the text features (P, d) that `prior` compares frames with. `encode` returns one text's feature."""
    query = ensure_query(question)
    option_texts = [f"{query.question} {option}" for option in query.options]
    if prior != "moment":
        texts = option_texts if prior == "options" and option_texts else [get_query_text(question)]
        return torch.stack([encode(text) for text in texts])

    def encode_normalized(texts: Sequence[str]) -> torch.Tensor:
        # SigLIP 2 was trained on lowercase text.
        return normalize(torch.stack([encode(text.lower()) for text in texts]), dim=-1)

    if not option_texts:
        return encode_normalized([query.question])
    has_content_words = bool(extract_content_words(query.question))
    descriptions = [query.question] if has_content_words else query.options
    features = (1 - DESCRIPTION_WEIGHT) * encode_normalized(option_texts)
    features = features + DESCRIPTION_WEIGHT * encode_normalized(descriptions)
    return features if has_content_words else features - features.mean(0) / OPTION_MEAN_DIVISOR


def compute_options_prior(frames: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Return each frame's maximum cosine plus its margin over the mean. For one text, that is the cosine."""
    cosines = normalize(frames, dim=-1) @ normalize(torch.atleast_2d(texts).to(frames), dim=-1).T
    return 2 * cosines.amax(1) - cosines.mean(1)


def compute_moment_prior(frames: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Return each frame's maximum similarity to the rows of `texts`, from `encode_prior_texts`."""
    return (normalize(frames, dim=-1) @ torch.atleast_2d(texts).to(frames).T).amax(1)
