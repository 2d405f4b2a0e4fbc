"""Matrix products and convolutions in the forms that the target takes."""

import math
from typing import Any

import numpy as np

from prelite_passes.ir import DType, Type
from prelite_passes.ops.fourier import LONGEST_AS_MATRIX, dft_matrix
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, require
from prelite_passes.rewrite.views import as_results, result_sizes, sizes_of, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.ranks import has_too_high_rank
from prelite_passes.tflite.lacking import lacked, legalizes

_RANDOM = np.random.default_rng(0)
_CLOSE: dict[str, Any] = {"absolute": 1e-4}
_FILTERS, _PICTURE = _RANDOM.normal(size=(2, 2, 2, 4)), fixed(1, 3, 3, 4)
_SPECTRUM = Type(DType.named("complex64"), (3, 1, 5))
_broadcasts_batch = lacked(forms.broadcasts_batch)


@legalizes(
    "tfl.batch_matmul",
    because="the runtime takes a constant only on the right",
    only_if=lacked(forms.has_constant_data),
    examples=[example(_RANDOM.normal(size=(4, 3)), fixed(2, 5, 3), adj_y=True, **_CLOSE)],
    quantized=False,
)
def swapped_product(b: TfliteBuilder, x: Expr, y: Expr, *, adj_x: bool, adj_y: bool) -> Expr | None:
    """Transposes the product of the transposes."""
    if forms.is_fixed(y.value):
        return None
    return b.move_axis(b.same_op(y, x, adj_x=not adj_y, adj_y=not adj_x)[0], -1, -2)


@legalizes(
    "tfl.batch_matmul",
    because="the runtime multiplies only batches of one shape and of low rank",
    only_if=lambda target, node: (
        _broadcasts_batch(target, node) or has_too_high_rank(target.table, node)
    ),
    examples=[
        example(fixed(2, 3, 4), fixed(1, 5, 4), adj_y=True, **_CLOSE),
        example(fixed(2, 1, 4, 3), fixed(3, 4, 2), adj_x=True, **_CLOSE),
        example(fixed(2, 1, 2, 3, 4), fixed(2, 1, 2, 4, 2), quantize="int8", absolute=0.2),
    ],
)
def product_with_one_batch_axis(b: TfliteBuilder, x: Expr, y: Expr, *, adj_x: bool) -> list[Expr]:
    """Write a BATCH_MATMUL with a single batch axis.

    If the whole batch shares one matrix on the right, the batch joins the rows, and nothing is
    copied.
    """
    *batch, _, _ = result_sizes(b)
    left, right = sizes_of(x), sizes_of(y)
    if math.prod(right[:-2]) == 1 and not adj_x:
        rows = view(b, x, with_rank([math.prod(left[:-1]), left[-1]]))
        return as_results(b, *b.same_op(rows, view(b, y, with_rank(right[-2:]))))

    def batched(each: Expr, sizes: list[int]) -> Expr:
        if math.prod(sizes[:-2]) != math.prod(batch):
            each = b.broadcast_to(each, [*batch, *sizes[-2:]])
        return view(b, each, [1, math.prod(batch), *sizes[-2:]])

    return as_results(b, *b.same_op(batched(x, left), batched(y, right)))


@legalizes(
    "tfl.conv_2d",
    "tfl.depthwise_conv_2d",
    "tfl.fully_connected",
    "tfl.transpose_conv",
    because="the runtime adds only a constant bias",
    only_if=lacked(forms.has_computed_bias),
    examples=[
        example(
            *(_PICTURE, _FILTERS, fixed(2)),
            op="tfl.conv_2d",
            padding="SAME",
            fused_activation_function="RELU",
            **_CLOSE,
        )
    ],
    quantized=False,
)
def bias_apart(b: TfliteBuilder, *operands: Expr, fused_activation_function: str) -> Expr:
    *others, bias = operands
    sizes = result_sizes(b)
    (y,) = b.same_op(*others, np.zeros(sizes[-1], np.float32), fused_activation_function="NONE")
    row = view(b, bias, with_rank(sizes[-1:], len(sizes)))
    return b.op("tfl.add", y, row, fused_activation_function=fused_activation_function)


@legalizes(
    "tfl.fully_connected",
    because="the runtime takes a constant only on the right",
    only_if=lacked(forms.has_constant_data),
    examples=[example(_RANDOM.normal(size=(2, 3)), fixed(4, 3), [1.0, 0.0, -2.0, 3.0], **_CLOSE)],
    quantized=False,
)
def swapped_dense(
    b: TfliteBuilder, x: Expr, weights: Expr, bias: Expr | None, *, fused_activation_function: str
) -> list[Expr] | None:
    if forms.is_fixed(weights.value):
        return None
    units, depth = sizes_of(weights)
    rows = view(b, x, [math.prod(sizes_of(x)) // depth, depth])
    y = b.transpose(b.op("tfl.fully_connected", weights, rows, None), [1, 0])
    y = y if bias is None else y + view(b, bias, [1, units])
    return as_results(b, b.activation(y, fused_activation_function))


@legalizes(
    "tfl.transpose_conv",
    because="the runtime fuses no activation into it",
    only_if=lacked(forms.has_fused_activation),
    examples=[
        example(
            *([1, 6, 6, 2], _FILTERS, _PICTURE, [0.5, -1.0]),
            padding="SAME",
            stride_h=2,
            stride_w=2,
            fused_activation_function="RELU",
            quantize=mode,
            absolute=0.2 if mode else 1e-4,
        )
        for mode in (None, "int8")
    ],
)
def activation_apart(b: TfliteBuilder, *operands: Expr, fused_activation_function: str) -> Expr:
    (y,) = b.same_op(*operands, fused_activation_function="NONE")
    return b.activation(y, fused_activation_function)


@legalizes(
    "tfl.complex_abs",
    "tfl.real",
    "tfl.imag",
    because="the runtime has no complex numbers",
    only_if=lacked(),
    examples=[
        example(
            example(fixed(3, 1, 6), [1, 8], op="tfl.rfft2d", to=_SPECTRUM),
            absolute=1e-4,
        )
    ],
    quantized=False,
)
def part_of_a_spectrum(b: TfliteBuilder, z: Expr) -> list[Expr] | None:
    """Compute the real or imaginary part or the magnitude of a Fourier transform of rows.

    The real and the imaginary part take one dense layer each.
    """
    while sources := z.operands_of("tfl.reshape", "tfl.squeeze"):
        z = sources[0]
    if not (operands := z.operands_of("tfl.rfft2d")):
        return None
    (*outer, height, held), lengths = sizes_of(operands[0]), operands[1].need_constant("its size")
    require(height == lengths[0] == 1, "it transforms two axes")
    require(lengths[1] <= LONGEST_AS_MATRIX, f"its length is over {LONGEST_AS_MATRIX:,}")
    length = int(lengths[1])
    matrix = dft_matrix(length // 2 + 1, held, length) * (np.arange(held) < length)
    rows = view(b, operands[0], with_rank([math.prod(outer), held]))

    def part(weights: Any) -> Expr:
        return b.op("tfl.fully_connected", rows, weights.copy(), None, keep_num_dims=True)

    if b.node.op == "tfl.complex_abs":
        return as_results(b, b.sqrt(b.square(part(matrix.real)) + b.square(part(matrix.imag))))
    return as_results(b, part(matrix.real if b.node.op == "tfl.real" else matrix.imag))
