"""An identity that the converter cannot fold.

It is a composite that becomes a custom op, which is taken out of the converted file again.
The barrier of `guard-rewrites` is an ordinary op, which the converter folds on a constant.
"""

from prelite_passes.analysis.interfaces import FOLDING_BARRIER
from prelite_passes.ir import FunctionRef, Module, NodeList, Type, Value
from prelite_passes.ir.node_list import add_function
from prelite_passes.ir.tfl import opcodes, tensors


def add_barrier(module: Module, made: NodeList, value: Value, type: Type) -> Value:
    function = add_function(module, "folding_barrier", [type], lambda b, xs: [b.identity(xs[0])])
    function.attrs["_implements"] = FunctionRef(FOLDING_BARRIER, {"tfl_fusable_op": True})
    return made.node("PartitionedCall", [value], [type], f=FunctionRef(function.name)).output


def remove_folding_barriers(module: Module) -> None:
    """Remove the folding barriers from a module of the `tfl` dialect."""
    for function in module.functions:
        body, sources = function.body, dict[Value, Value]()
        for node in body.nodes:
            node.inputs = [sources.get(value, value) for value in node.inputs]
            if node.op == opcodes.CUSTOM and opcodes.operator_name(node) == FOLDING_BARRIER:
                sources[node.output] = node.inputs[0]
        if sources:
            body.nodes = [node for node in body.nodes if sources.keys().isdisjoint(node.outputs)]
            tensors.set_results(function, [sources.get(value, value) for value in body.results])
