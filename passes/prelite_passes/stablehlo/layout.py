"""Constants, and the ops that only move elements."""

from collections.abc import Sequence

import numpy as np

from prelite_passes.ir import Node, Tensor
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.families import REDUCTIONS
from prelite_passes.rewrite.rules import DeclinedError, Expr, Size
from prelite_passes.stablehlo.linear import ONE, Linear
from prelite_passes.stablehlo.program import integers_of
from prelite_passes.stablehlo.translator import (
    Broadcast,
    Translated,
    Translator,
    dtype_of,
    translates,
    whole,
)


@translates("constant")
def constant(t: Translator, node: Node) -> Translated:
    tensor = node.attrs["value"]
    if not isinstance(tensor, Tensor) or (array := tensor.array) is None:
        raise DeclinedError("one of its constants cannot be read")
    if array.size == 1 or (array.size and not any(array.strides)):
        scalar = t.b.from_tensor(Tensor.of(np.array(array.flat[0])))
        return Broadcast(scalar, tuple(map(Linear, array.shape)))
    return t.b.from_tensor(Tensor.of(array))


@translates("get_dimension_size")
def dimension_size(t: Translator, node: Node) -> Translated:
    return np.asarray(t.sizes_of(t.lazy(node.inputs[0]))[node.attrs["dimension"]], object)


@translates("iota", "dynamic_iota")
def iota(t: Translator, node: Node) -> Translated:
    sizes, axis = t.result_sizes(node, 0), node.attrs["iota_dimension"]
    steps = t.b.cast(t.b.range(t.number(sizes[axis])), dtype_of(node.output))
    core = with_new_axes(t, steps, range(1, len(sizes) - axis))
    return Broadcast(core, tuple(None if at == axis else size for at, size in enumerate(sizes)))


def with_new_axes(t: Translator, x: Expr, axes: Sequence[int]) -> Expr:
    """Insert axes of size 1 into `x`.

    If a reduction or a squeeze has just dropped those axes, it is made to keep them instead.
    """
    if axes and (made := x.made_by(*REDUCTIONS)) and not made.attrs.get("keep_dims"):
        operand, reduced = x.operands_of(made.op)
        if reduced.constant is not None and reduced.constant.tolist() == list(axes):
            return t.b.op(made.op, operand, reduced, keep_dims=True)
    if (made := x.made_by("Squeeze")) and axes and made.attrs.get("squeeze_dims") == tuple(axes):
        return x.operands_of("Squeeze")[0]
    if len(axes) > 1 and x.shape.count(None) < 2 and 0 not in x.shape:
        sizes = [-1 if size is None else size for size in x.shape]
        for axis in axes:
            sizes.insert(axis, 1)
        return t.b.reshape(x, sizes)
    for axis in axes:
        x = t.b.expand(x, axis)
    return x


@translates("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast(t: Translator, node: Node) -> Translated:
    x, sizes = t.lazy(node.inputs[0]), t.result_sizes(node, 1)
    targets = integers_of(node, "broadcast_dimensions")
    own = targets[len(targets) - x.core.rank :]
    core = t.transposed(x.core, np.argsort(own).tolist())
    first = min(own, default=len(sizes))
    core = with_new_axes(t, core, [at - first for at in range(first, len(sizes)) if at not in own])
    kept = [None] * first + t.sizes(core)
    return Broadcast(core, tuple(None if n == k else n for n, k in zip(sizes, kept, strict=True)))


@translates("reshape", "dynamic_reshape")
def reshape(t: Translator, node: Node) -> Translated:
    return reshaped(t, t.lazy(node.inputs[0]), t.result_sizes(node, 1))


def reshaped(t: Translator, x: Broadcast, sizes: Sequence[Linear]) -> Broadcast:
    if not x.core.rank:
        return Broadcast(x.core, tuple(sizes))
    is_repeated = _without_ones(t.sizes(x.core)) != _without_ones(t.sizes_of(x))
    core = _repeated(t, x) if is_repeated else x.core
    own, fixed = t.sizes(core), [size.offset for size in sizes if not size.terms]
    added = len(sizes) - len(own)
    if added >= 0 and list(sizes) == [ONE] * added + own:
        return Broadcast(core, (ONE,) * added + (None,) * len(own))
    if (axes := _extra_ones(sizes, own)) is not None:
        return whole(with_new_axes(t, core, axes))
    if (axes := _extra_ones(own, sizes)) is not None:
        return whole(t.b.squeeze(core, *axes))
    if len(fixed) == len(sizes) - 1 and all(fixed):
        shape: list[Size] = [-1 if size.terms else size.offset for size in sizes]
    else:
        shape = list(map(t.number, sizes))
    return whole(t.with_sizes(t.b.op("Reshape", core, shape), sizes))


def _repeated(t: Translator, x: Broadcast) -> Expr:
    """Write a broadcast as a tile where possible, as `tf.repeat` does.

    The later passes recognize an upsampling in that form.
    """
    own, sizes = t.sizes(x.core), t.sizes_of(x)
    if len(own) == len(sizes) and x.core.dtype == FLOAT32:
        pairs = zip(own, sizes, strict=True)
        counts = [1 if n == size else size.value if n == ONE else None for n, size in pairs]
        if None not in counts:
            return t.b.tile(x.core, counts)
    return t.spread(x)


def _without_ones(sizes: Sequence[Linear]) -> list[Linear]:
    return [size for size in sizes if size != ONE]


def _extra_ones(longer: Sequence[Linear], shorter: Sequence[Linear]) -> list[int] | None:
    """The axes of size 1 that one shape has beyond the other, if nothing else differs."""
    rest, axes = list(shorter), []
    for axis, size in enumerate(longer):
        if rest[:1] == [size]:
            del rest[0]
        else:
            axes.append(axis)
    return None if rest or any(longer[axis] != ONE for axis in axes) else axes


@translates("transpose")
def transpose(t: Translator, node: Node) -> Translated:
    x, order = t.lazy(node.inputs[0]), integers_of(node, "permutation")
    core = with_new_axes(t, x.core, range(len(order) - x.core.rank)) if x.core.rank else x.core
    core = t.transposed(core, order) if core.rank else core
    return Broadcast(core, tuple(x.sizes[axis] for axis in order))


@translates("concatenate")
def concatenate(t: Translator, node: Node) -> Translated:
    axis, parts = node.attrs["dimension"], t.operands(node)
    return t.b.concat([x for x in parts if x.shape[axis] != 0] or parts[:1], axis)


@translates("reverse")
def reverse(t: Translator, node: Node) -> Translated:
    x = t.dense(node.inputs[0])
    for axis in integers_of(node, "dimensions"):
        x = flipped(t, x, axis)
    return x


def flipped(t: Translator, x: Expr, axis: int) -> Expr:
    """Reverse one axis of `x`.

    It takes a single axis because LiteRT's kernel reverses only neighbouring ones.
    """
    inner = x.operands_of("ReverseV2")
    if inner and inner[1].fact.listed() == [axis]:
        return inner[0]
    return x if x.shape[axis] == 1 else t.b.op("ReverseV2", x, [axis])
