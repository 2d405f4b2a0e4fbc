"""Dropping the side of a TensorFlow 1 Switch that a constant or a default never takes."""

from collections.abc import Callable

from prelite_passes.analysis.constants import tensor_of
from prelite_passes.control_flow.extraction import become_copy, forward_order
from prelite_passes.ir import Function, Module, Node, Value
from prelite_passes.ir.opcodes import ENTERS, IDENTITIES, MERGES, NEXT_ITERATIONS, SWITCHES

_LOGIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys((*IDENTITIES - {"IdentityN"}, "PlaceholderWithDefault", "Squeeze"), int),
    "Cast": int,
    "LogicalNot": lambda value: not value,
    "LogicalAnd": lambda first, second: first and second,
    "LogicalOr": lambda first, second: first or second,
    "Equal": lambda first, second: first == second,
}


def fold_switches(module: Module, function: Function, nodes: list[Node]) -> int:
    """Turn each Switch with a known predicate into a copy, and return how many there were.

    The nodes on the sides not taken are removed from the function.
    """
    known: dict[Value, int] = {}
    dead: set[Node] = set()
    taken: dict[Node, int] = {}
    fed = set(module.feeds)

    def is_dead(value: Value) -> bool:
        return value.node in dead or taken.get(value.node, value.index) != value.index

    order = forward_order(nodes)
    for node in order:
        forward = [value for value in node.inputs if value.node.op not in NEXT_ITERATIONS]
        dies = all if node.op in MERGES and forward else any
        if dies(map(is_dead, forward)) or (
            node.op not in MERGES and dead.intersection(node.controls)
        ):
            dead.add(node)
        elif node.op in SWITCHES and len(node.inputs) == 2:
            if (side := known.get(node.inputs[1])) is not None:
                taken[node] = side if 0 <= side < len(node.outputs) else len(node.outputs) - 1
            if node.inputs[0] in known:
                known |= dict.fromkeys(node.outputs, known[node.inputs[0]])
        elif (value := _value(node, known, module)) is not None and node.output not in fed:
            known[node.output] = value
    ends = [*function.body.results, *(v for v in module.fetches if isinstance(v, Value))]
    ends += [value for each in module.signatures.values() for value in each.outputs.values()]
    if not taken or any(map(is_dead, ends)):
        return 0
    for node in (node for node in order if node not in dead):
        node.controls = [each for each in node.controls if each not in dead]
        if node.op in MERGES and len(live := [v for v in node.inputs if not is_dead(v)]) == 1:
            become_copy(node, live[0], node.controls)
    for node, side in taken.items():
        node.outputs = [node.outputs[side]]
        node.output.index, type, is_reference = 0, node.output.type, node.op == "RefSwitch"
        become_copy(node, node.inputs[0], node.controls)
        if is_reference and str(node.inputs[0].type.dtype).endswith("_ref"):
            node.op, node.output.type = "RefIdentity", type
    function.body.nodes = [node for node in function.body.nodes if node not in dead]
    function.body.control_results = [n for n in function.body.control_results if n not in dead]
    return len(taken)


def _value(node: Node, known: dict[Value, int], module: Module) -> int | None:
    """Return the node's value if it is a known flag or a small whole number, or else None."""
    if node.op == "Const":
        tensor = tensor_of(node.output, module)
        is_flag = (
            tensor is not None and tensor.shape == () and str(tensor.dtype) in ("bool", "int32")
        )
        return int(tensor.array) if is_flag and tensor and tensor.array is not None else None
    if not node.inputs or not all(value in known for value in node.inputs):
        return None
    values = [known[value] for value in node.inputs]
    if node.op in ENTERS and node.attrs.get("is_constant"):
        return values[0]
    if node.op == "Cast" and values[0] not in (0, 1):
        return None
    return int(_LOGIC[node.op](*values)) if node.op in _LOGIC else None
