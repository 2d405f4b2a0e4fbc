"""Elementwise ops whose operands the target does not take together."""

import numpy as np

from prelite_passes.ops.evaluation import EVALUATORS
from prelite_passes.ops.families import BROADCASTING
from prelite_passes.ops.tfl import counterparts_of, data_type, tensorflow_op
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed
from prelite_passes.rewrite.views import result_sizes, sizes_of, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_BINARY = sorted({*counterparts_of(BROADCASTING), "tfl.right_shift"} - {"tfl.select_v2"})
_X, _SHARED, _FLAGS = fixed(2, 3), fixed(2, 3, shared=True), fixed(2, 3, dtype="bool")


@legalizes(
    *_BINARY,
    because="the runtime broadcasts no computed scalar",
    only_if=lacked(forms.broadcasts_computed_scalar),
    examples=[
        example(fixed(), _X, op="tfl.sub", fused_activation_function="RELU", absolute=1e-6),
        example(_X, fixed(), op="tfl.maximum", **INT8),
    ],
)
def scalar_as_tensor(
    b: TfliteBuilder, x: Expr, y: Expr, *, fused_activation_function: str | None
) -> list[Expr]:
    rank = max(x.rank, y.rank)
    return b.same_op(*(each if each.rank else view(b, each, [1] * rank) for each in (x, y)))


@legalizes(
    *_BINARY,
    "tfl.select",
    "tfl.select_v2",
    because="the runtime does not read one tensor twice",
    only_if=lacked(forms.has_one_operand_twice),
    examples=[
        example(_SHARED, _SHARED, op="tfl.maximum", **INT8),
        example(_FLAGS, _SHARED, _SHARED, op="tfl.select_v2"),
    ],
)
def with_a_copy(
    b: TfliteBuilder, *operands: Expr, fused_activation_function: str | None
) -> list[Expr]:
    values = [each.value for each in operands]
    return b.same_op(
        *(
            b.op("tfl.reshape", each, sizes_of(each)) if each.value in values[:at] else each
            for at, each in enumerate(operands)
        )
    )


@legalizes(
    "tfl.equal",
    "tfl.not_equal",
    "tfl.logical_and",
    "tfl.logical_or",
    because="the runtime cannot read a single Boolean constant",
    only_if=lacked(forms.has_single_boolean_constant),
    examples=[example(_FLAGS, True), example([False], _FLAGS, op="tfl.equal")],
    quantized=False,
)
def by_truth_table(b: TfliteBuilder, x: Expr, y: Expr) -> Expr | None:
    flags, known = (x, y) if x.constant is None else (y, x)
    if known.constant is None or known.constant.size != 1:
        return None
    evaluate, sizes = EVALUATORS[tensorflow_op(b.node)], result_sizes(b)
    if_false, if_true = evaluate(b.node, np.array([False, True]), known.constant.ravel())
    if if_false == if_true:
        return b.expr(np.full(sizes, if_true))
    return b.op("tfl.reshape", flags if if_true else ~flags, sizes)


@legalizes(
    "tfl.select",
    "tfl.select_v2",
    because="the runtime broadcasts only a condition of full rank, and has SELECT for fewer types",
    only_if=lacked(None, forms.broadcasts_branch),
    examples=[
        example(fixed(3, dtype="bool"), fixed(2, 1), _X, op="tfl.select_v2"),
        example(fixed(2, dtype="bool"), _X, _X, op="tfl.select", **INT8),
    ],
)
def with_whole_branches(b: TfliteBuilder, flags: Expr, *branches: Expr) -> Expr | None:
    is_select = b.node.op == "tfl.select"
    if b.target.lacks("tfl.select") or not b.target.table.takes("tfl.select_v2", data_type(b.node)):
        return None
    sizes, held = result_sizes(b), sizes_of(flags)
    aligned = with_rank(held[::-1], len(sizes))[::-1] if is_select else with_rank(held, len(sizes))
    whole = (x if sizes_of(x) in ([], sizes) else b.broadcast_to(x, sizes) for x in branches)
    return b.where(view(b, flags, aligned), *whole)
