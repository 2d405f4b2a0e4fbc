"""Files whose inputs and outputs are integers, called as an application would call them."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.quantizing import quantized
from fixtures.small_files import Graph, exact_weights, read_ops, run, runner, samples_of
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir.tfl.signatures import signatures_of
from prelite_passes.quantization.ports import quantize_ports, set_states
from prelite_passes.quantization.ranges import set_range

SHAPE = (3, 5)
OWN_TYPES = [("int8", "int8"), ("int16x8", "int16")]
TYPES = [*OWN_TYPES, ("int8", "uint8")]
each_type = pytest.mark.parametrize(("mode", "dtype"), TYPES)


def draw(low, high, seed=0):
    values = np.random.default_rng(seed).uniform(low, high, (8, *SHAPE))
    values.flat[:2] = low, high
    return values


def add(graph, *operands):
    return graph.op("ADD", *operands, options=schema.AddOptionsT())


def dense(graph, x):
    return graph.dense(x, exact_weights(graph.random, (5, 5), sizes=0.4), np.linspace(-1, 2, 5))


def call_with_reals(content, sample, dtype, xnnpack):
    """Convert on both sides with the scales and zero points that the file declares."""
    call, ends, inputs = runner(content, xnnpack), np.iinfo(dtype), dict(sample)
    for name, port in call.get_input_details().items():
        if sample[name].dtype.kind == "f":
            scale, zero = port["quantization"]
            assert port["dtype"] == np.dtype(dtype)
            inputs[name] = np.rint(sample[name] / scale + zero).clip(ends.min, ends.max)
            inputs[name] = inputs[name].astype(dtype)
    outputs = call(**inputs)
    for name, port in call.get_output_details().items():
        scale, zero = port["quantization"]
        assert outputs[name].dtype == dtype
        outputs[name] = (outputs[name].astype(float) - zero) * scale
    return outputs


def assert_keeps_values(content, samples, result, dtype):
    """The limit is three steps: for rounding the input, the inner tensors and the output."""
    expected = run(content, samples)
    for xnnpack in True, False:
        results = [call_with_reals(result, each, dtype, xnnpack) for each in samples]
        assert results[0].keys() == expected.keys()
        for name, values in expected.items():
            # No range is wider than the symmetric one, which int16 uses.
            step = 2 * np.abs(values).max() / 2 ** np.iinfo(dtype).bits
            np.testing.assert_allclose([each[name] for each in results], values, 0, 3 * step)


def plain(graph, x):
    return {"y": dense(graph, x)}


def input_is_an_output(graph, x):
    return {"y": dense(graph, x), "copy": x}


def output_is_read_again(graph, x):
    return {"y": (y := dense(graph, x)), "z": add(graph, y, x)}


def output_has_two_names(graph, x):
    return dict.fromkeys("yz", dense(graph, x))


def float_ops_at_the_ports(graph, x):
    y = dense(graph, graph.op("NEG", x))
    return {"y": y, "z": graph.op("NEG", y), "w": graph.op("RELU", x)}


def input_is_read_in_two_scales(graph, x):
    options = schema.ConcatenationOptionsT(0)
    joined = graph.op("CONCATENATION", x, np.full(SHAPE, -9.0), options=options)
    return {"y": graph.op("RELU", x), "z": joined}


@each_type
@pytest.mark.parametrize(
    "build",
    [
        plain,
        input_is_an_output,
        output_is_read_again,
        output_has_two_names,
        float_ops_at_the_ports,
        input_is_read_in_two_scales,
    ],
)
def test_integer_ports_keep_the_values(build, mode, dtype):
    graph, samples = Graph(), samples_of(x=draw(-1, 4))
    content = graph.finish(**build(graph, graph.input("x", SHAPE)))
    assert_keeps_values(content, samples, quantized(content, samples, mode, dtype), dtype)


@pytest.mark.parametrize(("mode", "dtype"), OWN_TYPES)
def test_ports_of_the_modes_own_type_need_no_conversion(mode, dtype):
    graph = Graph()
    content = graph.finish(y=dense(graph, graph.input("x", SHAPE)))
    result = quantized(content, samples_of(x=draw(-1, 4)), mode, dtype)
    assert [op.kind for op in read_ops(result)] == ["FULLY_CONNECTED"]


def test_a_uint8_input_with_the_range_of_pixels_is_the_pixel():
    graph = Graph()
    content = graph.finish(y=dense(graph, graph.input("x", SHAPE)))
    result = quantized(content, samples_of(x=draw(0, 255)), "int8", "uint8")
    assert runner(result).get_input_details()["x"]["quantization"] == (1, 0)


def test_an_input_of_indices_keeps_its_type():
    graph = Graph()
    x, rows = graph.input("x", SHAPE), graph.input("rows", (2,), "int32")
    content = graph.finish(y=graph.op("GATHER", x, rows, options=schema.GatherOptionsT()))
    samples = samples_of(x=draw(-1, 4), rows=np.int32([[2, 0]] * 8))
    assert_keeps_values(content, samples, quantized(content, samples, "int8", "uint8"), "uint8")


@each_type
@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(0.1, id="wider input"),
        pytest.param(3.0, id="wider output"),
    ],
)
def test_a_state_has_one_encoding_so_that_it_can_be_fed_back(factor, mode, dtype):
    graph = Graph()
    x, state = graph.input("x", SHAPE), graph.input("state", SHAPE)
    scaled = graph.op("MUL", state, [factor], options=schema.MulOptionsT())
    content = graph.finish(state=add(graph, scaled, x))
    samples = samples_of(x=draw(-0.2, 0.1), state=draw(-1, 2, seed=1))
    result = quantized(content, samples, mode, dtype)
    call = runner(result)
    scale, zero = call.get_input_details()["state"]["quantization"]
    assert call.get_output_details()["state"]["quantization"] == (scale, zero)
    before, after = np.array([each["state"] for each in samples]), run(content, samples)["state"]
    ends = np.iinfo(dtype)
    assert scale * (ends.min - zero - 1) <= min(before.min(), after.min())
    assert scale * (ends.max - zero + 1) >= max(before.max(), after.max())
    for xnnpack in True, False:
        actual = [call_with_reals(result, each, dtype, xnnpack)["state"] for each in samples]
        # The input's half step grows by the factor, and three more roundings follow.
        np.testing.assert_allclose(actual, after, 0, (factor / 2 + 2) * scale)


@pytest.mark.parametrize("states", [[], ["x"]])
def test_an_output_with_an_inputs_name_shares_its_scale_only_if_it_is_a_state(states):
    graph = Graph()
    content = graph.finish(x=graph.op("LOGISTIC", graph.input("x", SHAPE)))
    module = read_tflite(content)
    entry = signatures_of(module)["serving_default"]
    set_range(entry.inputs["x"], 0, 255)
    set_range(entry.outputs["x"], 0, 1)
    set_states(module, {"serving_default": states})
    quantize_ports(module, "uint8")
    scale, _ = runner(write_tflite(module)).get_output_details()["x"]["quantization"]
    assert scale == pytest.approx(1 if states else 1 / 255)
