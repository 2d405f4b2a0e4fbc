"""This module decides which terms of a subgraph the stream computes, and for how many steps.

The stream hides keys with one mask of its own, which all layers share. The model's mask is left out
wherever it is proved to have no effect on the keys that remain.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from prelite_passes.ir import Value
from prelite_passes.streaming.attention.bounds import Bounds, Interval, Line
from prelite_passes.streaming.attention.causality import MaskAnalysis
from prelite_passes.streaming.attention.products import KeyProduct, key_product
from prelite_passes.streaming.attention.subgraph import GATHERS, SLICES, SOFTMAXES, Kind, Term, View
from prelite_passes.streaming.axis_links import PRODUCTS, full_slice_key
from prelite_passes.streaming.dependence import Dependence, NotStreamableError
from prelite_passes.streaming.sizes import Sizes, batch_factor, fixed

_NEUTRAL = {
    **dict.fromkeys(("Add", "AddV2", "LogicalOr"), (0, 0)),
    **dict.fromkeys(("Mul", "LogicalAnd"), (1, 1)),
    "Sub": (None, 0),
    "RealDiv": (None, 1),
}
"""If an op's first or second operand has this value, the result is the other operand."""
_SHIFT_ALONG = {"Add", "AddV2", "Sub", "Neg", "ExpandDims", "Reshape", "Transpose", "BroadcastTo"}
_SHIFT_ALONG |= {"Identity", "Squeeze", "Tile", *SLICES}


@dataclass(frozen=True)
class Plan:
    """A plan lists what to build, each view after those that it needs."""

    sizes: Sizes
    terms: dict[View, Term] = field(default_factory=dict)
    numbers: dict[View, float] = field(default_factory=dict)
    """Where the data meets one of these views, it stands for this number."""
    copies: dict[View, View] = field(default_factory=dict)
    """Each of these views equals one of its operands, apart from a broadcast."""
    lines: dict[View, Line] = field(default_factory=dict)
    """These views are computed straight from the positions."""
    products: dict[View, KeyProduct] = field(default_factory=dict)
    with_data: set[View] = field(default_factory=set)
    """These views depend on the signal."""


def plan_of(
    root: View,
    masks: MaskAnalysis,
    left_context: int | None,
    dependences: Mapping[Value, Dependence],
) -> Plan:
    """Return the plan for the keys up to `left_context` steps back, or refuse the root."""
    plan, terms = Plan(masks.sizes), masks.terms
    visible = masks.at(Interval(0, math.inf if left_context is None else left_context))
    for view, term in terms.items():
        if term.kind == Kind.SEQUENCE or not plan.with_data.isdisjoint(term.operands.values()):
            plan.with_data.add(view)
    for view in _free_to_shift(terms, root, visible):
        if (line := visible[view].line) and not isinstance(line.offset, int):
            visible[view] = replace(visible[view], line=line._replace(offset=0))
    needed = {root}
    for view, term in reversed([*terms.items()]):
        if view in needed:
            needed.update(_plan_term(plan, view, term, visible, dependences))
    plan.terms.update({view: term for view, term in terms.items() if view in needed})
    return plan


def _free_to_shift(
    terms: Mapping[View, Term], root: View, visible: Mapping[View, Bounds]
) -> set[View]:
    """Return the views to which a constant may be added, since a softmax cancels it.

    ALiBi's biases count from the sequence's end, which makes no other difference.
    """
    is_free = {root: False}
    for view, term in reversed([*terms.items()]):
        op, operands = view.value.node.op, term.operands
        for at, operand in operands.items():
            others = [each for position, each in operands.items() if position != at]
            if op == "Mul" or (op, at) == ("RealDiv", 0):
                is_linear = all(each.key_axis is None for each in others)
            elif op == "SelectV2":
                is_linear = at > 0 and visible[operands[3 - at]].is_masked
            else:
                is_float = str(view.value.type.dtype) == "float32"
                is_linear = op in _SHIFT_ALONG or (op == "Cast" and is_float)
            passes_on = op in SOFTMAXES or (is_free[view] and is_linear)
            is_free[operand] = is_free.get(operand, True) and passes_on
    return {view for view, holds in is_free.items() if holds}


def _plan_term(
    plan: Plan,
    view: View,
    term: Term,
    visible: Mapping[View, Bounds],
    dependences: Mapping[Value, Dependence],
) -> list[View]:
    """Note how the view is built, and return the operands that this takes."""
    node, sizes, operands = view.value.node, plan.sizes, term.operands
    if term.kind == Kind.INVARIANT:
        return []
    others = (size for at, size in enumerate(sizes.shape(view.value)) if at not in view.roles)
    fixed((size for size in others if not batch_factor(size)), "gives another axis a size")
    if term.kind == Kind.SEQUENCE:
        return []
    line = visible[view].line
    is_positional = view not in plan.with_data
    if is_positional and line and any(line[:2]) and isinstance(line.offset, int):
        plan.lines[view] = line
        return []
    if node.op in SLICES and term.kind == Kind.COMPUTED:
        full_slice_key(node, sizes)  # This refuses bounds that are not known.
    if is_positional:
        # The hidden pairs are computed too, so an index must stay what it is for them.
        return [*operands.values()]
    constants = {each: visible[each].constant for each in operands.values() if each.roles}
    plan.numbers.update({each: n for each, n in constants.items() if n is not None})
    if kept := _deciding_operand(node.op, operands, visible):
        plan.copies[view] = kept
        operands = {0: kept}
    elif node.op in PRODUCTS and (product := key_product(node, operands, sizes, dependences)):
        plan.products[view] = product
        operands = {0: operands[product.other]}
    return [each for each in operands.values() if each not in plan.numbers]


def _deciding_operand(
    op: str, operands: Mapping[int, View], visible: Mapping[View, Bounds]
) -> View | None:
    """Return the operand that the result equals for all visible pairs, if there is one."""
    constants = [visible[each].constant for each in operands.values()]
    if op == "SelectV2" and constants[0] is not None:
        return operands[1 if constants[0] else 2]
    for at, neutral in enumerate(_NEUTRAL.get(op, ())):
        if neutral is not None and constants[at] == neutral:
            return operands[1 - at]
    return None


def longest_length(plan: Plan, masks: MaskAnalysis, *, sees_all_steps: bool) -> int | None:
    """Return the most steps for which the subgraph is defined, or None if there is no limit.

    A fixed length sets no limit where the stream needs neither a table nor all earlier steps.
    """
    has_table = any(t.kind == Kind.TABLE and v not in plan.lines for v, t in plan.terms.items())
    is_limited = masks.sizes.steps is None or has_table or sees_all_steps
    lengths = [*(masks.fixed_lengths() if is_limited else ()), *_lookup_limits(plan, masks)]
    return min(lengths, default=None)


def _lookup_limits(plan: Plan, masks: MaskAnalysis) -> Iterator[int]:
    """Yield the lengths at which an index that is linear in the positions leaves its table."""
    sizes, anywhere = plan.sizes, masks.at(Interval(-math.inf, math.inf))
    for view, term in plan.terms.items():
        node = view.value.node
        if node.op not in GATHERS or term.kind != Kind.COMPUTED:
            continue
        line, table = anywhere[term.operands[1]].line, sizes.facts[term.inputs[0]]
        if line is None or not isinstance(line.offset, int):
            continue
        dims = (table.target or table).dims or ()
        rows = dims[sizes.axes(term.inputs[2], len(dims))[0] if node.op == "GatherV2" else 0]
        if not isinstance(rows, int):
            raise NotStreamableError(f"reads '{node.name}', whose table has no fixed size")
        slopes = line.per_query, line.per_key
        if rise := sum(slope for slope in slopes if slope > 0):
            yield (rows - 1 - line.offset) // rise + 1
        if fall := -sum(slope for slope in slopes if slope < 0):
            yield line.offset // fall + 1
