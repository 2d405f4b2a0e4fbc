"""Outputs whose size depends on values, as that of a detector's boxes does.

Such a tensor keeps its memory when it becomes empty, and LiteRT's Python API then refuses to read
it. A copy of it is allocated in the ordinary way.
"""

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import Subgraph

_Op = schema.BuiltinOperator
_FILTERS = (
    _Op.WHERE,
    _Op.UNIQUE,
    _Op.NON_MAX_SUPPRESSION_V4,
    _Op.NON_MAX_SUPPRESSION_V5,
    _Op.RANGE,
    _Op.IF,
)
_RESIZERS = (
    *_FILTERS,
    _Op.STRIDED_SLICE,
    _Op.SLICE,
    _Op.RESHAPE,
    _Op.SPLIT_V,
    _Op.TILE,
    _Op.FILL,
    _Op.PAD,
    _Op.BROADCAST_TO,
    _Op.TOPK_V2,
    _Op.WHILE,
)


def copy_shrinking_outputs(model: schema.ModelT) -> None:
    filters = any(Subgraph(model, g).ops(code) for g in model.subgraphs for code in _FILTERS)
    for number in sorted({entry.subgraphIndex for entry in model.signatureDefs or ()}):
        subgraph = Subgraph(model, graph := model.subgraphs[number])
        for place, tensor in enumerate(list(graph.outputs)):
            writer, entry = subgraph.writer(tensor), graph.tensors[tensor]
            is_open = -1 in (entry.shapeSignature or ()) and subgraph.can_copy(tensor)
            # With static inputs, an open size can only come from values.
            inputs = (graph.tensors[each].shapeSignature or () for each in graph.inputs or ())
            may_shrink = filters or not any(-1 in each for each in inputs)
            if is_open and may_shrink and writer and builtin_code(model, writer) in _RESIZERS:
                subgraph.copy_output(place)
                copy = graph.tensors[graph.outputs[place]]
                copy.name, entry.name = entry.name, copy.name
                for signature in model.signatureDefs:
                    for port in signature.outputs if signature.subgraphIndex == number else ():
                        if port.tensorIndex == tensor and tensor not in graph.outputs:
                            port.tensorIndex = graph.outputs[place]
