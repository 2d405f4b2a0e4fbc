"""Complex arithmetic as arithmetic on real and imaginary parts.

Each rule splits its operands into their parts, and joins its result with a `Complex` node.
Splitting such a node just reads its operands, so a computation that starts and ends with real
tensors keeps no complex tensor.
"""

import numpy as np

from prelite_passes.ir.types import COMPLEX64, FLOAT32, INT32
from prelite_passes.rewrite.rules import (
    Builder,
    Expr,
    example,
    floats,
    lowers,
)

Parts = tuple[Expr, Expr]

_SAME_SHAPES = "_prelite_aligned"
"""Marks a Complex whose two operands have the same shape, even if the analysis cannot tell."""
_LACKING = "TFLite does not support it for complex types"
_Z = floats(3, 4, dtype="complex64", edges=False)
_ROW = floats(4, dtype="complex64", edges=False, batched=False)
_X = floats(3, 4, edges=False)
_REAL_Z = example(_X, op="Cast", DstT="complex64")


def join(b: Builder, real: Expr, imaginary: Expr) -> Expr:
    """Makes a complex tensor from two parts that have the same shape."""
    joined = b.op("Complex", real, imaginary)
    joined.value.node.attrs[_SAME_SHAPES] = True
    return joined


def _joined_parts(b: Builder, z: Expr) -> list[Expr]:
    """Returns the two parts if a Complex node made z, and otherwise an empty list."""
    if (node := z.made_by("Complex")) is None:
        return []
    joined = z.operands_of("Complex")
    return joined if _SAME_SHAPES in node.attrs else b.broadcast(*joined)


def parts(b: Builder, z: Expr) -> Parts:
    """Returns the real and the imaginary part."""
    if joined := _joined_parts(b, z):
        return joined[0], joined[1]
    if (array := z.constant) is not None:
        return b.expr(array.real.copy()), b.expr(array.imag.copy())
    return b.final("Real", z)[0], b.final("Imag", z)[0]


def _is_zero(x: Expr) -> bool:
    return bool(x.made_by("ZerosLike")) or (x.constant is not None and not x.constant.any())


def multiply(b: Builder, z: Parts, w: Parts) -> Parts:
    """Computes (a + bi)(c + di) = (ac - bd) + (ad + bc)i.

    Products with a zero part are left out, since many complex tensors are casts of real ones.
    """

    def sum_of_products(first: Parts, second: Parts, sign: int) -> Expr | None:
        left, right = (
            None if any(map(_is_zero, pair)) else pair[0] * pair[1] for pair in (first, second)
        )
        if right is None or left is None:
            return left if right is None else right if sign > 0 else -right
        return left + right if sign > 0 else left - right

    real, imaginary = (
        sum_of_products((z[0], w[0]), (z[1], w[1]), -1),
        sum_of_products((z[0], w[1]), (z[1], w[0]), 1),
    )
    nonzero_part = next((each for each in (real, imaginary) if each is not None), None)
    zeros = b.zeros_like(z[0] + w[0] if nonzero_part is None else nonzero_part)
    return zeros if real is None else real, zeros if imaginary is None else imaginary


@lowers(
    "Complex",
    because="TFLite has no such op",
    examples=[example(_X, _X), example(_X, 2.0)],
    last=True,
)
def from_parts(b: Builder, real: Expr, imaginary: Expr) -> Expr | None:
    """Bitcasts pairs of floats, where the complex tensor itself is needed, as for an output."""
    if real.dtype != FLOAT32:
        return None
    real, imaginary = b.broadcast(real, imaginary)
    pairs = b.reshape(b.stack([real, imaginary], -1), [-1, 2])
    # The converter refuses this Bitcast if it knows the shape. Adding a zero that it cannot fold
    # hides the length from it.
    zero = b.cast(b.any(pairs[:1] < pairs[:1], [0, 1]), INT32)
    return b.reshape(b.op("Bitcast", pairs[: pairs.size(0) + zero], type=COMPLEX64), b.shape(real))


@lowers(
    "Cast",
    because="the ops around it work on real and imaginary parts",
    examples=[example(_X, DstT="complex64"), example(_Z, DstT="float32")],
)
def cast(b: Builder, x: Expr) -> Expr | None:
    target = b.result_type()
    if x.dtype == COMPLEX64 and not target.is_complex:
        return b.cast(parts(b, x)[0], target)
    if target != COMPLEX64 or x.dtype.is_complex:
        return None
    return join(b, real := b.cast(x, FLOAT32), b.zeros_like(real))


@lowers(
    "Mul",
    "RealDiv",
    because=_LACKING,
    examples=[example(_Z, _ROW, absolute=1e-6), example(_Z, _REAL_Z, absolute=1e-6)],
)
def product(b: Builder, z: Expr, w: Expr) -> Expr | None:
    """Multiplies, or divides by the formula z / w = z * conj(w) / |w|**2."""
    if z.dtype != COMPLEX64:
        return None
    real, imaginary = parts(b, w)
    if b.node.op == "Mul":
        return join(b, *multiply(b, parts(b, z), (real, imaginary)))
    if _is_zero(imaginary):
        return join(b, *(part / real for part in parts(b, z)))
    squared_norm = b.square(real) + b.square(imaginary)
    return join(b, *(part / squared_norm for part in multiply(b, parts(b, z), (real, -imaginary))))


@lowers("Conj", "Exp", "Square", because=_LACKING, examples=[example(_Z, absolute=1e-6)])
def unary(b: Builder, z: Expr) -> Expr | None:
    if z.dtype != COMPLEX64:
        return None
    real, imaginary = both = parts(b, z)
    if b.node.op == "Conj":
        return join(b, real, -imaginary)
    if b.node.op == "Square":
        return join(b, *multiply(b, both, both))
    phase = b.cos(imaginary), b.sin(imaginary)
    return join(b, *phase) if _is_zero(real) else join(b, *(b.exp(real) * part for part in phase))


@lowers("Angle", because="TFLite has no such op", examples=[example(_Z)])
def angle(b: Builder, z: Expr) -> Expr | None:
    """Computes the angle as Atan2 of the parts.

    The parts have one shape, so the rule that broadcasts the operands of Atan2 is kept off.
    """
    return b.final("Atan2", *parts(b, z)[::-1])[0] if z.dtype == COMPLEX64 else None


@lowers(
    "Real",
    "Imag",
    "ComplexAbs",
    "Shape",
    because="reading the parts directly avoids building the complex tensor",
    examples=[example(example(_X, _X, op="Complex"))],
)
def to_real(b: Builder, z: Expr) -> Expr | None:
    if z.dtype != COMPLEX64 or not (joined := _joined_parts(b, z)):
        return None
    real, imaginary = joined
    if b.node.op == "ComplexAbs":
        return b.sqrt(b.square(real) + b.square(imaginary))
    if b.node.op == "Shape":
        return b.shape(real, out_type=b.result_type())
    return real if b.node.op == "Real" else imaginary


_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "EnsureShape")


@lowers(
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "ZerosLike", *_RESHAPES, "Transpose"),
    *("StridedSlice", "Slice", "GatherV2", "Pad", "ConcatV2", "Pack", "Unpack", "Split", "SplitV"),
    *("ReverseV2", "Tile", "SelectV2", "BroadcastTo"),
    because=_LACKING,
    examples=[
        example(_Z, _ROW, op="Sub"),
        example(_Z, _REAL_Z, op="AddV2"),
        example(_Z, [1], op="Sum", absolute=1e-6),
        example(_Z, [1, 0], op="Transpose"),
        example([_Z, _Z], 1, op="ConcatV2"),
        example(1, _Z, num_split=2, op="Split"),
        example(np.array([True, False] * 2), _Z, _ROW, op="SelectV2"),
    ],
)
def linear(b: Builder, *operands: Expr) -> list[Expr] | None:
    """Applies the op to each part separately, which is right because the op is linear."""
    if not b.node.outputs or b.result_type() != COMPLEX64:
        return None
    if b.node.op in _RESHAPES and not operands[0].made_by("Complex"):
        return None
    pairs = [parts(b, x) if x.dtype == COMPLEX64 else (x, x) for x in operands]
    reals, imaginaries = (b.same_op(*side) for side in zip(*pairs, strict=True))
    return [join(b, *pair) for pair in zip(reals, imaginaries, strict=True)]
