"""Results of a branch or a loop's body that share a tensor, which LiteRT gets wrong.

IF points each result at the caller's buffer, so a tensor that is two results fills only one. WHILE
writes the results over the operands in turn, so one that is another operand may be read too late.
Nor does IF fill a result that follows from shapes alone, which is computed before the branch runs.

This is mended in the file, since the converter itself merges equal computations and drops copies.
"""

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import COPIES, Subgraph

_Op = schema.BuiltinOperator
_SHAPE_OPS = (_Op.SHAPE, _Op.RANK)
_HANDLES = (schema.TensorType.RESOURCE, schema.TensorType.VARIANT)


def separate_results(model: schema.ModelT) -> None:
    for graph in model.subgraphs:
        caller = Subgraph(model, graph)
        for op in caller.ops(schema.BuiltinOperator.IF):
            for number in op.builtinOptions.thenSubgraphIndex, op.builtinOptions.elseSubgraphIndex:
                _separate(Subgraph(model, model.subgraphs[number]), is_loop=False)
        for op in caller.ops(schema.BuiltinOperator.WHILE):
            body = model.subgraphs[op.builtinOptions.bodySubgraphIndex]
            _separate(Subgraph(model, body), is_loop=True)


def _separate(subgraph: Subgraph, *, is_loop: bool) -> None:
    graph = subgraph.graph
    inputs = list(graph.inputs or ())
    seen = set() if is_loop else _known_before_running(subgraph)
    for place, tensor in enumerate(list(graph.outputs or ())):
        is_shared = inputs[place] != tensor if is_loop and tensor in inputs else tensor in seen
        seen.add(tensor)
        if is_shared and graph.tensors[tensor].type not in _HANDLES:
            subgraph.copy_output(place)


def _known_before_running(subgraph: Subgraph) -> set[int]:
    """The computed tensors that depend on shapes and constants alone."""
    known: set[int] = set()
    for op in subgraph.graph.operators or ():
        reads_shape = builtin_code(subgraph.model, op) in _SHAPE_OPS
        is_copy = builtin_code(subgraph.model, op) in COPIES
        inputs = [] if is_copy else [each for each in op.inputs or () if each >= 0]
        if reads_shape or (inputs and all(t in known or subgraph.is_constant(t) for t in inputs)):
            known.update(op.outputs)
    return known
