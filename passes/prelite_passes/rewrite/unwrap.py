"""Giving a function of the `tf_executor` dialect the shape that a GraphDef has."""

from prelite_passes.analysis.effects import Effects
from prelite_passes.ir import Function, Module, Rewriter
from prelite_passes.ir.opcodes import WRAPPERS
from prelite_passes.rewrite.splice import Splicer

_SINK = "tf_executor.NextIteration.Sink"


def unwrap_executor(module: Module, function: Function, effects: Effects) -> None:
    """Replace each island by its nodes, and merge the two halves of each NextIteration."""
    while wrappers := [node for node in function.body.nodes if node.op in WRAPPERS]:
        with Rewriter(module, function) as rewriter:
            splicer = Splicer(rewriter, effects)
            for node in wrappers:
                splicer.splice(node, node.regions[0][0], [], ordered=False, fenced=True)
    nodes = function.body.nodes
    for sink in (node for node in nodes if node.op == _SINK):
        source = sink.inputs[0].node
        source.op, source.inputs, source.controls = "NextIteration", sink.inputs[1:], sink.controls
        del source.outputs[1:]
    function.body.nodes = [node for node in nodes if node.op != _SINK]
