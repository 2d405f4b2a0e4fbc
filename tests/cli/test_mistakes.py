"""A user's mistake gets a message that names it, and is never called a fault in prelite."""

from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import prelite
from fixtures import loops
from fixtures.modules import save, weights
from fixtures.shell import run_script
from prelite.driver.tensorflow_passes import WELL_KNOWN
from prelite.driver.versions import warn_if_untried
from prelite_passes.pipeline import Remarks


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    spec = {"x": tf.TensorSpec([None, 6, 3])}
    return save(tmp_path_factory.mktemp("lstm") / "m", serving_default=(loops.plain, spec))


@pytest.mark.parametrize(
    "command", ["convert loop -o m.tflite", "convert {} -o loop", "prepare {} -o loop/m"]
)
def test_a_circle_of_links(lstm, command):
    Path("loop").symlink_to("loop")
    said = run_script(f"not prelite {command.format(lstm)} 2>&1").decode()
    assert said.startswith("loop") and "fault" not in said


def test_a_huge_batch(lstm):
    said = run_script(f"not prelite convert {lstm} -o m.tflite --batch-size {2**31 - 1} 2>&1")
    assert b"--input-shape" in said and b"fault" not in said


@pytest.mark.parametrize(
    ("name", "flags"), [("g.pbtxt", "--split-input-file"), ("g", "--from pbtxt")]
)
def test_lines_may_end_in_carriage_returns_alone(name, flags):
    text = '# One node.\nnode { name: "a" op: "NoOp" }\n# -----\nnode { name: "b" op: "NoOp" }\n'
    outputs = []
    for end in "\n", "\r":
        Path(name).write_text(text, newline=end)
        outputs.append(run_script(f"prelite-opt {name} {flags}"))
    assert outputs[0] == outputs[1] and b'"a"' in outputs[0]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("canonicalise", "'canonicalize'"),
        ("tf-shape-inferense", "'tf-shape-inference'"),
        ("select", "'select-implementation'"),
        ("foobar", "--list-passes"),
    ],
)
def test_a_mistyped_pass_gets_a_hint_that_fits(typed, hint):
    assert hint in run_script(f"not prelite-opt --{typed} 2>&1").decode()


def test_tensorflow_has_each_pass_that_is_suggested():
    assert len(prelite.Pipeline.parse(",".join(WELL_KNOWN)).steps) == len(WELL_KNOWN)


@pytest.mark.parametrize("command", ["prelite", "prelite-opt"])
def test_both_commands_give_their_version(command):
    assert run_script(f"{command} --version").startswith(f"{command} 0.".encode())


@pytest.mark.parametrize(("version", "count"), [("2.16.2", 0), ("2.22.9", 0), ("2.23.0-rc0", 1)])
def test_only_a_newer_tensorflow_gets_a_warning(version, count):
    warn_if_untried(version, remarks := Remarks())
    assert [each.severity for each in remarks.entries] == ["warning"] * count


def test_a_generator_is_no_recurrent_layer():
    def generate(x):
        def body(i, token, cache):
            cache = tf.tanh(
                cache + tf.gather(weights(5, 3), token) + tf.gather(weights(4, 3), i) + x
            )
            return i + 1, tf.argmax(cache @ weights(3, 5), 1), cache

        return tf.while_loop(lambda i, *_: i < 4, body, (0, tf.zeros([1], tf.int64), x))[2]

    model = save(Path("m"), serving_default=(generate, {"x": tf.TensorSpec([1, 3])}))
    assert not prelite.convert(model).report.layers


def test_weights_over_2_gb_are_refused_unread():
    """The graph claims a larger variable than the checkpoint holds, so reading it would fail."""
    table = tf.Variable(weights(7, 3))
    spec = {"x": tf.TensorSpec([1], tf.int32)}
    model = save(Path("m"), table, serving_default=(lambda x: tf.gather(table, x), spec))
    proto = SavedModel.FromString((model / "saved_model.pb").read_bytes())
    for node in (n for n in proto.meta_graphs[0].graph_def.node if n.op == "VarHandleOp"):
        node.attr["shape"].shape.dim[0].size = 200_000_000
    (model / "saved_model.pb").write_bytes(proto.SerializeToString())
    with pytest.raises(prelite.PreliteError, match=r"would take 2\.4 GB") as failure:
        prelite.convert(model)
    assert "--quantize dynamic" in failure.value.hint
