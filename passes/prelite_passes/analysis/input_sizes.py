"""The sizes that a graph is made for, where its inputs leave them open."""

from dataclasses import dataclass

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Function, Node, Value
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ops.domains import Window, window
from prelite_passes.ops.tfl import tensorflow_op

_MEASURES = ("Shape", "ShapeN", "Size", "Rank")


@dataclass(frozen=True)
class Extent:
    """Of an input's open dimensions, the batch aside."""

    least: int = 1
    """With less, some window never lies wholly on the input."""
    multiple: int = 1
    """The product of the strides."""
    most: int | None = None
    """The rows of a table of positions."""


@dataclass(frozen=True)
class _Path:
    """From the input to a value, in the input's steps."""

    stride: int = 1
    lost: int = 0
    least: int = 1

    def through(self, each: Window) -> "_Path":
        reach = self.lost + self.stride * each.size
        lost = reach - self.stride if each.shrinks else self.lost
        return _Path(self.stride * each.stride, lost, max(self.least, reach))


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
            paths.update(dict.fromkeys(node.outputs, path))
    least = max(path.least for path in paths.values())
    return Extent(least, max(path.stride for path in paths.values()), min(tables, default=None))


def _window(node: Node, analysis: Analysis) -> Window | None:
    shapes = [analysis[each].shape for each in node.inputs]
    if node.op == "RFFT" and isinstance(length := analysis[node.inputs[1]].scalar(), int):
        # Frames of a signal. Their step is not in the op, and half a frame is the usual one.
        return Window(length, max(1, length // 2), shrinks=True)
    is_dilation = tensorflow_op(node) == "SpaceToBatchND"
    if is_dilation and (block := analysis[node.inputs[1]].array) is not None:
        return Window(3 * int(block.max(initial=1)), 1, shrinks=False)
    return window(node, shapes)


def _table_rows(node: Node, analysis: Analysis) -> int | None:
    """For a node that picks from stored values by the input's size alone."""
    if (op := tensorflow_op(node)) not in ("GatherV2", "ResourceGather", "StridedSlice", "Slice"):
        return None
    table, picked = analysis[node.inputs[0]], analysis[node.output].shape
    sizes = (table.target or table).sizes
    if not sizes or not picked or None not in picked or len(sizes) < 2:
        return None
    return sizes[picked.index(None) if "Slice" in op and len(picked) == len(sizes) else 0]
