"""Old Keras files against arithmetic written out here, since the verifier loads them as we do."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import prelite
from fixtures import oracle
from fixtures.modules import weights
from prelite.cli.main import main


def hdf5(path, version, config, layers, backend=None, suffix=":0"):
    """`layers` has each layer's weights, in the order of that version."""
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=version, model_config=json.dumps(config))
        file.attrs.update({"backend": backend} if backend else {})
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = [name.encode() for name in layers]
        for name, arrays in layers.items():
            group, keys = (
                root.create_group(name),
                [f"{name}_{n}{suffix}" for n in range(len(arrays))],
            )
            group.attrs["weight_names"] = [key.encode() for key in keys]
            for key, array in zip(keys, arrays, strict=True):
                group[key] = array
    return path


def layer(kind, name, shape=None, **own):
    first = {"batch_input_shape": [None, *shape]} if shape else {}
    return {"class_name": kind, "config": {"name": name, **first, **own}}


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def assert_gives(model, expected, *inputs, **options):
    result = prelite.convert(model, **options)
    signature = result.report.signatures["serving_default"]
    call = dict(zip(signature.inputs, inputs, strict=True))
    wanted = {signature.outputs[0]: np.float32(expected)}
    oracle.assert_matches(result.content, lambda **_: wanted, [call])


def hard_sigmoid(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


STEPS = oracle.normal(2, 4, 3) * 2
GATES = [(weights(3, 2, seed=n), weights(2, 2, seed=n), weights(2, seed=n)) for n in range(4)]
OLD_CELL = {"output_dim": 2, "inner_activation": "hard_sigmoid", "consume_less": "cpu", "init": "x"}


def gru_by_hand(gate=hard_sigmoid):
    hidden = np.zeros((2, 2))
    for x in STEPS.swapaxes(0, 1):
        update, reset = (gate(x @ w + hidden @ u + b) for w, u, b in GATES[:2])
        kernel, recurrent, bias = GATES[2]
        hidden = update * hidden + (1 - update) * np.tanh(
            x @ kernel + (reset * hidden) @ recurrent + bias
        )
    return hidden


def test_keras_1_lstm_has_its_candidate_second(tmp_path):
    hidden = cell = np.zeros((2, 2))
    for x in STEPS.swapaxes(0, 1):
        opened, candidate, kept, shown = (x @ w + hidden @ u + b for w, u, b in GATES)
        cell = hard_sigmoid(kept) * cell + hard_sigmoid(opened) * np.tanh(candidate)
        hidden = hard_sigmoid(shown) * np.tanh(cell)
    config = sequential(layer("LSTM", "a", (4, 3), **OLD_CELL), layer("Dropout", "b", p=0.5))
    stored = {"a": [each for gate in GATES for each in gate], "b": []}
    assert_gives(hdf5(tmp_path / "m.h5", "1.2.0", config, stored), hidden, STEPS)


def test_a_gru_resets_before_its_product_unless_it_says_otherwise(tmp_path):
    stored = {"a": [each for gate in GATES[:3] for each in gate]}
    config = sequential(layer("GRU", "a", (4, 3), **OLD_CELL))
    assert_gives(hdf5(tmp_path / "1.h5", "1.1.0", config, stored), gru_by_hand(), STEPS)
    stored = {"a": [np.concatenate(part, -1) for part in zip(*GATES[:3], strict=True)]}
    config = sequential(layer("GRU", "a", (4, 3), units=2, recurrent_activation="hard_sigmoid"))
    assert_gives(hdf5(tmp_path / "2.pb", "2.1.4", config, stored), gru_by_hand(), STEPS)


@pytest.mark.parametrize("order", ["tf", "th"])
@pytest.mark.parametrize("is_theano", [False, True])
def test_keras_1_convolution(tmp_path, order, is_theano):
    x, kernel, bias = oracle.normal(1, 4, 5, 2), weights(2, 3, 2, 4), weights(4)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))
    y = np.einsum("nhwcij,ijco->nhwo", windows, kernel[::-1, ::-1] if is_theano else kernel) + bias
    if order == "th":
        x, y, kernel = (
            x.transpose(0, 3, 1, 2),
            y.transpose(0, 3, 1, 2),
            kernel.transpose(3, 2, 0, 1),
        )
    own = {"nb_filter": 4, "nb_row": 2, "nb_col": 3, "border_mode": "valid", "dim_ordering": order}
    config = sequential(layer("Convolution2D", "a", x.shape[1:], **own), layer("Flatten", "b"))
    suffix = "" if is_theano else ":0"
    file = hdf5(tmp_path / "m.h5", "1.2.2", config, {"a": [kernel, bias], "b": []}, suffix=suffix)
    assert_gives(file, y.reshape(1, -1), x.copy())


def test_a_merge_of_sequentials(tmp_path):
    branches = [sequential(layer("Dense", name, (3,), output_dim=2, bias=False)) for name in "ab"]
    merge = layer("Merge", "m", layers=branches, mode="concat", concat_axis=-1)
    norm = layer("BatchNormalization", "n", mode=0, epsilon=0.1, axis=-1)
    gamma, beta, mean, variance = (np.abs(weights(4, seed=n)) for n in range(4))
    stored = {"a": [weights(3, 2)], "b": [-weights(3, 2)], "n": [gamma, beta, mean, variance]}
    x, y = STEPS[:, 0], STEPS[:, 1]
    joined = np.hstack([x @ weights(3, 2), y @ -weights(3, 2)])
    expected = gamma * (joined - mean) / np.sqrt(variance + 0.1) + beta
    assert_gives(hdf5(tmp_path / "m.h5", "1.2.2", sequential(merge, norm), stored), expected, x, y)


@pytest.mark.parametrize(("version", "row"), [("2.2.4", [0, 2, 4, 4]), ("2.4.0", [0, 1, 3, 4])])
def test_bilinear_upsampling_as_its_version_did_it(tmp_path, version, row):
    config = sequential(
        layer("UpSampling2D", "a", (1, 2, 1), size=[1, 2], interpolation="bilinear")
    )
    x = np.float32([0, 4]).reshape(1, 1, 2, 1)
    assert_gives(
        hdf5(tmp_path / "m.h5", version, config, {"a": []}), np.reshape(row, (1, 1, 4, 1)), x
    )


def test_a_cudnn_lstm_has_two_biases_and_transposed_gates(tmp_path):
    hidden = cell = np.zeros((2, 2))
    for x in STEPS.swapaxes(0, 1):
        opened, kept, candidate, shown = (x @ w + hidden @ u + b for w, u, b in GATES)
        cell = cell / (1 + np.exp(-kept)) + np.tanh(candidate) / (1 + np.exp(-opened))
        hidden = np.tanh(cell) / (1 + np.exp(-shown))
    kernel, recurrent = (np.hstack([g[n].T.reshape(g[n].shape) for g in GATES]) for n in (0, 1))
    bias = np.concatenate([share * g[2] for share in (0.25, 0.75) for g in GATES])
    config = sequential(layer("CuDNNLSTM", "a", (4, 3), units=2))
    assert_gives(
        hdf5(tmp_path / "m.h5", "2.2.4", config, {"a": [kernel, recurrent, bias]}), hidden, STEPS
    )


def dense_model(k, *more):
    return k.Sequential([k.Input((4, 3), name="my input"), *more, k.layers.Dense(2)])


def edited(path, member, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, change(part) if name == member else part)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_an_archive_from_windows_with_foreign_training_parts(tmp_path, k):
    def backslashes(data):
        (file := tmp_path / "weights.h5").write_bytes(data)
        with h5py.File(file, "r+") as content:
            for name in list(content["layers"]):
                content.move(f"layers/{name}", f"layers\\{name}")
            del content["layers"]
        return file.read_bytes()

    def foreign(data):
        loss = {"module": "mine", "class_name": "Focal", "config": {}}
        config = json.loads(data.replace(b'"GlorotUniform"', b'"Gone"'))
        return json.dumps(config | {"compile_config": {"loss": loss}})

    (model := dense_model(k)).save(path := str(tmp_path / "m.keras"))
    edited(path, "model.weights.h5", backslashes)
    edited(path, "config.json", foreign)
    assert_gives(path, model(STEPS), STEPS)


def test_a_folder_and_ops_in_hdf5(tmp_path):
    x = keras.Input((4, 3), name="x")
    model = keras.Model(x, keras.layers.GRU(2)(x * 2 + x, mask=keras.ops.not_equal(x[..., 0], 0)))
    model.save(tmp_path / "folder", zipped=False)
    assert_gives(tmp_path / "folder", model(STEPS), STEPS)
    model = keras.Model(x, keras.layers.Add()([x * 2 + x, keras.ops.tanh(x)]))
    model.save(tmp_path / "m.h5")
    assert_gives(tmp_path / "m.h5", 3 * STEPS + np.tanh(STEPS), STEPS)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_lambda_needs_trust_or_a_replacement(tmp_path, k, name):
    scale = 127.5
    model = dense_model(k, k.layers.Lambda(lambda x: x / scale - 1, name="scaled"))
    model.save(path := str(tmp_path / name))
    with pytest.raises(prelite.PreliteError, match=r"holds code \(Lambda 'scaled'\).*--trust"):
        prelite.convert(path)
    assert_gives(path, model(STEPS), STEPS, trust=True)
    (code := tmp_path / "mine.py").write_text("def scaled(x):\n    return x / 127.5 - 1\n")
    assert_gives(path, model(STEPS), STEPS, custom_objects=code)


def test_a_lambda_of_another_python(tmp_path):
    function = ["4wEAAAAAAAAAAQAAAAIAAABTAAAAcwQAAAB8AFMAKQFOqQA=", None, None]
    config = sequential(layer("Lambda", "a", (3,), function=function, function_type="lambda"))
    with pytest.raises(prelite.PreliteError, match="'a' was compiled by another Python"):
        prelite.convert(hdf5(tmp_path / "m.h5", "2.2.4", config, {"a": []}), trust=True)


CODE = """import {0}

class Doubler({0}.layers.Layer):
    def call(self, x):
        return x * 2

def cube(x):
    return x**3
"""


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_custom_objects_are_named_and_can_be_supplied(tmp_path, k, name):
    exec(code := CODE.format(k.__name__), own := {"__name__": "mine"})
    model = dense_model(k, own["Doubler"](), k.layers.Dense(3, own["cube"]))
    model.save(path := str(tmp_path / name))
    with pytest.raises(prelite.PreliteError, match=r"Doubler, cube.*--custom-objects"):
        prelite.convert(path)
    assert_gives(
        path, model(STEPS / 9), STEPS / 9, custom_objects={n: own[n] for n in ("Doubler", "cube")}
    )
    (file := tmp_path / "mine.py").write_text(code)
    assert (
        main(["convert", path, "-o", str(tmp_path / "m.tflite"), "--custom-objects", str(file)])
        == 0
    )


@pytest.mark.parametrize(
    "name", ["m.h5", "m.keras", "folder/model.weights.h5", "folder/config.json"]
)
def test_a_cut_file_is_refused_plainly(tmp_path, capsys, name):
    model = tmp_path / name.partition("/")[0]
    dense_model(keras).save(model, **({} if model.suffix else {"zipped": False}))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    assert main(["convert", str(model), "-o", str(tmp_path / "m.tflite")]) == 1
    said = capsys.readouterr().err
    assert "Traceback" not in said and ("cut off" in said or "cannot load the model" in said)


@pytest.mark.parametrize("version", ["2.2.4", "2.4.0"])
def test_masks_keep_the_meaning_of_their_version(tmp_path, version):
    """Before 2.4, Bidirectional repeats its output at a masked step, and Softmax ignores masks."""
    is_old = version == "2.2.4"
    cell = layer("SimpleRNN", "cell", units=2, use_bias=False, return_sequences=True)
    config = sequential(
        layer("Masking", "mask", (4, 3), mask_value=0.0),
        layer("Bidirectional", "both", layer=cell),
        layer("Softmax", "last") if is_old else layer("Activation", "last", activation="softmax"),
    )
    ahead, back = GATES[0][:2], GATES[1][:2]
    path = hdf5(tmp_path / "old.h5", version, config, {"both": [*ahead, *back]})
    is_kept = np.array([[1, 1, 0, 1], [1, 1, 0, 0]], bool)[..., None]
    steps = STEPS * is_kept

    def outputs(order, kernel, recurrent):
        hidden, result = np.zeros((2, 2)), np.zeros((2, 4, 2))
        for step in order:
            updated = np.tanh(steps[:, step] @ kernel + hidden @ recurrent)
            result[:, step] = hidden = np.where(is_kept[:, step], updated, hidden)
        return result

    both = np.concatenate([outputs(range(4), *ahead), outputs(range(4)[::-1], *back)], 2)
    powers = np.exp(both if is_old else both * is_kept)
    assert_gives(path, powers / powers.sum(2, keepdims=True), steps)
