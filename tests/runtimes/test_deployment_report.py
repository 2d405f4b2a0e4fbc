"""What a conversion says about the runtimes, by their tables alone."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures.small_files import Graph
from prelite.cli.display import show_summary
from prelite.runtimes.litert import LITERT


@pytest.fixture
def no_adapter(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    LITERT.stop()
    yield
    LITERT.stop()


def reversed_rows(depth):
    """A convolution, and then an op that the GPU lacks."""
    graph = Graph()
    kernel = graph.random.normal(size=(4, 1, 1, depth))
    y = graph.conv(graph.input("x", (1, 2, 2, depth)), kernel, np.zeros(4))
    options = schema.ReverseSequenceOptionsT(seqDim=1)
    return graph.finish(y=graph.op("REVERSE_SEQUENCE", y, [2], options=options))


def test_without_an_adapter_the_file_is_written_and_partial(no_adapter):
    report = prelite.convert(reversed_rows(depth=3), runtime="gpu").report
    assert report.verification.status == "partial" and "lavapipe" in report.verification.notes[-1]
    assert report.deployment.cpu_share == 0.25
    (warning,) = (each.message for each in report.remarks if each.severity == "warning")
    assert "REVERSE_SEQUENCE, so about 25% of the work stays on the CPU" in warning


def test_a_flag_is_named_only_if_it_can_help(capsys):
    graph = Graph()
    x = graph.input("x", (1, 3))
    selection = graph.finish(y=graph.op("SELECT", graph.op("GREATER", x, 0.0), x, np.ones((1, 3))))
    report = prelite.convert(selection, verify=False).report
    show_summary(report, Path("model.tflite"))
    assert "; for micro, try --runtime micro" in capsys.readouterr().out
    stored = json.loads(report.to_json())["deployment"]
    assert list(stored) == ["min_runtime_version", "outside_xnnpack", "runtimes", "cpu_share"]
    found = stored["runtimes"]
    assert found["micro"].endswith("; try --runtime micro") and found["interpreter"] is None
    found = prelite.convert(reversed_rows(depth=3), verify=False).report.deployment.runtimes
    assert found["gpu"] == "the GPU has no kernel for REVERSE_SEQUENCE"


def test_a_default_file_warns_of_what_the_gpu_gets_wrong():
    graph = Graph()
    options = schema.CumsumOptionsT(exclusive=True)
    x = graph.input("x", (1, 8, 4))
    report = prelite.convert(
        graph.finish(y=graph.op("CUMSUM", x, np.array(1), options=options))
    ).report
    (warning,) = (each.message for each in report.remarks if each.severity == "warning")
    assert "CUMSUM" in warning and warning.endswith("--runtime gpu")


def test_an_output_that_the_gpu_would_lose_gets_a_warning_or_a_copy(no_adapter):
    graph = Graph()
    inner = graph.op("TANH", graph.input("x", (1, 4)))
    inner = graph.op("MUL", inner, np.arange(4.0), options=schema.MulOptionsT())
    content = graph.finish(inner=inner, y=graph.dense(inner, np.eye(4) + 1))
    report = prelite.convert(content, verify=False, optimize=False).report
    (warning,) = (each.message for each in report.remarks if each.severity == "warning")
    assert "zeros for the output 'inner'" in warning
    assert report.deployment.runtimes["gpu"].endswith("; try --runtime gpu")
    report = prelite.convert(content, runtime="gpu").report
    assert report.deployment.runtimes["gpu"] is None and report.builtin_ops["MAXIMUM"] == 1


def test_a_lasting_state_that_cmsis_nn_would_lose_gets_a_warning():
    graph = Graph()
    content = graph.finish(y=graph.lstm(graph.input("x", (1, 2, 4)), 4, 4))
    rows = graph.random.normal(size=(12, 2, 4))
    result = prelite.convert(content, runtime="micro", quantize="int8", calibration=rows)
    assert any("it will not last" in each.message for each in result.report.remarks)


def test_compiled_model_gets_a_copy_of_an_input_that_is_an_output():
    graph = Graph()
    x = graph.input("x", (1, 4))
    report = prelite.convert(graph.finish(same=x, y=graph.op("TANH", x)), runtime="compiled").report
    assert report.verification.status == "passed"
