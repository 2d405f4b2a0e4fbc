"""The versions of a file's ops, and the oldest runtime that it claims.

Where a claim is later than the op versions imply, the release before it gave wrong results.
"""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from fixtures.quantizing import quantized
from fixtures.schema_files import FILES, add_buffer, packed, unpacked
from fixtures.small_files import Graph, samples_of
from prelite.formats import io

normal = np.random.default_rng(0).normal


def stamps(content):
    """The version of each op that does not only convert, and the claim, after writing back."""
    model = unpacked(io.dumps(io.loads(content, "tflite", "m"), "tflite"))
    (claim,) = [model.buffers[e.buffer] for e in model.metadata if e.name == b"min_runtime_version"]
    converting = schema.BuiltinOperator.QUANTIZE, schema.BuiltinOperator.DEQUANTIZE
    versions = [code.version for code in model.operatorCodes if code.builtinCode not in converting]
    return versions, bytes(claim.data).rstrip(b"\0").decode()


def dense(graph, x, rows=32):
    return graph.dense(x, normal(size=(rows, 64)), normal(size=rows))


def dense_keeping_rank(graph, x, rows=32):
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    return graph.op("FULLY_CONNECTED", x, normal(size=(rows, 64)), -1, options=options)


def conv(graph, x, channels=64):
    return graph.conv(x, normal(size=(4, 2, 2, channels)), normal(size=4))


def transposed_conv(graph, x):
    return graph.transposed_conv(x, [1, 4, 4, 4], normal(size=(4, 2, 2, 64)), normal(size=4))


def mirror_pad(graph, x):
    paddings = [[0, 0], [1, 1], [0, 0], [0, 0]]
    return graph.op("MIRROR_PAD", x, paddings, options=schema.MirrorPadOptionsT())


def file_of(build, mode):
    graph, shape = Graph(), (1, 2, 2, 64)
    content = graph.finish(y=build(graph, graph.input("x", shape)))
    return quantized(content, samples_of(x=normal(size=(2, *shape))), mode) if mode else content


@pytest.mark.parametrize(
    ("build", "mode", "version", "release"),
    [
        (dense, None, 1, "1.5.0"),
        (dense, "dynamic", 12, "2.17.0"),
        (dense, "int8", 4, "2.10.0"),
        (dense, "int16x8", 7, "2.10.0"),
        (lambda graph, x: dense(graph, x, rows=1), "int8", 4, "1.14.0"),
        (dense_keeping_rank, "int8", 5, "2.10.0"),
        (dense_keeping_rank, "int16x8", 7, "2.19.0"),
        (lambda graph, x: dense_keeping_rank(graph, x, rows=1), "int16x8", 7, "2.8.0"),
        (conv, "dynamic", 5, "2.4.0"),
        (conv, "int8", 3, "1.14.0"),
        (conv, "int16x8", 4, "2.3.0"),
        (lambda graph, x: conv(graph, x, channels=32), None, 6, "2.9.0"),
        (mirror_pad, "int16x8", 3, "2.13.0"),
        (lambda graph, x: graph.op("REVERSE_V2", x, [1]), None, 1, "1.14.0"),
        (lambda graph, x: graph.op("REVERSE_V2", x, [1, 2]), None, 1, "2.15.0"),
        (lambda g, x: g.op("DYNAMIC_UPDATE_SLICE", x, x, [0] * 4), "int16x8", 4, "2.20.0"),
    ],
)
def test_an_op_gets_its_lowest_version_and_a_true_runtime(build, mode, version, release):
    content = file_of(build, mode)
    assert stamps(content) == ([version], release)
    Interpreter(model_content=content).allocate_tensors()


@pytest.mark.parametrize("build", [conv, transposed_conv])
@pytest.mark.parametrize(("is_named", "release"), [(True, "2.15.0"), (False, "2.23.0")])
def test_a_32_bit_bias_in_int16x8_needs_a_later_runtime(build, is_named, release):
    model = unpacked(file_of(build, "int16x8"))
    op = model.subgraphs[0].operators[1]
    bias = model.subgraphs[0].tensors[op.inputs[-1]]
    bias.type, bias.buffer = schema.TensorType.INT32, add_buffer(model, np.int32([1, 2, 3, 4]))
    op.builtinOptions.quantizedBiasType = bias.type if is_named else 0
    assert stamps(packed(model))[1] == release


@pytest.mark.parametrize(("rank", "release"), [(5, "2.2.0"), (6, "2.22.0")])
def test_a_slice_of_six_axes_needs_a_later_runtime(rank, release):
    graph = Graph()
    bounds = (graph.constant(np.full(rank, each, np.int32)) for each in (0, 1, 1))
    options = schema.StridedSliceOptionsT()
    y = graph.op("STRIDED_SLICE", graph.input("x", (2,) * rank), *bounds, options=options)
    assert stamps(graph.finish(y=y))[1] == release


def test_a_fused_lstm_whose_state_is_reset_needs_a_later_runtime():
    graph = Graph()
    y = graph.lstm(graph.input("x", (1, 2, 2)), 2, 2, initial_states=[np.zeros((1, 2))] * 2)
    assert stamps(graph.finish(y=y))[1] == "2.7.0"
    assert stamps(FILES["variable_tensors"]())[1] == "1.13.1"


@pytest.mark.parametrize(("stated", "written"), [(12, 1), (99, 99)])
def test_a_stated_version_is_worked_out_again_unless_it_is_unknown(stated, written):
    model = unpacked(file_of(dense, None))
    model.operatorCodes[0].version = stated
    model.metadata = [schema.MetadataT("min_runtime_version", add_buffer(model, b"2.17.0"))]
    versions, release = stamps(packed(model))
    assert versions == [written] and (release == "1.5.0") == (written == 1)
