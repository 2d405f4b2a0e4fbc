"""Turning TensorLists into dense tensors whose first axis counts the items.

A list is reserved before the shape of its items is known. So a dimension that is open starts at 1,
and each write broadcasts the tensor to the item's size, which changes it only the first time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_tagged_lstm
from prelite_passes.analysis.list_groups import CREATORS, READERS, WRITERS, ListGroup, list_groups
from prelite_passes.ir import Builder, DType, Module, Node, Rewriter, Type, Value, walk
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import REGION_CONTROL_FLOW
from prelite_passes.ir.traversal import operands
from prelite_passes.ir.types import INT32, VARIANT
from prelite_passes.ops.facts import Dim, shape_of
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.outline import outline_regions
from prelite_passes.rewrite.retype import restate_results, restate_shapes
from prelite_passes.rewrite.unshare import unshare_functions

_SUPPORTED = (*CREATORS, *WRITERS, *READERS, "TensorListLength")


@dataclass(frozen=True)
class LowerTensorLists(Pass):
    """Turn TensorLists into dense tensors, so that loops convert with open shapes.

    The shape of the items is taken from what is written. A list stays, with a remark, if it leaves
    the module, holds strings or items of several shapes, or meets an op other than reserve,
    from-tensor, get, set, push, gather, stack and length.
    """

    name = "lower-tensor-lists"

    def run(self, module: Module, context: Context) -> None:
        if _has_lists_in_regions(module):
            outline_regions(module)
        unshare_functions(module)
        analysis = Analysis(module, context)
        rewriters = {function: Rewriter(module, function) for function in analysis.functions}
        for group in list_groups(analysis):
            created = [(function, node) for function, node in group.nodes if node.op in CREATORS]
            if not created or is_tagged_lstm(created[0][0]):
                continue
            dtype, dims = group.item_dtype(), group.item_dims(analysis)
            if len(created) == len(group.nodes) and not group.escapes and dtype is None:
                dtype, dims = INT32, ()  # Nothing reads or writes it, so any tensor will do.
            reason = _obstacle(group, analysis, dtype, dims)
            if reason or dtype is None or dims is None:
                function, node = created[0]
                context.remarks.remark(f"this TensorList stays: {reason}", function.where(node))
                continue
            lowering = _Lowering(analysis, dtype, dims, _common_length(group, analysis))
            lowering.retype(group)
            for function, node in group.nodes:
                rewriter = rewriters[function]
                rewriter.replace(node, [lowering.lower(node, rewriter.before(node))])
            context.remarks.count("tensor lists lowered")
        for function, rewriter in rewriters.items():
            rewriter.apply()
            restate_results(function)


def _has_lists_in_regions(module: Module) -> bool:
    nodes = (node for function in module.all_functions() for node in walk(function))
    return any(
        value.type.dtype == VARIANT
        for node in nodes
        if node.op in REGION_CONTROL_FLOW
        for value in operands(node)
    )


def _obstacle(
    group: ListGroup, analysis: Analysis, dtype: DType | None, dims: Sequence[Dim] | None
) -> str | None:
    ops = {node.op for _, node in group.nodes}
    if others := ops.difference(_SUPPORTED):
        return f"{min(others)} uses it"
    if group.escapes:
        return "it is an input or an output, or passes through a function that must keep its types"
    if dtype is None or dtype.numpy is None or dtype.numpy.kind == "O":
        return f"its items are of type {dtype or 'unknown'}"
    if dims is None:
        return "the rank of its items is unknown or varies"
    # Stacking fails in TensorFlow unless all items have one shape; nothing else promises that.
    if ops & set(WRITERS) and "TensorListStack" not in ops and not _is_uniform(group, analysis):
        return "its items may differ in shape"
    return None


def _is_uniform(group: ListGroup, analysis: Analysis) -> bool:
    written = {
        items.dims for _, v in group.values if (items := analysis[v].items) and items.written
    }
    return len(written) == 1


def _common_length(group: ListGroup, analysis: Analysis) -> int | None:
    lengths = {items.length for _, value in group.values if (items := analysis[value].items)}
    length = lengths.pop()
    return length if isinstance(length, int) and not lengths else None


class _Lowering:
    def __init__(
        self, analysis: Analysis, dtype: DType, dims: Sequence[Dim], length: int | None
    ) -> None:
        self._analysis = analysis
        self._dtype = dtype
        self._item = shape_of(tuple(dims)) or ()
        self._length = length
        self._shape = (length, *self._item)

    def retype(self, group: ListGroup) -> None:
        for _, value in group.values:
            value.type = Type(self._dtype, self._shape)
            if value.node.op == ARGUMENT:
                value.node.attrs = value.node.attrs.without("_handle_dtypes", "_handle_shapes")
        for node in group.carriers:
            _restate(node, self._analysis)

    def lower(self, node: Node, builder: Builder) -> Value:
        inputs = node.inputs
        match node.op:
            case "TensorListFromTensor" | "TensorListStack":
                return inputs[0]
            case "TensorListReserve":
                return self._zeros(builder, inputs[1] if self._length is None else self._length)
            case "EmptyTensorList":
                return self._zeros(builder, 0)
            case "TensorListLength":
                return builder.value(builder.size(inputs[0], 0, self._shape))
            case "TensorListGetItem" | "TensorListGather":
                shape = self._analysis[node.output].shape
                return builder.op("GatherV2", inputs[0], inputs[1], 0, shape=shape)
            case "TensorListPushBack":
                widened, row = self._widened(builder, inputs[0], inputs[1])
                return builder.op("ConcatV2", widened, row, 0, shape=self._shape)
        return self._set_item(builder, node)

    def _zeros(self, builder: Builder, length: Value | int) -> Value:
        sizes = [length, *(1 if size is None else size for size in self._item)]
        return builder.fill(sizes, np.zeros((), self._dtype.numpy))

    def _widened(self, builder: Builder, dense: Value, item: Value) -> tuple[Value, Value]:
        """The dense tensor at the item's size, and the item as one row of it."""
        row = builder.op("ExpandDims", item, 0, shape=(1, *self._item))
        if None in self._item:
            sizes = [builder.size(item, axis, self._item) for axis in range(len(self._item))]
            shape = builder.vector([builder.size(dense, 0, self._shape), *sizes])
            dense = builder.op("BroadcastTo", dense, shape, shape=self._shape)
        return dense, row

    def _set_item(self, builder: Builder, node: Node) -> Value:
        index = node.inputs[1]
        dense, row = self._widened(builder, node.inputs[0], node.inputs[2])
        if node.attrs.get("resize_if_index_out_of_bounds"):
            length = builder.size(dense, 0, self._shape)
            short = builder.op("Sub", builder.op("AddV2", index, 1), length, to=INT32)
            amounts: list[Value | int] = [0] * (2 * len(self._shape))
            amounts[1] = builder.op("Maximum", short, 0)
            paddings = builder.op("Reshape", builder.vector(amounts), [-1, 2])
            dense = builder.op("Pad", dense, paddings, shape=self._shape)
        start = builder.vector([index, *[0] * len(self._item)])
        return builder.op("XlaDynamicUpdateSlice", dense, row, start, shape=self._shape)


def _restate(node: Node, analysis: Analysis) -> None:
    """Update a node that hands a list on."""
    for value in node.outputs:
        if value.type.shape is None:
            value.type = value.type.with_shape(analysis[value].shape)
    node.attrs = node.attrs.without("T", "Tin", "Tout")
    restate_shapes(node)
