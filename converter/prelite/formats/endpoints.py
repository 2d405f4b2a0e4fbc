"""The values of a graph that are fed and fetched."""

from collections.abc import Sequence

from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Node, Value
from prelite_passes.ir.opcodes import PLACEHOLDERS
from prelite_passes.ir.traversal import sinks
from prelite_passes.ir.types import UNKNOWN
from prelite_passes.pipeline.base import nearest


class GraphIndex:
    """Finds a graph's nodes and values by the names that TensorFlow's Session takes."""

    def __init__(self, module: Module) -> None:
        self._nodes = {node.name: node for node in module.graph.body.nodes}

    def node(self, text: str, role: str) -> Node:
        name = text.removeprefix("^").partition(":")[0]
        if name not in self._nodes:
            raise PreliteError(f"{role} '{text}' names no node", hint=nearest(name, self._nodes))
        return self._nodes[name]

    def value(self, text: str, role: str) -> Value:
        node, port = self.node(text, role), text.partition(":")[2] or "0"
        for value in node.outputs:
            if port == (str(value.index) if value.port is None else value.port):
                return value
        if any(value.port is None for value in node.outputs) or not port.isdecimal():
            raise PreliteError(f"{role} '{text}' names no output of that node")
        # The op is unregistered, so only its uses tell what outputs it has.
        node.outputs.append(Value(node, len(node.outputs), UNKNOWN, port))
        return node.outputs[-1]


def set_endpoints(module: Module, feeds: Sequence[str], fetches: Sequence[str]) -> None:
    """Set the module's feeds and fetches from their names.

    Without `fetches`, every node that nothing consumes is an output.
    """
    body = module.graph.body
    index = GraphIndex(module)
    placeholders = [node.output for node in body.nodes if node.op in PLACEHOLDERS]
    named = [index.value(text, "feed") for text in feeds]
    module.feeds = list(dict.fromkeys([*module.feeds, *named, *placeholders]))
    if fetches:
        module.fetches = [
            index.value(text, "fetch") if ":" in text else index.node(text, "fetch")
            for text in fetches
        ]
    elif not module.signatures:
        ends = [*sinks(body)]
        # Every iterator of TensorFlow 1 comes with such a node, whether or not anything fetches it.
        module.fetches = [node for node in ends if node.op != "IteratorToStringHandle"]
        module.anchors.update(ends)
    for end in (*module.feeds, *module.fetches):
        module.anchors.add(end.node if isinstance(end, Value) else end)
