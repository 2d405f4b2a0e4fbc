"""The builder of rules and passes, with short names for the common ops. `op` makes any other.

A rule is handed its builder. A pass makes one for the place where the new nodes go:

    analysis = analyze(module, context)
    with Rewriter(module, function) as rewriter:
        b = Builder.before(node, rewriter, analysis)
        x = b.wrap(node.inputs[0])
        rewriter.replace(node, [b.tanh(x * 0.5).value])

    with Builder.at_end(function, analysis) as b:
        function.body.results[0] = b.relu(function.body.results[0]).value

    double = Builder.function(analysis, "double", [Type(FLOAT32, (3,))], lambda b, x: [x + x])

An `Expr` belongs to the builder that made it, so give another builder its `value`. New nodes take
their shapes from what the analysis says of their operands. A pass that has changed a value's shape
since must say so first, with `analysis.assume`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import (
    AttrRef,
    DType,
    Function,
    Node,
    NodeList,
    Rewriter,
    Type,
    Value,
    add_function,
)
from prelite_passes.ir.definitions import OpRegistry
from prelite_passes.ir.derived import missing_attributes
from prelite_passes.ir.names import Names
from prelite_passes.ir.types import INT32
from prelite_passes.ops.dimensions import broadcast
from prelite_passes.ops.facts import Fact, as_dims
from prelite_passes.rewrite.emitter import Emitter, Operand
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.targets import DEFAULT_TARGET, Target

Axes = int | Sequence[int]

FINAL = "_prelite_final"


def _op(op: str) -> Callable[..., Expr]:
    return lambda self, *operands, **attrs: self.op(op, *operands, **attrs)


def _reduction(op: str) -> Callable[..., Expr]:
    def reduce_over(self: Emitter, x: Expr, axes: Axes, *, keep: bool = False) -> Expr:
        return self.op(op, x, [axes] if isinstance(axes, int) else list(axes), keep_dims=keep)

    return reduce_over


class Builder(Emitter):
    def __init__(
        self,
        node: Node | None,
        target: Target,
        builder: NodeList,
        analysis: Analysis,
        ops: OpRegistry,
    ) -> None:
        super().__init__(builder, analysis, ops)
        self._node = node
        self.target = target
        self.warnings: list[str] = []
        """The warnings that the user gets if the rule applies."""

    @classmethod
    def before(cls, node: Node, rewriter: Rewriter, analysis: Analysis) -> Self:
        """Make a builder whose nodes go just before `node`, when the rewriter applies its edits."""
        return cls._for_pass(rewriter.before(node), analysis, node)

    @classmethod
    @contextmanager
    def at_end(
        cls, function: Function, analysis: Analysis, names: Names | None = None
    ) -> Iterator[Self]:
        """Make a builder that appends nodes.

        While a rewriter edits the function, give its `names`.
        """
        made = NodeList(names or Rewriter(analysis.module, function).names)
        yield cls._for_pass(made, analysis)
        function.body.nodes += made.nodes

    @classmethod
    def function(
        cls,
        analysis: Analysis,
        name: str,
        types: Sequence[Type],
        body: Callable[..., Sequence[Operand]],
        result_types: Sequence[Type] | None = None,
    ) -> Function:
        """Add a function under a fresh name. `body` takes a builder, and then the arguments."""

        def make(made: NodeList, arguments: list[Value]) -> list[Value]:
            for value in arguments:
                analysis.assume(value, analysis[value])  # An open size keeps one symbol throughout.
            b = cls._for_pass(made, analysis)
            return [b.expr(each).value for each in body(b, *map(b.wrap, arguments))]

        function = add_function(analysis.module, name, types, make, result_types)
        function.body.control_results = list(filter(analysis.effects.of, function.body.nodes))
        return function

    @classmethod
    def _for_pass(cls, made: NodeList, analysis: Analysis, node: Node | None = None) -> Self:
        """Make a pass's builder. A pass cannot decline, so new functions are added at once."""
        builder = cls(node, DEFAULT_TARGET, made, analysis, analysis.ops)
        builder._add_function = analysis.module.functions.add
        return builder

    @property
    def node(self) -> Node:
        """The node that is being replaced."""
        if self._node is None:
            raise TypeError("this builder does not stand before a node")
        return self._node

    def fresh_name(self, base: str) -> str:
        """Return an unused name, for a new node that should not be named after its op."""
        made = self._scope.made
        return made.names.fresh(made.prefix + base)

    def final(self, op: str, /, *operands: Operand, **attrs: Any) -> list[Expr]:
        """Work like `results`, and make a node that no rule will rewrite."""
        results = self.results(op, *operands, **attrs)
        results[0].value.node.attrs[FINAL] = True
        return results

    def same_op(self, *operands: Operand, **changes: Any) -> list[Expr]:
        """Repeat the node's op and attributes on other operands, whose types may differ."""
        node, definition = self.node, self._ops.get(self.node.op)
        assert definition
        follow = {
            port.type.dtype.name
            for port in definition.inputs
            if isinstance(port.type.dtype, AttrRef)
        }
        follow |= {port.type.type_list_attr for port in definition.inputs}
        stated = {**missing_attributes(node, definition), **node.attrs}
        attrs = {key: stated[key] for key in definition.attributes.keys() - follow if key in stated}
        return self.results(node.op, *operands, **attrs | changes)

    def result_type(self, index: int = 0) -> DType:
        return self.wrap(self.node.outputs[index]).dtype

    abs = _op("Abs")
    ceil = _op("Ceil")
    cos = _op("Cos")
    exp = _op("Exp")
    expm1 = _op("Expm1")
    floor = _op("Floor")
    is_finite = _op("IsFinite")
    is_nan = _op("IsNan")
    ones_like = _op("OnesLike")
    xor = _op("BitwiseXor")
    is_inf = _op("IsInf")
    log = _op("Log")
    log1p = _op("Log1p")
    relu = _op("Relu")
    round = _op("Round")
    sigmoid = _op("Sigmoid")
    sign = _op("Sign")
    sin = _op("Sin")
    sqrt = _op("Sqrt")
    square = _op("Square")
    tanh = _op("Tanh")
    zeros_like = _op("ZerosLike")
    shape = _op("Shape")
    atan2 = _op("Atan2")
    equal = _op("Equal")
    not_equal = _op("NotEqual")
    maximum = _op("Maximum")
    minimum = _op("Minimum")
    where = _op("SelectV2")
    transpose = _op("Transpose")
    broadcast_to = _op("BroadcastTo")
    tile = _op("Tile")
    gather_nd = _op("GatherNd")

    sum = _reduction("Sum")
    mean = _reduction("Mean")
    max = _reduction("Max")
    min = _reduction("Min")
    any = _reduction("Any")
    all = _reduction("All")

    def with_type(self, x: Operand, type: Type) -> Expr:
        """Return `x` with a type that the caller knows, even if the analysis does not."""
        value = self.expr(x)
        if (value.value.type.dtype, value.known_shape) != (type.dtype, type.shape):
            (value,) = self.unchecked("Identity", [value], [type])
            self.analysis.assume(value.value, Fact(as_dims(type.shape)))
        return value

    def cast(self, x: Operand, dtype: DType) -> Expr:
        value = self.expr(x, dtype)
        return value if value.dtype == dtype else self.op("Cast", value, DstT=dtype)

    def reshape(self, x: Operand, sizes: Operand) -> Expr:
        """Reshape `x`. No node is made if the shape would stay the same."""
        if isinstance(x, Expr) and isinstance(sizes, list) and x.known_shape is not None:
            target = tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
            if target == x.known_shape and target.count(None) <= 1 and 0 not in target:
                return x
        return self.op("Reshape", x, sizes)

    def clip(self, x: Expr, low: Operand, high: Operand) -> Expr:
        return self.op("Minimum", self.op("Maximum", x, low), high)

    def concat(self, parts: Sequence[Operand], axis: int) -> Expr:
        return self.op("ConcatV2", *parts, axis) if len(parts) > 1 else self.expr(parts[0])

    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Expr:
        return self.op("Pack", *parts, axis=axis)

    def unstack(self, x: Expr, count: int, axis: int = 0) -> list[Expr]:
        return self.results("Unpack", x, num=count, axis=axis)

    def split(self, x: Expr, count: int, axis: int) -> list[Expr]:
        return self.results("Split", axis, x, num_split=count) if count > 1 else [x]

    def slice(self, x: Expr, axis: int, start: Size, length: Size) -> Expr:
        """Make a Slice along one axis. Indexing an `Expr` makes a StridedSlice instead."""
        begin: list[Size] = [0] * x.rank
        sizes: list[Size] = [-1] * x.rank
        begin[axis], sizes[axis] = start, length
        return self.op("Slice", x, begin, sizes)

    def expand(self, x: Expr, axis: int) -> Expr:
        return self.op("ExpandDims", x, axis)

    def squeeze(self, x: Expr, *axes: int) -> Expr:
        return self.op("Squeeze", x, squeeze_dims=axes)

    def gather(self, x: Operand, indices: Operand, axis: int = 0, batch_dims: int = 0) -> Expr:
        return self.op("GatherV2", x, indices, axis, batch_dims=batch_dims)

    def range(self, stop: Size) -> Expr:
        return self.op("Range", 0, stop, 1)

    def full(self, sizes: Operand, value: Operand, dtype: DType) -> Expr:
        return self.op("Fill", sizes, self.expr(value, dtype))

    def zeros(self, sizes: Operand, dtype: DType) -> Expr:
        return self.full(
            sizes,
            np.zeros((), dtype.numpy) if dtype.numpy else self.cast(self.expr(0.0), dtype),
            dtype,
        )

    def broadcast(self, *xs: Expr) -> list[Expr]:
        """Broadcast the values to their common shape."""
        if all(x.has_shape_of(xs[0]) for x in xs):
            return list(xs)
        shape = reduce(partial(self.op, "BroadcastArgs"), (self.op("Shape", x) for x in xs))
        results = [self.op("BroadcastTo", x, shape) for x in xs]
        known = [x.fact.dims for x in xs if x.fact.dims is not None]
        for x in results if len(known) == len(xs) else ():
            self.analysis.assume(x.value, replace(x.fact, dims=broadcast(*known)))
        return results

    def pad(self, x: Expr, axis: int, before: Size, after: Size, value: Operand = None) -> Expr:
        if isinstance(before, int) and isinstance(after, int) and not (before or after):
            return x
        amounts = [[before, after] if each == axis % x.rank else [0, 0] for each in range(x.rank)]
        return self.op("Pad", x, amounts) if value is None else self.op("PadV2", x, amounts, value)

    def move_axis(self, x: Expr, source: int, target: int) -> Expr:
        order = [axis for axis in range(x.rank) if axis != source % x.rank]
        order.insert(target % x.rank, source % x.rank)
        return x if order == sorted(order) else self.op("Transpose", x, order)

    def indices(self, holds: Expr) -> Expr:
        """Return the positions at which a vector is true."""
        return self.cast(self.op("Where", holds)[:, 0], INT32)

    def elements(self, vector: Expr, count: int) -> list[Size]:
        """Return the elements of a short vector of sizes, as numbers where they are known."""
        known = vector.fact.listed() or [None] * count
        return [
            each if isinstance(each, int) else self.cast(vector[n], INT32)
            for n, each in enumerate(known)
        ]

    def product(self, sizes: Sequence[Size]) -> Size:
        result: Size = math.prod(size for size in sizes if isinstance(size, int))
        for size in sizes:
            if isinstance(size, Expr):
                result = size if isinstance(result, int) and result == 1 else size * result
        return result

    def repeat(
        self, count: Size, body: Callable[..., Sequence[Operand]], *start: Operand, **more: Any
    ) -> list[Expr]:
        """Make a loop of `count` steps. `body` takes the step's number, and then the values."""
        if "shapes" in more:
            more["shapes"] = [(), *more["shapes"]]
        return self.loop(
            lambda step, *_: step < count,
            lambda step, *values: [step + 1, *body(step, *values)],
            [0, *start],
            **more,
        )[1:]
