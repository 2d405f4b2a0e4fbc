"""Following the time axis through a graph, to prove that no step depends on a much later one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prelite_passes.ir import Module, Node, Uses, Value
from prelite_passes.ir.opcodes import HELD_LAYER, IDENTITIES, WHILES
from prelite_passes.ir.traversal import in_execution_order
from prelite_passes.streaming import (
    images,
    layout,
    pointwise,
    pooling,
    recurrences,
    slicing,
    windows,
)
from prelite_passes.streaming.probe import Probe
from prelite_passes.streaming.site import Edit, Site
from prelite_passes.streaming.timing import (
    Clock,
    FirstStepError,
    Summary,
    Tangled,
    TangledError,
    Timed,
    Timing,
)

_WINDOWS = {
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), windows.pad),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative", "Conv3D"), windows.convolution),
    **dict.fromkeys(("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"), pooling.pool),
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeBilinear"), images.resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), images.shuffle_pixels),
    "Conv2DBackpropInput": windows.transposed_convolution,
}
_CARRIERS = {HELD_LAYER: recurrences.layer, **dict.fromkeys(WHILES, recurrences.loop)}


class Timeline:
    """`timings` has nothing for a value that does not depend on the steps."""

    def __init__(
        self, module: Module, probe: Probe, axes: Mapping[Value, int], lead_in: int = 0
    ) -> None:
        """The stream has had `lead_in` steps before the first one of the model's window."""
        self.probe, self._uses = probe, Uses(module.graph)
        start = Clock(lag=lead_in, short=lead_in)
        self.timings: dict[Value, Timing] = {v: Timed(a, clock=start) for v, a in axes.items()}
        self.edits: dict[Node, list[Edit]] = {}
        self._merged_axes: dict[Value, int] = {}
        for node in in_execution_order(module.graph.body):
            given = [self.timings.get(value) for value in node.inputs]
            if node.op == "IdentityN":
                self.timings.update({v: t for v, t in zip(node.outputs, given, strict=True) if t})
            elif any(given) and node.op not in ("Shape", "Rank"):
                found = zip(node.outputs, self._follow(node, given), strict=False)
                self.timings.update({value: timing for value, timing in found if timing})

    def _follow(self, node: Node, given: list[Timing | None]) -> Sequence[Timing | None]:
        count = len(node.outputs)
        if tangled := [each for each in given if isinstance(each, Tangled)]:
            if all(isinstance(t, Tangled) and t.is_first_step for t in filter(None, given)):
                return [None if node.op in ("ZerosLike", "OnesLike") else tangled[0]] * count
            return [replace(tangled[0], is_first_step=False)] * count
        if node.op == "Sum" and self._sums_zeros_over_time(node, given[0]):
            return [None]
        timed = {at: each for at, each in enumerate(given) if isinstance(each, Timed)}
        summaries = [each for each in given if isinstance(each, Summary)]
        if not timed:
            history = max(each.history for each in summaries)
            return [Summary(all(each.slides for each in summaries), history)] * count
        if summaries:
            return [Tangled(node, "mixes each step with what later steps give")] * count
        self._merged_axes |= {node.inputs[at]: each.axis for at, each in timed.items()}
        site = Site(node, timed, self.probe, self._merged_axes)
        try:
            carrier = _CARRIERS.get(node.op)
            found = carrier(site) if carrier else [self._through(site)] * count
        except TangledError as error:
            return [Tangled(node, str(error), isinstance(error, FirstStepError))] * count
        self.edits[node] = site.edits
        return found[:1] if node.op.startswith("FusedBatchNorm") else found  # Then come statistics.

    def _through(self, site: Site) -> Timing:
        node, is_alone = site.node, len(site.timed) == 1
        if is_alone and node.op in _WINDOWS and site.position == 2 * ("Backprop" in node.op):
            return _WINDOWS[node.op](site)
        if is_alone and site.position == 0 and (timing := self._on_the_time_axis(site)):
            return timing
        if node.op not in pointwise.MOVERS:
            site.align()
        if timing := pointwise.through(site):
            return timing
        raise TangledError

    def _on_the_time_axis(self, site: Site) -> Timing | None:
        node, axis = site.node, site.first.axis
        if node.op in ("StridedSlice", "Slice"):
            return slicing.cut(site)
        if node.op == "TensorListStack":
            site.edits.append(lambda _: node.attrs.update(num_elements=-1))
            return site.first
        if node.op == "Reshape":
            return layout.reshape(site, is_flatten=self._feeds_a_matrix(node.output))
        if node.op == "ReverseSequence" and node.attrs.get("seq_dim") == axis:
            raise TangledError("runs backwards in time")
        if node.op == "Squeeze":
            dropped = node.attrs.get("squeeze_dims") or ()
            is_on_time = axis in [each % len(site.shape) for each in dropped]
        else:
            has_axes = node.op in ("ReverseV2", "GatherV2", "Cumsum", *pointwise.REDUCING)
            is_on_time = has_axes and axis in self.probe.axes(node.inputs[-1], len(site.shape))
        if not is_on_time:
            return None
        if node.op == "ReverseV2":
            raise TangledError("runs backwards in time")
        if node.op == "Cumsum":
            return recurrences.running_sum(site)
        return windows.frames(site) if node.op == "GatherV2" else layout.head(site)

    def _sums_zeros_over_time(self, node: Node, timing: Timing | None) -> bool:
        """As Keras 2 does to shape an initial state."""
        if node.inputs[0].node.op != "ZerosLike" or not isinstance(timing, Timed):
            return False
        return self.probe.facts[node.inputs[1]].scalar() == timing.axis and not timing.merged_from

    def _feeds_a_matrix(self, value: Value) -> bool:
        return any(
            self._feeds_a_matrix(each.outputs[0]) if each.op in IDENTITIES else "MatMul" in each.op
            for each in self._uses.readers(value)
        )
