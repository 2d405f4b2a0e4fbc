"""Making a file's inner tensors its outputs, so that any runtime shows them."""

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite.signatures import signature_def

_Type = schema.TensorType
_READABLE = (_Type.FLOAT32, _Type.INT32, _Type.INT64, _Type.INT16, _Type.INT8, _Type.UINT8)


def port_name(number: int) -> str:
    return f"prelite/inner{number}"


def expose(model: schema.ModelT, signature: str, tensors: Sequence[int] | None = None) -> None:
    """Give each tensor, or else each that an op computes, the output `port_name(position)`."""
    entry = signature_def(model, signature)
    graph = model.subgraphs[entry.subgraphIndex]
    if tensors is None:
        written = (each for op in graph.operators for each in op.outputs or ())
        entries = ((each, graph.tensors[each]) for each in written)
        tensors = [each for each, t in entries if t.type in _READABLE and not t.isVariable]
    for number, tensor in enumerate(tensors):
        entry.outputs.append(schema.TensorMapT(port_name(number).encode(), tensor))
    graph.outputs = list(dict.fromkeys([*graph.outputs, *tensors]))
