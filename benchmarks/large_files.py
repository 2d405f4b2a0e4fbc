"""Large TFLite files, written with LiteRT's schema alone."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from fixtures.small_files import Graph, serialize

OPS_IN_A_BLOCK = 4


def residual_chain(ops: int, width: int = 32) -> bytes:
    """Blocks of `x + tanh(dense(x)) * gain`. Each tensor has a range, as after calibration."""
    graph, shape = Graph(), (1, width)

    def activation() -> int:
        seen = schema.QuantizationParametersT(min=[-4.0], max=[4.0])
        return graph.tensor(shape, quantization=seen)

    graph.subgraph.inputs = [x := activation()]
    gain = graph.constant(np.full(width, (OPS_IN_A_BLOCK / ops) ** 0.5))
    for _ in range(ops // OPS_IN_A_BLOCK):
        weights = graph.random.standard_normal((width, width), np.float32) / width**0.5
        operands = x, weights, graph.random.normal(0, 0.1, width)
        options = schema.FullyConnectedOptionsT()
        y = graph.op("FULLY_CONNECTED", *operands, options=options, results=[activation()])
        y = graph.op("TANH", y, results=[activation()])
        y = graph.op("MUL", y, gain, options=schema.MulOptionsT(), results=[activation()])
        x = graph.op("ADD", x, y, options=schema.AddOptionsT(), results=[activation()])
    graph.subgraph.outputs = [x]
    return serialize(graph.model)
