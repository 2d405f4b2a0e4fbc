"""Slices, pads and joins in the forms that the target takes."""

import numpy as np

from prelite_passes.ir import Array
from prelite_passes.ops.tfl import data_type
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, example, fixed, integers, require
from prelite_passes.rewrite.slicing import picked_ranges, sliced, split_by_slices
from prelite_passes.rewrite.views import as_results, result_sizes, sizes_of, view, with_rank
from prelite_passes.targets import refused_forms as forms
from prelite_passes.targets.conditions import has_computed_bounds
from prelite_passes.targets.ranks import LOW_RANK
from prelite_passes.targets.wrong_forms import joins_parts_of_a_split
from prelite_passes.tflite.lacking import INT8, lacked, legalizes

_X, _FLAGS = fixed(4, 3, 5), fixed(4, 3, dtype="bool")
_COUNTS = integers(4, 3, low=-(2**31), high=2**31, batched=False)


@legalizes(
    "tfl.strided_slice",
    because="the runtime only steps forward, inside each axis",
    only_if=lacked(None, forms.is_no_plain_range),
    examples=[
        example(_X, [-1, 0], [0, 0], [1, 1], shrink_axis_mask=1, new_axis_mask=2, **INT8),
        example(_X, [0, 9, 3], [0, -9, 99], [1, -2, 2], ellipsis_mask=1),
        example(_FLAGS, [1], [4], [2]),
    ],
)
def plain_slice(b: TfliteBuilder, x: Expr, *bounds: Expr) -> list[Expr] | None:
    """Write a STRIDED_SLICE as one that only steps forward.

    GATHER takes the steps that the runtime's STRIDED_SLICE cannot.
    """
    if has_computed_bounds(b.node):
        return None
    can_stride = b.target.table.takes(b.node.op, data_type(b.node))
    ranges = picked_ranges(b, x, *bounds)
    for axis, each in enumerate(ranges):
        if each.step < 0 or (each.step > 1 and not can_stride):
            x, ranges[axis] = b.gather(x, list(each), axis), range(len(each))
    return as_results(b, sliced(b, x, ranges))


@legalizes(
    "tfl.slice",
    because="the runtime slices only at constant positions",
    only_if=lacked(has_computed_bounds),
    examples=[example(_X, integers(3, high=2, batched=False), [2, 2, 4], **INT8)],
)
def slice_by_gathering(b: TfliteBuilder, x: Expr, begin: Expr, _: Expr) -> Expr | None:
    if not has_computed_bounds(b.node):
        return None
    for axis, (held, size) in enumerate(zip(sizes_of(x), result_sizes(b), strict=True)):
        if size < held:
            x = b.gather(x, b.tile(b.slice(begin, 0, axis, 1), [size]) + np.arange(size), axis)
    return x


@legalizes(
    "tfl.unpack",
    "tfl.split",
    "tfl.split_v",
    because="the runtime slices more types than it splits",
    only_if=lacked(),
    examples=[
        example(_FLAGS, op="tfl.unpack", num=3, axis=-1),
        example(0, _COUNTS, op="tfl.split", num_splits=2),
    ],
    quantized=False,
)
def parts_of_other_types(b: TfliteBuilder, *operands: Expr) -> list[Expr] | None:
    return None if b.target.lacks("tfl.slice", b.result_type()) else split_by_slices(b, *operands)


@legalizes(
    "tfl.unpack",
    "tfl.split",
    "tfl.split_v",
    because="the GPU merges some readers into a split wrongly, and crashes on an unread int8 part",
    only_if=lambda target, _: not target.table.takes("tfl.add", given=joins_parts_of_a_split),
    examples=[example(fixed(2, 3), op="tfl.unpack", num=2, results=1, **INT8)],
)
def parts_as_slices(b: TfliteBuilder, *operands: Expr) -> list[Expr]:
    """Write every split as slices.

    A row of the table cannot see a node's readers, so it cannot tell the wrong forms from the sound
    ones.
    """
    return split_by_slices(b, *operands)


@legalizes(
    "tfl.pack",
    because="the runtime concatenates operands that it cannot pack",
    only_if=lacked(forms.has_one_operand_twice),
    examples=[example(*[fixed(2, 3, shared=True)] * 2, axis=1, **INT8)],
)
def pack_by_concatenating(b: TfliteBuilder, *parts: Expr, axis: int) -> Expr:
    sizes = result_sizes(b)
    sizes[axis] = 1
    return b.concat([view(b, part, sizes) for part in parts], axis % len(sizes))


def _paddings(paddings: Expr) -> Array:
    return paddings.need_constant("its paddings")


@legalizes(
    "tfl.mirror_pad",
    because="the runtime mirrors only floats, and without their edge",
    only_if=lacked(None, forms.is_symmetric),
    examples=[
        example(_X, [[0, 0], [3, 1], [0, 2]], mode="SYMMETRIC", **INT8),
        example(_COUNTS, [[2, 1], [0, 0]], mode="REFLECT"),
    ],
)
def mirror_by_gathering(b: TfliteBuilder, x: Expr, paddings: Expr) -> Expr | None:
    if b.target.lacks("tfl.gather", x.dtype):
        return None
    for axis, (size, pair) in enumerate(zip(sizes_of(x), _paddings(paddings), strict=True)):
        if pair.any():
            x = b.gather(x, np.pad(np.arange(size), pair, b.node.attrs["mode"].lower()), axis)
    return x


@legalizes(
    "tfl.pad",
    "tfl.padv2",
    because="the runtime pads only floats, and only with a constant",
    only_if=lacked(None, has_computed_bounds),
    examples=[
        example(_COUNTS, [[1, 0], [2, 1]], op="tfl.pad"),
        example(_X, [[0, 0], [0, 1], [2, 0]], fixed(), op="tfl.padv2"),
    ],
    quantized=False,
)
def pad_by_concatenating(b: TfliteBuilder, x: Expr, paddings: Expr, *value: Expr) -> Expr | None:
    if b.target.lacks("tfl.concatenation", x.dtype):
        return None
    filler = value[0] if value else b.expr(np.zeros((), x.dtype.numpy), x.dtype)

    def margin(axis: int, length: int) -> list[Expr]:
        sizes = [length if at == axis else size for at, size in enumerate(sizes_of(x))]
        return [b.broadcast_to(filler, sizes)] if length else []

    for axis, (before, after) in enumerate(_paddings(paddings).tolist()):
        x = b.concat([*margin(axis, before), x, *margin(axis, after)], axis)
    return x


@legalizes(
    "tfl.pad",
    "tfl.padv2",
    "tfl.mirror_pad",
    because="the runtime does not pad a vector or a matrix",
    only_if=lacked(forms.has_rank_below_three),
    examples=[
        example(fixed(2, 3), [[1, 0], [2, 1]], op="tfl.pad", **INT8),
        example(fixed(5), [[2, 1]], op="tfl.mirror_pad", mode="REFLECT"),
    ],
)
def pad_in_rank_four(b: TfliteBuilder, x: Expr, paddings: Expr, *value: Expr) -> list[Expr]:
    widths = [*[[0, 0]] * (LOW_RANK - x.rank), *_paddings(paddings).tolist()]
    return as_results(b, *b.same_op(view(b, x, with_rank(sizes_of(x))), widths, *value))


@legalizes(
    "tfl.dynamic_update_slice",
    because="the runtime updates only at a computed position",
    only_if=lacked(forms.has_constant_start),
    examples=[
        example(_X, fixed(2, 3, 2), [1, 0, 9]),
        example(_X, fixed(1, 3, 5), [3, 0, 0], **INT8),
    ],
)
def update_by_concatenating(b: TfliteBuilder, x: Expr, update: Expr, start: Expr) -> Expr:
    """Surrounds the update with the rest of each axis in turn. The start is clamped to fit."""
    whole, part = sizes_of(x), sizes_of(update)
    require(all(part), "its update is empty")
    first = np.clip(start.need_constant("its start"), 0, np.subtract(whole, part)).tolist()
    ranges = [range(at, at + size) for at, size in zip(first, part, strict=True)]
    for axis, (size, own) in enumerate(zip(whole, ranges.copy(), strict=True)):
        before, after = (
            [sliced(b, x, [*ranges[:axis], side, *ranges[axis + 1 :]])] if side else []
            for side in (range(own.start), range(own.stop, size))
        )
        update, ranges[axis] = b.concat([*before, update, *after], axis), range(size)
    return update
