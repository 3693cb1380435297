"""An adapter for scoring frames without a model or a processor."""

import sys
from typing import NoReturn

from ..video.frames import Size, limit_shorter_side
from ..video.sampling_config import SamplingConfig
from .adapter import ModelAdapter, ProcessorKwargs

MAX_SHORTER_SIDE = 512


class NullAdapter(ModelAdapter):
    name = "no model"
    context_length = sys.maxsize
    has_default_sampling = False
    supports_appended_frames = True

    def __init__(self) -> None:
        super().__init__(processor=None)

    def get_decoding_size(self, frame_count: int, size: Size, config: SamplingConfig, kwargs: ProcessorKwargs) -> Size:
        return limit_shorter_side(size, MAX_SHORTER_SIDE)

    def count_unit_tokens(self, size: Size) -> int:
        return 0

    def count_appended_tokens(self, size: Size) -> int:
        return 0

    def encode_units(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("NullAdapter cannot compute vision features, because it has no model.")
