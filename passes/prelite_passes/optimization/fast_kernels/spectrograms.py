"""The Fourier transform of a spectrogram's frames, as two small matrix products.

A frame of n = rows * columns samples is read as a matrix. The first product transforms each
column. The second has one matrix for each bin k of those, which gives the frame's bins k, k + rows
and so on. The samples are real, so only half of the first bins are needed.
"""

from typing import Any, NamedTuple

import numpy as np

from prelite_passes.ir import Array, DType, Type
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.fourier import dft_matrix
from prelite_passes.quantization.ranges import KEEP_FLOAT
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.pattern import Pattern
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    lowers,
    one_of,
    op,
    require,
    usual,
)

_SHORTEST, _LONGEST = 128, 2048
_LEAST_FRAMES = 8
"""With fewer frames, reading the matrices takes as long as the transform."""
_MOST_COLUMNS = 16
"""The second product's weights grow with the columns."""

_TRANSFORM = op("tfl.rfft2d", capture("frames"), constant().named("lengths")).unshared()
_SPECTRUM = one_of(
    _TRANSFORM,
    op("tfl.reshape", _TRANSFORM, ANY).unshared(),
    op("tfl.squeeze", _TRANSFORM).unshared(),
).named("spectrum")


def _squared(x: Pattern) -> Pattern:
    return one_of(op("tfl.square", x), x * x, op("tfl.pow", x, 2.0))


def _part(name: str) -> Pattern:
    return op(f"tfl.{name}", _SPECTRUM).unshared().named(name)


_SUM_OF_SQUARES = (_squared(_part("real")) + _squared(_part("imag"))).unshared()
_MAGNITUDE = one_of(op("tfl.complex_abs", _SPECTRUM), op("tfl.sqrt", _SUM_OF_SQUARES))
_POWER = one_of(_SUM_OF_SQUARES, _squared(_MAGNITUDE))


def _spectrum(held: int = 100, length: int = 128, rows: int = 4) -> Example:
    frames = example(usual(2, rows, 1, held), [[0, 0]] * 3 + [[0, length - held]], op="tfl.pad")
    type = Type(DType.named("complex64"), (None, rows, 1, length // 2 + 1))
    transform = example(frames, [1, length], op="tfl.rfft2d", to=type)
    return example(transform, op="tfl.squeeze", squeeze_dims=[2])


def _magnitude(*sizes: int) -> Example:
    return example(_spectrum(*sizes), op="tfl.complex_abs", absolute=2e-5)


def _power(spectrum: Example) -> Example:
    parts = (example(spectrum, op=name) for name in ("tfl.real", "tfl.imag"))
    return example(*(example(x, op="tfl.square") for x in parts), op="tfl.add", absolute=1e-3)


def _bands(spectrogram: Example, bins: int = 65, **options: Any) -> Example:
    weights = np.random.default_rng(0).uniform(size=(3, bins))
    return example(spectrogram, weights, None, op="tfl.fully_connected", **options)


@lowers(
    op(
        "tfl.fully_connected",
        one_of(_POWER.named("power"), _MAGNITUDE),
        *(constant().named("weights"), capture("bias")),
    ),
    because="XNNPACK has no RFFT2D, and the mel matrix can take the bins in any order",
    examples=[
        _bands(_magnitude(), keep_num_dims=True),
        _bands(example(_magnitude(), op="tfl.square"), fused_activation_function="RELU"),
    ],
    counter_examples=[_bands(_magnitude(20, 32), 17), _bands(_magnitude(), 130)],
)
def mel_spectrogram_by_products(
    b: TfliteBuilder,
    frames: Expr,
    lengths: Expr,
    spectrum: Expr,
    weights: Expr,
    bias: Expr | None,
    power: Expr | None = None,
    *,
    fused_activation_function: str,
) -> list[Expr] | None:
    matrix = tensors.float_array(weights.value)
    if matrix is None or matrix.shape[1] != spectrum.shape[-1]:
        return None
    found = _spectrogram(b, frames, lengths, spectrum, is_power=power is not None)
    reordered = np.zeros((len(matrix), found.values.need_size(-1, "the bins")), np.float32)
    reordered[:, found.places] = matrix
    return b.same_op(found.values, reordered, bias)


@lowers(
    _MAGNITUDE,
    _SUM_OF_SQUARES,
    because="XNNPACK has no RFFT2D, and the plain kernel works in float64, a frame at a time",
    last=True,
    examples=[_magnitude(256, 256), _power(_spectrum())],
    counter_examples=[_magnitude(20, 32)],
)
def spectrogram_by_products(b: TfliteBuilder, frames: Expr, lengths: Expr, spectrum: Expr) -> Expr:
    is_power = b.node.op == "tfl.add"
    found = _spectrogram(b, frames, lengths, spectrum, is_power=is_power)
    return b.gather(found.values, found.places, found.values.rank - 1)


class _Spectrogram(NamedTuple):
    values: Expr
    places: Array
    """Where each bin is on the last axis of the values."""


def _spectrogram(
    b: TfliteBuilder, frames: Expr, lengths: Expr, spectrum: Expr, *, is_power: bool
) -> _Spectrogram:
    height, length = lengths.need_constant("its size").tolist()
    require(height == frames.shape[-2] == 1, "it transforms two axes")
    is_usual = _SHORTEST <= length <= _LONGEST and length.bit_count() == 1
    require(is_usual and spectrum.shape[-1] == length // 2 + 1, "it has an unusual length")
    count = np.prod([size or _LEAST_FRAMES for size in frames.shape[:-1]])
    require(count >= _LEAST_FRAMES, "it has few frames")
    columns = min(_MOST_COLUMNS, length // 16)
    rows = length // columns
    samples = _samples(b, frames, length, columns)
    first = dft_matrix(rows // 2 + 1, samples.need_size(1, "the rows"), rows)
    first = np.stack([first.real, first.imag], 1).reshape(-1, first.shape[1])
    # XNNPACK's convolution fails if there are no frames, so an open count gets a spare one.
    spare = [np.zeros((1, first.shape[1], columns))] if samples.shape[0] is None else []
    by_column = b.transpose(b.concat([samples, *spare], 0), [0, 2, 1])
    partial = b.op("tfl.fully_connected", by_column, first, None, keep_num_dims=True)
    by_bin = b.reshape(b.transpose(partial, [0, 2, 1]), [-1, 1, 1, len(first) * columns])
    bins = (np.arange(rows // 2 + 1)[:, None] + rows * np.arange(columns)).ravel()
    second, zeros = dft_matrix(length, columns, length)[bins], np.zeros(len(bins), np.float32)

    def squared_part(*factors: Array) -> Expr:
        kernel = np.concatenate(factors, 1)[:, None, None]
        return b.square(b.op("tfl.conv_2d", by_bin, kernel, zeros, padding="VALID"))

    power = squared_part(second.real, -second.imag) + squared_part(second.imag, second.real)
    values = power if is_power else b.sqrt(power)
    values = values[:-1, :, :, :] if spare else values
    values = b.reshape(values, [*_first_sizes(spectrum, frames), len(bins)])
    _keep_float(values, samples)
    _, places = np.unique(np.minimum(bins, length - bins), return_index=True)
    return _Spectrogram(values, places)


def _samples(b: TfliteBuilder, frames: Expr, length: int, columns: int) -> Expr:
    """Reshape the frames to matrices, leaving out the rows that hold only zero padding."""
    x = frames
    while sources := x.operands_of("tfl.reshape", "tfl.expand_dims"):
        x = sources[0]
    held = frames.need_size(-1, "a frame's length")
    require(held <= length, "it cuts its frames")
    padded = x.operands_of("tfl.pad")
    amounts = padded[1].constant if padded and x.shape[-1] == held else None
    if amounts is not None and not amounts.ravel()[:-1].any():
        frames, held = padded[0], held - int(amounts[-1, 1])
    if missing := -held % columns:  # The GPU shifts the result of a PAD at rank 3.
        frames = b.pad(b.reshape(frames, [-1, 1, 1, held]), -1, 0, missing)
    return b.reshape(frames, [-1, -(-held // columns), columns])


def _first_sizes(spectrum: Expr, frames: Expr) -> list[Any]:
    """Return all sizes of the spectrum but the last.

    If several are open, they must be those of the frames, and are read from there.
    """
    if spectrum.shape.count(None) <= 1:
        return [size or -1 for size in spectrum.shape[:-1]]
    squeezed = spectrum.value.node.attrs.get("squeeze_dims", ())
    require([axis % frames.rank for axis in squeezed] == [frames.rank - 2], "its sizes are unknown")
    x, count = frames, frames.rank - 2
    while (sources := x.operands_of("tfl.expand_dims", "tfl.pad")) and (
        (sources[0].fact.dims or ())[:count] == (x.fact.dims or ())[:count]
    ):
        x = sources[0]  # Otherwise these copies would be computed only for their shape.
    return [x.size(axis) for axis in range(count)]


def _keep_float(result: Expr, start: Expr) -> None:
    """Mark the ops from `start` to `result` so that they are not quantized.

    Rounded factors would leak the loud bins into the quiet ones.
    """
    pending = [result.value]
    while pending:
        if (value := pending.pop()) is not start.value and tensors.is_float(value):
            value.node.attrs[KEEP_FLOAT] = True
            pending += [each for each in value.node.inputs if not tensors.is_constant(each)]
