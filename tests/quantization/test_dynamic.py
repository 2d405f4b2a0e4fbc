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
