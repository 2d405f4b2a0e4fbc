"""`prepare`, `finish`, `verify` and `inspect`."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import modules
from fixtures.oracle import assert_matches, normal, ops, source
from prelite.cli.main import main
from prelite.tensorflow.export import export

X = {"x": tf.TensorSpec((None, 3))}


def run(*words):
    return main([str(word) for word in words])


def stock(folder, **options):
    return tf.lite.TFLiteConverter.from_saved_model(str(folder), **options).convert()


@pytest.fixture(scope="module", params=[keras, tf_keras], ids=["keras3", "keras2"])
def lstm(request, tmp_path_factory):
    k, folder = request.param, tmp_path_factory.mktemp("lstm")
    k.utils.set_random_seed(0)
    x = k.Input((5, 3), name="x")
    model = k.Model(x, k.layers.Dense(2)(k.layers.LSTM(4, name="lstm")(x)))
    paths = SimpleNamespace(model=folder / "model", ready=folder / "ready", raw=folder / "raw")
    export(model, paths.model)
    assert run("prepare", paths.model, "-o", paths.ready, "--batch-size", 1) == 0
    paths.raw.write_bytes(stock(paths.ready))
    return paths


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    """A model, and the file of one that is 1% off."""
    folder = tmp_path_factory.mktemp("doubler")
    model = modules.save(folder / "model", serving_default=(lambda x: {"y": x * 2}, X))
    near = modules.save(folder / "near", serving_default=(lambda x: {"y": x * 2.02}, X))
    (folder / "near.tflite").write_bytes(stock(near))
    return model, folder / "near.tflite"


def test_three_steps_give_the_numbers_of_convert(lstm, tmp_path):
    assert run("finish", lstm.raw, "-o", tmp_path / "out", "--source", lstm.ready) == 0
    content = (tmp_path / "out").read_bytes()
    assert ops(content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1
    calls = [{"x": normal(1, 5, 3, seed=seed)} for seed in range(3)]
    assert_matches(content, source(lstm.model), calls)
    converted = prelite.convert(lstm.model, batch_size=1).content
    runner = Interpreter(model_content=converted).get_signature_runner("serving_default")
    assert_matches(content, runner, calls, limit=0)
    for done in content, converted:
        assert prelite.finish(done, source=lstm.ready).content == done


def test_prepare_keeps_the_object_graph(lstm):
    before, after = (tf.saved_model.load(str(each)) for each in (lstm.model, lstm.ready))
    assert after.signatures.keys() == before.signatures.keys()
    views = (tf.train.TrackableView(root).descendants() for root in (before, after))
    had, has = ([each for each in view if isinstance(each, tf.Variable)] for view in views)
    assert len(has) >= 5
    for old, new in zip(had, has, strict=True):
        np.testing.assert_array_equal(old, new)


def test_finish_without_a_source_says_what_it_assumes(lstm, tmp_path, capsys):
    assert run("finish", lstm.raw, "-o", tmp_path / "out") == 0
    assert "from zero" in capsys.readouterr().err
    assert run("verify", lstm.model, tmp_path / "out") == 0


def test_finish_keeps_the_files_that_metadata_tools_append(lstm, tmp_path):
    with zipfile.ZipFile(shutil.copy(lstm.raw, tmp_path / "labelled"), "a") as archive:
        archive.writestr("labels.txt", "up\ndown")
    assert run("finish", tmp_path / "labelled", "-o", tmp_path / "out") == 0
    with zipfile.ZipFile(tmp_path / "out") as archive:
        assert archive.read("labels.txt") == b"up\ndown"
    assert run("verify", lstm.model, tmp_path / "out") == 0


def test_verify_sees_the_state_that_an_unfinished_file_keeps(lstm, capsys):
    assert run("verify", lstm.model, lstm.raw) == 1
    out, err = capsys.readouterr()
    assert "call 2" in out
    assert "prelite finish" in err


def test_a_failed_finish_leaves_the_old_file(lstm, tmp_path, capsys):
    (out := tmp_path / "out").write_bytes(b"old")
    assert run("finish", lstm.raw, "-o", out, "--source", lstm.model) == 1
    assert run("finish", lstm.model / "saved_model.pb", "-o", out) == 1
    errors = capsys.readouterr().err
    assert "not a prepared model" in errors
    assert "not a TFLite file" in errors
    assert out.read_bytes() == b"old"


def test_verify_shows_each_call_on_the_given_inputs(doubler, tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", x=np.array([[0.1] * 3, [0.4] * 3]))
    assert run("verify", *doubler, "--inputs", data) == 1
    out = capsys.readouterr().out
    assert "y   error 2.0e-03" in out
    assert "y   error 8.0e-03" in out
    assert run("verify", *doubler, "--inputs", data, "--tolerance", 0.005) == 1
    assert run("verify", *doubler, "--inputs", data, "--tolerance", 0.01) == 0
    assert run("verify", *doubler, "--tolerance", -1) == 2


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{}]), "pickled"),
        (np.ones((2, 4)), "[samples, 3]"),
        (np.ones((0, 3)), "no samples"),
    ],
)
def test_verify_refuses_bad_inputs(doubler, array, message, tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", x=array)
    assert run("verify", *doubler, "--inputs", data, "--tolerance", 1) == 1
    assert message in capsys.readouterr().err


def test_inspect_gives_the_form_of_each_layer(lstm, capsys):
    assert run("inspect", lstm.model, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format_version"], found["blockers"]) == (1, [])
    inputs = found["signatures"]["serving_default"]["inputs"]
    assert inputs == {"x": {"dtype": "float32", "shape": [None, 5, 3]}}
    assert [layer["form"] for layer in found["layers"]] == ["loop"]
    assert "--batch-size" in found["layers"][0]["reason"]


def test_inspect_names_what_blocks_and_the_flag(tmp_path, capsys):
    tags = {"api_implements": "scale", "api_preferred_device": "CPU"}
    twin = tf.function(lambda x: x * 2, autograph=False, experimental_attributes=tags)
    whole = tf.function(lambda x: x + 1, autograph=False, experimental_implements="plus")
    function = lambda x: {"y\x1b[2J": tf.math.special.bessel_j0(whole(twin(x)))}  # noqa: E731
    model = modules.save(tmp_path / "model", serving_default=(function, X))
    assert run("inspect", model) == 0
    out = capsys.readouterr().out
    for expected in "scale:", "(CPU)", "composite", "BesselJ0", "--allow-", "y\\x1b[2J":
        assert expected in out


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from prelite.cli.main import main; main(['verify', '--help']);"
        "assert not {'numpy', 'rich', 'tensorflow', 'ai_edge_litert'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_whole_api_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()
    for name in prelite.__all__:
        assert hasattr(prelite, name)
        assert f"`{name}" in page
