"""Ops that work on the stored integers of a quantized tensor: tables, comparisons and casts.

CAST ignores scales, so it converts a quantized tensor to plain int32, and back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from prelite_passes.ir import Array, DType, Quantization, Type, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import INT32
from prelite_passes.ops.tfl import PLAIN_OPTIONS
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding

_SEGMENT_WIDTHS = 1024, 512, 256, 128, 64, 32, 16
"""How many int16 inputs may share one entry of a table.

The widest that is close enough is taken.
"""
_STEPS_OF_ERROR = 4
"""How many steps a table may be off. LiteRT's own tables for int16 are about as far off."""
_LARGEST_ENTRY = 2**17
"""Entries may lie beyond int16, so that a segment which leaves the range keeps its slope."""


class StoredIntegers:
    """Adds ops to a body. All their results have the shape of one tensor."""

    def __init__(self, body: NewBody, like: Value) -> None:
        self._body = body
        self._like = like

    def constant(self, values: Any, dtype: Any = np.int32) -> Value:
        name = f"{tensors.name_of(self._like)}/integers"
        return self._body.add(tensors.new_constant(name, np.asarray(values, dtype)))

    def cast(self, value: Value, dtype: DType = INT32, scale: Quantization | None = None) -> Value:
        options = {"in_data_type": value.type.dtype, "out_data_type": dtype}
        return self._op("tfl.cast", [value], dtype, scale, **options)

    def scaled(self, value: Value, scale: float) -> Value:
        """Cast integers to an int32 tensor of this scale, for a QUANTIZE to round and saturate."""
        return self.cast(value, INT32, Quantization.per_tensor(scale, 0))

    def _op(
        self,
        op: str,
        operands: list[Value | int],
        dtype: DType = INT32,
        scale: Quantization | None = None,
        **options: Any,
    ) -> Value:
        inputs = [each if isinstance(each, Value) else self.constant(each) for each in operands]
        type = Type(dtype, self._like.type.shape, quantization=scale)
        name = f"{tensors.name_of(self._like)}/{op}"
        result = tensors.new_operator(
            op, name, inputs, type, **PLAIN_OPTIONS.get(op, {}), **options
        )
        tensors.set_fields(result, shape=tensors.fields_of(self._like).get("shape"))
        return self._body.add(result)

    def table_operands(
        self, x: Value, function: Callable[[Array], Array], to: Encoding, seen: tuple[float, float]
    ) -> tuple[str, list[Value]]:
        """The op and the operands that give `function` of a quantized tensor, in the encoding `to`.

        From int8, each input has its own entry. From int16, the entries are interpolated, and lie
        as close together as the inputs within the range `seen` need.
        """
        given = Encoding.of_value(x)
        assert given
        ends = np.iinfo(given.dtype)
        inputs = (np.arange(ends.min, ends.max + 2) - given.zero_point) * given.scale
        steps = _without_gaps(function(inputs) / to.scale).clip(-_LARGEST_ENTRY, _LARGEST_ENTRY)
        position = self._op("tfl.add", [self.cast(x), -ends.min])
        if given.dtype == to.dtype == "int8":
            name, stored = f"{tensors.name_of(self._like)}/table", to.store(steps[:-1] * to.scale)
            table = self._body.add(tensors.new_constant(name, stored, to.quantization))
            return "tfl.gather", [table, position]
        if given.dtype == "int8":
            return "tfl.quantize", [self.scaled(self._look_up(steps[:-1], position), to.scale)]
        width = _segment_width(steps, (seen[0] <= inputs) & (inputs <= seen[1]))
        segment = self._op("tfl.div", [position, width])
        offset = self._op("tfl.sub", [position, self._op("tfl.mul", [segment, width])])
        knots = steps[::width]
        rise = self._op("tfl.mul", [self._look_up(np.diff(knots), segment), offset])
        start = self._op("tfl.mul", [self._look_up(knots[:-1], segment), width])
        return "tfl.quantize", [self.scaled(self._op("tfl.add", [start, rise]), to.scale / width)]

    def _look_up(self, entries: Array, index: Value) -> Value:
        """Add the ops that give the entries at `index` as int32.

        TFLite Micro gathers no wider integers than int8, so each byte of the entries has a table.
        """
        rest, digits = np.rint(entries).astype(np.int64), list[Array]()
        while rest.any() or not digits:
            digits.append(rest.astype(np.int8))
            rest = (rest - digits[-1]) // 256
        total = None
        for digit in reversed(digits):
            table = self.constant(digit, np.int8)
            part = self.cast(self._op("tfl.gather", [table, index], DType.of(digit)))
            total = (
                self._op("tfl.add", [self._op("tfl.mul", [total, 256]), part]) if total else part
            )
        assert total
        return total


def _without_gaps(values: Array) -> Array:
    """Replace each NaN, which lies outside the function's domain, with the value at the edge."""
    positions = np.arange(len(values))
    defined = positions[~np.isnan(values)]
    if not defined.size:
        return np.zeros(len(values))
    return np.asarray(
        values[defined[np.searchsorted(defined, positions).clip(max=defined.size - 1)]]
    )


def _segment_width(steps: Array, is_seen: Array) -> int:
    positions = np.arange(len(steps))
    for width in _SEGMENT_WIDTHS:
        errors = np.interp(positions, positions[::width], steps[::width]) - steps
        if np.abs(errors[is_seen]).max(initial=0) <= _STEPS_OF_ERROR:
            break
    return width
