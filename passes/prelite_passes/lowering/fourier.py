"""Real Fourier transforms along the last axis, in the ops that LiteRT has.

It has a forward transform for lengths that are powers of two, and no inverse. Any other length is a
matrix product.
"""

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.types import COMPLEX64
from prelite_passes.lowering.complex import Parts, join, parts
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
    require,
)

MAX_MATRIX_LENGTH = 4096

_SIGNAL, _SPECTRUM = floats(3, 16, edges=False), floats(3, 9, dtype="complex64", edges=False)


def _is_built_in(length: int) -> bool:
    return length > 2 and length.bit_count() == 1


def _sizes(x: Expr, length: Expr) -> tuple[int, int]:
    return x.need_size(-1, "the transformed axis"), int(length.need_constant("its length")[0])


def _check_matrix(*sizes: int) -> None:
    require(0 < max(sizes) <= MAX_MATRIX_LENGTH, f"its length is over {MAX_MATRIX_LENGTH:,}")


@lowers(
    "RFFT",
    because="LiteRT takes only lengths that are powers of two",
    examples=[example(_SIGNAL, [length], absolute=1e-5) for length in (11, 12)],
)
def forward(b: Builder, signal: Expr, fft_length: Expr) -> Expr | None:
    known = fft_length.constant
    if b.result_type() != COMPLEX64 or known is None or _is_built_in(int(known[0])):
        return None
    samples, length = _sizes(signal, fft_length)
    _check_matrix(samples, length)
    angles = _angles(samples, length // 2 + 1, length)
    counted = (np.arange(samples) < length)[:, None]
    real, imaginary = np.cos(angles) * counted, -np.sin(angles) * counted
    imaginary[:, _real_bins(length)] = 0
    return join(b, _times(b, signal, real), _times(b, signal, imaginary))


@lowers(
    "IRFFT",
    because="TFLite has no such op",
    examples=[example(_SPECTRUM, [length], absolute=1e-6) for length in (16, 13, 8)],
)
def inverse(b: Builder, spectrum: Expr, fft_length: Expr) -> Expr | None:
    if spectrum.dtype != COMPLEX64:
        return None
    (bins, length), (real, imaginary) = _sizes(spectrum, fft_length), parts(b, spectrum)
    if _is_built_in(length) and bins == length // 2 + 1:
        return _inverse_by_hartley(b, (real, imaginary), length)
    _check_matrix(bins, length)
    index = np.arange(bins)
    weights = np.where(np.isin(index, _real_bins(length)), 1, 2) * (index <= length // 2) / length
    angles = _angles(bins, length, length)
    cosines, sines = (wave(angles) * weights[:, None] for wave in (np.cos, np.sin))
    return _times(b, real, cosines) - _times(b, imaginary, sines)


def _inverse_by_hartley(b: Builder, spectrum: Parts, length: int) -> Expr:
    """A real signal's Hartley transform is real minus imaginary, and is its own inverse."""
    bins = length // 2 + 1
    mirrored = np.concatenate([np.arange(bins), bins + np.arange(bins - 2, 0, -1)])

    def unfolded(real: Expr, imaginary: Expr) -> Expr:
        return b.gather(b.concat([real - imaginary, real + imaginary], -1), mirrored, -1)

    counted = np.ones(bins)
    counted[_real_bins(length)] = 0
    hartley = unfolded(spectrum[0], spectrum[1] * counted)
    return unfolded(*parts(b, b.op("RFFT", hartley, [length]))) * (1 / length)


def _real_bins(length: int) -> list[int]:
    """The bins in which a real signal's spectrum has no imaginary part."""
    return [0] if length % 2 else [0, length // 2]


def _angles(rows: int, columns: int, length: int) -> Array:
    return np.asarray(np.outer(np.arange(rows), np.arange(columns)) % length * (2 * np.pi / length))


def _times(b: Builder, vectors: Expr, matrix: Array) -> Expr:
    return b.squeeze(b.expand(vectors, 0) @ matrix, 0)  # The product needs two axes.
