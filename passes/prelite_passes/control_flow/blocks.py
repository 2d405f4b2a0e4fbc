"""Filling a long list in blocks, since LiteRT copies every changed loop value on each iteration."""

import math
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.counters import counter_stride, integer_of
from prelite_passes.analysis.flow import invocations, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_tagged_lstm
from prelite_passes.control_flow.loop_edits import Loop
from prelite_passes.ir import (
    Builder,
    DType,
    Function,
    FunctionRef,
    Module,
    Node,
    Rewriter,
    Type,
    Uses,
    Value,
    build_function,
)
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.opcodes import WHILES
from prelite_passes.ir.types import BOOL, INT32, VARIANT
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.unshare import unshare_functions

LONGEST_UNBLOCKED = 64
OPEN_BLOCK_LENGTH = 64
_BLOCK_COUNTS = (8, 10, 9, 7, 6, 12, 11, 5, 13, 4)
_GROWING_BLOCK_LENGTH = 16
_MOST_ITEM_AXES = 4
_LARGE_ITEM = 1024
"""Elements for each row of a batch, from which a short sequence must not pay for a whole block."""
_GROWS = "resize_if_index_out_of_bounds"
_LIST = Type(VARIANT, ())


def block_length(steps: int) -> int:
    """One that makes a few whole blocks, or else about twice the square root."""
    if count := next((count for count in _BLOCK_COUNTS if steps % count == 0), None):
        return steps // count
    return 2 * math.isqrt(steps)


@dataclass(frozen=True)
class BlockLoops(Pass):
    """Make a loop that writes one item of a list in each iteration fill it in blocks.

    An inner loop takes a block of steps, and an outer one stores the blocks, so that long sequences
    take linear time in LiteRT. The loop may stop early and count either way, but must not read the
    list. Follow it with lower-tensor-lists.
    """

    name = "block-loops"

    def run(self, module: Module, context: Context) -> None:
        if not any(n.op in WHILES for each in module.all_functions() for n in each.body.nodes):
            return
        unshare_functions(module)
        analysis = analyze(module, context)
        for function in analysis.functions:
            nodes = set(live_nodes(module, function)) - module.anchors
            loops = [node for node in function.body.nodes if node.op in WHILES and node in nodes]
            if not loops or is_tagged_lstm(function):
                continue
            uses = Uses(function)
            found = [(loop, _sequences(loop, uses, analysis)) for loop in loops]
            with Rewriter(module, function) as rewriter:
                for loop, sequences in found:
                    if any(each.is_long for each in sequences):
                        _block(Loop(module, loop), sequences, rewriter)
                        context.remarks.count("loops blocked")


@dataclass(frozen=True)
class _Sequence:
    """A list of which each iteration writes the next item, and which is then only stacked."""

    position: int
    write: Node
    creator: Node
    stacks: list[Node]
    item: Type
    reserved: int | None
    counter: int | None
    """The position of the loop value that says where to write; None if it counts from 0 up."""
    stride: int
    grows: bool

    @property
    def is_long(self) -> bool:
        return self.grows or self.reserved is None or self.reserved > LONGEST_UNBLOCKED

    def length(self) -> Value | int:
        """Of the list as it is created."""
        return self.creator.inputs[1] if self.reserved is None else self.reserved


def _sequences(loop: Node, uses: Uses, analysis: Analysis) -> list[_Sequence]:
    inner = [each.function for each in invocations(analysis.module, loop) or ()]
    if not inner or any(each.name not in analysis.owned for each in inner):
        return []
    body, condition = inner
    if analysis.effects.of_function(condition):  # It will run once more for each block.
        return []
    if condition.body.results[0].type.dtype != BOOL:
        return []
    inside, tested = Uses(body), Uses(condition)
    found = []
    for position, (before, after) in enumerate(zip(body.arguments, body.body.results, strict=True)):
        write, output = after.node, loop.outputs[position]
        stacks = uses.readers(output)
        if (
            write.op in ("TensorListSetItem", "TensorListPushBack")
            and inside.readers(before) == [write]
            and not (inside.readers(after) or inside.is_returned(before))
            and body.body.results.count(after) == 1
            and not (tested.is_used(condition.arguments[position]) or uses.is_returned(output))
            and {node.op for node in stacks} == {"TensorListStack"}
            and (sequence := _sequence(loop, body, position, stacks, analysis))
        ):
            found.append(sequence)
    return found


def _sequence(
    loop: Node, body: Function, position: int, stacks: list[Node], analysis: Analysis
) -> _Sequence | None:
    write, creator = body.body.results[position].node, loop.inputs[position].node
    dtype, shape = write.inputs[-1].type.dtype, analysis[write.inputs[-1]].shape
    is_number = isinstance(dtype, DType) and dtype.numpy and dtype.numpy.kind in "biuf"
    if not is_number or shape is None or len(shape) > _MOST_ITEM_AXES:
        return None
    item = Type(dtype, shape)
    if write.op == "TensorListPushBack":
        pushed = _Sequence(position, write, creator, stacks, item, 0, None, 1, grows=True)
        return pushed if creator.op == "EmptyTensorList" else None
    if write.inputs[1] not in body.arguments or write.inputs[1].type.dtype != INT32:
        return None
    counter = body.arguments.index(write.inputs[1])
    stride = counter_stride(write.inputs[1], body.body.results[counter], analysis)
    is_plain = creator.op == "TensorListReserve" and stride == 1
    is_plain &= integer_of(loop.inputs[counter], analysis) == 0
    grows = bool(write.attrs.get(_GROWS))
    while creator.op == "TensorListSetItem" and not creator.attrs.get(_GROWS):
        creator = creator.inputs[0].node
    if creator.op != "TensorListReserve" or stride not in (1, -1):
        return None
    if grows and not is_plain:
        return None
    reserved = analysis[creator.inputs[1]].scalar()
    known = reserved if isinstance(reserved, int) else None
    at = None if is_plain else counter
    return _Sequence(position, write, creator, stacks, item, known, at, stride, grows)


def _block(loop: Loop, sequences: list[_Sequence], rewriter: Rewriter) -> None:
    """The node becomes the outer loop, and its functions the inner one's."""
    module, node, b = loop.module, loop.node, rewriter.before(loop.node)
    length = _chosen_length(b, next(each for each in sequences if each.is_long))
    entries = list(node.inputs)
    steps_at = loop.carry(b.value(0))
    blocks_at = loop.carry(b.value(0))
    length_at = loop.carry(b.value(length))
    outer_condition = clone_function(loop.condition, module.functions.fresh_name("blocks_cond"))
    module.functions.add(outer_condition)

    with loop.in_body() as inner:
        step = loop.body.arguments[steps_at]
        loop.body.body.results[steps_at] = inner.op("AddV2", step, 1, shape=())
    for each in sequences:
        write = each.write
        write.op, write.inputs = "TensorListSetItem", [write.inputs[0], step, write.inputs[-1]]
        write.attrs = write.attrs.without(_GROWS)
    with loop.in_condition() as inner:
        results, arguments = loop.condition.body.results, loop.condition.arguments
        has_room = inner.less(arguments[steps_at], arguments[length_at])
        results[0] = inner.op("LogicalAnd", results[0], has_room, shape=())

    def store_block(inner: Builder, arguments: list[Value]) -> list[Value]:
        operands = list(arguments)
        size = arguments[length_at] if isinstance(length, Value) else length
        operands[steps_at] = inner.value(0)
        for each in sequences:
            operands[each.position] = _reserve(inner, each.item, size)
        filling = inner.node(node.op, operands, [v.type for v in node.outputs], **node.attrs)
        results = [
            own if loop.is_invariant(position) else value
            for position, (own, value) in enumerate(zip(arguments, filling.outputs, strict=True))
        ]
        index = arguments[blocks_at]
        results[blocks_at] = inner.op("AddV2", index, 1, shape=())
        for each in sequences:
            block = _stack(inner, results[each.position], each.item, size)
            operands = [arguments[each.position], index, block]
            results[each.position] = inner.node(
                "TensorListSetItem", operands, [_LIST], resize_if_index_out_of_bounds=each.grows
            ).output
        results[steps_at] = inner.op("AddV2", arguments[steps_at], results[steps_at], shape=())
        return results

    types = [value.type for value in loop.body.arguments]
    outer_body = build_function(module, "blocks_body", types, store_block, types)
    outer_body.body.control_results = [n for n in outer_body.body.nodes if n.op == "While"]
    node.attrs["cond"] = FunctionRef(outer_condition.name)
    node.attrs["body"] = FunctionRef(outer_body.name)
    for each in sequences:
        block = _rows_of(each.item, length)
        count = _ceil_divide(b, each.length(), length)
        node.inputs[each.position] = _reserve(b, block, count)
        for stack in each.stacks:
            after = rewriter.before(stack)
            blocks = _stack(
                after, node.outputs[each.position], block, None if each.grows else count
            )
            items = _in_place(after, each, _joined(after, blocks), entries, node.outputs[steps_at])
            rewriter.replace(stack, [items])


def _chosen_length(b: Builder, sequence: _Sequence) -> Value | int:
    if sequence.grows:
        return _GROWING_BLOCK_LENGTH
    if isinstance(length := sequence.length(), int):
        return block_length(length)
    if math.prod(size or _LARGE_ITEM for size in (sequence.item.shape or ())[1:]) < _LARGE_ITEM:
        return OPEN_BLOCK_LENGTH
    return b.op("Maximum", b.op("Minimum", length, OPEN_BLOCK_LENGTH), 1, shape=())


def _ceil_divide(b: Builder, total: Value | int, part: Value | int) -> Value | int:
    if isinstance(total, int) and isinstance(part, int):
        return math.ceil(total / part)
    return b.op("FloorDiv", b.op("Sub", b.op("AddV2", total, part), 1), part, shape=())


def _rows_of(item: Type, count: Value | int | None) -> Type:
    return item.with_shape((count if isinstance(count, int) else None, *(item.shape or ())))


def _declared(item: Type) -> list[int]:
    return [-1 if size is None else size for size in item.shape or ()]


def _reserve(b: Builder, item: Type, count: Value | int) -> Value:
    operands = _declared(item), count
    return b.node("TensorListReserve", operands, [_LIST], element_dtype=item.dtype).output


def _stack(b: Builder, handle: Value, item: Type, count: Value | int | None) -> Value:
    return b.node("TensorListStack", [handle, _declared(item)], [_rows_of(item, count)]).output


def _joined(b: Builder, blocks: Value) -> Value:
    """The items in the order in which they were written, and zeros up to the last block's end."""
    shape = blocks.type.shape or ()
    count, length, *item = (b.size(blocks, axis, shape) for axis in range(len(shape)))
    is_known = isinstance(count, int) and isinstance(length, int)
    total = math.prod(size or 0 for size in shape[:2]) if is_known else b.op("Mul", count, length)
    known = total if isinstance(total, int) else None
    return b.op("Reshape", blocks, b.vector([total, *item]), shape=(known, *shape[2:]))


def _in_place(
    b: Builder, sequence: _Sequence, written: Value, entries: list[Value], steps: Value
) -> Value:
    """What stacking the original list gives. `entries` are the loop's original operands."""
    item, length = sequence.item, sequence.length()
    axes = len(item.shape or ())
    length = b.op("Maximum", length, steps, shape=()) if sequence.grows else length
    shape = _rows_of(item, length).shape
    if sequence.counter is None:
        return b.op(
            "Slice", written, [0] * (1 + axes), b.vector([length, *[-1] * axes]), shape=shape
        )
    offsets = b.op("Sub", b.op("Range", 0, length, 1), entries[sequence.counter])
    turns = b.op("Mul", offsets, sequence.stride)
    last = b.op("Minimum", b.op("Sub", steps, 1), turns)
    turn = b.op("Maximum", last, 0)
    is_written = b.op("LogicalAnd", b.op("Equal", turn, turns, to=BOOL), b.less(0, steps))
    first = entries[sequence.position]
    assert isinstance(item.dtype, DType)
    earlier = (
        np.zeros((), item.dtype.numpy)
        if first.node is sequence.creator
        else _stack(b, first, item, length)
    )
    chosen = b.op("Reshape", is_written, [-1, *[1] * axes])
    rows = b.op("GatherV2", written, turn, 0)
    return b.op("SelectV2", chosen, rows, earlier, to=item.dtype, shape=shape)
