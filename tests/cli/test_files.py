"""Files as people have them: untidy, misnamed, incomplete, or from TensorFlow 1."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from fixtures import graphs as g
from prelite.cli import opt
from prelite.cli.main import main
from prelite.formats.io import load

v1 = tf.compat.v1

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
SHARD = "variables/variables.data-00000-of-00001"
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
TEXTS = {
    ".pbtxt": "# A comment\n" + text_format.MessageToString(g.chain_of_calls(2)),
    ".mlir": """// A comment
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = "tf.Neg"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}
""",
}
UNTIDY = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "no last newline": str.rstrip,
}


def dense(x):
    return tf.tanh(x @ v1.get_variable("w", initializer=X.T, use_resource=False))


def counted_loop(x):
    return v1.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y) + x), [0, x])[1]


def condition(x):
    return v1.cond(tf.reduce_max(x) > 0, lambda: x * 2, lambda: x - 1)


def dynamic_rnn(x):
    """As `tf.nn.dynamic_rnn` was built: a loop that reads one TensorArray and writes another."""
    kernel = v1.get_variable("w", initializer=X.T @ X, use_resource=False)
    steps = tf.TensorArray(tf.float32, 2, element_shape=[1, 3]).unstack(x[:, None])

    def step(i, state, states):
        state = tf.tanh(steps.read(i) + state @ kernel)
        return i + 1, state, states.write(i, state)

    start = [0, tf.zeros([1, 3]), tf.TensorArray(tf.float32, 2, element_shape=[1, 3])]
    return v1.while_loop(lambda i, *_: i < 2, step, start)[2].stack()


def save_v1(build, folder):
    """Write a SavedModel, a frozen graph and a checkpoint. Returns the result for `X`."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder(tf.float32, X.shape, "x")
            y = tf.identity(build(x), "y")
            session.run(v1.global_variables_initializer())
            frozen = v1.graph_util.convert_variables_to_constants(
                session, graph.as_graph_def(), ["y"]
            )
            (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
            v1.saved_model.simple_save(session, str(folder / "model"), {"x": x}, {"y": y})
            if v1.global_variables():
                v1.train.Saver().save(session, str(folder / "training" / "model.ckpt"))
                v1.train.export_meta_graph(str(folder / "meta.pbtxt"), as_text=True)
            return session.run(y, {x: X})
    finally:
        v1.enable_control_flow_v2()


def convert(model):
    return main(["convert", str(model), "-o", "out.tflite"])


def result():
    return Interpreter("out.tflite").get_signature_runner()(x=X)["y"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    save_v1(dense, folder)
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(folder / "packed", kind, folder / "model")
    assert main(["convert", str(folder / "model"), "-o", str(folder / "model.tflite")]) == 0
    # ir_version 8, a producer's name, and a graph with one Relu.
    (folder / "model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch\x3a\x08\x0a\x06\x22\x04Relu")
    (folder / "pointer").write_bytes(LFS)
    (folder / "empty").touch()
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    def check(model, cause, *, by_opt=True):
        capsys.readouterr()
        assert convert(model) == 1
        assert cause in (err := capsys.readouterr().err) and len(err.splitlines()) <= 2
        if by_opt:
            assert opt.main([str(model), "-o", "out.pb"]) == 1
            assert cause in capsys.readouterr().err
        assert not list(Path().glob("out.*"))

    return check


@pytest.mark.parametrize("change", UNTIDY)
@pytest.mark.parametrize("extension", TEXTS)
def test_untidy_text_under_an_awkward_name(extension, change, capsys):
    Path(clean := f"clean{extension}").write_text(TEXTS[extension])
    Path(untidy := f"mön modèle 模型{extension.upper()}").write_bytes(
        UNTIDY[change](TEXTS[extension]).encode()
    )
    assert opt.main([clean]) == 0
    expected = capsys.readouterr().out
    assert opt.main([untidy]) == 0
    assert capsys.readouterr().out == expected != ""


def test_a_lone_carriage_return_ends_a_comment_in_mlir(capsys):
    Path("in.mlir").write_bytes(TEXTS[".mlir"].replace("\n", "\r").encode())
    assert opt.main(["in.mlir"]) == 0
    assert "tf.Neg" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["saved_model.pb", "saved_model.pbtxt"])
def test_the_file_of_a_saved_model_means_its_folder(samples, name):
    model = shutil.copytree(samples / "model", Path("mön [modèle] 模型"))
    if name.endswith("txt"):
        proto = SavedModel.FromString((model / "saved_model.pb").read_bytes())
        (model / "saved_model.pb").unlink()
        text = UNTIDY["mark"](UNTIDY["crlf"](text_format.MessageToString(proto)))
        (model / name).write_bytes(text.encode())
    assert convert(model / name) == 0
    np.testing.assert_allclose(result(), np.tanh(X @ X.T), atol=1e-5)
    assert (load(model / name).variables["w"].array == X.T).all()
    assert opt.main([str(model / name), "-o", "copy"]) == 0
    assert Path("copy", SHARD).read_bytes() == (model / SHARD).read_bytes()


@pytest.mark.parametrize("name", ["saved_model.pb", "FROZEN.PB"])
def test_a_frozen_graph_under_another_name(samples, name):
    assert convert(shutil.copy(samples / "frozen.pb", name)) == 0
    np.testing.assert_allclose(result(), np.tanh(X @ X.T), atol=1e-5)


@pytest.mark.parametrize("renamed", [False, True], ids=["as it is", "as a GraphDef"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pointer", "Git LFS pointer"),
        ("empty", "the file is empty"),
        ("packed.zip", "zip archive"),
        ("packed.tar", "tar archive"),
        ("packed.tar.gz", "tar archive"),
        ("model.onnx", "an ONNX model"),
        ("meta.pbtxt", "a MetaGraphDef"),
    ],
)
def test_another_kind_of_file(samples, refused, name, cause, renamed):
    refused(shutil.copy(samples / name, "model.pb") if renamed else samples / name, cause)


@pytest.mark.parametrize("name", ["model.tflite", "model.pb", "model"])
def test_a_tflite_file_under_any_name(samples, name):
    assert convert(shutil.copy(samples / "model.tflite", name)) == 0
    expected = Interpreter(str(samples / "model.tflite")).get_signature_runner()(x=X)["y"]
    np.testing.assert_array_equal(result(), expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.ckpt.meta", "a MetaGraphDef"),
        ("model.ckpt.index", "a checkpoint"),
        ("checkpoint", "a checkpoint"),
    ],
)
def test_a_checkpoints_file_as_a_graphdef(samples, refused, name, cause):
    refused(shutil.copy(samples / "training" / name, "model.pb"), cause)


@pytest.mark.parametrize("name", ["", "model.ckpt", "model.ckpt.data-00000-of-00001"])
def test_a_checkpoint_without_its_graph(samples, refused, name):
    shutil.copytree(samples / "training", "training", ignore=shutil.ignore_patterns("*.meta"))
    refused(Path("training", name), "a checkpoint")


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "model.mlir", "model.pbtxt"])
@pytest.mark.parametrize(("content", "cause"), [(LFS, "Git LFS"), (b"", "is empty")])
def test_a_file_that_was_never_downloaded(refused, name, content, cause):
    Path(name).write_bytes(content)
    refused(name, cause)


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.index", SHARD])
def test_a_pointer_within_a_saved_model(samples, refused, part):
    (shutil.copytree(samples / "model", Path("model")) / part).write_bytes(LFS)
    refused("model", f"{part}: error: this is a Git LFS pointer")


@pytest.mark.parametrize("part", ["variables", SHARD])
def test_a_saved_model_without_its_variables(samples, refused, part):
    shutil.copytree(samples / "model", "model", ignore=shutil.ignore_patterns(Path(part).name))
    refused("model", "the SavedModel has variables, but")


def test_a_saved_models_file_under_another_name(samples, refused):
    refused(shutil.copy(samples / "model" / "saved_model.pb", "model.pb"), "a SavedModel's file")


def test_the_only_saved_model_below_a_folder(samples):
    shutil.copytree(samples / "training", "run")
    shutil.copytree(samples / "model", Path("run", "export", "1700000000"))
    assert (load("run").variables["w"].array == X.T).all()
    assert convert("run") == 0
    np.testing.assert_allclose(result(), np.tanh(X @ X.T), atol=1e-5)


def test_a_folder_of_versions(samples, refused):
    for version in ("9", "10"):
        shutil.copytree(samples / "model", Path("served", version))
    refused("served", "several versions or models (10, 9)\nhint: name one, such as served/10")


@pytest.mark.parametrize("name", ["model", "frozen.pb"])
@pytest.mark.parametrize("build", [dense, counted_loop, condition])
def test_tensorflow_1(build, name, tmp_path, capsys):
    expected = save_v1(build, tmp_path)
    assert convert(name) == 0, capsys.readouterr().err
    np.testing.assert_allclose(result(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model", "frozen.pb"])
def test_a_tensorflow_1_rnn(name, tmp_path):
    expected = save_v1(dynamic_rnn, tmp_path)
    assert convert(name) == 0
    np.testing.assert_allclose(result(), expected, atol=1e-5)


@pytest.mark.parametrize("edge", ["b", "^b"])
def test_a_cycle_that_is_no_loop(refused, edge):
    nodes = [
        g.placeholder(),
        g.node("a", "AddN", "x", edge, T=g.FLOAT32, N=1 if "^" in edge else 2),
        g.node("b", "Identity", "a", T=g.FLOAT32),
        g.node("y", "Neg", "b", T=g.FLOAT32),
    ]
    Path("cycle.pb").write_bytes(g.graph(nodes).SerializeToString())
    refused("cycle.pb", "a cycle with no NextIteration: a -> b -> a", by_opt=False)
