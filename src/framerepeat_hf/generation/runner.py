"""Forward passes of a frozen VLM that encode each frame once and prefill each shared prefix once."""

import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, ProcessorMixin
from transformers.utils import is_torch_greater_or_equal

from ..plan import Plan
from ..utils.caches import DiskCache, FeatureCache, Tensors
from ..utils.onednn import use_onednn_linear
from ..utils.runtime import get_synchronized_time
from ..utils.storage import hash_values
from .attention import AttentionObserver, KeyBias, use_attention_bias
from .fingerprints import compute_model_fingerprint
from .prefix_cache import PrefixCache, count_common_tokens
from .prompt import Prompt, PromptBuilder
from .tokenized_prompt import FrameGroup, TokenizedPrompt

FEATURE_CACHE_BYTES = 2 * 2**30
PLAN_PREFIX_CACHE_BYTES = 2**30
VISION_TOKENS_PER_BATCH = 256 * 16
# Continuing a cache requires an explicit attention mask. Chunking keeps its size linear in the sequence length.
PREFILL_CHUNK_SIZE = 512
VOCABULARY_CHUNK_SIZE = 16_384
MAX_TIMED_FRAME_GROUPS = 16_384
MIN_TORCH_FOR_CUDA_GRADIENTS = "2.14"

# One lock per model instead of per runner, because emphasis and batching override the model's attention.
_model_locks: "WeakKeyDictionary[PreTrainedModel, threading.RLock]" = WeakKeyDictionary()


def check_gradient_support(device: torch.device) -> None:
    if device.type == "cuda" and not is_torch_greater_or_equal(MIN_TORCH_FOR_CUDA_GRADIENTS, accept_dev=True):
        raise RuntimeError(
            f"Gradient gains on CUDA require torch>={MIN_TORCH_FOR_CUDA_GRADIENTS}, found {torch.__version__}. "
            "Upgrade torch, or use gain_method='exact'."
        )


class CachedModelRunner:
    """A model with a vision feature cache and a prefix cache. Call `prefix_cache.clear()` after updating weights."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, disk: DiskCache | None = None) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.prompt_builder = PromptBuilder(processor)
        self.adapter = self.prompt_builder.adapter
        self.prefix_cache = PrefixCache(self.model.config)
        self.feature_cache = FeatureCache(FEATURE_CACHE_BYTES)
        self.disk = disk
        self._plan_prefixes = FeatureCache(PLAN_PREFIX_CACHE_BYTES)
        self._encoding_seconds: LRUCache[str, float] = LRUCache(MAX_TIMED_FRAME_GROUPS)
        self._lock = _model_locks.setdefault(self.model, threading.RLock())
        self._branch_lengths: set[int] = set()

    @property
    def _embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._embeddings.is_meta else self._embeddings.device

    @cached_property
    def fingerprint(self) -> str:
        return hash_values(compute_model_fingerprint(self.model), self.adapter.preprocessing_config)

    @property
    def context_length(self) -> int:
        """The maximum number of tokens, which is unbounded with RoPE scaling."""
        config = self.model.config.get_text_config()
        has_rope_scaling = config.rope_parameters.get("rope_type", "default") != "default"
        return sys.maxsize if has_rope_scaling else config.max_position_embeddings

    def tokenize_prompt(self, prompt: Prompt) -> TokenizedPrompt:
        if len(prompt) > self.context_length:
            raise ValueError(
                f"The prompt has {len(prompt):,} tokens, which exceeds the model's context length of "
                f"{self.context_length:,}. Reduce num_frames or max_pixels."
            )
        return TokenizedPrompt(self.model, self.adapter, prompt)

    @contextmanager
    def freeze_model(self) -> Iterator[None]:
        """Hold the model's lock, and run in evaluation mode without gradients or autocast."""
        with self._lock, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            training = [module for module in self.model.modules() if module.training] if self.model.training else []
            for module in training:
                module.training = False
            try:
                yield
            except BaseException:
                # An interrupted forward pass leaves cache layers of different lengths.
                self.prefix_cache.clear()
                raise
            finally:
                for module in training:
                    module.training = True

    def get_vision_features(self, tokens: TokenizedPrompt, start: int, stop: int) -> Tensors:
        """Return each modality's features (layers, tokens, hidden_size) for the vision tokens in `start:stop`."""
        groups = [group for group in tokens.frame_groups if group.stop > start and group.start < stop]
        chunks = defaultdict(list)
        for plan, group_iterator in itertools.groupby(groups, lambda group: group.plan):
            plan_groups = list(group_iterator)
            for group, entry in zip(plan_groups, self._encode_frame_groups(plan, plan_groups), strict=True):
                features = entry["features"][:, max(0, start - group.start) : stop - group.start]
                chunks[self.adapter.get_modality(plan)].append(features.to(self.device))
        return {modality: torch.cat(features, dim=1) for modality, features in chunks.items()}

    def build_vision_inputs(self, prompts: Sequence[TokenizedPrompt]) -> dict[str, object]:
        """Return the model's vision inputs for a batch of `prompts` that have the same modalities."""
        rows = [self.get_vision_features(tokens, 0, len(tokens)) for tokens in prompts]
        features = {modality: torch.cat([row[modality] for row in rows], dim=1) for modality in rows[0]}
        return self.adapter.build_feature_inputs(features)

    def get_vision_seconds(self, tokens: TokenizedPrompt) -> float:
        """Return the recorded encoding time of the prompt's distinct frames, including cached ones."""
        return sum(self._encoding_seconds.get(key, 0.0) for key in {group.cache_key for group in tokens.frame_groups})

    def _encode_frame_groups(self, plan: Plan, groups: list[FrameGroup]) -> list[Tensors]:
        def encode_batch(indices: list[int]) -> list[Tensors]:
            with self.freeze_model(), use_onednn_linear(self._embeddings):
                start_time = get_synchronized_time(self.device)
                features = self.adapter.encode_units(
                    self.model, plan, [groups[i].frames for i in indices], self.device
                )
                mean_seconds = (get_synchronized_time(self.device) - start_time) / len(indices)
                self._encoding_seconds.update({groups[i].cache_key: mean_seconds for i in indices})
                return features

        # Only the features of image files are stored on disk, because several videos can share an image.
        disk = self.disk if plan.video.from_images else None
        batch_size = 1 if self.device.type == "cpu" else VISION_TOKENS_PER_BATCH // (groups[0].stop - groups[0].start)
        namespace = f"vision-{self.fingerprint}" if disk else ""
        cache_keys = [group.cache_key for group in groups]
        return self.feature_cache.get_or_compute(cache_keys, encode_batch, max(1, batch_size), disk, namespace)

    def compute_hidden_states(self, ids: Tensor, position_ids: Tensor, cache: Cache, **inputs: object) -> Tensor:
        """Return the hidden states (rows, tokens, hidden_size) of `ids` (rows, tokens), which continue `cache`."""
        ids, position_ids = ids.to(self.device), position_ids.to(self.device)
        # A single token is memory-bound, so oneDNN gives no speedup.
        with use_onednn_linear(self._embeddings) if ids.numel() > 1 else nullcontext():
            output = self.model.model(input_ids=ids, position_ids=position_ids, cache=cache, use_cache=True, **inputs)
        return output.last_hidden_state

    def _forward_rows(
        self, tokens: TokenizedPrompt, token_slice: slice, row_count: int, cache: Cache, **inputs: object
    ) -> Tensor:
        position_ids = tokens.position_ids[..., token_slice].repeat_interleave(row_count, dim=-2)
        return self.compute_hidden_states(tokens.ids[token_slice].expand(row_count, -1), position_ids, cache, **inputs)

    def _use_bias(
        self, tokens: TokenizedPrompt, bias: Tensor | None, observer: AttentionObserver | None = None
    ) -> AbstractContextManager[None]:
        if bias is None:
            return nullcontext()
        return use_attention_bias(self.model, KeyBias(bias[None], [tokens.text_start], [0], observer))

    def _prefill_tokens(self, tokens: TokenizedPrompt, output_start: int, stop: int) -> Tensor:
        """Fill the prefix cache with `stop` tokens. Return the hidden states of `output_start:stop`."""
        start = self.prefix_cache.crop_to_common_prefix(tokens.hashes[:output_start])
        snapshot_lengths = {*self._branch_lengths, tokens.text_start} if self.prefix_cache.is_recurrent else set()
        boundaries = snapshot_lengths | ({tokens.text_start} if tokens.bias is not None else set())
        outputs = []
        while start < stop:
            end = min((boundary for boundary in boundaries if start < boundary < stop), default=stop)
            if start:
                end = min(end, start + PREFILL_CHUNK_SIZE)
            with self._use_bias(tokens, tokens.bias if start >= tokens.text_start else None):
                inputs = self.adapter.build_feature_inputs(self.get_vision_features(tokens, start, end))
                start_time = get_synchronized_time(self.device)
                hidden_states = self._forward_rows(tokens, slice(start, end), 1, self.prefix_cache.cache, **inputs)[0]
                seconds = get_synchronized_time(self.device) - start_time
            self.prefix_cache.record_tokens(tokens.hashes[:end], snapshot_lengths, seconds)
            if end > output_start:
                outputs.append(hidden_states[max(0, output_start - start) :])
            start = end
        return torch.cat(outputs) if outputs else torch.empty(0)

    def prefill_video(self, tokens: TokenizedPrompt) -> None:
        """Fill the prefix cache with `tokens` up to the end of the last video. The model must be frozen."""
        self._prefill_tokens(tokens, tokens.text_start, tokens.text_start)

    def _forward_text(
        self, tokens: TokenizedPrompt, bias: Tensor, observer: AttentionObserver | None = None
    ) -> Tensor:
        """Return the hidden states of the text after the video, which must be the end of the prefix cache."""
        cache = self.prefix_cache.copy_for_backward()
        with self._use_bias(tokens, bias, observer):
            return self._forward_rows(tokens, slice(tokens.text_start, None), 1, cache)[0]

    def prefill_prompt(self, tokens: TokenizedPrompt) -> Tensor:
        """Fill the prefix cache with `tokens`. Return the last token's hidden state (1, hidden_size)."""
        with self.freeze_model():
            return self._prefill_tokens(tokens, len(tokens) - 1, len(tokens)).clone()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Compute logits in the model's dtype and cast them to float32, as `generate` does."""
        head = self.model.get_output_embeddings()
        if not head.weight.is_meta:
            hidden_states = hidden_states.to(head.weight.device)
        with use_onednn_linear(self._embeddings):
            return head(hidden_states).to(self.device, torch.float32)

    def compute_float32_logits(self, hidden_states: Tensor) -> Tensor:
        """Run the output head in float32, because the rounding error of bfloat16 logits is as large as a gain."""
        head = self.model.get_output_embeddings()
        if type(head) is not torch.nn.Linear or head.weight.is_meta or head.weight.dtype == torch.float32:
            return self.compute_logits(hidden_states)
        hidden_states = hidden_states.to(head.weight.device, torch.float32)
        chunks = [hidden_states @ rows.detach().float().T for rows in head.weight.split(VOCABULARY_CHUNK_SIZE)]
        return torch.cat(chunks, dim=-1).to(self.device)

    def sum_log_probs(self, hidden_states: Tensor, ids: Sequence[int]) -> Tensor:
        """Return the total log-probability of `ids`, from one hidden state per id."""
        return self.compute_float32_logits(hidden_states).log_softmax(-1)[..., range(len(ids)), list(ids)].sum(-1)

    def compute_next_log_probs(self, tokens: TokenizedPrompt) -> Tensor:
        """Return the next token's log-probabilities (vocab_size,)."""
        with self.freeze_model():
            return self.compute_float32_logits(self.prefill_prompt(tokens)).log_softmax(-1)[0]

    def compute_log_prob(self, prompt: Prompt, answer: Sequence[int]) -> float:
        """Return log P(answer | prompt)."""
        tokens = self.tokenize_prompt(prompt + answer[:-1])
        with self.freeze_model():
            return float(self.sum_log_probs(self._prefill_tokens(tokens, len(prompt) - 1, len(tokens)), answer))

    def iterate_in_prefix_order(self, prompts: Sequence[TokenizedPrompt]) -> Iterator[int]:
        """Yield the indices of `prompts` in an order that prefills each shared prefix once."""
        hashes = [tokens.hashes for tokens in prompts]
        order = sorted(range(len(hashes)), key=lambda index: hashes[index].tobytes())
        shared_lengths = [count_common_tokens(hashes[a], hashes[b]) for a, b in itertools.pairwise(order)]
        try:
            for rank, index in enumerate(order):
                self._branch_lengths = set(itertools.accumulate(shared_lengths[rank:], min))
                yield index
        finally:
            self._branch_lengths = set()

    def compute_bias_gradient(self, prompt: Prompt, answer: Sequence[int]) -> Tensor:
        """Return the gradient of log P(answer) with respect to the text's attention bias on each frame group."""
        check_gradient_support(self.device)
        tokens = self.tokenize_prompt(prompt + answer[:-1])
        with torch.inference_mode(False), self.freeze_model():
            self.prefill_video(tokens)
            with torch.enable_grad():
                group_bias = torch.zeros(len(tokens.frame_groups), requires_grad=True)
                hidden_states = self._forward_text(tokens, tokens.expand_group_values(group_bias))
                return torch.autograd.grad(self.sum_log_probs(hidden_states[-len(answer) :], answer), group_bias)[0]

    def compute_frame_attention(self, prompt: Prompt, completion: Sequence[int]) -> tuple[list[FrameGroup], Tensor]:
        """Return the frame groups and their attention (completion tokens, groups), averaged over layers and heads."""
        tokens = self.tokenize_prompt(prompt + completion[:-1])
        groups = tokens.frame_groups
        totals = torch.zeros(len(tokens), len(groups))
        layer_counts = torch.zeros(len(tokens), 1)

        def accumulate_weights(weights: Tensor) -> None:
            mean = weights[0].mean(0).cpu()
            rows = slice(mean.shape[1] - len(mean), mean.shape[1])
            totals[rows] += torch.stack([mean[:, group.start : group.stop].sum(1) for group in groups], 1)
            layer_counts[rows] += 1

        with self.freeze_model():
            self.prefill_video(tokens)
            bias = torch.zeros(len(tokens)) if tokens.bias is None else tokens.bias
            self._forward_text(tokens, bias, accumulate_weights)
        return groups, (totals / layer_counts)[-len(completion) :]

    def compute_log_probs_per_plan(
        self, prompt: Prompt, plans: Sequence[Plan], answers: Sequence[Sequence[int]]
    ) -> Tensor:
        """Return log P(answer | prompt) with shape (plans, answers), substituting each plan for the prompt's.

        All plans must produce the same token ids. Their keys and values are cached for later questions.
        """
        prompts = [Prompt(prompt.ids, (plan,)) for plan in plans]
        if self.prefix_cache.is_recurrent:
            return torch.tensor([[self.compute_log_prob(row, answer) for answer in answers] for row in prompts])
        rows = list(map(self.tokenize_prompt, prompts))
        text_start = rows[0].text_start

        def prefill_videos(indices: list[int]) -> list[Tensors]:
            cache = DynamicCache()
            inputs = self.build_vision_inputs([rows[index] for index in indices])
            self._forward_rows(rows[0], slice(text_start), len(indices), cache, **inputs)
            return [
                {str(i): torch.stack([layer.keys[row], layer.values[row]]) for i, layer in enumerate(cache.layers)}
                for row in range(len(indices))
            ]

        with self.freeze_model():
            cache_keys = [hash_values(row.hashes[:text_start].tolist()) for row in rows]
            entries = self._plan_prefixes.get_or_compute(cache_keys, prefill_videos, len(plans))
            layer_states = [torch.stack([entry[layer] for entry in entries], 1).unbind() for layer in entries[0]]
            cache = DynamicCache(layer_states)
            hidden_states = self._forward_rows(rows[0], slice(text_start, None), len(plans), cache)[:, -1]
            first_ids = [answer[0] for answer in answers]
            log_probs = self.compute_float32_logits(hidden_states).log_softmax(-1)[:, first_ids].cpu()
            for answer_index, answer in enumerate(answers):
                if remaining_ids := answer[1:]:
                    tokens = self.tokenize_prompt(prompt + answer[:-1])
                    hidden_states = self._forward_rows(tokens, slice(len(prompt), None), len(plans), cache)
                    log_probs[:, answer_index] += self.sum_log_probs(hidden_states, remaining_ids).cpu()
                    cache.crop(-len(remaining_ids))
            return log_probs
