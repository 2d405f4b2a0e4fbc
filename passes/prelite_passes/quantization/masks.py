"""Making the huge constants of masks small enough for integers.

A mask adds or selects a number such as -1e9 ahead of a softmax or a maximum. A range that held it
would leave no steps for the scores. Any number far enough below the scores has the same effect.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from prelite_passes.ir import Function, Module, Node, Rewriter, Uses, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import COPYING, activation_of, named
from prelite_passes.quantization.intervals import Interval, ends_of, magnitude, result_interval
from prelite_passes.quantization.quantizable import quantizable_functions
from prelite_passes.quantization.ranges import set_range

_LEAST_MASK = 1e3
"""A constant of this magnitude may be a mask. It is one only if all its uses fit a mask."""
_LONGEST_OPEN_ROW = 4096
"""The length that is assumed for a softmax over an open axis."""

_MAXIMA = named("max_pool_2d reduce_max")
_SUMS = named("add sub")
_MOVING = COPYING - _MAXIMA - named("maximum reduce_min")


@dataclass
class _Reach:
    """What a huge constant flows through, and into."""

    values: set[Value] = field(default_factory=set)
    ends: set[Node] = field(default_factory=set)
    """The softmaxes and maxima in which the flow ends."""
    gain: float = 1
    """The product of all factors below 1 on the way."""


def soften_masks(module: Module, dtype: str) -> None:
    """Shrink the constants of masks, and set the ranges of the masked tensors to match.

    The masked entries of a softmax still round to 0, and those of a maximum are still not chosen.
    """
    for function in quantizable_functions(module):
        _soften(module, function, dtype)


def _soften(module: Module, function: Function, dtype: str) -> None:
    uses = Uses(function)
    huge = (n.output for n in function.body.nodes if _is_huge(n))
    reaches = {each: reach for each in huge if (reach := _reach_of(each, uses))}
    masked = {value for reach in reaches.values() for value in reach.values}
    unmasked = _unmasked_intervals(function, masked)
    margins = {end: _margin(end, dtype) for reach in reaches.values() for end in reach.ends}
    if not margins or not np.isfinite(list(unmasked.values())).all():
        return
    needed = (np.ptp([0, *unmasked[end.inputs[0]]]) + margins[end] for end in margins)
    depth = max(needed) / min(reach.gain for reach in reaches.values())
    if any(depth >= magnitude(constant) for constant in reaches):
        return  # The scores are as large as the constant, so it does not hide them.
    floors: dict[Value, float] = {}
    """For a value that is only moved until it reaches the ends: how far to go below the scores."""
    for node in reversed(function.body.nodes):
        for value in masked.intersection(node.outputs) - reaches.keys():
            below = [_floor_for(each, margins, floors) for each in uses.readers(value)]
            low, high = unmasked[value]
            if None in below:
                set_range(value, low - depth, high + depth * (ends_of(value)[1] > high + depth))
            else:
                floors[value] = max(filter(None, below), default=0)
                set_range(value, low - floors[value], high)
    with Rewriter(module, function) as rewriter:
        for constant in reaches:
            _limit(constant, depth, uses, rewriter)
    tensors.drop_unused_tensors(function)


def _is_huge(node: Node) -> bool:
    is_constant = len(node.outputs) == 1 and tensors.float_array(node.output) is not None
    return is_constant and magnitude(node.output) >= _LEAST_MASK


def _reach_of(constant: Value, uses: Uses) -> _Reach | None:
    """Return what the constant flows through and into.

    The result is None unless everything that is computed from it ends in a softmax or a maximum.
    """
    reach, pending, meets_scores = _Reach({constant}), [constant], False
    while pending:
        if uses.is_returned(value := pending.pop()):
            return None
        for node in uses.readers(value):
            if node.op == "tfl.softmax" or (node.op in _MAXIMA and _is_small(node.output)):
                reach.ends.add(node)
                continue
            if activation_of(node) != "NONE":
                return None
            if node.op == "tfl.mul":
                other = node.inputs[node.inputs[0] is value]
                if not (factor := _least_factor(other, value is constant)):
                    return None
                reach.gain *= min(1, factor) if node.output not in reach.values else 1
            elif node.op not in _MOVING | _SUMS:
                return None
            meets_scores |= node.op != "tfl.mul" and sum(map(tensors.is_float, node.inputs)) > 1
            pending += set(node.outputs) - reach.values
            reach.values.update(node.outputs)
    return reach if meets_scores and reach.ends else None


def _is_small(value: Value) -> bool:
    return magnitude(value) < _LEAST_MASK


def _least_factor(other: Value, may_be_flags: bool) -> float | None:
    """Return the least factor by which `other` scales a mask, or None if the product is not a mask.

    A mask may be scaled by a positive constant, or be made from flags that are 0 or 1.
    """
    low, high = ends_of(other)
    if tensors.is_constant(other):
        return low if low > 0 else None
    return 1 if may_be_flags and {low, high} <= {-1, 0, 1} else None


def _unmasked_intervals(function: Function, masked: set[Value]) -> dict[Value, Interval]:
    """The range that each of the values has where nothing is masked."""
    found: dict[Value, Interval] = {}
    for node in function.body.nodes:
        for value in masked.intersection(node.outputs):
            if (array := tensors.float_array(value)) is not None:
                rest = array[np.abs(array) < _LEAST_MASK]
                found[value] = float(rest.min(initial=0)), float(rest.max(initial=0))
            else:
                ends = result_interval(node, lambda each: found.get(each) or ends_of(each))
                found[value] = ends or (-math.inf, math.inf)
    return found


def _margin(end: Node, dtype: str) -> float:
    """Return how far below the scores a mask must lie for this softmax or maximum.

    At that distance, all masked entries together weigh less than half a step.
    """
    if end.op in _MAXIMA:
        return 0
    length = (end.output.type.shape or (None,))[-1] or _LONGEST_OPEN_ROW
    return math.log(2 * length * 2 ** np.iinfo(dtype).bits) / float(end.attrs.get("beta") or 1)


def _floor_for(
    reader: Node, margins: dict[Node, float], floors: dict[Value, float]
) -> float | None:
    if reader.op in _MOVING and all(each in floors for each in reader.outputs):
        return max(floors[each] for each in reader.outputs)
    return margins.get(reader)


def _limit(constant: Value, depth: float, uses: Uses, rewriter: Rewriter) -> None:
    """Replace the constant's huge elements with `depth`, keeping their signs.

    Flags that calibration saw in one state only are given the range for both states.
    """
    values = np.asarray(tensors.float_array(constant))
    limited = np.where(np.abs(values) < _LEAST_MASK, values, np.sign(values) * depth)
    new = tensors.constant_like(constant.node.name, constant, limited)
    rewriter.before(constant.node).nodes.append(new.node)
    rewriter.substitute(constant.node, [new], [])
    for product in (each for each in uses.readers(constant) if each.op == "tfl.mul"):
        flags = product.inputs[product.inputs[0] is constant]
        if ends_of(flags) == (0, 0):
            set_range(flags, -1, 1)
            set_range(product.output, -depth, depth)
