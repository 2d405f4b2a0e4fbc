"""Making nodes and functions.

A node is given its result types, not the attributes that repeat them (`T`, `N`, `Tin`): the
writers derive those.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prelite_passes.ir.attributes import Array, Attributes, FunctionRef, ShapeAttr, Tensor
from prelite_passes.ir.graph import Block, Location, Node, Value, argument
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.module import Function, Module, Result
from prelite_passes.ir.names import Names
from prelite_passes.ir.types import BOOL, INT32, DType, Shape, Type

Operand = Value | Array | float | Sequence[float]
"""A value, or a constant to make. Python integers become int32, and other numbers float32."""


class Builder:
    """Collects new nodes in `nodes`, named under `prefix`."""

    def __init__(
        self, names: Names, prefix: str = "", device: str = "", location: Location | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self.names = names
        self.prefix = f"{prefix}/" if prefix else ""
        self.device = device
        self._location = location

    def node(
        self, op: str, inputs: Iterable[Operand], types: Iterable[Type], /, **attrs: Any
    ) -> Node:
        values = [self.value(operand) for operand in inputs]
        name = self.names.fresh(self.prefix + op)
        node = Node(op, name, values, types, Attributes(attrs), self.device, None, self._location)
        self.nodes.append(node)
        return node

    def op(
        self,
        op: str,
        /,
        *inputs: Operand,
        to: DType | None = None,
        shape: Shape = None,
        **attrs: Any,
    ) -> Value:
        """A node with one result, of the first operand's element type unless `to` says.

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
        return self.constant(Tensor.of(operand))

    def constant(self, tensor: Tensor) -> Value:
        return self.node("Const", (), [Type(tensor.dtype, tensor.shape)], value=tensor).output

    def identity(self, value: Value) -> Value:
        return self.node("Identity", [value], [value.type]).output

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
    arguments = [argument(f"arg{position}", type) for position, type in enumerate(types)]
    builder = Builder(Names(value.node.name for value in arguments))
    values = list(make_results(builder, list(arguments)))
    declared = result_types or [value.type for value in values]
    return module.functions.add(
        Function(
            module.functions.fresh_name(name),
            [Block(arguments, builder.nodes, values)],
            [Result(f"result{position}", type) for position, type in enumerate(declared)],
        )
    )
