"""Local gains: compute only a unit's copy and the question, and reuse the baseline's other keys and values."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import rotate_half

from ..generation import CachedModelRunner
from ..generation.attention import get_unsupported_layer_types, override_attention
from ..generation.tokenized_prompt import TokenizedPrompt
from ..utils.upcasting import Float32Mode

TOKENS_PER_BATCH = 8192

# Keys and values, stacked: (2, 1, key_value_heads, tokens, head_dim).
KeyValues = torch.Tensor


@dataclass
class Insertion:
    """The tokens that one copy inserts into the baseline prompt.

    Attributes:
        index: the baseline token before which the copy is inserted.
        features: each modality's vision features for `input_ids`.
        position_shifts: how far the baseline's tokens move, from `index` to the first token after the video.
        key_values: the copy's keys and values by layer index, filled by `prefill_insertions`.
    """

    index: int
    input_ids: torch.Tensor
    positions: torch.Tensor
    features: dict[str, torch.Tensor]
    position_shifts: torch.Tensor
    key_values: dict[int, KeyValues] = field(default_factory=dict)


def build_insertion(
    runner: CachedModelRunner, baseline: TokenizedPrompt, repeated: TokenizedPrompt, unit_index: int
) -> Insertion:
    """Return the difference between `baseline` and `repeated`, which has a copy after unit `unit_index`."""
    index = baseline.frame_groups[unit_index].stop
    start, stop = (unit.stop for unit in repeated.frame_groups[unit_index : unit_index + 2])
    # SmolVLM2 spells out the frame count before the video, which can move every position.
    positions = (
        repeated.position_ids
        - (repeated.position_ids[..., start - 1] - baseline.position_ids[..., index - 1])[..., None]
    )
    shifts = (
        positions[..., stop : repeated.text_start + 1] - baseline.position_ids[..., index : baseline.text_start + 1]
    )
    features = runner.get_vision_features(repeated, start, stop)
    return Insertion(index, repeated.ids[start:stop], positions[..., start:stop], features, shifts)


def build_empty_insertion(baseline: TokenizedPrompt) -> Insertion:
    """Return an insertion without tokens, so that the baseline is scored by the same kernels as the copies."""
    shifts = torch.zeros_like(baseline.position_ids[..., :1])
    return Insertion(baseline.text_start, baseline.ids[:0], baseline.position_ids[..., :0], {}, shifts)


def _attend(query: torch.Tensor, segments: Sequence[KeyValues], scaling: float | None) -> torch.Tensor:
    """Return causal attention (1, tokens, heads, head_dim) for `query`, the last tokens of `segments`."""
    keys, values = torch.cat([segment.to(query.dtype) for segment in segments], dim=-2)
    _, head_count, query_length, head_dim = query.shape
    key_length = keys.shape[-2]
    mask = query.new_ones(query_length, key_length, dtype=torch.bool).tril(key_length - query_length)
    # Query heads that share a key head become rows of one head, so keys are not repeated.
    grouped = query.reshape(1, keys.shape[1], -1, head_dim)
    mask = mask.repeat(head_count // keys.shape[1], 1)
    output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
    return output.reshape(query.shape).transpose(1, 2)


def _get_video_key_values(runner: CachedModelRunner, layer_index: int) -> KeyValues:
    layer = runner.prefix_cache.cache.layers[layer_index]
    return torch.stack([layer.keys, layer.values])


def prefill_insertions(runner: CachedModelRunner, insertions: Sequence[Insertion]) -> None:
    """Compute `key_values` of all `insertions` in one packed sequence. The prefix cache must hold the video."""
    lengths = [len(insertion.input_ids) for insertion in insertions]

    def attend(
        module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None
    ) -> torch.Tensor:
        layer_index = cast(int, module.layer_idx)
        video = _get_video_key_values(runner, layer_index)
        queries, copies = query.split(lengths, dim=-2), torch.stack([key, value]).split(lengths, dim=-2)
        outputs = []
        for insertion, copy_query, copy in zip(insertions, queries, copies, strict=True):
            insertion.key_values[layer_index] = copy
            outputs.append(_attend(copy_query, [video[..., : insertion.index, :], copy], scaling))
        return torch.cat(outputs, dim=1)

    features = {
        modality: torch.cat([insertion.features[modality] for insertion in insertions], dim=1)
        for modality in insertions[0].features
    }
    input_ids = torch.cat([insertion.input_ids for insertion in insertions])[None]
    positions = torch.cat([insertion.positions for insertion in insertions], dim=-1)
    with override_attention(runner.model, attend):
        runner.compute_hidden_states(
            input_ids, positions, DynamicCache(), **runner.adapter.build_feature_inputs(features)
        )


def _create_key_rotation(runner: CachedModelRunner, shifts: torch.Tensor) -> Callable[[KeyValues], KeyValues]:
    """Return a function that moves keys by `shifts`: rotary embeddings compose by adding positions."""
    rotary = runner.model.get_decoder().rotary_emb
    embeddings = rotary(torch.empty(0, device=runner.device), shifts.to(runner.device))
    # The cached keys already carry the scaling of YaRN.
    cos, sin = (embedding[:, :-1] / rotary.attention_scaling for embedding in embeddings)

    def rotate_keys(key_values: KeyValues) -> KeyValues:
        keys, values = key_values.float()
        return torch.stack([keys * cos.to(keys) + rotate_half(keys) * sin.to(keys), values])

    return rotate_keys


def score_insertions(
    runner: CachedModelRunner, baseline: TokenizedPrompt, insertions: Sequence[Insertion], answer: Sequence[int]
) -> torch.Tensor:
    """Return log P(answer) with each insertion. The text after the video runs in float32, one row for each."""
    rotations = [_create_key_rotation(runner, insertion.position_shifts) for insertion in insertions]

    def attend(
        module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None
    ) -> torch.Tensor:
        layer_index = cast(int, module.layer_idx)
        video, text = _get_video_key_values(runner, layer_index), torch.stack([key, value])
        outputs = []
        for row, (insertion, rotate_keys) in enumerate(zip(insertions, rotations, strict=True)):
            earlier, later = video.tensor_split([insertion.index], dim=-2)
            copy = insertion.key_values.get(layer_index, video[..., :0, :])
            segments = [earlier, copy, rotate_keys(later), text[:, row : row + 1]]
            outputs.append(_attend(query[row : row + 1], segments, scaling))
        return torch.cat(outputs)

    input_ids = baseline.ids[baseline.text_start :].expand(len(insertions), -1)
    text_positions = baseline.position_ids[..., baseline.text_start :]
    positions = torch.cat([text_positions + insertion.position_shifts[..., -1:] for insertion in insertions], dim=-2)
    with override_attention(runner.model, attend), Float32Mode():
        hidden = runner.compute_hidden_states(input_ids, positions, DynamicCache())
    return runner.sum_log_probs(hidden[:, -len(answer) :], answer).cpu()


def supports_local_gains(runner: CachedModelRunner) -> bool:
    """Return whether all layers attend to all keys. Recurrent layers have no keys to shift."""
    return not runner.prefix_cache.is_recurrent and not get_unsupported_layer_types(runner.model)


def measure_local_gains(
    runner: CachedModelRunner,
    baselines: Sequence[TokenizedPrompt],
    answers: Sequence[Sequence[int]],
    unit_indices: Sequence[Collection[int]],
    tokenize_with_copy: Callable[[int], TokenizedPrompt],
) -> list[dict[int, float]]:
    """Return each question's gains by unit index. The questions share the video and its copies.

    Args:
        baselines: each question's prompt with all but the last answer token. They are equal up to the video's end.
        unit_indices: the units to measure for each question.
        tokenize_with_copy: returns any question's prompt with a copy of the unit at that index.
    """
    first = baselines[0]
    text_length = max(len(baseline) for baseline in baselines) - first.text_start
    batch_size = max(1, TOKENS_PER_BATCH // max(text_length, first.frame_groups[0].stop - first.frame_groups[0].start))
    gains: list[dict[int, float]] = [{} for _ in baselines]
    with runner.freeze_model():
        runner.prefill_video(first)
        for batch in itertools.batched(sorted(set().union(*unit_indices)), batch_size):
            insertions = {index: build_insertion(runner, first, tokenize_with_copy(index), index) for index in batch}
            prefill_insertions(runner, list(insertions.values()))
            for baseline, answer, indices, result in zip(baselines, answers, unit_indices, gains, strict=True):
                selected = {index: insertions[index] for index in batch if index in indices}
                rows = [build_empty_insertion(baseline), *selected.values()]
                log_probs = score_insertions(runner, baseline, rows, answer)
                result.update(zip(selected, (log_probs[1:] - log_probs[0]).tolist(), strict=True))
    return gains
