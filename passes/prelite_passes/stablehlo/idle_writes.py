"""Dropping the writes to variables that change no result.

A JAX function cannot write a variable. So Keras passes it every seed and moving mean, and assigns
what comes back, even in inference. While those writes stand, the weights are not constants.
"""

from collections import defaultdict

from prelite_passes.analysis.effects import Effects
from prelite_passes.analysis.flow import inference_functions, live_nodes
from prelite_passes.analysis.variables import variable_handles
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.ir import Module, Node, Rewriter
from prelite_passes.ir.traversal import operands
from prelite_passes.ops.effects import Effect
from prelite_passes.pipeline import Context

_READ, _WRITE = "ReadVariableOp", "AssignVariableOp"


def drop_idle_writes(module: Module, context: Context) -> None:
    """Remove the writes to variables that change no result.

    The graph must already be simplified.
    """
    graph, readers = module.graph, defaultdict(list)
    for function in inference_functions(module):
        for node in live_nodes(module, function):
            for value in operands(node):
                readers[value.node].append(node)
    effects, idle = Effects(module, context.ops), list[Node]()

    def reaches_only(reads: list[Node], writes: list[Node]) -> bool:
        pending, seen = list(reads), {*reads, *writes}
        for node in pending:
            if node in module.anchors or effects.of(node) == Effect.WRITES:
                return False
            pending += (new := [each for each in dict.fromkeys(readers[node]) if each not in seen])
            seen.update(new)
        return bool(module.anchors)

    for handles in variable_handles(module).values():
        users = [node for _, handle in handles for node in readers[handle.node]]
        reads, writes = ([node for node in users if node.op == op] for op in (_READ, _WRITE))
        is_plain = len(reads) + len(writes) == len(users) and all(f is graph for f, _ in handles)
        keeps_value = all(write.inputs[1].node in reads for write in writes)
        if is_plain and (keeps_value or reaches_only(reads, writes)):
            idle += writes
    with Rewriter(module, graph) as rewriter:
        for write in idle:
            rewriter.substitute(write, [], write.controls)
    context.remarks.count("idle writes dropped", len(idle))
    Simplify().run(module, context)
