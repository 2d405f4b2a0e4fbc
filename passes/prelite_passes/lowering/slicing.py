"""Indexing, as in `x[..., None]`."""

from prelite_passes.ops.evaluation import slice_key
from prelite_passes.rewrite.rules import Builder, Expr, example, floats, lowers

_OPEN = floats(2, 3, 4, hidden=True, least=2)


@lowers(
    "StridedSlice",
    because="the converter adds an axis by a reshape, which can leave only one size open",
    examples=[
        example(_OPEN, [0, 0], [0, 0], [1, 1], ellipsis_mask=1, new_axis_mask=2),
        example(_OPEN, [0, 1, 0, 1], [0, 2, 0, 3], [1] * 4, new_axis_mask=5, shrink_axis_mask=2),
        example(
            *(_OPEN, [0, 0, 0, 1, 0], [0, 0, 0, 4, 0], [1, 1, 1, 2, 1]),
            ellipsis_mask=2,
            new_axis_mask=21,
        ),
    ],
)
def new_axes(
    b: Builder, x: Expr, begin: Expr, end: Expr, strides: Expr, *, new_axis_mask: int
) -> Expr | None:
    if not new_axis_mask or (x.known_shape is not None and x.shape.count(None) < 2):
        return None
    count = begin.need_size(0, "the number of its bounds")
    key = slice_key(b.node, *(b.elements(each, count) for each in (begin, end, strides)))
    rest = tuple(each for each in key if each is not None)
    if not all(each is ... or each == slice(None, None, 1) for each in rest):
        x = x[rest]
    kept = [each for each in key if not isinstance(each, int | Expr)]
    middle = kept.index(...) if ... in kept else len(kept)
    for axis in (*range(middle), *range(-1, middle - len(kept), -1)):
        x = b.expand(x, axis) if kept[axis] is None else x
    return x
