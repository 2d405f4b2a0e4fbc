"""Each remedy by itself, on a file that needs it, and on files that it must not spoil."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.quantizing import quantized, remedied, remedy_names
from fixtures.small_files import Graph, exact_weights, read_ops, rms, run, samples_of

SCALES, OFFSETS = "scales moved into weights", "offsets moved out of outputs"
OUTLIERS, BIASES = "ranges without outliers", "corrected biases"
IMAGE = (1, 5, 7, 8)
UNEVEN = np.array([1, 1, 200, 1, 1, 30, 1, 1])


def normal(graph, *shape):
    return graph.random.normal(0, 1, shape)


def layer(graph, kind, x, reads=1, writes=1, offsets=0, **options):
    """Add a layer of 8 channels that multiplies those of its input and of its result."""
    bias = normal(graph, 8) * writes + offsets
    if kind == "depthwise":
        return graph.depthwise(x, normal(graph, 1, 2, 3, 8) * reads * writes, bias)
    shape = (8, 8) if kind == "dense" else (8, 2, 3, 8)
    weights = ((normal(graph, *shape) * reads).T * writes).T
    return getattr(graph, kind)(x, weights, bias, **options)


def start(sizes=1):
    graph = Graph()
    return graph, graph.input("x", IMAGE), samples_of(x=normal(graph, 16, *IMAGE) * sizes)


def assert_same_function(content, samples, remedy):
    changed = run(remedied(content, samples, remedy), samples)
    for name, values in run(content, samples).items():
        largest = np.abs(values).reshape(-1, values.shape[-1]).max(0)
        np.testing.assert_allclose(changed[name] / largest, values / largest, 0, 1e-5)


def gain(content, samples, remedy, mode="int8", judged=slice(None)):
    """Return the factor by which the remedy cuts the RMS error, where it cuts it least."""
    assert_same_function(content, samples, remedy)
    plain, cured = (quantized(content, samples, mode, remedies=each) for each in ([], [remedy]))
    expected = run(content, samples[judged])["y"]

    def error(result, xnnpack):
        return rms(run(result, samples[judged], xnnpack)["y"] - expected)

    return min(error(plain, xnnpack) / error(cured, xnnpack) for xnnpack in (True, False))


def test_each_remedy_is_tested_here():
    assert remedy_names() == {SCALES, OFFSETS, OUTLIERS, BIASES}


@pytest.mark.parametrize("kind", ["dense", "conv", "depthwise"])
def test_uneven_channels_of_an_input_move_into_the_weights(kind):
    graph, x, samples = start(UNEVEN)
    content = graph.finish(y=layer(graph, kind, x, reads=1 / UNEVEN))
    assert gain(content, samples, SCALES) > 10


@pytest.mark.parametrize(
    ("writer", "reader", "options"),
    [
        ("dense", "dense", {}),
        ("conv", "depthwise", {"activation": "RELU"}),
        ("depthwise", "conv", {}),
    ],
)
def test_uneven_channels_between_layers_move_into_the_weights(writer, reader, options):
    graph, x, samples = start()
    hidden = layer(graph, writer, x, writes=UNEVEN, **options)
    content = graph.finish(y=layer(graph, reader, hidden, reads=1 / UNEVEN))
    assert gain(content, samples, SCALES) > 10
    assert len(read_ops(remedied(content, samples, SCALES))) == 2


@pytest.mark.parametrize("obstacle", ["RELU6", "another reader", "an output"])
def test_scales_do_not_move_where_that_would_change_the_function(obstacle):
    graph, x, samples = start()
    activation = "RELU6" if obstacle == "RELU6" else "NONE"
    hidden = layer(graph, "dense", x, writes=UNEVEN / 30, activation=activation)
    others = {"an output": {"z": hidden}}.get(obstacle, {})
    if obstacle == "another reader":
        others = {"z": graph.op("NEG", hidden)}
    content = graph.finish(y=layer(graph, "dense", hidden), **others)
    assert_same_function(content, samples, SCALES)


def test_weights_that_two_layers_share_are_scaled_for_one_alone():
    graph, x, samples = start(UNEVEN)
    weights = graph.constant(normal(graph, 8, 8) / UNEVEN)
    content = graph.finish(y=graph.dense(graph.dense(x, weights), weights))
    assert_same_function(content, samples, SCALES)


@pytest.mark.parametrize("kind", ["dense", "conv", "depthwise"])
def test_an_offset_moves_out_of_an_output(kind):
    graph, x, samples = start()
    content = graph.finish(y=layer(graph, kind, x, offsets=np.linspace(-900, 2000, 8)))
    assert gain(content, samples, OFFSETS) > 10


def test_an_offset_does_not_move_past_an_activation():
    graph, x, samples = start()
    content = graph.finish(y=layer(graph, "dense", x, offsets=1000, activation="RELU"))
    assert_same_function(content, samples, OFFSETS)


@pytest.mark.parametrize("outlier", [300, -300])
def test_a_range_leaves_out_an_outlier(outlier):
    graph = Graph()
    values = normal(graph, 200, 1, 64)
    values[0, 0, 0] = outlier
    x = graph.input("x", (1, 64))
    content = graph.finish(y=graph.op("MUL", x, [2.0], options=schema.MulOptionsT()))
    assert gain(content, samples_of(x=values), OUTLIERS, judged=slice(1, None)) > 10


def test_a_range_without_outliers_is_not_cut():
    graph = Graph()
    samples = samples_of(x=graph.random.uniform(-1, 4, (16, *IMAGE)))
    weights = exact_weights(graph.random, (8, 8))
    content = graph.finish(y=graph.dense(graph.input("x", IMAGE), weights))
    result = quantized(content, samples, "int8", remedies=[OUTLIERS])
    scale, _ = read_ops(result, "FULLY_CONNECTED")[0].inputs[0].encoding
    assert scale == pytest.approx(5 / 255, rel=0.01)


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize(
    ("kind", "shape", "axis"),
    [("dense", (6, 8), 0), ("conv", (6, 2, 3, 8), 0), ("depthwise", (1, 3, 4, 8), 3)],
)
def test_a_bias_makes_up_for_rounded_weights(kind, shape, axis, mode):
    """All but one of a channel's weights round to zero, and the inputs are far from zero."""
    graph, channels = Graph(), shape[axis]
    weights = np.full(shape, 0.45)
    by_channel = np.moveaxis(weights, axis, 0)
    by_channel[::2] *= -1
    by_channel[(slice(None), *[0] * (len(shape) - 1))] = 127
    means = np.linspace(2, 3, 8)
    samples = samples_of(x=means + graph.random.uniform(-0.2, 0.2, (16, *IMAGE)))
    y = getattr(graph, kind)(graph.input("x", IMAGE), weights, np.full(channels, -250.0))
    assert gain(graph.finish(y=y), samples, BIASES, mode) > 10
