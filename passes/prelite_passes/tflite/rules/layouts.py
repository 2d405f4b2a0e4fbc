"""Ops whose operands the GPU misreads, in forms that it reads correctly and that add no work."""

import math

import numpy as np

from prelite_passes.ir import Type
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers
from prelite_passes.rewrite.views import around, as_results, result_sizes, sizes_of, view, with_rank
from prelite_passes.targets import wrong_forms as forms
from prelite_passes.targets.refused_forms import is_fixed
from prelite_passes.tflite.miscomputed import corrects

MIRRORED = {
    "tfl.greater": "tfl.less",
    "tfl.greater_equal": "tfl.less_equal",
    "tfl.less": "tfl.greater",
    "tfl.less_equal": "tfl.greater_equal",
}
"""For each comparison, the one that takes the operands in the other order."""

_ROWS = np.random.default_rng(0).normal(size=(3, 5))


@corrects(
    forms.misaligns_constant,
    forms.broadcasts_quantized_ranks,
    examples=[
        example(_ROWS, fixed(1, 5), op="tfl.sub", fused_activation_function="RELU"),
        example(fixed(5), _ROWS[0], op="tfl.less"),
        example(fixed(2, 5), _ROWS.reshape(3, 1, 1, 5), op="tfl.mul"),
        example(fixed(3, 5), _ROWS, op="tfl.add", quantize="int8"),
        example(fixed(5), fixed(3, 5), op="tfl.maximum", quantize="int8"),
    ],
)
def operands_in_rank_four(
    b: TfliteBuilder, *operands: Expr, fused_activation_function: str | None
) -> list[Expr]:
    """Give all operands rank 4.

    The back end does not broadcast an operand along a constant's batch, so a TILE does.
    """
    views = [view(b, x, with_rank(sizes_of(x))) for x in operands]
    batch = max((sizes_of(x)[0] for x in views if is_fixed(x.value)), default=1)
    views = [
        x if is_fixed(x.value) or sizes_of(x)[0] >= batch else b.tile(x, [batch, 1, 1, 1])
        for x in views
    ]
    return as_results(b, *b.same_op(*views))


@corrects(
    forms.has_integer_constants_first,
    examples=[
        example(np.arange(5), integers(2, 1, high=6, batched=False), op=op) for op in MIRRORED
    ],
    quantized=False,
)
def comparison_mirrored(b: TfliteBuilder, first: Expr, second: Expr) -> Expr | None:
    return b.op(MIRRORED[b.node.op], second, first) if b.node.op in MIRRORED else None


@corrects(
    forms.misaligns_condition,
    examples=[
        example(fixed(3, dtype="bool"), fixed(3, 3), fixed(3, 3), quantize=mode)
        for mode in (None, "int8")
    ],
)
def condition_in_full_rank(b: TfliteBuilder, flags: Expr, first: Expr, second: Expr) -> list[Expr]:
    sizes = with_rank(sizes_of(flags), len(result_sizes(b)))
    return b.same_op(view(b, flags, sizes), first, second)


@corrects(forms.is_of_vector, examples=[example(fixed(5)), example(fixed(5), quantize="int8")])
def softmax_of_row(b: TfliteBuilder, x: Expr, *, beta: float) -> list[Expr]:
    return as_results(b, *b.same_op(view(b, x, [1, *sizes_of(x)])))


@corrects(
    forms.searches_padded_channels,
    examples=[
        example(fixed(2, 3, 5, high=-1), -1, output_type=INT32),
        example(fixed(2, 3), [1], output_type=INT32, quantize="int8"),
    ],
)
def arg_max_along_width(b: TfliteBuilder, x: Expr, axis: Expr) -> list[Expr]:
    *rows, size = sizes_of(x)
    return as_results(b, *b.same_op(view(b, x, [math.prod(rows), size, 1]), 1))


@corrects(
    forms.sums_along_misread_axis,
    examples=[example(fixed(5), 0, absolute=1e-6), example(fixed(2, 3, 5), -2, absolute=1e-6)],
    quantized=False,
)
def cumsum_in_rank_four(b: TfliteBuilder, x: Expr, axis: Expr) -> list[Expr]:
    return as_results(b, *b.same_op(*around(b, x, axis.need_constant("its axis").item())))


@corrects(
    forms.pads_batch_of_rank_three,
    examples=[
        example(fixed(1, 3, 2), [[1, 2], [0, 1], [1, 0]], op="tfl.pad", quantize="int8"),
        example(fixed(2, 3, 2), [[0, 0], [2, 1], [0, 0]], 1.5, op="tfl.padv2"),
        example(fixed(2, 3, 2), [[0, 0], [2, 1], [0, 0]], op="tfl.mirror_pad", mode="REFLECT"),
    ],
)
def pad_in_rank_four(b: TfliteBuilder, x: Expr, amounts: Expr, *value: Expr) -> list[Expr]:
    listed = [[0, 0], *amounts.need_constant("its padding").tolist()]
    return as_results(b, *b.same_op(view(b, x, with_rank(sizes_of(x))), listed, *value))


@corrects(
    forms.updates_batch_of_low_rank,
    examples=[
        example(fixed(6, 3), fixed(2, 3), integers(2, high=7, batched=False)),
        example(
            fixed(6, 2, 3), fixed(1, 2, 2), integers(3, high=6, batched=False), quantize="int8"
        ),
    ],
)
def update_behind_batch(b: TfliteBuilder, x: Expr, update: Expr, start: Expr) -> list[Expr]:
    views = (view(b, each, [1, *sizes_of(each)]) for each in (x, update))
    return as_results(b, *b.same_op(*views, _behind_zero(b, start)))


def _behind_zero(b: TfliteBuilder, start: Expr) -> Expr:
    """Return the start position with a 0 in front, for a new first axis."""
    zero = np.zeros((), start.dtype.numpy)
    if parts := start.operands_of("tfl.pack"):
        return b.stack([zero, *parts])
    if parts := start.operands_of("tfl.concatenation"):
        return b.concat([zero[None], *parts], 0)
    return b.concat([zero[None], start], 0)


@corrects(
    forms.has_misread_indices,
    examples=[
        example(
            integers(2, 3, 2, low=-1, high=6, batched=False),
            5,
            1.0,
            0.0,
            axis=-1,
            to=Type(FLOAT32, (2, 3, 2, 5)),
        )
    ],
    quantized=False,
)
def one_hot_of_vector(b: TfliteBuilder, indices: Expr, *others: Expr) -> list[Expr]:
    count = math.prod(sizes_of(indices))
    type = b.node.output.type.with_shape((count, result_sizes(b)[-1]))
    return as_results(b, b.op(b.node.op, view(b, indices, [count]), *others, axis=-1, to=type))


@corrects(
    forms.has_rows_other_than_channels,
    forms.merges_axes_with_integer_weights,
    examples=[
        example(fixed(5), _ROWS, _ROWS[:, 0], keep_num_dims=True, absolute=1e-6),
        example(fixed(2, 5, 1), _ROWS, None, fused_activation_function="RELU", quantize="int8"),
        example(fixed(2, 3, 5), _ROWS, None, quantize="int8", absolute=0.1),
    ],
)
def dense_of_rows(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> list[Expr]:
    depth = weights.need_size(1, "its depth")
    rows = view(b, x, [math.prod(sizes_of(x)) // depth, depth])
    return as_results(b, *b.same_op(rows, weights, bias, keep_num_dims=False))


@corrects(
    forms.multiplies_a_tensor_by_itself,
    examples=[
        example(*[fixed(1, 4, 4, shared=True)] * 2, op="tfl.batch_matmul", absolute=1e-4),
        example(
            *[fixed(1, 4, 4, shared=True)] * 2,
            op="tfl.batch_matmul",
            quantize="int8",
            absolute=0.05,  # This is one step, as the GPU does not round the operands.
        ),
    ],
)
def product_with_a_copy(b: TfliteBuilder, x: Expr, _: Expr, *bias: Expr | None) -> list[Expr]:
    return b.same_op(x, b.op("tfl.reshape", x, sizes_of(x)), *bias)
