"""SavedModels as people make them, cutting a model, and the order of its ports."""

import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import modules, oracle, v1_programs
from fixtures.modules import weights
from fixtures.v1_programs import v1

X = oracle.normal(2, 4, 3)


def assert_gives(result, expected, *calls):
    signature = result.report.signatures["serving_default"]
    (name,), (output,) = signature.inputs, signature.outputs
    answer = lambda **inputs: {output: np.asarray(expected(inputs[name]))}  # noqa: E731
    oracle.assert_matches(result.content, answer, [{name: each} for each in calls])


def chain(k, *layers, shape=(4, 3), **more):
    return k.Sequential([k.Input(shape, name="x", **more), *layers])


def test_keras_3_saved_by_tensorflow_or_inside_a_module(tmp_path):
    model = chain(keras, keras.layers.BatchNormalization(), keras.layers.GRU(2))
    tf.saved_model.save(model, tmp_path / "model")
    assert_gives(prelite.convert(tmp_path / "model"), model, X)
    owner = tf.Module()
    owner.model = model
    owner.run = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 4, 3])])
    assert_gives(prelite.convert(owner), model, X)


def test_augmentation_is_off():
    layers = keras.layers.RandomFlip(), keras.layers.RandomRotation(0.2), keras.layers.Dense(2)
    model = chain(keras, *layers, shape=(4, 3, 1))
    assert_gives(prelite.convert(model), lambda x: model(x, training=False), X[..., None])


def test_stateful_keras_2(tmp_path):
    model = chain(tf_keras, tf_keras.layers.LSTM(2, stateful=True), batch_size=2)
    model.save(tmp_path / "m.h5")
    assert_gives(prelite.convert(tmp_path / "m.h5"), model, X, X, -X)


@pytest.mark.parametrize("training", [False, True])
def test_training_mode_is_told(tmp_path, training):
    dropout = keras.layers.Dropout(0.5)
    function = lambda x: tf.nn.dropout(x, 0.5) if training else dropout(x) + 1  # noqa: E731
    model = modules.save(tmp_path, serving_default=(function, {"x": tf.TensorSpec([9])}))
    remarks = prelite.convert(model).report.remarks
    assert any("training mode" in each.message for each in remarks) == training


def test_no_signature_and_one_with_no_outputs(tmp_path):
    owner = tf.Module()
    owner.first = tf.function(lambda x, training=False: tf.tanh(x) * (3 if training else 2))
    owner.second = tf.function(lambda *_: {})
    for training in True, False:
        owner.first(tf.constant(X), training)
    tf.saved_model.save(owner, tmp_path / "none", signatures={})
    assert_gives(prelite.convert(tmp_path / "none"), lambda x: 2 * np.tanh(x), X)
    signatures = {
        "serving_default": owner.first.get_concrete_function(tf.TensorSpec(X.shape, name="x"))
    }
    signatures["empty"] = owner.second.get_concrete_function()
    tf.saved_model.save(owner, tmp_path / "empty", signatures)
    report = prelite.convert(tmp_path / "empty").report
    assert list(report.signatures) == ["serving_default"] and "'empty'" in report.remarks[0].message


def test_tags_choose_a_graph_and_fetches_stand_in_for_a_signature(tmp_path):
    builder = v1.saved_model.Builder(str(model := tmp_path / "model"))
    for tags, factor in (["serve"], 2.0), (["eval", "cpu"], 3.0):
        with v1_programs.building(), v1.Session() as session:
            scale = v1.Variable(1.5, name="scale")
            tf.multiply(v1.placeholder("float32", X.shape, "x") * scale, factor, "out")
            session.run(scale.initializer)
            if factor == 2:
                builder.add_meta_graph_and_variables(session, tags)
            else:
                builder.add_meta_graph(tags)
    builder.save()
    with pytest.raises(prelite.PreliteError, match=r"no signature.*--fetch"):
        prelite.convert(model)
    assert_gives(prelite.convert(model, fetches=["out"], tags="cpu,eval"), lambda x: 4.5 * x, X)
    with pytest.raises(prelite.PreliteError, match="the model has: serve; cpu,eval"):
        prelite.convert(model, tags=["train"])


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_model_is_cut_at_its_layers(k):
    layers = [k.layers.Dense(3, "tanh", name=name) for name in ("dense", "dense_1", "head", "last")]
    result = prelite.convert(chain(k, *layers), feeds=["dense"], fetches=["head"])
    signature = result.report.signatures["serving_default"]
    assert (list(signature.inputs), signature.outputs) == (["dense"], ["head"])
    assert_gives(result, lambda x: layers[2](layers[1](x)), X)
    with pytest.raises(prelite.PreliteError, match="did you mean 'head'"):
        prelite.convert(chain(k, *layers), fetches=["haed"])


def tokenized(folder):
    words = keras.layers.TextVectorization(
        vocabulary=["a", "b"], output_sequence_length=4, name="words"
    )
    return chain(keras, words, keras.layers.Embedding(4, 3), shape=(1,), dtype="string")


def decoded(folder):
    def model(file):
        return tf.cast(tf.io.decode_jpeg(file, 3), "float32") @ weights(3, 2)

    return modules.save(folder, serving_default=(model, {"file": tf.TensorSpec([], "string")}))


def parsed(folder):
    def model(records):
        spec = {name: tf.io.FixedLenFeature([3], "float32") for name in "ab"}
        features = tf.io.parse_example(records, spec)
        return tf.tanh(features["a"]) - features["b"]

    return modules.save(
        folder, serving_default=(model, {"records": tf.TensorSpec([None], "string")})
    )


@pytest.mark.parametrize("make", [tokenized, decoded, parsed])
def test_the_feeds_that_a_refusal_names_work(tmp_path, make):
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(model := make(tmp_path))
    flags = shlex.split(caught.value.hint.partition("cut it off with ")[2].partition(", or")[0])
    report = prelite.convert(model, feeds=flags[1::2]).report
    assert report.verification.status == "passed" and "HASHTABLE" not in report.builtin_ops
    assert make is not tokenized or flags == ["--feed", "words"]


def widths(content):
    interpreter = Interpreter(model_content=content)
    sides = interpreter.get_input_details(), interpreter.get_output_details()
    return [[int(port["shape"][-1]) for port in side] for side in sides]


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_ports_keep_their_order(tmp_path, k):
    ports = [k.Input((n + 1,), 1, name=name) for n, name in enumerate("zam")]
    joined = k.layers.Concatenate()(ports)
    model = k.Model(
        ports, [k.layers.Dense(n + 1, name=c)(joined) for n, c in enumerate("qwertyuiopsd")]
    )
    model.export(tmp_path / "m", verbose=False) if k is keras else model.save(tmp_path / "m")
    for source in model, tmp_path / "m":
        assert widths(prelite.convert(source, verify=False).content) == [[1, 2, 3], [*range(1, 13)]]


def test_a_graphs_ports_follow_its_flags_and_its_name_does_not_matter(tmp_path):
    with v1_programs.building() as graph:
        for size, name in enumerate("zam", 1):
            tf.tanh(v1.placeholder("float32", [size], name), f"{name}_out")
    (path := tmp_path / "model.bytes").write_bytes(graph.as_graph_def().SerializeToString())
    result = prelite.convert(path, fetches=["m_out", "z_out", "a_out"])
    assert widths(result.content) == [[1, 2, 3], [3, 1, 2]]


def video_model(batch):
    frame = keras.Input((5, 5, 2))
    features = keras.layers.GlobalMaxPool2D()(frame + keras.layers.Conv2D(2, 1)(frame))
    each = keras.layers.TimeDistributed(keras.Model(frame, features), name="frames")
    return keras.Sequential([keras.Input((None, 5, 5, 2), batch, name="x"), each])


def warns_of_steps(result):
    return any("'frames' wrongly" in each.message for each in result.report.remarks)


@pytest.mark.parametrize("batch", [None, 2])
def test_time_distributed_takes_every_step_of_an_open_length(tmp_path, batch):
    model, clip = video_model(batch), oracle.normal(2, 4, 5, 5, 2)
    result = prelite.convert(model)
    runner = Interpreter(model_content=result.content).get_signature_runner("serving_default")
    np.testing.assert_allclose(*runner(x=clip).values(), model(clip), atol=1e-5)
    assert not warns_of_steps(result)

    model.export(tmp_path, verbose=False, input_signature=[tf.TensorSpec(model.input_shape)])
    loaded = tf.saved_model.load(tmp_path)
    is_faulty = loaded.serve(clip).shape[1] != 4
    assert warns_of_steps(prelite.convert(tmp_path, verify=False)) == is_faulty


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((None, None, 3), lambda: keras.layers.CenterCrop(6, 6)),
        ((None, None, 3), lambda: keras.layers.Resizing(4, 4, pad_to_aspect_ratio=True)),
        ((None, None, 3), lambda: keras.layers.TimeDistributed(keras.layers.MaxPool1D())),
    ],
)
def test_pictures_of_open_size_give_what_keras_gives(shape, layer):
    model = keras.Sequential([keras.Input(shape, name="x"), layer()])
    content = prelite.convert(model).content
    runner = Interpreter(model_content=content).get_signature_runner("serving_default")
    for picture in oracle.normal(2, 9, 7, 3), oracle.normal(1, 4, 8, 3):
        np.testing.assert_allclose(*runner(x=picture).values(), model(picture), atol=1e-5)


def test_an_error_from_keras_has_no_terminal_codes():
    class Sized(keras.layers.Layer):
        def call(self, x):
            return x * x.shape[1]

        def compute_output_shape(self, shape):
            return shape

    with pytest.raises(prelite.PreliteError, match="cannot export") as caught:
        prelite.convert(keras.Sequential([keras.Input((None,)), Sized()]))
    assert "[1m" not in str(caught.value)
