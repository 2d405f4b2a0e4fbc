"""The inputs on which a rule is compared with TensorFlow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Input:
    """An operand that the model takes as an input. Any other operand is a constant."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf
    """Values are drawn from between these, and so are the edge values that are tried."""
    edges: bool = True
    nan: bool = True
    """Whether NaN is among the edge values of an input that has no bounds."""
    batched: bool = True
    """Whether the rule has to work with the first dimension open too."""
    least: int = 0
    """The smallest that an open first dimension may be."""
    hidden: bool = False
    """The model does not say what its sizes are."""
    shared: bool = False
    """Each use of this object in an example is the same tensor."""
    variable: bool = False
    """The op gets a variable with this value, whose value afterwards is compared."""
    adjust: Callable[[Any], Any] | None = None
    """Turns the drawn array into one that the op accepts, by sorting it, say."""


def floats(*shape: int, **more: Any) -> Input:
    return Input(shape, **more)


def usual(*shape: int, **more: Any) -> Input:
    """With no edge values, for an op that sums and so has no one answer to an infinity."""
    return Input(shape, edges=False, **more)


def fixed(*shape: int, **more: Any) -> Input:
    """As `usual`, and with no batch, as weights have none."""
    return Input(shape, edges=False, batched=False, **more)


def integers(*shape: int, low: int = 0, high: int, dtype: str = "int32", **more: Any) -> Input:
    """From `low` up to, but not including, `high`."""
    return Input(shape, dtype, low, high, **more)


@dataclass(frozen=True)
class Example:
    operands: tuple[Any, ...]
    """Each is an `Input`, a constant, an `Example` whose result it is, or a list of those."""
    attrs: dict[str, Any] = field(default_factory=dict)
    op: str = ""
    """Empty for each of the rule's ops."""
    relative: float = 1e-5
    absolute: float = 1e-30
    """The error that each value may have."""
    xla: bool = False
    """TensorFlow has only a compiled kernel for it on a CPU."""
    random: bool = False
    """Only the distribution of the results can match."""
    results: int | None = None
    """How many of the results mean something, if not all do."""


def example(
    *operands: Any,
    op: str = "",
    relative: float = 1e-5,
    absolute: float = 1e-30,
    xla: bool = False,
    random: bool = False,
    results: int | None = None,
    **attrs: Any,
) -> Example:
    return Example(operands, attrs, op, relative, absolute, xla, random, results)
