"""Each op whose weights `dynamic` stores in 8 bits, held against its float file in LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.quantizing import dynamic_ops, quantized
from fixtures.small_files import Graph, exact_weights, read_ops, rms, run, samples_of

CHANNELS = 32
SIZES = np.geomspace(1e-3, 1, CHANNELS)
IMAGE = (1, 7, 9, CHANNELS)
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
LOOKUPS = "GATHER", "EMBEDDING_LOOKUP"


def normal(graph, *shape):
    return graph.random.normal(0, 1, shape)


def uneven(graph, *shape):
    """Return weights whose channels, along the first axis, differ by a factor of 1,000."""
    return (normal(graph, *shape).T * SIZES).T


# Each case has the shape of its input, and a function that adds the op.
PER_CHANNEL = {
    "FULLY_CONNECTED": ((9, 40), lambda g, x: g.dense(x, uneven(g, CHANNELS, 40), 3 * SIZES)),
    "CONV_2D": (IMAGE, lambda g, x: g.conv(x, uneven(g, CHANNELS, 2, 3, CHANNELS), 3 * SIZES)),
    "DEPTHWISE_CONV_2D": (
        IMAGE,
        lambda g, x: g.depthwise(x, normal(g, 1, 5, 7, CHANNELS) * SIZES, 3 * SIZES),
    ),
}
CASES = PER_CHANNEL | {
    "TRANSPOSE_CONV": (
        IMAGE,
        lambda g, x: g.transposed_conv(x, [1, 14, 18, 6], normal(g, 6, 2, 3, CHANNELS), SIZES[-6:]),
    ),
    "BATCH_MATMUL": (
        (2, 5, 40),
        lambda g, x: g.op(
            "BATCH_MATMUL", x, normal(g, 2, 40, 16), options=schema.BatchMatMulOptionsT()
        ),
    ),
    LSTM: ((1, 5, 10), lambda g, x: g.lstm(x, 10, 16)),
    "GATHER": (
        (9,),
        lambda g, x: g.op("GATHER", normal(g, 50, 24), x, options=schema.GatherOptionsT()),
    ),
    "EMBEDDING_LOOKUP": ((9,), lambda g, x: g.op("EMBEDDING_LOOKUP", x, normal(g, 50, 24))),
}
MAY_RESTORE_FLOAT_WEIGHTS = "TRANSPOSE_CONV", "BATCH_MATMUL"


def test_each_op_has_a_case():
    assert dynamic_ops() == CASES.keys()


@pytest.mark.parametrize("kind", CASES)
def test_the_op_keeps_its_values_with_int8_weights(kind):
    (shape, build), graph = CASES[kind], Graph()
    if kind in LOOKUPS:
        values = graph.random.integers(0, 50, (6, *shape), np.int32)
    else:
        values = graph.random.uniform(-1, 2, (6, *shape)).astype(np.float32)
    content = graph.finish(y=build(graph, graph.input("x", shape, values.dtype.name)))
    samples = samples_of(x=values)
    result = quantized(content, samples, "dynamic")

    def matrices(ops):
        stored = (each for op in ops for each in op.inputs if each and each.data is not None)
        return [each.dtype for each in stored if each.data.ndim > 1]

    readers = read_ops(result, None if kind in MAY_RESTORE_FLOAT_WEIGHTS else kind)
    assert matrices(readers) == ["int8"] * len(matrices(read_ops(content)))
    expected = run(content, samples)["y"]
    axes = tuple(range(expected.ndim - 1)) if kind in PER_CHANNEL else None
    for xnnpack in True, False:
        actual = run(result, samples, xnnpack)["y"]
        # Rounding normal weights to 127 steps adds about 1% of noise, and the inputs add less.
        assert actual.dtype == np.float32
        assert (rms(actual - expected, axes) < 0.03 * rms(expected, axes)).all(), f"{xnnpack=}"


VOLUME = (1, 3, 4, 5, 8)


def volume_conv(graph, kind, *operands):
    strides = {"strideD": 1, "strideH": 1, "strideW": 1}
    return graph.op(kind, *operands, options=schema.Conv3DOptionsT(schema.Padding.SAME, **strides))


def binary(kind):
    options = getattr(schema, f"{kind.title()}OptionsT")
    return lambda graph, *operands: graph.op(kind, *operands, options=options())


FLOAT_OPERANDS = {
    "CONV_3D": (VOLUME, lambda g, x: volume_conv(g, "CONV_3D", x, uneven(g, 32, 8, 1, 2, 3).T)),
    "CONV_3D_TRANSPOSE": (
        VOLUME,
        lambda g, x: volume_conv(
            g, "CONV_3D_TRANSPOSE", [*VOLUME[:4], 32], normal(g, 3, 2, 1, 32, 8) * SIZES[:, None], x
        ),
    ),
    "ADD": ((32, 32), lambda g, x: binary("ADD")(g, x, normal(g, 32, 32))),
    "SUB": ((32, 32), lambda g, x: binary("SUB")(g, normal(g, 32, 32), x)),
    "MUL": ((32, 32), lambda g, x: binary("MUL")(g, x, normal(g, 32, 32))),
    "FULLY_CONNECTED": ((32, 40), lambda g, x: g.dense(normal(g, 32, 40), x)),
}


@pytest.mark.parametrize("kind", FLOAT_OPERANDS)
def test_a_large_constant_of_an_op_on_floats_is_stored_in_int8(kind):
    (shape, build), graph = FLOAT_OPERANDS[kind], Graph()
    content = graph.finish(y=build(graph, graph.input("x", shape)))
    samples = samples_of(x=normal(graph, 3, *shape))
    result = quantized(content, samples, "dynamic")
    assert [op.inputs[0].dtype for op in read_ops(result, "DEQUANTIZE")] == ["int8"]
    expected = run(content, samples)["y"]
    axes = tuple(range(expected.ndim - 1))
    for xnnpack in True, False:
        actual = run(result, samples, xnnpack)["y"]
        assert (rms(actual - expected, axes) < 0.03 * rms(expected, axes)).all(), f"{xnnpack=}"


def test_constants_that_8_bits_would_spoil_or_not_shrink_stay_float():
    graph, add = Graph(), binary("ADD")
    x, values = graph.input("x", (32, 32)), normal(graph, 32, 32)
    constants = {
        "mask": np.where(np.tri(32), values, -1e9),
        "lowest": np.where(np.tri(32), 0, np.finfo(np.float32).min),
        "offset": 100 + values,
        "vector": values.reshape(-1, 1, 1),
        "divisor": (divisor := graph.constant(values)),
    }
    sums = {name: add(graph, x, each) for name, each in constants.items()}
    content = graph.finish(**sums, quotient=binary("DIV")(graph, x, divisor))
    assert not read_ops(quantized(content, [], "dynamic"), "DEQUANTIZE")


def dense_file(inputs, outputs):
    graph = Graph()
    weights = exact_weights(graph.random, (outputs, inputs))
    return graph.finish(y=graph.dense(graph.input("x", (1, inputs)), weights))


@pytest.mark.parametrize(("shape", "dtype"), [((33, 31), "float32"), ((32, 32), "int8")])
def test_fewer_than_1024_weights_stay_float(shape, dtype):
    (op,) = read_ops(quantized(dense_file(*shape), [], "dynamic"))
    assert op.inputs[1].dtype == dtype


@pytest.mark.parametrize("xnnpack", [True, False])
def test_inputs_of_one_sign_use_all_256_steps(xnnpack):
    """Whole numbers from 0 to 255 are then exact, while 127 steps would be off by up to 1."""
    content, values = dense_file(256, 4), np.random.default_rng(0).permutation(256)
    samples = samples_of(x=np.float32([[values]]))
    actual = run(quantized(content, samples, "dynamic"), samples, xnnpack)["y"]
    np.testing.assert_allclose(actual, run(content, samples)["y"], rtol=0, atol=0.01)


def test_weights_that_are_an_input_stay_float():
    graph = Graph()
    content = graph.finish(y=graph.dense(graph.input("x", (1, 40)), graph.input("w", (32, 40))))
    (op,) = read_ops(quantized(content, [], "dynamic"))
    assert op.inputs[1].dtype == "float32"
