"""Storing the weights and the bias of an op that computes in integers."""

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ir.tfl import lstm, tensors
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.encoding import Encoding, stored_weights, weight_scales
from prelite_passes.quantization.kernels import Kernel
from prelite_passes.quantization.ranges import INPUT_MEANS

_LARGEST_BIAS = 2.0**30
"""A 32-bit bias leaves the other half of its range to the products that are added to it."""


def quantize_weights_and_bias(node: Node, kernel: Kernel, data: Encoding, body: NewBody) -> None:
    """`data` is the encoding in which the op will get its input."""
    axis, weights = kernel.channel_axis, _constant(node.inputs[1])
    bias = np.zeros(weights.shape[axis])
    if given := tensors.operand(node, kernel.bias_position):
        bias += _constant(given).ravel()
    scales = weight_scales(weights, axis)
    if data.dtype == "int8":  # Tiny weights beside a large bias would overflow its 32 bits.
        least = np.abs(bias).reshape(scales.shape) / data.scale / _LARGEST_BIAS
        scales = np.maximum(scales, least).astype(np.float32)
    stored = stored_weights(weights, scales)
    if (means := node.attrs.pop(INPUT_MEANS, None)) is not None:
        others = tuple(each for each in range(weights.ndim) if each != axis)
        bias += ((weights - stored * scales) * means.array).sum(others)
    bias_scales = scales.ravel().astype(float) * data.scale
    counts = np.rint(bias / bias_scales).astype(np.int32 if data.dtype == "int8" else np.int64)
    node.inputs[kernel.bias_position :] = [body.symmetric_constant(counts, bias_scales)]
    node.inputs[1] = body.symmetric_constant(stored, scales, axis)


def quantize_gates(node: Node, data: Encoding, body: NewBody) -> None:
    """Store the weights and the biases of a fused LSTM."""
    gates = zip(lstm.KERNELS, lstm.RECURRENT_KERNELS, lstm.BIASES, strict=True)
    for kernel, recurrent, bias in gates:
        _quantize_gate_weights(node, recurrent, body)
        bias_scale = _quantize_gate_weights(node, kernel, body) * data.scale
        counts = np.rint(_constant(node.inputs[bias]).astype(float) / bias_scale)
        counts = counts.clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
        node.inputs[bias] = body.symmetric_constant(counts, bias_scale)


def _quantize_gate_weights(node: Node, position: int, body: NewBody) -> float:
    """Returns their scale. The fused LSTM takes only one for each matrix."""
    weights = _constant(node.inputs[position])
    scale = weight_scales(weights, None)
    node.inputs[position] = body.symmetric_constant(stored_weights(weights, scale), scale)
    return float(scale.item())


def _constant(value: Value) -> Array:
    array = tensors.float_array(value)
    assert array is not None, "`integer_ops` has checked that this is a constant"
    return array
