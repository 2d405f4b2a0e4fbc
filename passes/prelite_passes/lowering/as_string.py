"""Numbers as text: class names, and numbers that are looked up or compared by their text."""

import math
from bisect import bisect_left, bisect_right
from contextlib import suppress

import numpy as np

from prelite_passes.analysis.bounds import integer_bounds
from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.narrowing import FLOAT64
from prelite_passes.analysis.tables import FIND
from prelite_passes.ir import Array, DType, Node
from prelite_passes.ir.types import FLOAT32, INT32, INT64, STRING
from prelite_passes.lowering.lookups import find_ranges, table_contents, values_at
from prelite_passes.rewrite.rules import (
    LACKING,
    Builder,
    Expr,
    example,
    fixed,
    floats,
    integers,
    lowers,
    require,
)

_MAX_NAMES = 2**16
"""The most integers whose texts a file stores for one op."""
_MAX_WIDTH = 256
_FORMAT = "precision", "scientific", "shortest", "width", "fill"
_BECAUSE = "TFLite cannot print a number"


def _reads_text(node: Node) -> bool:
    return any(value.type.dtype == STRING for value in node.inputs)


def _printed(b: Builder, printer: Node, numbers: Expr) -> Expr:
    """Prints `numbers` in the format of the AsString node `printer`."""
    return b.op("AsString", numbers, **{k: printer.attrs[k] for k in _FORMAT if k in printer.attrs})


def _texts(b: Builder, printer: Node, numbers: Array) -> Array:
    """Returns what TensorFlow prints for these numbers."""
    longest = max(printer.attrs.get(key, 0) for key in ("width", "precision"))
    require(longest <= _MAX_WIDTH, f"it prints more than {_MAX_WIDTH} characters")
    return _printed(b, printer, b.expr(numbers, DType.of(numbers))).need_constant("its text")


@lowers(
    "AsString",
    because=LACKING,
    needs=f"integers that can take at most {_MAX_NAMES:,} values, such as classes",
    examples=[example(example(fixed(2, 12), 1, op="ArgMax"), width=3, fill="0")],
)
def class_names(b: Builder, x: Expr) -> Expr | None:
    """Gathers from the texts of all values that the integer can take."""
    if x.constant is not None or not (bounds := integer_bounds(x.value, b.analysis)):
        return None
    low, high = bounds
    require(high - low < _MAX_NAMES, f"its operand can take more than {_MAX_NAMES:,} values")
    names = _texts(b, b.node, np.array(range(low, high + 1), x.dtype.numpy))
    positions = b.cast(x, INT64 if x.dtype == INT64 else INT32)
    return b.gather(names, positions - low if low else positions)


@lowers(
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"),
    *("Slice", "StridedSlice", "GatherV2", "GatherNd"),
    because="a lookup or a comparison behind it then reads the `AsString` itself",
    needs="the text of float32 or of integers",
    examples=[],
    when=_reads_text,
)
def print_later(b: Builder, text: Expr, *others: Expr) -> Expr | None:
    if (printer := text.made_by("AsString")) is None:
        return None
    x = b.wrap(printer.inputs[0])
    if x.dtype != FLOAT32 and not x.dtype.is_integer:
        return None
    return _printed(b, printer, b.same_op(x, *others)[0])


@lowers(
    FIND,
    because=_BECAUSE,
    needs="keys that are the text of numbers, and constant contents",
    examples=[],
    when=_reads_text,
)
def look_up_number(b: Builder, table: Expr, text: Expr, default: Expr) -> Expr | None:
    if (printer := text.made_by("AsString")) is None:
        return None
    keys, values = table_contents(b)
    order, positions = _find_texts(b, printer, keys.tolist())
    return values_at(b, values[order], positions, default)


@lowers(
    "Equal",
    "NotEqual",
    because=_BECAUSE,
    needs="the text of a number, and one constant string",
    examples=[
        example(example(floats(2, 16), op="AsString", precision=2), "-0.00", op="Equal"),
        example(example(integers(9, high=4, batched=False), op="AsString"), "2", op="NotEqual"),
    ],
    when=_reads_text,
)
def compare_number(b: Builder, *operands: Expr) -> Expr | None:
    for text, other in operands, operands[::-1]:
        printer, word = text.made_by("AsString"), other.constant
        if printer and word is not None and not word.ndim:
            order, positions = _find_texts(b, printer, [word.item()])
            return positions < len(order) if b.node.op == "Equal" else positions >= len(order)
    return None


def _find_texts(b: Builder, printer: Node, keys: list[bytes]) -> tuple[list[int], Expr]:
    """Returns the keys that the AsString can print, and which of those each of its results is.

    The numbers that print alike are one range of integers, if a float is taken as its bits. So no
    rounding is needed, and the two zeros differ as their texts do.
    """
    x = b.wrap(printer.inputs[0])
    if x.dtype.is_integer and str(x.dtype) != "uint64":
        bits = b.cast(x, INT32 if x.dtype.bits < 32 or x.dtype == INT32 else INT64)
        ranges = [_integer_range(key, x.dtype) for key in keys]
    else:
        is_input = source_of(x.value, b.analysis.module) in b.analysis.module.feeds
        is_exact = x.dtype == FLOAT32 or (x.dtype == FLOAT64 and is_input)
        require(is_exact, f"it reads the text of {x.dtype}, which the file would not hold exactly")
        bits = b.op("Bitcast", x, type=INT32 if x.dtype == FLOAT32 else INT64)
        ranges = [_float_range(key, x.dtype, printer) for key in keys]
    found = sorted((*each, position) for position, each in enumerate(ranges) if each)
    lows = np.array([low for low, _, _ in found], bits.dtype.numpy)
    numbers = lows.astype(x.dtype.numpy) if x.dtype.is_integer else lows.view(str(x.dtype))
    # A key may spell its number in a way in which the op never does, as "2.0" for "2.000000".
    pairs = zip(found, _texts(b, printer, numbers).tolist(), strict=True) if found else ()
    printed = {each[:2]: each[2] for each, text in pairs if keys[each[2]] == text}
    lows, highs = np.array(list(printed), bits.dtype.numpy).reshape(-1, 2).T
    return list(printed.values()), find_ranges(b, lows, highs, bits)


def _integer_range(key: bytes, dtype: DType) -> tuple[int, int] | None:
    limits = np.iinfo(str(dtype))
    with suppress(ValueError):
        if limits.min <= (number := int(key)) <= limits.max:
            return number, number
    return None


def _float_range(key: bytes, dtype: DType, printer: Node) -> tuple[int, int] | None:
    """Returns the least and the largest bits of the floats that are rounded to this number."""
    try:
        number = float(key)
    except ValueError:
        return None
    real, whole = np.dtype(str(dtype)), np.dtype(f"int{dtype.bits}")
    attrs, sign_bit = printer.attrs, int(np.iinfo(whole).min)
    digits = attrs["precision"] if attrs.get("precision", -1) >= 0 else 6
    style = "g" if attrs.get("shortest") else "e" if attrs.get("scientific") else "f"
    ordinary = range(int(np.array(np.inf, real).view(whole)) + 1)

    def rounded(bits: int) -> float:
        return float(f"{whole.type(bits).view(real).item():.{digits}{style}}")

    if math.isnan(number):
        low, past = ordinary.stop, -sign_bit
    else:
        low, past = (
            each(ordinary, abs(number), key=rounded) for each in (bisect_left, bisect_right)
        )
    sign = sign_bit if math.copysign(1, number) < 0 else 0
    return (sign + low, sign + past - 1) if low < past else None
