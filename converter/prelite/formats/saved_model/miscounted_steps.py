"""Detecting a TimeDistributed layer that Keras 3 exported with the batch as its number of steps."""

from prelite_passes.analysis.constants import constant_of
from prelite_passes.ir import Module, Node, Value

_LOOP = "/pfor/all_indices"


def miscounting_layers(module: Module) -> list[str]:
    """Return the TimeDistributed layers that take the batch size for their number of steps.

    Keras maps a layer over a range only if the steps are open. Call this before any folding.
    """
    found = []
    for function in module.graph, *module.functions:
        nodes = {node.name: node for node in function.body.nodes}
        for scope in (name.removesuffix(_LOOP) for name in nodes if name.endswith(_LOOP)):
            steps, turned = nodes.get(f"{scope}/range"), nodes.get(f"{scope}/transpose")
            if steps and turned and _counts_rows(steps, turned.inputs[0], module):
                found.append(scope.rpartition("/")[2])
    return list(dict.fromkeys(found))


def _counts_rows(steps: Node, batch: Value, module: Module) -> bool:
    limit = steps.inputs[1].node if steps.op == "Range" else steps
    if limit.op != "StridedSlice":
        return limit.op == "Const"
    shape, axis = limit.inputs[0].node, constant_of(limit.inputs[1], module)
    return shape.op == "Shape" and shape.inputs[0] is batch and axis is not None and not axis.any()
