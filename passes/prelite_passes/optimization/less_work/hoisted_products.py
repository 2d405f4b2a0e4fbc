"""Moving the projection of a loop's sequence into the loop, for a runtime that copies operands."""

from collections import Counter

from prelite_passes.ir import Function, Module, Node, Uses
from prelite_passes.ir.calls import references
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import is_static
from prelite_passes.optimization.budget import SizeBudget
from prelite_passes.optimization.graph_rewrites import rewrites_graph
from prelite_passes.pipeline import Context
from prelite_passes.targets import Target


@rewrites_graph(because="Micro's WHILE copies each operand three times in every iteration")
def project_inside_loops(
    module: Module, context: Context, target: Target, budget: SizeBudget
) -> int:
    """Move a dense layer into the loop that reads its result row by row.

    This applies if the layer widens the sequence, so that the loop then carries the narrow one.
    """
    if not target.table.has_arena:
        return 0
    callers = Counter(name for function in module.functions for _, name in references(function))
    count, pending = 0, list(module.functions)
    while pending:
        function = pending.pop()
        uses = Uses(function)
        for loop in (node for node in opcodes.operators(function) if node.op == opcodes.WHILE):
            condition, body = (module.functions[loop.attrs[key].name] for key in ("cond", "body"))
            if callers[condition.name] + callers[body.name] > 2:
                continue
            for at, value in enumerate(loop.inputs):
                is_private = uses.readers(value) == [loop] and not uses.is_returned(value)
                if not (is_private and _widens(value.node)) or uses.is_used(loop.outputs[at]):
                    continue
                if gather := _sole_read(condition, body, at):
                    _move(dense := value.node, gather, body)
                    function.body.nodes.remove(dense)
                    loop.inputs[at] = dense.inputs[0]
                    for each in loop.outputs[at], condition.arguments[at], body.arguments[at]:
                        each.type = dense.inputs[0].type
                    tensors.set_results(body, body.body.results)
                    tensors.drop_unused_tensors(function)
                    pending.append(body)  # A loop over blocks hands its rows to an inner loop.
                    count += 1
    return count


def _widens(node: Node) -> bool:
    """Whether the node is a float dense layer with stored weights, which makes each row longer."""
    if node.op != "tfl.fully_connected" or not tensors.is_float(node.output):
        return False
    given, made = node.inputs[0].type.shape, node.output.type.shape
    stored = (each for each in node.inputs[1:] if not tensors.is_absent(each))
    if not (given and made and is_static(made)) or not all(map(tensors.is_constant, stored)):
        return False
    return len(given) > 2 and given[:-1] == made[:-1] and 0 < (given[-1] or 0) < (made[-1] or 0)


def _sole_read(condition: Function, body: Function, position: int) -> Node | None:
    """Return the GATHER that reads this operand's rows, if nothing else in the loop uses it.

    The body must pass the operand on unchanged.
    """
    sequence = body.arguments[position]
    returned = [at for at, value in enumerate(body.body.results) if value is sequence]
    if returned != [position] or Uses(condition).is_used(condition.arguments[position]):
        return None
    match Uses(body).readers(sequence):
        case [Node(op="tfl.gather") as gather] if is_static(gather.output.type.shape):
            reads_rows = not (gather.attrs.get("axis") or gather.attrs.get("batch_dims"))
            return gather if reads_rows else None
    return None


def _move(dense: Node, gather: Node, body: Function) -> None:
    """`gather` becomes a copy of the dense layer, which reads a new GATHER of the narrow rows."""
    wide = gather.output.type
    shape = (*(wide.shape or ())[:-1], *(dense.inputs[0].type.shape or ())[-1:])
    rows = tensors.new_operator(
        gather.op, gather.name, gather.inputs, wide.with_shape(shape), axis=0, batch_dims=0
    )
    stored = [
        Node(each.node.op, each.node.name, (), [each.type], each.node.attrs.copy()).output
        for each in dense.inputs[1:]
    ]
    gather.op, gather.name, gather.attrs = dense.op, dense.name, dense.attrs.copy()
    gather.inputs = [rows, *stored]
    names, at = Names(node.name for node in body.body.nodes), body.body.nodes.index(gather)
    for value in gather.inputs:
        value.node.name = names.fresh(value.node.name)
    body.body.nodes[at:at] = [value.node for value in gather.inputs]
