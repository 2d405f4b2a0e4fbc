"""A damaged TFLite file, or malformed `tfl` text, gets an error that names the cause."""

import struct
import tracemalloc
import zipfile
from io import BytesIO

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.schema_files import FILES, add_buffer, packed, unpacked
from prelite.formats import io
from prelite_passes.errors import PreliteError

COPIES, LARGE = 500, 100_000


def read(content):
    return io.loads(content, "tflite", "m.tflite")


@pytest.mark.parametrize(
    ("file", "table", "field", "value", "message"),
    [
        ("dense", "op", "inputs", [999, 998, 997], "refers to tensor 999, and has 5"),
        ("dense", "op", "inputs", [0], "needs 2 operands"),
        ("dense", "op", "outputs", [0], "written twice"),
        ("dense", "op", "opcodeIndex", 9, "refers to op code 9"),
        ("dense", "op", "builtinOptionsType", 250, "unknown options"),
        ("dense", "code", "builtinCode", 9999, "unknown builtin op 9999"),
        ("dense", "weights", "buffer", 9, "refers to buffer 9"),
        ("dense", "weights", "type", 120, "unknown type 120"),
        ("dense", "weights", "shape", [3, 5], "48 bytes, and its shape needs 60"),
        ("dense", "weights", "shape", [-3, -4], "impossible shape"),
        ("dense", "weights", "shape", [0, *[2**31 - 1] * 3], "impossible shape"),
        ("dense", "signature", "subgraphIndex", 1, "refers to subgraph 1"),
        ("dense", "model", "subgraphs", [], "holds no graph"),
        ("strings", "first", "shape", [2], "strings do not fit"),
        ("strings", "first", "shape", [2**31 - 1], "strings do not fit"),
    ],
)
def test_a_wrong_field_is_named(file, table, field, value, message):
    model = unpacked(FILES[file]())
    (graph,) = model.subgraphs
    tables = {"model": model, "op": graph.operators[0], "code": model.operatorCodes[0]}
    tables |= {"first": graph.tensors[0], "weights": graph.tensors[1]}
    setattr((tables | {"signature": model.signatureDefs[0]})[table], field, value)
    with pytest.raises(PreliteError, match=f"^m.tflite: .*{message}"):
        read(packed(model))


def test_a_file_that_is_cut_off_anywhere_is_refused():
    content = io.dumps(read(FILES["dense"]()), "tflite")
    for length in range(8, len(content), 7):
        with pytest.raises(PreliteError, match="cut off"):
            read(content[:length])
    with pytest.raises(PreliteError, match="damaged"):
        read(content[:8] + b"\xff" * 64)


@pytest.mark.parametrize("field", [4, 6, 8, 12, 16, 18])
def test_a_list_that_claims_billions_of_tables_is_refused(field):
    content = bytearray(FILES["labels"]())
    root = schema.Model.GetRootAs(content)._tab
    if field == 4:  # The first field is no list, so this stands for the subgraph's tensors.
        root = schema.Model.GetRootAs(content).Subgraphs(0)._tab
    struct.pack_into("<I", content, root.Vector(root.Offset(field)) - 4, 2**31)
    with pytest.raises(PreliteError, match="more than it has room for"):
        read(bytes(content))


def shared(table, copies=COPIES):
    """A list whose items are all stored at one offset."""
    pack, offsets = table.Pack, []

    def pack_once(builder):
        offsets[:] = offsets or [pack(builder)]
        return offsets[0]

    table.Pack = pack_once
    return [table] * copies


@pytest.mark.parametrize(
    "fields",
    [
        {"name": b"n" * LARGE},
        {"shapeSignature": np.ones(LARGE, np.int32)},
        {"quantization": schema.QuantizationParametersT(scale=np.ones(LARGE, np.float32))},
        {"variantTensors": [schema.VariantSubTypeT()] * COPIES},
        {"sparsity": schema.SparsityParametersT(None, None, [schema.DimensionMetadataT()] * 500)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_many_offsets_to_one_large_table_are_refused(fields):
    model = unpacked(FILES["dense"]())
    model.subgraphs[0].tensors += shared(schema.TensorT(**fields))
    with pytest.raises(PreliteError, match="more than it has room for"):
        read(packed(model))


def test_buffers_may_be_the_same_but_may_not_overlap_without_end():
    def with_buffers(step):
        model = unpacked(FILES["dense"]())
        model.buffers += [schema.BufferT(None, 8 + at * step, LARGE) for at in range(COPIES)]
        return packed(model) + bytes(LARGE)

    read(with_buffers(step=0))
    with pytest.raises(PreliteError, match="more than it has room for"):
        read(with_buffers(step=1))


def peak_memory(content):
    read(FILES["labels"]())  # This imports all that is needed.
    tracemalloc.start()
    try:
        read(content)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_what_many_ops_and_tensors_refer_to_is_not_copied_for_each():
    model = unpacked(FILES["custom_op"]())
    model.operatorCodes[1].customCode = b"n" * LARGE
    words = add_buffer(model, np.int32([1, 12, 12 + LARGE]).tobytes() + bytes(LARGE))
    model.subgraphs[0].operators += [schema.OperatorT(1)] * COPIES
    model.subgraphs[0].tensors += [schema.TensorT([1], schema.TensorType.STRING, words)] * COPIES
    assert peak_memory(packed(model)) < COPIES * LARGE / 10


def with_archive(data, method):
    with zipfile.ZipFile(file := BytesIO(FILES["dense"]()), "a", method) as archive:
        archive.writestr("labels", data)
    return file.getvalue()


def test_packed_files_are_not_unpacked_into_memory():
    assert peak_memory(with_archive(bytes(2**24), zipfile.ZIP_DEFLATED)) < 2**21
    with pytest.raises(PreliteError, match="neither stored nor deflated"):
        read(with_archive(b"cat", zipfile.ZIP_BZIP2))


def test_a_damaged_packed_file_is_refused():
    with pytest.raises(PreliteError, match=r"packed files cannot be read.*CRC"):
        read(with_archive(b"a cat", zipfile.ZIP_STORED).replace(b"a cat", b"a dog"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tfl.tanh", "tfl.tahn", "no op tfl.tahn"),
        ("keep_num_dims", "keep_dims", "no option 'keep_dims'"),
        ('"RELU6"', '"RELU7"', "fused_activation_function"),
        ("tensor<1xbf16>", "tensor<1xi1>", "2 bytes, and its shape needs 1"),
        ("dense<[193, 127]> : tensor<2x", "dense<1> : tensor<9999999999x", "TFLite takes 2 GB"),
        ("dense<[1, 2, 255]> : tensor<3x", "dense<1> : tensor<9999999999x", "TFLite takes 2 GB"),
    ],
)
def test_text_that_no_file_can_hold_is_refused(old, new, message):
    text = io.dumps(read(FILES["rare_fields"]()), "mlir").decode()
    with pytest.raises(PreliteError, match=message):
        io.dumps(io.loads(text.replace(old, new).encode(), "mlir", "m.mlir"), "tflite")
