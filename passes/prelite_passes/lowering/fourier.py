"""Real Fourier transforms along the last axis, in the ops that LiteRT has.

It has a forward transform for lengths that are powers of two, and no inverse. Any other length is a
matrix product.
"""

import numpy as np

from prelite_passes.ir import Array, Builder, Value
from prelite_passes.ir.types import COMPLEX64, FLOAT32

MAX_MATRIX_LENGTH = 4096

Parts = tuple[Value, Value]
"""The real and the imaginary part of a complex tensor."""


def is_built_in(length: int) -> bool:
    return length > 2 and length.bit_count() == 1


def parts_of(builder: Builder, value: Value) -> Parts:
    return builder.op("Real", value, to=FLOAT32), builder.op("Imag", value, to=FLOAT32)


def forward(builder: Builder, signal: Value, samples: int, length: int) -> Parts:
    """Of a signal of `samples` values, which is cut or padded to `length`."""
    angles = _angles(samples, length // 2 + 1, length)
    counted = (np.arange(samples) < length)[:, None]
    real, imaginary = np.cos(angles) * counted, -np.sin(angles) * counted
    imaginary[:, _real_bins(length)] = 0
    return _times(builder, signal, real), _times(builder, signal, imaginary)


def inverse(builder: Builder, spectrum: Parts, bins: int, length: int) -> Value:
    """Of a spectrum of `bins` values, which is cut or padded to what `length` needs."""
    if is_built_in(length) and bins == length // 2 + 1:
        return _inverse_by_hartley(builder, spectrum, length)
    index = np.arange(bins)
    weights = np.where(np.isin(index, _real_bins(length)), 1, 2) * (index <= length // 2) / length
    angles = _angles(bins, length, length)
    real = _times(builder, spectrum[0], np.cos(angles) * weights[:, None])
    return builder.op("Sub", real, _times(builder, spectrum[1], np.sin(angles) * weights[:, None]))


def _inverse_by_hartley(builder: Builder, spectrum: Parts, length: int) -> Value:
    """A real signal's Hartley transform is real minus imaginary, and is its own inverse."""
    bins = length // 2 + 1
    mirrored = np.concatenate([np.arange(bins), bins + np.arange(bins - 2, 0, -1)]).astype(np.int32)

    def unfolded(real: Value, imaginary: Value) -> Value:
        halves = builder.op("Sub", real, imaginary), builder.op("AddV2", real, imaginary)
        return builder.op("GatherV2", builder.op("ConcatV2", *halves, -1), mirrored, -1)

    counted = np.ones(bins, np.float32)
    counted[_real_bins(length)] = 0
    hartley = unfolded(spectrum[0], builder.op("Mul", spectrum[1], counted))
    signal = unfolded(*parts_of(builder, builder.op("RFFT", hartley, [length], to=COMPLEX64)))
    return builder.op("Mul", signal, np.array(1 / length, np.float32))


def _real_bins(length: int) -> list[int]:
    """The bins in which a real signal's spectrum has no imaginary part."""
    return [0] if length % 2 else [0, length // 2]


def _angles(rows: int, columns: int, length: int) -> Array:
    return np.asarray(np.outer(np.arange(rows), np.arange(columns)) % length * (2 * np.pi / length))


def _times(builder: Builder, vectors: Value, matrix: Array) -> Value:
    rows = builder.op("ExpandDims", vectors, 0)  # The product needs two axes, and there may be one.
    product = builder.op("BatchMatMulV2", rows, matrix.astype(np.float32))
    return builder.op("Squeeze", product, squeeze_dims=(0,))
