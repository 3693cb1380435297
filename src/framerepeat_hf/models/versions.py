"""Checks for features that require a newer transformers than the package's minimum version."""

import transformers
from packaging.version import Version

# Adds `sanitize_control_tokens`, and `cache=` and `mm_encoder_outputs=`, which older models silently ignore.
REQUIRED_VERSION = "5.27"
VERSION_ERROR = f"transformers {REQUIRED_VERSION} or newer is required"


def is_transformers_5_27_available() -> bool:
    return Version(transformers.__version__).release >= Version(REQUIRED_VERSION).release


def require_newer_transformers(feature: str) -> None:
    if not is_transformers_5_27_available():
        raise ImportError(f"{VERSION_ERROR} for {feature}, found version {transformers.__version__}.")
