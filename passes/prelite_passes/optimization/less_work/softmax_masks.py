"""Masks ahead of a softmax, applied by MINIMUM, and attention that skips the blocks that they hide.

The minimum with a limit of infinity or of the mask's own number is what a SELECT_V2 gives, also in
a wholly masked row. Unlike a sum, it also hides a score of infinity. No range of integers holds
that limit, so blocks that are yet to be quantized add their mask, as the quantizer expects.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from prelite_passes.ir import Array, Module, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import FLOAT32
from prelite_passes.ops.dimensions import broadcast
from prelite_passes.ops.tfl import is_plain, named
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    edit_functions,
    elements,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.picks import Pick, picked
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import Expr, TfliteBuilder, require
from prelite_passes.targets import Target
from prelite_passes.tflite.summary import quantization_mode

_MASKING = named("add select select_v2")
_HIGHEST_FILL = -1e9
"""A fill value must be at most this to count as a mask. No score is expected below it."""
_LEAST_BLOCK, _MOST_BLOCKS = 128, 8
_MOST_KEPT = 0.8
"""Blocks pay if they leave no more than this share of the scores."""


@dataclass(frozen=True)
class _Mask:
    terms: tuple[Value, ...]
    """A score is kept where all of these flags are `keeps`, or where this one constant is 0."""
    keeps: bool = True
    fill: float = -math.inf


@dataclass(frozen=True)
class _Site:
    node: Node
    scores: Value


def _is_masked_softmax(node: Node) -> bool:
    return node.op == "tfl.softmax" and node.inputs[0].node.op in _MASKING and is_plain(node)


@rewrites_graph(
    because="XNNPACK has MINIMUM and no SELECT_V2, and a causal mask hides nearly half the scores"
)
def attention_masks(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    if not target.table.has_xnnpack:
        return 0
    target = replace(target, integers=target.integers and not quantization_mode(module))
    return edit_functions(module, context, target, budget, _is_masked_softmax, _sweep)


def _sweep(editor: Editor) -> None:
    groups: dict[_Mask, list[_Site]] = {}
    for softmax in filter(_is_masked_softmax, editor.nodes):
        node = editor.sole_source(softmax.inputs[0], _MASKING)
        is_worth = node and is_plain(node) and editor.is_large(node.output)
        if node and is_worth and (found := _mask_of(editor, node)):
            groups.setdefault(found[0], []).append(_Site(node, found[1]))
    for mask, sites in groups.items():
        editor.attempt(lambda edit: _apply(edit, mask, sites))  # noqa: B023


def _mask_of(editor: Editor, node: Node) -> tuple[_Mask, Value] | None:
    """Split a masking op into its mask and its scores, or return None if it is not one."""
    *flags, first, second = node.inputs
    for scores, other in (first, second), (second, first):
        if editor.analysis[scores].constant or not tensors.is_float(scores):
            continue
        if not flags:
            if editor.analysis[other].constant:
                return _Mask((other,)), scores
            continue
        fill = editor.analysis[other].array
        has_rank = node.op == "tfl.select_v2" or editor.dims(flags[0]) == editor.dims(scores)
        if fill is None or not (has_rank and fill.size and _fits(editor, other, scores)):
            continue
        if fill.min() == fill.max() <= _HIGHEST_FILL:
            terms = _terms(editor, flags[0], scores, is_product=scores is first)
            return _Mask(terms, scores is first, float(fill.min())), scores
    return None


def _fits(editor: Editor, value: Value, scores: Value) -> bool:
    """Whether the value broadcasts to the shape of the scores without enlarging it."""
    dims, own = editor.dims(scores), editor.analysis[value].dims
    return own is not None and broadcast(dims, own) == dims


def _terms(editor: Editor, flags: Value, scores: Value, *, is_product: bool) -> tuple[Value, ...]:
    """The flags before they are broadcast, without the factors that are all true."""
    terms, pending = [], [flags]
    for value in pending:
        node = value.node
        if node.op in named("broadcast_to fill") and _fits(editor, value, scores):
            sources = [node.inputs[node.op == "tfl.fill"]]
        elif node.op == "tfl.logical_and" and is_product:
            sources = node.inputs
        else:
            sources, array = [], editor.analysis[value].array
            is_true = is_product and array is not None and array.all()
            terms += [] if is_true and _fits(editor, value, scores) else [value]
        pending += [each for each in sources if each not in pending]
    return tuple(terms)


def _apply(edit: Edit, mask: _Mask, sites: Sequence[_Site]) -> None:
    editor, b = edit.editor, edit.before(sites[0].node)
    if not mask.terms:
        for site in sites:
            edit.replace(site.node.output, b.wrap(site.scores))
    elif (windows := _Windows.of(edit, mask, sites)) is not None:
        for site in sites:
            windows.apply(site)
    elif sites[0].node.op != "tfl.add" and not editor.target.integers:
        flags = b.wrap(mask.terms[0])
        for term in mask.terms[1:]:
            flags = flags & term
        limits = [np.float32(math.inf), np.float32(mask.fill)]
        limit = b.where(flags, *(limits if mask.keeps else limits[::-1])).value
        selected = sum(elements(editor.dims(site.node.output)) for site in sites)
        require(2 * elements(editor.dims(limit)) <= selected, "the mask is as large as the scores")
        for site in sites:
            edit.replace(site.node.output, edit.before(site.node).minimum(site.scores, limit))


def _kept(editor: Editor, mask: _Mask) -> Array | None:
    """Return a constant mask as one matrix, or None if it differs between samples or heads."""
    kept = np.ones((1, 1), bool)
    for term in mask.terms:
        if (array := editor.analysis[term].array) is None or not array.size:
            return None
        if array.dtype != bool and not ((array == 0) | (array <= _HIGHEST_FILL)).all():
            return None
        kept = kept & (array == mask.keeps if array.dtype == bool else array == 0)
    matrices = kept.reshape(-1, *kept.shape[-2:])
    return matrices[0] if (matrices == matrices[0]).all() else None


class _Windows:
    """A constant mask that leaves each query one run of keys, which is never empty."""

    def __init__(self, edit: Edit, starts: Array, stops: Array, keys: int) -> None:
        self._edit, self._editor = edit, edit.editor
        self._starts, self._stops = starts, stops
        self._whole = range(len(starts)), range(keys)
        self._masks: dict[tuple[range, range], Value] = {}
        count = max(1, min(len(starts) // _LEAST_BLOCK, _MOST_BLOCKS))
        self._blocks = [
            (range(rows[0], rows[-1] + 1), range(starts[rows].min(), stops[rows].max()))
            for rows in np.array_split(np.arange(len(starts)), count)
        ]

    @classmethod
    def of(cls, edit: Edit, mask: _Mask, sites: Sequence[_Site]) -> "_Windows | None":
        if (kept := _kept(edit.editor, mask)) is None or not kept.any(1).all():
            return None
        for site in sites:
            fits = all(_fits(edit.editor, term, site.scores) for term in mask.terms)
            if not fits or edit.editor.dims(site.scores)[-2:] != kept.shape:
                return None
        starts, stops = kept.argmax(1), kept.shape[1] - kept[:, ::-1].argmax(1)
        is_one_run = np.array_equal(kept.sum(1), stops - starts)
        return cls(edit, starts, stops, kept.shape[1]) if is_one_run else None

    def apply(self, site: _Site) -> None:
        left = sum(len(rows) * len(keys) for rows, keys in self._blocks)
        pays = left <= _MOST_KEPT * math.prod(map(len, self._whole))
        if pays and (nodes := self._attention(site)):
            self._in_blocks(*nodes)
        elif site.node.op != "tfl.add" and not self._editor.target.integers:
            b = self._edit.before(site.node)
            self._edit.replace(site.node.output, self._masked(b, b.wrap(site.scores), *self._whole))

    def _attention(self, site: _Site) -> tuple[Node, Node | None, Node, Node] | None:
        """Return the nodes of the attention around this mask, or None if it has another form.

        They are the product with the keys, its scaling, the softmax, and the product with the
        values.
        """
        editor, products = self._editor, ["tfl.batch_matmul"]
        scaling = editor.sole_source(site.scores, named("mul div"))
        if scaling and editor.analysis[scaling.inputs[1]].sizes not in ((), (1,)):
            return None
        first = editor.sole_source(scaling.inputs[0] if scaling else site.scores, products)
        (softmax,) = editor.uses.readers(site.node.output)
        if not (first and editor.sole_source(softmax.output, ["tfl.softmax"])):
            return None
        (second,) = editor.uses.readers(softmax.output)
        if second.op not in products or second.inputs[0] is not softmax.output:
            return None
        is_usual = editor.is_movable(second) and is_plain(first) and is_plain(second)
        return (
            (first, scaling, softmax, second)
            if is_usual and not second.attrs.get("adj_x")
            else None
        )

    def _in_blocks(self, first: Node, scaling: Node | None, softmax: Node, second: Node) -> None:
        b, parts = self._edit.before(second), []

        def part(node: Node, position: int, rows: range, *, from_end: int) -> Expr:
            x = b.wrap(node.inputs[position])
            is_adjoint = node.attrs.get(("adj_x", "adj_y")[position])
            axis = x.rank - (3 - from_end if is_adjoint else from_end)
            return x if len(rows) == x.shape[axis] else picked(b, x, {axis: Pick(rows)})

        for rows, keys in self._blocks:
            y = copy_of(
                b, first, [part(first, 0, rows, from_end=2), part(first, 1, keys, from_end=1)]
            )
            y = copy_of(b, scaling, [y, scaling.inputs[1]]) if scaling else y
            y = copy_of(b, softmax, [self._masked(b, y, rows, keys)])
            parts.append(copy_of(b, second, [y, part(second, 1, keys, from_end=2)]))
        self._edit.replace(second.output, b.concat(parts, parts[0].rank - 2))

    def _masked(self, b: TfliteBuilder, scores: Expr, rows: range, keys: range) -> Expr:
        """Mask one block of scores.

        The mask is computed from vectors, as a stored matrix would be large.
        """
        starts, stops, columns = self._starts[rows, None], self._stops[rows, None], np.array(keys)
        sides = [(stops - 1, columns)] if stops.min() <= keys[-1] else []
        sides += [(columns, starts)] if starts.max() > keys[0] else []
        if not sides:
            return scores
        if (rows, keys) not in self._masks:
            early = self._edit.before(self._editor.nodes[0], b.node)
            self._masks[rows, keys] = _window_mask(early, sides).value
        mask = self._masks[rows, keys]
        return scores + mask if b.target.integers else b.minimum(scores, mask)


def _window_mask(b: TfliteBuilder, sides: Sequence[tuple[Array, Array]]) -> Expr:
    """Build a mask that hides a score where, in any pair, the first is less than the second."""
    if b.target.integers:
        hidden = reduce(operator.or_, (b.expr(more) < less for more, less in sides))
        return b.cast(hidden, FLOAT32) * _HIGHEST_FILL
    return reduce(b.minimum, (b.expr(more + 0.5) - less for more, less in sides)) * math.inf
