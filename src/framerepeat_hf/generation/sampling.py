"""Logits processors for a `GenerationConfig`, in the order in which `generate` applies them."""

import torch
import transformers as tf
from transformers import GenerationConfig, LogitsProcessorList

DEFAULT_TOP_K = 50  # The value that `generate` uses if `config.top_k` is None.


def build_generation_config(temperature: float) -> GenerationConfig:
    """Return a config for greedy decoding if `temperature` is 0, and for untruncated sampling otherwise."""
    if not temperature:
        return GenerationConfig(do_sample=False)
    return GenerationConfig(do_sample=True, temperature=float(temperature), top_k=0)


def build_logits_processors(
    config: GenerationConfig, prompt_length: int, eos_ids: list[int], device: torch.device
) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if config.sequence_bias:
        processors.append(tf.SequenceBiasLogitsProcessor(config.sequence_bias))
    if config.repetition_penalty not in (None, 1):
        processors.append(tf.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if config.no_repeat_ngram_size:
        processors.append(tf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(tf.NoBadWordsLogitsProcessor(config.bad_words_ids, eos_ids))
    if config.min_new_tokens:
        processors.append(tf.MinNewTokensLengthLogitsProcessor(prompt_length, config.min_new_tokens, eos_ids, device))
    if config.suppress_tokens:
        processors.append(tf.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if config.begin_suppress_tokens:
        processors.append(tf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, prompt_length, device))
    return LogitsProcessorList([*processors, *build_logits_warpers(config)])


def build_logits_warpers(config: GenerationConfig) -> LogitsProcessorList:
    """Return the sampling processors, which do not depend on the previous tokens."""
    warpers = LogitsProcessorList()
    if not config.do_sample:
        return warpers
    if config.temperature not in (None, 1):
        warpers.append(tf.TemperatureLogitsWarper(float(config.temperature)))
    if top_k := DEFAULT_TOP_K if config.top_k is None else config.top_k:
        warpers.append(tf.TopKLogitsWarper(top_k))
    if config.top_p not in (None, 1):
        warpers.append(tf.TopPLogitsWarper(config.top_p))
    if config.min_p:
        warpers.append(tf.MinPLogitsWarper(config.min_p))
    if config.typical_p not in (None, 1):
        warpers.append(tf.TypicalLogitsWarper(config.typical_p))
    if config.epsilon_cutoff:
        warpers.append(tf.EpsilonLogitsWarper(config.epsilon_cutoff))
    return warpers
