"""Computing in floats those ops of an int8 file that XNNPACK takes only in floats."""

import math
from collections.abc import Callable

import numpy as np

from prelite_passes.ir import Function, Module, Node, Type, Value
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.tfl import ACTIVATIONS, named
from prelite_passes.optimization.arithmetic.float_regions import ops_for_floats, quantized_floats
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.pipeline import Context
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.quantizable import quantizable_functions
from prelite_passes.targets import Target

_TINY = 1e-18
_MOST_WIDENED = 64
"""A larger constant takes less room in 8 bits, behind a DEQUANTIZE."""
_BOUNDS: dict[str, tuple[str, Callable[[float, float], float]]] = {
    "tfl.rsqrt": ("tfl.maximum", lambda low, high: max(high, _TINY) ** -2),
    "tfl.log": ("tfl.maximum", lambda low, high: max(math.exp(low), _TINY**2)),
    "tfl.exp": ("tfl.minimum", lambda low, high: math.log(max(high, _TINY))),
}
"""For each op that saturates in integers, the op and the bound that limit its float operand.

The bound follows from the result's range. Without it, an epsilon that was rounded to 0 would give
infinity or NaN.
"""
_WITH_ACTIVATION = named("add mul sub")
_NEVER_NEGATIVE = named("abs complex_abs exp sqrt square squared_difference")
_ACTIVATION = "fused_activation_function"


@rewrites_graph(
    because="XNNPACK leaves the int8 form of these ops to plain kernels, and takes the float form"
)
def slow_ops_in_floats(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    count = 0
    for function in quantizable_functions(module):
        if chosen := ops_for_floats(function, target.table):
            count += len(chosen) * _Rewriter(function, chosen).run(budget)
    return count


class _Rewriter:
    """Builds a new body in which the chosen ops compute in floats.

    The function does not change until the budget has allowed it.
    """

    def __init__(self, function: Function, chosen: set[Node]) -> None:
        self._function, self._chosen = function, chosen
        self._body = NewBody(function)
        self._floats: dict[Value, Value] = {}
        """Maps a quantized value of the old function to its float equivalent."""
        self._replacements: dict[Value, Value] = {}

    def run(self, budget: SizeBudget) -> bool:
        old, operands = self._function.body.nodes, dict[Node, list[Value]]()
        for node in old:
            if node in self._chosen:
                self._add_in_floats(node)
            elif node.op == opcodes.DEQUANTIZE and node.inputs[0].node in self._chosen:
                self._replacements[node.output] = self._floats[node.inputs[0]]
            else:
                operands[node] = list(map(self._as_it_was, node.inputs))
                self._body.nodes.append(node)
        results = list(map(self._as_it_was, self._function.body.results))
        read = {v for node in self._body.nodes for v in operands.get(node, node.inputs)}
        bypassed = {value.node for value in self._floats.keys() - read - set(results)}
        droppable = {opcodes.QUANTIZE, *opcodes.CONSTANTS}
        new = [n for n in self._body.nodes if n not in bypassed or n.op not in droppable]
        if not budget.allows(list(set(old) - set(new)), list(set(new) - set(old))):
            return False
        for node, inputs in operands.items():
            node.inputs = inputs
        self._body.nodes = new
        self._body.finish(results)
        return True

    def _as_it_was(self, value: Value) -> Value:
        if value.node in self._chosen and value not in self._replacements:
            floats = self._floats[value]
            self._replacements[value] = self._add(opcodes.QUANTIZE, [floats], value, value.type)
        return self._replacements.get(value, value)

    def _as_floats(self, value: Value) -> Value:
        if not value.type.quantization:
            return self._as_it_was(value)
        if value not in self._floats:
            self._floats[value] = self._widened(value)
        return self._floats[value]

    def _widened(self, value: Value) -> Value:
        if source := quantized_floats(value):
            is_signed = source.node.op not in _NEVER_NEGATIVE
            return self._clipped(self._as_it_was(source), value, is_signed=is_signed)
        is_small = math.prod(tensors.default_shape(value)) <= _MOST_WIDENED
        if is_small and (array := tensors.real_array(value)) is not None:
            return self._body.add(tensors.new_constant(value.node.name, np.asarray(array, "f")))
        return self._add(opcodes.DEQUANTIZE, [value], value)

    def _add_in_floats(self, node: Node) -> None:
        inputs = list(map(self._as_floats, node.inputs))
        if node.op == opcodes.QUANTIZE:
            is_signed = _implied_activation(node.inputs[0]) != _implied_activation(node.output)
            self._floats[node.output] = self._clipped(inputs[0], node.output, is_signed=is_signed)
            return
        if node.op in _BOUNDS:
            inputs = [self._bounded(inputs[0], node)]
        types = [Type(FLOAT32, value.type.shape) for value in node.outputs]
        new = Node(node.op, node.name, inputs, types, node.attrs.without())
        self._body.nodes.append(new)
        self._floats.update(zip(node.outputs, new.outputs, strict=True))
        if node.op in _WITH_ACTIVATION and node.attrs.get(_ACTIVATION, "NONE") in ("NONE", "RELU"):
            own = node.attrs.get(_ACTIVATION, "NONE")
            new.attrs[_ACTIVATION] = _implied_activation(node.output) or own

    def _bounded(self, x: Value, node: Node) -> Value:
        op, operand_for = _BOUNDS[node.op]
        bound = np.array(operand_for(*_range(node.output)), np.float32)
        constant = self._body.add(tensors.new_constant(f"{node.name};bound", bound))
        return self._add(op, [x, constant], node.output)

    def _clipped(self, floats: Value, like: Value, *, is_signed: bool) -> Value:
        activation = _implied_activation(like)
        if activation == "RELU6" or (activation and is_signed):
            return self._add(ACTIVATIONS[activation], [floats], like)
        return floats

    def _add(self, op: str, inputs: list[Value], like: Value, type: Type | None = None) -> Value:
        name = f"{tensors.name_of(like)};{op.removeprefix(opcodes.PREFIX)}"
        value = tensors.new_operator(op, name, inputs, type or Type(FLOAT32, like.type.shape))
        tensors.set_fields(value, shape=tensors.fields_of(like).get("shape"))
        return self._body.add(value)


def _range(value: Value) -> tuple[float, float]:
    encoding = Encoding.of_value(value)
    assert encoding, "`ops_for_floats` has checked this"
    return encoding.range


def _implied_activation(value: Value) -> str | None:
    """Return the activation that the value's quantized range implies, or None.

    Some quantizers drop a ReLU, since a range that starts at 0 clips in the same way.
    """
    low, high = _range(value)
    if low < 0:
        return None
    return "RELU6" if math.isclose(high, 6, rel_tol=1e-3) else "RELU"
