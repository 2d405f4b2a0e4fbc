"""This module infers the model's shapes for one trial length and one trial batch size.

With those sizes fixed, the model's own shape arithmetic becomes constants that the rules can read.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.ir import Module, Node, Shape, ShapeAttr, Uses, Value
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.pipeline import Context
from prelite_passes.streaming.dependence import NotStreamableError

_TRIAL_STEPS = 2**10 * 3**2 * 5**2
"""This length is a multiple of the usual strides and hops, yet keeps sizes within int32."""
_HOPS_AT_44_KHZ = 7**2
"""Hops of 44.1 kHz audio, such as 441, need this factor too. It is used if the batch is fixed."""
_TRIAL_BATCH = 11 * 13
"""The trial length is not a multiple of this batch size, and a layer's width is unlikely to be."""


class Probe:
    """A probe answers questions about shapes and constants at the trial sizes.

    `axes` gives the time axis of each streamed input. Sizes that the model fixes are kept.
    """

    def __init__(self, module: Module, context: Context, axes: Mapping[Value, int]) -> None:
        self.steps = next(((v.type.shape or ())[axis] for v, axis in axes.items()), None)
        """This is the number of steps that the model fixes, or None if it leaves that open."""
        self._is_batch_open = any((v.type.shape or ())[1 - a] is None for v, a in axes.items())
        self.length = self.steps or _TRIAL_STEPS * (1 if self._is_batch_open else _HOPS_AT_44_KHZ)
        self.general_facts = analyze(module, context)
        """These facts hold for every length and batch, so new nodes take their shapes from them."""
        shapes = {value: value.type.shape for value in axes}
        for value, axis in axes.items():
            shape = list(value.type.shape or ())
            shape[axis], shape[1 - axis] = (
                shape[axis] or self.length,
                shape[1 - axis] or _TRIAL_BATCH,
            )
            set_shape(value, tuple(shape))
        self.facts = Analysis(module, context)
        """These facts hold only at the trial sizes."""
        for value, declared in shapes.items():
            set_shape(value, declared)

    def shape(self, value: Value) -> tuple[int, ...]:
        """Return the value's shape at the trial sizes."""
        shape = self.facts[value].shape
        if shape is None or None in shape:
            raise NotStreamableError("works on a value whose shape is not known")
        return tuple(size or 0 for size in shape)

    def listed(self, value: Value) -> list[Any]:
        """Return the value's elements at the trial sizes, as a flat list."""
        if (array := self.facts[value].array) is None:
            raise NotStreamableError("has an operand that is only known when the model runs")
        return list(array.ravel().tolist())

    def fixed_values(self, value: Value) -> list[int | None]:
        """Return the value's elements, with None for each that may depend on length or batch."""
        known = self.general_facts[value].partial()
        numbers = [None] * len(self.listed(value)) if known is None else known.ravel().tolist()
        return [each if isinstance(each, int) else None for each in numbers]

    def fixed_size(self, value: Value, axis: int) -> int | None:
        """Return the length of an axis, or None if it may depend on the length or the batch."""
        shape = self.general_facts[value].shape
        return shape[axis] if shape else None

    def is_zero(self, value: Value) -> bool:
        """Return whether the value is known to be all zeros. A variable never counts."""
        array = self.facts[value.node.inputs[1] if value.node.op == "Fill" else value].array
        is_variable = value.node.op == "ReadVariableOp"
        return value.node.op == "ZerosLike" or not (is_variable or array is None or array.any())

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
        sizes = np.arange(self.shape(reader.inputs[0])[0])
        return axis not in np.ravel(sizes[slice_key(reader, *bounds)])  # type: ignore[arg-type]

    def axes(self, value: Value, rank: int) -> list[int]:
        """Return the axes that a constant operand names, as non-negative numbers."""
        return [axis % rank for axis in self.listed(value)]

    def batch_factor(self, size: int) -> int:
        """Return n if `size` is n times an open batch size, and 0 otherwise."""
        return size // _TRIAL_BATCH if self._is_batch_open and not size % _TRIAL_BATCH else 0

    def open_shape(
        self, value: Value, axis: int | None = None, steps: int | None = None
    ) -> tuple[int | None, ...]:
        """Return the shape with `steps` along `axis`, and None for multiples of an open batch."""
        shape = [None if self.batch_factor(size) else size for size in self.shape(value)]
        return tuple(steps if at == axis else size for at, size in enumerate(shape))


def set_shape(placeholder: Value, shape: Shape) -> None:
    """Set a Placeholder's shape, both in its type and in its attribute."""
    placeholder.type = placeholder.type.with_shape(shape)
    placeholder.node.attrs["shape"] = ShapeAttr(shape)
