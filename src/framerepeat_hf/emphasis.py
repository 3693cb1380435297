"""Emphasizing frames with an attention bias instead of repeats."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from transformers import BatchFeature, Cache, PreTrainedModel

from .generation.attention import KeyBias, use_attention_bias
from .models.messages import Conversation
from .processing import FrameRepeatProcessor, PlannedInputs
from .strategies import Strategy
from .strategies.emphasis import (
    EmphasisStrategy,
    SelectEmphasisStrategy,
    SelectSoftEmphasisStrategy,
    SoftEmphasisStrategy,
)

# How long a thread that was started inside the block may take to call the model.
THREAD_TIMEOUT_SECONDS = 0.1
# How long a `generate` that was bound before the block may take between two forward passes.
STEP_TIMEOUT_SECONDS = 5


@contextmanager
def emphasize(
    model: PreTrainedModel,
    processor: FrameRepeatProcessor | BatchFeature | None = None,
    messages: Conversation | Sequence[Conversation] | None = None,
    strength: float | None = None,
    soft: bool | None = None,
    *,
    inputs: BatchFeature | None = None,
    **kwargs: Any,
) -> Iterator[BatchFeature]:
    """Inside the block, bias the attention of the text after the last video toward the highest-scoring frames.

    Call `emphasize(model, inputs)`, or `emphasize(model, processor, messages)` to build the inputs. Both yield the
    inputs on the model's device. On exit, the block waits for any `generate` call in another thread.

    Args:
        model: a supported VLM.
        processor: a `FrameRepeatProcessor`, whose scorer selects the frames.
        messages: a conversation or a batch of conversations.
        strength: the attention multiplier of the selected frames. Defaults to 4.
        soft: whether to distribute the additional attention over all frames according to their scores.
        inputs: a processor's output, built with an emphasis strategy.
        kwargs: additional arguments for `apply_chat_template`.
    """
    if isinstance(processor, BatchFeature):
        processor, inputs = None, processor
    if inputs is None:
        inputs = _build_inputs(processor, messages, strength, soft, kwargs)
    elif kwargs or any(argument is not None for argument in (processor, messages, strength, soft)):
        raise TypeError("inputs excludes other arguments. Set them in its strategy, as in 'emphasis@strength=8'.")
    key_bias = _build_key_bias(inputs)
    inputs.plans = inputs.emphasized_plans
    inputs = inputs.to(model.device)
    if not key_bias.bias.any():
        yield inputs
        return
    with (
        use_attention_bias(model, key_bias),
        model.get_decoder().register_forward_pre_hook(_validate_cache, with_kwargs=True),
        _wait_for_model_calls(model),
    ):
        yield inputs


def _build_inputs(
    processor: object, messages: Any, strength: float | None, soft: bool | None, kwargs: dict[str, Any]
) -> PlannedInputs:
    if not isinstance(processor, FrameRepeatProcessor) or messages is None:
        raise TypeError("emphasize requires inputs from a FrameRepeatProcessor, or that processor and messages.")
    explicit_strategy = kwargs.pop("strategy", None)
    strategy = processor.settings.resolve_strategy(explicit_strategy)
    if explicit_strategy is not None and not strategy.uses_attention_bias:
        raise ValueError(f"emphasize requires an emphasis strategy, got strategy={strategy.action!r}.")
    kwargs["processor_kwargs"] = {**kwargs.get("processor_kwargs", {}), "padding": True, "padding_side": "left"}
    kwargs.setdefault("add_generation_prompt", not kwargs.get("continue_final_message"))
    strategy = _convert_to_emphasis_strategy(strategy, strength, soft)
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", strategy=strategy, **kwargs
    )


def _convert_to_emphasis_strategy(strategy: Strategy, strength: float | None, soft: bool | None) -> Strategy:
    is_soft = isinstance(strategy, SoftEmphasisStrategy) if soft is None else soft
    strategy_class: type[EmphasisStrategy] = SoftEmphasisStrategy if is_soft else EmphasisStrategy
    if strategy.action.startswith("select"):
        strategy_class = SelectSoftEmphasisStrategy if is_soft else SelectEmphasisStrategy
    settings = {name: value for name, value in vars(strategy).items() if name in strategy_class.get_setting_names()}
    if strength is not None:
        settings["strength"] = strength
    return strategy_class(strategy.scorer, **settings)


def _build_key_bias(inputs: BatchFeature) -> KeyBias:
    if not isinstance(inputs, PlannedInputs) or inputs.spans is None:
        raise ValueError("inputs has no emphasized frames. Use strategy='emphasis' or another emphasis strategy.")
    if not isinstance(mask := inputs.get("attention_mask"), torch.Tensor) or not mask[:, -1].all():
        raise ValueError("emphasize requires inputs with return_tensors='pt', and padding_side='left' in a batch.")
    bias = torch.zeros(mask.shape)
    text_start = [mask.shape[1]] * len(mask)
    for span in inputs.spans:
        bias[span.row, span.start : span.stop] = span.bias
        text_start[span.row] = span.stop
    return KeyBias(bias, text_start, padding=(mask == 0).sum(1).tolist())


def _validate_cache(_model: torch.nn.Module, _args: object, kwargs: dict[str, object]) -> None:
    # The bias derives query positions from the key length, which is constant in a static cache.
    if any(isinstance(value, Cache) and value.is_compileable for value in kwargs.values()):
        raise ValueError("emphasize requires the default dynamic cache, got a static cache.")


@contextmanager
def _wait_for_model_calls(model: PreTrainedModel) -> Iterator[None]:
    """On exit, wait until no thread is calling `model`, so that a streaming thread keeps the bias until it ends."""
    condition = threading.Condition()
    running_count = call_count = 0
    forward_threads: set[threading.Thread] = set()

    def add_to_count(increment: int) -> None:
        nonlocal running_count, call_count
        with condition:
            running_count += increment
            call_count += increment > 0
            condition.notify_all()

    def track_calls(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call_method(*args: object, **kwargs: object) -> Any:
            if method is original_forward and not running_count:
                forward_threads.add(threading.current_thread())
            add_to_count(1)
            try:
                return method(*args, **kwargs)
            finally:
                add_to_count(-1)

        return call_method

    # Tracking `forward` covers a `generate` that was bound before the block, as in `Thread(target=model.generate)`.
    original_forward = model.forward
    wrappers = {"generate": track_calls(model.generate), "forward": track_calls(original_forward)}
    instance_methods = {name: vars(model)[name] for name in wrappers if name in vars(model)}
    initial_threads = set(threading.enumerate())
    vars(model).update(wrappers)
    try:
        yield
        timeout = THREAD_TIMEOUT_SECONDS if set(threading.enumerate()) - initial_threads else 0
        while True:
            with condition:
                condition.wait(timeout)
                condition.wait_for(lambda: not running_count)
                previous_count = call_count
            for thread in forward_threads - {threading.current_thread()}:
                thread.join(STEP_TIMEOUT_SECONDS)
            if call_count == previous_count:
                break
    finally:
        for name in wrappers:
            del vars(model)[name]
        vars(model).update(instance_methods)
