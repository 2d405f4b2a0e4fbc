"""This module lays the cache out for the matrix product that reads it.

A chunk's keys or values are transposed before they join the cache, and heads that the model repeats
are stored once. So the product reads the cache as it is, and each group of queries shares a head.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ops import evaluation
from prelite_passes.ops.families import RESHAPES_AND_COPIES
from prelite_passes.ops.formulas import Exact
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.streaming.attention.subgraph import View
from prelite_passes.streaming.axis_links import Labels, product_labels
from prelite_passes.streaming.dependence import Dependence, PerStep
from prelite_passes.streaming.sizes import Sizes, batch_factor


@dataclass(frozen=True)
class CacheLayout:
    """A cache holds a sequence as `[..., heads, steps, features]`."""

    source: Value
    order: tuple[int, ...]
    """This transposes the source into that layout."""
    stride: int = 1
    """The source has each head this many times in a row."""

    def shape(self, sizes: Sizes) -> list[Exact]:
        shape = [sizes.shape(self.source)[axis] for axis in self.order]
        if self.stride > 1:
            shape[-3] //= self.stride
        return shape

    def arrange(self, b: Builder) -> Expr:
        steps = _transposed(b, b.wrap(self.source), [*self.order])
        return steps.along(-3, slice(None, None, self.stride)) if self.stride > 1 else steps


@dataclass(frozen=True)
class KeyProduct:
    """This is a product of the queries with the keys, or of the weights with the values."""

    cache: CacheLayout
    other: int
    """This is the position of the operand that is not cached."""
    sums_keys: bool
    group: int
    """This many heads of the other operand share one of the cache."""
    batch: Labels
    labels: Labels
    """These are the other operand's labels."""
    contracted: str | int
    new: str | int
    """The result takes this label from the cache."""
    result: Labels

    def build(self, b: Builder, other: Expr, cache: Expr, sizes: list[Size]) -> Expr:
        """`sizes` is the result's shape."""
        free = [x for x in self.labels if x not in self.batch and x != self.contracted]
        rows = _transposed(
            b, other, [*map(self.labels.index, [*self.batch, *free, self.contracted])]
        )
        order = [*self.batch, *free, self.new]
        is_merged = self.group > 1 or len(free) != 1
        if is_merged:
            rows = b.reshape(
                rows, [*cache.sizes[:-2], -1, cache.size(-2 if self.sums_keys else -1)]
            )
        found = b.op("BatchMatMulV2", rows, cache, adj_y=not self.sums_keys)
        if is_merged:
            found = b.reshape(found, [sizes[self.result.index(label)] for label in order])
        return _transposed(b, found, [*map(order.index, self.result)])


def key_product(
    node: Node, operands: Mapping[int, View], sizes: Sizes, dependences: Mapping[Value, Dependence]
) -> KeyProduct | None:
    """Describe a product of which one operand is a sequence of keys, if it has the usual form."""
    labels, result = product_labels(node, sizes)
    cached = [at for at, view in operands.items() if _is_key_sequence(view, dependences)]
    if len(labels) != 2 or len(cached) != 1:
        return None
    view, own, other = operands[cached[0]], labels[cached[0]], labels[1 - cached[0]]
    key = own[view.key_axis or 0]
    batch = [x for x in result if x in own and x in other]
    features = [x for x in own if x not in batch and x != key]
    if key in batch or len(features) != 1 or len({*other}) < len(other):
        return None
    sums_keys = key in other
    contracted, new = (key, features[0]) if sums_keys else (features[0], key)
    if contracted not in other or {*result} != {*other, new} - {contracted}:
        return None
    source, order = view.value, [*map(own.index, [*batch, key, *features])]
    while source.node.op == "Transpose":
        inner = sizes.axes(source.node.inputs[1], len(order))
        source, order = source.node.inputs[0], [inner[axis] for axis in order]
    shape, wanted = sizes.shape(source), sizes.shape(node.inputs[1 - cached[0]])
    pairs = [(shape[order[at]], wanted[other.index(label)]) for at, label in enumerate(batch)]
    if any(ours != theirs for ours, theirs in pairs[:-1]):
        return None
    layout, group = CacheLayout(source, tuple(order)), 1
    if pairs and (heads := pairs[-1])[0] != heads[1]:
        if heads[0] != 1 or not isinstance(heads[1], int):
            return None
        group = heads[1]
    elif pairs:
        layout, group = _without_repeats(layout, sizes, dependences)
    return KeyProduct(
        layout, 1 - cached[0], sums_keys, group, batch, other, contracted, new, result
    )


def _is_key_sequence(view: View, dependences: Mapping[Value, Dependence]) -> bool:
    dependence = dependences.get(view.value)
    is_sequence = isinstance(dependence, PerStep) and dependence.axis == view.key_axis
    return is_sequence and view.query_axis is None


def _without_repeats(
    layout: CacheLayout, sizes: Sizes, dependences: Mapping[Value, Dependence]
) -> tuple[CacheLayout, int]:
    """Return the layout with each repeated head once, and the number of repeats."""
    chain, heads = [layout.source], layout.order[-3]
    while _only_moves_elements(chain[-1].node, sizes, dependences):
        chain.append(chain[-1].node.inputs[0])
    shapes = [_step_shape(value, sizes, dependences) for value in chain]
    start = min(range(len(chain)), key=lambda at: (np.prod(shapes[at]), at))
    origins = np.arange(np.prod(shapes[start])).reshape(shapes[start])
    first = origins
    for value, shape in zip(chain[:start][::-1], shapes[:start][::-1], strict=True):
        origins = _moved(value.node, origins, shape, sizes)
    group = origins.size // first.size
    if group < 2 or origins.shape[heads] % group:
        return layout, 1
    distinct = origins.take(range(0, origins.shape[heads], group), heads)
    if not np.array_equal(distinct.repeat(group, heads), origins):
        return layout, 1
    for value, shape in zip(chain[start:], shapes[start:], strict=True):
        is_unrepeated = shape == distinct.shape and np.array_equal(distinct.ravel(), first.ravel())
        if is_unrepeated and dependences[value] == dependences[layout.source]:
            return CacheLayout(value, layout.order), group
        if value.node.op not in RESHAPES_AND_COPIES:
            break
    return CacheLayout(layout.source, layout.order, group), group


def _only_moves_elements(node: Node, sizes: Sizes, dependences: Mapping[Value, Dependence]) -> bool:
    """Return whether the node copies the elements of one sequence about within each step."""
    parts = node.inputs[:-1] if node.op == "ConcatV2" else node.inputs
    is_copies = node.op in ("ConcatV2", "Pack") and len({*parts}) == 1
    is_lookup = node.op == "GatherV2" and all(sizes.facts[v].constant for v in node.inputs[1:])
    is_move = node.op in (*RESHAPES_AND_COPIES, "Transpose", "Tile", "BroadcastTo")
    if not (is_copies or is_lookup or is_move):
        return False
    before, after = dependences.get(node.inputs[0]), dependences.get(node.output)
    if not (isinstance(before, PerStep) and isinstance(after, PerStep)) or before.merged_from:
        return False
    return before.timing == after.timing


def _step_shape(
    value: Value, sizes: Sizes, dependences: Mapping[Value, Dependence]
) -> tuple[int, ...]:
    """Return the shape of one step, with an open batch as 1."""
    dependence = dependences[value]
    assert isinstance(dependence, PerStep)
    shape = enumerate(sizes.shape(value))
    return tuple(
        1 if at == dependence.axis else size if isinstance(size, int) else batch_factor(size)
        for at, size in shape
    )


def _moved(node: Node, origins: Array, shape: tuple[int, ...], sizes: Sizes) -> Array:
    """Apply an op that only moves elements to one step."""
    if node.op in RESHAPES_AND_COPIES:
        return origins.reshape(shape)
    if node.op == "BroadcastTo":
        return np.broadcast_to(origins, shape)
    if node.op == "Tile":
        return np.tile(origins, [new // old for new, old in zip(shape, origins.shape, strict=True)])
    operands = [origins if v is node.inputs[0] else sizes.facts[v].array for v in node.inputs]
    moved: Array = evaluation.MOVEMENTS[node.op](node, *operands)
    return moved


def _transposed(b: Builder, x: Expr, order: list[int]) -> Expr:
    return x if order == sorted(order) else b.transpose(x, order)
