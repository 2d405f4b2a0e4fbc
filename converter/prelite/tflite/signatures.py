"""The signatures of a TFLite file, and their inputs and outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.common.calls import Ports

STORED: dict[int, Any] = {
    schema.TensorType.INT8: np.int8,
    schema.TensorType.INT16: np.int16,
    schema.TensorType.UINT8: np.uint8,
}
"""The types in which a quantized input or output is held."""


def signature_def(model: schema.ModelT, name: str) -> schema.SignatureDefT:
    for entry in model.signatureDefs or ():
        if entry.signatureKey.decode() == name:
            return entry
    raise ValueError(f"the file has no signature '{name}'")


def ports(model: schema.ModelT, signature: str) -> list[Mapping[str, schema.TensorT]]:
    """The input tensors and the output tensors, by name."""
    entry = signature_def(model, signature)
    tensors = model.subgraphs[entry.subgraphIndex].tensors
    return [
        {port.name.decode(): tensors[port.tensorIndex] for port in side or ()}
        for side in (entry.inputs, entry.outputs)
    ]


def scale_and_zero(tensor: schema.TensorT | None) -> tuple[float, int] | None:
    if tensor is None or tensor.type not in STORED or tensor.quantization is None:
        return None
    if (scale := tensor.quantization.scale) is None or len(scale) != 1:
        return None
    return float(scale[0]), int(tensor.quantization.zeroPoint[0])


def add_aliases(model: schema.ModelT, aliases: Mapping[str, str]) -> None:
    """Give the signature that each value names a second name, the key, on the same subgraph."""
    signatures = {entry.signatureKey.decode(): entry for entry in model.signatureDefs}
    for alias, name in aliases.items():
        original = signatures[name]
        signatures[alias] = schema.SignatureDefT(
            inputs=original.inputs,
            outputs=original.outputs,
            signatureKey=alias.encode(),
            subgraphIndex=original.subgraphIndex,
        )
    model.signatureDefs = list(signatures.values())


def output_names(model: schema.ModelT) -> dict[str, list[str]]:
    """The outputs of each signature."""
    return {
        entry.signatureKey.decode(): [output.name.decode() for output in entry.outputs or ()]
        for entry in model.signatureDefs or ()
    }


def order_ports(model: schema.ModelT, signature: str, ports: Ports) -> None:
    """The converter leaves them in no useful order, and C++, Java and Micro apps go by index."""
    entry = signature_def(model, signature)
    graph = model.subgraphs[entry.subgraphIndex]

    def ordered(tensors: list[int], named: list[Any], names: tuple[str, ...]) -> list[int]:
        by_name = {port.name.decode(): port.tensorIndex for port in named}
        first = [by_name[name] for name in names if name in by_name]
        return list(dict.fromkeys([*first, *tensors]))

    graph.inputs = ordered(graph.inputs or [], entry.inputs or [], ports.inputs)
    graph.outputs = ordered(graph.outputs or [], entry.outputs or [], ports.outputs)
