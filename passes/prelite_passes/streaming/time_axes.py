"""This module decides which inputs are streamed, and brings the graph into known forms."""

from collections.abc import Iterator
from itertools import combinations, islice

from prelite_passes.analysis.inference import analyze
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.functions.inline import InlineFunctions
from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.opcodes import HELD_LAYER, WHILES
from prelite_passes.ir.traversal import ancestors
from prelite_passes.pipeline import Context
from prelite_passes.recurrent.held_layers import layer_of
from prelite_passes.streaming.attention import forms
from prelite_passes.streaming.attention.mask_inputs import mask_inputs, replace_with_ones
from prelite_passes.streaming.attention.relative_shift import restore_relative_positions
from prelite_passes.streaming.dependence import NotStreamable, Pairs, PerStep
from prelite_passes.streaming.dilations import restore_dilations
from prelite_passes.streaming.overlap_add import restore_overlaps
from prelite_passes.streaming.paddings import restore_paddings
from prelite_passes.streaming.sizes import Sizes
from prelite_passes.streaming.step_loops import normalize_loops
from prelite_passes.streaming.time_analysis import TimeAnalysis
from prelite_passes.streaming.time_distributed import merge_time_distributed

_CANONICALIZATIONS = (
    restore_dilations,
    merge_time_distributed,
    restore_overlaps,
    restore_paddings,
    normalize_loops,
    restore_relative_positions,
)
"""These rewrites bring patterns of several ops into forms that the streaming rules know."""
_MAX_STREAMED_INPUTS, _MAX_INPUT_CHOICES = 3, 16


def find_time(module: Module, context: Context, *, is_stateful: bool) -> TimeAnalysis:
    """Return the analysis for the time axes that suit the model.

    The inputs that feed a recurrent layer's sequence are streamed. Axis 1 is tried before axis 0.
    """

    def data_sources(node: Node) -> list[Node]:
        return [] if node.op in ("Shape", HELD_LAYER) else [value.node for value in node.inputs]

    if forms.drop_assertions(module):
        Simplify().run(module, context)
    inputs = [value for value in module.feeds if len(value.type.shape or ()) > 1]
    layers = [node for node in module.graph.body.nodes if node.op == HELD_LAYER]
    if not layers:
        return _find_time_without_layers(module, context, inputs)
    reached = ancestors([v.node for node in layers for v in _sequence_operands(node)], data_sources)
    found = []
    for axis in 1, 0:
        found.append(_analyze(module, context, {v: axis for v in inputs if v.node in reached}))
        if any(found[-1].dependences.get(node.inputs[0]) == PerStep(0) for node in layers):
            return found[-1]
    # A stateful model may already take one chunk per call, and then needs no time axis.
    return _analyze(module, context, {}) if is_stateful else found[0]


def drop_masks(
    module: Module, context: Context, time: TimeAnalysis
) -> tuple[TimeAnalysis, list[Value]]:
    """Replace the inputs that only mark padding with ones. Return the new analysis, and those."""
    dropped = []
    for mask in mask_inputs(module, time) if len(time.axes) > 1 else ():
        owners = [each for each in module.signatures.values() if mask in each.inputs.values()]
        others = (v for v in time.axes if v is not mask and v not in dropped)
        shared = (v for v in others if all(v in each.inputs.values() for each in owners))
        if like := next(shared, None):
            replace_with_ones(module, mask, like, analyze(module, context))
            dropped.append(mask)
    axes = {value: axis for value, axis in time.axes.items() if value not in dropped}
    return _analyze(module, context, axes) if dropped else time, dropped


def _find_time_without_layers(
    module: Module, context: Context, inputs: list[Value]
) -> TimeAnalysis:
    """Stream the inputs that have as many steps as the input of the highest rank.

    Time is axis 1, unless only axis 0 lets a loop stream. If attention does not stream with those
    inputs, it may with others: it also reads sequences that are given whole, such as an encoder's.
    """
    shapes = {value: value.type.shape or () for value in inputs}
    reference = max(shapes.values(), key=len, default=(0, 0))

    def along(axis: int) -> dict[Value, int]:
        return {value: axis for value, shape in shapes.items() if shape[axis] == reference[axis]}

    def streams_a_loop(time: TimeAnalysis) -> bool:
        return any(node.op in WHILES for node in time.edits)

    found, ops = _analyze(module, context, along(1)), {n.op for n in module.graph.body.nodes}
    if ops & {"Softmax", "Exp"} and len(inputs) > 1 and not _streams_attention(module, found):
        choices = (each for each in _input_choices(module, inputs) if each != found.axes)
        for axes in islice(choices, _MAX_INPUT_CHOICES):
            if _streams_attention(module, other := _analyze(module, context, axes)):
                return other
        found = _analyze(module, context, along(1))  # The other choices have edited the graph.
    if streams_a_loop(found) or ops.isdisjoint(WHILES):
        return found
    time_major = _analyze(module, context, along(0))
    return time_major if streams_a_loop(time_major) else _analyze(module, context, along(1))


def _input_choices(module: Module, inputs: list[Value]) -> Iterator[dict[Value, int]]:
    """Yield the sets of inputs that may be equally long, the smallest first.

    Inputs are chosen by name, and each signature has to be left one.
    """
    signatures = [
        {key: value for key, value in each.inputs.items() if value in inputs}
        for each in module.signatures.values()
    ]
    keys = list(dict.fromkeys(key for each in signatures for key in each))
    for count in range(1, min(len(keys), _MAX_STREAMED_INPUTS) + 1):
        for chosen in combinations(keys, count):
            values = [[each[key] for key in chosen if key in each] for each in signatures if each]
            lengths = {(value.type.shape or ())[1] for own in values for value in own}
            if all(values) and len(lengths) == 1:
                yield {value: 1 for own in values for value in own}


def _streams_attention(module: Module, time: TimeAnalysis) -> bool:
    outputs = (value for each in module.signatures.values() for value in each.outputs.values())
    is_refused = any(isinstance(time.dependences.get(v), NotStreamable | Pairs) for v in outputs)
    return bool(time.attentions) and not is_refused


def _analyze(module: Module, context: Context, axes: dict[Value, int]) -> TimeAnalysis:
    """Canonicalize the graph, and analyze it with these time axes."""
    sizes = Sizes(module, context, axes)
    while forms.take_branches_for_several_steps(module, sizes):
        InlineFunctions(level="aggressive").run(module, context)
        Simplify().run(module, context)
        sizes = Sizes(module, context, axes)
    while forms.restore_ranges(module, sizes):  # One form may hide the sizes that another needs.
        Simplify().run(module, context)
        sizes = Sizes(module, context, axes)
    for canonicalize in _CANONICALIZATIONS:
        if canonicalize(module, sizes):
            Simplify().run(module, context)
            sizes = Sizes(module, context, axes)
    # A stream takes whole strides only, so the rules may rely on a length that they divide.
    while (factor := sizes.missing_multiple()) > 1:
        sizes = Sizes(module, context, axes, sizes.multiple * factor)
    return TimeAnalysis(module, sizes, axes)


def _sequence_operands(layer: Node) -> list[Value]:
    """Return the layer's input sequence, and its mask if it has one."""
    count = len(layer_of(layer).states)
    return [layer.inputs[0], *layer.inputs[count + 1 : count + 2]]
