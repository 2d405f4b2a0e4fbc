"""What an app needs to know of a file, stripping it, and checking a stream afterwards."""

import json

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import prelite
from fixtures import oracle
from fixtures.modules import save, weights
from fixtures.shell import run_script
from fixtures.streams import assert_streams, network


def deployment(folder, function, **options):
    model = save(folder, serving_default=(function, {"x": tf.TensorSpec((1, 8))}))
    return json.loads(prelite.convert(model, **options).report.to_json())["deployment"]


def test_a_newer_op_needs_a_newer_runtime(tmp_path):
    old = deployment(tmp_path / "old", lambda x: tf.nn.relu(x))
    new = deployment(tmp_path / "new", lambda x: tf.nn.gelu(x))
    versions = [[*map(int, each["min_runtime_version"].split("."))] for each in (old, new)]
    assert versions[0] < versions[1]


def dense(x):
    return tf.nn.relu(x @ weights(8, 200))


def sorted_in_a_loop(x):
    def body(i, y):
        return i + 1, tf.math.top_k(tf.tanh(y), 8)[0]

    return tf.while_loop(lambda i, _: i < 3, body, (0, x @ weights(8, 8)))[1]


@pytest.mark.parametrize(
    ("function", "options", "left"),
    [
        (dense, {}, {}),
        (dense, {"quantize": "float16"}, {}),
        (lambda x: tf.cumsum(dense(x), 1) * 2, {}, {"CUMSUM": 1}),
        (sorted_in_a_loop, {}, {"ADD": 1, "LESS": 1, "TOPK_V2": 1, "WHILE": 1}),
        (lambda x: tf.math.zeta(x, x) * 2, {"allow_custom_ops": True}, {"Zeta": 1}),
    ],
)
def test_the_ops_outside_xnnpack_are_counted(tmp_path, function, options, left):
    assert deployment(tmp_path, function, verify=False, **options)["outside_xnnpack"] == left


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    stack = (
        layers.Conv1D(4, 3, 2, name="secret_a"),
        layers.GRU(4, return_sequences=True, name="secret_b"),
    )
    keras_model, folder = network((None, 3), *stack), tmp_path_factory.mktemp("stream") / "model"
    keras_model.export(str(folder), verbose=False)
    return keras_model, folder


@pytest.mark.parametrize("runtime", ["interpreter", "compiled", "micro"])
def test_a_stripped_file_has_no_names_and_the_same_numbers(model, runtime):
    options = {"runtime": runtime, "input_shapes": {"x": (1, 2, 3)}, "state": "variables"}
    plain, small = (
        prelite.convert(model[1], streaming=True, strip=strip, **options) for strip in (False, True)
    )
    assert b"secret" in plain.content and b"secret" not in small.content
    assert len(small.content) < 0.8 * len(plain.content)
    assert small.report.deployment == plain.report.deployment
    signal = oracle.normal(1, 12, 3)
    assert_streams(model[1], signal, [1], model[0](signal), strip=True, **options)


@pytest.mark.parametrize(
    ("made", "checked"),
    [
        ("", ""),
        ("--input-shape x=1,4,3 --runtime micro", "--runtime micro"),
        ("--batch-size 1 --state variables --strip", "--inputs data.npz"),
    ],
)
def test_verify_takes_a_stream(model, tmp_path, monkeypatch, made, checked):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=oracle.normal(3, 15, 3))
    run_script(f"prelite convert {model[1]} -o m.tflite --streaming --no-verify {made}")
    result = json.loads(
        run_script(f"prelite verify {model[1]} m.tflite --streaming --json {checked}")
    )
    assert (result["format_version"], result["status"]) == (1, "passed") and result["calls"]


def test_verify_fails_a_stream_of_other_weights(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = type(model[0]).from_config(model[0].get_config())
    (tmp_path / "m.tflite").write_bytes(prelite.convert(other, streaming=True).content)
    result = json.loads(run_script(f"not prelite verify {model[1]} m.tflite --streaming --json"))
    assert result["status"] == "failed"
    assert b"pass --streaming" in run_script(f"not prelite verify {model[1]} m.tflite 2>&1")
