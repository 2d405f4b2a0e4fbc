"""This module rewrites a concatenation of a signal with zeros as a Pad, which can stream."""

import numpy as np

from prelite_passes.ir import Module, Node, Rewriter
from prelite_passes.rewrite.builder import Builder
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes


def restore_paddings(module: Module, sizes: Sizes) -> bool:
    """Rewrite each such concatenation, and return whether there was any."""
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for node in (each for each in module.graph.body.nodes if each.op == "ConcatV2"):
            kept = [at for at, value in enumerate(node.inputs[:-1]) if not sizes.is_zero(value)]
            if len(kept) == 1 and (amounts := _amounts(node, kept[0], sizes)) is not None:
                b = Builder.before(node, rewriter, sizes.general_facts)
                rewriter.replace(node, [b.op("Pad", node.inputs[kept[0]], amounts).value])
                found = True
    return found


def _amounts(node: Node, kept: int, sizes: Sizes) -> np.ndarray | None:
    """Return the Pad's amounts around operand `kept`, or None if they are not fixed."""
    try:
        rank = sizes.rank(node.output)
        (axis,) = sizes.axes(node.inputs[-1], rank)
    except NotStreamableError:
        return None
    lengths = [(sizes.facts[value].shape or [None] * rank)[axis] for value in node.inputs[:-1]]
    sides = lengths[:kept], lengths[kept + 1 :]
    if rank < 2 or any(None in side for side in sides):
        return None
    amounts = np.zeros((rank, 2), np.int32)
    amounts[axis] = [sum(filter(None, side)) for side in sides]
    return amounts
