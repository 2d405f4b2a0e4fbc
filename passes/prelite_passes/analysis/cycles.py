"""Graphs that no order of execution can run."""

from graphlib import CycleError, TopologicalSorter

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.opcodes import NEXT_ITERATIONS
from prelite_passes.ir.traversal import dependencies

_SHOWN = 6


def check_acyclic(module: Module) -> None:
    """Refuse a cycle, unless it is a TensorFlow 1 loop."""
    for function in module.all_functions():
        for block in function.blocks:
            edges = {n: dependencies(n) for n in block.nodes if n.op not in NEXT_ITERATIONS}
            try:
                TopologicalSorter(edges).prepare()
            except CycleError as error:
                cycle = error.args[1]
                path = " -> ".join(node.name for node in cycle[:_SHOWN])
                raise PreliteError(
                    f"the graph has a cycle with no NextIteration: {path}"
                    + (" -> ..." if len(cycle) > _SHOWN else ""),
                    function.where(cycle[0]),
                    "a node cannot depend on its own result; export the model again",
                ) from None
