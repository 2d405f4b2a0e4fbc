"""Running as one batch what a file does to each step of a sequence in turn.

Keras 3 writes `TimeDistributed` as a slice for each step, a copy of the layer on each, and a PACK.
A *column* is the values that stand at the same place in all the copies. It becomes one value, which
holds them one after another along its first axis.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.facts import Dim, Symbol
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.editing import (
    Edit,
    Editor,
    copy_of,
    each_node,
    edit_functions,
    with_dims,
)
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.optimization.less_work.axes import ELEMENTWISE, RESHAPES, operand_axes
from prelite_passes.optimization.less_work.picks import Pick, cut_of, picked, reshaped
from prelite_passes.pipeline import Context
from prelite_passes.rewrite.rules import DeclinedError, Expr, TfliteBuilder, require
from prelite_passes.targets import Target

_Column = tuple[Value, ...]
_TRANSPOSED = "tfl.transpose_conv"


def _packs_like_results(node: Node) -> bool:
    if node.op != "tfl.pack" or len(node.inputs) < 2 or not node.inputs[0].type.shape:
        return False
    return len({value.node.op for value in node.inputs}) == 1


@rewrites_graph(
    because="one op on all steps reads its weights once, and fills XNNPACK's tiles of several rows"
)
def steps_as_a_batch(module: Module, context: Context, target: Target, budget: SizeBudget) -> int:
    if not target.table.has_xnnpack:  # A microcontroller would need the memory for all steps.
        return 0
    sweep = each_node(_packs_like_results, lambda edit, pack: _Batch(edit, pack).write())
    return edit_functions(module, context, target, budget, *sweep)


def _is_shared(column: _Column) -> bool:
    first = column[0]
    if all(each is first for each in column) or all(map(tensors.is_absent, column)):
        return True
    if (array := tensors.stored_array(first)) is None:
        return False
    arrays = (tensors.stored_array(each) if each.type == first.type else None for each in column)
    return all(each is not None and np.array_equal(each, array) for each in arrays)


def _options(node: Node) -> dict[str, Any]:
    return {key: node.attrs[key] for key in node.attrs if key != tensors.FIELDS}


def _step_of(editor: Editor, value: Value) -> tuple[Value, int, Pick] | None:
    """Return the sequence that the value is one step of, its time axis, and the step, or None."""
    node = value.node
    if node.op == "tfl.unpack" and (rank := len(editor.dims(node.inputs[0]))):
        pick = Pick(range(value.index, value.index + 1))
        return node.inputs[0], node.attrs.get("axis", 0) % rank, pick
    if (cut := cut_of(editor, node)) and len(cut.picks) == 1:
        ((axis, pick),) = cut.picks.items()
        others = [each for each in range(len(editor.dims(node.inputs[0]))) if each != axis]
        return (node.inputs[0], axis, pick) if cut.sources == others else None
    return None


class _Batch:
    def __init__(self, edit: Edit, pack: Node) -> None:
        self._edit, self._editor, self._pack = edit, edit.editor, pack
        self._steps = len(pack.inputs)
        self._sequences: dict[_Column, tuple[Value, int]] = {}
        self._operands: dict[_Column, dict[int, _Column]] = {}
        """For each column, the operands that differ from step to step, by their position."""
        self._made: dict[_Column, Value] = {}

    def write(self) -> None:
        edit, editor, pack = self._edit, self._editor, self._pack
        self._find_columns()
        require(self._operands, "nothing is computed")
        for column, (sequence, axis) in self._sequences.items():
            b = edit.before(pack, column[0].node)
            steps = b.move_axis(b.wrap(sequence), axis, 0)
            self._made[column] = reshaped(editor, b, steps, self._dims(column)).value
        for column in sorted(self._operands, key=lambda each: editor.positions[each[0].node]):
            self._made[column] = self._node(edit.before(pack, column[0].node), column).value
        b, last = edit.before(pack), tuple(pack.inputs)
        require(last[0].type.quantization == pack.output.type.quantization, "it rescales")
        steps = reshaped(editor, b, b.wrap(self._made[last]), [self._steps, *editor.dims(last[0])])
        edit.replace(pack.output, b.move_axis(steps, 0, pack.attrs.get("axis", 0)))
        read = [value for node in edit.made[pack].nodes for value in node.inputs]
        freed = set(editor.freed_with(pack, read))
        copies = (value.node for column in self._operands for value in column)
        require(freed.issuperset(copies), "a step's result is also read elsewhere")

    def _find_columns(self) -> None:
        pending, seen = [tuple(self._pack.inputs)], set[Value]()
        for column in pending:
            if column in self._sequences or column in self._operands:
                continue
            require(all(each.type == column[0].type for each in column), "the steps differ")
            if sequence := self._sequence_of(column):
                self._sequences[column] = sequence
                continue
            require(seen.isdisjoint(column), "a step reads another")
            seen.update(column)
            self._operands[column] = self._operands_of([value.node for value in column])
            pending += self._operands[column].values()

    def _sequence_of(self, column: _Column) -> tuple[Value, int] | None:
        if (first := _step_of(self._editor, column[0])) is None:
            return None
        sequence, axis, _ = first
        is_whole = self._editor.dims(sequence)[axis] == self._steps and all(
            _step_of(self._editor, value) == (sequence, axis, Pick(range(step, step + 1)))
            for step, value in enumerate(column)
        )
        return (sequence, axis) if is_whole else None

    def _operands_of(self, nodes: Sequence[Node]) -> dict[int, _Column]:
        editor, first = self._editor, nodes[0]
        forms = [(node.op, len(node.inputs), _options(node)) for node in nodes]
        require(all(map(editor.is_movable, nodes)), "a step cannot be moved")
        require(forms.count(forms[0]) == len(forms), "the steps differ")
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        if first.op in RESHAPES:  # All have the same type, and only the first size can be open.
            return {0: columns[0]}
        if first.op == _TRANSPOSED and all(map(_is_shared, (columns[1], *columns[3:]))):
            return {2: columns[2]}
        varying = {at: column for at, column in enumerate(columns) if not _is_shared(column)}
        require(varying and editor.dims(first.output), "it is the same in each step, or a scalar")
        if cut := cut_of(editor, first):
            is_apart = 0 not in cut.picks and list(varying) == [0]
        elif first.op == "tfl.fully_connected":
            is_apart = list(varying) == [0] and len(editor.dims(first.output)) > 1
        else:
            axes = operand_axes(editor, first, 0) or {}
            if first.op in ELEMENTWISE and editor.dims(first.output)[0] == 1:
                axes = {at: axis for at, axis in axes.items() if at in varying}
            is_apart = axes == dict.fromkeys(varying, 0) and first.op != "tfl.broadcast_to"
        require(is_apart, "an op mixes the samples")
        return varying

    def _dims(self, column: _Column) -> list[Dim]:
        match self._editor.dims(column[0]):
            case first, *rest if all(isinstance(dim, int) for dim in rest):
                return [first * self._steps if isinstance(first, int) else Symbol(), *rest]
        raise DeclinedError("a step is a scalar, or has an open size other than its batch")

    def _node(self, b: TfliteBuilder, column: _Column) -> Expr:
        node, dims = column[0].node, self._dims(column)
        varying = {at: self._made[each] for at, each in self._operands[column].items()}
        operands = [varying.get(at, value) for at, value in enumerate(node.inputs)]
        if (cut := cut_of(self._editor, node)) or node.op in RESHAPES:
            require(operands[0].type.quantization == node.output.type.quantization, "it rescales")
            x = picked(b, b.wrap(operands[0]), cut.picks if cut else {})
            return reshaped(self._editor, b, x, dims)
        if node.op == _TRANSPOSED:
            operands[0] = b.expr([b.wrap(operands[2]).size(0), *dims[1:]]).value
        return with_dims(copy_of(b, node, operands), dims)
