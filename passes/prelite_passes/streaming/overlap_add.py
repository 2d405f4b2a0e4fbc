"""This module rewrites `tf.signal.overlap_and_add` as a sum of shifted segments.

TensorFlow shifts the segments by reshaping a padded tensor into rows that are one frame shorter.
The time analysis cannot follow that reshape, but it can follow a Pad.
"""

import operator
from functools import reduce

from prelite_passes.ir import Module, Node, Rewriter
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.expr import Expr
from prelite_passes.streaming.dependence import NotStreamableError
from prelite_passes.streaming.sizes import Sizes, fixed

_CHAIN_OPS = ("Pad", "Reshape", "Transpose", "Reshape", "StridedSlice", "Reshape", "Sum")


def restore_overlaps(module: Module, sizes: Sizes) -> bool:
    """Rewrite each overlap-add in the graph, and return whether there was any."""
    found = False
    with Rewriter(module, module.graph) as rewriter:
        for chain in filter(None, map(_chain, module.graph.body.nodes)):
            try:
                length, segments, hop = _segments(chain, sizes)
            except NotStreamableError:
                continue
            rank = sizes.rank(frames := chain[0].inputs[0])
            b = Builder.before(chain[-1], rewriter, sizes.general_facts)
            total = _shifted_sum(b, b.wrap(frames), rank, length, segments, hop)
            rewriter.replace(chain[-1], [total.value])
            found = True
    return found


def _chain(last: Node) -> list[Node]:
    """Return the nodes that end in `last` if they have the ops of an overlap-add, or else none."""
    chain = [last]
    while chain[0].op == _CHAIN_OPS[-len(chain)]:
        if len(chain) == len(_CHAIN_OPS):
            return chain
        chain.insert(0, chain[0].inputs[0].node)
    return []


def _segments(chain: list[Node], sizes: Sizes) -> tuple[int, int, int]:
    """Return a frame's length, and its segments' number and length.

    Raise if this is not an overlap-add.
    """
    pad, _, transpose, _, cut, _, total = chain
    shapes = [sizes.shape(pad.inputs[0]), *(sizes.shape(node.output) for node in chain)]
    if len(shapes[0]) < 2 or len(shapes[2]) < 3:
        raise NotStreamableError
    *outer, frames, _ = shapes[0]
    length, segments, hop = fixed([shapes[0][-1], *shapes[2][-2:]], "has a frame")
    rows, rank = frames + segments, len(outer)
    wanted = [
        *((frames, length), (rows, segments * hop), (rows, segments, hop), (segments, rows, hop)),
        *((segments * rows, hop), (segments * (rows - 1), hop), (segments, rows - 1, hop)),
        (rows - 1, hop),
    ]
    key = slice_key(cut, *map(sizes.listed, cut.inputs[1:]))
    if (
        shapes != [(*outer, *each) for each in wanted]
        or any(sizes.listed(pad.inputs[1])[::2])
        or sizes.listed(transpose.inputs[1]) != [*range(rank), rank + 1, rank, rank + 2]
        or key != (..., slice(None, segments * (rows - 1), 1), slice(None, None, 1))
        or sizes.axes(total.inputs[1], rank + 3) != [rank]
    ):
        raise NotStreamableError
    return length, segments, hop


def _shifted_sum(b: Builder, frames: Expr, rank: int, length: int, segments: int, hop: int) -> Expr:
    """Split each frame into segments, delay the nth segment by n frames, and add them up."""

    def padded(value: Expr, in_time: list[int], in_frame: int = 0) -> Expr:
        amounts = [*[[0, 0]] * (rank - 2), in_time, [0, in_frame]]
        return b.op("Pad", value, amounts)

    whole = padded(frames, [0, 0], segments * hop - length)
    parts = b.split(whole, segments, rank - 1)
    shifted = (padded(part, [at, segments - 1 - at]) for at, part in enumerate(parts))
    return reduce(operator.add, shifted)
