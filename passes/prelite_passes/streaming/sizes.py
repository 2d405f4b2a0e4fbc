"""This module gives each size in the model as a formula of the signal's length and batch size.

What a rule reads from those formulas holds for every signal that the stream can take.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.ir import Module, Node, Shape, ShapeAttr, Uses, Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.facts import Dim, Dims, as_dim
from prelite_passes.ops.families import RESHAPES_AND_COPIES
from prelite_passes.ops.formulas import Exact, Formula, ratio, slope, variables_of
from prelite_passes.pipeline import Context
from prelite_passes.streaming.dependence import NotStreamableError

_CHUNKS = "chunks"
"""This variable is the signal's length, divided by the multiple that the strides require."""
_BATCH = Formula.variable("batch")
_KEEP_ZEROS = RESHAPES_AND_COPIES | {
    *("BroadcastTo", "Cast", "Conv2D", "StridedSlice", "Sum", "Tile", "Transpose")
}
"""If the first operand of such an op is all zeros, so is its result."""


class Sizes:
    """This answers questions about shapes, and about the integers that are computed from them.

    `axes` gives the time axis of each streamed input. An open length is any multiple of
    `multiple`. The inputs share one open batch size. Sizes that the model fixes are kept.
    """

    def __init__(
        self, module: Module, context: Context, axes: Mapping[Value, int], multiple: int = 1
    ) -> None:
        self.steps = next(((v.type.shape or ())[axis] for v, axis in axes.items()), None)
        """This is the number of steps that the model fixes, or None if it leaves that open."""
        self.multiple = multiple
        self.general_facts = analyze(module, context)
        """These facts assume nothing of the inputs, so new nodes take their shapes from them."""
        length = self.steps or Formula.variable(_CHUNKS) * multiple
        inputs = {value: _input_dims(value, axes.get(value), length) for value in module.feeds}
        self.facts = Analysis(module, context, inputs)
        """In these facts, open sizes are formulas."""

    def missing_multiple(self) -> int:
        """Return the factor that `multiple` lacks for every axis to grow by whole entries."""
        values = (value for node in self.facts.module.graph.body.nodes for value in node.outputs)
        sizes = {
            dim for v in values for dim in self.facts[v].dims or () if isinstance(dim, Formula)
        }
        return math.lcm(*(slope(size, _CHUNKS).denominator for size in sizes))

    def rank(self, value: Value) -> int:
        if (dims := self.facts[value].dims) is None:
            raise NotStreamableError("works on a value whose rank is not known")
        return len(dims)

    def shape(self, value: Value) -> tuple[Exact, ...]:
        """Return the value's shape, in numbers and formulas."""
        dims = self.facts[value].dims
        shape = tuple(dim for dim in dims or () if isinstance(dim, int | Formula))
        if shape != dims:
            raise NotStreamableError("works on a value whose shape is not known")
        return shape

    def listed(self, value: Value) -> list[Any]:
        """Return the value's elements as a flat list of numbers and formulas."""
        fact = self.facts[value]
        if fact.array is not None:
            return list(fact.array.ravel().tolist())
        elements = fact.listed()
        if elements is None or not all(isinstance(each, int | Formula) for each in elements):
            raise NotStreamableError("has an operand that is only known when the model runs")
        return elements

    def is_zero(self, value: Value) -> bool:
        """Return whether the value is known to be all zeros. A variable never counts."""
        while value.node.op in _KEEP_ZEROS or value.node.op == "Fill":
            value = value.node.inputs[value.node.op == "Fill"]
        if value.node.op in ("ZerosLike", "ReadVariableOp"):
            return value.node.op == "ZerosLike"
        return (array := self.facts[value].array) is not None and not array.any()

    def ignores_axis(self, node: Node, axis: int, uses: Uses) -> bool:
        """Return whether the node is a Shape whose readers never take the size of `axis`."""
        readers = uses.readers(node.output) if node.op == "Shape" else [node]
        return all(self.reads_other_size(reader, axis) for reader in readers)

    def reads_other_size(self, reader: Node, axis: int) -> bool:
        """Return whether the reader is a slice of a Shape that leaves out the size of `axis`."""
        if reader.op != "StridedSlice" or reader.inputs[0].node.op != "Shape":
            return False
        bounds = [self.facts[value].listed() for value in reader.inputs[1:]]
        if not all(each and isinstance(each[0], int) for each in bounds):
            return False
        (rank,) = self.facts[reader.inputs[0]].shape or (None,)
        if rank is None:
            return False
        return axis not in np.ravel(np.arange(rank)[slice_key(reader, *bounds)])  # type: ignore[arg-type]

    def axes(self, value: Value, rank: int) -> list[int]:
        """Return the axes that a constant operand names, as non-negative numbers."""
        return [axis % rank for axis in fixed(self.listed(value), "chooses an axis")]

    def open_shape(
        self, value: Value, axis: int | None = None, steps: int | None = None
    ) -> tuple[int | None, ...]:
        """Return the shape with `steps` along `axis`, and None for multiples of an open batch.

        Raise if another axis is open in any other way, since no state could have that shape.
        """
        shape = self.shape(value)
        self.require_fixed_or_batch(value, axis)
        numbers = (size if isinstance(size, int) else None for size in shape)
        return tuple(steps if at == axis else size for at, size in enumerate(numbers))

    def require_fixed_or_batch(self, value: Value, time_axis: int | None) -> None:
        """Refuse the op if a formula on another axis than time is not a multiple of the batch."""
        others = (dim for at, dim in enumerate(self.facts[value].dims or ()) if at != time_axis)
        formulas = (dim for dim in others if isinstance(dim, Formula) and not batch_factor(dim))
        fixed(formulas, "gives another axis a size")


def _input_dims(value: Value, time_axis: int | None, length: Exact) -> Dims:
    if value.type.shape is None:
        return None
    open_sizes = {0: _BATCH} if time_axis is None else {time_axis: length, 1 - time_axis: _BATCH}
    shape = enumerate(value.type.shape)
    return tuple(as_dim(open_sizes.get(at) if size is None else size) for at, size in shape)


def batch_factor(size: Dim) -> int:
    """Return n if `size` is n times an open batch size, and 0 otherwise."""
    factor = ratio(size, _BATCH) if isinstance(size, Formula) else None
    return int(factor or 0)


def depends_on_length(size: Dim) -> bool:
    return isinstance(size, Formula) and _CHUNKS in variables_of(size)


def fixed(sizes: Iterable[Exact], action: str) -> list[int]:
    """Return the sizes if all are numbers. Otherwise refuse the op, saying what `action` needs."""
    numbers = []
    for size in sizes:
        if isinstance(size, Formula):
            cause = "the signal's length" if depends_on_length(size) else "the batch size"
            raise NotStreamableError(f"{action} that depends on {cause}")
        numbers.append(size)
    return numbers


def set_shape(placeholder: Value, shape: Shape) -> None:
    """Set a Placeholder's shape, both in its type and in its attribute."""
    placeholder.type = placeholder.type.with_shape(shape)
    placeholder.node.attrs["shape"] = ShapeAttr(shape)
