"""This module finds which excuses for a difference can apply to which inputs and outputs."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from prelite_passes.ir import DType, Module, Node, Tensor, Value, walk
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.opcodes import IDENTITIES, WHILES
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ops.tfl import tensorflow_op

_ANGLES = {"Angle", "Atan2"}
_RANKINGS = {
    *("CombinedNonMaxSuppression", "NonMaxSuppression", "TopK", "TopKV2"),
    *(f"NonMaxSuppressionV{version}" for version in range(2, 6)),
    *("tfl.non_max_suppression_v4", "tfl.non_max_suppression_v5", "tfl.topk_v2"),
}
_EQUALITIES = {"Equal", "NotEqual", "ApproximateEqual", "Unique", "UniqueV2", "UniqueWithCounts"}
_COMPARISONS = {*_EQUALITIES, "Greater", "GreaterEqual", "Less", "LessEqual"}
_STEPS = {
    *_COMPARISONS,
    *("Bitcast", "Bucketize", "Cast", "Ceil", "Floor", "FloorDiv", "FloorMod", "Mod", "Pow"),
    *("AsString", "HistogramFixedWidth", "LowerBound", "UpperBound", "TruncateDiv", "TruncateMod"),
}
"""The result of these ops may jump where their operand is a whole number."""
_WEIGHTED = ("MatMul", "Conv", "Einsum", "conv", "matmul", "fully_connected")
"""An op with one of these in its name rounds its sums, so no exact value passes through it."""
_MOST_COMPARED_VALUES = 4096

Port = tuple[str, str]
"""The name of a signature, and that of one of its inputs or outputs."""


class _Signature(Protocol):
    @property
    def inputs(self) -> Mapping[str, Value]: ...
    @property
    def outputs(self) -> Mapping[str, Value]: ...


@dataclass(frozen=True)
class Dataflow:
    """What the inputs of a source reach, and what its outputs are computed from."""

    angles: frozenset[Port] = frozenset()
    """The outputs behind an angle. That of a zero depends on its sign, where kernels differ."""
    rankings: frozenset[Port] = frozenset()
    """The outputs behind an op that orders candidates by their scores."""
    tested_for_equality: frozenset[Port] = frozenset()
    """The inputs that reach an equality test before any weighted op, as a mask's input does."""
    continuous: frozenset[Port] = frozenset()
    """The inputs for which whole numbers are values like any other, such as pixels."""
    compared_values: frozenset[float] = frozenset()
    """The constants with which inputs are compared before any weighted op."""
    loops: tuple[str, ...] = ()


def dataflow_of(
    module: Module, signatures: Mapping[str, _Signature], nodes: Iterable[Node]
) -> Dataflow:
    """`nodes` are those that can run, in any function. The module may be of either dialect."""
    ops = {node: _ops_within(module, node) for node in nodes}

    def outputs_behind(kinds: Collection[str]) -> frozenset[Port]:
        found = {node for node, own in ops.items() if not own.isdisjoint(kinds)}
        return frozenset(
            (name, key)
            for name, signature in signatures.items()
            for key, value in signature.outputs.items()
            if found and not found.isdisjoint(ancestors([_origin(value)], _operands))
        )

    def exact_sources(kinds: Collection[str]) -> Collection[Node]:
        tests = (node for node, own in ops.items() if not own.isdisjoint(kinds))
        return ancestors(tests, _exact_operands)

    inputs = {
        (n, key): _origin(v) for n, each in signatures.items() for key, v in each.inputs.items()
    }
    equal, stepped = exact_sources(_EQUALITIES), exact_sources(_STEPS)
    return Dataflow(
        outputs_behind(_ANGLES),
        outputs_behind(_RANKINGS),
        frozenset(port for port, node in inputs.items() if node in equal),
        frozenset(port for port, node in inputs.items() if node not in stepped),
        frozenset(_float_constants(exact_sources(_COMPARISONS))),
        loops_among(ops),
    )


def loops_among(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Return the names of the loops."""
    loops = (node for node in nodes if node.op in WHILES or node.op == opcodes.WHILE)
    return tuple(dict.fromkeys(node.name for node in loops))


def _ops_within(module: Module, node: Node) -> set[str]:
    """Return the ops on floats among this node and all the nodes that it may run."""
    pending, seen, ops = [node], set[str](), set()
    while pending:
        each = pending.pop()
        if any(map(_is_inexact, each.inputs)):
            ops.add(tensorflow_op(each))
        for name in set(named_functions(each.attrs)) - seen:
            seen.add(name)
            pending += walk(module.functions[name]) if name in module.functions else ()
    return ops


def _is_inexact(value: Value) -> bool:
    dtype = value.type.dtype
    is_float = isinstance(dtype, DType) and dtype.numpy is not None and dtype.numpy.kind in "fc"
    return is_float or bool(value.type.quantization)


def _origin(value: Value) -> Node:
    """Return the node that computes the value. An IdentityN does not mix the values it hands on."""
    while value.node.op in IDENTITIES:
        value = value.node.inputs[value.index]
    return value.node


def _operands(node: Node) -> list[Node]:
    return [_origin(value) for value in node.inputs]


def _exact_operands(node: Node) -> list[Node]:
    """List the nodes whose exact values can show in this node's result."""
    if any(word in node.op for word in _WEIGHTED) or tensorflow_op(node) in ("Shape", "Size"):
        return []
    return _operands(node)


def _float_constants(nodes: Iterable[Node]) -> Iterator[float]:
    for node in nodes:
        constant = node.attrs.get("value")
        if not isinstance(constant, Tensor) or not _is_inexact(node.output):
            continue
        is_small = math.prod(size or 0 for size in constant.shape or ()) <= _MOST_COMPARED_VALUES
        if is_small and constant.array is not None and constant.array.dtype.kind == "f":
            yield from constant.array.ravel().tolist()
