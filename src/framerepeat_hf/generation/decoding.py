"""The decoding loop, for single and batched completions."""

import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from transformers.generation import BaseStreamer

from ..answers.reasoning import remove_reasoning
from ..utils.runtime import get_synchronized_time
from .batch import DecodingBatch
from .outputs import Completion
from .prompt import Prompt
from .runner import CachedModelRunner
from .sampling import build_generation_config, build_logits_processors, build_logits_warpers

# Defaults of `max_new_tokens`.
MAX_CHOICE_TOKENS = 64
MAX_OPEN_ANSWER_TOKENS = 1024
MAX_REASONING_TOKENS = 4096  # With `think=True`, for a model whose template opens no reasoning block.
MAX_THINKING_TOKENS = 32_768


@dataclass(frozen=True)
class GenerationRequest:
    sampler: "TokenSampler"
    prompt: Prompt
    max_new_tokens: int
    stop_strings: Sequence[str] = ()


# A coroutine that yields requests, receives their completions and returns its result.
type GenerationTask[T] = Generator[GenerationRequest, Completion, T]


class TokenSampler:
    """A sampling configuration and its random number generator.

    Args:
        backbone: the model.
        temperature: 0 is greedy, a positive value samples without truncation, and None uses `generation_config`.
        seed: the generator's seed. None uses torch's global generator.
        streamer: receives the first prompt and then each token. The caller must call its `end`.
    """

    def __init__(
        self,
        backbone: CachedModelRunner,
        temperature: float | None = 0.0,
        seed: int | None = None,
        streamer: BaseStreamer | None = None,
    ) -> None:
        self.backbone, self.streamer = backbone, streamer
        self.config = backbone.model.generation_config if temperature is None else build_generation_config(temperature)
        self.generator = None if seed is None else torch.Generator(backbone.device).manual_seed(seed)
        self._has_streamed = False
        builder = backbone.prompt_builder
        eos_ids = backbone.model.generation_config.eos_token_id
        self.eos_token_ids = {builder.end_of_turn_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])} - {None}
        # A generated placeholder would be treated as a frame when the completion becomes part of a prompt.
        image_token_id = builder.tokenizer.convert_tokens_to_ids(backbone.adapter.processor.image_token)
        self.suppressed_token_ids = [backbone.adapter.placeholder_id, image_token_id]

    def spawn_samplers(self, count: int) -> list["TokenSampler"]:
        """Return `count` copies with independent generators, so that their output does not depend on batching."""
        device = self.backbone.device
        samplers = []
        for seed in torch.randint(2**31, (count,), generator=self.generator, device=device).tolist():
            samplers.append(copy.copy(self))
            samplers[-1].generator = torch.Generator(device).manual_seed(seed)
        return samplers

    def generate_completion(self, prompt: Prompt, max_new_tokens: int) -> Completion:
        return self.generate_completions([GenerationRequest(self, prompt, max_new_tokens)])[0]

    def sample_completions(self, prompt: Prompt, count: int, max_new_tokens: int) -> list[Completion]:
        """Return `count` independent completions of `prompt`, decoded in batches."""
        requests = [GenerationRequest(sampler, prompt, max_new_tokens) for sampler in self.spawn_samplers(count)]
        return self.generate_completions(requests)

    @staticmethod
    def generate_completions(requests: Sequence[GenerationRequest]) -> list[Completion]:
        """Decode `requests`, which must have the same backbone, in batches that prefill each shared prefix once.

        Decoding stops at an EOS token, a stop string outside reasoning, `max_new_tokens` or the context length.
        """
        sequences = [_SequenceState(request) for request in requests]
        while unfinished := [sequence for sequence in sequences if not sequence.is_finished]:
            backbone = unfinished[0].sampler.backbone
            with backbone.freeze_model():
                _decode_sequences(backbone, unfinished)
        return [sequence.to_completion() for sequence in sequences]

    def select_continuation(self, prompt: Prompt, texts: Sequence[str]) -> int:
        """Return the index in `texts` that constrained decoding selects. No text may be a prefix of another."""
        backbone = self.backbone
        candidates = dict(enumerate(map(backbone.prompt_builder.encode, texts)))
        tokens = backbone.tokenize_prompt(prompt)
        depth = 0
        with backbone.freeze_model():
            while len(candidates) > 1:
                allowed_ids = sorted({ids[depth] for ids in candidates.values()})
                token_id = allowed_ids[0]
                if len(allowed_ids) > 1:
                    logits = backbone.compute_logits(backbone.prefill_prompt(tokens))[:, allowed_ids]
                    scores = build_logits_warpers(self.config)(tokens.ids[None], logits)
                    token_id = allowed_ids[self.sample_index(scores)]
                candidates = {index: ids for index, ids in candidates.items() if ids[depth] == token_id}
                tokens.append_token(token_id)
                depth += 1
        return next(iter(candidates))

    def sample_index(self, scores: torch.Tensor) -> int:
        """Return a column index of the processed logits `scores`, which have one row."""
        if not self.config.do_sample:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self.generator))

    def stream_prompt(self, prompt: Prompt) -> None:
        """Send `prompt` to the streamer. Later calls send a newline, because a streamer expects only one prompt."""
        if self.streamer is None:
            return
        ids = self.backbone.prompt_builder.encode("\n") if self._has_streamed else prompt.ids
        self.streamer.put(torch.tensor([ids]))
        self._has_streamed = True


def run_generation_tasks[T](tasks: Sequence[GenerationTask[T]]) -> list[T]:
    """Return the result of each task, and batch the requests that are pending at the same time."""
    results: dict[int, T] = {}
    completions: dict[int, Completion | None] = dict.fromkeys(range(len(tasks)))
    while completions:
        requests = {}
        for index, completion in completions.items():
            try:
                requests[index] = next(tasks[index]) if completion is None else tasks[index].send(completion)
            except StopIteration as stop:
                results[index] = stop.value
        completions = dict(zip(requests, TokenSampler.generate_completions(list(requests.values())), strict=True))
    return [results[index] for index in range(len(tasks))]


class _SequenceState:
    def __init__(self, request: GenerationRequest) -> None:
        if request.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {request.max_new_tokens}.")
        self.sampler, self.stop_strings, prompt = request.sampler, request.stop_strings, request.prompt
        backbone = self.sampler.backbone
        self.prompt_builder, self.tokens = backbone.prompt_builder, backbone.tokenize_prompt(prompt)
        # The last generated token is never an input, so it needs no position in the context.
        self.max_new_tokens = min(request.max_new_tokens, backbone.context_length - len(prompt) + 1)
        self.starts_in_reasoning = self.prompt_builder.has_open_reasoning(prompt)
        eos_ids = list(self.sampler.eos_token_ids)
        self.processors = build_logits_processors(self.sampler.config, len(prompt), eos_ids, backbone.device)
        self.ids: list[int] = []
        self.first_log_probs = torch.empty(0)
        self.has_eos = self.has_stop_string = False
        self.seconds = 0.0
        self.sampler.stream_prompt(prompt)

    @property
    def is_finished(self) -> bool:
        return self.has_eos or self.has_stop_string or len(self.ids) >= self.max_new_tokens

    def sample_token(self, logits: torch.Tensor) -> None:
        """Sample the next token from `logits` (vocab_size,) and append it."""
        sampler = self.sampler
        if not self.ids:
            self.first_log_probs = logits.log_softmax(-1).cpu()
        scores = logits[None].clone()
        scores[:, sampler.suppressed_token_ids] = -torch.inf
        if self.processors:
            scores = self.processors(self.tokens.ids[None].to(scores.device), scores)
        token_id = sampler.sample_index(scores)
        if sampler.streamer is not None:
            sampler.streamer.put(torch.tensor([token_id]))
        self.has_eos = token_id in sampler.eos_token_ids
        if not self.has_eos:
            self.ids.append(token_id)
            self.tokens.append_token(token_id)
            self.has_stop_string = any(map(self._matches_stop_string, self.stop_strings))

    def _matches_stop_string(self, stop_string: str) -> bool:
        # Check the last few tokens first, to avoid decoding the whole text at every step.
        if stop_string not in self.prompt_builder.decode(self.ids[-len(stop_string.encode()) :]):
            return False
        return stop_string in remove_reasoning(self.to_completion().trace)

    def to_completion(self) -> Completion:
        text, cut_off = self.prompt_builder.decode(self.ids), not (self.has_eos or self.has_stop_string)
        return Completion(
            self.ids, text, self.has_eos, self.first_log_probs, cut_off, self.starts_in_reasoning, self.seconds
        )


def _decode_sequences(backbone: CachedModelRunner, sequences: Sequence[_SequenceState]) -> None:
    batch, batch_sequences = DecodingBatch(backbone), list[_SequenceState]()
    for index in backbone.iterate_in_prefix_order([sequence.tokens for sequence in sequences]):
        sequence = sequences[index]
        if not batch.has_capacity_for(sequence.tokens):
            _decode_batch(batch, batch_sequences)
            batch, batch_sequences = DecodingBatch(backbone), []
        prefill_seconds = batch.add_row(sequence.tokens)
        if not sequence.ids:
            sequence.seconds = prefill_seconds
        batch_sequences.append(sequence)
    _decode_batch(batch, batch_sequences)


def _decode_batch(batch: DecodingBatch, sequences: Sequence[_SequenceState]) -> None:
    """Decode until `sequences` are finished or `batch` is full. Unfinished ones continue in smaller batches."""
    device = batch.backbone.device
    start_time, row_indices = get_synchronized_time(device), list(range(len(sequences)))
    logits = batch.compute_first_logits()
    while True:
        for index, row_logits in zip(row_indices, logits, strict=True):
            sequences[index].sample_token(row_logits)
        elapsed_seconds = get_synchronized_time(device) - start_time
        start_time += elapsed_seconds
        for index in row_indices:
            sequences[index].seconds += elapsed_seconds
        row_indices = [index for index in row_indices if not sequences[index].is_finished]
        if not row_indices or batch.is_full:
            break
        logits = batch.compute_next_logits(row_indices)
    batch.export_branches()
