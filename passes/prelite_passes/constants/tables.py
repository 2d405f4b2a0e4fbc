"""Tables that the source model stores in 8 or 16 bits."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.analysis.storage import operands_of_constant
from prelite_passes.ir import DType, Module, Node, Rewriter, Value
from prelite_passes.ir.opcodes import CONSTANTS
from prelite_passes.pipeline import Context, Pass, option
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.targets import Runtime, Target

NARROW_TYPES = frozenset(map(DType.named, ("int8", "uint8", "int16", "float16", "bfloat16")))
LEAST_ELEMENTS = 1024
"""Storing a smaller table in a narrow type saves little more than the ops to widen it take."""

_WIDENING_OPS = ("Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv")
_GATHERS = ("GatherV2", "Gather", "ResourceGather")


def narrow_types_of(module: Module) -> frozenset[str]:
    """The types of up to 16 bits in which the model stores a large constant or variable.

    TensorFlow has no arithmetic on int4, so a model keeps pairs in bytes and shifts them out.
    """
    nodes = [node for each in inference_functions(module) for node in live_nodes(module, each)]
    held = [node.attrs["value"] for node in nodes if node.op in CONSTANTS]
    found = {
        str(each.dtype)
        for each in (*held, *module.variables.values())
        if getattr(each, "dtype", None) in NARROW_TYPES and _is_large(each.shape)
    }
    shifted = {str(node.output.type.dtype) for node in nodes if node.op == "RightShift"}
    return frozenset(found | {"int4"} if found & shifted & {"int8", "uint8"} else found)


def _is_large(shape: tuple[int | None, ...] | None) -> bool:
    return math.prod(size or 0 for size in shape or ()) >= LEAST_ELEMENTS


@dataclass(frozen=True)
class GatherBeforeWidening(Pass):
    """Gather from a table of 8 or 16 bits first, and then cast, scale and shift only those rows.

    The converter would otherwise store the whole table as float32.
    """

    name = "gather-before-widening"

    runtime: Runtime = option("interpreter", "the runtime whose ops may be used")
    integers: bool = option(False, "leave tables of integers for the quantizer to store")

    def run(self, module: Module, context: Context) -> None:
        target = Target(self.runtime, self.integers)
        for function in inference_functions(module):
            gathers = [node for node in live_nodes(module, function) if node.op in _GATHERS]
            if not gathers or is_guarded(function):
                continue
            analysis = analyze(module, context)
            with Rewriter(module, function) as rewriter:
                for node in gathers:
                    if (rows := _Lookup(node, rewriter, analysis, target).rewritten()) is not None:
                        rewriter.replace(node, [rows.value])
                        context.remarks.count("tables kept narrow")


class _Lookup:
    def __init__(self, node: Node, rewriter: Rewriter, analysis: Analysis, target: Target) -> None:
        self._node, self._analysis, self._target = node, analysis, target
        self._b = Builder.before(node, rewriter, analysis)
        self._table, self._indices = map(self._b.wrap, node.inputs[:2])
        self._shape = self._table.fact.sizes or ()
        self._has_narrow_source = cache(self._find_narrow_source)

    def rewritten(self) -> Expr | None:
        node, b = self._node, self._b
        if node.attrs.get("batch_dims") or self._indices.fact.constant:
            return None
        if node.op == "ResourceGather":
            # The converter cannot gather 16-bit floats, and lower-ops widens only a plain gather.
            if (dtype := b.result_type()) in NARROW_TYPES and dtype.is_floating:
                return b.gather(b.op("ReadVariableOp", self._table, dtype=dtype), self._indices)
            return None
        axis = self._analysis[node.inputs[2]].scalar() if node.op == "GatherV2" else 0
        table = self._source(self._table.value)
        if not (isinstance(axis, int) and _is_large(self._shape) and self._is_widened(table)):
            return None
        axis %= len(self._shape)
        return None if axis and self._indices.known_shape is None else self._rows(table, axis, {})

    def _source(self, value: Value) -> Value:
        return source_of(value, self._analysis.module)

    def _is_widened(self, value: Value) -> bool:
        """Whether the value is computed elementwise from a narrow table of the same shape."""
        node = value.node
        operands = node.op in _WIDENING_OPS and operands_of_constant(node, self._analysis)
        return any(self._has_narrow_source(self._source(each)) for each in operands or ())

    def _find_narrow_source(self, value: Value) -> bool:
        dtype = value.type.dtype
        if self._analysis[value].sizes != self._shape or not isinstance(dtype, DType):
            return False
        if dtype.base not in NARROW_TYPES:
            return self._is_widened(value)
        is_refused = any(self._target.lacks(op, dtype.base) for op in ("GatherV2", "Cast"))
        return dtype.is_floating or not (self._target.integers or is_refused)

    def _rows(self, value: Value, axis: int, done: dict[Value, Expr]) -> Expr:
        """What gathering gives from `value`, which broadcasts to the table's shape."""
        if (value := self._source(value)) in done:
            return done[value]
        b, node = self._b, value.node
        own = self._analysis[value].sizes or ()
        sizes = [*[1] * (len(self._shape) - len(own)), *own]
        if self._is_widened(value):
            operands = [self._rows(each, axis, done) for each in node.inputs]
            attrs = {"DstT": value.type.dtype} if node.op == "Cast" else {}
            rows = b.op(node.op, *operands, **attrs)
        elif sizes[axis] == self._shape[axis]:
            whole = b.wrap(value) if len(own) == len(sizes) else b.reshape(value, sizes)
            rows = b.gather(whole, self._indices, axis)
        elif len(own) < len(sizes) - axis:
            rows = b.wrap(value)
        else:
            leading = [*sizes[:axis], *[1] * self._indices.rank] if axis else []
            rows = b.reshape(value, np.array([*leading, *sizes[axis + 1 :]], np.int32))
        done[value] = rows
        return rows
