"""The trainable scorer: equations 1-6 of FrameRepeat."""

import copy
import os
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.utils import cached_file

from ..generation.loading import require_weights
from ..query.parser import Query, get_query_text
from ..utils.caches import Tensors
from ..utils.path_aliases import encode_path_alias, resolve_path_alias, validate_alias_is_resolved
from ..utils.storage import FORMAT_VERSION, validate_format_version, write_directory_atomically
from .base import Frames, ScorerConfig
from .encoder_backends import CLIP_ENCODER, SIGLIP_ENCODER, get_encoder, remove_code_settings
from .encoders import Encoder
from .priors import PRIORS, SIGLIP_TEMPERATURE, compute_moment_prior, compute_options_prior
from .similarity import EncoderScorer

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "token", "proxies")
CLASSIFIER_FILE = "query_classifier.safetensors"
# Adam's step size is equal for all parameters. This makes a step as small relative to a unit vector as to a scale.
SHIFT_SCALE = 0.03


class FrameRepeatConfig(PreTrainedConfig):
    """The scorer's architecture, and the names of its encoder and base model.

    Args:
        hidden_size: the width of the encoder's features.
        num_attention_heads: heads of the cross-attention.
        prior_weight: the weight of the similarity prior (lambda). By default 5, or 0 with a separate
            `text_encoder`, whose features are not comparable with the frames'.
        prior: what the prior compares frames with: the whole "question" as in the paper, each of its "options",
            or "moment" for the scores of `SiglipScorer`.
        encoder_dtype: the encoder's dtype, or "auto" for the device's fastest.
        encoder: `open_clip:ARCHITECTURE/WEIGHTS`, or a transformers model. It is never stored with the scorer.
        text_encoder: a transformers text model, where `encoder` encodes images only.
        base_model: the VLM whose gains the scorer was trained on.
        num_frames: the frames per video in training. Longer inputs are interpolated into that range of positions.
        repeat_unit: the unit, "frame" or "pair", that was repeated to measure the gains.
        head: the paper's "attention" network, or a "correction" of the "moment" prior with 3 weights per dimension.
        has_query_classifier: whether the checkpoint includes `query_classifier.safetensors`.
        format_version: the version of the checkpoint format.
    """

    model_type = "framerepeat"

    def __init__(
        self,
        hidden_size: int = 768,
        num_attention_heads: int = 8,
        prior_weight: float | None = None,
        encoder: str = CLIP_ENCODER,
        text_encoder: str | None = None,
        base_model: str | None = None,
        num_frames: int | None = None,
        prior: str = "question",
        format_version: int = FORMAT_VERSION,
        encoder_dtype: str = "float32",
        repeat_unit: str | None = None,
        head: str = "attention",
        has_query_classifier: bool = False,
        **kwargs: Any,
    ) -> None:
        validate_format_version(format_version, "This scorer checkpoint")
        if hidden_size % num_attention_heads or hidden_size % 4:
            raise ValueError(f"{hidden_size=} must be a multiple of 4 and of {num_attention_heads=}.")
        if prior not in PRIORS:
            raise ValueError(f"prior must be one of {', '.join(PRIORS)}, got {prior!r}.")
        if head not in ("attention", "correction") or (head == "correction" and prior != "moment"):
            raise ValueError(f"head must be 'attention', or 'correction' with prior='moment', got {head=}, {prior=}.")
        self.prior, self.head, self.has_query_classifier = prior, head, has_query_classifier
        self.hidden_size = hidden_size
        self.num_attention_heads = num_attention_heads
        self.prior_weight = (0.0 if text_encoder else 5.0) if prior_weight is None else prior_weight
        self.encoder = resolve_path_alias(os.fspath(encoder))
        self.text_encoder = text_encoder and resolve_path_alias(os.fspath(text_encoder))
        self.base_model = base_model and resolve_path_alias(os.fspath(base_model))
        self.repeat_unit = repeat_unit
        self.num_frames = num_frames
        self.format_version = format_version
        self.encoder_dtype = encoder_dtype
        super().__init__(**remove_code_settings(kwargs))

    def to_json_file(self, *args: object, **kwargs: object) -> None:
        """Write the config with aliases in place of local paths, since the file may be published."""
        config = copy.copy(self)
        for field in ("encoder", "text_encoder", "base_model"):
            setattr(config, field, getattr(self, field) and encode_path_alias(getattr(self, field)))
        PreTrainedConfig.to_json_file(config, *args, **kwargs)


def compute_positional_encoding(count: int, width: int, max_count: int | None, device: torch.device) -> torch.Tensor:
    """Return sinusoidal encodings (count, width), with positions interpolated to stay below `max_count`."""
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.linspace(0, min(count, max_count or count) - 1, count, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class CorrectionHead(nn.Module):
    """A correction of `compute_moment_prior`, with too few parameters to memorize individual questions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(width))  # reweights each dimension
        self.shift = nn.Parameter(torch.zeros(width))  # offsets texts that match any frame
        self.bias = nn.Parameter(torch.zeros(width))  # offsets frames that match any text

    def forward(self, frames: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        """Return the maximum corrected similarity (N,) of each of `frames` (N, d) to `texts` (P, d)."""
        frames = nn.functional.normalize(frames, dim=-1)
        # DeepSpeed casts the parameters to bf16, in which 1 + scale would round a small scale to 0.
        corrected = frames * (1 + self.scale.to(frames)) + SHIFT_SCALE * self.shift
        return (corrected @ torch.atleast_2d(texts).to(frames).T).amax(1) + SHIFT_SCALE * frames @ self.bias.to(frames)


class FrameRepeatScorer(EncoderScorer, PreTrainedModel):
    """The trainable frame scorer. At initialization, it ranks frames by the encoder's similarity."""

    config_class = FrameRepeatConfig
    main_input_name = "frame_features"
    _no_split_modules = ["FrameRepeatScorer"]

    def __init__(self, config: FrameRepeatConfig | None = None) -> None:
        config = config or FrameRepeatConfig()
        super().__init__(config)
        width = config.hidden_size
        if config.head == "correction":
            self.correction = CorrectionHead(width)
        else:
            self.attention = nn.MultiheadAttention(width, config.num_attention_heads, batch_first=True)
            self.attention_norm = nn.LayerNorm(width)
            self.ffn = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            self.ffn_norm = nn.LayerNorm(width)
            self.head = nn.Sequential(nn.Linear(width, width // 4), nn.GELU(), nn.Linear(width // 4, 1))
        self.scorer_config = ScorerConfig()
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, CorrectionHead):
            for weight in module.parameters():
                init.zeros_(weight)
        elif self.config.head == "attention" and module is self.head[-1]:
            init.zeros_(module.weight)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Load a scorer. Raise `OSError` if the checkpoint has missing or corrupt weights."""
        name = os.path.expanduser(pretrained_model_name_or_path)
        returns_loading_info = kwargs.pop("output_loading_info", False)
        try:
            scorer, loading_info = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
            if scorer.config.has_query_classifier:
                hub_kwargs = {key: kwargs[key] for key in (*HUB_ARGUMENTS, "revision", "subfolder") if key in kwargs}
                scorer.classifier_weights = load_file(cached_file(name, CLASSIFIER_FILE, **hub_kwargs))
        except SafetensorError as error:
            raise OSError(f"The weights in {name} are corrupt ({error}). Download or save them again.") from error
        require_weights(name, list(loading_info["missing_keys"]))
        scorer.scorer_config = ScorerConfig(hub_kwargs={key: kwargs[key] for key in HUB_ARGUMENTS if kwargs.get(key)})
        return (scorer, loading_info) if returns_loading_info else scorer

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config and the weights. A failure leaves `save_directory` unchanged."""
        should_push = kwargs.pop("push_to_hub", False)
        self.config.has_query_classifier = self.classifier_weights is not None
        with write_directory_atomically(save_directory) as staging_directory:
            super().save_pretrained(staging_directory, *args, **kwargs)
            if self.classifier_weights is not None:
                save_file(self.classifier_weights, staging_directory / CLASSIFIER_FILE)
        if should_push:
            # The base class uploads only the files that are new since its call began.
            super().save_pretrained(os.path.expanduser(save_directory), *args, push_to_hub=True, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """Omit the classifier, so that `save_pretrained` uploads it as a new file."""
        timestamps = super()._get_files_timestamps(working_dir)
        return {name: timestamp for name, timestamp in timestamps.items() if name != CLASSIFIER_FILE}

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state = self.config, self.state_dict(), self.training, self.scorer_config, self.classifier_weights
        return _unpickle_scorer, state

    @property
    def encoder(self) -> Encoder:
        config = self.config
        for name in (config.encoder, config.text_encoder or ""):
            validate_alias_is_resolved(name, "Load the scorer with encoder=DIRECTORY or text_encoder=DIRECTORY.")
        return get_encoder(config.encoder, config.text_encoder, self.scorer_config, config.encoder_dtype)

    def encode_question(self, question: str | Query) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `token_features` and `text_features` of `forward`."""
        texts = self.encode_prior_texts(question, self.config.prior)
        return self.encode_text(get_query_text(question))[0] if self.config.head == "attention" else texts, texts

    @property
    def score_temperature(self) -> float | None:
        """Defined only for the correction head on SigLIP 2, whose scores keep the scale of its similarities."""
        is_calibrated = self.config.head == "correction" and self.config.encoder == SIGLIP_ENCODER
        return self.config.prior_weight * SIGLIP_TEMPERATURE if is_calibrated else None

    def forward(
        self, frame_features: torch.Tensor, token_features: torch.Tensor, text_features: torch.Tensor
    ) -> torch.Tensor:
        """Return scores (N,) for frames (N, d), question tokens (L, d) and the prior's texts (d,) or (P, d)."""
        width = self.config.hidden_size
        if {frame_features.shape[-1], token_features.shape[-1]} != {width}:
            raise ValueError(
                f"The scorer has hidden_size={width}, but its encoder returns frame features of width "
                f"{frame_features.shape[-1]} and text features of width {token_features.shape[-1]}."
            )
        frames = frame_features.to(self.device, torch.float32)
        if self.config.head == "correction":
            # Always in fp32, since the rounding error of mixed precision is as large as the correction.
            with torch.autocast(self.device.type, enabled=False):
                return self._scale_prior(self.correction(frames, text_features))
        tokens = token_features.to(self.device, self.dtype)
        encoding = compute_positional_encoding(len(frames), width, self.config.num_frames, self.device)
        hidden = (frames + encoding).to(self.dtype)
        hidden = self.attention_norm(hidden + self.attention(hidden, tokens, tokens, need_weights=False)[0])
        hidden = self.ffn_norm(hidden + self.ffn(hidden))
        return self.head(hidden)[..., 0].float() + self.compute_prior(frames, text_features)

    def compute_prior(self, frame_features: torch.Tensor, text_features: torch.Tensor) -> torch.Tensor:
        """Return the scores (N,) of the untrained scorer."""
        compute_similarity = compute_moment_prior if self.config.prior == "moment" else compute_options_prior
        return self._scale_prior(compute_similarity(frame_features.to(self.device, torch.float32), text_features))

    def _scale_prior(self, similarity: torch.Tensor) -> torch.Tensor:
        return self.config.prior_weight * (similarity - similarity.mean())

    @torch.no_grad()
    def score(self, frames: Frames, question: str | Query) -> torch.Tensor:
        return self(self.encode_frames(frames), *self.encode_question(question)).cpu()


def _unpickle_scorer(
    config: FrameRepeatConfig,
    weights: dict[str, torch.Tensor],
    training: bool,
    scorer_config: ScorerConfig,
    classifier_weights: Tensors | None,
) -> FrameRepeatScorer:
    # `from_pretrained` attaches closures to a model, which cannot be pickled.
    with torch.device("meta"):
        scorer = FrameRepeatScorer(config)
    scorer.load_state_dict(weights, assign=True)
    scorer.scorer_config, scorer.classifier_weights = scorer_config, classifier_weights
    return scorer.train(training)


AutoConfig.register(FrameRepeatConfig.model_type, FrameRepeatConfig, exist_ok=True)
AutoModel.register(FrameRepeatConfig, FrameRepeatScorer, exist_ok=True)
