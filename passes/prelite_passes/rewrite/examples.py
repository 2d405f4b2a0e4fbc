"""The inputs on which a rule is tested."""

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
    """Random values, and the edge values that are tried, lie between `low` and `high`."""
    edges: bool = True
    """Whether edge values such as 0 and infinity are tried."""
    nan: bool = True
    """Whether NaN is among the edge values of an input that has no bounds."""
    batched: bool = True
    """Whether the rule has to work with the first dimension open too."""
    least: int = 0
    """The smallest that an open first dimension may be."""
    hidden: bool = False
    """Whether the model declares every dimension as open."""
    shared: bool = False
    """Whether all uses of this object in an example are one tensor."""
    variable: bool = False
    """Whether the op gets a variable with this value. Its final value is then compared."""
    adjust: Callable[[Any], Any] | None = None
    """Turns the random array into one that the op accepts, for example by sorting it."""


def floats(*shape: int, **more: Any) -> Input:
    """Describes an input that is tried on random values and on edge values."""
    return Input(shape, **more)


def usual(*shape: int, **more: Any) -> Input:
    """Describes an input without edge values, for an op whose result on them is not defined."""
    return Input(shape, edges=False, **more)


def fixed(*shape: int, **more: Any) -> Input:
    """Describes an input without edge values whose first dimension is never open, like weights."""
    return Input(shape, edges=False, batched=False, **more)


def integers(*shape: int, low: int = 0, high: int, dtype: str = "int32", **more: Any) -> Input:
    """Describes an input of integers from `low` up to, but not including, `high`."""
    return Input(shape, dtype, low, high, **more)


@dataclass(frozen=True)
class Example:
    """One call of an op, which the tests run with and without the rule."""

    operands: tuple[Any, ...]
    """Each operand is an `Input`, a constant, an `Example` for its result, or a list of those."""
    attrs: dict[str, Any] = field(default_factory=dict)
    op: str = ""
    """The op to run. If it is empty, the example runs once for each of the rule's ops."""
    relative: float = 1e-5
    absolute: float = 1e-30
    """Each value may be off by the relative error plus the absolute error."""
    xla: bool = False
    """Whether to run the op with XLA, because TensorFlow has no other CPU kernel for it."""
    random: bool = False
    """Whether the results are random, so that only their distribution is compared."""
    results: int | None = None
    """How many of the first results are compared. None stands for all of them."""
    quantize: str | None = None
    """For a rule on `tfl` ops: the value of `--quantize` with which the example's file is made."""


def example(
    *operands: Any,
    op: str = "",
    relative: float = 1e-5,
    absolute: float = 1e-30,
    xla: bool = False,
    random: bool = False,
    results: int | None = None,
    quantize: str | None = None,
    **attrs: Any,
) -> Example:
    """Describes one call of an op. Keywords that `Example` lacks are the op's attributes."""
    return Example(operands, attrs, op, relative, absolute, xla, random, results, quantize)
