"""TensorFlow.js models, and a Keras architecture beside its weights."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from google.protobuf.json_format import MessageToDict, ParseDict

import prelite
from fixtures import graphs as g
from fixtures import tfjs
from fixtures.modules import weights
from fixtures.oracle import assert_matches, normal, ops
from prelite.formats import io, json_files
from prelite.formats.keras_json import layers_model, with_weights_beside
from prelite.formats.locating import Kind, locate
from prelite.formats.tfjs.graph import read_graph_model
from prelite.tensorflow import keras_files
from prelite.tensorflow.keras.named_weights import assign_weights
from prelite_passes.ir import ShapeAttr
from prelite_passes.ir.types import INT64, RESOURCE, STRING

W = tfjs.WEIGHTS


@pytest.fixture
def file(tmp_path):
    return tfjs.fused_model(tmp_path / "model")


def read(path, follow_links=False):
    found = locate(path)
    graph = read_graph_model(found.document, found.path, follow_links=follow_links)
    return io.dumps(graph.module, "graphdef")


def edit(file, change):
    change(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))


def test_a_graph_model_with_fused_ops_and_quantized_shards(file):
    def prelu(x, slopes):
        return np.where(x > 0, x, x * slopes)

    def expected(picture):
        conv = prelu(tf.nn.conv2d(picture, W["filter"], 1, "SAME") + W["bias"], W["slopes"])
        bent = prelu(conv, W["bias"])
        spread = np.clip(tf.nn.depthwise_conv2d(bent, W["depthwise"], [1] * 4, "SAME"), 0, 6)
        scores = prelu(spread.reshape(-1, 4) @ W["head/kernel"].T + W["head/bias"], 0.3)
        return {"scores": scores, "bent": bent}

    result = prelite.convert(file.parent, verify=False)
    assert_matches(result.content, expected, [{"picture": normal(2, 4, 4, 2)}])
    outputs = Interpreter(model_content=result.content).get_output_details()
    assert [len(each["shape"]) for each in outputs] == [2, 4]
    assert "PRELU" in ops(result.content)


@pytest.mark.parametrize("is_numbered", [True, False], ids=["placeholder", "shared node"])
def test_a_table_that_the_initializer_fills(tmp_path, is_numbered):
    table = g.node("table", "HashTableV2", key_dtype=STRING, value_dtype=INT64)
    types = {"Tin": STRING, "Tout": INT64}
    filling = [table, tfjs.hollow("keys", STRING), tfjs.hollow("ids", INT64)]
    filling.append(g.node("fill", "LookupTableImportV2", "table", "keys", "ids", **types))
    filling.append(g.node("filled", "Identity", "table", "^fill", T=RESOURCE))
    nodes = [
        g.node("x", "Placeholder", dtype=STRING, shape=ShapeAttr((3,))),
        g.placeholder("table", RESOURCE) if is_numbered else table,
        tfjs.hollow("none", INT64),
        g.node("y", "LookupTableFindV2", "table", "x", "none", **types),
    ]
    numbered = {"t": {"name": "table:0", "resourceId": 7}} if is_numbered else {}
    document = {
        "modelTopology": MessageToDict(g.graph(nodes)),
        "modelInitializer": MessageToDict(g.graph(filling)),
        "signature": {"inputs": numbered, "outputs": {"ids": {"name": "y:0"}}},
        "initializerSignature": {"outputs": {"t": {"name": "filled:0", "resourceId": 7}}},
    }
    values = {"keys": np.array([b"cat", "é".encode()], object), "ids": np.int32([4, 5])}
    file = tfjs.write(tmp_path, document, values | {"none": np.array(-1, np.int32)})
    words = np.array(["é".encode(), b"ox", b"cat"])
    content = prelite.convert(file, verify=False).content
    assert_matches(content, lambda x: {"ids": np.array([5, -1, 4])}, [{"x": words}])


def test_a_model_that_was_saved_on_windows(file):
    clean = read(file)
    text = file.read_text().replace("shards/", "shards\\\\").replace("./", ".\\\\")
    file.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert read(file) == clean


def test_the_binary_graph_of_early_converters(file):
    edit(file, lambda d: d["modelTopology"]["node"][6]["attr"].update(padding={"s": "U0FNRQ=="}))
    document, clean = json.loads(file.read_text()), read(file)
    graph = ParseDict(document["modelTopology"], tf.compat.v1.GraphDef())
    file.with_name("tensorflowjs_model.pb").write_bytes(graph.SerializeToString())
    file.with_name("weights_manifest.json").write_text(json.dumps(document["weightsManifest"]))
    file.unlink()
    assert read(file.parent) == clean


@pytest.mark.parametrize(
    "path", ["../a.bin", "shards\\..\\..\\a.bin", "{}/a.bin", "C:\\a.bin", "file://{}/a.bin"]
)
def test_a_shard_outside_the_folder_is_refused_even_with_trust(file, tmp_path, path):
    shutil.copy(file.with_name("first.bin"), tmp_path / "a.bin")
    edit(file, lambda d: d["weightsManifest"][0]["paths"].__setitem__(0, path.format(tmp_path)))
    with pytest.raises(prelite.PreliteError, match="lies outside the model's folder"):
        read(file, follow_links=True)


@pytest.mark.parametrize("name", ["first.bin", "shards"])
def test_a_link_to_elsewhere_needs_trust(file, tmp_path, name):
    clean = read(file)
    file.with_name(name).symlink_to(file.with_name(name).rename(tmp_path / name))
    with pytest.raises(prelite.PreliteError, match=r"outside the model's folder.*--trust"):
        read(file)
    assert read(file, follow_links=True) == clean


def first_weight(**changes):
    return lambda document: document["weightsManifest"][0]["weights"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first_weight(shape=[3, 3, 2, 5]), "end within the weight 'head/kernel'"),
        (first_weight(shape=[3, 3, 2, 3]), "hold 174 bytes, and their weights 156"),
        (first_weight(shape=[2**15, 2**15]), "at most 2 GB"),
        (first_weight(name="bias"), "two weights are named 'bias'"),
        (first_weight(name="other"), "no weight for the constant 'filter'"),
        (first_weight(quantization={"dtype": "uint8"}), "no valid scale"),
        (lambda d: d["weightsManifest"][0]["paths"].append("b.bin"), "'b.bin' is missing"),
        (lambda d: d["modelTopology"]["node"][7]["input"].pop(), "'bent' has too few inputs"),
        (lambda d: d.update(deep=json.loads("[" * 100 + "]" * 100)), "more than 100 levels"),
        (lambda d: d.pop("modelTopology"), "describes neither"),
    ],
)
def test_a_faulty_model_is_refused_with_its_cause(file, change, cause):
    edit(file, change)
    with pytest.raises(prelite.PreliteError, match=rf"model\.json: .*{cause}"):
        read(file)


def test_faulty_files(file, monkeypatch):
    file.with_name("first.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(prelite.PreliteError, match=r"first\.bin: this is a Git LFS pointer"):
        read(file)
    file.write_text('{\n"format": }')
    with pytest.raises(prelite.PreliteError, match=r"model\.json:2:11: not valid JSON"):
        read(file)
    monkeypatch.setattr(json_files, "MAX_JSON_BYTES", 9)
    with pytest.raises(prelite.PreliteError, match="a model's JSON may have 9"):
        read(file)


def test_the_rules_of_trust_hold(tmp_path):
    nodes = [tfjs.hollow("path", STRING), g.node("y", "ReadFile", "path")]
    path = {"path": np.array(bytes(tmp_path / "model.json"), object)}
    file = tfjs.write(tmp_path, {"modelTopology": MessageToDict(g.graph(nodes))}, path)
    with pytest.raises(prelite.PreliteError, match=r"ReadFile.*--trust"):
        prelite.convert(file)
    layer = {"class_name": "Lambda", "config": {"name": "f", "function": ["AAAA", None, None]}}
    topology = {"class_name": "Sequential", "config": [layer], "keras_version": "2.2.4"}
    with pytest.raises(prelite.PreliteError, match=r"holds code.*--trust"):
        loaded(tfjs.write(tmp_path, {"modelTopology": topology}, {}))


def loaded(file):
    """The Keras model that the worker would export."""
    found = locate(file)
    if found.kind is Kind.TFJS_LAYERS:
        parts = layers_model(found.document, found.path, follow_links=False)
    else:
        parts = with_weights_beside(found.document, found.path)
    with keras_files.opened(file, file.parent, {}, parts=parts) as model:
        return model


def randomized(k):
    layers = k.layers
    inner = k.Model(x := k.Input((4,)), layers.BatchNormalization()(layers.Dense(4)(x)))
    rnn = layers.Bidirectional(layers.SimpleRNN(2, unroll=True))
    model = k.Sequential(
        [k.Input((3, 2), name="x"), layers.Normalization(), rnn, inner, layers.Dense(2)]
    )
    drawn = [abs(weights(*w.shape, seed=at)) + 0.1 for at, w in enumerate(model.weights)]
    model.set_weights(drawn)
    model.layers[0].finalize_state()
    return model


@pytest.fixture(scope="module", params=[keras, tf_keras], ids=["keras3", "keras2"])
def model(request):
    return randomized(request.param)


def assert_same(actual, model):
    np.testing.assert_allclose(actual(normal(2, 3, 2)), model(normal(2, 3, 2)), atol=1e-6)


def test_a_layers_model_from_python(model, tmp_path):
    """The converter copies the config and the names from HDF5. Their order must not matter."""
    model.save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5") as saved:
        topology = {key: saved.attrs[key] for key in ("keras_version", "backend")}
        topology["model_config"] = json.loads(saved.attrs["model_config"])
        inner = topology["model_config"]["config"]["layers"][-2]["config"]
        if isinstance(inner["output_layers"][0], str):  # As Keras 3.10 wrote it.
            inner["output_layers"] = [inner["output_layers"]]
        groups = saved["model_weights"].values()
        arrays = {n: np.array(g[n]) for g in groups for n in g.attrs["weight_names"]}
    narrow = {"i": np.int32, "f": np.float32}
    named = {n.removesuffix(":0"): a.astype(narrow[a.dtype.kind]) for n, a in arrays.items()}
    file = tfjs.write(tmp_path, {"modelTopology": topology}, dict(reversed(named.items())))
    assert_same(loaded(file), model)


def test_an_architecture_beside_its_weights(model, tmp_path):
    (file := tmp_path / "net.json").write_text(json.dumps(model.to_json()))
    with pytest.raises(prelite.PreliteError, match="no weights lie beside it"):
        loaded(file)
    model.save_weights(str(tmp_path / "epoch9.weights.h5"))
    assert_same(loaded(file), model)
    (tmp_path / "epoch1.h5").touch()
    with pytest.raises(prelite.PreliteError, match=r"several files.*epoch1\.h5, epoch9"):
        loaded(file)
    if isinstance(model, tf_keras.Model):
        model.save_weights(str(tmp_path / "net.h5"))
        assert_same(loaded(file), model)


@pytest.mark.parametrize("is_link", [True, False], ids=["link", "storage"])
def test_weights_that_lead_to_another_file_are_refused(tmp_path, is_link):
    (file := tmp_path / "net.json").write_text('{"class_name": "Sequential", "config": []}')
    with h5py.File(tmp_path / "net.h5", "w") as saved:
        if is_link:
            saved["dense/kernel"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/kernel")
        else:
            saved.create_dataset("dense/kernel", (2,), "f4", external=[(str(file), 0, 8)])
    with pytest.raises(prelite.PreliteError, match=r"'/dense.*' from another file"):
        loaded(file)


def test_a_layers_model_from_the_browser(tmp_path):
    """It has nulls for defaults, a GRU that resets first, and upsampling from the corners."""
    gru = {"units": 2, "recurrent_activation": "hard_sigmoid", "dropout": 0.1, "use_bias": None}
    layers = {
        "UpSampling2D": {"interpolation": "bilinear", "batch_input_shape": [None, 2, 1, 1]},
        "Reshape": {"target_shape": [4, 2]},
        "GRU": gru | {"name": "gru_GRU1", "implementation": None, "activation": "tanh"},
    }
    config = [{"class_name": kind, "config": own} for kind, own in layers.items()]
    config[0]["config"]["name"] = "up"
    topology = {"class_name": "Sequential", "config": config, "keras_version": "tfjs-layers 4.2.0"}
    kernel, recurrent, bias = weights(2, 6), weights(2, 6, seed=1), weights(6)
    arrays = {"kernel": kernel, "recurrent_kernel": recurrent, "bias": bias}
    named = {f"gru_GRU1/{name}": array for name, array in arrays.items()}
    file = tfjs.write(tmp_path, {"modelTopology": topology}, named)
    state = np.zeros((1, 2))
    for step in 1, 2, 3, 3:
        given = np.full((1, 2), step) @ kernel + bias
        gates = np.clip(0.2 * (given[:, :4] + state @ recurrent[:, :4]) + 0.5, 0, 1)
        update, reset = np.split(gates, 2, 1)
        candidate = np.tanh(given[:, 4:] + (reset * state) @ recurrent[:, 4:])
        state = update * state + (1 - update) * candidate
    x = np.float32([1, 3]).reshape(1, 2, 1, 1)
    np.testing.assert_allclose(loaded(file)(x), state, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/kernel"], "no weight for 'b/kernel'"),
        (["a/kernel", "b/kernel", "c/kernel"], "'c/kernel' belongs to no layer"),
        (["kernel", "b/kernel"], "do not tell which weight is 'b/kernel'"),
    ],
)
def test_a_weight_is_never_guessed(names, cause):
    layers = [tf_keras.layers.Dense(2, use_bias=False, name=name) for name in "ab"]
    model = tf_keras.Sequential([tf_keras.Input((2,)), *layers])
    with pytest.raises(prelite.PreliteError, match=cause):
        assign_weights(model, dict.fromkeys(names, weights(2, 2)))
