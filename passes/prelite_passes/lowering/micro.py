"""Ops that only TFLite Micro lacks."""

import math
from functools import partial, reduce

from prelite_passes.ir.types import BOOL, FLOAT32, INT32
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.rewrite.rules import (
    ANY,
    Builder,
    Expr,
    capture,
    constant,
    example,
    fixed,
    floats,
    integers,
    lowers,
    many,
    op,
    require,
)
from prelite_passes.targets.conditions import has_computed_bounds

_GELU_FACTOR = math.sqrt(2 / math.pi)


_on_micro = partial(lowers, because="Micro has no such op", runtime="micro")


@_on_micro("Any", examples=[example(fixed(3, 2, dtype="bool"), [1], keep_dims=True)])
def any_by_counting(b: Builder, booleans: Expr, axes: Expr, *, keep_dims: bool) -> Expr | None:
    if not b.target.lacks("Any"):
        return None
    return b.op("Sum", b.cast(booleans, FLOAT32), axes, keep_dims=keep_dims) > 0.5


@_on_micro("Tile", examples=[example(fixed(2, 1, 3), [2, 3, 1])], needs="constant multiples")
def tile(b: Builder, x: Expr, multiples: Expr) -> Expr | None:
    """Doubles each axis until it is long enough, and then slices off the excess."""
    if not b.target.lacks("Tile") or x.constant is not None:
        return None
    for axis, count in enumerate(multiples.need_constant("its multiples").tolist()):
        while count > 1:  # Micro concatenates at most ten tensors.
            x, count = b.concat([x, x], axis), (count + 1) // 2
    wanted = b.wrap(b.node.output)
    return b.op(
        "Slice", x, [0] * x.rank, [wanted.need_size(axis, "a size") for axis in range(x.rank)]
    )


@_on_micro(
    "OneHot",
    examples=[example(integers(2, 3, low=-1, high=5, batched=False), 4, 2.0, -1.0, axis=1)],
)
def one_hot(
    b: Builder, indices: Expr, depth: Expr, on: Expr, off: Expr, *, axis: int
) -> Expr | None:
    if not b.target.lacks("OneHot"):
        return None
    # The converter would turn a test for equality back into OneHot.
    is_hot = b.abs(b.expand(b.cast(indices, FLOAT32), -1) - b.cast(b.range(depth), FLOAT32)) < 0.5
    return b.move_axis(b.where(is_hot, on, off), -1, axis)


@_on_micro(
    "Pow",
    examples=[
        example(fixed(3, 4), 3.0),
        example(fixed(3, 4, low=0.1), 2.2),
        example(floats(6, 6, low=-9, high=9, batched=False), [0.0, 1.0, 2.0, -3.0, 11.0, 0.5]),
        example(*[floats(8, 8, low=-3, high=3, batched=False)] * 2),
    ],
    needs="a float base, or a small whole exponent",
)
def power(b: Builder, x: Expr, y: Expr) -> Expr | None:
    """Multiplies repeatedly for an exponent from 1 to 8, and otherwise computes exp(y * log(x)).

    With a whole exponent the base may be negative, so its sign is set apart. 0**0 is 1.
    """
    if not b.target.lacks("Pow"):
        return None
    if (
        y.fact.sizes == ()
        and y.constant is not None
        and (count := float(y.constant)) in range(1, 9)
    ):
        return reduce(lambda product, _: product * x, range(int(count) - 1), x)
    require(x.dtype == FLOAT32, f"its base is {x.dtype}")
    has_positive_base = x.constant is not None and (x.constant > 0).all()
    if has_positive_base or (y.constant is not None and (y.constant % 1).all()):
        return b.exp(b.log(x) * y)
    base = b.where(b.equal(y, 0.0), 1.0, b.where(b.equal(b.floor(y), y), b.abs(x), x))
    magnitude = b.exp(b.log(base) * y)
    is_odd = b.equal(y - 2.0 * b.floor(0.5 * y), 1.0)
    is_negative = x < 0.0 if b.target.integers else x + 1.0 / x < 0.0  # This holds for -0 too.
    return b.where(is_negative & is_odd, -magnitude, magnitude)


@_on_micro(
    op("Tanh", (ANY * constant(_GELU_FACTOR, relative=1e-3)).named("x")),
    because="the converter would fuse it into `GELU`, which Micro lacks",
    examples=[example(example(fixed(3, 4), _GELU_FACTOR, op="Mul"), absolute=1e-6)],
)
def tanh_in_gelu(b: Builder, x: Expr) -> Expr | None:
    """Computes tanh(x) as 2 * sigmoid(2 * x) - 1, in which the converter does not see GELU."""
    return 2.0 * b.sigmoid(2.0 * x) - 1.0 if b.target.lacks("Erf") else None


@_on_micro("Select", examples=[example(fixed(3, dtype="bool"), fixed(3, 2), fixed(3, 2))])
def select_rows(b: Builder, condition: Expr, first: Expr, second: Expr) -> Expr | None:
    if not b.target.lacks("Select"):
        return None
    return b.where(
        b.reshape(condition, [*condition.sizes, *[1] * (first.rank - condition.rank)]),
        first,
        second,
    )


@_on_micro(
    "GatherV2",
    because="Micro cannot gather Booleans, which a masked loop does at each step",
    examples=[example(fixed(4, 2, dtype="bool"), integers(high=4), 0)],
)
def gather_booleans(b: Builder, booleans: Expr, index: Expr, axis: Expr) -> Expr | None:
    if booleans.dtype != BOOL or not b.target.lacks("GatherV2", BOOL):
        return None
    if index.shape or axis.fact.scalar() != 0:
        return None
    rest = booleans.sizes[1:]
    return b.reshape(b.op("Slice", booleans, [index, *[0] * len(rest)], [1, *rest]), rest)


@_on_micro(
    op(
        "StridedSlice",
        capture("x"),
        op("Pack", many("indices")).named("begin"),
        ANY,
        capture("strides"),
    ),
    because="Micro needs constant bounds, and a loop reads `x[:, step]`",
    examples=[
        example(
            fixed(2, 4, 3),
            example([0, integers(low=-4, high=4, batched=False)], op="Pack"),
            *([0, 0], [1, 1]),
            begin_mask=1,
            end_mask=1,
            shrink_axis_mask=2,
        )
    ],
)
def computed_index(
    b: Builder, x: Expr, begin: Expr, indices: list[Expr], strides: Expr
) -> Expr | None:
    """Gathers along each axis that is indexed by a computed value."""
    if not b.target.lacks("StridedSlice", given=has_computed_bounds) or begin.constant is not None:
        return None
    steps = strides.fact.listed() or []
    key = list(slice_key(b.node, indices, indices, steps))
    is_whole = [isinstance(each, slice) and each == slice(None, None, 1) for each in key]
    if not all(whole or isinstance(each, Expr) for whole, each in zip(is_whole, key, strict=True)):
        return None
    for axis, index in reversed(list(enumerate(key))):
        if isinstance(index, Expr):
            x = b.gather(x, index + b.cast(index < 0, INT32) * x.size(axis), axis)
    return x


@_on_micro(
    "Unpack",
    because="Micro cannot unpack Booleans, which an unrolled layer does with its mask",
    examples=[example(fixed(2, 3, dtype="bool"), num=2, axis=0)],
)
def unpack_booleans(b: Builder, booleans: Expr, *, axis: int) -> list[Expr] | None:
    if booleans.dtype != BOOL or not b.target.lacks("Unpack", BOOL):
        return None
    return [row > 0.5 for row in b.unstack(b.cast(booleans, FLOAT32), len(b.node.outputs), axis)]


@_on_micro(
    "SelectV2",
    because="Micro cannot select int32 or Boolean values",
    examples=[
        example(
            fixed(3, 2, dtype="bool"), integers(3, 2, low=-(2**31), high=2**31, batched=False), 7
        )
    ],
)
def select_by_arithmetic(b: Builder, condition: Expr, first: Expr, second: Expr) -> Expr | None:
    if first.dtype not in (BOOL, INT32) or not b.target.lacks("SelectV2", first.dtype):
        return None
    if first.dtype == BOOL:
        return (condition & first) | (~condition & second)
    mask = b.cast(condition, INT32)
    return mask * first + (1 - mask) * second
