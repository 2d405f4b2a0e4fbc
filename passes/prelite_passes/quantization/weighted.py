"""Storing the weights and the bias of an op that computes in integers."""

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ir.tfl import lstm, tensors
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding, stored_weights, weight_scales
from prelite_passes.quantization.kernels import Kernel
from prelite_passes.quantization.ranges import INPUT_MEANS, ONE_SCALE, range_of

_LARGEST_BIAS = {"int8": 2.0**30, "int16": 2.0**38}
"""The largest stored bias by activation type: half of what 32 bits hold, or Ethos-U's 40 bits.

The other half is left to the products that are added to the bias.
"""
_COARSE_BIAS = 1 / 32
"""A bias is coarse if its step exceeds this fraction of the result's step."""


def quantize_weights_and_bias(node: Node, kernel: Kernel, data: Encoding, body: NewBody) -> None:
    """Replace the op's weights and bias with integer constants.

    `data` is the encoding in which the op will get its input.
    """
    axis, weights = kernel.channel_axis, _constant(node.inputs[1])
    bias = np.zeros(weights.shape[axis])
    if given := tensors.operand(node, kernel.bias_position):
        bias += _constant(given).ravel()
    scales = weight_scales(weights, axis)
    result = Encoding.of_range(data.dtype, *range_of(node.output) or (0, 0))
    scales = _refined(scales, weights, bias.reshape(scales.shape), data, result)
    scales = _with_room_for(bias.reshape(scales.shape), scales, data)
    if ONE_SCALE in node.attrs:
        scales = scales.max(keepdims=True)
    stored = stored_weights(weights, scales)
    if (means := node.attrs.pop(INPUT_MEANS, None)) is not None:
        others = tuple(each for each in range(weights.ndim) if each != axis)
        bias += ((weights - stored * scales) * means.array).sum(others)
    bias_scales = scales.ravel().astype(float) * data.scale
    counts = np.rint(bias / bias_scales).astype(np.int32 if data.dtype == "int8" else np.int64)
    node.inputs[kernel.bias_position :] = [body.symmetric_constant(counts, bias_scales)]
    node.inputs[1] = body.symmetric_constant(stored, scales, axis)


def _refined(scales: Array, weights: Array, bias: Array, data: Encoding, result: Encoding) -> Array:
    """Return finer weight scales for the channels whose bias would be rounded coarsely.

    A bias is rounded to the weights' scale times the input's, which is coarse after 4 bits.
    Dividing a scale by a whole number then keeps the weights, and brings the bias closer.
    """
    is_coarse = (bias != 0) & (scales * data.scale > _COARSE_BIAS * result.scale)
    if not is_coarse.any():
        return scales
    others = tuple(axis for axis, size in enumerate(scales.shape) if size == 1)
    levels = np.abs(stored_weights(weights, scales)).max(others, keepdims=True)
    factors = np.iinfo(np.int8).max // np.maximum(levels, 1)
    return np.where(is_coarse, scales / factors, scales)


def _with_room_for(bias: Array, scales: Array, data: Encoding) -> Array:
    """Return the scales, made coarser where tiny weights would make a large bias overflow."""
    least = np.abs(bias, dtype=float) / data.scale / _LARGEST_BIAS[data.dtype]
    return np.asarray(np.maximum(scales, least), np.float32)


def quantize_gates(node: Node, data: Encoding, body: NewBody) -> None:
    """Store the weights and the biases of a fused LSTM. It takes one scale for each matrix."""
    gates = zip(lstm.KERNELS, lstm.RECURRENT_KERNELS, lstm.BIASES, strict=True)
    for kernel, recurrent, at in gates:
        bias = _constant(node.inputs[at]).astype(float)
        scales = {
            each: weight_scales(_constant(node.inputs[each]), None) for each in (recurrent, kernel)
        }
        scales[kernel] = _with_room_for(np.abs(bias).max(), scales[kernel], data)
        for position, scale in scales.items():
            stored = stored_weights(_constant(node.inputs[position]), scale)
            node.inputs[position] = body.symmetric_constant(stored, scale)
        bias_scale = scales[kernel].item() * data.scale
        counts = np.rint(bias / bias_scale).astype(np.int32)
        node.inputs[at] = body.symmetric_constant(counts, bias_scale)


def _constant(value: Value) -> Array:
    array = tensors.float_array(value)
    assert array is not None, "`integer_ops` has checked that this is a constant"
    return array
