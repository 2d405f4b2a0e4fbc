"""Leaving out of a file what only people read."""

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite import flatbuffer
from prelite.tflite.compaction import compact

_READ_BY_RUNTIMES = (flatbuffer.MIN_RUNTIME_VERSION, b"reduced_precision_support")


def stripped(original: schema.ModelT) -> schema.ModelT:
    """The signatures keep their names, and so do their ports."""
    model = flatbuffer.editable_copy(original)
    model.description = None
    model.metadata = [each for each in model.metadata if each.name in _READ_BY_RUNTIMES]
    variables = flatbuffer.variable_names(model)
    for graph in model.subgraphs:
        graph.name = None
        for tensor in graph.tensors:
            tensor.name = None
            if tensor.quantization and tensor.quantization.scale is None:
                tensor.quantization = None
        for options in (op.builtinOptions for op in graph.operators):
            if isinstance(options, schema.VarHandleOptionsT):
                number = variables.index((options.container or b"", options.sharedName))
                options.container, options.sharedName = b"", b"%d" % number
    compact(model)
    return model
