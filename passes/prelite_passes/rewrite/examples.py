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
    adjust: Callable[[Any], Any] | None = None
    """Turns the drawn array into one that the op accepts, by sorting it, say."""


def floats(*shape: int, **more: Any) -> Input:
    return Input(shape, **more)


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


def example(
    *operands: Any, op: str = "", relative: float = 1e-5, absolute: float = 1e-30, **attrs: Any
) -> Example:
    return Example(operands, attrs, op, relative, absolute)
