"""A product with one-hot rows, as a lookup."""

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.quantization import Quantization
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import INT32, INT64
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    integers,
    lowers,
    one_of,
    op,
    require,
)

_LEAST_CLASSES = 32
"""With fewer classes, the product is as fast as the ops that replace it."""

_ROWS = op(
    "tfl.one_hot",
    capture("indices"),
    ANY,
    constant().named("on"),
    constant().named("off"),
    axis=capture("axis"),
).named("rows")
_QUANTIZED_ROWS = one_of(_ROWS, op(opcodes.QUANTIZE, _ROWS))
_DENSE = op(
    "tfl.fully_connected",
    one_of(_QUANTIZED_ROWS, op("tfl.reshape", _QUANTIZED_ROWS, ANY)),
    capture("weights"),
    one_of(None, capture("bias")),
)

_RANDOM = np.random.default_rng(0)
_WEIGHTS, _BIAS = _RANDOM.normal(size=(32, 40)), _RANDOM.normal(size=32)
_INDICES = integers(4, 16, low=-3, high=44)
_HOT = example(_INDICES, 40, 1.0, 0.0, op="tfl.one_hot", axis=-1)
_WIDE = example(_INDICES, op="tfl.cast", out_data_type=INT64)
_SMOOTH = example(_WIDE, 40, 0.9, 0.01, op="tfl.one_hot", axis=2)


@lowers(
    _DENSE,
    because="a one-hot row picks one column of the weights",
    quantized=True,
    examples=[
        example(_HOT, _WEIGHTS, _BIAS, keep_num_dims=True, fused_activation_function="RELU"),
        example(_SMOOTH, _WEIGHTS, absolute=1e-5),
        example(_HOT, _WEIGHTS, _BIAS, keep_num_dims=True, quantize="dynamic", absolute=1e-5),
        example(_HOT, _WEIGHTS, _BIAS, keep_num_dims=True, quantize="int8", absolute=0.05),
    ],
    counter_examples=[
        example(example(integers(4, 40, high=9), 9, 1.0, 0.0, op="tfl.one_hot", axis=1), _WEIGHTS),
        example(example(_INDICES, 8, 1.0, 0.0, op="tfl.one_hot", axis=-1), _WEIGHTS[:, :8]),
    ],
)
def one_hot_as_lookup(
    b: TfliteBuilder,
    rows: Expr,
    indices: Expr,
    on: Expr,
    off: Expr,
    axis: int,
    weights: Expr,
    bias: Expr | None = None,
    *,
    fused_activation_function: str,
) -> Expr | None:
    """Replace a dense layer on one-hot rows by a GATHER from a table of its weights.

    An index out of range is clamped onto a spare row at either end of the table.
    """
    units, classes = (weights.need_size(at, "a size of the weights") for at in (0, 1))
    result = b.wrap(b.node.output)
    if axis not in (-1, indices.rank) or rows.shape[-1] != classes or classes < _LEAST_CLASSES:
        return None
    high, low = (each.need_constant("a value of the rows").item() for each in (on, off))
    real = _real(weights).T
    table = np.pad(real * (high - low), [(1, 1), (0, 0)]) + low * real.sum(0)
    require(np.isfinite(table).all(), "zero times a weight is NaN")
    narrow = [each for each in indices.operands_of("tfl.cast") if each.dtype == INT32]
    indices = narrow[0] if narrow else indices  # Keras casts indices to int64, which Micro lacks.
    positions = b.clip(indices, -1, classes) + 1
    keeps_rank = b.node.attrs.get("keep_num_dims") and b.node.inputs[0].type.shape == rows.shape
    if not keeps_rank:
        sizes = [-1 if size is None else size for size in result.shape[:-1]]
        require(sizes.count(-1) < 2, "several sizes are open")
        positions = b.reshape(positions, sizes)
    if (scale := result.value.type.quantization) is not None:
        require(fused_activation_function in ("NONE", "RELU"), "its activation clips")
        table += 0 if bias is None else _real(bias)
        table = table if fused_activation_function == "NONE" else table.clip(0)
        return b.gather(_stored(b, scale.quantize(table, result.dtype.numpy), scale), positions)
    if (scale := weights.value.type.quantization) is not None:
        is_plain = not (scale.block_shape or np.any(scale.zero_points) or low)
        require(is_plain and str(weights.dtype) == "int8", "its rows do not hold its weights")
        steps = np.pad(np.asarray(tensors.stored_array(weights.value)).T, [(1, 1), (0, 0)])
        y = b.gather(_stored(b, steps, Quantization.per_tensor(1.0)), positions)
        y = b.op(opcodes.DEQUANTIZE, y) * np.broadcast_to(scale.scales * high, units)
    elif b.target.integers and bias is not None:  # The table is then rounded as the result is.
        y, bias = b.gather(table + _real(bias), positions), None
    else:  # A bias in the table would widen its steps if it is stored as int8.
        y = b.gather(table, positions)
    if bias is None:
        return b.activation(y, fused_activation_function)
    return b.op("tfl.add", y, bias, fused_activation_function=fused_activation_function)


def _real(x: Expr) -> Array:
    array = tensors.real_array(x.value)
    require(array is not None, "its weights are computed")
    return np.asarray(array)


def _stored(b: TfliteBuilder, steps: Array, scale: Quantization) -> Expr:
    value = tensors.new_constant("", np.ascontiguousarray(steps), scale)
    return b.unchecked(value.node.op, (), [value.type], **value.node.attrs)[0]
