"""Detecting that a SavedModel was exported for training, not for inference."""

from prelite_passes.analysis.constants import constant_of
from prelite_passes.analysis.flow import live_nodes
from prelite_passes.ir import Module, Node, Uses


def sign_of_training(module: Module) -> tuple[Node, str] | None:
    """Return a node that shows training mode and a phrase for what it does, or None.

    The node runs on every call. Calls must have been inlined.
    """
    uses = Uses(module.graph)
    for node in live_nodes(module, module.graph):
        if node.op.startswith("FusedBatchNorm") and node.attrs.get("is_training", True):
            if node.attrs.get("exponential_avg_factor", 1.0) != 1.0:  # Layer norm uses the op too.
                return node, "normalizes by the batch's own statistics"
        elif "RandomUniform" in node.op and "dropout" in node.name.lower():
            rates = (constant_of(v, module) for n in uses.readers(node.output) for v in n.inputs)
            if all(rate is None or rate.any() for rate in rates):
                return node, "drops values at random"
        elif node.op.startswith("Assign") and "AssignMovingAvg" in node.name:
            return node, "updates a batch normalization's averages"
    return None
