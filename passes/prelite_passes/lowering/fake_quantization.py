"""The ops with which quantization-aware training rounds floats.

The converter keeps the rounding of one form only: a single range, with all the levels of 8 or 16
bits. It becomes a QUANTIZE and a DEQUANTIZE, from which the quantizer takes the trained range.
"""

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.rules import Builder, Expr, example, fixed, lowers, usual

_X = usual(3, 8)
_LOWS, _HIGHS = np.linspace(-2, 0, 8), np.linspace(0.3, 3, 8)
_ARGS, _VARS, _PER_CHANNEL = (
    f"FakeQuantWithMinMax{each}" for each in ("Args", "Vars", "VarsPerChannel")
)
_V2, _V3, _V4 = (f"QuantizeAndDequantizeV{each}" for each in (2, 3, 4))
_MOST_BITS = 16


def _as_range(b: Builder, x: Expr, scale: float, lowest: int, highest: int) -> Expr:
    """Rounds to the multiples of `scale` from `lowest` to `highest`, in the converter's form.

    That form may have more levels, so the spare ones are cut off afterwards. A narrow range keeps
    its zero point, since it lacks the lowest level.
    """
    bits = 8 if highest - lowest < 2**8 else _MOST_BITS
    spare = 2**bits - 1 - (highest - lowest)
    first, last = (lowest - 1, highest) if spare == 1 else (lowest, highest + spare)
    (y,) = b.final(_ARGS, x, min=first * scale, max=last * scale, num_bits=bits)
    if first < lowest:
        return b.maximum(y, lowest * scale)
    return b.minimum(y, highest * scale) if spare else y


def _nudged(low: Array, high: Array, count: int, *, is_narrow: bool) -> tuple[float, int]:
    """Returns the scale and the lowest level of a range that is moved so that 0 is a level.

    As in TensorFlow, float32 decides a tie of the zero point.
    """
    scale = (high - low) / np.float32(count)
    zero_point = float(np.float32(is_narrow) - low / scale) - is_narrow
    return float(scale), -int(np.clip(np.floor(zero_point + 0.5), 0, count))


@lowers(
    _ARGS,
    _VARS,
    _PER_CHANNEL,
    because="the converter rounds to other levels than TensorFlow does, or lacks the op",
    examples=[
        example(_X, op=_ARGS, min=-4.0, max=4.0, absolute=1e-6),
        example(_X, op=_ARGS, min=-1.0, max=0.7, num_bits=12, absolute=1e-6),
        example(_X, -1.0, 2.0, op=_VARS, narrow_range=True, absolute=1e-6),
        example(_X, 0.5, 2.0, op=_VARS, num_bits=3, absolute=1e-6),
        example(_X, fixed(low=-2, high=-1), fixed(low=1, high=3), op=_VARS, absolute=1e-6),
        example(_X, _LOWS, _HIGHS * (_LOWS < 0), op=_PER_CHANNEL, num_bits=5, absolute=1e-6),
    ],
)
def fake_quant(
    b: Builder, x: Expr, *ends: Expr, min: float, max: float, num_bits: int, narrow_range: bool
) -> Expr:
    """Rounds `x` to the levels of a range that is moved so that 0 is a level.

    The rule driver folds the rounding of a constant.
    """
    low, high = ends or (b.expr(min, FLOAT32), b.expr(max, FLOAT32))
    count = 2**num_bits - 1 - narrow_range
    start, stop = low.constant, high.constant
    is_kept = x.constant is None and (num_bits <= 8 or b.target.integers)
    if is_kept and start is not None and stop is not None and start.size == 1 and start < stop:
        scale, level = _nudged(start.ravel()[0], stop.ravel()[0], count, is_narrow=narrow_range)
        return _as_range(b, x, scale, level, level + count)
    step, first = (high - low) / float(count), float(narrow_range)
    divisor = b.where(step > 0.0, step, 1.0)  # An untrained range, from 0 to 0, gives zeros.
    zero_point = b.clip(b.floor(first - low / divisor + 0.5) - first, 0.0, float(count))
    bottom, top = -zero_point * step, (float(count) - zero_point) * step
    return b.floor((b.clip(x, bottom, top) - bottom) / divisor - zero_point + 0.5) * step


@lowers(
    _V2,
    _V3,
    _V4,
    because="the converter rounds to other levels than TensorFlow does, or lacks the op",
    needs="a constant number of bits",
    examples=[
        example(_X, -2.0, 3.0, op=_V2, range_given=True, absolute=1e-6),
        example(_X, -2.0, 1.0, 5, op=_V3, narrow_range=True, absolute=1e-6),
        example(_X, _LOWS, _HIGHS, 8, op=_V3, axis=1, absolute=1e-6),
        example(usual(3, 8, 2, least=1), _LOWS, _HIGHS, op=_V2, axis=1, absolute=1e-6),
        example(
            usual(3, 8, low=0, least=1),
            0.0,
            0.0,
            op=_V4,
            signed_input=False,
            num_bits=4,
            round_mode="HALF_UP",
        ),
    ],
)
def quantize_and_dequantize(
    b: Builder,
    x: Expr,
    low: Expr,
    high: Expr,
    bits: Expr | None = None,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str | None,
    narrow_range: bool,
    axis: int,
) -> Expr:
    """Computes round(clip(x * scale)) / scale, with the largest scale at which the range fits."""
    if bits is not None:
        num_bits = int(bits.need_constant("its number of bits"))
    lowest = -(2 ** (num_bits - 1)) + narrow_range if signed_input else 0
    highest = 2 ** (num_bits - signed_input) - 1
    is_kept = b.target.integers and x.constant is None and num_bits <= _MOST_BITS
    start, stop = low.constant, high.constant
    if is_kept and range_given and axis == -1 and start is not None and stop is not None:
        step = max(start.item() / lowest if lowest else 0, stop.item() / highest)
        if step > 0:
            return _as_range(b, x, step, lowest, highest)
    if not range_given:
        others = [each for each in range(x.rank) if each != axis]
        low, high = b.min(x, others, keep=True), b.max(x, others, keep=True)
    elif axis != -1:
        low, high = (b.reshape(end, [-1, *[1] * (x.rank - axis - 1)]) for end in (low, high))
    ends = ((float(lowest), low), (float(highest), high))
    scale = b.minimum(*(b.where(level * end > 0.0, level / end, 3e38) for level, end in ends))
    levels = b.clip(x * scale, float(lowest), float(highest))
    return (b.floor(levels + 0.5) if round_mode == "HALF_UP" else b.round(levels)) / scale
