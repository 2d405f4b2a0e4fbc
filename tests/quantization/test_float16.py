"""`quantize-weights` with float16, in LiteRT."""

import numpy as np
import pytest

from fixtures.small_files import Graph, read_ops, run, samples_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.quantization.weights import QuantizeWeights

pytestmark = pytest.mark.parametrize("xnnpack", [False, True])


def halved(content):
    QuantizeWeights("float16").run(module := read_tflite(content), new_context())
    return write_tflite(module)


def product(values):
    graph = Graph()
    return graph.finish(y=graph.op("MUL", graph.input("x", values.shape), values))


def rounded(values):
    return values.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(
    ("size", "largest", "is_halved"),
    [
        (64, 1.5, True),
        (63, 1.5, False),
        (64, 65504, True),
        (64, 65520, False),  # This is the first number that rounds to infinity.
        (64, -65520, False),
        (64, 2**-14, True),
        (64, 2**-15, False),  # Below the normal numbers, float16 has fewer digits.
        (64, np.inf, False),
        (64, np.nan, False),
    ],
)
def test_a_constant_is_halved_if_it_is_large_and_in_range(size, largest, is_halved, xnnpack):
    random = np.random.default_rng(0)
    values = (random.uniform(-1, 1, size) * min(1, abs(largest))).astype(np.float32)
    values[3] = largest
    content, samples = halved(product(values)), samples_of(x=random.normal(size=(2, size)))
    expected = run(product(rounded(values) if is_halved else values), samples, xnnpack)
    np.testing.assert_array_equal(run(content, samples, xnnpack)["y"], expected["y"])
    assert len(read_ops(content, "DEQUANTIZE")) == is_halved


def test_shared_weights_are_stored_once(xnnpack):
    graph = Graph()
    weights, bias = graph.random.normal(size=(16, 16)), graph.random.normal(size=16)
    shared = graph.constant(weights)
    content = graph.finish(
        y=graph.dense(graph.dense(graph.input("x", [1, 16]), shared, bias), shared)
    )
    small, x = halved(content), graph.random.normal(size=(3, 1, 16))
    (restore,) = read_ops(small, "DEQUANTIZE")
    assert restore.inputs[0].dtype == "float16"
    assert len(small) < len(content)
    expected = (x @ rounded(weights).T + bias) @ rounded(weights).T
    np.testing.assert_allclose(run(small, samples_of(x=x), xnnpack)["y"], expected, atol=1e-4)
    assert halved(small) == small


def test_a_constant_that_is_an_output_stays_exact(xnnpack):
    graph = Graph()
    values = graph.random.normal(size=64).astype(np.float32)
    table = graph.constant(values)
    content = graph.finish(y=graph.op("ADD", graph.input("x", [64]), table), table=table)
    found = run(halved(content), samples_of(x=np.ones((1, 64))), xnnpack)
    np.testing.assert_array_equal([found["table"][0], found["y"][0]], [values, values + 1])
