"""Reading, writing and querying a TFLite file through LiteRT's object API."""

import copy
import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

from prelite_passes.errors import PreliteError

MIN_RUNTIME_VERSION = b"min_runtime_version"

_IDENTIFIER = b"TFL3"
_BUFFER_ALIGNMENT = 16
_ROOM_FOR_TABLES = 1 << 20
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The schema wants buffers aligned for SIMD loads; its generated Python code ignores that."""

    def CreateNumpyVector(self, values: NDArray[Any]) -> Any:
        if values.dtype == np.uint8:
            self.Prep(_BUFFER_ALIGNMENT, values.nbytes)
        return super().CreateNumpyVector(values)


def parse(content: bytes) -> schema.ModelT:
    if not schema.Model.ModelBufferHasIdentifier(content, 0):
        raise PreliteError("not a TFLite file")
    try:
        model = flatbuffer_utils.read_model_from_bytearray(content)
        is_whole = all(end <= len(content) for end in _outside_ends(content))
    except (struct.error, IndexError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise PreliteError("the TFLite file is damaged or cut off")
    # What lay outside comes as bytes, which the builder would copy one by one, and not align.
    for buffer in model.buffers:
        if isinstance(buffer.data, bytes | bytearray):
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    for op in (op for graph in model.subgraphs for op in graph.operators):
        if isinstance(op.customOptions, bytes | bytearray):
            op.customOptions = np.frombuffer(op.customOptions, np.uint8)
    return model


def _outside_ends(content: bytes) -> Iterator[int]:
    """Where each part that is stored by offset, behind the flatbuffer, ends."""
    root = schema.Model.GetRootAs(content)
    for buffer in map(root.Buffers, range(root.BuffersLength())):
        yield buffer.Offset() + buffer.Size()
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for op in map(graph.Operators, range(graph.OperatorsLength())):
            yield op.LargeCustomOptionsOffset() + op.LargeCustomOptionsSize()


def editable_copy(model: schema.ModelT) -> schema.ModelT:
    """The buffers' contents are shared, and so must be replaced rather than written to."""
    duplicate = copy.copy(model)
    for key in "subgraphs", "buffers", "operatorCodes", "metadata", "signatureDefs":
        setattr(duplicate, key, [copy.copy(each) for each in getattr(model, key) or ()])
    for graph in duplicate.subgraphs:
        graph.tensors = [copy.copy(each) for each in graph.tensors]
        graph.operators = [copy.copy(each) for each in graph.operators or ()]
        for holder in graph, *graph.operators:
            holder.inputs, holder.outputs = list(holder.inputs or ()), list(holder.outputs or ())
        for op in graph.operators:
            op.builtinOptions = copy.copy(op.builtinOptions)
    duplicate.signatureDefs = copy.deepcopy(model.signatureDefs)
    return duplicate


def serialize(model: schema.ModelT) -> bytes:
    stored = sum(len(each.data) for each in model.buffers or () if each.data is not None)
    try:
        # Growing would copy all that has been written, into twice the room.
        builder = _AligningBuilder(min(stored + _ROOM_FOR_TABLES, _AligningBuilder.MAX_BUFFER_SIZE))
        builder.Finish(model.Pack(builder), file_identifier=_IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise PreliteError("the TFLite file would exceed a flatbuffer's 2 GB") from None
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def require_runtime(model: schema.ModelT, version: str) -> None:
    """Raise the oldest runtime that the file claims to run on, if it makes that claim."""

    def numbers(text: bytes) -> list[int]:
        return [int(part) for part in re.findall(rb"[0-9]{1,9}", text)]

    for entry in model.metadata or ():
        if entry.name == MIN_RUNTIME_VERSION and entry.buffer:
            buffer = model.buffers[entry.buffer]
            if [] < numbers(bytes(buffer.data)) < numbers(version.encode()):
                padded = version.encode().ljust(len(buffer.data), b"\0")
                buffer.data = np.frombuffer(padded, np.uint8)


def min_runtime_version(model: schema.ModelT) -> str | None:
    entries = (each for each in model.metadata or () if each.name == MIN_RUNTIME_VERSION)
    texts = (bytes(model.buffers[each.buffer].data) for each in entries if each.buffer)
    return next((text.rstrip(b"\0").decode() for text in texts), "") or None


def variable_names(model: schema.ModelT) -> list[tuple[bytes, bytes]]:
    """The container and the name of each resource variable."""
    options = (op.builtinOptions for graph in model.subgraphs for op in graph.operators or ())
    handles = (each for each in options if isinstance(each, schema.VarHandleOptionsT))
    return list(dict.fromkeys((each.container or b"", each.sharedName) for each in handles))


def builtin_code(model: schema.ModelT, op: schema.OperatorT) -> int:
    code = model.operatorCodes[op.opcodeIndex]
    return int(flatbuffer_utils.get_builtin_code_from_operator_code(code))


def count_ops(model: schema.ModelT) -> tuple[Counter[str], Counter[str]]:
    """How often each builtin op occurs, and each custom one. Flex ops are custom ops."""
    builtin, custom = Counter[str](), Counter[str]()
    uses = Counter(op.opcodeIndex for graph in model.subgraphs for op in graph.operators or ())
    for index, count in uses.items():
        if name := model.operatorCodes[index].customCode:
            custom[name.decode()] += count
        else:
            builtin[flatbuffer_utils.opcode_to_name(model, index)] += count
    return builtin, custom


def count_float_ops(model: schema.ModelT) -> Counter[str]:
    """The ops that work on floats, other than those that convert to and from integers."""
    return Counter(
        name
        for graph in model.subgraphs
        for op in graph.operators or ()
        if (name := flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)) not in _CONVERSIONS
        and any(
            index >= 0 and graph.tensors[index].type == schema.TensorType.FLOAT32
            for index in (*(op.inputs or ()), *(op.outputs or ()))
        )
    )


def writes_variable_tensor(model: schema.ModelT) -> bool:
    return any(
        graph.tensors[index].isVariable
        for graph in model.subgraphs
        for op in graph.operators or ()
        for index in op.outputs or ()
    )


def dtype(tensor: schema.TensorT) -> np.dtype[Any]:
    return np.dtype(str(flatbuffer_utils.type_to_name(tensor.type)).lower())


def quantization_mode(model: schema.ModelT) -> str | None:
    """How the file is quantized, going by the types of its activations and weights."""
    types = schema.TensorType
    activations, weights = set[int](), set[int]()
    for graph in model.subgraphs:
        read = {index for op in graph.operators or () for index in op.inputs or ()}
        for index, tensor in enumerate(graph.tensors or ()):
            is_stored = model.buffers[tensor.buffer].data is not None
            has_scale = tensor.quantization is not None and tensor.quantization.scale is not None
            if index in read and (has_scale or (is_stored and tensor.type == types.FLOAT16)):
                (weights if is_stored else activations).add(tensor.type)
    if activations:
        return "int8" if activations & {types.INT8, types.UINT8} else "int16x8"
    return ("float16" if weights == {types.FLOAT16} else "dynamic") if weights else None
