"""Lazy loading of the speech models, which all processors of a process share."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from cachetools import LRUCache

from ..generation.loading import load_model_strict, resolve_commit
from ..scoring import ScorerConfig
from ..scoring.encoders import hash_file_states
from ..utils.runtime import resolve_device
from ..utils.storage import get_file_hash, hash_values, list_model_files

_shared_models: LRUCache[str, Any] = LRUCache(4)
_shared_models_lock = threading.Lock()


class LazyModel:
    """A frozen float32 model whose weights are loaded only when a result is not cached."""

    auto_class: ClassVar[Any]
    preprocessor_class: ClassVar[Any]

    def __init__(self, name: str, device: torch.device, hub_kwargs: dict[str, Any]) -> None:
        self.name, self.device, self._lock = name, device, threading.Lock()
        if os.path.isdir(name):
            self._hub_kwargs = hub_kwargs
            self.fingerprint = hash_values({file.name: get_file_hash(file) for file in list_model_files(name)})
        else:
            self._hub_kwargs = hub_kwargs | {"revision": resolve_commit(name, **hub_kwargs)}
            self.fingerprint = hash_values(name, self._hub_kwargs["revision"])

    @classmethod
    def get_shared(cls, name: str, config: ScorerConfig) -> Self:
        """Return the instance for the Hub id or directory `name`, on the device of `config`."""
        name, device = os.path.expanduser(name), resolve_device(config.device)
        key = hash_values(cls.__name__, name, hash_file_states(name), device, config.hub_kwargs)
        with _shared_models_lock:
            if key not in _shared_models:
                _shared_models[key] = cls(name, device, config.hub_kwargs)
            return _shared_models[key]

    @cached_property
    def preprocessor(self) -> Any:
        return self.preprocessor_class.from_pretrained(self.name, **self._hub_kwargs)

    @cached_property
    def model(self) -> Any:
        # Loading initializes weights, which must not advance the caller's random state.
        with torch.inference_mode(False), torch.random.fork_rng([]):
            model = load_model_strict(self.auto_class, self.name, dtype=torch.float32, **self._hub_kwargs)
            return model.requires_grad_(False).to(self.device)

    @contextmanager
    def run_inference(self) -> Iterator[None]:
        """Serialize threads, and disable a caller's autocast, which must not change cached results."""
        with self._lock, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield
