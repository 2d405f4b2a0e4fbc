"""Slices, their updates, and padding."""

from collections.abc import Sequence

from prelite_passes.ir import Node
from prelite_passes.rewrite.rules import Expr
from prelite_passes.stablehlo.layout import reshaped
from prelite_passes.stablehlo.linear import ONE, ZERO, Linear
from prelite_passes.stablehlo.program import integers_of
from prelite_passes.stablehlo.translator import (
    Broadcast,
    Translated,
    Translator,
    known,
    shape_of,
    translates,
    whole,
)


def window(
    t: Translator,
    x: Expr,
    starts: Sequence[Linear],
    lengths: Sequence[Linear],
    strides: Sequence[int] = (),
) -> Expr:
    """Slice `x`: on each axis, take every stride-th element from the start, within the length."""
    sizes = t.sizes(x)
    if any(start.terms for start in starts):
        counts = [-1 if n == size else t.number(n) for n, size in zip(lengths, sizes, strict=True)]
        x = _restated(t, t.b.op("Slice", x, list(map(t.number, starts)), counts), lengths)
        starts, sizes = [ZERO] * x.rank, list(lengths)
    key, steps = [], strides or [1] * x.rank
    for start, length, size, step in zip(starts, lengths, sizes, steps, strict=True):
        end = start + length
        stop = t.number(end - size if end.terms and (end - size).value else end)
        key.append(slice(start.offset or None, None if end == size else stop, step))
    if all(each == slice(None, None, 1) for each in key):
        return x
    kept = [length if step == 1 else None for length, step in zip(lengths, steps, strict=True)]
    return _restated(t, x[tuple(key)], kept)


def _restated(t: Translator, x: Expr, sizes: Sequence[Linear | None]) -> Expr:
    """State the sizes of a slice or a pad, by a Reshape if the converter needs one.

    If one bound is computed, the converter loses all sizes, and a convolution needs its channels.
    """
    bounds = (t.b.analysis[value] for value in x.value.node.inputs[1:])
    x = t.with_sizes(x, sizes)
    if all(each.constant for each in bounds) or None not in x.shape:
        return x
    return t.with_sizes(t.b.op("Reshape", x, list(map(t.number, t.sizes(x)))), t.sizes(x))


def sliced(
    t: Translator, x: Expr, starts: Sequence[Linear], lengths: Sequence[Linear]
) -> Broadcast:
    """Slice `x` at these starts and lengths.

    A single row is read by its index, which is how the later passes recognize a loop's step.
    """
    sizes = t.sizes(x)
    cut = [axis for axis, size in enumerate(sizes) if (starts[axis], lengths[axis]) != (ZERO, size)]
    if len(cut) != 1 or lengths[axis := cut[0]] != ONE or (axis and not starts[axis].terms):
        return whole(window(t, x, starts, lengths))
    index, from_end = starts[axis], sizes[axis] - 1 - starts[axis]
    if axis:
        return whole(t.b.expand(t.b.gather(x, t.number(index), axis), axis))
    if from_end == ZERO or not index.terms:
        row = x[-1 if from_end == ZERO else index.offset]
    elif x.value in t.reversed and from_end.terms and from_end == Linear.of(from_end.terms[0][0]):
        row = t.b.gather(t.reversed[x.value], t.number(from_end))
    else:
        row = t.b.gather(x, t.number(index))
    return Broadcast(row, (ONE, *[None] * row.rank))


@translates("slice", "real_dynamic_slice")
def strided_slice(t: Translator, node: Node) -> Translated:
    x, starts = t.dense(node.inputs[0]), t.parameter(node, "start_indices", 1)
    limits = t.parameter(node, "limit_indices", 2)
    strides = known(t.parameter(node, "strides", 3), "the stride of a slice")
    lengths = [limit - start for start, limit in zip(starts, limits, strict=True)]
    if set(strides) - {1}:
        return window(t, x, starts, lengths, strides)
    declared = zip(lengths, shape_of(node.output), strict=True)
    return sliced(t, x, starts, [own if n is None else Linear(n) for own, n in declared])


def clamped_starts(
    t: Translator, x: Expr, starts: Sequence[Linear], lengths: Sequence[Linear]
) -> list[Linear]:
    bounds = zip(starts, t.sizes(x), lengths, strict=True)
    return [t.clamped(start, size - length) for start, size, length in bounds]


@translates("dynamic_slice")
def dynamic_slice(t: Translator, node: Node) -> Translated:
    x, lengths = t.dense(node.inputs[0]), list(map(Linear, integers_of(node, "slice_sizes")))
    starts = [t.integers(value)[0] for value in node.inputs[1:]]
    return sliced(t, x, clamped_starts(t, x, starts, lengths), lengths)


@translates("dynamic_update_slice")
def dynamic_update_slice(t: Translator, node: Node) -> Translated:
    x, update = map(t.dense, node.inputs[:2])
    if (lengths := t.sizes(update)) == t.sizes(x):
        return update
    starts = clamped_starts(t, x, [t.integers(value)[0] for value in node.inputs[2:]], lengths)
    if lengths == [ONE, *t.sizes(x)[1:]]:
        t.whole_rows[node] = starts[0]
    return t.b.op("XlaDynamicUpdateSlice", x, update, list(map(t.number, starts)))


def dilated(t: Translator, x: Expr, gaps: Sequence[int], value: Expr | None = None) -> Expr:
    """Insert `gaps[axis]` elements of padding between each two elements along each axis."""
    for axis, gap in enumerate(gaps):
        sizes = t.sizes(x)
        if gap and sizes[axis] not in (ZERO, ONE):
            spaced = t.b.pad(t.b.expand(x, axis + 1), axis + 1, 0, gap, value)
            sizes[axis] *= gap + 1
            merged = reshaped(t, whole(spaced), sizes)
            x = t.spread(merged).along(axis, slice(None, -gap))
    return x


def padded(
    t: Translator,
    x: Expr,
    lows: Sequence[Linear],
    highs: Sequence[Linear],
    value: Expr | None = None,
) -> Expr:
    """Pad `x` with `value`, or else with zeros. A negative amount cuts elements off."""
    added = [(t.clamped(low), t.clamped(high)) for low, high in zip(lows, highs, strict=True)]
    if any(pair != (ZERO, ZERO) for pair in added):
        sizes = [size + low + high for size, (low, high) in zip(t.sizes(x), added, strict=True)]
        amounts = [list(map(t.number, pair)) for pair in added]
        x = t.b.op("Pad", x, amounts) if value is None else t.b.op("PadV2", x, amounts, value)
        x = _restated(t, x, sizes)
    starts = [before - low for (before, _), low in zip(added, lows, strict=True)]
    cuts = zip(t.sizes(x), starts, added, highs, strict=True)
    return window(t, x, starts, [n - start - (pair[1] - high) for n, start, pair, high in cuts])


def unless_zero(value: Expr) -> Expr | None:
    array = value.constant
    return None if array is not None and not any(array.tobytes()) else value


@translates("pad", "dynamic_pad")
def pad(t: Translator, node: Node) -> Translated:
    x, value = t.dense(node.inputs[0]), unless_zero(t.dense(node.inputs[1]))
    gaps = known(t.parameter(node, "interior_padding", 4), "the interior padding")
    lows = t.parameter(node, "edge_padding_low", 2)
    highs = t.parameter(node, "edge_padding_high", 3)
    return padded(t, dilated(t, x, gaps, value), lows, highs, value)
