"""Frame selection: a `Strategy` turns a `VideoRequest` and a query into a `Plan`."""

from . import emphasis, revisor  # noqa: F401 (importing a strategy registers its action)
from .auto import AutoStrategy
from .base import Strategy
from .config import ProcessorConfig
from .focus import FocusStrategy
from .request import VideoRequest
from .uniform import UniformStrategy

__all__ = ["AutoStrategy", "FocusStrategy", "ProcessorConfig", "Strategy", "UniformStrategy", "VideoRequest"]
