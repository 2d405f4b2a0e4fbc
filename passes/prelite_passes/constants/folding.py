"""Deciding which constants the file stores, and which it computes from smaller ones.

The converter folds most ops on constants whatever their results' size, but leaves a few large
ones, even where a kernel needs them folded. So each large constant that the model's other ops read
is either folded here, or computed behind a barrier that keeps the converter from folding it.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Literal

import numpy as np

from prelite_passes.analysis.constants import source_of
from prelite_passes.analysis.flow import Readers, inference_functions, invocations, live_nodes
from prelite_passes.analysis.inference import Analysis, analyze
from prelite_passes.analysis.interfaces import is_guarded
from prelite_passes.analysis.storage import (
    LARGE_BYTES,
    Storage,
    operands_of_constant,
    stored_bytes,
)
from prelite_passes.constants.barriers import add_barrier
from prelite_passes.constants.exact_storage import FLOATS_OF_16_BITS, as_bfloat16, as_float16
from prelite_passes.constants.tables import NARROW_TYPES
from prelite_passes.ir import (
    Array,
    Attributes,
    DType,
    Function,
    Module,
    Node,
    NodeList,
    Rewriter,
    Type,
    Value,
)
from prelite_passes.ir.opcodes import CALLS, IDENTITIES, WHILES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ir.types import BOOL, FLOAT32, INT32, INT64
from prelite_passes.ops.families import BROADCASTING, FILLERS
from prelite_passes.pipeline import Context
from prelite_passes.targets import DEFAULT_TARGET, MAX_RANK

Computed = Literal["arithmetic", "copies", "nothing"]
"""What a file may do to compute a constant."""

_COPIES = frozenset({"BroadcastTo", "ConcatV2", "ExpandDims", "Reshape", "Tile", "Transpose"})
_ARITHMETIC = frozenset(
    {"Abs", "Add", "AddV2", "Cast", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual"}
    | {"LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NotEqual"}
    | {"OneHot", "Pack", "Pad", "PadV2", "Range", "RealDiv", "SelectV2", "Slice", "Squeeze"}
    | {"StridedSlice", "Sub", "MatrixDiag", "MatrixDiagV3"}
)
"""The ops that take about as long as copying their result."""
_FILLS = frozenset({"Fill", *FILLERS})
_PRODUCTS = {"MatMul": "transpose_b", "BatchMatMulV2": "adj_y", "BatchMatMulV3": "adj_y"}
"""The products, each with the attribute that transposes its second operand."""
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_WEIGHTED = {*_PRODUCTS, *_CONVOLUTIONS, *CALLS, "BatchMatMul", "Conv", "Einsum"} | {
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
}
"""The ops whose kernels rearrange stored weights once, but computed ones on every call."""
_PICKS = ("Gather", "GatherNd", "GatherV2", "Slice", "StridedSlice")
_TAKE_COMPUTED_OPERANDS = (
    {*BROADCASTING, *IDENTITIES, *_COPIES, *_PICKS, "OneHot", "Pack", "Pad", "PadV2", "ScatterNd"}
    | {"Select", "UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentSum"}
    | {"XlaDynamicUpdateSlice"}
)
"""The converter may need the operands of any other op to be stored."""
_IMPLICIT_BROADCASTS = ("Add", "AddV2", "Maximum", "Minimum", "Mul", "RealDiv", "Sub")
_MAX_BROADCAST_RANK = 4
"""Not every kernel broadcasts at a higher rank than this."""


def limit_folding(
    module: Module, context: Context, computed: Computed, narrow_types: Collection[str]
) -> None:
    """Fold each large constant, or hide it behind a barrier so that the file computes it.

    `narrow_types` are the source's. The converted file needs `remove_folding_barriers`.
    """
    analysis = analyze(module, context)
    functions = [each for each in inference_functions(module) if not is_guarded(each)]
    loops = (n for each in functions for n in live_nodes(module, each) if n.op in WHILES)
    bodies = {each.function for loop in loops for each in invocations(module, loop) or ()}
    sizes = _FileSizes(analysis, computed, has_halves=bool(FLOATS_OF_16_BITS & {*narrow_types}))
    for function in functions:
        with Rewriter(module, function) as rewriter:
            _Folder(analysis, rewriter, sizes, is_loop=function in bodies).run(function)


class _FileSizes(Storage):
    """The sizes of constants in the file, counting only the ops that it can compute cheaply."""

    def __init__(self, analysis: Analysis, computed: Computed, *, has_halves: bool) -> None:
        super().__init__(analysis, self.is_cheap)
        self._computed = computed
        self._has_halves = has_halves and computed == "arithmetic"

    def stored(self, value: Value) -> int:
        return super().stored(value) // (2 if self.fits(value, as_float16, as_bfloat16) else 1)

    def fits(self, value: Value, *narrowings: Callable[[Array], Array | None]) -> bool:
        """Whether lowering has widened this constant, and one of `narrowings` can undo that."""
        is_candidate = self._has_halves and value.node.op == "Const" and value.type.dtype == FLOAT32
        if not is_candidate or super().stored(value) < LARGE_BYTES:
            return False
        array = self._analysis[value].array
        return array is not None and any(each(array) is not None for each in narrowings)

    def is_worth_computing(self, value: Value) -> bool:
        """Whether the constant is large, and computing it saves at least a quarter of its size.

        A table of 16 bits, with its scales, is a little over half the size of its floats.
        """
        size = self.stored(value)
        return size >= LARGE_BYTES and self.least(value) <= size * 3 // 4

    def is_needed_unfolded(self, value: Value) -> bool:
        """Whether a part of a computed constant is computed too. Small parts are folded."""
        size = self.stored(value)
        return size >= LARGE_BYTES // 4 and self.least(value) < size

    def is_cheap(self, node: Node) -> bool:
        analysis, op = self._analysis, node.op
        values = [*node.inputs, *node.outputs]
        shapes = [analysis[value].sizes for value in values]
        rank = MAX_RANK if op in _COPIES | _FILLS else _MAX_BROADCAST_RANK
        if self._computed == "nothing" or any(s is None or len(s) > rank for s in shapes):
            return False
        if self._computed == "copies":
            return op in _COPIES | _FILLS and node.output.type.dtype == FLOAT32
        if op == "Cast" and values[0].type.dtype in NARROW_TYPES:
            return values[1].type.dtype in (FLOAT32, INT32)
        dtypes = {value.type.dtype for value in values}
        if not dtypes <= {BOOL, FLOAT32, INT32, INT64}:
            return False
        if op in _PRODUCTS or op == "Einsum":  # An outer product sums nothing.
            counts = [np.prod(shape or ()) for shape in shapes]
            return dtypes == {FLOAT32} and len(counts) == 3 and counts[0] * counts[1] == counts[2]
        if op == "Range":  # LiteRT adds up the steps, so floats drift unless they are whole.
            bounds = [analysis[value].scalar() for value in node.inputs]
            return all(isinstance(n, int | float) and n % 1 == 0 and abs(n) < 2**24 for n in bounds)
        if op.startswith(("Pad", "MatrixDiag")) and BOOL in dtypes:
            return False
        if op == "MatrixDiagV3" and [analysis[v].scalar() for v in values[1:5]] != [0, -1, -1, 0]:
            return False
        data = values[1 if op in ("Fill", "SelectV2") else 0].type.dtype
        assert isinstance(data, DType)
        return op in _COPIES | _FILLS | _ARITHMETIC and not DEFAULT_TARGET.lacks(op, data)


class _Folder:
    """Edits one function. Computed constants are copies, so the originals can still be folded."""

    def __init__(
        self, analysis: Analysis, rewriter: Rewriter, sizes: _FileSizes, *, is_loop: bool
    ) -> None:
        self._analysis, self._rewriter, self._sizes = analysis, rewriter, sizes
        self._module, self._is_loop = analysis.module, is_loop
        self._any_op = Storage(analysis)
        self._made: NodeList
        self._readers = Readers(self._module)
        self._stored, self._computed = cache(self._store), cache(self._compute)
        self._has_narrow_source = cache(self._find_narrow_source)
        self._has_grown_source = cache(self._find_grown_source)

    def run(self, function: Function) -> None:
        analysis = self._analysis
        for node in list(in_execution_order(function.body)):
            is_constant = node.outputs and all(analysis[value].constant for value in node.outputs)
            is_inner = is_constant and node not in self._module.anchors
            if is_inner or node in self._module.housekeeping:
                continue
            for position, value in enumerate(node.inputs):
                if analysis[value].constant:
                    self._made = self._rewriter.before(node)
                    source = self._source(value)
                    if (new := self._operand(node, position, source)) is not source:
                        node.inputs[position] = new

    def _source(self, value: Value) -> Value:
        return source_of(value, self._module)

    def _operand(self, reader: Node, position: int, value: Value) -> Value:
        if self._broadcasts_by_itself(reader, position, value):
            return self._operand(reader, position, self._source(value.node.inputs[0]))
        if reader.op in _WEIGHTED:
            return self._without_scale(reader, position, value) or self._weights(value)
        if invocations(self._module, reader):
            # Where a body may need it folded, the converter decides.
            return self._computed(value) if self._is_read_in_place(reader, position) else value
        is_repeated = self._is_loop and reader.op in _PICKS  # Each step would compute all of it.
        may_be_computed = reader.op in _TAKE_COMPUTED_OPERANDS and not is_repeated
        is_computed = may_be_computed and self._sizes.is_worth_computing(value)
        return self._computed(value) if is_computed else self._folded(value)

    def _is_read_in_place(self, reader: Node, position: int) -> bool:
        """Whether a loop's or a branch's bodies only combine the operand with computed values."""
        at = position - len(reader.inputs)
        for each in invocations(self._module, reader) or ():
            if -at > len(each.operands):
                return False
            for use in self._readers.of(each.function, each.function.arguments[at], IDENTITIES):
                node = use and use[0]
                if node and node.op not in IDENTITIES:
                    is_constant = any(self._analysis[value].constant for value in node.outputs)
                    if is_constant or node.op not in (*BROADCASTING, "ConcatV2"):
                        return False
        return self._sizes.is_worth_computing(self._source(reader.inputs[position]))

    def _weights(self, value: Value) -> Value:
        """Return the weights to give a layer, folded here if they come from a narrow type.

        The converter does not fold the cast of a variable of integers.
        """
        is_widened = value.type.dtype == FLOAT32 and self._has_narrow_source(value)
        return self._stored(value) if is_widened else self._folded(value)

    def _find_narrow_source(self, value: Value) -> bool:
        sources = map(self._source, operands_of_constant(value.node, self._analysis) or ())
        return value.type.dtype in NARROW_TYPES or any(map(self._has_narrow_source, sources))

    def _broadcasts_by_itself(self, reader: Node, position: int, value: Value) -> bool:
        if value.node.op != "BroadcastTo" or reader.op not in _IMPLICIT_BROADCASTS:
            return False
        sizes = self._analysis[value].sizes or ()
        other = self._analysis[reader.inputs[1 - position]].shape or ()
        is_covered = len(sizes) <= _MAX_BROADCAST_RANK and other[-len(sizes) :] == sizes
        return is_covered and self._any_op.grows(value)

    def _without_scale(self, reader: Node, position: int, weights: Value) -> Value | None:
        """Move the scale of float16 weights from them to the reader's result.

        Return the unscaled weights, or None if the scale cannot be moved.
        """
        is_plain = reader.op in _PRODUCTS or reader.attrs.get("data_format", "NHWC")[-1] == "C"
        is_linear = is_plain and reader.op in (*_PRODUCTS, *_CONVOLUTIONS) and position == 1
        if not is_linear or weights.node.op != "Mul" or reader in self._module.anchors:
            return None
        operands = map(self._source, weights.node.inputs)
        scale, halves = sorted(operands, key=lambda each: stored_bytes(each, self._analysis))
        factors, sizes = self._analysis[scale].array, self._analysis[weights].sizes
        if factors is None or self._analysis[halves].sizes != sizes:
            return None
        is_transposed = reader.attrs.get(_PRODUCTS.get(reader.op, ""))
        ends_in_channels = not (is_transposed or reader.op.startswith("Depthwise"))
        is_per_channel = ends_in_channels and factors.shape[-1:] == (factors.size,)
        if not (factors.size == 1 or is_per_channel) or not self._sizes.fits(halves, as_float16):
            return None
        product = self._copy(reader, [reader.inputs[0], halves])
        hidden = self._hidden(self._made.constant(factors.ravel()))
        scaled = self._made.node("Mul", [product, hidden], [product.type]).output
        self._rewriter.replace(reader, [scaled])
        return halves

    def _find_grown_source(self, value: Value) -> bool:
        operands = operands_of_constant(value.node, self._analysis) or ()
        sources = map(self._source, operands)
        return self._any_op.grows(value) or any(map(self._has_grown_source, sources))

    def _folded(self, value: Value) -> Value:
        """Fold the constant here if it grows from smaller ones, and otherwise return it as it is.

        The converter is left to fold what it is sure to, such as a transpose of weights.
        """
        return self._stored(value) if self._has_grown_source(value) else value

    def _store(self, value: Value) -> Value:
        array = self._analysis[value].array
        return value if array is None else self._made.constant(array)

    def _compute(self, value: Value) -> Value:
        node, made = value.node, self._made
        if node.op in _FILLS:  # BROADCAST_TO has an int8 kernel, and FILL has none.
            sizes = np.array(self._analysis[value].sizes, np.int32)
            if node.op == "Fill":
                element = self._folded(self._source(node.inputs[1]))
            else:
                element = made.constant(np.array(FILLERS[node.op], str(value.type.dtype)))
            operands = [self._hidden(element), made.constant(sizes)]
            return made.node("BroadcastTo", operands, [self._type(value)]).output
        sources = list(map(self._source, node.inputs))
        is_computed = list(map(self._sizes.is_needed_unfolded, sources))
        operands = [
            self._computed(each) if computed else self._folded(each)
            for each, computed in zip(sources, is_computed, strict=True)
        ]
        if not any(is_computed):
            operands[0] = self._hidden(operands[0])
        return self._copy(node, operands)

    def _copy(self, node: Node, operands: list[Value]) -> Value:
        copy = self._made.node(node.op, operands, [self._type(node.output)])
        copy.attrs = Attributes({key: node.attrs[key] for key in node.attrs if key != "name"})
        return copy.output

    def _type(self, value: Value) -> Type:
        return value.type.with_shape(self._analysis[value].shape)

    def _hidden(self, value: Value) -> Value:
        return add_barrier(self._module, self._made, value, self._type(value))
