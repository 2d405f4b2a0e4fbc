"""The name by which a user knows a layer."""

import re
from itertools import islice

from prelite_passes.ir import Function, Node
from prelite_passes.recurrent.recurrence import LAYER_NAME

_PLUMBING = re.compile(
    r"(?i)((stateful|stateless)?(partitionedcall|while|if|case)|cond|scan|blocklstm.*|lowered_\w+|cudnnrnn.*)(_\d+)?"
)
_SEARCHED_NODES = 200


def layer_name(function: Function, node: Node) -> str:
    """The innermost name scope around a node that is not TensorFlow's own."""
    if isinstance(given := node.attrs.get(LAYER_NAME), str):
        return given
    scopes = [scope for scope in node.name.split("/") if scope and not _PLUMBING.fullmatch(scope)]
    if not scopes:
        return node.name.rpartition("/")[2] or function.name or node.op
    # Keras 3 numbers each scope once more, so that the layer `lstm` runs in `lstm_1`.
    unnumbered = re.sub(r"_\d+$", "", scopes[-1])
    owners = _variable_scopes(node)
    return unnumbered if unnumbered in owners and scopes[-1] not in owners else scopes[-1]


def _variable_scopes(node: Node) -> set[str]:
    """The parts of the name of the variable that is nearest to the node's last operands."""
    nearest = [node]
    for each in islice(nearest, _SEARCHED_NODES):
        if each.op == "VarHandleOp":
            return set((each.attrs.get("debug_name") or each.name).split("/"))
        scope = node.name.rpartition("/")[0]
        nearest += [
            value.node
            for value in reversed(each.inputs)
            if value.node.op == "VarHandleOp" or value.node.name.startswith(scope)
        ]
    return set()
