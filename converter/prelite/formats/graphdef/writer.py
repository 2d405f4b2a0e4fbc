"""Writing the IR as a GraphDef message. What no pass touched is copied from the message read."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from prelite.formats import schema
from prelite.formats.graphdef import op_registry
from prelite.formats.graphdef.attributes import (
    ProtoAttributes,
    write_attributes,
    write_value,
    write_values,
)
from prelite.formats.graphdef.reader import ArgumentOrigin
from prelite_passes.errors import PreliteError
from prelite_passes.ir import AttrRef, Function, Module, Node, ShapeAttr, Type, Value
from prelite_passes.ir.calls import definition_of
from prelite_passes.ir.derived import missing_attributes
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.names import Names
from prelite_passes.ir.opcodes import DIRECT_CALL

_PRODUCER_VERSION = 1882
"""The version for graphs that came with none.

Old versions give placeholders' shapes another meaning.
"""


def write_graph(module: Module, graph: Any = None, leave_blank: Collection[int] = ()) -> Any:
    """Fill the empty GraphDef `graph`, or a new one.

    A node that is as it was read stays an empty NodeDef if its origin's `id` is in `leave_blank`.
    """
    graph = schema.message("GraphDef")() if graph is None else graph
    gradients = {}
    if isinstance(read := module.graph.origin, type(graph)):
        gradients = {entry.function_name: entry for entry in read.library.gradient}
        copy_fields(read, graph, except_for=("node", "library"))
        if read.HasField("library"):
            graph.library.SetInParent()
            copy_fields(read.library, graph.library, except_for=("function", "gradient"))
    else:
        graph.versions.producer = module.graph.attrs.get("producer", _PRODUCER_VERSION)
    _FunctionWriter(module, module.graph, leave_blank).write_nodes(graph.node)
    for function in module.functions:
        _FunctionWriter(module, function, leave_blank).write_function(graph.library.function.add())
    for name, gradient in module.gradients.items():
        entry = graph.library.gradient.add()
        entry.MergeFrom(gradients.get(name, type(entry)()))
        entry.function_name, entry.gradient_func = name, gradient
    return graph


def copy_fields(source: Any, target: Any, except_for: Collection[str]) -> None:
    """Copy a message, unknown fields included, without ever copying its large parts."""
    for field, value in source.ListFields():
        if field.name in except_for:
            continue
        if hasattr(value, "MergeFrom"):  # A message, or a repeated field.
            getattr(target, field.name).MergeFrom(value)
            if hasattr(value, "SetInParent"):
                getattr(target, field.name).SetInParent()
        else:
            setattr(target, field.name, value)
    if len(UnknownFieldSet(source)):
        rest = type(source)()
        rest.CopyFrom(source)
        for field, _ in rest.ListFields():
            rest.ClearField(field.name)
        target.MergeFrom(rest)


def tensor_name(value: Value) -> str:
    """How a graph's value is named from outside."""
    return f"{value.node.name}:{value.index if value.port is None else value.port}"


def short_name(value: Value) -> str:
    """Return the value's name as users write it, with no `:0`."""
    return tensor_name(value).removesuffix(":0")


class _FunctionWriter:
    def __init__(self, module: Module, function: Function, leave_blank: Collection[int]) -> None:
        self._leave_blank = leave_blank
        self._module = module
        self._function = function
        self._node_class = schema.message("NodeDef")
        self._ports: dict[str, list[str]] = {}

    def write_function(self, proto: Any) -> None:
        function = self._function
        read = function.origin if isinstance(function.origin, type(proto)) else None
        if read is not None:
            rebuilt = ("signature", "attr", "arg_attr", "resource_arg_unique_id", "node_def", "ret")
            copy_fields(read, proto, except_for=(*rebuilt, "control_ret"))
            copy_fields(read.signature, proto.signature, except_for=("input_arg", "output_arg"))
        proto.signature.name = function.name
        write_attributes(function.attrs, proto.attr)
        self._write_arguments(proto, read)
        self._write_results(proto, read)
        self._write_control_results(proto, read)
        self.write_nodes(proto.node_def)
        if read is None:
            definitions = (
                definition_of(self._module, node, op_registry.OPS) for node in function.body.nodes
            )
            proto.signature.is_stateful = any(not d or d.is_stateful for d in definitions)

    def write_nodes(self, protos: Any) -> None:
        for node in self._function.body.nodes:
            try:
                self._write_node(node, protos.add())
            except PreliteError as error:
                raise PreliteError(error.message, self._function.where(node), error.hint) from None

    def _write_node(self, node: Node, proto: Any) -> None:
        read = node.origin if isinstance(node.origin, self._node_class) else None
        attrs = node.attrs
        if read is not None:
            if id(read) in self._leave_blank and self._is_as_read(node, read):
                return
            proto.CopyFrom(read)
        proto.name, proto.op, proto.device = node.name, node.op, node.device
        if node.op == DIRECT_CALL:
            target = attrs["f"]
            proto.op = target.name
            attrs = attrs.without("f")
            attrs.update(target.attrs)
        write_attributes(attrs, proto.attr, prefilled=read is not None)
        is_new = not isinstance(attrs.source, ProtoAttributes)
        if (is_new or attrs.removed_keys()) and node.op != DIRECT_CALL:
            self._complete_attributes(node, proto, with_defaults=is_new)
        if "_class" in proto.attr:
            self._drop_lost_colocations(proto.attr["_class"].list.s)
        inputs = self._inputs(node)
        if read is None or not self._is_spelled_by(inputs, read.input[:]):
            proto.input[:] = inputs

    def _inputs(self, node: Node) -> list[str]:
        return [*map(self._reference, node.inputs), *[f"^{each.name}" for each in node.controls]]

    def _is_as_read(self, node: Node, read: Any) -> bool:
        return (
            (node.name, node.op, node.device) == (read.name, read.op, read.device)
            and isinstance(node.attrs.source, ProtoAttributes)
            and not node.attrs.edited_keys()
            and (
                "_class" not in read.attr
                or self._lost_groups.isdisjoint(read.attr["_class"].list.s)
            )
            and self._is_spelled_by(self._inputs(node), read.input[:])
        )

    def _is_spelled_by(self, ours: list[str], read: list[str]) -> bool:
        if ours == read:
            return True
        return _same_references(ours, [each for text in read for each in self._elements(text)])

    def _elements(self, text: str) -> list[str]:
        """Expand a reference `node:output`, which in a function stands for all of that output."""
        name, _, output = text.partition(":")
        ports = self._ports.get(name, ())
        return [f"{name}:{port}" for port in ports if port.startswith(f"{output}:")] or [text]

    def _complete_attributes(self, node: Node, proto: Any, *, with_defaults: bool) -> None:
        if (definition := op_registry.definition(node.op)) is None:
            return
        missing = missing_attributes(node, definition)
        if not with_defaults:  # Add only what a pass took out to have it derived again.
            missing = {key: missing[key] for key in node.attrs.removed_keys() if key in missing}
        else:
            missing = {
                k: v for k, v in definition.defaults.items() if k not in node.attrs
            } | missing
        write_values(missing, proto.attr)

    def _drop_lost_colocations(self, groups: Any) -> None:
        if not self._lost_groups.isdisjoint(groups):
            groups[:] = [group for group in groups if group not in self._lost_groups]

    @cached_property
    def _lost_groups(self) -> set[bytes]:
        """The colocation groups named after nodes that a pass removed."""
        function = self._function
        protos = getattr(function.origin, "node_def" if function.name else "node", ())
        lost = {proto.name for proto in protos} - {node.name for node in function.body.nodes}
        return {f"loc:@{name}".encode() for name in lost}

    def _reference(self, value: Value) -> str:
        node = value.node
        if value.port is not None:
            is_first = value.port == "0" and not self._function.name
            return f"{node.name}:{value.port}" if value.port and not is_first else node.name
        if not self._function.name:
            return f"{node.name}:{value.index}" if value.index else node.name
        if node.op == ARGUMENT:
            return node.name
        if node.name not in self._ports:
            self._ports[node.name] = self._port_names(node)
        if value.index >= len(self._ports[node.name]):
            raise PreliteError(f"{node.op} has no output {value.index}", self._function.where(node))
        return f"{node.name}:{self._ports[node.name][value.index]}"

    def _port_names(self, node: Node) -> list[str]:
        if (definition := definition_of(self._module, node, op_registry.OPS)) is None:
            raise PreliteError(
                f"the outputs of '{node.op}' have no names, since TensorFlow does not know that op",
                self._function.where(node),
            )
        if not any(port.type.is_list for port in definition.outputs):
            return [f"{port.name}:0" for port in definition.outputs]
        attrs = {**missing_attributes(node, definition), **node.attrs}
        return [
            f"{port.name}:{index}"
            for port in definition.outputs
            for index in range(len(port.expand(attrs, definition.defaults) or ()))
        ]

    def _write_arguments(self, proto: Any, read: Any) -> None:
        arguments = self._function.arguments
        reshaped = read is None or len(arguments) != len(read.signature.input_arg)
        for position, value in enumerate(arguments):
            node = value.node
            origin = node.origin if isinstance(node.origin, ArgumentOrigin) else None
            _write_port(node.name, value.type, origin and origin.proto, proto.signature.input_arg)
            if node.attrs or (origin and origin.has_attributes):
                write_attributes(node.attrs, proto.arg_attr[position].attr)
            if origin and origin.resource_id is not None:
                proto.resource_arg_unique_id[position] = origin.resource_id
            if value.type.shape != (origin.shape if origin else None):
                shapes = (ShapeAttr(value.type.shape),)
                write_value(shapes, proto.arg_attr[position].attr["_output_shapes"])
                reshaped = True
        has_shapes = any(value.type.shape is not None for value in arguments)
        if reshaped and (has_shapes or "_input_shapes" in proto.attr):
            every_shape = tuple(ShapeAttr(value.type.shape) for value in arguments)
            write_value(every_shape, proto.attr["_input_shapes"])

    def _write_results(self, proto: Any, read: Any) -> None:
        function = self._function
        for result in function.results:
            origin = result.origin if hasattr(result.origin, "DESCRIPTOR") else None
            _write_port(result.name, result.type, origin, proto.signature.output_arg)
        for result, value in zip(function.results, function.body.results, strict=False):
            text = self._reference(value)
            as_read = read.ret.get(result.name) if read is not None else None
            proto.ret[result.name] = as_read if _same_references([text], [as_read or ""]) else text

    def _write_control_results(self, proto: Any, read: Any) -> None:
        wanted = [node.name for node in self._function.body.control_results]
        if read is not None and set(wanted) == set(read.control_ret.values()):
            proto.control_ret.update(read.control_ret)
            return
        names = Names(result.name for result in self._function.results)
        entries = {names.fresh(name): name for name in wanted}
        proto.control_ret.update(entries)
        proto.signature.control_output[:] = entries


def _write_port(name: str, type: Type, read: Any, args: Any) -> None:
    arg = args.add()
    if read is not None:
        arg.CopyFrom(read)
    arg.name, arg.is_ref = name, type.is_ref
    arg.number_attr, arg.type_list_attr = type.number_attr, type.type_list_attr
    arg.type_attr = type.dtype.name if isinstance(type.dtype, AttrRef) else ""
    arg.type = getattr(type.dtype, "code", 0)


def _same_references(ours: list[str], read: Sequence[str]) -> bool:
    """Whether two lists of inputs name the same values.

    `node` and `node:0` are one value, and the spelling that was read is kept.
    """
    return len(ours) == len(read) and all(
        a == b or a.removesuffix(":0") == b.removesuffix(":0")
        for a, b in zip(ours, read, strict=True)
    )
