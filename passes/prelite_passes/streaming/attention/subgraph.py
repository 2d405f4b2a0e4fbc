"""This module collects the nodes that compute a value from positions and from sequences."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ops.families import FILLERS
from prelite_passes.ops.formulas import Formula
from prelite_passes.streaming.axis_links import (
    BROADCASTS,
    PRODUCTS,
    axis_links,
    full_slice_key,
)
from prelite_passes.streaming.dependence import (
    Dependence,
    NotStreamableError,
    Pairs,
    PerStep,
)
from prelite_passes.streaming.sizes import Sizes, fixed

SOFTMAXES = ("Softmax", "LogSoftmax")
SLICES = ("Slice", "StridedSlice")
GATHERS = ("GatherV2", "ResourceGather")
_EXPAND_ONES = BROADCASTS | PRODUCTS | {"BroadcastTo", "Tile"}
"""These ops repeat an operand's axis of one entry to the result's size."""


class Role(Enum):
    QUERY = "query"
    KEY = "key"


@dataclass(frozen=True)
class View:
    """A view is a value together with the axes along which the queries and the keys lie."""

    value: Value
    query_axis: int | None = None
    key_axis: int | None = None

    @property
    def roles(self) -> dict[int, Role]:
        axes = (self.query_axis, Role.QUERY), (self.key_axis, Role.KEY)
        return {axis: role for axis, role in axes if axis is not None}


class Kind(Enum):
    INVARIANT = "is the same for all steps"
    SEQUENCE = "has an entry for each step, and the stream computes it anyway"
    TABLE = "is a constant with an entry for each position"
    FILLED = "has one number everywhere"
    RANGE = "counts the positions"
    COMPUTED = "follows from its operands"


@dataclass(frozen=True)
class Term:
    """A term says how one view is computed."""

    kind: Kind
    operands: Mapping[int, View] = field(default_factory=dict)
    """These are the operands that hold data, by their position."""
    inputs: tuple[Value, ...] = ()
    """These are all the node's inputs, as they are before any edit."""
    table: Array | None = None


def collect(
    root: View,
    sizes: Sizes,
    dependences: Mapping[Value, Dependence],
    expanded: Collection[Value] = (),
) -> dict[View, Term]:
    """Return the terms that the root needs, each after its operands, or refuse the root.

    The sequences in `expanded` are followed further back, as if they were values of pairs.
    """
    found: dict[View, Term] = {}
    pending: list[tuple[View, Term | None]] = [(root, None)]
    while pending:
        view, term = pending.pop()
        if term:
            found[view] = term
        elif view not in found:
            term = _term(view, sizes, dependences.get(view.value), view.value in expanded)
            pending += [(view, term), *((each, None) for each in term.operands.values())]
    return found


def _term(view: View, sizes: Sizes, dependence: Dependence | None, is_expanded: bool) -> Term:
    node, roles = view.value.node, view.roles
    if roles and node.op in (*FILLERS, "Fill"):
        return Term(Kind.FILLED, {1: View(node.inputs[1])} if node.op == "Fill" else {})
    if isinstance(dependence, PerStep) and dependence.axis in roles and not dependence.merged_from:
        if len(roles) == 1 and not is_expanded:
            return Term(Kind.SEQUENCE)
    elif dependence and not (isinstance(dependence, Pairs) and roles.keys() == {*dependence.axes}):
        raise NotStreamableError(f"needs all the steps of {node.op} '{node.name}' at once")
    if not roles:
        return Term(Kind.INVARIANT)
    constant = sizes.facts[view.value].constant
    if node.op == "Range" and not constant:
        return Term(Kind.RANGE, inputs=tuple(node.inputs))
    if (table := _leading_entries(view, sizes)) is not None:
        return Term(Kind.TABLE, table=table)
    # A constant for each pair is large, so it is better computed from those for each step.
    operands = None if constant and len(roles) == 1 else operand_views(view, sizes)
    if operands is not None:
        return Term(Kind.COMPUTED, operands, tuple(node.inputs))
    if constant and constant.array is not None:
        return Term(Kind.TABLE, table=constant.array)
    raise NotStreamableError(
        f"reads {node.op} '{node.name}', whose entries are not known to depend on the steps' "
        "positions alone"
    )


def operand_views(view: View, sizes: Sizes) -> dict[int, View] | None:
    """Follow the view's axes to its node's operands. Return None if the node mixes their steps."""
    node = view.value.node
    links = axis_links(node, sizes)
    if node.op in SOFTMAXES and view.key_axis is not None:
        if view.key_axis != len(links[0]) - 1:
            return None
        links = {0: [*range(len(links[0]))]}  # The proof of causality covers the keys' sum.
    linked = {axis for each in links.values() for axis in each}
    if not (linked >= view.roles.keys() or node.op == "BroadcastTo"):
        return None
    return {
        at: View(
            node.inputs[at],
            linked_axis(node, at, each, view.query_axis, sizes),
            linked_axis(node, at, each, view.key_axis, sizes),
        )
        for at, each in links.items()
    }


def linked_axis(
    node: Node, position: int, links: list[int | None], result_axis: int | None, sizes: Sizes
) -> int | None:
    """Return the operand's axis that is linked to this one, unless the op broadcasts along it."""
    if result_axis is None or result_axis not in links:
        return None
    axis = links.index(result_axis)
    size = (sizes.facts[node.inputs[position]].dims or ())[axis]
    return None if size == 1 and node.op in _EXPAND_ONES else axis


def _leading_entries(view: View, sizes: Sizes) -> Array | None:
    """If the view is a constant that is cut to an open length, return all that it may hold."""
    node, dims = view.value.node, sizes.facts[view.value].dims or ()
    if node.op not in SLICES or not all(isinstance(dims[at], Formula) for at in view.roles):
        return None
    if (table := sizes.facts[node.inputs[0]].array) is None:
        return None
    key = full_slice_key(node, sizes)
    kept = [at for at, item in enumerate(key) if item is None or isinstance(item, slice)]
    for at in (kept[axis] for axis in view.roles):
        key[at] = slice(key[at].start, None, key[at].step)
    for item in key:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        fixed(filter(None, parts), f"reads '{node.name}', which is cut at a place")
    entries: Array = table[tuple(key)]
    return entries
