"""What the verifier asks of a runtime, and what it gets back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
SampleKey = tuple[str, int | None]
"""A signature, and the number of one of the calls that the user's samples make of it."""

_BYTES_IN_A_MESSAGE = 8 << 20


@dataclass(frozen=True)
class Call:
    signature: str
    inputs: Mapping[str, NDArray[Any]]
    feedback: Mapping[str, str] = field(default_factory=dict)
    """Each of these inputs takes the named output of the previous call, if there was one."""
    sample: int | None = None
    """The call's number among its signature's calls, if it is made of the user's samples."""
    unreturned: frozenset[str] = frozenset()
    """The outputs that the runtime keeps for the next call, and leaves out of the outcome."""

    @property
    def key(self) -> SampleKey:
        return self.signature, self.sample

    def inputs_after(self, before: Tensors) -> Tensors:
        fed_back = {name: before[out] for name, out in self.feedback.items() if before}
        return dict(self.inputs.items()) | fed_back


@dataclass(frozen=True, eq=False)
class LazyInputs(Mapping[str, NDArray[Any]]):
    """A sample's arrays, which are read each time that they are needed."""

    read: Callable[[], Call]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.read().inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.read().inputs)

    def __len__(self) -> int:
        return len(self.read().inputs)

    def items(self) -> Any:
        return self.read().inputs.items()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


def numbered(signature: str, calls: Sequence[Call]) -> list[Call]:
    """Number the calls of a lazy sequence. They hold no arrays, so any number of them is cheap."""
    readers = (partial(calls.__getitem__, number) for number in range(len(calls)))
    return [Call(signature, LazyInputs(read), sample=n) for n, read in enumerate(readers)]


def count_bytes(tensors: Mapping[str, NDArray[Any]]) -> int:
    return sum(each.nbytes for _, each in tensors.items())


def in_messages(calls: Sequence[Call]) -> Iterator[Sequence[Call]]:
    """Split the calls into parts that travel to a worker together. There is at least one."""
    most = _BYTES_IN_A_MESSAGE / max(1, count_bytes(calls[0].inputs)) if calls else 1
    start = 0
    for at, call in enumerate(calls):
        if at - start >= most and not call.feedback:
            yield calls[start:at]
            start = at
    yield calls[start:]


@dataclass(frozen=True)
class Refusal:
    """The outcome of a call that raised an error."""

    reason: str
    lacks_kernel: bool
    """Whether an op has no kernel here, so that the call would fail on any input."""
    needs_onednn: bool = False
    """Whether the kernel is missing only for channels first or for groups, which oneDNN has."""
    is_timeout: bool = False
    remedy: str = ""
    """What would help, if that is known and other inputs would not."""


Outcome = Tensors | Refusal


def tensors_of(outcome: Outcome | None) -> Tensors | None:
    return None if isinstance(outcome, Refusal) else outcome


@dataclass(frozen=True)
class SavedGraph:
    """A SavedModel as TensorFlow is to load it."""

    folder: Path
    tags: tuple[str, ...]
    signatures: tuple[str, ...] = ()
    """The signatures to load, or nothing for all. What only the others need is not loaded."""
    watched: tuple[str, ...] = ()
    """The functions for which it is recorded whether they ran."""
    perturbation: float = 0
    """Each weight is changed by this fraction of itself, up or down as `seed` decides."""
    seed: int = 0
    """The seed for random choices.

    If it is not 0, random ops lose the seeds that they were saved with.
    """
    is_float64: bool = False
    """Whether the ops of the top graph compute in float64 where they have a kernel for it."""


@dataclass(frozen=True)
class Ports:
    """The names of a signature's inputs and outputs, in the order that its author gave them."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
