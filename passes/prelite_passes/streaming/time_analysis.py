"""This module follows the time axis through a graph, and applies each op's streaming rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prelite_passes.ir import Module, Node, Uses, Value
from prelite_passes.ir.opcodes import HELD_LAYER, WHILES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.streaming import (
    layout,
    pointwise,
    pooling,
    recurrences,
    resizing,
    slicing,
    windows,
)
from prelite_passes.streaming.attention.rules import on_pairs
from prelite_passes.streaming.axis_links import POINTWISE, REDUCING, axis_links
from prelite_passes.streaming.dependence import (
    BACKWARDS,
    Dependence,
    FirstStepError,
    NotStreamable,
    NotStreamableError,
    Pairs,
    PerStep,
    Summary,
    Timing,
)
from prelite_passes.streaming.site import Attention, Edit, Site
from prelite_passes.streaming.sizes import Sizes

_WINDOW_RULES = {
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), windows.pad),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative", "Conv3D"), windows.convolution),
    **dict.fromkeys(("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"), pooling.pool),
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear"), resizing.resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), resizing.shuffle_pixels),
    "Conv2DBackpropInput": windows.transposed_convolution,
}
_STATEFUL_RULES = {HELD_LAYER: recurrences.layer, **dict.fromkeys(WHILES, recurrences.loop)}


class TimeAnalysis:
    """The analysis finds how each value depends on time, and the edits that each node needs.

    A value that does not depend on the steps has no entry in `dependences`. `offset` is the number
    of steps that the stream takes before the first step of the model's window.
    """

    def __init__(
        self, module: Module, sizes: Sizes, axes: Mapping[Value, int], offset: int = 0
    ) -> None:
        self.sizes, self.axes, self._uses = sizes, axes, Uses(module.graph)
        start = Timing(lag=offset, shortfall=offset)
        self.dependences: dict[Value, Dependence] = {
            v: PerStep(a, timing=start) for v, a in axes.items()
        }
        self.edits: dict[Node, list[Edit]] = {}
        self.capacities: dict[Node, int] = {}
        """These nodes are defined only for so many input steps."""
        self.attentions: dict[Node, Attention] = {}
        self._merged_axes: dict[Value, int] = {}
        for node in in_execution_order(module.graph.body):
            operands = [self.dependences.get(value) for value in node.inputs]
            if node.op == "IdentityN":
                self.dependences.update(
                    {v: t for v, t in zip(node.outputs, operands, strict=True) if t}
                )
            elif any(operands) and node.op not in ("Shape", "Rank"):
                found = zip(node.outputs, self._infer(node, operands), strict=False)
                self.dependences.update(
                    {value: dependence for value, dependence in found if dependence}
                )

    def _infer(self, node: Node, operands: list[Dependence | None]) -> Sequence[Dependence | None]:
        """Return how each result of the node depends on time, and record the node's edits."""
        count = len(node.outputs)
        if refusals := [each for each in operands if isinstance(each, NotStreamable)]:
            if all(
                isinstance(t, NotStreamable) and t.is_first_step for t in filter(None, operands)
            ):
                return [None if node.op in ("ZerosLike", "OnesLike") else refusals[0]] * count
            return [replace(refusals[0], is_first_step=False)] * count
        if node.op == "Sum" and self._sums_zeros_over_time(node, operands[0]):
            return [None]
        sequences = {at: each for at, each in enumerate(operands) if isinstance(each, PerStep)}
        summaries = [each for each in operands if isinstance(each, Summary)]
        pairs = {at: each for at, each in enumerate(operands) if isinstance(each, Pairs)}
        if not (sequences or pairs):
            history = max(each.history for each in summaries)
            return [Summary(all(each.slides for each in summaries), history)] * count
        if summaries:
            return [NotStreamable(node, "mixes each step with a summary of all steps")] * count
        self._merged_axes |= {node.inputs[at]: each.axis for at, each in sequences.items()}
        site = Site(node, sequences, self.sizes, self._merged_axes, self.dependences)
        found: Sequence[Dependence | None]
        try:
            if pairs:
                found = [on_pairs(site, axis_links(node, self.sizes), pairs)] * count
            elif rule := _STATEFUL_RULES.get(node.op):
                found = rule(site)
            else:
                found = [self._apply_rule(site)] * count
            if node.op.startswith("FusedBatchNorm"):
                found = found[:1]  # The other results are statistics, which have no time axis.
            for value, dependence in zip(node.outputs, found, strict=False):
                if isinstance(dependence, PerStep):
                    self.sizes.require_fixed_or_batch(value, dependence.axis)
        except NotStreamableError as error:
            return [NotStreamable(node, str(error), isinstance(error, FirstStepError))] * count
        self.edits[node] = site.edits
        if site.capacity is not None:
            self.capacities[node] = site.capacity
        if site.attention:
            self.attentions[node] = site.attention
        return found

    def _apply_rule(self, site: Site) -> Dependence:
        """Apply the rule for an op that is neither a recurrent layer nor a loop."""
        node, has_one_sequence = site.node, len(site.sequences) == 1
        if (
            has_one_sequence
            and node.op in _WINDOW_RULES
            and site.position == 2 * ("Backprop" in node.op)
        ):
            return _WINDOW_RULES[node.op](site)
        if (
            has_one_sequence
            and site.position == 0
            and (dependence := self._apply_time_axis_rule(site))
        ):
            return dependence
        return pointwise.follow(site)

    def _apply_time_axis_rule(self, site: Site) -> Dependence | None:
        """Apply the rule for an op that may act on the time axis. Return None if it does not."""
        node, axis = site.node, site.first.axis
        if node.op in ("StridedSlice", "Slice"):
            return slicing.cut(site)
        if node.op == "TensorListStack":
            site.edits.append(lambda _: node.attrs.update(num_elements=-1))
            return site.first
        if node.op == "Reshape":
            return layout.reshape(site, is_flatten=self._feeds_matmul(node.output))
        if node.op == "ReverseSequence":
            acts_on_time = node.attrs.get("seq_dim") == axis
        elif node.op == "Squeeze":
            dropped = node.attrs.get("squeeze_dims") or ()
            acts_on_time = axis in [each % site.rank for each in dropped]
        else:
            has_axes = node.op in ("ReverseV2", "GatherV2", "Cumsum", *REDUCING)
            acts_on_time = has_axes and axis in self.sizes.axes(node.inputs[-1], site.rank)
        if not acts_on_time:
            return None
        if node.op in ("ReverseSequence", "ReverseV2"):
            raise NotStreamableError(BACKWARDS)
        if node.op == "Cumsum":
            return recurrences.running_sum(site)
        return windows.frames(site) if node.op == "GatherV2" else layout.head(site)

    def _sums_zeros_over_time(self, node: Node, dependence: Dependence | None) -> bool:
        """Return whether the Sum adds up zeros over time, as Keras 2 does for an initial state."""
        if node.inputs[0].node.op != "ZerosLike" or not isinstance(dependence, PerStep):
            return False
        return (
            self.sizes.facts[node.inputs[1]].scalar() == dependence.axis
            and not dependence.merged_from
        )

    def _feeds_matmul(self, value: Value) -> bool:
        """Return whether a matrix product reads the value, as Dense does behind Flatten.

        Pointwise ops and concatenations may stand between them.
        """
        pending, seen = [value], set[Node]()
        while pending:
            for reader in set(self._uses.readers(pending.pop())) - seen:
                seen.add(reader)
                if "MatMul" in reader.op:
                    return True
                if reader.op in POINTWISE or reader.op == "ConcatV2":
                    pending += reader.outputs
        return False
