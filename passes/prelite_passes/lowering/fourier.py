"""Fourier transforms."""

from typing import Any

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.lowering.complex import Parts, join, multiply, parts
from prelite_passes.ops.fourier import LONGEST_AS_MATRIX, dft_matrix
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    lowers,
    require,
    usual,
)

# LiteRT has only the real forward transform, and only for powers of two. Other lengths become a
# product with the DFT matrix if they are short, and use Bluestein's algorithm if they are long.
_LONGEST_MATRIX = 512

_SIGNAL, _SPECTRUM = usual(3, 16), usual(3, 9, dtype="complex64")
_PLANE = usual(2, 6, 8, dtype="complex64", least=1)
_CLOSE: dict[str, Any] = {"absolute": 3e-4}


def _is_built_in(b: Builder, length: int) -> bool:
    return length > 2 and length.bit_count() == 1 and not b.target.lacks("RFFT")


def _uses_matrix(b: Builder, length: int) -> bool:
    if b.target.lacks("RFFT"):
        require(length <= LONGEST_AS_MATRIX, f"its length is over {LONGEST_AS_MATRIX:,}")
        return True
    return length <= _LONGEST_MATRIX and not _is_built_in(b, length)


def _with_length(b: Builder, x: Expr, axis: int, length: int) -> Expr:
    """Truncates an axis to this length, or pads it with zeros."""
    held = x.need_size(axis, "the transformed axis")
    return x.along(axis, slice(length)) if held > length else b.pad(x, axis, 0, length - held)


def _times_matrix(b: Builder, vectors: Expr, matrix: Array) -> Expr:
    return b.squeeze(b.expand(vectors, 0) @ matrix, 0)  # The product needs two axes.


def _real_bins(length: int) -> list[int]:
    """Returns the bins in which a real signal's spectrum has no imaginary part."""
    return [0] if length % 2 else [0, length // 2]


def _constant(b: Builder, z: Array) -> Parts:
    return b.expr(z.real.copy()), b.expr(z.imag.copy())


def _full_spectrum(b: Builder, half: Parts, length: int) -> Parts:
    """Extends the first half of a real signal's spectrum to all of it, by conjugate symmetry."""
    places = np.arange(length)
    sources, signs = (
        np.minimum(places, length - places),
        np.sign(length - 2 * places) * (places > 0),
    )
    return b.gather(half[0], sources, -1), b.gather(half[1], sources, -1) * signs.astype("f")


def _transform(b: Builder, z: Parts, length: int) -> Parts:
    """Computes the complex forward transform along the last axis, which has this length."""
    if _uses_matrix(b, length):
        dft = dft_matrix(length, length, length)
        by_real, by_imaginary = (
            [_times_matrix(b, each, w) for w in (dft.real, dft.imag)] for each in z
        )
    elif _is_built_in(b, length):
        by_real, by_imaginary = (
            [*_full_spectrum(b, parts(b, b.op("RFFT", each, [length])), length)] for each in z
        )
    else:
        return _bluestein(b, z, length)
    return by_real[0] - by_imaginary[1], by_real[1] + by_imaginary[0]


def _inverse(b: Builder, z: Parts, length: int) -> Parts:
    """Computes the inverse transform as a forward one, with real and imaginary parts swapped."""
    imaginary, real = _transform(b, (z[1], z[0]), length)
    return real * (1 / length), imaginary * (1 / length)


def _bluestein(b: Builder, z: Parts, length: int) -> Parts:
    """Computes the transform as a convolution with a chirp, by FFTs of a power-of-two length."""
    size = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(np.arange(length) ** 2 % (2 * length) * (-1j * np.pi / length))
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    real, imaginary = (
        _with_length(b, each, -1, size) for each in multiply(b, z, _constant(b, chirp))
    )
    product = multiply(b, _transform(b, (real, imaginary), size), _constant(b, np.fft.fft(kernel)))
    real, imaginary = (_with_length(b, each, -1, length) for each in _inverse(b, product, size))
    return multiply(b, (real, imaginary), _constant(b, chirp))


def _transform_axis(b: Builder, z: Parts, axis: int, length: int, *, is_inverse: bool) -> Parts:
    real, imaginary = (b.move_axis(_with_length(b, each, axis, length), axis, -1) for each in z)
    real, imaginary = (_inverse if is_inverse else _transform)(b, (real, imaginary), length)
    return b.move_axis(real, -1, axis), b.move_axis(imaginary, -1, axis)


@lowers(
    *(f"{way}FFT{axes}" for way in ("", "I") for axes in ("", "2D", "3D")),
    because=LACKING,
    needs="static lengths",
    examples=[
        *(example(_PLANE, op=op, **_CLOSE) for op in ("FFT", "IFFT2D")),
        example(fixed(3, 4, 5, dtype="complex64"), op="FFT3D", **_CLOSE),
        example(usual(2, 521, dtype="complex64", least=1), op="FFT", **_CLOSE),
    ],
)
def complex_transform(b: Builder, z: Expr) -> Expr:
    op, pair = b.node.op, parts(b, z)
    for axis in range(-int(op[-2]) if op.endswith("D") else -1, 0):
        pair = _transform_axis(
            b, pair, axis, z.need_size(axis, "the transformed axis"), is_inverse=op[0] == "I"
        )
    return join(b, *pair)


@lowers(
    "RFFT",
    because="LiteRT takes only lengths that are powers of two",
    needs="static lengths",
    examples=[
        *(example(_SIGNAL, [n], absolute=1e-5) for n in (11, 12)),
        example(usual(2, 600, least=1), [600], **_CLOSE),
    ],
)
def forward(b: Builder, signal: Expr, fft_length: Expr) -> Expr | None:
    if (known := fft_length.constant) is None or _is_built_in(b, length := int(known[0])):
        return None
    signal, bins = _with_length(b, signal, -1, length), length // 2 + 1
    is_complex = ~np.isin(np.arange(bins), _real_bins(length))
    if _uses_matrix(b, length):
        dft = dft_matrix(length, bins, length)
        return join(
            b, _times_matrix(b, signal, dft.real), _times_matrix(b, signal, dft.imag * is_complex)
        )
    real, imaginary = _bluestein(b, (signal, b.zeros_like(signal)), length)
    return join(b, real[..., :bins], imaginary[..., :bins] * is_complex.astype("f"))


@lowers(
    "IRFFT",
    because=LACKING,
    needs="static lengths",
    examples=[
        *(example(_SPECTRUM, [length], absolute=1e-6) for length in (16, 13, 8)),
        example(usual(2, 301, dtype="complex64", least=1), [600], absolute=1e-5),
    ],
)
def inverse(b: Builder, spectrum: Expr, fft_length: Expr) -> Expr:
    length = int(fft_length.need_constant("its length")[0])
    real, imaginary = (_with_length(b, each, -1, length // 2 + 1) for each in parts(b, spectrum))
    if _uses_matrix(b, length):
        weights = np.where(np.isin(np.arange(length // 2 + 1), _real_bins(length)), 1, 2) / length
        dft = dft_matrix(length // 2 + 1, length, length) * weights[:, None]
        return _times_matrix(b, real, dft.real) + _times_matrix(b, imaginary, dft.imag)
    whole = _full_spectrum(b, (real, imaginary), length)
    if not _is_built_in(b, length):
        return _inverse(b, whole, length)[0]
    # A real signal's Hartley transform is its spectrum's real part minus the imaginary part.
    # Applying that transform twice gives the signal times its length.
    second_spectrum = _full_spectrum(
        b, parts(b, b.op("RFFT", whole[0] - whole[1], [length])), length
    )
    return (second_spectrum[0] - second_spectrum[1]) * (1 / length)


@lowers(
    "RFFT2D",
    "RFFT3D",
    "IRFFT2D",
    "IRFFT3D",
    because="LiteRT has only `RFFT2D`, and only for powers of two",
    needs="static lengths",
    examples=[
        example(usual(2, 6, 8, least=1), [5, 8], op="RFFT2D", **_CLOSE),
        example(_PLANE, [6, 14], op="IRFFT2D", **_CLOSE),
        example(fixed(3, 4, 6), [3, 4, 6], op="RFFT3D", **_CLOSE),
    ],
)
def real_on_several_axes(b: Builder, x: Expr, fft_length: Expr) -> Expr | None:
    *outer, last = lengths = fft_length.need_constant("its lengths").tolist()
    if b.node.op == "RFFT2D" and all(n == 1 or _is_built_in(b, n) for n in lengths):
        return None
    is_inverse = b.node.op[0] == "I"
    pair = parts(b, x if is_inverse else b.op("RFFT", x, [last]))
    for axis, length in enumerate(outer, -len(lengths)):
        pair = _transform_axis(b, pair, axis, length, is_inverse=is_inverse)
    return b.op("IRFFT", join(b, *pair), [last]) if is_inverse else join(b, *pair)
