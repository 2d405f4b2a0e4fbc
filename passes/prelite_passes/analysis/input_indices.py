"""The range of an input that the graph uses as an index, a position or a length."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from prelite_passes.analysis.flow import Readers, Use, is_loop
from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Array, DType, Function, Node, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.ops.domains import KEEP_VALUES, IndexRange, index_ranges, sliced_axes
from prelite_passes.ops.facts import Dim, Symbol
from prelite_passes.ops.tfl import tensorflow_op

Axis = tuple[str, int]
"""The name of an input, and one of its axes."""

_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_EQUALITIES = ("Equal", "NotEqual")
_SLICES = ("StridedSlice", "Slice", "Unpack", "Split", "SplitV", "TensorListGetItem")
_ROW_LOOKUPS = ("GatherV2", "Gather", "ResourceGather", "OneHot", "tfl.embedding_lookup")
_MAX_THRESHOLD = 4096
"""A larger constant is more likely a guard against overflow than the end of a range."""
_ITERATIONS = 12
"""A loop that runs as often as an input says, and that nothing else bounds, gets up to this."""


@dataclass(frozen=True)
class Bound:
    """The values from `low` to `high` that one reader of an input tells apart."""

    low: int
    high: int
    is_strict: bool = True
    """Whether other values are invalid. If not, the reader merely treats them all alike."""
    column: int | None = None
    """If it is set, the bound holds only for this index on the input's last axis."""
    plus: Axis | None = None
    """An open size to add to `high`."""
    minus: Axis | None = None
    """An open size to subtract from `high`."""


@dataclass(frozen=True)
class Indexing:
    bounds: tuple[Bound, ...] = ()
    limit: int | None = None
    """If every value picks a row of a table, its number of rows. No sample may go past it."""
    mask_value: float | None = None
    """A value that the graph tests for, as it does to find padding. Of several, 0 is preferred."""
    sentinels: tuple[float, ...] = ()
    """The values that the graph tests for, except a mask value that it seeks in the whole input."""
    keys: tuple[int, ...] = ()
    """The scattered integers among which the graph searches for the input's values."""


@dataclass(frozen=True)
class _Trace:
    """How a value derives from the input."""

    offsets: tuple[int, int] = (0, 0)
    """The least and the most that has been added."""
    plus: Symbol | None = None
    """An open size that has also been added to the most."""
    column: int | None = None
    element: int | None = None
    """The place of the input in a vector that holds one index for each axis."""
    has_same_columns: bool = True
    is_sliced: bool = False
    is_selected: bool = False
    is_clamped: bool = False
    is_reduced: bool = False


def indexing_of(
    function: Function,
    value: Value,
    inputs: Mapping[str, Value],
    analysis: Analysis,
    readers: Readers,
) -> Indexing:
    """Find how the graph indexes with this input.

    `inputs` are all the signature's inputs, since a bound may depend on their open sizes.
    """
    return _Tracer(value, inputs, analysis, readers).run(function)


class _Tracer:
    def __init__(
        self, value: Value, inputs: Mapping[str, Value], analysis: Analysis, readers: Readers
    ) -> None:
        self._value = value
        self._analysis = analysis
        self._readers = readers
        self._axes: dict[Dim, Axis] = {
            dim: (name, axis)
            for name, each in inputs.items()
            for axis, dim in enumerate(analysis[each].dims or ())
            if isinstance(dim, Symbol)
        }

    def run(self, function: Function) -> Indexing:
        bounds: list[Bound] = []
        limits: list[int] = []
        keys: list[int] = []
        tested: dict[float, bool] = {}
        counts_iterations = False
        for use, trace in self._readers.follow(function, self._value, _Trace(), self._step):
            op = tensorflow_op(use.node)
            bounds += (found := list(self._index_bounds(use, trace)))
            is_row = op in _ROW_LOOKUPS or self._is_embedding(use.node)
            if is_row and replace(trace, has_same_columns=True, element=None) == _Trace():
                limits += [each.high + 1 for each in found if not each.plus]
            if op not in (*_ORDERINGS, *_EQUALITIES, "Minimum", "ClipByValue", "FloorMod"):
                continue
            other = use.node.inputs[2 if op == "ClipByValue" else 1 - min(use.position, 1)]
            if _is_integer(use.value):
                bounds += self._comparison_bounds(use, trace, other)
                counts_iterations |= self._counter(use) is not None
            values = self._stored_values(other) if op in _EQUALITIES else None
            if values is None or trace.offsets[0] != trace.offsets[1] or trace.is_reduced:
                continue
            numbers = [each - trace.offsets[0] for each in values.tolist()]
            if len(numbers) == 1:
                tested[numbers[0]] = tested.get(numbers[0], False) or not trace.is_sliced
            elif _is_integer(self._value) and not _is_consecutive(values):
                keys += numbers
        if not _is_integer(self._value):  # Floats that the graph merely clamps are not indices.
            bounds = [each for each in bounds if each.is_strict or each.low]
        elif counts_iterations and not bounds:
            bounds = [Bound(0, _ITERATIONS, is_strict=False)]
        mask = 0 if 0 in tested else next(iter(tested), None)
        sentinels = tuple(each for each, is_whole in tested.items() if each != mask or not is_whole)
        unique = tuple(dict.fromkeys(bounds))
        return Indexing(unique, min(limits, default=None), mask, sentinels, tuple(keys))

    def _step(self, use: Use, trace: _Trace) -> Iterator[tuple[Value, _Trace]]:
        node, op, at = use.node, tensorflow_op(use.node), use.position
        if node.op in KEEP_VALUES:
            yield from self._moved(use, trace)
        elif not _is_integer(use.value):
            return
        elif op in ("Add", "AddV2") or (op, at) == ("Sub", 0):
            span = self._span(node.inputs[1 - at])
            if span and not (span.size and (op == "Sub" or trace.plus)):
                low, high = (-span.high, -span.low) if op == "Sub" else (span.low, span.high)
                offsets = trace.offsets[0] + low, trace.offsets[1] + high
                yield node.output, replace(trace, offsets=offsets, plus=trace.plus or span.size)
        elif op == "Maximum":
            yield node.output, trace
        elif op == "Minimum" or (op in ("ClipByValue", "FloorMod") and not at):
            yield node.output, replace(trace, is_clamped=True)
        elif op in ("Max", "Min") and not at:
            yield node.output, replace(trace, is_reduced=True, has_same_columns=False)
        elif op == "Range" and at == 0 and (count := self._analysis[node.output].sizes):
            offsets = trace.offsets[0], trace.offsets[1] + count[0] - 1
            yield node.output, replace(trace, offsets=offsets, has_same_columns=False)
        elif op == "Range" and at < 2:
            offsets = trace.offsets[0] - at, trace.offsets[1] - at
            yield node.output, replace(trace, offsets=offsets, has_same_columns=False)
        elif use.caller and trace.offsets == (0, 0) and (counter := self._counter(use)):
            # A loop's counter runs up to the input, so what bounds the one bounds the other.
            less = int(_excludes_end(use))
            below = replace(trace, offsets=(-less, -less), is_reduced=True)
            counters = self._readers.in_each_function(use.caller, use.function, counter)
            yield from ((each, below) for each in counters)

    def _counter(self, use: Use) -> Value | None:
        """The loop's scalar argument that this use is compared with, if there is one."""
        if tensorflow_op(use.node) not in _ORDERINGS or not (use.caller and is_loop(use.caller)):
            return None
        other = _before_moves(use.node.inputs[1 - use.position])
        is_scalar = not self._analysis[other].shape
        return other if is_scalar and other in use.function.arguments else None

    def _moved(self, use: Use, trace: _Trace) -> Iterator[tuple[Value, _Trace]]:
        """Follow an op that only copies values, and keep track of where they are."""
        node, op, at = use.node, tensorflow_op(use.node), use.position
        outputs = node.outputs[at : at + 1] if op == "IdentityN" else node.outputs
        if op.startswith("Select"):
            yield from [(node.output, replace(trace, is_selected=True))] if at else ()
        elif op in IDENTITIES or op in ("Cast", "EnsureShape", "tfl.quantize", "tfl.dequantize"):
            yield from ((each, trace) for each in outputs)
        elif op in ("Pack", "ConcatV2"):
            element = self._element(use)
            element = trace.element if element is None else element
            yield node.output, replace(trace, element=element, has_same_columns=False)
        elif at == (op == "Split"):
            for output in outputs:
                column = self._column(use, output) if trace.has_same_columns else trace.column
                is_sliced = trace.is_sliced or op in _SLICES
                moved = replace(trace, column=column, is_sliced=is_sliced, has_same_columns=False)
                yield output, moved

    def _element(self, use: Use) -> int | None:
        """The index on the result's last axis at which a Pack or a concatenation puts the value."""
        node, shape = use.node, self._analysis[use.node.output].shape
        is_joined = node.op == "ConcatV2"
        axis = self._analysis[node.inputs[-1]].scalar() if is_joined else node.attrs.get("axis", 0)
        if not shape or axis not in (-1, len(shape) - 1):
            return None
        if tensorflow_op(node) == "Pack":
            return use.position
        shapes = (self._analysis[each].shape or (0,) for each in node.inputs[: use.position + 1])
        *before, own = (each[-1] or 0 for each in shapes)
        return sum(before) if own == 1 and all(before) else None

    def _column(self, use: Use, output: Value) -> int | None:
        """The index on the operand's last axis, if this result of a slice holds just one."""
        node, op = use.node, tensorflow_op(use.node)
        shape, result = (self._analysis[each].shape or () for each in (use.value, output))
        if not shape or not (width := shape[-1]):
            return None
        last = len(shape) - 1
        if op == "Unpack":
            return output.index if node.attrs.get("axis", 0) in (-1, last) else None
        is_narrow = result[-1:] == (1,) and len(result) == len(shape)
        if op in ("Split", "SplitV"):
            return output.index if is_narrow and len(node.outputs) == width else None
        begins = (self._analysis[node.inputs[1]].listed() or []) if op.endswith("Slice") else []
        axes = sliced_axes(node, len(begins), len(shape))
        if last not in axes or not isinstance(begin := begins[entry := axes.index(last)], int):
            return None
        is_index = node.attrs.get("shrink_axis_mask", 0) >> entry & 1
        return begin % width if is_index or is_narrow else None

    def _is_embedding(self, node: Node) -> bool:
        callee = self._analysis.module.functions.get(callee_name(node) or "")
        return callee is not None and callee.attrs.get("_implements") == "embedding_matmul"

    def _index_bounds(self, use: Use, trace: _Trace) -> Iterator[Bound]:
        if not use.position and tensorflow_op(use.node) in _SLICES:
            return
        facts = [self._analysis[each] for each in use.node.inputs]
        ranges = index_ranges(use.node, use.position, facts)
        if use.position == 1 and self._is_embedding(use.node):
            ranges = [IndexRange(rows) for rows in ((facts[0].target or facts[0]).dims or ())[:1]]
        for element, each in enumerate(ranges):
            if each is None or (len(ranges) > 1 and trace.element not in (None, element)):
                continue
            column = element if len(ranges) > 1 and trace.has_same_columns else trace.column
            yield from self._bound(each, replace(trace, column=column))

    def _comparison_bounds(self, use: Use, trace: _Trace, other: Value) -> Iterator[Bound]:
        op, span = tensorflow_op(use.node), self._span(other)
        if span is None or (op in ("ClipByValue", "FloorMod") and use.position):
            return
        # The graph makes a mask of positions.
        if span.is_range and op in (*_ORDERINGS, *_EQUALITIES):
            extra = int(op in _ORDERINGS and _excludes_end(use))
            low, high = span.low + extra, span.high + extra
        elif op in _EQUALITIES or span.high > _MAX_THRESHOLD or not _is_integer(self._value):
            return
        elif trace.is_reduced or span.size:  # The input is a length that is capped or checked.
            low, high = 1, span.high
        else:  # Let the values go past a threshold, and through a modulus twice.
            low, high = 0, 2 * span.high if op == "FloorMod" else span.high + 1
        reach = IndexRange(span.size, -high, low) if span.size else IndexRange(high, 0, low)
        yield from self._bound(reach, replace(trace, is_clamped=True))

    def _bound(self, reach: IndexRange, trace: _Trace) -> Iterator[Bound]:
        """Translate a reader's range into the input's, if all its open sizes are the inputs'."""
        plus = [each for each in (reach.size,) if isinstance(each, Symbol)]
        minus = [each for each in (reach.less, trace.plus) if isinstance(each, Symbol)]
        size, less = (each if isinstance(each, int) else 0 for each in (reach.size, reach.less))
        if len(minus) > 1 or not all(each in self._axes for each in (*plus, *minus)):
            return
        low, high = max(0, reach.low - trace.offsets[0]), size - less - trace.offsets[1]
        if plus or low <= high:
            axes = (self._axes[each[0]] if each else None for each in (plus, minus))
            yield Bound(low, high, not trace.is_clamped, trace.column, *axes)

    def _stored_values(self, value: Value) -> Array | None:
        """The distinct numbers of a constant, or of the constant that the value is picked from."""
        source = _before_moves(value)
        if tensorflow_op(source.node) == "GatherV2":
            source = source.node.inputs[0]
        array = self._analysis[value].array
        array = self._analysis[source].array if array is None else array
        is_numeric = array is not None and array.size and array.dtype.kind in "fiu"
        return np.unique(array) if array is not None and is_numeric else None

    def _span(self, value: Value) -> "_Span | None":
        source = _before_moves(value)
        for fact in self._analysis[value], self._analysis[source]:
            if (array := fact.array) is not None and array.size and array.dtype.kind in "iu":
                values = np.unique(array)
                return _Span(int(values[0]), int(values[-1]), None, _is_consecutive(values))
        if tensorflow_op(node := source.node) == "Range":
            start, end, step = (self._analysis[each].scalar() for each in node.inputs)
            if isinstance(start, int) and isinstance(end, Symbol) and step == 1:
                return _Span(start, -1, end, is_range=True)
        size = self._analysis[value].scalar()
        return _Span(1, 0, size, is_range=False) if isinstance(size, Symbol) else None


@dataclass(frozen=True)
class _Span:
    """The values of an operand that does not depend on the input: `low` to `high + size`."""

    low: int
    high: int
    size: Symbol | None
    is_range: bool


def _before_moves(value: Value) -> Value:
    seen = set()
    moves = ("Cast", "Reshape", "ExpandDims", "Squeeze", "Tile", "BroadcastTo", "Identity")
    while tensorflow_op(node := value.node) in moves and node not in seen:
        seen.add(node)
        value = node.inputs[0]
    return value


def _excludes_end(use: Use) -> bool:
    """Whether the comparison divides the other operand at `other < value`, not at `<=`."""
    return (tensorflow_op(use.node) in ("Less", "GreaterEqual")) == bool(use.position)


def _is_consecutive(values: Array) -> bool:
    return len(values) > 1 and int(values[-1]) - int(values[0]) == len(values) - 1


def _is_integer(value: Value) -> bool:
    dtype = value.type.dtype
    return isinstance(dtype, DType) and dtype.is_integer and not value.type.quantization
