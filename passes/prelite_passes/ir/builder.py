"""The untyped builder, which is kept only for passes that were written against a release.

prelite itself calls none of this. It writes computations with `rewrite.builder.Builder`, and
single nodes with `NodeList`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prelite_passes.ir.attributes import Array, FunctionRef, ShapeAttr
from prelite_passes.ir.graph import Node, Value
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.module import Function, Module
from prelite_passes.ir.node_list import NodeList, add_function
from prelite_passes.ir.types import BOOL, INT32, DType, Shape, Type

Operand = Value | Array | float | Sequence[float]
"""A value, or a constant to make. Python integers become int32, and other numbers float32."""


class Builder(NodeList):
    def node(
        self, op: str, inputs: Iterable[Operand], types: Iterable[Type], /, **attrs: Any
    ) -> Node:
        return super().node(op, map(self.value, inputs), types, **attrs)

    def op(
        self,
        op: str,
        /,
        *inputs: Operand,
        to: DType | None = None,
        shape: Shape = None,
        **attrs: Any,
    ) -> Value:
        """Make a node with one result, of the type `to` or else the first operand's element type.

        A Python float takes the type of the operand that is a floating-point value.
        """
        dtypes = (each.type.dtype for each in inputs if isinstance(each, Value))
        floats = [each.numpy for each in dtypes if isinstance(each, DType) and each.is_inexact]
        values = [
            self.value(np.array(each, floats[0]) if floats and isinstance(each, float) else each)
            for each in inputs
        ]
        return self.node(op, values, [Type(to or values[0].type.dtype, shape)], **attrs).output

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, np.ndarray):
            is_whole = not np.size(operand) or np.asarray(operand).dtype.kind != "f"
            operand = np.array(operand, np.int32 if is_whole else np.float32)
        return self.constant(operand)

    def vector(self, elements: Sequence[Value | int]) -> Value:
        """An int32 vector of scalars."""
        if all(isinstance(element, int) for element in elements):
            return self.value(np.array(elements, np.int32))
        return self.op("Pack", *elements, shape=(len(elements),), axis=0)

    def size(self, value: Value, axis: int, shape: Shape) -> Value | int:
        """The length of an axis: a number if `shape` has it, else computed in the graph."""
        if shape is not None and (known := shape[axis]) is not None:
            return known
        return self.take(self.op("Shape", value, to=INT32), axis, shape=())

    def take(self, value: Value, index: int, axis: int = 0, shape: Shape = None) -> Value:
        """`value[index]` along `axis`."""
        whole = (1 << axis) - 1
        return self.op(
            "StridedSlice",
            value,
            [0] * axis + [index],
            [0] * axis + [index + 1],
            [1] * (axis + 1),
            shape=shape,
            begin_mask=whole,
            end_mask=whole,
            shrink_axis_mask=1 << axis,
        )

    def fill(self, sizes: Sequence[Value | int], element: Array) -> Value:
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        return self.op("Fill", self.vector(sizes), element, to=DType.of(element), shape=shape)

    def less(self, left: Operand, right: Operand) -> Value:
        return self.op("Less", left, right, to=BOOL, shape=())

    def call(self, function: Function, inputs: Sequence[Operand]) -> list[Value]:
        """Call a function that has no side effects."""
        types = [result.type for result in function.results]
        return self.node("PartitionedCall", inputs, types, f=FunctionRef(function.name)).outputs

    def loop(self, condition: Function, body: Function, inputs: Sequence[Operand]) -> list[Value]:
        """A loop without side effects, whose values keep the types of the body's arguments."""
        types = [value.type for value in body.arguments]
        return self.node(
            "StatelessWhile",
            inputs,
            types,
            cond=FunctionRef(condition.name),
            body=FunctionRef(body.name),
            output_shapes=tuple(ShapeAttr(type.shape) for type in types),
        ).outputs


def build_function(
    module: Module,
    name: str,
    types: Sequence[Type],
    make_results: Callable[[Builder, list[Value]], Sequence[Value]],
    result_types: Sequence[Type] | None = None,
) -> Function:
    """Add a function, under a fresh name, whose body `make_results` builds from its arguments."""

    def make(made: NodeList, arguments: list[Value]) -> Sequence[Value]:
        builder = Builder(made.names)
        builder.nodes = made.nodes
        return make_results(builder, arguments)

    return add_function(module, name, types, make, result_types)
