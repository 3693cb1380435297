"""Access to the base (transformers) class of a wrapped processor."""

from transformers import ProcessorMixin

WRAPPER_ATTRIBUTES = ("settings", "scorers", "max_position_embeddings")


def get_base_class(processor: ProcessorMixin) -> type:
    return next(base for base in type(processor).__mro__ if not base.__module__.startswith("framerepeat_hf."))


def cast_processor(processor: ProcessorMixin, processor_class: type[ProcessorMixin]) -> ProcessorMixin:
    """Return a shallow copy of `processor` as a `processor_class`, without `WRAPPER_ATTRIBUTES`."""
    copy = object.__new__(processor_class)
    vars(copy).update({name: value for name, value in vars(processor).items() if name not in WRAPPER_ATTRIBUTES})
    return copy


def unwrap_processor(processor: ProcessorMixin) -> ProcessorMixin:
    return cast_processor(processor, get_base_class(processor))
