"""The smallest and largest value of each tensor, as calibration keeps them in a file."""

from ai_edge_litert import schema_py_generated as schema

Ranges = dict[tuple[int, int], tuple[float, float]]
"""By the index of the subgraph and that of the tensor."""


def read_ranges(model: schema.ModelT) -> Ranges:
    return {
        (number, index): (float(found.min[0]), float(found.max[0]))
        for number, graph in enumerate(model.subgraphs)
        for index, tensor in enumerate(graph.tensors or ())
        if (found := tensor.quantization) and found.min is not None and len(found.min)
    }


def widen(ranges: Ranges, more: Ranges) -> None:
    for key, (low, high) in more.items():
        before = ranges.get(key, (low, high))
        ranges[key] = min(before[0], low), max(before[1], high)


def write_ranges(model: schema.ModelT, ranges: Ranges) -> None:
    for (number, index), (low, high) in ranges.items():
        tensors = model.subgraphs[number].tensors
        if tensors[index].type == schema.TensorType.FLOAT32:
            tensors[index].quantization = schema.QuantizationParametersT(min=[low], max=[high])
