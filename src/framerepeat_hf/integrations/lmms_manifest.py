"""The entry point for `--model framerepeat`. lmms-eval imports it on every start, so it has no heavy imports."""

from typing import Any


def get_manifest() -> Any:
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest("framerepeat", simple_class_path=f"{__package__}.lmms_model.FrameRepeatModel")
