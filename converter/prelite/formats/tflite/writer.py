"""Writing a module of the `tfl` dialect as a `.tflite` file."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prelite.formats.collector import collector_paused
from prelite.formats.tflite import flatbuffer, layout, options, tables, versions
from prelite.formats.tflite.constants import read_constant, write_constant
from prelite.formats.tflite.flatbuffer import Piece
from prelite.formats.tflite.packed_files import moved_archive
from prelite.formats.tflite.quantization import Constant, write_quantization
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Array, Function, Module, Node, Value
from prelite_passes.ir.graph import ARGUMENT
from prelite_passes.ir.tfl import metadata, opcodes, tensors
from prelite_passes.ir.tfl.checks import check_tflite
from prelite_passes.ir.tfl.signatures import main_function, signatures_of

_SCHEMA_VERSION = 3
_LARGEST_OLD_CODE = 127
_VERSION_BYTES = 16
_OWN_FIELDS = frozenset({"name", "shape", "range", "data", "quantization", "scales_name"})


def write_tflite(module: Module) -> bytes:
    """Return the module as a TFLite file, without checking it.

    The module must have the form of a TFLite file, as the reader and our passes leave it.
    """
    return b"".join(_pieces(module))


def checked_pieces(module: Module) -> list[Piece]:
    """Check a module that may have come from text or any pass, and return its file in pieces."""
    check_tflite(module)
    for function in module.functions:
        for node in opcodes.operators(function):
            try:
                options.check_options(node)
            except PreliteError as error:
                raise PreliteError(error.message, function.where(node), error.hint) from None
    return _pieces(module)


def _pieces(module: Module) -> list[Piece]:
    """Return the file in pieces, without copying the module's constants."""
    with collector_paused():
        writer = _ModelWriter(module)
        pieces = flatbuffer.pack(writer.model(), writer.buffers.contents)
    if packed := module.graph.attrs.get(metadata.PACKED_FILES):
        pieces.append(moved_archive(tables.bytes_in(packed).tobytes(), sum(map(len, pieces))))
    return pieces


def subgraph_order(module: Module) -> list[Function]:
    main = main_function(module)
    return [main, *(function for function in module.functions if function is not main)]


class _Content:
    """Bytes as a dictionary key. Hashing only a sample spares a pass over all the weights."""

    def __init__(self, data: Array) -> None:
        self._data = data
        self._hash = hash((len(data), data[:: len(data) // 1021 + 1].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        is_same_memory = self._data.__array_interface__ == other._data.__array_interface__
        return is_same_memory or np.array_equal(self._data, other._data)


class _Buffers:
    """Stores equal contents once."""

    def __init__(self) -> None:
        self.contents: list[Array] = []
        self._indices: dict[_Content, int] = {}

    def add(self, data: Array) -> int:
        if not len(data):
            return 0
        index = self._indices.setdefault(_Content(data), len(self.contents) + 1)
        if index > len(self.contents):
            self.contents.append(data)
        return index


class _ModelWriter:
    def __init__(self, module: Module) -> None:
        self.buffers = _Buffers()
        self._module = module
        self._functions = subgraph_order(module)
        self._subgraph_indices = {each.name: at for at, each in enumerate(self._functions)}
        self._codes: dict[tuple[Any, ...], tuple[int, schema.OperatorCodeT]] = {}

    def model(self) -> schema.ModelT:
        attrs = self._module.graph.attrs
        model = schema.ModelT(attrs.get(opcodes.SCHEMA_VERSION, _SCHEMA_VERSION))
        tables.set_other_fields(model, attrs.get(metadata.OTHER_FIELDS, {}))
        model.subgraphs = list(map(self._subgraph, self._functions))
        model.operatorCodes = [code for _, code in self._codes.values()]
        model.description = tables.bytes_of(attrs.get(metadata.DESCRIPTION, "")) or None
        model.signatureDefs = self._signatures(model)
        model.metadata = self._metadata(model)
        unnamed = attrs.get(metadata.UNNAMED_METADATA, ())
        model.metadataBuffer = [self.buffers.add(tables.bytes_in(each)) for each in unnamed] or None
        return model

    def _signatures(self, model: schema.ModelT) -> list[schema.SignatureDefT] | None:
        def ports(positions: Mapping[str, int], listed: list[int]) -> list[schema.TensorMapT]:
            return [
                schema.TensorMapT(tables.bytes_of(k), listed[at]) for k, at in positions.items()
            ]

        found = []
        for key, entry in signatures_of(self._module).items():
            graph = model.subgraphs[index := self._subgraph_indices[entry.function.name]]
            inputs = ports(entry.input_positions, graph.inputs)
            outputs = ports(entry.output_positions, graph.outputs)
            found.append(schema.SignatureDefT(inputs, outputs, tables.bytes_of(key), index))
        return found or None

    def _metadata(self, model: schema.ModelT) -> list[schema.MetadataT]:
        entries = {}
        if release := versions.min_runtime_version(self._module):
            padded = release.encode().ljust(_VERSION_BYTES, b"\0")
            entries[versions.MIN_RUNTIME_VERSION] = np.frombuffer(padded, np.uint8)
        listed, fingerprint = list(entries.items()), cache(lambda: layout.fingerprint(model))
        for entry in self._module.graph.attrs.get(metadata.METADATA, ()):
            is_stale = "layout" in entry and entry["layout"] != fingerprint()
            if is_stale and entry["name"] == metadata.MEMORY_PLAN:
                raise PreliteError(
                    "the file has a memory plan for Micro, which this change would make wrong",
                    hint="start from the file as it was before the plan was added",
                )
            # Without control dependencies, the runtime keeps all ops with effects in their order.
            if not is_stale and entry["name"] not in entries:
                listed.append((entry["name"], tables.bytes_in(entry["data"])))
        return [
            schema.MetadataT(tables.bytes_of(name), self.buffers.add(data)) for name, data in listed
        ]

    def _subgraph(self, function: Function) -> schema.SubGraphT:
        values = layout.tensors_in_order(function)
        indices = {value: at for at, value in enumerate(values)}
        name = function.attrs.get(metadata.SUBGRAPH_NAME, function.name)
        graph = schema.SubGraphT(name=tables.bytes_of(name) or None)
        tables.set_other_fields(graph, function.attrs.get(metadata.OTHER_FIELDS, {}))
        parameters: list[schema.TensorT] = []

        def add_parameter(constant: Constant) -> int:
            name, tensor = constant
            entry = schema.TensorT(list(tensor.shape or ()), tables.type_code(tensor.dtype))
            entry.buffer, entry.hasRank = self.buffers.add(write_constant(tensor)), True
            entry.name = tables.bytes_of(name) or None
            parameters.append(entry)
            return len(values) + len(parameters) - 1

        graph.tensors, graph.operators, node = [], [], None
        try:
            for value, name in _tensor_names(function, values).items():
                node = value.node
                graph.tensors.append(entry := self._tensor(value, name))
                fields = tensors.fields_of(value)
                entry.quantization = write_quantization(value.type, fields, add_parameter)
            for node in opcodes.operators(function):
                graph.operators.append(self._operator(node, indices))
        except PreliteError as error:
            raise PreliteError(error.message, function.where(node), error.hint) from None
        graph.tensors += parameters
        graph.inputs = [indices[value] for value in function.arguments]
        graph.outputs = [indices[value] for value in function.body.results]
        return graph

    def _tensor(self, value: Value, name: str) -> schema.TensorT:
        shape, fields = value.type.shape, tensors.fields_of(value)
        entry = schema.TensorT(list(tensors.default_shape(value)))
        entry.type, entry.name = tables.type_code(value.type.dtype), tables.bytes_of(name) or None
        entry.hasRank = shape is not None
        if shape and None in shape:
            entry.shapeSignature = [-1 if size is None else size for size in shape]
        if "data" in fields:
            entry.buffer = self.buffers.add(data := tables.bytes_in(fields["data"]))
            if tensors.is_constant(value) and "sparsity" not in fields:
                # This raises if the bytes do not fit the type.
                read_constant(data, tables.DTYPES[entry.type], tuple(entry.shape))
        elif tensors.is_constant(value):
            entry.buffer = self.buffers.add(write_constant(value.node.attrs["value"]))
        others = {key: each for key, each in fields.items() if key not in _OWN_FIELDS}
        return tables.set_other_fields(entry, others)

    def _operator(self, node: Node, indices: Mapping[Value, int]) -> schema.OperatorT:
        count = len(tensors.outputs_of(node))
        results = [indices.get(value, -1) for value in node.outputs]
        inputs = [-1 if tensors.is_absent(value) else indices[value] for value in node.inputs]
        op = schema.OperatorT(self._code_index(node), inputs, results[:count])
        op.intermediates = results[count:] or None
        options.write_options(node, op, self._subgraph_indices)
        if "custom_option" in node.attrs:
            op.customOptions = tables.bytes_in(node.attrs["custom_option"])
        return tables.set_other_fields(op, node.attrs.get(metadata.OTHER_FIELDS, {}))

    def _code_index(self, node: Node) -> int:
        """Return the index of the node's op code, adding the code if it is new.

        All nodes of a builtin op share one code, which has the highest version among them.
        """
        version, number = versions.op_version(node), options.CODES[node.op]
        custom = tables.bytes_of(opcodes.operator_name(node)) if node.op == opcodes.CUSTOM else None
        key = (number, custom, version) if custom is not None else (number,)
        if key not in self._codes:
            code = schema.OperatorCodeT(min(number, _LARGEST_OLD_CODE), custom, version, number)
            self._codes[key] = len(self._codes), code
        index, code = self._codes[key]
        code.version = max(code.version, version)
        return index


def _tensor_names(function: Function, values: list[Value]) -> dict[Value, str]:
    """Return the name that each tensor gets in the file.

    An output keeps its name whichever op comes to compute it, and no other tensor has it.
    """
    names = {value: tensors.name_of(value) for value in values}
    ports: dict[Value, str] = {}
    for result, value in zip(function.results, function.body.results, strict=True):
        if tensors.OUTPUT_NAME in result.attrs and value.node.op != ARGUMENT:
            ports.setdefault(value, result.attrs[tensors.OUTPUT_NAME])
    moved = {name for value, name in ports.items() if name and names[value] != name}
    inner = (value for value in values if names[value] in moved and value.node.op != ARGUMENT)
    return names | {value: f"{names[value]}/inner" for value in inner} | ports
