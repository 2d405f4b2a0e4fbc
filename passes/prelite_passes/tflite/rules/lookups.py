"""Lookups of every form as a GATHER with a vector of indices."""

import math

import numpy as np

from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers
from prelite_passes.rewrite.views import (
    as_results,
    flat_positions,
    sizes_of,
    stored_operand,
    view,
    with_rank,
)
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.ranks import LOW_RANK, has_too_high_rank
from prelite_passes.targets.table import Support
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_TABLE = np.random.default_rng(0).normal(size=(40, 32))
_IDS = integers(2, 3, high=4, batched=False)
_lacks_gather_form = lacked(forms.has_no_vector_of_indices, forms.has_batch_dims)


def _flat(b: TfliteBuilder, indices: Expr) -> Expr:
    """Return the indices as a vector of int32, which any position in a tensor fits."""
    return view(b, b.cast(indices, INT32), [math.prod(sizes_of(indices))])


@legalizes(
    "tfl.gather",
    because="the runtime gathers only with a vector of int32",
    only_if=lambda target, node: (
        _lacks_gather_form(target, node) or has_too_high_rank(target.table, node)
    ),
    examples=[
        example(_TABLE, _IDS, axis=0, quantize="dynamic", absolute=1e-5),
        example(fixed(2, 4, 3), np.array(1), axis=-2, **INT8),
        example(fixed(2, 3, 4, 2), _IDS, axis=2, batch_dims=1),
        example(fixed(2, 1, 2, 4, 3), [3, 0], axis=3),
    ],
)
def gather_with_a_vector(
    b: TfliteBuilder, x: Expr, indices: Expr, *, axis: int, batch_dims: int
) -> list[Expr]:
    """Write any GATHER as one with a vector of int32 indices.

    With batch axes, the rows of all examples form one table, and each example's indices get an
    offset.
    """
    sizes, axis, flat = sizes_of(x), axis % x.rank, _flat(b, indices)
    if batch_dims := batch_dims + indices.rank * (batch_dims < 0):
        batch, between = math.prod(sizes[:batch_dims]), math.prod(sizes[batch_dims:axis])
        count = sizes_of(flat)[0] // batch
        if between > 1:
            flat = b.tile(view(b, flat, [1, batch, 1, count]), [1, 1, between, 1])
        offsets = np.repeat(np.arange(batch * between) * sizes[axis], count)
        flat = _flat(b, flat) + offsets
        x, axis = view(b, x, [math.prod(sizes[: axis + 1]), math.prod(sizes[axis + 1 :])]), 0
    elif x.rank > LOW_RANK:
        around = [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])]
        x, axis = view(b, x, with_rank(around)), LOW_RANK - 2
    return as_results(b, b.gather(x, flat, axis))


@legalizes(
    "tfl.gather",
    because="the runtime does not gather from a float16 table behind a DEQUANTIZE",
    only_if=lacked(forms.has_float16_constant),
    examples=[example(_TABLE, integers(5, high=40, batched=False), axis=0, quantize="float16")],
    quantized=False,
)
def gather_before_widening(b: TfliteBuilder, table: Expr, indices: Expr) -> Expr | None:
    stored = stored_operand(table)
    return b.cast(b.same_op(stored[0], indices)[0], FLOAT32) if stored else None


@legalizes(
    "tfl.embedding_lookup",
    because="the runtime gathers from more kinds of tables than it looks up in",
    only_if=lacked(
        None,
        forms.has_computed_table,
        forms.has_float16_constant,
        forms.has_no_matrix_as_table,
        forms.has_one_scale_for_all_rows,
    ),
    examples=[
        example(integers(5, high=4, batched=False), fixed(4, 3)),
        example(integers(5, high=4, batched=False), _TABLE.reshape(40, 8, 4)),
        example(integers(5, high=40, batched=False), _TABLE, quantize="dynamic", absolute=1e-6),
    ],
)
def lookup_by_gathering(b: TfliteBuilder, ids: Expr, table: Expr) -> Expr | None:
    if b.target.lacks("tfl.gather", table.dtype):
        return None
    rows = b.gather(table, ids)
    return rows if rows.dtype == b.result_type() else b.op(opcodes.DEQUANTIZE, rows)


@legalizes(
    "tfl.gather_nd",
    because="the runtime has no such op",
    only_if=lacked(),
    examples=[
        example(fixed(4, 5, 3), integers(2, 3, 2, high=4, batched=False), **INT8),
        example(fixed(4, 5), [[3, 1], [0, 4]]),
    ],
)
def gather_by_flat_index(b: TfliteBuilder, x: Expr, indices: Expr) -> list[Expr] | None:
    sizes, depth = sizes_of(x), sizes_of(indices)[-1]
    if not depth or b.target.lacks("tfl.gather", x.dtype):
        return None
    rows = view(b, x, [math.prod(sizes[:depth]), math.prod(sizes[depth:])])
    return as_results(b, b.gather(rows, flat_positions(b, indices, sizes[:depth])))


@legalizes(
    "tfl.one_hot",
    because="the runtime only marks the last axis, with constant floats",
    only_if=lambda target, node: (
        target.table.verdict(node).support == Support.REFUSED
        and target.table.takes(node.op, FLOAT32)
    ),
    examples=[
        example(_IDS, 3, 2, -1, axis=1),
        example(integers(2, 1, 3, 2, low=-1, high=5, batched=False), 4, 1.0, 0.0, axis=0),
    ],
    quantized=False,
)
def one_hot_of_a_vector(
    b: TfliteBuilder, indices: Expr, depth: Expr, on: Expr, off: Expr, *, axis: int
) -> Expr:
    count = depth.need_constant("its depth").item()
    if indices.dtype != INT32:  # An index beyond int32 must not wrap around into the range.
        indices = b.clip(indices, -1, count)
    is_fixed = on.dtype == FLOAT32 and on.constant is not None and off.constant is not None
    marks = b.op(
        "tfl.one_hot", _flat(b, indices), count, *((on, off) if is_fixed else (1.0, 0.0)), axis=-1
    )
    marks = marks if is_fixed else b.where(marks > 0.5, on, off)
    return b.move_axis(view(b, marks, [*sizes_of(indices), count]), -1, axis)
