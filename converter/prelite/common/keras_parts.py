"""A Keras model whose architecture and weights lie in separate files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

BROWSER = "tfjs-layers"
"""What the version starts with if TensorFlow.js itself saved the model."""


@dataclass(frozen=True)
class KerasParts:
    config: dict[str, Any]
    version: str
    backend: str
    """The Keras backend. It and the version are empty if the architecture does not state them."""
    weights: Path | Mapping[str, NDArray[Any]]
    """An HDF5 file, or the arrays under the names that TensorFlow.js has for them."""
