"""Training-free scorers that use a frozen encoder's similarity between each frame and the question."""

from dataclasses import dataclass, field, replace

import torch

from ..query.parser import Query
from .base import BaseScorer, Frames, ScorerConfig
from .candidates import CandidateFrames
from .encoder_backends import CLIP_ENCODER, SIGLIP_ENCODER, get_encoder
from .encoders import Encoder
from .priors import SIGLIP_TEMPERATURE, compute_moment_prior, encode_prior_texts


class EncoderScorer(BaseScorer):
    """Base class of scorers that use an `Encoder`."""

    scorer_config: ScorerConfig

    @property
    def encoder(self) -> Encoder:
        raise NotImplementedError

    @property
    def supports_drafts(self) -> bool:
        # The shortlist's margin is in calibrated logits.
        return self.score_temperature is not None and self.encoder.draft_encoder is not None

    def supports_language(self, query: Query) -> bool:
        return self.encoder.supports_language(" ".join([query.question, *query.options]))

    def encode_frames(self, frames: Frames) -> torch.Tensor:
        encoder, disk = self.encoder, self.scorer_config.disk
        if not isinstance(frames, CandidateFrames) or frames.shortlist is None or encoder.draft_encoder is None:
            return encoder.encode_frames(frames, disk)
        features = encoder.draft_encoder.encode_frames(frames, disk)
        if rows := [row for row, frame_index in enumerate(frames.frame_indices) if frame_index in frames.shortlist]:
            shortlisted = replace(frames, frame_indices=[frames.frame_indices[row] for row in rows])
            features[rows] = encoder.encode_frames(shortlisted, disk)
        return features

    def encode_prior_texts(self, question: str | Query, prior: str) -> torch.Tensor:
        return encode_prior_texts(lambda text: self.encode_text(text)[1], question, prior)

    def encode_text(self, text: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self.encoder.encode_text(text, self.scorer_config.disk if self.scorer_config.caches_texts else None)


@dataclass
class ClipScorer(EncoderScorer):
    """The cosine similarity of each frame and the whole question: the paper's CLIP-K, in fp32."""

    name: str = CLIP_ENCODER
    scorer_config: ScorerConfig = field(default_factory=ScorerConfig)

    @property
    def encoder(self) -> Encoder:
        return get_encoder(self.name, None, self.scorer_config)

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        return torch.cosine_similarity(self.encode_frames(frames), self.encode_prior_texts(question, "question"))


@dataclass
class SiglipScorer(EncoderScorer):
    """The default scorer's prior: SigLIP 2 against the question with each option, at the device's fastest dtype."""

    name: str = SIGLIP_ENCODER
    scorer_config: ScorerConfig = field(default_factory=ScorerConfig)

    @property
    def encoder(self) -> Encoder:
        return get_encoder(self.name, None, self.scorer_config, dtype="auto")

    @property
    def score_temperature(self) -> float | None:
        return SIGLIP_TEMPERATURE if self.name == SIGLIP_ENCODER else None

    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        return compute_moment_prior(self.encode_frames(frames), self.encode_prior_texts(question, "moment"))
