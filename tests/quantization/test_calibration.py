"""Calibration data in the forms that people have."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.oracle import normal
from fixtures.small_files import Graph
from prelite.cli.main import main
from prelite.common.calls import Call
from prelite.formats.tflite.reader import read_tflite
from prelite.quantization.calibration import calibrate
from prelite_passes.ir.tfl.signatures import signatures_of
from prelite_passes.quantization.ranges import range_of

ROWS = normal(20, 9, 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    keras.utils.set_random_seed(0)
    x, folder = keras.Input((None, 4), 1, name="x"), tmp_path_factory.mktemp("model")
    y = keras.layers.GRU(6)(keras.layers.Conv1D(8, 3)(x))
    keras.Model(x, y).export(str(folder), verbose=False)
    return folder


SOURCES = {
    "mixed lengths": lambda: ({"x": normal(1, 5 + n % 9, 4, seed=n)} for n in range(40)),
    "a dataset": lambda: tf.data.Dataset.from_tensor_slices(ROWS).batch(1),
    "a representative dataset": lambda: lambda: ([row[None]] for row in ROWS),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_samples_come_from(model, source):
    result = prelite.convert(model, quantize="int8", calibration=source())
    assert result.report.quantization.float_ops.keys() <= {"FILL"}
    oracle.assert_matches(result.content, oracle.source(model), [{"x": ROWS[:1]}], limit=0.1)


def breaks_off():
    yield from ROWS[:3, None]
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (breaks_off, "sample 3.*OSError: the disk is gone"),
        (lambda: iter(()), "no samples"),
        (lambda: iter([ROWS[:1], ROWS[:1] * np.inf]), "sample 1.*NaN or infinity"),
        (lambda: iter([ROWS[:1], ROWS[:1], ROWS[:1, :, :3]]), "sample 2.*shape"),
    ],
)
def test_a_bad_sample_is_named(model, data, message):
    with pytest.raises(prelite.PreliteError, match=message):
        prelite.convert(model, quantize="int8", calibration=data)


def test_bad_data_leaves_the_old_output(model, tmp_path, capsys):
    rows, data, output = ROWS.copy(), tmp_path / "data.npy", tmp_path / "model.tflite"
    rows[7, 2, 1] = np.nan
    np.save(data, rows)
    output.write_bytes(b"old")
    assert main(f"convert {model} -o {output} --quantize int8 --calibration {data}".split())
    assert "NaN or infinity in sample 7" in capsys.readouterr().err
    assert output.read_bytes() == b"old"


def test_data_that_never_varies_gets_a_warning(model):
    result = prelite.convert(model, quantize="int8", calibration=ROWS[[0, 0, 0]], verify=False)
    assert any("never varies" in str(each) for each in result.report.remarks)


def test_a_state_builds_up_over_the_calls_of_a_sample():
    graph = Graph()
    total = graph.op("ADD", graph.input("total", [1]), graph.input("x", [1]))
    module = read_tflite(graph.finish(total=total))
    inputs = {"total": np.float32([0]), "x": np.float32([2])}
    calibrate(module, [[Call("serving_default", inputs, {"total": "total"})] * 5])
    assert range_of(signatures_of(module)["serving_default"].outputs["total"]) == (2, 10)
