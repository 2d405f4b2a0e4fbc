"""Where CMSIS-NN, which Micro uses on a Cortex-M, differs from Micro's reference kernels.

Micro's Python package has only the reference kernels, so it cannot show any of these rows.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from prelite_passes.ir import Node
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import ACTIVATION_RANGES, named
from prelite_passes.targets import conditions
from prelite_passes.targets.ranks import RankAbove
from prelite_passes.targets.table import Row, Support

_INT8, _INT16 = frozenset({"quantized int8"}), frozenset({"quantized int16"})
_LARGEST_OFFSET = 2**16 - 1
"""The transpose of a matrix counts in 16 bits, and with Helium over eight rows at a time."""


def gives_a_vector(node: Node) -> bool:
    return len(tensors.default_shape(node.output)) == 1


def is_mistaken_for_a_matrix_transpose(node: Node) -> bool:
    """Whether CMSIS-NN runs this TRANSPOSE on its kernel for a matrix, and gets it wrong.

    That kernel ignores the permutation, and its offsets can overflow.
    """
    order, shape = tensors.stored_array(node.inputs[1]), tensors.default_shape(node.inputs[0])
    if order is None or not (len(shape) == 2 or (len(shape) == 4 and [*order[:2]] == [0, 1])):
        return False
    rows, columns = shape[-2:]
    return bool(order[-1] > order[-2]) or max(rows, 7 * columns) > _LARGEST_OFFSET


def has_channel_scales_or_int32_bias(node: Node) -> bool:
    found = node.inputs[1].type.quantization
    return bool(found and not found.is_per_tensor) or conditions.has_int32_bias(node)


def has_groups(node: Node) -> bool:
    return len({tensors.default_shape(value)[-1:] for value in node.inputs[:2]}) > 1


def misreads_a_single_row(node: Node) -> bool:
    """Whether Helium's kernel for a single row, as in Conv1D, gets this convolution wrong.

    With strides, the last window must end exactly at the edge. A depthwise convolution of one
    channel runs on that kernel too, and then gets too small a buffer.
    """
    shapes = [tensors.default_shape(value) for value in (*node.inputs[:2], node.output)]
    if any(len(shape) != 4 or shape[1] != 1 for shape in shapes) or shapes[1][2] == 1:
        return False
    (*_, width, depth), (*_, window, _), (*_, steps, channels) = shapes
    if node.op == "tfl.depthwise_conv_2d":
        return depth == 1 < channels
    stride = node.attrs["stride_w"]
    return stride > 1 and not stride * depth % 4 and (steps - 1) * stride + window != width


class TransposedAxis(NamedTuple):
    """The height or the width of a TRANSPOSE_CONV."""

    size: int
    window: int
    stride: int
    start: int
    stop: int
    """The result is the part from `start` to `stop` of all that the windows cover."""

    @property
    def covered(self) -> int:
        return (self.size - 1) * self.stride + max(self.window, self.stride)


def transposed_axes(node: Node) -> list[TransposedAxis]:
    shapes = (tensors.default_shape(value)[1:3] for value in (*node.inputs[1:3], node.output))
    axes = []
    for key, window, size, made in zip(("stride_h", "stride_w"), *shapes, strict=False):
        stride = max(node.attrs[key], 1)
        reach = made - 1 if node.attrs["padding"] == "SAME" else made - window
        start = max(reach // stride * stride + window - made, 0) // 2
        axes.append(TransposedAxis(size, window, stride, start, start + made))
    return axes


def becomes_a_convolution(node: Node) -> bool:
    """Whether the kernel runs an int8 TRANSPOSE_CONV as a convolution.

    Otherwise it adds up a few rows at a time.
    """
    is_deep = tensors.default_shape(node.inputs[1])[-1] > 16
    return is_deep and bool(max(node.attrs["stride_h"], node.attrs["stride_w"]) <= 2)


def overruns_its_rows(node: Node) -> bool:
    """Whether the int8 kernel of TRANSPOSE_CONV overruns its buffer of rows on this node.

    It writes whole strides of rows, and sizes their buffer by the wrong stride.
    """
    if len(axes := transposed_axes(node)) != 2 or becomes_a_convolution(node):
        return False
    down, across = axes
    is_whole = not down.start % down.stride and down.start < down.size * down.stride <= down.stop
    is_covered = all(each.stop <= each.covered for each in axes)
    return not (is_whole and is_covered and across.stride <= max(across.window, down.stride))


def clips_by_its_activation(node: Node) -> bool:
    """Whether the fused activation does more than the range of the result's type does."""
    bounds = ACTIVATION_RANGES.get(node.attrs.get("fused_activation_function", ""))
    if bounds is None or (found := node.output.type.quantization) is None:
        return False
    ends = np.iinfo(tensors.numpy_type(node.output))
    low, high = np.rint(np.array(bounds) / found.scales) + found.zero_points
    return bool(low > ends.min or high < ends.max)


_row = partial(Row, only_on_devices=True)

ROWS = (
    _row(
        Support.WRONG,
        named("pad padv2 transpose"),
        "with CMSIS-NN miscomputes {ops} on int8 with more than four axes",
        _INT8 | {"int8"},
        RankAbove(4),
    ),
    _row(
        Support.WRONG,
        named("transpose"),
        "with CMSIS-NN miscomputes {ops} of an int8 matrix that is very long, or stays as it is",
        _INT8 | {"int8"},
        is_mistaken_for_a_matrix_transpose,
    ),
    _row(
        Support.REFUSED,
        named("batch_matmul fully_connected maximum minimum"),
        "with CMSIS-NN takes at most four axes in {ops}",
        when=RankAbove(4),
    ),
    _row(
        Support.REFUSED,
        named("fully_connected"),
        "with CMSIS-NN needs a batch axis in the result of {ops}",
        when=gives_a_vector,
    ),
    _row(
        Support.REFUSED,
        named("fully_connected"),
        "with CMSIS-NN needs one scale and an int64 bias in {ops} on int16",
        _INT16,
        has_channel_scales_or_int32_bias,
    ),
    _row(
        Support.WRONG,
        named("conv_2d"),
        "with CMSIS-NN ignores the groups of {ops} on int16",
        _INT16,
        has_groups,
    ),
    _row(
        Support.WRONG,
        named("conv_2d depthwise_conv_2d"),
        "with CMSIS-NN for Helium miscomputes {ops} of a single row on int8",
        _INT8,
        misreads_a_single_row,
    ),
    _row(
        Support.WRONG,
        named("transpose_conv"),
        "with CMSIS-NN miscomputes {ops} on int8 with this padding and these strides",
        _INT8,
        overruns_its_rows,
    ),
    _row(
        Support.WRONG,
        named("transpose_conv"),
        "with CMSIS-NN drops the fused activation of a quantized {ops}",
        _INT8 | _INT16,
        clips_by_its_activation,
    ),
    _row(
        Support.WRONG,
        named("unidirectional_sequence_lstm"),
        "with CMSIS-NN drops an initial state of {ops} that is not zero",
        _INT8,
        conditions.starts_from_other_than_zero,
    ),
    _row(
        Support.SLOW,
        named("logistic tanh"),
        "takes about 370 instructions for each value of {ops} on int8, and 25 on int16",
        _INT8,
    ),
    _row(
        Support.SLOW,
        named("mean"),
        "takes about 130 instructions for each value of {ops}, for which CMSIS-NN has no kernel",
        _INT8 | _INT16,
    ),
)
