"""Frozen encoders for frames and questions."""

import os
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..generation.loading import resolve_commit
from ..utils.caches import DiskCache, FeatureCache, Tensors
from ..utils.generic import disable_gc
from ..utils.onednn import use_onednn_linear
from ..utils.storage import get_file_hash, get_file_state, hash_values, list_model_files
from ..video import Size, Video, VideoSource, resize_frames
from .base import Frames, iterate_chunks
from .candidates import CandidateFrames, group_duplicate_runs
from .feature_cache import Features, FrameFeatureCache

OPEN_CLIP_PREFIX = "open_clip:"
CACHE_BYTES = 128 * 2**20
FRAMES_PER_CHUNK = 32
# A frame is static if no block mean differs from the previous distinct frame by more than codec noise (0 to 255).
STATIC_BLOCK_SIZE, MAX_STATIC_DIFFERENCE = 4, 4
LETTERS_PER_IDEOGRAPH = 3


def list_encoder_files(name: str) -> list[Path]:
    """Return the local files that the encoder `name` refers to."""
    weights = name.partition("/")[2]
    if name.startswith(OPEN_CLIP_PREFIX) and os.path.isfile(weights):
        return [Path(weights)]
    return list_model_files(name.removeprefix(f"{OPEN_CLIP_PREFIX}local-dir:"))


def hash_file_states(*names: str | None) -> str:
    """Hash the paths and file system metadata of the encoders' local files, without reading them."""
    files = [file for name in names if name for file in list_encoder_files(name)]
    return hash_values([(os.path.abspath(file), get_file_state(file)) for file in files])


class Encoder(ABC):
    """An image and text encoder that loads each tower lazily and caches features in bounded memory."""

    input_size: Size
    mean: Sequence[float]
    std: Sequence[float]
    image_tower: torch.nn.Module
    text_tower: torch.nn.Module
    draft_encoder: "Encoder | None" = None  # a faster approximation of the frame features
    cpu_batch_size = 4

    def __init__(
        self, name: str, text_name: str | None, device: torch.device, dtype: torch.dtype, hub: dict[str, Any]
    ) -> None:
        self.name, self.text_name, self.device, self.dtype, self._hub_kwargs = name, text_name, device, dtype, hub
        self._file_state_hash, self._commits = hash_file_states(name, text_name), dict[str, str]()
        self._cache, self._frame_features = FeatureCache(CACHE_BYTES), FrameFeatureCache()
        self._frame_list_features: WeakKeyDictionary[VideoSource, dict[Size, Features]] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._is_loaded = False
        self._placed_towers: set[torch.nn.Module] = set()

    @contextmanager
    def _wrap_load_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            raise OSError(
                f"The frame encoder {self.name} could not be loaded ({error}). Check the name and "
                "your access to the Hub, or use a scorer without this encoder, such as scorer='probe'."
            ) from error

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the dtype and of the weights' version: the local files' content, or a Hub commit."""
        versions: list[object] = []
        with self._wrap_load_errors():
            for name in filter(None, (self.name, self.text_name)):
                local_hashes = {file.name: get_file_hash(file) for file in list_encoder_files(name)}
                versions.append((name, local_hashes or self._resolve_hub_version(name)))
            self._verify_files_unchanged()
        return hash_values(versions, self.dtype)

    def _get_pinned_hub_kwargs(self, repo_id: str) -> dict[str, Any]:
        """Return Hub kwargs that pin one commit of `repo_id`, so that its files match the fingerprint."""
        if os.path.isdir(repo_id):
            return self._hub_kwargs
        with self._lock:
            if repo_id not in self._commits:
                self._commits[repo_id] = resolve_commit(repo_id, **self._hub_kwargs)
        return self._hub_kwargs | {"revision": self._commits[repo_id]}

    def _resolve_hub_version(self, name: str) -> str | None:
        return self._get_pinned_hub_kwargs(name).get("revision")

    def _verify_files_unchanged(self) -> None:
        if hash_file_states(self.name, self.text_name) != self._file_state_hash:
            raise OSError(f"the local files of encoder={self.name!r} changed after it was opened")

    def load_weights(self) -> None:
        with self._lock, self._wrap_load_errors(), torch.inference_mode(False):
            if not self._is_loaded:
                with disable_gc():
                    self._load_components()
                self._verify_files_unchanged()
                self._is_loaded = True

    @contextmanager
    def _activate_tower(self, tower: torch.nn.Module) -> Iterator[None]:
        """Move `tower` to the device on first use, so that unused memory-mapped weights are never read."""
        layers = [layer for layer in tower.modules() if isinstance(layer, torch.nn.Linear)]
        with self._lock, torch.inference_mode(False):
            if tower not in self._placed_towers:
                tower.to(self.device)
                for layer in layers:
                    layer.to(self.dtype)
                self._placed_towers.add(tower)
        # Entered in fp32 too, to disable any enclosing autocast, which must not change the features.
        is_reduced = self.dtype != torch.float32
        autocast = torch.autocast(self.device.type, self.dtype if is_reduced else None, enabled=is_reduced)
        with autocast, use_onednn_linear(layers[0].weight) if layers else nullcontext():
            yield

    def supports_language(self, text: str) -> bool:
        """Return whether `text` has letters, mostly in a script that the encoder was trained on."""
        letters = [letter for letter in text if letter.isalpha()]
        latin_count = sum(unicodedata.name(letter, "").startswith("LATIN") for letter in letters)
        weights = [LETTERS_PER_IDEOGRAPH if unicodedata.east_asian_width(letter) == "W" else 1 for letter in letters]
        if latin_count >= sum(weights) - latin_count:
            return bool(letters)
        with self._wrap_load_errors():
            return self._is_multilingual()

    @torch.no_grad()
    def encode_frames(self, frames: Frames, disk: DiskCache | None = None) -> torch.Tensor:
        """Return unnormalized features (N, d) on the CPU. Features of files are also cached in `disk`."""
        if not isinstance(frames, CandidateFrames):
            return torch.cat([self._encode_video(video, disk) for video in iterate_chunks(frames)])
        if not frames.source.fingerprint:
            # Image files are cached by index while their source is open. Frames in memory can be mutated.
            by_size = self._frame_list_features.setdefault(frames.source, {}) if frames.source.is_immutable else {}
            return self._encode_candidates(frames, by_size.setdefault(frames.size, {}), disk)
        key = self._get_index_key(frames.source.fingerprint, None if frames.allows_approximation else frames.size)
        cached = self._frame_features.get(key, disk)
        try:
            return self._encode_candidates(frames, cached, None)
        finally:
            # Partial results survive an interruption.
            self._frame_features.put(key, cached, disk)

    def load_indexed_features(self, source_fingerprint: str, disk: DiskCache | None) -> Features:
        """Return a file's cached features from `allows_approximation=True` by frame index, without decoding it."""
        return self._frame_features.get(self._get_index_key(source_fingerprint, None), disk)

    def _get_index_key(self, source_fingerprint: str, size: Size | None) -> str:
        """`size` is None for approximate features, which are decoded at the encoder's input size."""
        return hash_values(self.fingerprint, source_fingerprint, size or "rough")

    def _encode_candidates(self, frames: CandidateFrames, cached: Features, disk: DiskCache | None) -> torch.Tensor:
        """Return the features of `frames`, and add the missing ones to `cached`."""
        missing = replace(frames, frame_indices=sorted(set(frames.frame_indices) - cached.keys()))
        videos: Iterable[Video] = missing
        if missing and frames.allows_approximation and frames.source.fingerprint:
            self.load_weights()
            chunks = replace(missing, size=self.input_size).iterate_chunks(FRAMES_PER_CHUNK)
            videos = map(_deduplicate_static_frames, chunks)
        rows = (row for video in videos for row in self._encode_video(video, disk))
        cached.update(zip(missing.frame_indices, rows, strict=True))
        return torch.stack([cached[frame_index] for frame_index in frames.frame_indices])

    def _encode_video(self, video: Video, disk: DiskCache | None) -> torch.Tensor:
        def encode_batch(batch: list[int]) -> list[Tensors]:
            self.load_weights()
            # Resized without cropping, since a center crop would remove the sides of a wide video.
            pixels = resize_frames(video.frames[batch], self.input_size).to(self.device) / 255
            mean, std = (torch.tensor(values, device=self.device)[:, None, None] for values in (self.mean, self.std))
            with self._activate_tower(self.image_tower):
                return [{"features": row} for row in self._encode_pixels((pixels - mean) / std).float().cpu()]

        batch_size = self.cpu_batch_size if self.device.type == "cpu" else 64
        disk = disk if video.from_images else None
        namespace = f"frames-{self.fingerprint}" if disk else ""
        values = self._cache.get_or_compute(list(video.digests), encode_batch, batch_size, disk, namespace)
        return torch.stack([value["features"] for value in values])

    @torch.no_grad()
    def encode_text(self, text: str, disk: DiskCache | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return token features (L, d) and the pooled feature (d,). Long text is encoded in chunks."""

        def encode_batch(_: list[int]) -> list[Tensors]:
            self.load_weights()
            with self._activate_tower(self.text_tower):
                tokens, mask, pooled = (output.cpu() for output in self._encode_chunks(text))
            weights = mask.sum(1, keepdim=True) / mask.sum()
            return [{"tokens": tokens[mask.bool()].float(), "pooled": (pooled.float() * weights).sum(0)}]

        namespace = f"text-{self.fingerprint}" if disk else ""
        (value,) = self._cache.get_or_compute([hash_values(text)], encode_batch, 1, disk, namespace)
        return value["tokens"], value["pooled"]

    def _is_multilingual(self) -> bool:
        return False

    @abstractmethod
    def _load_components(self) -> None: ...

    @abstractmethod
    def _encode_pixels(self, pixels: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _encode_chunks(self, text: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return token features (chunks, L, d), their mask (chunks, L) and pooled features (chunks, d)."""


def _deduplicate_static_frames(video: Video) -> Video:
    """Replace each run of static frames with copies of its first frame, so that it is encoded once."""
    blocks = torch.nn.functional.avg_pool2d(video.frames.float(), STATIC_BLOCK_SIZE)
    indices = group_duplicate_runs(blocks, lambda frame, first: (frame - first).abs().max() <= MAX_STATIC_DIFFERENCE)
    return video.take(indices)
