"""Convert TensorFlow models to TFLite, and run graph passes on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prelite.api.convert import convert
    from prelite.api.finish import finish
    from prelite.api.inspect import inspect
    from prelite.api.pipeline import Pipeline
    from prelite.api.prepare import prepare
    from prelite.api.verify import verify
    from prelite.formats.io import load, save
    from prelite_passes.analysis.interfaces import InterfaceIndex
    from prelite_passes.errors import PreliteError
    from prelite_passes.fusion import (
        can_compose,
        combine,
        compose,
        fuse_functions,
        has_same_signature,
        lazy_conjunction,
        same_input,
    )

__all__ = [
    "InterfaceIndex",
    "Pipeline",
    "PreliteError",
    "can_compose",
    "combine",
    "compose",
    "convert",
    "finish",
    "fuse_functions",
    "has_same_signature",
    "inspect",
    "lazy_conjunction",
    "load",
    "prepare",
    "same_input",
    "save",
    "verify",
]

# Imported on first use, so that the commands start quickly.
_HOMES = {
    "can_compose": "prelite_passes.fusion",
    "combine": "prelite_passes.fusion",
    "compose": "prelite_passes.fusion",
    "fuse_functions": "prelite_passes.fusion",
    "has_same_signature": "prelite_passes.fusion",
    "lazy_conjunction": "prelite_passes.fusion",
    "same_input": "prelite_passes.fusion",
    "InterfaceIndex": "prelite_passes.analysis.interfaces",
    "Pipeline": "prelite.api.pipeline",
    "PreliteError": "prelite_passes.errors",
    "convert": "prelite.api.convert",
    "finish": "prelite.api.finish",
    "inspect": "prelite.api.inspect",
    "prepare": "prelite.api.prepare",
    "verify": "prelite.api.verify",
    "load": "prelite.formats.io",
    "save": "prelite.formats.io",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prelite' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
