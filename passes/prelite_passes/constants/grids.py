"""Recognizing floats that are integers times a scale."""

import numpy as np

from prelite_passes.ir import Array, Quantization

_ROUNDING = 4 * float(np.finfo(np.float32).eps)
"""The relative error of a weight that has been multiplied by a few scales in float32."""
_MAX_GAP = 15
"""In a short row, the nearest two values may be several steps apart. This many are tried."""
_SHORTEST_ROW = 8
"""The least length of a row. Each row's scale and zero point take 12 bytes."""


def as_int8(array: Array) -> tuple[Array, Quantization] | None:
    """Integers and scales that give each element to within float32's rounding, if there are any."""
    axes = None, *dict.fromkeys((0, array.ndim - 1))
    return next(filter(None, (as_integers(array, axis, 8) for axis in axes)), None)


def as_integers(array: Array, axis: int | None, bits: int) -> tuple[Array, Quantization] | None:
    """Work like `as_int8` for integers of this many bits, with a scale for each index of `axis`."""
    count = 1 if axis is None else array.shape[axis]
    if array.size < count * _SHORTEST_ROW or not np.isfinite(array).all():
        return None
    rows = np.unique(array)[None] if count == 1 else np.moveaxis(array, axis or 0, 0)
    grids, limit = [], 2 ** (bits - 1)
    # The parts double in size, so that a constant of any other kind is given up at once.
    for part in np.split(rows, 2 ** np.arange((count - 1).bit_length())):
        if (found := _grids(part.reshape(len(part), -1), 2 * limit)) is None:
            return None
        grids.append(found)
    scales, lowest, highest = np.concatenate(grids, 1)
    # Quantizers also prefer a zero point of 0. A table that the file also holds as integers is then
    # stored once.
    is_symmetric = -limit <= lowest.min() and highest.max() < limit
    zero_points = np.zeros(count) if is_symmetric else -limit - lowest
    if count == 1:
        quantization = Quantization.per_tensor(scales[0], int(zero_points[0]))
    else:
        quantization = Quantization(scales.astype(np.float32), zero_points.astype(np.int64), axis)
    stored = quantization.quantize(array, np.int8)
    is_exact = np.allclose(quantization.dequantize(stored), array, rtol=_ROUNDING, atol=0)
    return (stored, quantization) if is_exact else None


def _grids(rows: Array, level_count: int) -> Array | None:
    """Each row's scale, and how many steps its least and its largest value are from 0."""
    levels = np.sort(np.pad(rows, [(0, 0), (0, 1)]).astype(float))
    gaps = np.diff(levels)
    least = gaps.min(1, where=gaps > 0, initial=np.inf, keepdims=True)
    found, pending = np.repeat([[1.0], [0.0], [0.0]], len(rows), 1), np.flatnonzero(least < np.inf)
    for gap in range(1, _MAX_GAP + 1):
        values = levels[pending]
        steps = np.round(values * gap / least[pending])
        low, high = steps[:, 0], steps[:, -1]
        if (high - low >= level_count).any():
            return None
        scales = (steps * values).sum(1) / (steps * steps).sum(1)
        found[:, pending] = scales, low, high
        pending = pending[~np.isclose(steps * scales[:, None], values, _ROUNDING, 0).all(1)]
        if not len(pending):
            return found
    return None
