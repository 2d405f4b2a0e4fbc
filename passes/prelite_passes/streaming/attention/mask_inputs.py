"""This module drops the inputs that only mark padding for attention, since a stream has none."""

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Module, Rewriter, Uses, Value
from prelite_passes.ops import evaluation
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.attention.bounds import Bounds
from prelite_passes.streaming.attention.causality import DIAGONAL, MaskAnalysis
from prelite_passes.streaming.attention.subgraph import SOFTMAXES, View, collect
from prelite_passes.streaming.axis_links import POINTWISE
from prelite_passes.streaming.dependence import NotStreamableError, Pairs, PerStep
from prelite_passes.streaming.time_analysis import TimeAnalysis

_COUNTS = ("Cumsum", "All", "Any")
_MOVES = {*evaluation.MOVEMENTS, *_COUNTS} - {"GatherV2"}
_CONJUNCTIONS = ("LogicalAnd", "Mul", "Minimum", "SelectV2")


def mask_inputs(module: Module, time: TimeAnalysis) -> list[Value]:
    """Return the streamed inputs in which 0 hides a key, and which serve no other purpose."""
    candidates = (v for v, axis in time.axes.items() if axis == 1 and len(v.type.shape or ()) == 2)
    derived = {value: _derived(module, time, value) for value in candidates}
    return [value for value, own in derived.items() if own and _hides_keys(time, value, own)]


def replace_with_ones(module: Module, mask: Value, like: Value, analysis: Analysis) -> None:
    """Remove an input. `like` is another one, with the same batch and time axes."""
    with Rewriter(module, module.graph) as rewriter:
        b = Builder.before(mask.node, rewriter, analysis)
        dtype = b.wrap(mask).dtype
        ones = b.full(b.wrap(like).sizes[:2], np.ones((), dtype.numpy), dtype)
        module.anchors.discard(mask.node)
        module.feeds.remove(mask)
        rewriter.substitute(mask.node, [ones.value], [])
    for signature in module.signatures.values():
        signature.inputs = {key: v for key, v in signature.inputs.items() if v is not mask}


def _derived(module: Module, time: TimeAnalysis, mask: Value) -> set[Value] | None:
    """Return the values that follow from the input alone, or None if it is used as data.

    They may meet the signal in attention's scores, and a count of them may have any use, such as
    looking up positions.
    """
    uses, dependences = Uses(module.graph), time.dependences
    derived, counts, pending = {mask}, set[Value](), [mask]
    while pending:
        value = pending.pop()
        for node in uses.readers(value):
            timed = [each for each in node.inputs if each in dependences]
            is_simple = node.op in POINTWISE or node.op in _MOVES
            if node.op == "Shape" or (value in counts and not is_simple):
                continue
            if not is_simple:
                return None
            if not derived.issuperset(timed):
                continue  # This is looked at again if the other operands turn out to be derived.
            if len({*timed} - counts) > 1 and node.op not in _CONJUNCTIONS:
                return None
            if node.op in _COUNTS or not counts.isdisjoint(timed):
                counts.update(node.outputs)
            pending += [each for each in node.outputs if each not in derived]
            derived.update(node.outputs)
    ends = (v for x in derived - counts for node in uses.readers(x) for v in node.outputs)
    others = [dependences.get(v) for v in ends if v not in derived]
    is_returned = any(derived & {*each.outputs.values()} for each in module.signatures.values())
    is_mask = not any(isinstance(each, PerStep) for each in others)
    return derived if is_mask and not is_returned else None


def _hides_keys(time: TimeAnalysis, mask: Value, derived: set[Value]) -> bool:
    """Return whether attention hides a key if the input is 0, and not if it is 1."""
    for value, dependence in time.dependences.items():
        if value.node.op not in (*SOFTMAXES, "Exp") or not isinstance(dependence, Pairs):
            continue
        scores = View(value.node.inputs[0], *dependence.axes)
        try:
            terms = collect(scores, time.sizes, time.dependences, derived - {mask})
        except NotStreamableError:
            continue
        if views := [view for view in terms if view.value is mask]:
            masks = MaskAnalysis(terms, time.sizes)
            assumptions = (dict.fromkeys(views, Bounds.of_constants(n, n)) for n in (0, 1))
            hidden = [masks.at(DIAGONAL, each)[scores].is_masked for each in assumptions]
            return hidden == [True, False]
    return False
