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
    DType,
    Function,
    FunctionRef,
    Module,
    Node,
    Rewriter,
    Type,
    Uses,
    Value,
)
from prelite_passes.ir.clone import clone_function
from prelite_passes.ir.opcodes import WHILES
from prelite_passes.ir.types import BOOL, INT32
from prelite_passes.ops.facts import Fact
from prelite_passes.pipeline import Context, Pass
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.rewrite.unshare import unshare_functions

LONGEST_UNBLOCKED = 64
OPEN_BLOCK_LENGTH = 64
_BLOCK_COUNTS = (8, 10, 9, 7, 6, 12, 11, 5, 13, 4)
_GROWING_BLOCK_LENGTH = 16
_MOST_ITEM_AXES = 4
_LARGE_ITEM = 1024
"""The size of a large item, in elements for each row of a batch.

A short sequence of such items must not pay for a whole block.
"""
_GROWS = "resize_if_index_out_of_bounds"


def block_length(steps: int) -> int:
    """Choose a block length that divides `steps` a few times, or else about 2 * sqrt(steps)."""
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
                        _block(Loop(module, loop), sequences, rewriter, analysis)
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

    def length(self, b: Builder) -> Size:
        """Return the length of the list as it is created."""
        return b.wrap(self.creator.inputs[1]) if self.reserved is None else self.reserved


def _sequences(loop: Node, uses: Uses, analysis: Analysis) -> list[_Sequence]:
    inner = [each.function for each in invocations(analysis.module, loop) or ()]
    if not inner or any(each.name not in analysis.owned for each in inner):
        return []
    body, condition = inner
    if analysis.effects.of_function(condition):  # The condition would run once more for each block.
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


def _block(loop: Loop, sequences: list[_Sequence], rewriter: Rewriter, analysis: Analysis) -> None:
    """Split the loop into an outer loop over blocks and an inner loop over their steps.

    The node becomes the outer loop, and its functions become the inner one's.
    """
    module, node, b = loop.module, loop.node, Builder.before(loop.node, rewriter, analysis)
    length = _chosen_length(b, next(each for each in sequences if each.is_long))
    entries = list(node.inputs)
    steps_at, blocks_at, length_at = (loop.carry(b.expr(each).value) for each in (0, 0, length))
    outer_condition = clone_function(loop.condition, module.functions.fresh_name("blocks_cond"))
    module.functions.add(outer_condition)

    with Builder.at_end(loop.body, analysis) as inner:
        step = loop.body.arguments[steps_at]
        loop.body.body.results[steps_at] = (inner.wrap(step) + 1).value
    for each in sequences:
        write = each.write
        write.op, write.inputs = "TensorListSetItem", [write.inputs[0], step, write.inputs[-1]]
        write.attrs = write.attrs.without(_GROWS)
    with Builder.at_end(loop.condition, analysis) as inner:
        results, arguments = loop.condition.body.results, loop.condition.arguments
        has_room = inner.wrap(arguments[steps_at]) < arguments[length_at]
        results[0] = (inner.wrap(results[0]) & has_room).value

    def store_block(inner: Builder, *arguments: Expr) -> list[Expr]:
        operands = list(arguments)
        size = length if isinstance(length, int) else arguments[length_at]
        operands[steps_at] = inner.expr(0)
        for each in sequences:
            operands[each.position] = _reserve(inner, each.item, size)
        filled = inner.unchecked(node.op, operands, [v.type for v in node.outputs], **node.attrs)
        results = [arguments[at] if loop.is_invariant(at) else x for at, x in enumerate(filled)]
        index = arguments[blocks_at]
        results[blocks_at] = index + 1
        for each in sequences:
            block = _stack(inner, results[each.position], each.item, size)
            results[each.position] = inner.op(
                "TensorListSetItem", arguments[each.position], index, block, **{_GROWS: each.grows}
            )
        results[steps_at] = arguments[steps_at] + results[steps_at]
        return results

    types = [value.type for value in loop.body.arguments]
    outer_body = Builder.function(analysis, "blocks_body", types, store_block, types)
    node.attrs["cond"] = FunctionRef(outer_condition.name)
    node.attrs["body"] = FunctionRef(outer_body.name)
    for each in sequences:
        block = _rows_of(each.item, length)
        count = (each.length(b) + length - 1) // length
        node.inputs[each.position] = _reserve(b, block, count).value
        # The list now holds blocks, so what was known of its items no longer holds.
        analysis.assume(handle := node.outputs[each.position], Fact(()))
        for stack in each.stacks:
            after = Builder.before(stack, rewriter, analysis)
            blocks = _stack(after, handle, block, None if each.grows else count)
            steps = after.wrap(node.outputs[steps_at])
            items = _in_place(after, each, _joined(after, blocks), entries, steps)
            rewriter.replace(stack, [items.value])


def _chosen_length(b: Builder, sequence: _Sequence) -> Size:
    if sequence.grows:
        return _GROWING_BLOCK_LENGTH
    if isinstance(length := sequence.length(b), int):
        return block_length(length)
    if math.prod(size or _LARGE_ITEM for size in (sequence.item.shape or ())[1:]) < _LARGE_ITEM:
        return OPEN_BLOCK_LENGTH
    return b.maximum(b.minimum(length, OPEN_BLOCK_LENGTH), 1)


def _rows_of(item: Type, count: Size | None) -> Type:
    return item.with_shape((count if isinstance(count, int) else None, *(item.shape or ())))


def _declared(item: Type) -> list[int]:
    return [-1 if size is None else size for size in item.shape or ()]


def _reserve(b: Builder, item: Type, count: Size) -> Expr:
    return b.op("TensorListReserve", _declared(item), count, element_dtype=item.dtype)


def _stack(b: Builder, handle: Operand, item: Type, count: Size | None) -> Expr:
    return b.unchecked("TensorListStack", [handle, _declared(item)], [_rows_of(item, count)])[0]


def _joined(b: Builder, blocks: Expr) -> Expr:
    """The items in the order in which they were written, and zeros up to the last block's end."""
    count, length, *item = blocks.sizes
    return b.reshape(blocks, [count * length, *item])


def _in_place(
    b: Builder, sequence: _Sequence, written: Expr, entries: list[Value], steps: Expr
) -> Expr:
    """Return what stacking the original list gives. `entries` are the loop's original operands."""
    length = b.maximum(sequence.length(b), steps) if sequence.grows else sequence.length(b)
    if sequence.counter is None:
        return b.slice(written, 0, 0, length)
    iterations = (b.range(length) - entries[sequence.counter]) * sequence.stride
    clamped = b.maximum(b.minimum(steps - 1, iterations), 0)
    is_written = b.equal(clamped, iterations) & b.op("Less", 0, steps)
    first = entries[sequence.position]
    earlier = (
        np.zeros((), written.dtype.numpy)
        if first.node is sequence.creator
        else _stack(b, first, sequence.item, length)
    )
    chosen = b.reshape(is_written, [-1, *[1] * (written.rank - 1)])
    return b.where(chosen, b.gather(written, clamped), earlier)
