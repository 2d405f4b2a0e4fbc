"""Convert TensorFlow models to TFLite, and run graph passes on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prelite.conversion import convert
    from prelite.formats.io import load, save
    from prelite.pipelines import Pipeline
    from prelite_passes.errors import PreliteError
    from prelite_passes.selection.interfaces import InterfaceIndex

__all__ = ["InterfaceIndex", "Pipeline", "PreliteError", "convert", "load", "save"]

# Imported on first use, so that the commands start quickly.
_HOMES = {
    "InterfaceIndex": "prelite_passes.selection.interfaces",
    "Pipeline": "prelite.pipelines",
    "PreliteError": "prelite_passes.errors",
    "convert": "prelite.conversion",
    "load": "prelite.formats.io",
    "save": "prelite.formats.io",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prelite' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
