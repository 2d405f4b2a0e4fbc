"""Results that are known beforehand, and constants in forms that the target cannot read."""

import math

import numpy as np

from prelite_passes.analysis.tflite_facts import as_counterpart
from prelite_passes.ir import Tensor
from prelite_passes.ir.quantization import Quantization
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops import evaluation
from prelite_passes.ops.tfl import COUNTERPARTS, named
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, require
from prelite_passes.rewrite.views import result_sizes, sizes_of, stored_like, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.ranks import LOW_RANK
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_MOST_FOLDED = 2**24
"""A constant of more elements would cost the file more than its op costs the CPU."""

_TOO_LARGE = f"its constant result has over {_MOST_FOLDED:,} elements"

_X = fixed(2, 3)
_WEIGHTS = np.random.default_rng(0).normal(size=(2, 32, 32))


@legalizes(
    *sorted(COUNTERPARTS),
    because="the runtime does not compute on shapes or on constants alone",
    only_if=lacked(None, forms.has_only_constants),
    examples=[example(_X, op="tfl.shape"), example(_X, op="tfl.zeros_like")],
    quantized=False,
)
def known_results(b: TfliteBuilder, *_: Expr) -> list[Expr] | None:
    results = list(map(b.wrap, b.node.outputs))
    if not all(each.fact.constant and each.fact.sizes is not None for each in results):
        return None
    size = sum(math.prod(sizes_of(each)) for each in results)
    require(size <= _MOST_FOLDED, _TOO_LARGE)
    return [b.from_tensor(Tensor.of(each.need_constant("its result"))) for each in results]


@legalizes(
    *sorted(named("gather reshape reverse_v2 slice strided_slice tile transpose")),
    because="the runtime does not compute on constants alone",
    only_if=lacked(forms.has_only_constants),
    examples=[
        example(_X, example(np.eye(1, 3) - 0.3, [2, 1], op="tfl.tile"), op="tfl.maximum", **INT8)
    ],
)
def moved_integers(b: TfliteBuilder, x: Expr, *others: Expr) -> Expr | None:
    """Fold an op that only moves the elements of a quantized constant.

    The analysis knows no value for such a constant, so the op is applied to the stored integers.
    """
    stored = tensors.stored_array(x.value)
    found = as_counterpart(b.node, [each.fact for each in (x, *others)])
    if stored is None or found is None or not x.value.type.quantization:
        return None
    require(math.prod(result_sizes(b)) <= _MOST_FOLDED, _TOO_LARGE)
    subject, (_, *facts) = found
    moved = evaluation.apply(subject, [stored, *(np.asarray(each.array) for each in facts)])
    return stored_like(b, x, moved[0]) if moved else None


@legalizes(
    *sorted(COUNTERPARTS.keys() - {"tfl.gather"}),
    because="the runtime reads float16 constants only in some ops",
    only_if=lacked(forms.has_float16_constant, forms.has_only_constants),
    examples=[example(fixed(32, 32), _WEIGHTS[0], op="tfl.pack", axis=1, quantize="float16")],
    quantized=False,
)
def with_float32_constants(b: TfliteBuilder, *operands: Expr) -> list[Expr] | None:
    if not forms.has_float16_constant(b.node):
        return None
    return b.same_op(
        *(
            tensors.real_array(x.value) if forms.is_stored_as_float16(x.value) else x
            for x in operands
        )
    )


@legalizes(
    opcodes.DEQUANTIZE,
    because="the runtime restores only integers of rank 4 with one scale",
    only_if=lacked(forms.restores_unreadable_constant, forms.has_several_scales),
    examples=[example(fixed(2, 32, 32), _WEIGHTS, op="tfl.add", quantize="dynamic", absolute=1e-5)],
)
def restored_in_rank_four(b: TfliteBuilder, stored: Expr) -> Expr | None:
    """Dequantize a constant at rank 4, keeping its integers in the file.

    If it has several scales, they are applied by a multiplication afterwards.
    """
    array, scale = tensors.stored_array(stored.value), stored.value.type.quantization
    if array is None or scale is None or array.ndim > LOW_RANK:
        return None
    if array.ndim < 2:
        return b.expr(scale.dequantize(array))
    sizes = with_rank(array.shape)
    if scale.is_per_tensor:
        restored = b.op(opcodes.DEQUANTIZE, view(b, stored, sizes))
    else:
        require(not scale.block_shape and not np.any(scale.zero_points), "it has blocks or offsets")
        plain = tensors.new_constant("", array.reshape(sizes), Quantization.per_tensor(1.0, 0))
        (integers,) = b.unchecked(plain.node.op, (), [plain.type], **plain.node.attrs)
        shape = [size if axis == scale.axis else 1 for axis, size in enumerate(array.shape)]
        restored = b.op(opcodes.DEQUANTIZE, integers) * np.reshape(scale.scales, with_rank(shape))
    return b.reshape(restored, list(array.shape))
