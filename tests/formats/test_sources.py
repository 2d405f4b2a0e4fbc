"""Keras files and live objects as the model."""

import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import prelite
from fixtures.modules import weights
from fixtures.oracle import assert_matches, normal
from prelite.tensorflow import keras_files

VERSIONS = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
EXTENSIONS = pytest.mark.parametrize("extension", [".keras", ".h5"])
SPEC = tf.TensorSpec((2, 3), name="x")


def two_inputs(k):
    x, y = (k.Input((3,), batch_size=2, name=name) for name in "xy")
    return k.Model([x, y], k.layers.Dense(4, "tanh")(k.layers.Dropout(0.5)(x * 2.0 + y)))


def assert_converts(given, expected, names="x"):
    result = prelite.convert(given)
    signature = result.report.signatures["serving_default"]
    shapes = {name: each.shape for name, each in signature.inputs.items()}
    assert shapes == dict.fromkeys(names, (2, 3))
    inputs = {name: normal(2, 3, seed=seed) for seed, name in enumerate(names)}
    wanted = {signature.outputs[0]: np.asarray(expected(*inputs.values()))}
    assert_matches(result.content, lambda **_: wanted, [inputs])


@VERSIONS
@EXTENSIONS
def test_a_file_keeps_its_numbers_batch_size_and_input_names(k, extension, tmp_path):
    x, y = (k.Input((3,), batch_size=2, name=name) for name in "xy")
    joined = k.layers.Concatenate()([x, y]) if k is keras else x * 2.0 + y
    model = k.Model([x, y], k.layers.Dense(4, "tanh")(joined))
    model.save(file := str(tmp_path / f"model{extension}"))
    assert_converts(file, lambda *inputs: model(list(inputs)), "xy")


@VERSIONS
def test_a_keras_model(k):
    model = two_inputs(k)
    assert_converts(model, lambda *inputs: model(list(inputs)), "xy")


@VERSIONS
def test_a_sequential_model(k):
    model = k.Sequential([k.Input((3,), batch_size=2, name="x"), k.layers.Dense(4)])
    assert_converts(model, model)


class Affine(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(weights(3, 4))

    @tf.function(input_signature=[SPEC], autograph=False)
    def __call__(self, x):
        return x @ self.kernel


@pytest.mark.parametrize(
    "pick", [lambda m: m, lambda m: m.__call__, lambda m: m.__call__.get_concrete_function()]
)
def test_a_module_or_a_function(pick):
    module = Affine()
    assert_converts(pick(module), module)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (tf.function(tf.tanh), "input_signature"),
        (tf.Module(), "no function with known inputs"),
        (7, "int is not a model"),
    ],
)
def test_an_object_that_cannot_be_exported(given, message):
    with pytest.raises(prelite.PreliteError, match=message):
        prelite.convert(given)


def keras2_archive(file, layer, weights_file="model.weights.h5"):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        config = {"class_name": "Sequential", "config": {"layers": [layer]}}
        archive.writestr("config.json", json.dumps(config))
        archive.writestr(weights_file, b"")
    return file


@pytest.mark.parametrize(
    "layer",
    [
        {"class_name": "Fraction", "module": "fractions", "config": {}},
        {"class_name": "function", "module": "math", "config": "sqrt"},
        {"class_name": "TFOpLambda", "config": {"function": "print"}},
        {"class_name": "TensorFlowOpLayer", "config": {}},
    ],
)
def test_what_keras2_would_import_or_call_is_refused(layer, tmp_path):
    with pytest.raises(prelite.PreliteError, match=r"holds code|needs code"):
        prelite.convert(keras2_archive(tmp_path / "model.keras", layer))


def test_weights_that_may_be_pickled_are_refused(tmp_path):
    with pytest.raises(prelite.PreliteError, match="pickled"):
        prelite.convert(keras2_archive(tmp_path / "model.keras", {}, "model.weights.npz"))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(prelite.PreliteError, match=r"pip install 'prelite\[keras2\]'"):
        keras_files.to_saved_model(keras2_archive(tmp_path / "a.keras", {}), tmp_path / "out")


def test_a_file_with_no_model(tmp_path):
    two_inputs(keras).save_weights(file := tmp_path / "model.weights.h5")
    with pytest.raises(prelite.PreliteError, match="weights but no model"):
        prelite.convert(file)
    file.write_bytes(b"something else")
    with pytest.raises(prelite.PreliteError, match="not a Keras model"):
        prelite.convert(file)
