"""Finding the values that are an elementwise function of one tensor, and evaluating them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prelite_passes.ir import Array, Function, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import activation_of


def _gelu(x: Array, approximate: bool = False) -> Any:
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in [
            "abs",
            "add",
            "ceil",
            "cos",
            "equal",
            "exp",
            "floor",
            "greater",
            "greater_equal",
            "less",
            "less_equal",
            "log",
            "logical_and",
            "logical_not",
            "logical_or",
            "maximum",
            "minimum",
            "not_equal",
            "round",
            "sign",
            "sin",
            "sqrt",
            "square",
            "tanh",
        ]
    },
    "div": np.divide,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "gelu": _gelu,
    "hard_swish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "leaky_relu": lambda x, alpha=0: np.where(x > 0, x, alpha * x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "relu_0_to_1": lambda x: x.clip(0, 1),
    "relu_n1_to_1": lambda x: x.clip(-1, 1),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select": np.where,
    "select_v2": np.where,
    "sub": np.subtract,
}
ELEMENTWISE = {f"tfl.{name}": function for name, function in _IN_NUMPY.items()}
_OPTIONS = "alpha", "approximate"


def numpy_function(node: Node) -> Callable[..., Array]:
    """What an op in `ELEMENTWISE` computes, with its options and its fused activation."""
    options = {key: node.attrs[key] for key in _OPTIONS if key in node.attrs}
    function = ELEMENTWISE[node.op]
    activation = _IN_NUMPY.get(activation_of(node).lower(), np.asarray)

    def compute(*operands: Any) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(activation(function(*operands, **options)))

    return compute


@dataclass
class Formula:
    """Elementwise ops that read only `source`, scalar constants and each other."""

    source: Value
    nodes: Sequence[Node]
    """The ops in the order in which they run. The last one gives the result."""
    _steps: list[tuple[Value, Callable[..., Array], list[Any]]] = field(init=False)
    """Each node's result, function and operands, as they were before the quantizer changed it."""

    def __post_init__(self) -> None:
        self._steps = [
            (node.output, numpy_function(node), [(v, _scalar(v)) for v in node.inputs])
            for node in self.nodes
        ]

    def __call__(self, x: Array) -> Array:
        known = {self.source: x}
        for result, function, operands in self._steps:
            known[result] = function(*(known.get(value, number) for value, number in operands))
        return known[result]


class Formulas:
    """The formulas of one function. Each reaches as far back as it can."""

    def __init__(self, function: Function) -> None:
        self._positions = {node: at for at, node in enumerate(function.body.nodes)}
        self.sources: dict[Node, Value] = {}
        """For each op that is part of a formula, the tensor that it is a function of."""
        for node in function.body.nodes:
            if node.op in ELEMENTWISE and activation_of(node).lower() in ("none", *_IN_NUMPY):
                computed = [each for each in node.inputs if _scalar(each) is None]
                sources = {self.sources.get(each.node, each) for each in computed}
                if len(sources) == 1 and _is_source(source := sources.pop(), node):
                    self.sources[node] = source

    def ending_in(self, last: Node) -> Formula:
        nodes = ancestors([last], lambda n: [v.node for v in n.inputs if v.node in self.sources])
        return Formula(self.sources[last], sorted(nodes, key=self._positions.__getitem__))


def _is_source(value: Value, node: Node) -> bool:
    """Whether a table that is indexed by the value could give the node's result.

    The ranks must match: a constant of one element may still add axes, and a table would not.
    """
    has_rank = len(value.type.shape or ()) == len(node.output.type.shape or ())
    return has_rank and tensors.is_float(value) and not tensors.is_constant(value)


def _scalar(value: Value) -> float | None:
    array = tensors.float_array(value)
    return float(array.item()) if array is not None and array.size == 1 else None
