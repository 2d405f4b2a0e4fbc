"""This is the streaming rule for ops through which the time axis runs unchanged.

Such an op needs no state of its own, so the rule finds the time axis of the result.
"""

from dataclasses import replace

from prelite_passes.ir.opcodes import IDENTITIES
from prelite_passes.streaming.attention import rules as attention
from prelite_passes.streaming.attention.subgraph import linked_axis
from prelite_passes.streaming.axis_links import PRODUCTS, Links, axis_links
from prelite_passes.streaming.dependence import NotStreamableError, Pairs, PerStep
from prelite_passes.streaming.site import Site
from prelite_passes.streaming.sizes import depends_on_length

_ZERO_PRESERVING = frozenset({*IDENTITIES, "EnsureShape", "ExpandDims", "Squeeze", "Transpose"})
"""These ops map zeros to zeros, so padding that the stream omits may stay omitted behind them."""


def follow(site: Site) -> PerStep | Pairs:
    """Return how the op's results depend on time, or refuse it if it may mix steps."""
    node, sizes = site.node, site.sizes
    links = axis_links(node, sizes)
    images = {links[at][each.axis] if at in links else None for at, each in site.sequences.items()}
    axes = {axis for axis in images if axis is not None}
    if axes != images:
        raise NotStreamableError
    dims = sizes.facts[node.outputs[0]].dims or ()
    if axes < (pair := _axes_of_a_lookup_for_pairs(site, links)):
        return _pairs(site, sorted(pair))
    if len(axes := axes | {at for at, dim in enumerate(dims) if depends_on_length(dim)}) > 1:
        return _pairs(site, sorted(axes))
    if node.op not in _ZERO_PRESERVING:
        site.align()
    (axis,) = axes
    if sizes.steps == 1 and dims and dims[axis] != 1:
        raise NotStreamableError  # The op repeats the only step.
    for position in sorted(links.keys() - site.sequences.keys()):
        if (own := linked_axis(node, position, links[position], axis, sizes)) is not None:
            attention.take_positions(site, position, own)
    if node.op == "BroadcastTo":
        site.require_separate_time_axis()
        shape, time_axis = sizes.shape(node.output), site.first.axis
        site.edits.append(
            lambda editor: editor.set_input(
                1, editor.sizes(shape, {axis: editor.input(0).size(time_axis)})
            )
        )
    return replace(site.first, axis=axis)


def _axes_of_a_lookup_for_pairs(site: Site, links: Links) -> set[int]:
    """Return the result's two axes, if a product reads a row of a table for each pair of steps.

    Where the length is fixed, no size shows that the second axis is that of the keys.
    """
    node, sizes = site.node, site.sizes
    if node.op not in PRODUCTS or not sizes.steps:
        return set()
    steps = (sizes.facts[node.inputs[site.position]].dims or ())[site.first.axis]
    for position in links.keys() - site.sequences.keys():
        lookup = node.inputs[position].node
        if lookup.op == "GatherV2" and sizes.facts[lookup.inputs[1]].dims == (steps, steps):
            own = axis_links(lookup, sizes).get(1, ())
            return {axis for at in own if (axis := links[position][at or 0]) is not None}
    return set()


def _pairs(site: Site, axes: list[int]) -> Pairs:
    """Describe the result of an op that combines each step with each other one."""
    site.require_separate_time_axis()
    if len(axes) > 2:
        raise NotStreamableError("combines more than two time axes")
    timings = [each.timing for each in site.sequences.values()]
    return Pairs((axes[0], axes[1]), attention.common_timing(timings), site.node)
