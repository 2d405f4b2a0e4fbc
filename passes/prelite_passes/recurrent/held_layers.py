"""Layers that wait in the graph as single nodes, until the graph around them has been changed."""

from dataclasses import replace

from prelite_passes.analysis.inference import Analysis
from prelite_passes.ir import Node, Opaque, Type, Uses, Value
from prelite_passes.ir.opcodes import HELD_LAYER
from prelite_passes.ir.types import FLOAT32
from prelite_passes.recurrent.recurrence import Mask, Output, Outputs, Recurrence
from prelite_passes.rewrite.builder import Builder

ROLES = (Output.SEQUENCE, Output.LAST, Output.HIDDEN, Output.CELL)
"""The outputs of a held layer's node.

Its operands are the steps, the states, the mask and the output that a masked first step repeats.
"""


def hold(b: Builder, layer: Recurrence) -> Outputs:
    mask = [b.wrap(layer.mask.keep)] if layer.mask else []
    mask += [layer.first_output(b)] if layer.mask and layer.mask.held else []
    types = [Type(FLOAT32, (layer.steps, layer.batch, layer.cell.units)), *[layer.state_type] * 3]
    inputs = [layer.steps_in_order(b), *layer.states, *mask]
    results = b.unchecked(HELD_LAYER, inputs, types, layer=Opaque(layer), units=layer.cell.units)
    # The nodes that replace it are named after it, and the op's name is not valid in a GraphDef.
    results[0].value.node.name = b.fresh_name("layer")
    return dict(zip(ROLES, results, strict=True))


def layer_of(node: Node) -> Recurrence:
    layer: Recurrence = node.attrs["layer"].content
    return layer


def state_slots(node: Node) -> list[tuple[str, int, Value]]:
    """Return each state's suffix, its position among the operands, and its final output."""
    count = len(layer_of(node).states)
    slots = [("h", 1, node.outputs[2]), ("c", 2, node.outputs[3])][:count]
    return [*slots, ("output", count + 2, node.outputs[1])] if node.inputs[count + 2 :] else slots


def release(node: Node, analysis: Analysis, uses: Uses) -> Recurrence:
    """Return a held node's layer, with the operands and shapes that the node has now."""
    layer = layer_of(node)
    steps, *rest = node.inputs
    states, mask = rest[: len(layer.states)], rest[len(layer.states) :]
    length, batch, _ = analysis[steps].shape or (None, None, None)
    return replace(
        layer,
        input=steps,
        steps=length,
        batch=batch,
        states=states,
        constant_states=[analysis[state].constant for state in states],
        readers={value: ROLES[value.index] for value in filter(uses.is_used, node.outputs)},
        time_major=True,
        backwards=False,
        mask=Mask(*mask) if mask else None,
    )
