"""The model's shapes for one length and batch, which show what its own shape arithmetic does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.ir import Module, Node, Shape, ShapeAttr, Uses, Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.pipeline import Context
from prelite_passes.streaming.dependence import NotStreamableError

_TRIAL_STEPS = 2**10 * 3**2 * 5**2
"""A multiple of the usual strides and hops, yet small enough for the model's int32 sizes."""
_HOPS_AT_44_KHZ = 7**2
_TRIAL_BATCH = 11 * 13
"""No layer's width is likely to be a multiple of it, and no number of steps is."""


class Probe:
    def __init__(self, module: Module, context: Context, axes: Mapping[Value, int]) -> None:
        self.steps = next(((v.type.shape or ())[axis] for v, axis in axes.items()), None)
        """The length that the model fixes, if it does."""
        self._is_batch_open = any((v.type.shape or ())[1 - a] is None for v, a in axes.items())
        self.length = self.steps or _TRIAL_STEPS * (1 if self._is_batch_open else _HOPS_AT_44_KHZ)
        self._general_facts = analyze(module, context)
        shapes = {value: value.type.shape for value in axes}
        for value, axis in axes.items():
            shape = list(value.type.shape or ())
            shape[axis], shape[1 - axis] = (
                shape[axis] or self.length,
                shape[1 - axis] or _TRIAL_BATCH,
            )
            set_shape(value, tuple(shape))
        self.facts = Analysis(module, context)
        for value, declared in shapes.items():
            set_shape(value, declared)

    def shape(self, value: Value) -> tuple[int, ...]:
        shape = self.facts[value].shape
        if shape is None or None in shape:
            raise NotStreamableError("works on a value whose shape is not known")
        return tuple(size or 0 for size in shape)

    def listed(self, value: Value) -> list[Any]:
        if (array := self.facts[value].array) is None:
            raise NotStreamableError("has an operand that is only known when the model runs")
        return list(array.ravel().tolist())

    def fixed_values(self, value: Value) -> list[int | None]:
        """As `listed`, with None for each number that may differ for another length or batch."""
        known = self._general_facts[value].partial()
        numbers = [None] * len(self.listed(value)) if known is None else known.ravel().tolist()
        return [each if isinstance(each, int) else None for each in numbers]

    def fixed_size(self, value: Value, axis: int) -> int | None:
        """None if it may differ for another length or batch."""
        shape = self._general_facts[value].shape
        return shape[axis] if shape else None

    def is_zero(self, value: Value) -> bool:
        array = self.facts[value.node.inputs[1] if value.node.op == "Fill" else value].array
        is_variable = value.node.op == "ReadVariableOp"
        return value.node.op == "ZerosLike" or not (is_variable or array is None or array.any())

    def ignores_axis(self, node: Node, axis: int, uses: Uses) -> bool:
        """Whether it is a Shape from which only other sizes are taken."""
        readers = uses.readers(node.output) if node.op == "Shape" else [node]
        return all(self.reads_other_size(reader, axis) for reader in readers)

    def reads_other_size(self, reader: Node, axis: int) -> bool:
        if reader.op != "StridedSlice" or reader.inputs[0].node.op != "Shape":
            return False
        bounds = [self.facts[value].listed() for value in reader.inputs[1:]]
        if not all(each and isinstance(each[0], int) for each in bounds):
            return False
        sizes = np.arange(self.shape(reader.inputs[0])[0])
        return axis not in np.ravel(sizes[slice_key(reader, *bounds)])  # type: ignore[arg-type]

    def axes(self, value: Value, rank: int) -> list[int]:
        return [axis % rank for axis in self.listed(value)]

    def batch_factor(self, size: int) -> int:
        """How many times an open batch is in a size, or 0."""
        return size // _TRIAL_BATCH if self._is_batch_open and not size % _TRIAL_BATCH else 0

    def open_shape(
        self, value: Value, axis: int | None = None, steps: int | None = None
    ) -> tuple[int | None, ...]:
        """The shape with `steps` along `axis`, and with the batch as open as it was."""
        shape = [None if self.batch_factor(size) else size for size in self.shape(value)]
        return tuple(steps if at == axis else size for at, size in enumerate(shape))


def set_shape(placeholder: Value, shape: Shape) -> None:
    placeholder.type = placeholder.type.with_shape(shape)
    placeholder.node.attrs["shape"] = ShapeAttr(shape)
