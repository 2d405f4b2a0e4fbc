"""Weights of 4 bits, with one float16 scale for each block of a row.

Only FULLY_CONNECTED and EMBEDDING_LOOKUP read them, so other ops are rewritten as one of these.
"""

import numpy as np

from prelite_passes.ir import Array, DType, Quantization, Value
from prelite_passes.ir.tfl import tensors

BLOCK_SIZE = 32
"""XNNPACK takes only block sizes that are multiples of this."""
INT4 = DType.named("int4")

_LOWEST, _HIGHEST = -8, 7
_SCALE_LIMITS = np.finfo(np.float16)


def fits_blocks(matrix: Array) -> bool:
    """Whether the matrix's rows divide into blocks, and float16 can hold their scales."""
    if matrix.shape[1] % BLOCK_SIZE:
        return False
    scales = _exact_scales(matrix)  # The largest in each row. XNNPACK refuses subnormal ones.
    is_in_range = (scales >= _SCALE_LIMITS.smallest_normal) & (scales <= _SCALE_LIMITS.max)
    return bool((is_in_range | (scales == 0)).all())


def _exact_scales(groups: Array) -> Array:
    """The least scale that clips nothing along the last axis."""
    return np.asarray(np.maximum(groups.max(-1) / _HIGHEST, groups.min(-1) / _LOWEST))


def in_blocks(matrix: Array) -> Value:
    """Return a new int4 constant for the matrix, which must pass `fits_blocks`."""
    blocks = matrix.reshape(len(matrix), -1, BLOCK_SIZE)
    scales = np.maximum(_exact_scales(blocks), _SCALE_LIMITS.smallest_normal).astype(np.float16)
    steps = blocks / scales[..., None].astype(np.float32)
    stored = np.rint(steps, out=steps).astype(np.int8).reshape(matrix.shape)
    zero_points = np.broadcast_to(np.int64(0), scales.shape)
    quantization = Quantization(scales, zero_points, None, (1, BLOCK_SIZE))
    return tensors.new_constant("int4", stored, quantization, INT4)
