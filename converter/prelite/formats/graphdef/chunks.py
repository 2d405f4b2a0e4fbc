"""Writing the IR as a binary GraphDef, in pieces."""

from collections.abc import Iterator
from typing import Any

from prelite.formats.graphdef import wire
from prelite.formats.graphdef.encoding import to_binary
from prelite.formats.graphdef.wire import Piece
from prelite.formats.graphdef.writer import write_graph
from prelite_passes.ir import Module, Node


def binary_chunks(module: Module) -> list[Piece]:
    encoded = module.graph.body.origin
    if not isinstance(encoded, wire.Encoded) or not (large := encoded.large_nodes()):
        return [to_binary(write_graph(module))]
    graph = write_graph(module, leave_blank=large)

    def body(number: int, nodes: list[Node], protos: Any) -> Iterator[Piece]:
        for node, proto in zip(nodes, protos, strict=True):
            piece = to_binary(proto) if proto.op or not node.op else large[id(node.origin)][1]
            yield from wire.field(number, [piece])
        del protos[:]

    # A message's fields may come in any order, so the rest of each message can follow its nodes.
    pieces = list(body(wire.GRAPH_NODE, module.graph.body.nodes, graph.node))
    if graph.HasField("library"):
        library: list[Piece] = []
        for function, proto in zip(module.functions, graph.library.function, strict=True):
            nodes = list(body(wire.FUNCTION_NODE, function.body.nodes, proto.node_def))
            library += wire.field(wire.LIBRARY_FUNCTION, [to_binary(proto), *nodes])
        graph.library.ClearField("function")
        pieces += wire.field(wire.GRAPH_LIBRARY, [*library, to_binary(graph.library)])
        graph.ClearField("library")
    return [*pieces, to_binary(graph)]
