"""Reading a `.tflite` file into a module of the `tfl` dialect."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.formats.collector import collector_paused
from prelite.formats.tflite import flatbuffer, layout, options, tables, versions
from prelite.formats.tflite.constants import read_constant
from prelite.formats.tflite.flatbuffer import damaged
from prelite.formats.tflite.packed_files import read_packed_files
from prelite.formats.tflite.quantization import Constant, read_quantization
from prelite_passes.errors import PreliteError
from prelite_passes.ir import (
    Array,
    Attributes,
    Block,
    DType,
    Function,
    FunctionRef,
    Module,
    Node,
    Result,
    Shape,
    Tensor,
    Type,
    Value,
)
from prelite_passes.ir.calls import references
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.names import Names
from prelite_passes.ir.tfl import metadata, opcodes, tensors
from prelite_passes.ir.tfl.checks import check_tflite
from prelite_passes.ir.tfl.signatures import EntryPoint, set_signatures

MAX_RANK = 64
MAX_ELEMENTS = 2**56
"""With more elements, a tensor's size in bytes may not fit into 64 bits."""

_MODEL_FIELDS = (
    *("version", "operator_codes", "subgraphs", "description", "buffers", "metadata_buffer"),
    *("metadata", "signature_defs"),
)
_SUBGRAPH_FIELDS = "tensors", "inputs", "outputs", "operators", "name"
_OPERATOR_FIELDS = (
    *("opcode_index", "inputs", "outputs", "intermediates", "custom_options", "builtin_options"),
    *("builtin_options_type", "builtin_options2", "builtin_options2_type"),
    *("large_custom_options_offset", "large_custom_options_size"),
)
_TENSOR_FIELDS = "shape", "shape_signature", "has_rank", "type", "buffer", "name", "quantization"
_NO_BYTES = np.zeros(0, np.uint8)
_NEWER_FILE = "if a newer converter wrote it, upgrade ai-edge-litert"


class TfliteOrigin:
    """Marks a module that was read from a TFLite file."""


def read_tflite(content: bytes, file: str = "") -> Module:
    """Read a TFLite file. Constants are views of `content`. `file` is its name, for errors."""
    with _errors_in(file), collector_paused():
        model = flatbuffer.unpack(content)
        module = _read_model(model)
        if packed := read_packed_files(content, flatbuffer.end_of_buffers(model, content)):
            module.graph.attrs[metadata.PACKED_FILES] = tables.byte_tensor(packed)
        try:
            check_tflite(module)
        except PreliteError as error:
            raise damaged(f"{error.where}: {error.message}") from None
    return module


def read_ports(content: bytes) -> Module:
    """A module with the file's signatures and the types of their ports, but none of its ops.

    It is much quicker than `read_tflite`, which must have accepted the file before.
    """
    with flatbuffer.unpacking(content) as root:
        model = schema.ModelT(buffers=[schema.BufferT()], subgraphs=[])
        signatures = map(root.SignatureDefs, range(root.SignatureDefsLength()))
        model.signatureDefs = list(map(schema.SignatureDefT.InitFromObj, signatures))
        for number, stored in enumerate(map(root.Subgraphs, range(root.SubgraphsLength()))):
            own = [each for each in model.signatureDefs if each.subgraphIndex == number]
            model.subgraphs.append(_only_ports(stored, own) if own or not number else None)
        model.subgraphs = [graph or schema.SubGraphT() for graph in model.subgraphs]
    return _read_model(model)


def _only_ports(stored: Any, signatures: Sequence[schema.SignatureDefT]) -> schema.SubGraphT:
    inputs = list(map(stored.Inputs, range(stored.InputsLength())))
    outputs = list(map(stored.Outputs, range(stored.OutputsLength())))
    places = {index: at for at, index in enumerate(dict.fromkeys([*inputs, *outputs]))}
    graph = schema.SubGraphT([schema.TensorT.InitFromObj(stored.Tensors(each)) for each in places])
    for tensor in graph.tensors:
        tensor.buffer = 0
        if tensor.quantization:
            tensor.quantization.details = None
    graph.inputs, graph.outputs = ([places[each] for each in side] for side in (inputs, outputs))
    for entry in signatures:
        for port in (*(entry.inputs or ()), *(entry.outputs or ())):
            port.tensorIndex = places[port.tensorIndex]
    return graph


@contextmanager
def _errors_in(file: str) -> Iterator[None]:
    try:
        yield
    except PreliteError as error:
        raise PreliteError(error.message, file or error.where, error.hint) from None


def _item(items: Sequence[Any] | None, index: int, noun: str) -> Any:
    if items is None or not 0 <= index < len(items):
        raise damaged(f"it refers to {noun} {index}, and has {len(items or ())}")
    return items[index]


def _numbers(vector: Sequence[int] | Array | None) -> list[int]:
    return [] if vector is None else np.asarray(vector).tolist()


def _buffer(model: schema.ModelT, index: int) -> Array:
    data = _item(model.buffers, index, "buffer").data if index or model.buffers else None
    return _NO_BYTES if data is None else data


def _read_model(model: schema.ModelT) -> Module:
    if not model.subgraphs:
        raise PreliteError("the TFLite file holds no graph")
    module, taken = Module(origin=TfliteOrigin()), Names()
    names = [
        taken.fresh(tables.text_of(graph.name) or (f"subgraph{number}" if number else "main"))
        for number, graph in enumerate(model.subgraphs)
    ]
    text_of = cache(tables.text_of)
    functions = [
        module.functions.add(_SubgraphReader(model, graph, names, text_of).read(name))
        for graph, name in zip(model.subgraphs, names, strict=True)
    ]
    called = {name for function in functions for _, name in references(function)}
    places = [(_places(graph.inputs), _places(graph.outputs)) for graph in model.subgraphs]
    signatures = {}
    for entry in model.signatureDefs or ():
        inputs, outputs = _item(places, entry.subgraphIndex, "subgraph")
        if (key := tables.text_of(entry.signatureKey)) in signatures:
            raise damaged(f"two signatures are named '{key}'")
        signatures[key] = EntryPoint(
            functions[entry.subgraphIndex],
            _positions(entry.inputs, inputs),
            _positions(entry.outputs, outputs),
        )
    entries = {functions[0], *(entry.function for entry in signatures.values())}
    for function in functions:  # A delegate may run a subgraph that no op names.
        function.public = function in entries or function.name not in called
        if function in entries:
            for result, value in zip(function.results, function.body.results, strict=True):
                # Without signatures the tensor's name is the port's, so an empty one stays too.
                if (name := tensors.name_of(value)) or not signatures:
                    result.attrs[tensors.OUTPUT_NAME] = name
    set_signatures(module, signatures)
    module.graph.attrs.update(_module_attributes(model))
    return module


def _places(listed: Any) -> dict[int, list[int]]:
    """Map each tensor's index to its positions among a subgraph's inputs or outputs."""
    places: dict[int, list[int]] = {}
    for position, index in enumerate(_numbers(listed)):
        places.setdefault(index, []).append(position)
    return places


def _positions(
    ports: Sequence[schema.TensorMapT] | None, places: Mapping[int, list[int]]
) -> dict[str, int]:
    """Map each port's name to its position in the subgraph.

    Where a subgraph lists one tensor twice, the second port of that tensor gets the second
    position.
    """
    found, seen = {}, Counter[int]()
    for port in ports or ():
        name, own = tables.text_of(port.name), places.get(port.tensorIndex)
        if not own:
            raise damaged(
                f"the signature's port '{name}' is not an input or output of its subgraph"
            )
        found[name] = own[min(seen[port.tensorIndex], len(own) - 1)]
        seen[port.tensorIndex] += 1
    return found


def _module_attributes(model: schema.ModelT) -> dict[str, Any]:
    entries, fingerprint = [], cache(lambda: layout.fingerprint(model))
    for each in model.metadata or ():
        name = tables.text_of(each.name)
        entry = {"name": name, "data": Tensor.of(_buffer(model, each.buffer))}
        if name in layout.DEPENDENT_METADATA:
            entry["layout"] = fingerprint()
        if name != versions.MIN_RUNTIME_VERSION:  # The writer works it out again.
            entries.append(entry)
    unnamed = (Tensor.of(_buffer(model, index)) for index in _numbers(model.metadataBuffer))
    attrs = {
        metadata.DESCRIPTION: tables.text_of(model.description),
        metadata.METADATA: tuple(entries),
        metadata.UNNAMED_METADATA: tuple(unnamed),
        metadata.OTHER_FIELDS: tables.other_fields(model, _MODEL_FIELDS),
    }
    return {opcodes.SCHEMA_VERSION: model.version} | {k: v for k, v in attrs.items() if v}


class _SubgraphReader:
    def __init__(
        self,
        model: schema.ModelT,
        graph: schema.SubGraphT,
        names: Sequence[str],
        text_of: Callable[[bytes | None], str],
    ) -> None:
        self._model = model
        self._graph = graph
        self._function_names = names
        self._shared_text = text_of
        """Decodes a name once, however many ops or tensors refer to it."""
        self._nodes: list[Node] = []
        self._values: dict[int, Value] = {}
        self._parameters: set[int] = set()
        """The tensors that hold the scales of other tensors, and so are part of their types."""

    def read(self, name: str) -> Function:
        graph = self._graph
        arguments = [self._node(ARGUMENT, [index]).output for index in _numbers(graph.inputs)]
        for op in graph.operators or ():
            self._nodes.append(self._operator(op))
        returned = [self._value(index) for index in _numbers(graph.outputs)]
        unread = [at for at in range(len(graph.tensors or ())) if at not in self._values]
        for index in unread:
            self._describe(index)
        for index in sorted({*unread} - self._parameters):
            self._value(index)
        block = Block(arguments, self._nodes, returned, ordered=True)
        function = Function(name, [block], [Result("", value.type) for value in returned])
        if name != (own := tables.text_of(graph.name)):
            function.attrs[metadata.SUBGRAPH_NAME] = own
        if others := tables.other_fields(graph, _SUBGRAPH_FIELDS):
            function.attrs[metadata.OTHER_FIELDS] = others
        layout.record_order(function, {value: index for index, value in self._values.items()})
        return function

    def _operator(self, op: schema.OperatorT) -> Node:
        code = _item(self._model.operatorCodes, op.opcodeIndex, "op code")
        if (number := max(code.builtinCode, code.deprecatedBuiltinCode)) not in options.OPS:
            raise PreliteError(f"the file has the unknown builtin op {number}", hint=_NEWER_FILE)
        name, attrs, table_name = options.OPS[number], dict[str, Any](), None
        for union, known in options.UNIONS.items():
            if (table := getattr(op, union)) is not None:
                attrs |= options.read_options(name, table, self._function_at)
                table_name = known[getattr(op, f"{union}Type")]
            elif getattr(op, f"{union}Type") not in known:
                raise PreliteError(f"the file's {name} has unknown options", hint=_NEWER_FILE)
        if name == opcodes.CUSTOM:
            attrs["custom_code"] = self._shared_text(code.customCode)
        if op.customOptions is not None and len(op.customOptions):
            attrs["custom_option"] = Tensor.of(op.customOptions)
        if versions.is_beyond_table(name, code.version):
            attrs[opcodes.STATED_VERSION] = code.version
        if intermediates := _numbers(op.intermediates):
            attrs[tensors.INTERMEDIATES] = len(intermediates)
        others = tables.other_fields(op, _OPERATOR_FIELDS)
        if others := {k: v for k, v in others.items() if getattr(v, "shape", None) != (0,)}:
            attrs[metadata.OTHER_FIELDS] = others
        inputs = [self._value(index) for index in _numbers(op.inputs)]
        node = self._node(name, [*_numbers(op.outputs), *intermediates], attrs)
        node.inputs, node.origin = inputs, table_name
        return node

    def _function_at(self, index: int) -> FunctionRef:
        return FunctionRef(_item(self._function_names, index, "subgraph"))

    def _value(self, index: int) -> Value:
        """Return the value of a tensor. One that no earlier op has written gets a pseudo op."""
        if index == -1 and index not in self._values:
            self._values[index] = Node(opcodes.NO_VALUE, types=[tensors.NONE]).output
            self._nodes.append(self._values[index].node)
        elif index not in self._values:
            self._nodes.append(node := self._node(opcodes.UNWRITTEN, [index]))
            self._fill(node, index)
        return self._values[index]

    def _fill(self, node: Node, index: int) -> None:
        """Make the node a constant if the file stores its contents."""
        value, fields = node.output, tensors.fields_of(node.output)
        shape = tensors.default_shape(value)
        is_empty = 0 in shape and value.type.shape == shape and not fields.get("is_variable")
        if "data" not in fields and not is_empty:
            return
        node.op = opcodes.QUANTIZED_CONSTANT if value.type.quantization else opcodes.CONSTANT
        value.type = value.type.with_shape(shape)
        tensors.set_fields(value, shape=None)
        if tensor := self._constant(index):
            node.attrs["value"] = tensor
            tensors.set_fields(value, data=None)
        elif "data" not in fields:
            node.op = opcodes.UNWRITTEN

    def _constant(self, index: int) -> Tensor | None:
        entry = self._graph.tensors[index]
        if entry.sparsity is not None:
            return None
        shape = tuple(_numbers(entry.shape))
        try:
            return read_constant(_buffer(self._model, entry.buffer), self._dtype(entry), shape)
        except PreliteError as error:
            raise damaged(f"tensor '{tables.text_of(entry.name)}': {error.message}") from None

    def _parameter(self, index: int) -> Constant | None:
        entries = self._graph.tensors
        if not 0 <= index < len(entries) or not len(_buffer(self._model, entries[index].buffer)):
            return None
        self._shape(entries[index])
        if entries[index].quantization and entries[index].quantization.details:
            return None  # A field that is not set reads as the index 0.
        if (tensor := self._constant(index)) is None:
            return None
        self._parameters.add(index)
        return self._shared_text(entries[index].name), tensor

    def _node(self, op: str, indices: Sequence[int], attrs: dict[str, Any] | None = None) -> Node:
        described = [
            (tensors.NONE, {}) if index == -1 and op != ARGUMENT else self._describe(index)
            for index in indices
        ]
        node = Node(op, "", (), [type for type, _ in described], Attributes(attrs))
        fields = [own for _, own in described]
        if fields:
            node.name = fields[0].get("name", "") if op == ARGUMENT else fields[0].pop("name", "")
        if any(fields):
            node.attrs[tensors.FIELDS] = tuple(fields)
        for index, value in zip(indices, node.outputs, strict=True):
            if index != -1 and self._values.setdefault(index, value) is not value:
                raise PreliteError(
                    f"tensor {index} ('{tensors.name_of(value)}') is written twice, or after it is "
                    "read, which prelite cannot represent"
                )
        return node

    def _describe(self, index: int) -> tuple[Type, dict[str, Any]]:
        entry = _item(self._graph.tensors, index, "tensor")
        shape, fields = self._shape(entry), tables.other_fields(entry, _TENSOR_FIELDS)
        if name := tables.text_of(entry.name):
            fields["name"] = name
        declared: Shape = shape
        if entry.shapeSignature is not None and len(entry.shapeSignature) == len(shape):
            pairs = list(zip(shape, _numbers(entry.shapeSignature), strict=True))
            declared = tuple(None if stated < 0 else size for size, stated in pairs)
            if any(stated < 0 and size != 1 for size, stated in pairs):
                fields["shape"] = shape
        if len(data := _buffer(self._model, entry.buffer)):
            fields["data"] = Tensor.of(data)
        type = Type(self._dtype(entry), declared if shape or entry.hasRank else None)
        if entry.quantization is not None:
            found, more = read_quantization(entry.quantization, type, self._parameter)
            type, fields = type._replace(quantization=found), fields | more
        return type, fields

    def _shape(self, entry: schema.TensorT) -> tuple[int, ...]:
        shape = tuple(_numbers(entry.shape)) if np.size(entry.shape) <= MAX_RANK else (-1,)
        if any(size < 0 for size in shape) or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise damaged(f"tensor '{tables.text_of(entry.name)}' has an impossible shape")
        return shape

    def _dtype(self, entry: schema.TensorT) -> DType:
        if entry.type not in tables.DTYPES:
            raise PreliteError(f"the file has the unknown type {entry.type}", hint=_NEWER_FILE)
        return tables.DTYPES[entry.type]
