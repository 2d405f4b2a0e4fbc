"""A tensor's axes as products of factors, which reshapes and transposes only group and reorder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from prelite_passes.ir import Value
from prelite_passes.ops.facts import Dim, Symbol
from prelite_passes.optimization.editing import with_dims
from prelite_passes.rewrite.rules import Expr, Size, TfliteBuilder


@dataclass(frozen=True, eq=False)
class Factor:
    size: Dim
    origin: tuple[Value, int] | None = None
    """The value and the axis that this factor comes from, or None if the factor counts copies."""


Layout = list[list[Factor]]
"""The factors of each axis, the outermost first. An axis of size 1 has none."""


def layout_of(value: Value, dims: Sequence[Dim]) -> Layout:
    return [[] if dim == 1 else [Factor(dim, (value, axis))] for axis, dim in enumerate(dims)]


def size_of(factors: Sequence[Factor]) -> Dim:
    known = [each.size for each in factors if isinstance(each.size, int)]
    if len(known) == len(factors):
        return math.prod(known)
    return factors[0].size if len(factors) == 1 else Symbol()


def regrouped(layout: Layout, dims: Sequence[Dim]) -> Layout | None:
    """Return the layout after a reshape, or None if that splits a factor or merges an open one."""
    left, result, in_doubt = list(chain(*layout)), Layout(), 0
    for dim in dims:
        count = 1
        if isinstance(dim, int):
            count = next((n for n in range(len(left) + 1) if size_of(left[:n]) == dim), -1)
        elif not left or isinstance(left[0].size, int):
            return None
        else:
            in_doubt += left[0].size != dim
        if count < 0:
            return None
        result.append(left[:count])
        del left[:count]
    # The number of elements determines one unknown size, but not two.
    return None if left or in_doubt > 1 else result


def moves_elements(old: Layout, new: Layout) -> bool:
    return list(chain(*old)) != list(chain(*new))


def rearranged(b: TfliteBuilder, x: Expr, old: Layout, new: Layout) -> Expr:
    """Bring `x` into another layout of the same factors, with at most one TRANSPOSE."""
    if not moves_elements(old, new):
        return x if old == new else _reshaped(b, x, new)
    if len(old) != len(new) or any(axis not in old for axis in new):
        runs, neighbours = Layout(), set(pairwise(chain(*new)))
        for factor in chain(*old):
            if runs and (runs[-1][-1], factor) in neighbours:
                runs[-1].append(factor)
            else:
                runs.append([factor])
        moved = sorted(runs, key=lambda run: list(chain(*new)).index(run[0]))
        x = rearranged(b, rearranged(b, x, old, runs), runs, moved)
        return rearranged(b, x, moved, new)
    units = (at for at, axis in enumerate(old) if not axis)
    order = [old.index(axis) if axis else next(units) for axis in new]
    return with_dims(b.transpose(x, order), [size_of(axis) for axis in new])


def _reshaped(b: TfliteBuilder, x: Expr, layout: Layout) -> Expr:
    """Reshape `x` to the layout.

    If several sizes are open, all are computed, because RESHAPE cannot infer one when another is 0.
    """
    dims = [size_of(axis) for axis in layout]
    sizes: list[Size] = [dim if isinstance(dim, int) else -1 for dim in dims]
    if sum(isinstance(dim, Symbol) for dim in dims) > 1:
        sizes = [b.product([_computed(b, each) for each in axis]) for axis in layout]
    return with_dims(b.op("tfl.reshape", x, sizes), dims)


def _computed(b: TfliteBuilder, factor: Factor) -> Size:
    if isinstance(factor.size, int):
        return factor.size
    assert factor.origin
    return b.wrap(factor.origin[0]).size(factor.origin[1])
