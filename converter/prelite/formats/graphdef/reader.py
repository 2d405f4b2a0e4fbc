"""Reading a GraphDef message into the IR. Each part keeps the message that it came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from prelite.formats.graphdef import op_registry
from prelite.formats.graphdef.attributes import ProtoAttributes
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Attributes,
    Block,
    Function,
    FunctionRef,
    Module,
    Node,
    Result,
    Shape,
    ShapeAttr,
    Type,
    Value,
)
from prelite_passes.ir.definitions import OpDefinition
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.opcodes import DIRECT_CALL, PLACEHOLDERS
from prelite_passes.ir.types import UNKNOWN

_INDEX = re.compile(r"[0-9]{1,9}")
_SCALAR_MEANS_SCALAR_SINCE = 22
"""Before this GraphDef version, a placeholder with no dimensions has an unknown shape."""


@dataclass(frozen=True, slots=True)
class ArgumentOrigin:
    proto: Any
    shape: Shape
    has_attributes: bool
    resource_id: int | None


def read_graph(graph: Any) -> Module:
    module = Module()
    module.graph.origin = graph
    library = graph.library
    callable_ops = {
        proto.signature.name: op_registry.read_definition(proto.signature)
        for proto in library.function
    }
    for proto in library.function:
        module.functions.add(_read_function(proto, callable_ops))
    module.gradients = {entry.function_name: entry.gradient_func for entry in library.gradient}
    for entry in library.registered_gradients:
        if function := module.functions.get(entry.gradient_func):
            function.public = True  # The loader registers it by name.
    _NodeReader(module.graph, callable_ops).read(graph.node)
    for node in module.graph.body.nodes:
        if node.op in PLACEHOLDERS and isinstance(shape := node.attrs.get("shape"), ShapeAttr):
            legacy = graph.versions.producer < _SCALAR_MEANS_SCALAR_SINCE and not shape.shape
            node.output.type = node.output.type.with_shape(None if legacy else shape.shape)
    return module


def _read_function(proto: Any, callable_ops: dict[str, OpDefinition]) -> Function:
    signature = proto.signature
    if not signature.name:
        raise PreliteError("a function of the library has no name")
    definition = callable_ops[signature.name]
    attrs = Attributes(source=ProtoAttributes(proto.attr))
    shapes = attrs.get("_input_shapes")
    if not isinstance(shapes, tuple) or len(shapes) != len(definition.inputs):
        shapes = (None,) * len(definition.inputs)
    arguments = [
        _read_argument(proto, position, port.type, shape)
        for position, (port, shape) in enumerate(zip(definition.inputs, shapes, strict=True))
    ]
    results = [
        Result(port.name, port.type, arg)
        for port, arg in zip(definition.outputs, signature.output_arg, strict=True)
    ]
    function = Function(
        signature.name, [Block(arguments)], results, attrs, dict(definition.defaults), origin=proto
    )
    reader = _NodeReader(function, callable_ops)
    reader.read(proto.node_def)
    if results and not proto.ret and not proto.node_def:
        function.is_declaration = True
        return function
    for result in results:
        if result.name not in proto.ret:
            raise PreliteError(f"nothing is returned as '{result.name}'", function.where())
        function.body.results.append(reader.single_value(proto.ret[result.name]))
    function.body.control_results = [
        reader.node_named(name, None) for _, name in sorted(proto.control_ret.items())
    ]
    return function


def _read_argument(proto: Any, position: int, type: Type, shape: Any) -> Value:
    arg = proto.signature.input_arg[position]
    has_attributes = position in proto.arg_attr
    attrs = Attributes(
        source=ProtoAttributes(proto.arg_attr[position].attr) if has_attributes else None
    )
    if isinstance(own := attrs.get("_output_shapes"), tuple) and own and shape is None:
        shape = own[0]
    type = type.with_shape(shape.shape if isinstance(shape, ShapeAttr) else None)
    resource_id = proto.resource_arg_unique_id.get(position)
    origin = ArgumentOrigin(arg, type.shape, has_attributes, resource_id)
    return Node(ARGUMENT, arg.name, (), [type], attrs, origin=origin).output


class _NodeReader:
    def __init__(self, function: Function, callable_ops: dict[str, OpDefinition]) -> None:
        self._function = function
        self._callable_ops = callable_ops
        self._nodes = {value.node.name: value.node for value in function.arguments}
        self._unsized: set[Node] = set()
        """Nodes whose outputs are known only from their uses."""
        if len(self._nodes) != len(function.arguments):
            raise PreliteError("two arguments have the same name", function.where())

    def read(self, protos: Iterable[Any]) -> None:
        nodes = self._function.body.nodes = [self._read_node(proto) for proto in protos]
        resolve = self._function_values if self._function.name else self._graph_values
        for node in nodes:
            for text in node.origin.input[:]:
                if text.startswith("^"):
                    node.controls = (*node.controls, self.node_named(text[1:], node))
                else:
                    node.inputs += resolve(text, node)

    def node_named(self, name: str, reader: Node | None) -> Node:
        if (node := self._nodes.get(name)) is None:
            raise PreliteError(f"its input '{name}' names no node", self._function.where(reader))
        return node

    def single_value(self, text: str) -> Value:
        values = self._function_values(text, None)
        if len(values) == 1:
            return values[0]
        name, _, port = text.partition(":")
        return _port_value(self._nodes[name], port)

    def _read_node(self, proto: Any) -> Node:
        op, name = proto.op, proto.name
        if name in self._nodes:
            raise PreliteError(f"two nodes are named '{name}'", self._function.where())
        attrs = Attributes(source=ProtoAttributes(proto.attr))
        if (definition := self._callable_ops.get(op)) is None:
            definition = op_registry.definition(op)
        types = None if definition is None else definition.output_types(attrs)
        if op in self._callable_ops:
            bound = {"f": attrs["f"]} if "f" in attrs else {}
            op, attrs["f"] = DIRECT_CALL, FunctionRef(op, bound)
        node = self._nodes[name] = Node(op, name, (), types or (), attrs, proto.device, proto)
        if types is None:
            self._unsized.add(node)
        return node

    def _graph_values(self, text: str, reader: Node) -> list[Value]:
        name, _, suffix = text.partition(":")
        producer = self.node_named(name, reader)
        if suffix and not _INDEX.fullmatch(suffix):
            raise self._no_output(text, reader)
        index = int(suffix or 0)
        if producer in self._unsized:
            return [_port_value(producer, str(index))]
        if index >= len(producer.outputs):
            raise self._no_output(text, reader)
        return [producer.outputs[index]]

    def _function_values(self, text: str, reader: Node | None) -> list[Value]:
        name, _, port = text.partition(":")
        producer = self.node_named(name, reader)
        if producer.op == ARGUMENT:
            is_element = port and producer.output.type.is_list
            if not is_element and port not in ("", "0"):  # A plain argument is a list of one.
                raise self._no_output(text, reader)
            return [_port_value(producer, port) if is_element else producer.output]
        if producer in self._unsized:
            return [_port_value(producer, port)]
        output, _, suffix = port.partition(":")
        if producer.op == DIRECT_CALL:
            definition = self._callable_ops[producer.attrs["f"].name]
            indices = definition.output_range(output, producer.attrs)
        else:
            registered = op_registry.definition(producer.op)
            indices = registered.output_range(output, producer.attrs) if registered else None
        if indices is not None and not suffix:
            return producer.outputs[indices.start : indices.stop]
        if indices is None or not _INDEX.fullmatch(suffix) or int(suffix) >= len(indices):
            raise self._no_output(text, reader)
        return [producer.outputs[indices[int(suffix)]]]

    def _no_output(self, text: str, reader: Node | None) -> PreliteError:
        message = f"its input '{text}' names no output of that node"
        return PreliteError(message, self._function.where(reader))


def _port_value(node: Node, port: str) -> Value:
    for value in node.outputs:
        if value.port == port:
            return value
    node.outputs.append(Value(node, len(node.outputs), UNKNOWN, port))
    return node.outputs[-1]
