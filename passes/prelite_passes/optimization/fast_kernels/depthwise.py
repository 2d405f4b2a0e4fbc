"""Depthwise convolutions with a large window, as sums of several with small ones."""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from prelite_passes.ir import Node, Tensor, Type
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.windows import STEPS, same_padding
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, lowers, require, usual
from prelite_passes.rewrite.views import stored_operand

_DEPTHWISE, _GROUPED = "tfl.depthwise_conv_2d", "tfl.conv_2d"
_KERNELS = 3, 4, 9, 25
"""The numbers of taps of XNNPACK's depthwise kernels.

A window runs on the smallest kernel that holds it.
"""
_COST_OF_A_PIECE = 8
"""The cost of each piece's copy of the input and its addition, measured in taps."""
_LEAST_CHANNELS = 8
"""The kernels work on a vector of channels, which fewer would leave mostly empty."""


class _Axis(NamedTuple):
    taps: int
    stride: int
    dilation: int

    def runs(self, length: int) -> list[range]:
        return [range(self.taps)[at : at + length] for at in range(0, self.taps, length)]

    def part_under(self, run: range) -> slice:
        """The part of the padded input that these taps read."""
        return slice(run.start * self.dilation, (run.stop - self.taps) * self.dilation or None)


def _has_large_window(node: Node) -> bool:
    filters, height, width, depth = tensors.default_shape(node.inputs[1])
    channels = tensors.default_shape(node.inputs[0])[-1:]
    is_depthwise = (filters, depth) in ((1, *channels), (*channels, 1))
    is_depthwise &= tensors.default_shape(node.output)[-1:] == channels
    return is_depthwise and height * width > _KERNELS[-1] and channels[0] >= _LEAST_CHANNELS


def _example(op: str, *window: int, channels: int = 8, **options: Any) -> Example:
    random = np.random.default_rng(0)
    shape = (1, *window, channels) if op == _DEPTHWISE else (channels, *window, 1)
    operands = usual(2, 8, 33, 8, least=1), random.normal(size=shape), random.normal(size=channels)
    return example(*operands, op=op, **{"padding": "SAME", "absolute": 1e-4, **options})


@lowers(
    _DEPTHWISE,
    _GROUPED,
    because="XNNPACK's depthwise kernels take at most 25 taps, on Arm too, and a larger window "
    "runs as a matrix product for each channel",
    when=_has_large_window,
    last=True,
    examples=[
        _example(_GROUPED, 7, 7, fused_activation_function="RELU6"),
        _example(_DEPTHWISE, 1, 31, padding="VALID", quantize="float16"),
        _example(_DEPTHWISE, 6, 7, stride_h=2, stride_w=2),
        _example(_DEPTHWISE, 2, 14, dilation_h_factor=3, dilation_w_factor=2),
    ],
    counter_examples=[_example(_DEPTHWISE, 5, 5), _example(_GROUPED, 7, 7, channels=16)],
)
def depthwise_in_pieces(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> Expr:
    options = {key: b.node.attrs.get(key, 1) for key in STEPS}
    rows, columns = axes = [
        _Axis(
            weights.need_size(at, "a size"), options[f"stride_{a}"], options[f"dilation_{a}_factor"]
        )
        for at, a in ((1, "h"), (2, "w"))
    ]
    if b.node.attrs["padding"] == "SAME":
        amounts = [same_padding(x.shape[at], *axis) for at, axis in enumerate(axes, 1)]
        require(None not in amounts, "its padding depends on an open size")
        x = b.op("tfl.pad", x, [(0, 0), *amounts, (0, 0)])
    zeros, pieces = np.zeros(x.need_size(3, "the channels"), np.float32), list[Expr]()
    for down, across in _cheapest_pieces(rows, columns):
        part = x[:, rows.part_under(down), columns.part_under(across), :]
        offsets = zeros if pieces or bias is None else bias
        taps = _taps(b, weights, down, across)
        pieces.append(b.op(_DEPTHWISE, part, taps, offsets, padding="VALID", **options))
    first, *others, last = pieces
    activation = fused_activation_function
    return b.op("tfl.add", sum(others, first), last, fused_activation_function=activation)


def _cheapest_pieces(rows: _Axis, columns: _Axis) -> list[tuple[range, range]]:
    def cost(pieces: list[tuple[range, range]]) -> int:
        sizes = (math.prod(map(len, piece)) for piece in pieces)
        return sum(_COST_OF_A_PIECE + min(n for n in _KERNELS if n >= size) for size in sizes)

    most = _KERNELS[-1]
    ways = (product(rows.runs(n), columns.runs(most // n)) for n in range(most, 0, -1))
    return min(map(list, ways), key=cost)


def _taps(b: TfliteBuilder, weights: Expr, rows: range, columns: range) -> Expr:
    """Cut these taps out of the weights, in depthwise layout and the same storage type."""
    (stored,) = stored_operand(weights) or [weights]
    array, scales = tensors.stored_array(stored.value), stored.value.type.quantization
    require(array is not None, "its weights are computed")
    assert array is not None
    array = array[:, rows.start : rows.stop, columns.start : columns.stop]
    array = np.ascontiguousarray(array.swapaxes(0, 3) if len(array) > 1 else array)
    if scales and not scales.is_per_tensor:
        scales = replace(scales, axis=3)
    type = Type(stored.dtype, array.shape, quantization=scales)
    tensor = Tensor(stored.dtype, array.shape, lambda: array)
    (taps,) = b.unchecked(stored.value.node.op, (), [type], value=tensor)
    return taps if stored is weights else b.op(opcodes.DEQUANTIZE, taps)
