"""TensorFlow's form of a dilated convolution, which the converter keeps where a size is open."""

from typing import Any, NamedTuple

import numpy as np

from prelite_passes.ir import Type, Value
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.tfl import activation_of
from prelite_passes.ops.windows import STEPS
from prelite_passes.rewrite.examples import Example
from prelite_passes.rewrite.rules import (
    ANY,
    Expr,
    TfliteBuilder,
    capture,
    constant,
    example,
    integers,
    lowers,
    one_of,
    op,
    require,
    usual,
)
from prelite_passes.rewrite.views import reshape_keeps, sizes_of

_RATES = constant().named("rates")
_BLOCKS = op("tfl.space_to_batch_nd", capture("x"), _RATES, capture("amounts")).named("blocks")
_CONVOLUTION = (
    op(
        ("tfl.conv_2d", "tfl.depthwise_conv_2d"),
        one_of(_BLOCKS, op(("tfl.expand_dims", "tfl.reshape"), _BLOCKS, ANY)),
        *(capture("weights"), capture("bias")),
        padding="VALID",
        fused_activation_function=capture("activation"),
        **dict.fromkeys(STEPS, 1),
    )
    .unshared()
    .named("convolution")
)
_CONVOLVED = one_of(
    _CONVOLUTION, op("tfl.squeeze", _CONVOLUTION), op("tfl.reshape", _CONVOLUTION, ANY)
).named("convolved")

_WEIGHTS = np.random.default_rng(0).normal(size=(2, 3, 3, 2))
_TWO = integers(1, low=2, high=3, edges=False, batched=False, shared=True)
"""A computed 2, which stands in for an amount of padding that follows from an open size."""


def _in_two_dimensions(crops: list[list[int]], **options: Any) -> Example:
    blocks = example(
        usual(2, 5, 6, 2, least=1), [2, 3], [[2, 3], [3, 3]], op="tfl.space_to_batch_nd"
    )
    convolved = example(blocks, _WEIGHTS, [1.0, -1.0], op="tfl.conv_2d", padding="VALID", **options)
    return example(convolved, [2, 3], crops, op="tfl.batch_to_space_nd", absolute=1e-5)


def _in_one_dimension(extra: Any) -> Example:
    def pair(*parts: Any) -> Example:
        return example(example(*parts, op="tfl.concatenation", axis=0), [1, 2], op="tfl.reshape")

    amounts = pair([3], example(_TWO, extra, op="tfl.add"))
    x, type = usual(2, 7, 2, least=1), Type(FLOAT32, (None, None, 2))
    blocks = example(x, [3], amounts, op="tfl.space_to_batch_nd", to=type)
    wide = example(blocks, 1, op="tfl.expand_dims")
    convolved = example(wide, _WEIGHTS[:, :1], [1.0, -1.0], op="tfl.conv_2d", padding="VALID")
    narrow = example(convolved, op="tfl.squeeze", squeeze_dims=[1])
    return example(narrow, [3], pair([0], _TWO), op="tfl.batch_to_space_nd", absolute=1e-5)


@lowers(
    op("tfl.batch_to_space_nd", _CONVOLVED, _RATES, capture("crops")),
    because="a convolution can dilate its window, and XNNPACK has no SPACE_TO_BATCH_ND",
    examples=[
        _in_two_dimensions([[0, 1], [1, 0]], fused_activation_function="RELU"),
        _in_one_dimension([3]),
    ],
    counter_examples=[
        _in_two_dimensions([[0, 1], [0, 0]], stride_h=2),
        _in_two_dimensions([[0, 1], [4, 0]]),
        _in_one_dimension(_TWO),
    ],
)
def dilation_in_convolution(
    b: TfliteBuilder,
    x: Expr,
    rates: Expr,
    amounts: Expr,
    blocks: Expr,
    weights: Expr,
    bias: Expr | None,
    activation: str,
    convolution: Expr,
    convolved: Expr,
    crops: Expr,
) -> Expr:
    """Replace SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND by a dilated convolution.

    The original pads the input to a multiple of the rate, and crops the result by as much.
    """
    node, factors = convolution.value.node, rates.need_constant("its rate").tolist()
    is_flat = x.rank == 3
    require(len(factors) == x.rank - 2 and x.rank in (3, 4), "it has other axes")
    for narrow, wide in (blocks, b.wrap(node.inputs[0])), (convolved, convolution):
        require(_is_view(narrow, wide, is_flat), "a RESHAPE mixes its axes")
    margins = []
    for position in range(2 * len(factors)):
        added, removed = _element(amounts, position), _element(crops, position)
        require(added[:2] == removed[:2], "its padding is computed")
        margins.append(added.offset - removed.offset)
    require(min(margins) >= 0, "it crops more than it pads")
    if is_flat:
        x, margins, factors = b.expand(x, 1), [0, 0, *margins], [1, *factors]
    if any(margins):
        x = b.op("tfl.pad", x, [[0, 0], margins[:2], margins[2:], [0, 0]])
    options = dict(zip(STEPS, [1, 1, *factors], strict=True), fused_activation_function=activation)
    y = b.op(node.op, x, weights, bias, padding="VALID", **options)
    if not is_flat:
        return y
    shape = [-1 if size is None else size for size in (y.shape[0], *y.shape[2:])]
    return b.reshape(y, shape) if shape.count(-1) < 2 else b.squeeze(y, 1)


def _is_view(narrow: Expr, wide: Expr, is_flat: bool) -> bool:
    """Whether `wide` is `narrow`, with an added height of 1 if the input is a sequence."""
    if not is_flat:
        return narrow.value is wide.value
    if narrow.rank != 3 or wide.shape[1] != 1:
        return False
    batch, _, *others = wide.fact.dims or ()
    return reshape_keeps(narrow.fact.dims or (), (batch, *others))


class _Sum(NamedTuple):
    """The number `value.flat[position] + offset`, or just `offset` if `value` is None."""

    value: Value | None
    position: int
    offset: int


def _element(x: Expr, position: int) -> _Sum:
    """Follows an element of a small tensor back through copies and additions of constants."""
    offset = 0
    while (array := x.constant) is None:
        node = x.value.node
        operands = x.operands_of(node.op)
        if node.op == "tfl.add" and activation_of(node) == "NONE":
            source, other = sorted(operands, key=lambda each: each.constant is not None)
            if other.constant is None or source.shape != x.shape:
                break
            offset += int(np.broadcast_to(other.constant, sizes_of(x)).flat[position])
            x = source
        elif (found := _source(x, operands, position)) is None:
            break
        else:
            x, position = found
    if array is None:
        return _Sum(x.value, position, offset)
    return _Sum(None, 0, offset + int(array.flat[position]))


def _source(x: Expr, operands: list[Expr], position: int) -> tuple[Expr, int] | None:
    """The operand and the position in it from which the op copies an element."""
    node = x.value.node
    if node.op == "tfl.reshape":
        return operands[0], position
    if node.op == "tfl.strided_slice" and not node.attrs.get("offset"):
        key = slice_key(node, *(each.need_constant("a bound").tolist() for each in operands[1:]))
        sizes = sizes_of(operands[0])
        return operands[0], int(np.arange(np.prod(sizes)).reshape(sizes)[key].flat[position])
    if node.op in ("tfl.pack", "tfl.concatenation") and not node.attrs.get("axis"):
        for each in operands:
            if position < (count := int(np.prod(sizes_of(each)))):
                return each, position
            position -= count
    return None
