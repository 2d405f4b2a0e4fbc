"""The sizes that a graph is made for, where its inputs leave them open."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from prelite_passes.analysis.flow import Readers, Use
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Shape, Value
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.domains import Window, needed_shape, sliced_axes, window
from prelite_passes.ops.facts import Dim, Symbol, as_dims, shape_of
from prelite_passes.ops.families import BROADCASTING, UNARY
from prelite_passes.ops.tfl import tensorflow_op

_MEASURES = ("Shape", "ShapeN", "Size", "Rank")
_UNKNOWN_LENGTH = 1 << 30
"""A shortest length so large that it keeps an input from being shortened at all."""
_KEEP_SHAPE = ("BiasAdd", "Softmax", "LRN", "tfl.quantize", "tfl.dequantize")


@dataclass(frozen=True)
class Extent:
    """The sizes that suit an input's open dimensions, other than the batch."""

    least: int = 1
    """Below this size, some window never lies wholly on the input."""
    multiple: int = 1
    """The product of the strides."""
    most: int | None = None
    """The number of rows in a table of positions, if one limits the size."""
    shortest: int = 1
    """Below this size, some window or slice gives an empty result."""


@dataclass(frozen=True)
class _Path:
    """What the ops between the input and a value do to the length, in the input's steps."""

    stride: int = 1
    lost: int = 0
    least: int = 1
    shortest: int = 1
    net_loss: int = 0
    """The steps that are `lost`, less the padding that other ops have added."""
    dilation: int = 1
    """The dilation that applies between a SpaceToBatchND and its BatchToSpaceND."""

    def through(self, each: Window) -> "_Path":
        reach = self.lost + self.stride * each.size
        path = replace(self, stride=self.stride * each.stride, least=max(self.least, reach))
        if not each.shrinks:
            return path
        net_loss = self.net_loss + self.stride * self.dilation * (each.size - 1)
        shortest = max(self.shortest, net_loss + self.stride)
        return replace(path, lost=reach - self.stride, shortest=shortest, net_loss=net_loss)

    def around(self, node: Node, analysis: Analysis) -> "_Path":
        """Account for an op that pads, dilates or frames the steps for a window."""
        op = tensorflow_op(node)
        if op in ("Pad", "PadV2"):
            return replace(self, net_loss=self.net_loss - self.stride * _padding(node, analysis))
        if op == "SpaceToBatchND" and (block := analysis[node.inputs[1]].array) is not None:
            return replace(self, dilation=int(block.max(initial=1)))
        if op == "BatchToSpaceND":
            return replace(self, dilation=1)
        indices = analysis[node.inputs[1]].shape if op == "GatherV2" else None
        is_framing = indices and len(indices) > 1 and None in indices
        return replace(self, shortest=_UNKNOWN_LENGTH) if is_framing or "Patches" in op else self


def extent_of(function: Function, value: Value, analysis: Analysis) -> Extent:
    paths, measured, tables = {value: _Path()}, set[Value](), list[int]()
    for node in in_execution_order(function.body):
        incoming = [paths[each] for each in node.inputs if each in paths]
        if (incoming and tensorflow_op(node) in _MEASURES) or (
            not incoming and measured & {*node.inputs}
        ):
            measured.update(node.outputs)
            tables += filter(None, [_table_rows(node, analysis)])
        elif incoming:
            path = _Path(*map(max, zip(*(vars(each).values() for each in incoming), strict=True)))
            is_open = None in (analysis[node.inputs[0]].shape or (None, None))[1:]
            if is_open and (each := _window(node, analysis)):
                path = path.through(each)
            if is_open and node.inputs[0] in paths:
                path = path.around(node, analysis)
            paths.update(dict.fromkeys(node.outputs, path))
    least, multiple, shortest = (
        max(getattr(path, name) for path in paths.values())
        for name in ("least", "stride", "shortest")
    )
    return Extent(least, multiple, min(tables, default=None), shortest)


def _padding(node: Node, analysis: Analysis) -> int:
    """The number of steps that are added to the open axis that gains least, the batch aside."""
    amounts, shape = analysis[node.inputs[1]].array, analysis[node.inputs[0]].shape
    if amounts is None or shape is None:
        return 0
    pairs = zip(shape[1:], amounts[1:], strict=False)
    return min((int(pair.sum()) for size, pair in pairs if size is None), default=0)


def _steps_cut(node: Node, analysis: Analysis) -> int:
    """The most steps that a StridedSlice with constant bounds takes off an open axis."""
    shape = analysis[node.inputs[0]].shape or ()
    begins, ends = (analysis[each].listed() or [] for each in node.inputs[1:3])
    cuts = [0]
    for entry, axis in enumerate(sliced_axes(node, min(len(begins), len(ends)), len(shape))):
        if axis and shape[axis] is None:
            begin, end = (
                bound if isinstance(bound, int) and not node.attrs.get(mask, 0) >> entry & 1 else 0
                for bound, mask in ((begins[entry], "begin_mask"), (ends[entry], "end_mask"))
            )
            is_index = node.attrs.get("shrink_axis_mask", 0) >> entry & 1
            cuts.append(max(begin, -begin - 1) if is_index else max(begin, 0) + max(-end, 0))
    return max(cuts)


def _window(node: Node, analysis: Analysis) -> Window | None:
    shapes = [analysis[each].shape for each in node.inputs]
    if node.op == "RFFT" and isinstance(length := analysis[node.inputs[1]].scalar(), int):
        # The operand holds frames of a signal. Their step is not in the op, and half a frame is the
        # usual one.
        return Window(length, max(1, length // 2), shrinks=True)
    is_dilation = tensorflow_op(node) == "SpaceToBatchND"
    if is_dilation and (block := analysis[node.inputs[1]].array) is not None:
        return Window(3 * int(block.max(initial=1)), 1, shrinks=False)
    if tensorflow_op(node) == "StridedSlice" and (cut := _steps_cut(node, analysis)):
        return Window(1 + cut, 1, shrinks=True)
    return window(node, shapes)


def _table_rows(node: Node, analysis: Analysis) -> int | None:
    """Return the rows of a stored table, if the node picks from it by the input's size alone."""
    if (op := tensorflow_op(node)) not in ("GatherV2", "ResourceGather", "StridedSlice", "Slice"):
        return None
    table, picked = analysis[node.inputs[0]], analysis[node.output].shape
    sizes = (table.target or table).sizes
    if not sizes or not picked or None not in picked or len(sizes) < 2:
        return None
    return sizes[picked.index(None) if "Slice" in op and len(picked) == len(sizes) else 0]


def shape_needed(function: Function, value: Value, analysis: Analysis, readers: Readers) -> Shape:
    """The rank and the sizes that the input's readers require, or None if they take any.

    The search's state lists the axes that ExpandDims has added on the way.
    """

    def step(use: Use, added: tuple[int, ...]) -> Iterator[tuple[Value, tuple[int, ...]]]:
        node, op = use.node, tensorflow_op(use.node)
        others = [analysis[each].shape for each in node.inputs if each is not use.value]
        if op == "ExpandDims" and isinstance(axis := analysis[node.inputs[1]].scalar(), int):
            yield node.output, (*added, axis)
        elif op in BROADCASTING and all(each is None or len(each) < 2 for each in others):
            yield node.output, added
        elif use.position == 0 and (op in _KEEP_SHAPE or op in UNARY or op in IDENTITIES):
            yield node.outputs[0], added
        elif use.position == 0 and ("Pool" in op or op.startswith("Resize")):
            yield node.outputs[0], added  # These keep the channels, which a later op may fix.

    best: Shape = None
    for use, added in readers.follow(function, value, tuple[int, ...](), step):
        shape = needed_shape(use.node, use.position, [analysis[each] for each in use.node.inputs])
        if shape is None and value.type.shape is None and not added:
            shape = _before_reshape(use, analysis)
        for axis in reversed(added):
            fits = shape and -len(shape) <= axis < len(shape)
            shape = (*shape[:axis], *shape[axis:][1:]) if shape and fits else None
        if shape is not None and (best is None or (len(best) == len(shape) and not any(best))):
            best = shape
    return best


def _before_reshape(use: Use, analysis: Analysis) -> Shape:
    if (tensorflow_op(use.node), use.position) != ("Reshape", 0):
        return None
    target = analysis[use.node.inputs[1]].listed() or []
    if len(target) > 1 and not all(isinstance(each, int) for each in target):
        return shape_of(as_dims(target))  # The other sizes are usually the operand's own.
    sizes = [each for each in target if isinstance(each, int) and each > 0]
    if math.prod(sizes) == 1:
        return None
    return tuple(sizes) if len(sizes) == len(target) else (None, math.prod(sizes))


def broadcast_axes(
    function: Function, inputs: Mapping[str, Value], analysis: Analysis
) -> dict[str, tuple[int, ...]]:
    """For each input, the open axes that some op broadcasts against those of another input."""
    origins: defaultdict[Dim, set[tuple[str, int]]] = defaultdict(set)
    for name, value in inputs.items():
        for axis, dim in enumerate(analysis[value].dims or ()):
            if isinstance(dim, Symbol):
                origins[dim].add((name, axis))
    found = set[tuple[str, int]]()
    has_several = len({name for each in origins.values() for name, _ in each}) > 1
    for node in in_execution_order(function.body) if has_several else ():
        op, operands = tensorflow_op(node), [analysis[each].dims or () for each in node.inputs]
        is_product = op.startswith("BatchMatMul")
        for axis in range(-max(map(len, operands), default=0), -2 * is_product):
            meeting = [origins[dims[axis]] for dims in operands if len(dims) >= -axis]
            together = set[tuple[str, int]]().union(*meeting)
            is_mixed = any(each and each != together for each in meeting)
            if (op in BROADCASTING or is_product) and is_mixed and len(dict(together)) > 1:
                found |= together
            for dims in (analysis[each].dims or () for each in node.outputs):
                if len(dims) >= -axis and isinstance(dims[axis], Symbol):
                    origins[dims[axis]] = origins[dims[axis]] or together
    return {name: tuple(sorted(a for n, a in found if n == name)) for name in inputs}
