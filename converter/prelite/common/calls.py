"""What the verifier asks of a runtime, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """A call that raised. `lacks_kernel` means that no input would have done better."""

    reason: str
    lacks_kernel: bool


Outcome = Tensors | Refusal
