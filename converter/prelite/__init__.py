"""Convert TensorFlow models to TFLite, and run graph passes on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prelite.checking import verify
    from prelite.conversion import convert
    from prelite.finishing import finish
    from prelite.formats.io import load, save
    from prelite.inspection import inspect
    from prelite.pipelines import Pipeline
    from prelite.rewriting import prepare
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
    from prelite_passes.selection.interfaces import InterfaceIndex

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
    "InterfaceIndex": "prelite_passes.selection.interfaces",
    "Pipeline": "prelite.pipelines",
    "PreliteError": "prelite_passes.errors",
    "convert": "prelite.conversion",
    "finish": "prelite.finishing",
    "inspect": "prelite.inspection",
    "prepare": "prelite.rewriting",
    "verify": "prelite.checking",
    "load": "prelite.formats.io",
    "save": "prelite.formats.io",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prelite' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
