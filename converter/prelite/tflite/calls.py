"""What the verifier asks of a runtime, and what it gets back."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Call:
    signature: str
    inputs: Tensors


@dataclass(frozen=True)
class Refusal:
    """A call that raised. `lacks_kernel` means that no input would have done better."""

    reason: str
    lacks_kernel: bool


Outcome = Tensors | Refusal
