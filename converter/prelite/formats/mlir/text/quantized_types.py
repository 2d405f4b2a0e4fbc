"""`!quant.uniform`, the element type of a quantized tensor.

One scale is written `<i8:f32, 0.5:-3>`, one for each channel `<i8:f32:0, {0.5,0.25}>`, and one for
each block `<i4:f32:{0:1, 1:32}, {{0.5,0.25},{1.0,2.0}}>`. A zero point of 0 is left out.
"""

import re

import numpy as np

from prelite.formats.mlir.text.numbers import FLOATS, NUMBER, float_text, read_float
from prelite_passes.ir import Array, DType, Shape
from prelite_passes.ir.quantization import Quantization

PREFIX = "!quant.uniform<"

_TYPE = re.compile(
    r"!quant\.uniform<(?P<sign>[iu])(?P<bits>2|4|8|16|32|64)(?:<-?[0-9]+:[0-9]+>)?:f32"
    r"(?::(?P<axis>[0-9]{1,4})|:\{(?P<blocks>[0-9]{1,4}:[0-9]{1,9}(?:,[0-9]{1,4}:[0-9]{1,9})*+)\})?"
    r",(?P<scales>[^<>]++)>"
)
_SCALE = re.compile(rf"\{{*+({NUMBER})(?::(-?[0-9]{{1,19}}))?\}}*+")


def read_quantized(element: str, shape: Shape) -> tuple[DType, Quantization] | None:
    """Parse a quantized type. Return None for one that TFLite cannot store, which stays text."""
    if not (match := _TYPE.fullmatch("".join(element.split()))):
        return None
    items = [_SCALE.fullmatch(item) for item in match["scales"].split(",")]
    pairs = [item.groups("0") for item in items if item]
    if len(pairs) != len(items):
        return None
    try:
        scales = np.array([read_float(scale, FLOATS["f32"]) for scale, _ in pairs], np.float32)
        zero_points = np.array([int(zero_point) for _, zero_point in pairs], np.int64)
        found = _arranged(scales, zero_points, match, shape)
    except (ValueError, OverflowError, ZeroDivisionError):
        return None
    dtype = DType.named(f"{'uint' if match['sign'] == 'u' else 'int'}{match['bits']}")
    return (dtype, found) if found.fits(shape) else None


def _arranged(
    scales: Array, zero_points: Array, match: re.Match[str], shape: Shape
) -> Quantization:
    if match["blocks"]:
        pairs = (pair.split(":") for pair in match["blocks"].split(","))
        given = {int(axis): int(size) for axis, size in pairs}
        sizes = [size or 0 for size in shape or ()]
        block_shape = tuple(given.get(axis, size) for axis, size in enumerate(sizes))
        counts = [size // block for size, block in zip(sizes, block_shape, strict=True)]
        return Quantization(scales.reshape(counts), zero_points.reshape(counts), None, block_shape)
    if match["axis"] and len(scales) > 1:
        return Quantization(scales, zero_points, int(match["axis"]))
    return Quantization(scales.reshape(()), zero_points.reshape(()))


def quantized_text(dtype: object, quantization: Quantization) -> str:
    storage = str(dtype).replace("uint", "u").replace("int", "i")
    scales = quantization.scales.astype(np.float32).ravel()
    items = [
        f"{float_text(scale)}:{zero_point}" if zero_point else float_text(scale)
        for scale, zero_point in zip(scales, quantization.zero_points.ravel().tolist(), strict=True)
    ]
    for count in reversed(quantization.scales.shape):
        items = [f"{{{','.join(items[at : at + count])}}}" for at in range(0, len(items), count)]
    layout = "" if quantization.axis is None else f":{quantization.axis}"
    if blocks := quantization.block_shape:
        layout = f":{{{', '.join(f'{axis}:{size}' for axis, size in enumerate(blocks))}}}"
    return f"{PREFIX}{storage}:f32{layout}, {items[0]}>"
