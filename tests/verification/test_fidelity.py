"""A quantized file passes only if its own scales explain its error."""

from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures import small_files, spoiling
from fixtures.small_files import Graph, rms, run, samples_of
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.quantization.simulation import simulated

ROWS = np.random.default_rng(1).normal(size=(24, 32)).astype(np.float32)
MODES = "int8", "int16x8", "dynamic", "int4"


def network(seed=0, gain=1.0, offset=0.0, jitter=0.0, softmax=False):
    graph, random = Graph(), np.random.default_rng(seed)
    first, second = (random.normal(size=(32, 32)) / 5 for _ in range(2))
    first *= 1 + jitter * random.normal(size=first.shape)
    hidden = graph.dense(graph.input("x", (1, 32)), first, random.normal(size=32) / 3, "RELU")
    y = graph.dense(hidden, gain * second, random.normal(size=32) / 3 + offset)
    if softmax:
        y = graph.op("SOFTMAX", y, options=schema.SoftmaxOptionsT(1.0))
    return graph.finish(y=graph.op("RESHAPE", y, [32]))


@cache
def quantized(mode, **how):
    result = prelite.convert(network(**how), quantize=mode, calibration=ROWS)
    assert result.report.verification.status == "passed"
    return result.content


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", [{"gain": 1.2}, {"offset": 0.2}], ids=str)
def test_the_file_of_another_model_fails(mode, change):
    with pytest.raises(prelite.PreliteError, match="is not the model's") as failure:
        prelite.verify(network(**change), quantized(mode), inputs=ROWS)
    assert "--tolerance" not in failure.value.hint


def test_other_weights_fail_without_samples_and_behind_a_softmax():
    with pytest.raises(prelite.PreliteError, match="is not the model's: it is off by"):
        prelite.verify(network(jitter=0.05, softmax=True), quantized("int8", softmax=True))


def test_a_scale_that_a_kernel_ignores_fails():
    """RESHAPE copies its integers, so in floats this file is still the model."""
    model = small_files.parse(quantized("int8"))
    graph = model.subgraphs[0]
    found = graph.tensors[graph.operators[-1].inputs[0]].quantization
    found.scale = found.scale * np.float32(1.2)
    with pytest.raises(prelite.PreliteError, match="is not the model's: its gain is off by"):
        prelite.verify(network(), small_files.serialize(model), inputs=ROWS)


@pytest.mark.parametrize("kind", spoiling.QUANTIZED_KINDS)
def test_each_way_of_spoiling_a_quantized_file_fails(kind):
    content = spoiling.spoiled(quantized("int8"), kind, np.random.default_rng(0))
    with pytest.raises(prelite.PreliteError, match="verification failed"):
        prelite.verify(network(), content, inputs=ROWS)


@pytest.mark.parametrize("seed", range(1, 5))
def test_clipping_is_explained_by_the_scales(seed):
    content = quantized(MODES[seed % 4], seed=seed, softmax=seed > 2)
    source = network(seed=seed, softmax=seed > 2)
    (note,) = prelite.verify(source, content, inputs=1.2 * ROWS).notes
    assert "signal-to-noise ratio" in note


def test_a_simulation_that_rounds_gives_what_the_file_gives():
    content, samples = quantized("int8"), samples_of(x=ROWS[:, None])
    module = read_tflite(content)
    exact, rounded = (
        write_tflite(simulated(module, rounds_activations=each)) for each in (False, True)
    )
    assert {each.dtype for op in small_files.read_ops(exact) for each in op.outputs} == {"float32"}
    want = run(content, samples)["y"]
    assert rms(run(rounded, samples)["y"] - want) < 0.2 * rms(run(exact, samples)["y"] - want)
