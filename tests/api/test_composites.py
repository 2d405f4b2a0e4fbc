"""Composites that the converter fuses, and what the user is told about the file."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.fusable import Lstm
from fixtures.modules import save, weights

X = {"x": tf.TensorSpec([1, 4, 3])}
CALLS = [{"x": oracle.normal(1, 4, 3, seed=seed)} for seed in range(3)]
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def indy_lstm(x, h, c, kernel, diagonals, bias):
    outputs = []
    for row in tf.unstack(x, axis=1):
        recalled = tf.tile(h, [1, 4]) * tf.reshape(tf.transpose(diagonals), [-1])
        i, f, g, o = tf.split(row @ kernel + bias + recalled, 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        outputs.append(h := tf.sigmoid(o) * tf.tanh(c))
    return h, tf.stack(outputs, 1), h, c, tf.constant(0.0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tag = {"api_implements": "indy_lstm_0", "time_major": False, "go_backwards": False}
    tagged = tf.function(indy_lstm, autograph=False, experimental_attributes=tag)
    constants = [weights(1, 2), weights(1, 2, seed=1), weights(3, 8), weights(2, 4), weights(8)]
    implements = 'name: "my_op" attr { key: "tfl_fusable_op" value { b: true } }'
    custom = tf.function(lambda x: x * 2, autograph=False, experimental_implements=implements)
    return save(
        tmp_path_factory.mktemp("composites") / "model",
        indy=(lambda x: {"y": tagged(x, *map(tf.constant, constants))[1]}, X),
        plain=(Lstm.random("plain", 3, 3), X),
        custom=(lambda x: {"y": custom(x)}, X),
    )


@pytest.mark.parametrize("recurrent", ["fused", "loop"])
def test_an_indy_lstm(model, recurrent):
    content = prelite.convert(model, signatures=["indy"], recurrent=recurrent).content
    assert oracle.ops(content)[FUSED] == (recurrent == "fused")
    oracle.assert_matches(content, oracle.source(model, "indy"), CALLS, "indy")


@pytest.mark.parametrize(("signature", "form"), [("plain", "fused"), ("indy", "loop")])
def test_on_micro_an_integer_lstm_fuses_only_from_a_zero_state(model, signature, form):
    options = {"runtime": "micro", "quantize": "int8", "calibration": oracle.normal(30, 4, 3)}
    (layer,) = prelite.convert(model, signatures=[signature], **options).report.layers
    assert (layer.form, "CMSIS-NN" in layer.reason) == (form, form == "loop")


@pytest.mark.parametrize("recurrent", ["fused", "loop"])
def test_the_report_says_when_tflites_own_verifier_would_reject_the_file(model, recurrent):
    result = prelite.convert(model, signatures=["plain"], recurrent=recurrent, verify=False)
    library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
    verify = library._ZN6tflite6VerifyEPKvmPNS_13ErrorReporterE
    verify.restype, verify.argtypes = ctypes.c_bool, [ctypes.c_char_p, *[ctypes.c_void_p] * 2]
    is_rejected = not verify(result.content, len(result.content), None)
    assert is_rejected == (recurrent == "fused") == ("MediaPipe" in result.report.to_json())


def test_a_fusable_op_becomes_a_custom_op_with_a_warning(model):
    report = prelite.convert(model, signatures=["custom"]).report
    assert report.custom_ops == {"my_op": 1}
    assert any(r.severity == "warning" and "must register" in r.message for r in report.remarks)


def test_prepare_fills_a_vocabulary_and_still_loads_in_python(tmp_path):
    (words := tmp_path / "words.txt").write_text("no\nyes\n")
    line = tf.lookup.TextFileIndex
    columns = "string", line.WHOLE_LINE, "int64", line.LINE_NUMBER
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(words), *columns), -1)
    lookup = lambda x: {"ids": table[x]}, {"x": tf.TensorSpec([3], tf.string)}
    folder = prelite.prepare(
        save(tmp_path / "a", table, serving_default=lookup), tmp_path / "b"
    ).folder
    raw = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    call = {"x": np.array([b"yes", b"maybe", b"no"], object)}
    assert oracle.source(folder)(**call)["ids"].numpy().tolist() == [1, -1, 0]
    content = prelite.finish(raw, source=folder).content
    oracle.assert_matches(content, lambda x: {"ids": np.array([1, -1, 0])}, [call])


def test_a_failure_keeps_the_remarks(tmp_path):
    text = lambda x: tf.strings.as_string(x), X
    with pytest.raises(prelite.PreliteError, match="AsString") as caught:
        prelite.convert(save(tmp_path, a=(Lstm.random("kept", 3, 3), X), b=text))
    assert [layer.form for layer in caught.value.report.layers] == ["fused"]
    assert caught.value.report.blockers[0].message == caught.value.message


def test_a_release_that_cannot_reset_the_fused_op_gets_a_loop(model):
    result = prelite.convert(model, signatures=["plain"], oldest_runtime="2.6", verify=False)
    (layer,) = result.report.layers
    assert FUSED not in oracle.ops(result.content) and "TFLite 2.6" in layer.reason
    oracle.assert_matches(result.content, oracle.source(model, "plain"), CALLS, "plain")
