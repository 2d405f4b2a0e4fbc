"""The rules by which the search applies remedies and keeps layers in float."""

import numpy as np
import pytest

import prelite
from fixtures.quantizing import quantized, searched
from fixtures.small_files import Graph, exact_weights, read_ops, rms, run, samples_of
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.sparing import cheapest_to_spare
from prelite_passes.quantization.simulation import simulated


def branches(exact=True, **layers):
    """Return a file of dense layers that each have their own input and output, and its samples.

    A layer is given as the size of an input that it ignores, which makes `dynamic` round its
    other inputs coarsely, and a gain. Outputs stay below 1, so a tolerance is an absolute limit.
    """
    graph, stacks, outputs = Graph(), {}, {}
    for name, (ignored, gain) in layers.items():
        stacks[f"{name}_x"] = values = graph.random.uniform(-1, 1, (8, 1, 64))
        values[..., -1] = ignored
        weights = exact_weights(graph.random, (16, 64))
        weights += 0 if exact else graph.random.uniform(-0.5, 0.5, weights.shape) / 127
        weights[:, -1] = 0
        x = graph.input(f"{name}_x", (1, 64))
        outputs[name] = graph.dense(x, weights * gain / 20, name=name)
    return graph.finish(**outputs), samples_of(**stacks)


def worst_errors(content, samples, result):
    expected, actual = run(content, samples), run(result, samples)
    return {name: float(np.abs(actual[name] - expected[name]).max()) for name in expected}


@pytest.mark.parametrize(("fraction", "spared"), [(0.78, set()), (0.82, {"noisy"})])
def test_a_file_may_use_80_percent_of_its_limit(fraction, spared):
    content, samples = branches(clean=(1, 1), noisy=(30, 1))
    error = worst_errors(content, samples, quantized(content, samples, "dynamic"))["noisy"]
    assert searched(content, samples, "dynamic", error / fraction).float_layers == spared


def test_only_the_layers_that_break_the_limit_are_spared():
    """`faint` has the most noise for its signal, but is too small to break the limit."""
    clean = {f"clean{n}": (1, 1) for n in range(4)}
    content, samples = branches(**clean, bad=(30, 1), faint=(200, 0.002), worse=(80, 1))
    result = searched(content, samples, "dynamic", tolerance=0.005)
    assert list(result.error_shares)[:3] == ["faint", "worse", "bad"]
    assert sum(result.error_shares.values()) == pytest.approx(1)
    assert result.float_layers == {"bad", "worse"}
    assert max(worst_errors(content, samples, result.content).values()) <= 0.005


@pytest.mark.parametrize("heavy", ["first", "second"])
def test_of_two_layers_that_would_each_do_the_one_with_less_work_is_spared(heavy):
    """The layers have the same weights. One runs on 32 rows, and errs a little more."""
    graph, stacks, results = Graph(), {}, []
    weights = exact_weights(graph.random, (16, 64)) / 40
    weights[:, -1] = 0
    row = graph.random.uniform(-1, 1, (8, 1, 64))
    row[..., -1] = 30
    for name in "first", "second":
        rows, gain = (32, 1.1) if name == heavy else (1, 1)
        stacks[name] = row.repeat(rows, 1)
        results.append(graph.dense(graph.input(name, (rows, 64)), gain * weights, name=name))
    content, samples = graph.finish(y=graph.op("ADD", *results)), samples_of(**stacks)
    error = worst_errors(content, samples, quantized(content, samples, "dynamic"))["y"]
    result = searched(content, samples, "dynamic", tolerance=0.9 * error)
    assert next(iter(result.error_shares)) == heavy
    assert result.float_layers == {"first", "second"} - {heavy}


def test_the_spared_layers_are_enough_and_cost_no_more_than_the_worst_ones():
    random, savings = np.random.default_rng(0), []
    for _ in range(300):
        count = random.integers(1, 40)
        errors, costs = random.lognormal(0, 2, count), random.integers(1, 1000, count)
        needed = random.uniform(0.05, 0.95) * errors.sum()

        def is_enough(layers, errors=errors, needed=needed):
            return errors[list(layers)].sum() >= needed

        found = cheapest_to_spare(dict(enumerate(errors)), dict(enumerate(costs)), is_enough)
        order = np.argsort(-errors)
        worst = order[: np.searchsorted(errors[order].cumsum(), needed) + 1]
        assert is_enough(found) and costs[found].sum() <= costs[worst].sum()
        savings.append(costs[found].sum() / costs[worst].sum())
    assert min(savings) < 0.5


@pytest.mark.parametrize("exact", [True, False])
def test_a_spared_layer_keeps_int8_weights_only_if_that_is_enough(exact):
    content, samples = branches(exact, faint=(1, 0.001), noisy=(30, 1))
    result = searched(content, samples, "dynamic", tolerance=1e-4)
    assert result.float_layers == {"noisy"}
    assert len(read_ops(result.content, "DEQUANTIZE")) == exact
    assert max(worst_errors(content, samples, result.content).values()) <= 1e-4


def offset_file(offset):
    graph = Graph()
    samples = samples_of(x=graph.random.uniform(-1, 1, (16, 1, 8)))
    weights = exact_weights(graph.random, (4, 8))
    y = graph.dense(graph.input("x", (1, 8)), weights, np.full(4, float(offset)), name="head")
    return graph.finish(y=y), samples


def test_a_file_within_its_limit_gets_no_remedy():
    result = searched(*offset_file(20), "int8")
    assert not result.remedies and not result.float_layers


def test_a_remedy_is_kept_only_if_it_helps():
    """The weights are exact in int8, so correcting the biases changes nothing."""
    result = searched(*offset_file(2000), "int8")
    assert "offsets moved out of outputs" in result.remedies and not result.float_layers
    assert "corrected biases" not in result.remedies


def test_a_remedy_adds_no_float_op_to_a_file_that_must_have_none():
    result = searched(*offset_file(2000), "int8", keep_float="none")
    kinds = [op.kind for op in read_ops(result.content)]
    assert kinds == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]


def wide_layer_with_inputs_of_all_sizes(op):
    """One scale for all samples drowns the small ones. A normalization makes them all count."""
    graph = Graph()
    sizes = np.geomspace(1, 300, 24)[:, None, None, None, None]
    rows = np.float32(graph.random.uniform(-1, 1, (24, 1, 2, 2, 256)) * sizes)
    x, weights = graph.input("x", (1, 2, 2, 256)), graph.random.normal(size=(256, 256)) / 16
    if op == "CONV_2D":
        x = graph.conv(x, weights[:, None, None], np.zeros(256))
    else:
        x = graph.dense(x, weights, name="wide")
    x = graph.op("L2_NORMALIZATION", x, name="norm")
    return graph.finish(y=graph.dense(x, graph.random.normal(size=(8, 256)), name="head")), rows


@pytest.mark.parametrize("op", ["CONV_2D", "FULLY_CONNECTED"])
def test_a_spared_layer_of_an_int8_file_is_hybrid_if_that_is_enough(op):
    content, rows = wide_layer_with_inputs_of_all_sizes(op)
    result = prelite.convert(content, quantize="int8", calibration=rows)
    assert result.report.verification.status == "passed"
    assert len(result.content) < 0.35 * len(content)
    wide, head = read_ops(result.content, op)[0], read_ops(result.content, "FULLY_CONNECTED")[-1]
    assert [each.dtype for each in (*wide.inputs[:2], head.inputs[0])] == [
        "float32",
        "int8",
        "int8",
    ]
    expected, actual = (run(each, samples_of(x=rows))["y"] for each in (content, result.content))
    assert rms(actual - expected) < 0.05 * rms(expected)


@pytest.mark.parametrize("options", [{"runtime": "micro"}, {"oldest_runtime": "2.14"}])
def test_a_spared_layer_is_not_hybrid_where_the_kernel_may_be_missing(options):
    content, rows = wide_layer_with_inputs_of_all_sizes("CONV_2D")
    result = prelite.convert(content, quantize="int8", calibration=rows, **options)
    assert read_ops(result.content, "CONV_2D")[0].inputs[1].dtype == "float32"


@pytest.mark.parametrize("op", ["CONV_2D", "FULLY_CONNECTED"])
def test_the_simulation_rounds_a_hybrid_layers_input_as_coarsely_as_litert(op):
    content, rows = wide_layer_with_inputs_of_all_sizes(op)
    module = read_tflite(prelite.convert(content, quantize="int8", calibration=rows).content)
    rows[..., 0] = 30 * np.abs(rows).max((1, 2, 3, 4))[:, None, None, None]
    files = (simulated(module), simulated(module, rounds_activations=True), module)
    exact, *rounded = (run(write_tflite(each), samples_of(x=rows))["y"] for each in files)
    predicted, actual = (rms(each - exact) for each in rounded)
    assert predicted == pytest.approx(actual, rel=0.25)
