"""Following the time axis through a graph, to prove that no step depends on a later one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Node, Value
from prelite_passes.ir.opcodes import HELD_LAYER, IDENTITIES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.ir.types import shapes_compatible
from prelite_passes.ops.evaluation import slice_key
from prelite_passes.ops.families import BROADCASTING, REDUCTIONS, UNARY


@dataclass(frozen=True)
class Timed:
    """One entry for each step, along `axis`."""

    axis: int
    merged_from: Value | None = None
    """If set, axis 0 runs over both of this value's first axes, the batch and the time."""


@dataclass(frozen=True)
class Summary:
    """A function of the steps so far, which is the model's own value once all have been given."""


@dataclass(frozen=True)
class Tangled:
    """It depends on steps in a way that pieces would change."""

    node: Node
    reason: str


Timing = Timed | Summary | Tangled

_PER_EXAMPLE = ("Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool")


class Timeline:
    """`timings` has nothing for a value that does not depend on the steps."""

    def __init__(self, analysis: Analysis, axes: Mapping[Value, int]) -> None:
        self._analysis = analysis
        self.timings: dict[Value, Timing] = {value: Timed(axis) for value, axis in axes.items()}
        for node in in_execution_order(analysis.module.graph.body):
            given = [self.timings.get(value) for value in node.inputs]
            if any(given) and node.op not in ("Shape", "Rank"):
                self.timings.update(zip(node.outputs, self._follow(node, given), strict=False))

    def _follow(self, node: Node, given: list[Timing | None]) -> list[Timing]:
        count = len(node.outputs)
        if node.op == "IdentityN":
            self.timings.update({v: t for v, t in zip(node.outputs, given, strict=True) if t})
            return []
        if tangled := next((each for each in given if isinstance(each, Tangled)), None):
            return [tangled] * count
        timed = {at: each for at, each in enumerate(given) if isinstance(each, Timed)}
        if not timed:
            return [Summary()] * count
        if Summary() in given:
            return [Tangled(node, "mixes each step with what later steps give")] * count
        if node.op == HELD_LAYER and timed.get(0) == Timed(0):
            return [Timed(0), Summary(), Summary(), Summary()]
        if node.op in ("ReverseV2", "ReverseSequence") and self._reverses_time(node, timed):
            return [Tangled(node, "runs backwards in time")] * count
        try:
            timing = self._through(node, timed)
        except (LookupError, TypeError, ValueError):
            timing = None
        return [timing or Tangled(node, "is not known to treat each step by itself")] * count

    def _shape(self, value: Value) -> tuple[int | None, ...]:
        if (shape := self._analysis[value].shape) is None:
            raise ValueError("unknown rank")
        return shape

    def _axes(self, value: Value, rank: int) -> list[int]:
        return [int(axis) % rank for axis in self._analysis[value].listed()]  # type: ignore[arg-type, union-attr]

    def _reverses_time(self, node: Node, timed: dict[int, Timed]) -> bool:
        listed = self._analysis[node.inputs[1]].listed() if node.op == "ReverseV2" else None
        return 0 in timed and timed[0].axis in (listed or [node.attrs.get("seq_dim")])

    def _through(self, node: Node, timed: dict[int, Timed]) -> Timing | None:
        op, inputs = node.op, node.inputs
        position, first = next(iter(timed.items()))
        axis, rank = first.axis, len(self._shape(inputs[position]))
        if op in BROADCASTING or op == "BiasAdd":
            return self._broadcast(node, timed)
        if op in ("ConcatV2", "Pack"):
            if (
                len(timed) != len(inputs) - (op == "ConcatV2")
                or len({t.axis for t in timed.values()}) > 1
            ):
                return None
            if op == "Pack":
                return replace(first, axis=axis + (node.attrs.get("axis", 0) % (rank + 1) <= axis))
            return None if axis in self._axes(inputs[-1], rank) else first
        if len(timed) > 1:
            return None
        if op in ("GatherV2", "ResourceGather") and position == 1:
            on_rows = op == "ResourceGather" or self._analysis[inputs[2]].scalar() == 0
            return first if on_rows and not node.attrs.get("batch_dims") else None
        if op == "Split":
            return None if axis in self._axes(inputs[0], rank) else first
        return self._single(node, first, rank) if position == 0 else None

    def _single(self, node: Node, timed: Timed, rank: int) -> Timing | None:
        """An op whose first operand alone is timed."""
        op, inputs, axis = node.op, node.inputs, timed.axis

        def without(dropped: list[int]) -> Timed | None:
            return (
                None
                if axis in dropped
                else replace(timed, axis=axis - sum(d < axis for d in dropped))
            )

        if op in UNARY or op in IDENTITIES or op == "EnsureShape":
            return timed
        if op in ("Softmax", "LogSoftmax", "RFFT", "IRFFT"):
            return timed if axis < rank - 1 else None
        if op in ("MatMul", "BatchMatMulV2"):
            is_plain = not (node.attrs.get("transpose_a") or node.attrs.get("adj_x"))
            return (
                timed if is_plain and axis < rank - 1 and len(self._shape(inputs[1])) == 2 else None
            )
        if op in REDUCTIONS or op in ("ArgMax", "ArgMin"):
            dropped = self._axes(inputs[1], rank)
            return (
                timed if node.attrs.get("keep_dims") and axis not in dropped else without(dropped)
            )
        if op == "Squeeze" and node.attrs.get("squeeze_dims"):
            return without([each % rank for each in node.attrs["squeeze_dims"]])
        if op == "ExpandDims":
            return replace(timed, axis=axis + (self._axes(inputs[1], rank + 1)[0] <= axis))
        if op == "Transpose":
            return replace(timed, axis=self._axes(inputs[1], rank).index(axis))
        if op in ("SplitV", "ReverseV2"):
            return None if axis in self._axes(inputs[-1], rank) else timed
        if op == "Pad":
            return (
                timed
                if (self._analysis[inputs[1]].listed() or [])[2 * axis :][:2] == [0, 0]
                else None
            )
        if op in _PER_EXAMPLE and axis == 0:
            return timed
        if op == "Conv2D" and axis in (1, 2) and node.attrs.get("data_format", "NHWC") == "NHWC":
            is_pointwise = self._shape(inputs[1])[axis - 1] == node.attrs["strides"][axis] == 1
            return timed if is_pointwise and node.attrs["padding"] != "EXPLICIT" else None
        if op == "StridedSlice":
            return self._slice(node, timed, rank)
        return self._reshape(node, timed) if op == "Reshape" else None

    def _broadcast(self, node: Node, timed: dict[int, Timed]) -> Timed | None:
        shapes = [self._shape(value) for value in node.inputs]
        (from_end, *others) = {each.axis - len(shapes[at]) for at, each in timed.items()}
        rest = [shape for at, shape in enumerate(shapes) if at not in timed]
        if others or any(len(shape) >= -from_end and shape[from_end] != 1 for shape in rest):
            return None
        return replace(next(iter(timed.values())), axis=max(map(len, shapes)) + from_end)

    def _slice(self, node: Node, timed: Timed, rank: int) -> Timing | None:
        bounds = [self._analysis[value].array.tolist() for value in node.inputs[1:]]  # type: ignore[union-attr]
        key = list(slice_key(node, *bounds))
        at = key.index(...) if ... in key else len(key)
        key[at : at + 1] = [slice(None, None, 1)] * (rank - sum(k not in (None, ...) for k in key))
        place = [i for i, item in enumerate(key) if item is not None][timed.axis]
        if key[place] in (-1, slice(-1, None, 1)) and timed.merged_from is None:
            return Summary()
        if key[place] not in (slice(None, None, 1), slice(0, None, 1)):
            return None
        return replace(timed, axis=sum(not isinstance(item, int) for item in key[:place]))

    def _reshape(self, node: Node, timed: Timed) -> Timed | None:
        """Only the batch and the time may be merged, and parted again."""
        before, after = self._shape(node.inputs[0]), self._shape(node.output)

        def size(dims: tuple[int | None, ...]) -> float:
            return math.prod(math.nan if dim is None else dim for dim in dims)  # Equals nothing.

        if (source := timed.merged_from) is None:
            if timed.axis > 1:
                return None
            if len(after) == len(before) - 1 and size(after[1:]) == size(before[2:]):
                return Timed(0, node.inputs[0])
            fits = size(after[2:]) == size(before[2:]) and shapes_compatible(after[:2], before[:2])
            return timed if fits else None
        if timed.axis:
            return None
        if (
            None not in after[1:]
            and size(after[1:]) == size(before[1:])
            and len(after) <= len(before)
        ):
            return timed
        fits = size(after[2:]) == size(before[1:]) and shapes_compatible(
            after[:2], self._shape(source)[:2]
        )
        original = self.timings[source]
        return original if fits and isinstance(original, Timed) else None
