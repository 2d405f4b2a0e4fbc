"""This module rewrites the *relative shift* of Transformer-XL and the Conformer as a lookup.

Such a model multiplies each query with a table that has a row for each distance. It then pads,
reshapes and slices the result, so that each row of scores moves by one more place than the next.
That mixes the steps, but it equals a product with the row that each pair's distance picks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from string import ascii_letters

import numpy as np

from prelite_passes.ir import Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.opcodes import PLACEHOLDERS
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import BOOL, INT32, INT64
from prelite_passes.ops.formulas import Exact
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming.attention.bounds import UNKNOWN, Bounds, bounds_of
from prelite_passes.streaming.attention.causality import FUTURE, MaskAnalysis
from prelite_passes.streaming.attention.score_moves import follow_moves, moves_up_to
from prelite_passes.streaming.attention.subgraph import SOFTMAXES, View, collect, operand_views
from prelite_passes.streaming.axis_links import (
    POINTWISE,
    PRODUCTS,
    Labels,
    axis_links,
    product_labels,
)
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes, batch_factor


@dataclass(frozen=True)
class _Shift:
    product: Node
    table: int
    """This is the position of the table among the product's operands."""
    steps: int
    rows: int
    query_label: str | int
    row_label: str | int
    result: Labels
    """These are the labels of the shifted scores, in which `row_label` stands for the keys."""
    own_row: int
    """This row of the table is for a step and itself. The rows before it are for earlier keys."""


def restore_relative_positions(module: Module, sizes: Sizes) -> bool:
    """Rewrite each relative shift in a model of a fixed length. Return whether there was any."""
    if not sizes.steps:
        return False
    found, uses = False, Uses(module.graph)
    with Rewriter(module, module.graph) as rewriter:
        for node in module.graph.body.nodes:
            try:
                shift = _shift_that_ends_in(node, sizes, uses)
            except NotStreamableError:
                continue
            if shift:
                _fix_length_of(shift.product.inputs[shift.table], sizes, rewriter)
                b = Builder.before(node, rewriter, sizes.general_facts)
                rewriter.replace(node, [_looked_up(b, shift, sizes).value])
                found = True
    return found


def is_shift_of_open_length(node: Node, sizes: Sizes) -> bool:
    """Return whether the node moves the scores for a table whose size follows the signal's."""
    origin, *moves = moves_up_to(node, sizes)
    if not moves or (table := _table_position(origin)) is None:
        return False
    dims = sizes.facts[origin.inputs[table]].dims or ()
    return not all(isinstance(size, int) or batch_factor(size) for size in dims)


def _shift_that_ends_in(last: Node, sizes: Sizes, uses: Uses) -> _Shift | None:
    """Try each axis of the one operand as that of the queries, and each of the table as rows."""
    origin, *moves = moves_up_to(last, sizes)
    if all(node.op != "Reshape" for node in moves):
        return None
    shape = sizes.shape(last.output)
    if len({*shape}) == len(shape) or (table := _table_position(origin)) is None:
        return None
    operands, labels = product_labels(origin, sizes)
    size_of = dict(zip(labels, sizes.shape(origin.output), strict=True))
    own = ([x for x in labels if x not in operands[other]] for other in (table, 1 - table))
    for query, row in product(*own):
        steps, rows = size_of[query], size_of[row]
        if not (isinstance(steps, int) and isinstance(rows, int) and 1 < steps <= rows):
            continue
        places = np.arange(steps * rows, dtype=np.int32).reshape(steps, rows)
        if not (moved := follow_moves(moves, places, labels, (query, row), sizes)):
            continue
        places, result = moved
        if places.shape != (steps, steps) or not steps - 1 <= (own_row := int(places[0, 0])) < rows:
            continue
        queries, keys = np.indices(places.shape, sparse=True)
        is_shifted = (places == queries * rows + own_row + keys - queries) | (keys > queries)
        view = View(last.output, result.index(query), result.index(row))
        if is_shifted.all() and _hides_later_keys(view, sizes, uses):
            return _Shift(origin, table, steps, rows, query, row, result, own_row)
    return None


def _table_position(node: Node) -> int | None:
    """If the node is a product of two operands, return that which no input's values reach."""
    if node.op not in PRODUCTS:
        return None
    sources = (_data_ancestors(value) for value in node.inputs)
    are_tables = [all(each.op not in PLACEHOLDERS for each in nodes) for nodes in sources]
    return are_tables.index(True) if sorted(are_tables) == [False, True] else None


def _data_ancestors(value: Value) -> set[Node]:
    return ancestors(
        [value.node], lambda node: () if node.op == "Shape" else (v.node for v in node.inputs)
    )


def _fix_length_of(table: Value, sizes: Sizes, rewriter: Rewriter) -> None:
    """Write the sizes that the table is made from as constants, or they would be a chunk's."""
    for node in _data_ancestors(table):
        for at, value in enumerate(node.inputs):
            fact = sizes.facts[value]
            is_size = value.node.op != "Const" and value.type.dtype in (INT32, INT64)
            if is_size and fact.is_small and fact.array is not None:
                node.inputs[at] = rewriter.before(node).constant(fact.array)


def _hides_later_keys(scores: View, sizes: Sizes, uses: Uses) -> bool:
    """Return whether the scores reach only a softmax over the keys, with the later ones masked.

    A shift may leave entries of the next query in those places, and the lookup does not.
    """
    while not uses.is_returned(value := scores.value):
        readers = {node for node in uses.readers(value) if node.op != "Shape"}
        if len(readers) != 1:
            return False
        if (reader := readers.pop()).op in SOFTMAXES:
            is_over_keys = scores.key_axis == sizes.rank(value) - 1
            return is_over_keys and _bounds_for_later_keys(scores, sizes).is_masked
        if reader.op not in POINTWISE | {"Transpose"} or len(reader.outputs) != 1:
            return False
        if not (links := axis_links(reader, sizes).get(reader.inputs.index(value))):
            return False
        scores = View(reader.output, *(links[axis] for axis in scores.roles))
    return False


def _bounds_for_later_keys(view: View, sizes: Sizes) -> Bounds:
    """Whatever does not follow from the positions alone may be any number."""
    try:
        return MaskAnalysis(collect(view, sizes, {}), sizes).at(FUTURE)[view]
    except NotStreamableError:
        node = view.value.node
    if len(view.roles) < 2 or node.op in PRODUCTS or not (operands := operand_views(view, sizes)):
        return Bounds.between(0, 1) if view.value.type.dtype == BOOL else UNKNOWN
    return bounds_of(node, [_bounds_for_later_keys(x, sizes) for x in operands.values()], FUTURE)


def _looked_up(b: Builder, shift: _Shift, sizes: Sizes) -> Expr:
    """Multiply each query with the rows that its keys pick."""
    labels, _ = product_labels(shift.product, sizes)
    operands = list(map(b.wrap, shift.product.inputs))
    shapes = [sizes.shape(value) for value in shift.product.inputs]
    longer = {x for own, shape in zip(labels, shapes, strict=True) for x in _longer(own, shape)}
    for at, (own, shape) in enumerate(zip(labels, shapes, strict=True)):
        # Einsum does not broadcast an axis that has a letter.
        if ones := [own.index(x) for x in own if x in longer and x not in _longer(own, shape)]:
            operands[at] = b.squeeze(operands[at], *ones)
            labels[at] = [x for axis, x in enumerate(own) if axis not in ones]
    table, axis = operands[shift.table], labels[shift.table].index(shift.row_label)
    rows = shift.own_row + b.range(shift.steps) - b.expand(b.range(shift.steps), 1)
    operands[shift.table] = b.gather(table, b.clip(rows, 0, shift.rows - 1), axis)
    labels[shift.table].insert(axis, shift.query_label)
    letters = dict(zip(dict.fromkeys([*labels[0], *labels[1]]), ascii_letters, strict=False))
    first, second, result = ("".join(letters[x] for x in own) for own in (*labels, shift.result))
    return b.op("Einsum", *operands, equation=f"{first},{second}->{result}")


def _longer(labels: Labels, shape: Sequence[Exact]) -> Labels:
    """Return the labels of the axes that may have more than one entry."""
    return [x for x, size in zip(labels, shape, strict=True) if size != 1]
