"""Following a loop's body, op by op, from its arguments to formulas for its results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.counters import picked_step
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, Function, Node, Value
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ir.types import BOOL, FLOAT32
from prelite_passes.ops import evaluation
from prelite_passes.ops.families import FILLERS
from prelite_passes.recurrent.algebra import Activation, Affine, Source
from prelite_passes.recurrent.recurrence import NotRecurrentError

_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign")
_COLUMN_MOVES = ("Split", "SplitV", "StridedSlice", "Slice")
_ADDITIONS = ("Add", "AddV2", "AddN", "BiasAdd")


@dataclass(frozen=True)
class MaskRow:
    """This step's booleans from a [steps, batch, 1] mask, perhaps tiled, or from lengths."""

    mask: Value
    is_negated: bool = False


@dataclass(frozen=True)
class Masked:
    mask: Value
    taken: Affine
    skipped: Affine


Formula = Affine | MaskRow | Masked


class Body:
    """The formulas for the values in a loop's body.

    `formula(value)` raises `NotRecurrentError`, with the reason, if the algebra cannot express the
    value.
    """

    def __init__(
        self, loop: Node, function: Function, starts: dict[int, int], analysis: Analysis
    ) -> None:
        self._analysis = analysis
        arguments, results = function.arguments, function.body.results
        self.invariants = {
            argument: outer
            for argument, result, outer in zip(arguments, results, loop.inputs, strict=True)
            if result is argument
        }
        self.step_counters = {arguments[at] for at, start in starts.items() if start == 0}
        self.states: dict[int, Source] = {}
        self._sequences: dict[tuple[Value, int], Source] = {}
        self._formulas: dict[Value, Formula | NotRecurrentError] = {}
        for position, argument in enumerate(arguments):
            shape = analysis[argument].shape or ()
            is_state = argument.type.dtype == FLOAT32 and argument not in self.invariants
            if is_state and len(shape) == 2 and shape[1]:
                self.states[position] = state = Source(loop.inputs[position], shape[1])
                self._formulas[argument] = Affine.of(state, state.width)
        for node in in_execution_order(function.body):
            if node.outputs and not analysis[node.output].constant:
                self._follow(node)

    def formula(self, value: Value) -> Formula:
        if isinstance(found := self._formulas.get(value), NotRecurrentError):
            raise found
        return self._constant_row(value) if found is None else found

    def affine(self, value: Value) -> Affine:
        if not isinstance(formula := self.formula(value), Affine):
            raise NotRecurrentError("it computes with its mask, or with what the mask chose")
        return formula

    def _follow(self, node: Node) -> None:
        formulas: Sequence[Formula | NotRecurrentError]
        try:
            formulas = self._formulas_of(node)
        except NotRecurrentError as miss:  # It matters only if a state depends on it.
            formulas = [miss] * len(node.outputs)
        self._formulas.update(zip(node.outputs, formulas, strict=True))

    def _constant(self, value: Value) -> Array:
        if (array := self._analysis[value].array) is None:
            raise NotRecurrentError(
                "it uses a value that is neither a constant, a state nor a step"
            )
        if array.dtype.kind == "f" and (array.dtype != np.float32 or not np.isfinite(array).all()):
            raise NotRecurrentError("its weights are not all finite float32")
        return array

    def _constant_row(self, value: Value) -> Affine:
        # Switched off, Keras's dropout multiplies by ones that it shapes like the batch.
        source = source_of(self.invariants.get(value, value), self._analysis.module).node
        shape = self._analysis[value].shape or ()
        width = shape[1] if len(shape) == 2 else None
        if source.op in (*FILLERS, "Fill") and width and value.type.dtype == FLOAT32:
            element = (
                self._constant(source.inputs[1]) if source.op == "Fill" else FILLERS[source.op]
            )
            return Affine({}, np.full(width, element, np.float32))
        rows = np.atleast_2d(self._constant(value))
        if rows.ndim != 2 or rows.dtype != np.float32 or not rows.size or (rows != rows[0]).any():
            raise NotRecurrentError("it has a constant that differs from row to row of the batch")
        return Affine({}, rows[0])

    def _aligned(self, values: Sequence[Value]) -> list[Affine]:
        operands = [self.affine(value) for value in values]
        width = max(operand.width for operand in operands)
        if any(operand.width not in (1, width) for operand in operands):
            raise NotRecurrentError("its shapes do not fit together")
        return [operand.widened(width) for operand in operands]

    def _formulas_of(self, node: Node) -> Sequence[Formula]:
        op, inputs = node.op, node.inputs
        if op in IDENTITIES or op == "EnsureShape":
            return [self.formula(value) for value in inputs]
        if op in ("OnesLike", "Fill"):
            return [self._constant_row(node.output)]
        if read := self._step_read(node):
            return [read]
        if op == "Tile" and node.output.type.dtype == BOOL:
            multiples = self._analysis[inputs[1]].listed() or [None]
            if isinstance(row := self.formula(inputs[0]), MaskRow) and multiples[0] == 1:
                return [row]
        if op in ("Select", "SelectV2") and isinstance(row := self.formula(inputs[0]), MaskRow):
            if op == "SelectV2" and row.mask.type.dtype != BOOL:
                raise NotRecurrentError("its lengths pick columns, not rows")
            sides = inputs[:0:-1] if row.is_negated else inputs[1:]
            return [Masked(row.mask, *self._aligned(sides))]
        if op in ("GreaterEqual", "Less") and inputs[0] in self.step_counters:
            lengths = self.invariants.get(inputs[1])
            if lengths is not None and len(self._analysis[lengths].shape or ()) == 1:
                return [MaskRow(lengths, is_negated=op == "GreaterEqual")]
        if op in _COLUMN_MOVES:
            return self._moved_columns(node)
        return [self._arithmetic(node)]

    def _arithmetic(self, node: Node) -> Affine:
        op, inputs = node.op, node.inputs
        if op in _ADDITIONS:
            total, *rest = self._aligned(inputs)
            for operand in rest:
                total = total.plus(operand)
            return total
        if op in ("Sub", "Mul"):
            left, right = self._aligned(inputs)
            return left.plus(right.scaled(-1.0)) if op == "Sub" else left.multiplied(right)
        if op in ("Neg", "ZerosLike"):
            return self.affine(inputs[0]).scaled(-1.0 if op == "Neg" else 0.0)
        if op in _ACTIVATIONS:
            argument = self.affine(inputs[0])
            return Affine.of(Activation(op, argument), argument.width)
        if op in ("MatMul", "BatchMatMulV2") and not (
            node.attrs.get("transpose_a") or node.attrs.get("adj_x")
        ):
            rows, matrix = self.affine(inputs[0]), self._constant(inputs[1])
            matrix = (
                matrix.T if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else matrix
            )
            if matrix.ndim == 2 and len(matrix) == rows.width and rows.terms:
                return rows.times(matrix)
        if op == "ConcatV2" and self._analysis[inputs[-1]].scalar() in (1, -1):
            return Affine.joined([self.affine(value) for value in inputs[:-1]])
        for value in inputs:  # An operand's failure is the more precise reason.
            if isinstance(miss := self._formulas.get(value), NotRecurrentError):
                raise miss
        raise NotRecurrentError(f"its cell uses {op}")

    def _moved_columns(self, node: Node) -> list[Affine]:
        """Return the formulas for the results of a slice or a split.

        The op is applied to numbered elements, to see which columns it takes and that it keeps
        rows.
        """
        position = 1 if node.op == "Split" else 0
        whole = self.affine(node.inputs[position])
        batch = (self._analysis[node.inputs[position]].shape or [None])[0]
        cells = np.arange((batch or 3) * whole.width).reshape(-1, whole.width)
        operands = [
            cells if i == position else self._constant(v) for i, v in enumerate(node.inputs)
        ]
        parts = evaluation.apply(node, operands) or []
        batch_dim = (self._analysis[node.inputs[position]].dims or [None])[0]
        for part, output in zip(parts, node.outputs, strict=False):
            keeps_rows = (self._analysis[output].dims or [None])[0] == batch_dim and part.ndim == 2
            if not keeps_rows or not np.array_equal(part, cells[:, part[0] % whole.width]):
                raise NotRecurrentError("it slices across the batch")
        if len(parts) != len(node.outputs):
            raise NotRecurrentError(f"its cell uses {node.op}")
        return [whole.columns(part[0]) for part in parts]

    def _step_read(self, node: Node) -> Formula | None:
        if node.op not in ("TensorListGetItem", "GatherV2", "StridedSlice"):
            return None
        if (sequence := self.invariants.get(node.inputs[0])) is None:
            return None
        axis, index = picked_step(node, self._analysis)
        if node.op == "TensorListGetItem":
            if sequence.node.op != "TensorListFromTensor":
                raise NotRecurrentError("it reads a list that is not simply a tensor's rows")
            sequence = sequence.node.inputs[0]
        if index not in self.step_counters:
            raise NotRecurrentError("it reads a step other than the current one")
        shape = self._analysis[sequence].shape or ()
        if len(shape) != 3 or axis not in (0, 1) or not shape[2]:
            raise NotRecurrentError("its steps are not vectors of a known length")
        if sequence.type.dtype == BOOL and (axis, shape[2]) == (0, 1):
            return MaskRow(sequence)
        if sequence.type.dtype != FLOAT32:
            raise NotRecurrentError("its input is not float32")
        source = self._sequences.setdefault((sequence, axis), Source(sequence, shape[2], axis))
        return Affine.of(source, source.width)
