"""Which ops of a quantized file compute in floats, and how its weights reach them."""

from collections import Counter

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures import quantizing
from fixtures.small_files import Graph, parse, read_ops, rms, run, samples_of, serialize
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes.delegation import outside_xnnpack
from prelite_passes.optimization import optimize

KEEP = schema.ReducerOptionsT(keepDims=True)
ADD, MUL, SUB = schema.AddOptionsT(), schema.MulOptionsT(), schema.SubOptionsT()


def optimized(content):
    optimize.Optimize().run(module := read_tflite(content), new_context())
    return write_tflite(module)


def inputs(*shape, count=12):
    return samples_of(x=np.random.default_rng(1).normal(size=(count, *shape)))


def dense(graph, x, width=32):
    weights = graph.random.normal(0, width**-0.5, (width, width))
    return graph.dense(x, weights, graph.random.normal(0, 0.1, width))


def error(content, source, samples, xnnpack=True):
    found, wanted = run(content, samples, xnnpack), run(source, samples, xnnpack)
    return max(rms(found[name] - wanted[name]) / rms(wanted[name]) for name in wanted)


def kinds(content, dtype):
    ops = (op for op in read_ops(content) if op.inputs[0].dtype == op.outputs[0].dtype == dtype)
    return Counter(op.kind for op in ops)


@pytest.fixture(scope="module")
def encoder():
    graph = Graph()
    x = dense(graph, graph.input("x", (48, 32)))
    mean = graph.op("MEAN", x, [1], options=KEEP)
    variance = graph.op("MEAN", graph.op("SQUARED_DIFFERENCE", x, mean), [1], options=KEEP)
    gain = graph.op("RSQRT", graph.op("ADD", variance, 1e-3, options=ADD))
    y = graph.op("MUL", graph.op("SUB", x, mean, options=SUB), gain, options=MUL)
    keys, product = graph.op("TRANSPOSE", dense(graph, y), [1, 0]), schema.BatchMatMulOptionsT()
    scores = graph.op("BATCH_MATMUL", dense(graph, y), keys, options=product)
    scores = graph.op("MUL", scores, 0.2, options=MUL)
    shares = graph.op("SOFTMAX", scores, options=schema.SoftmaxOptionsT(1.0))
    y = dense(graph, graph.op("BATCH_MATMUL", shares, dense(graph, y), options=product))
    y = dense(graph, graph.op("GELU", y, options=schema.GeluOptionsT()))
    return graph.finish(y=graph.op("ADD", y, dense(graph, y), options=ADD), shares=shares)


def test_norms_and_attention_compute_in_floats_between_integer_dense_layers(encoder):
    samples = inputs(48, 32)
    after = optimized(before := quantizing.quantized(encoder, samples, "int8"))
    assert outside_xnnpack(before) and not outside_xnnpack(after)
    assert kinds(after, "int8") == {"FULLY_CONNECTED": 7, "TRANSPOSE": 1, "ADD": 1}
    assert [len(read_ops(after, kind)) for kind in ("QUANTIZE", "DEQUANTIZE")] == [4, 6]
    for xnnpack in False, True:
        assert error(after, encoder, samples, xnnpack) < error(before, encoder, samples, xnnpack)
    assert optimized(after) == after


def test_the_report_counts_the_float_ops_of_the_finished_file(encoder):
    result = prelite.convert(encoder, quantize="int8", calibration=inputs(48, 32))
    assert result.report.verification.status == "passed"
    assert result.report.quantization.float_ops == kinds(result.content, "float32")
    assert "GELU" in result.report.quantization.float_ops


@pytest.mark.parametrize(
    "options",
    [{"keep_float": "none"}, {"io_type": "int8"}, {"quantize": "int16x8"}, {"runtime": "micro"}],
    ids=str,
)
def test_speed_costs_no_integer_op_where_integers_are_asked_for(options):
    graph = Graph()
    y = graph.op("RELU", dense(graph, graph.input("x", (48, 32))))
    options = {"quantize": "int8", "calibration": inputs(48, 32), "verify": False, **options}
    assert not kinds(prelite.convert(graph.finish(y=y), **options).content, "float32")


def test_small_tensors_stay_in_integers():
    graph = Graph()
    content = graph.finish(y=graph.op("HARD_SWISH", dense(graph, graph.input("x", (2, 32)))))
    assert not kinds(optimized(quantizing.quantized(content, inputs(2, 32), "int8")), "float32")


@pytest.mark.parametrize("activation", ["RELU", "RELU6"])
def test_a_range_that_stands_for_an_activation_still_clips(activation):
    graph, fused = Graph(), schema.MulOptionsT(getattr(schema.ActivationFunctionType, activation))
    x = graph.op("HARD_SWISH", dense(graph, graph.input("x", (48, 32))))
    y = graph.op("MUL", x, np.tile([-4.0, 4.0], 16), options=fused)
    source, samples = graph.finish(y=graph.op("HARD_SWISH", y)), inputs(48, 32)
    model = parse(quantizing.quantized(source, samples, "int8"))
    for op in model.subgraphs[0].operators:
        if isinstance(op.builtinOptions, schema.MulOptionsT):
            op.builtinOptions.fusedActivationFunction = 0
    after = optimized(serialize(model))
    assert "MUL" in kinds(after, "float32") and error(after, source, samples) < 0.03


def test_an_epsilon_that_was_rounded_to_zero_gives_no_nan():
    graph = Graph()
    x = graph.input("x", (48, 32))
    total = graph.op("SUM", graph.op("MUL", x, x, options=MUL), [1], options=KEEP)
    gain = graph.op("RSQRT", graph.op("MAXIMUM", total, 1e-12))
    source = graph.finish(y=graph.op("MUL", graph.op("ABS", x), gain, options=MUL))
    after = optimized(quantizing.quantized(source, inputs(48, 32), "int8"))
    assert "RSQRT" in kinds(after, "float32")
    assert not run(after, samples_of(x=np.zeros((1, 48, 32))))["y"].any()


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_loses_no_accuracy(seed):
    graph, random = Graph(), np.random.default_rng(seed)
    unary = ["HARD_SWISH", "ABS", "RELU", "TANH", "LOGISTIC", "SIN"]
    binary = {"ADD": ADD, "SUB": SUB, "MUL": MUL, "MAXIMUM": None, "MINIMUM": None}
    values = [graph.input("x", (32, 32))]
    for kind in random.choice([*unary, *binary, "dense", "TRANSPOSE"], 10):
        a, b = (values[at] for at in random.integers(-min(len(values), 3), 0, 2))
        if kind == "dense":
            values.append(dense(graph, a))
        elif kind in binary:
            b = random.normal(size=(32, 32)) if a == b else b
            values.append(graph.op(kind, a, b, options=binary[kind]))
        else:
            values.append(graph.op(kind, a, *[[1, 0]] * (kind == "TRANSPOSE")))
    source, samples = graph.finish(y=values[-1], z=values[5]), inputs(32, 32, count=2)
    after = optimized(before := quantizing.quantized(source, samples, "int8"))
    assert not kinds(after, "int8").keys() & {"HARD_SWISH", "ABS", "RELU", "MAXIMUM", "MINIMUM"}
    assert error(after, source, samples) <= 1.1 * error(before, source, samples)


def test_a_transposed_convolution_reads_int8_weights_with_a_scale_for_each_filter():
    graph = Graph()
    weights = (
        graph.random.normal(size=(8, 3, 3, 16)) * np.geomspace(0.01, 1, 8)[:, None, None, None]
    )
    y = graph.transposed_conv(
        graph.input("x", (2, 4, 4, 16)), [2, 8, 8, 8], weights, weights[:, 0, 0, 0]
    )
    source, samples = graph.finish(y=y), inputs(2, 4, 4, 16, count=2)
    content = quantizing.quantized(source, (), "dynamic")
    assert [op.kind for op in read_ops(content)] == ["TRANSPOSE_CONV"]
    assert not outside_xnnpack(content)
    wanted, axes = run(source, samples)["y"], (0, 1, 2, 3)
    for xnnpack in False, True:
        assert (
            rms(run(content, samples, xnnpack)["y"] - wanted, axes) < 0.02 * rms(wanted, axes)
        ).all()


def tied(rows):
    graph = Graph()
    table = graph.random.normal(size=(rows, 64)) * np.geomspace(0.01, 1, rows)[:, None]
    found = graph.op(
        "GATHER", table, graph.input("x", (1, 3), "int32"), options=schema.GatherOptionsT()
    )
    return graph.finish(rows=found, y=graph.dense(found, table))


IDS = samples_of(x=np.int32([[[0, 7, 255]], [[1, 2, 3]]]))


def test_a_float16_table_is_widened_by_rows_and_can_be_quantized_further():
    source = tied(4096)
    halved, older = (
        prelite.convert(source, quantize="float16", verify=False, oldest_runtime=release).content
        for release in (None, "2.19")
    )
    assert "GATHER" in kinds(halved, "float16") and "GATHER" in kinds(older, "float32")
    assert error(halved, older, IDS) == 0
    further = prelite.convert(halved, quantize="dynamic", verify=False).content
    assert len(further) < 1.3 * 4096 * 64 and error(further, source, IDS) < 0.02
