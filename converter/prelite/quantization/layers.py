"""The layers of a file, as far as the names of its tensors tell them."""

import re
from collections.abc import Iterator, Mapping

from ai_edge_litert import schema_py_generated as schema

from prelite.tflite.flatbuffer import builtin_code
from prelite.tflite.subgraph import Subgraph

Place = tuple[int, int]
"""The index of a subgraph, and that of an op in it."""

_CALLS = re.compile(r"((Stateful)?PartitionedCall(_\d+)?[/:]?\d*)+")
_MOST_OPS_IN_A_LAYER = 12
"""A scope with more is a block of layers."""


def layers_of(model: schema.ModelT) -> dict[str, list[Place]]:
    """A loop is one layer with all that it runs."""
    loops = dict(_loop_owners(model))
    paths = {
        (number, position): _path(model, graph, op)
        for number, graph in enumerate(model.subgraphs)
        for position, op in enumerate(graph.operators or ())
        if number not in loops
    }
    sizes: dict[tuple[str, ...], int] = {}
    for path in paths.values():
        for depth in range(1, len(path) + 1):
            sizes[path[:depth]] = sizes.get(path[:depth], 0) + 1

    def name(path: tuple[str, ...]) -> str:
        scopes = (path[:depth] for depth in range(2 if len(path) > 2 else 1, len(path) + 1))
        own = next((each for each in scopes if sizes[each] <= _MOST_OPS_IN_A_LAYER), path)
        return "/".join(own[1:] if len(path) > 2 else own)

    names = {place: name(path) for place, path in paths.items()}
    layers: dict[str, list[Place]] = {}
    for number, graph in enumerate(model.subgraphs):
        for position in range(len(graph.operators or ())):
            owner = number, position
            while owner[0] in loops:
                owner = loops[owner[0]]
            layers.setdefault(names[owner], []).append((number, position))
    return layers


def name_last_layers(model: schema.ModelT, sources: Mapping[str, Mapping[str, str]]) -> None:
    """Older converters leave weights nameless. `sources` has the node behind each output."""
    for entry in model.signatureDefs:
        subgraph = Subgraph(model, model.subgraphs[entry.subgraphIndex])
        for port in entry.outputs:
            source = sources.get(entry.signatureKey.decode(), {}).get(port.name.decode())
            writer = subgraph.writer(port.tensorIndex)
            operands = (
                [subgraph.graph.tensors[n] for n in writer.inputs[1:] if n >= 0] if writer else []
            )
            if source and all((each.name or b"").startswith(b"arith.") for each in operands):
                for number, each in enumerate(operands):
                    each.name = f"{source};{number}".encode()


def _loop_owners(model: schema.ModelT) -> Iterator[tuple[int, Place]]:
    for number, graph in enumerate(model.subgraphs):
        for position, op in enumerate(graph.operators or ()):
            if builtin_code(model, op) == schema.BuiltinOperator.WHILE:
                yield op.builtinOptions.bodySubgraphIndex, (number, position)
                yield op.builtinOptions.condSubgraphIndex, (number, position)


def _path(model: schema.ModelT, graph: schema.SubGraphT, op: schema.OperatorT) -> tuple[str, ...]:
    """An output has lost its name to the signature, so then the op's last operand speaks for it."""
    for index in (*(op.outputs or ())[:1], *reversed(op.inputs or ())):
        text = (graph.tensors[index].name or b"").decode(errors="replace").partition(";")[0]
        if index >= 0 and (name := _CALLS.sub("", text)) and not name.startswith("arith."):
            is_result = index in (op.outputs or ())
            is_stored = model.buffers[graph.tensors[index].buffer].data is not None
            return (*name.split("/"),) if is_result or is_stored else (f"after {name}",)
    return (f"op {graph.operators.index(op)}",)
