"""A proxy of the base processor that takes its frames from plans, through public methods and `video_processor`."""

from collections.abc import Sequence
from functools import cache, partial

from transformers import BatchFeature, ProcessorMixin

from ..plan import Plan
from . import get_model_adapter
from .adapter import ModelAdapter, NativeAdapter
from .base_processor import cast_processor, get_base_class
from .messages import ESCAPED_VIDEO_TOKEN


class PlannedVideoProcessor:
    """A replacement for the base video processor that ignores its inputs and returns the outputs for `plans`."""

    def __init__(self, adapter: NativeAdapter, plans: Sequence[Plan], with_pixels: bool) -> None:
        self._adapter, self._plans, self._with_pixels = adapter, plans, with_pixels

    def __getattr__(self, name: str) -> object:
        return getattr(self._adapter.video_processor, name)

    def __call__(self, *_: object, return_metadata: bool = False, **__: object) -> BatchFeature:
        pixel_inputs = self._adapter.build_pixel_inputs(self._plans) if self._with_pixels else {}
        outputs = {**pixel_inputs, **self._adapter.build_metadata_outputs(self._plans)}
        if not return_metadata:
            del outputs["video_metadata"]
        return BatchFeature(outputs)


class _PlannedProcessorMixin:
    video_token: str
    adapter: ModelAdapter
    plans: Sequence[Plan]

    def __call__(self, **kwargs: object) -> BatchFeature:
        return self.adapter.call_processor(super().__call__, self.plans, kwargs)  # type: ignore[misc]

    def replace_video_token(self, video_inputs: BatchFeature, video_idx: int, **kwargs: object) -> str:
        expand = partial(super().replace_video_token, video_idx=video_idx, **kwargs)  # type: ignore[misc]
        return self.adapter.expand_video_token(expand, video_inputs, self.plans[video_idx])

    def get_text_with_replacements(self, *args: object, **kwargs: object) -> tuple[list[str], object]:
        texts, offsets = super().get_text_with_replacements(*args, **kwargs)  # type: ignore[misc]
        return [text.replace(ESCAPED_VIDEO_TOKEN, self.video_token) for text in texts], offsets


@cache
def _create_proxy_class(base_class: type) -> type:
    return type(base_class.__name__, (_PlannedProcessorMixin, base_class), {"__module__": __name__})


def create_planned_processor(
    processor: ProcessorMixin, plans: Sequence[Plan], with_pixels: bool = True
) -> ProcessorMixin:
    """Return a base processor that uses `plans` for its videos and restores each `ESCAPED_VIDEO_TOKEN`."""
    proxy = cast_processor(processor, _create_proxy_class(get_base_class(processor)))
    proxy.adapter, proxy.plans = get_model_adapter(processor), plans
    if isinstance(proxy.adapter, NativeAdapter):
        proxy.video_processor = PlannedVideoProcessor(proxy.adapter, plans, with_pixels)
    return proxy
