"""What the verifier asks of a runtime, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Call:
    signature: str
    inputs: Tensors
    feedback: Mapping[str, str] = field(default_factory=dict)
    """Each of these inputs takes the named output of the call before, if there was one."""

    def inputs_after(self, before: Tensors) -> Tensors:
        return self.inputs | {name: before[out] for name, out in self.feedback.items() if before}


@dataclass(frozen=True)
class Refusal:
    """The outcome of a call that raised an error."""

    reason: str
    lacks_kernel: bool
    """Whether an op has no kernel here, so that the call would fail on any input."""
    needs_onednn: bool = False
    """Whether the kernel is missing only for channels first or for groups, which oneDNN has."""
    is_timeout: bool = False


Outcome = Tensors | Refusal


@dataclass(frozen=True)
class SavedGraph:
    """A SavedModel as TensorFlow is to load it."""

    folder: Path
    tags: tuple[str, ...]
    signatures: tuple[str, ...] = ()
    """Empty for all. What only the others need is not loaded."""
    watched: tuple[str, ...] = ()
    """The functions of which it is recorded whether they ran."""
    perturbation: float = 0
    """Each weight is changed by this fraction of itself, up or down as `seed` decides."""
    seed: int = 0
    """Unless 0, random ops lose the seeds that they were saved with."""
    is_float64: bool = False
    """Whether the ops of the top graph compute in float64 where they have a kernel for it."""


@dataclass(frozen=True)
class Ports:
    """The names of a signature's inputs and outputs, in the order that its author gave them."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
