import json
import re
from functools import cache

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import devices, matrix, oracle
from fixtures.shell import run_script
from prelite.common.calls import Call
from prelite.runtimes import litert
from prelite_passes.targets import RUNTIMES


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def build(name, flavour=matrix.KERAS_3):
        model = matrix.Model(flavour, name)
        return model, model.save(tmp_path_factory.mktemp(name))

    return build


@pytest.mark.parametrize(
    ("name", "flavour", "runtime", "mode", "forms"),
    [
        ("gru", matrix.KERAS_2, "micro", None, ["loop"]),
        ("gru", matrix.KERAS_3_GPU, "compiled", "int8", ["loop"]),
        ("stack-mixed", matrix.KERAS_3, "micro", "int8", ["fused", "loop", "loop"]),
        ("initial-constant", matrix.KERAS_3, "interpreter", "int8", ["loop"]),
        ("initial-computed", matrix.KERAS_3, "interpreter", "int8", ["loop"]),
        ("lstm", matrix.KERAS_3, "compiled", None, ["loop"]),
        ("lstm", matrix.KERAS_3, "micro", "int16x8", ["loop"]),
    ],
)
def test_each_target_gets_a_form_that_is_right(saved, name, flavour, runtime, mode, forms):
    report = devices.check(*saved(name, flavour), runtime, mode)[0].report
    assert [layer.form for layer in report.layers] == forms
    assert all(layer.reason for layer in report.layers if layer.form == "loop")
    if mode:
        moving = {"WHILE", "GATHER", "DYNAMIC_UPDATE_SLICE", "RESHAPE"}
        allowed = moving if mode == "int16x8" else set()
        assert report.quantization.float_ops.keys() <= allowed


def test_the_integer_fused_op_starts_from_a_constant_state(saved):
    result, _ = devices.check(*saved("initial-constant"), "interpreter", "int8", recurrent="fused")
    assert [layer.form for layer in result.report.layers] == ["fused"]


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_an_unrolled_layer_takes_and_gives_integers(saved, name):
    options = {"recurrent": "unrolled", "quantize_io": True}
    result, _ = devices.check(*saved(name), "micro", "int8", **options)
    assert result.report.quantization.float_ops == {}
    assert result.report.quantization.ports["serving_default"].keys() == {"x", "output_0"}


@pytest.mark.parametrize(("mode", "share"), [("dynamic", 0.3), ("float16", 0.55)])
def test_weights_shrink(tmp_path, mode, share):
    weights, module = oracle.normal(256, 128) / 16, tf.Module()
    serve = tf.function(lambda x: x @ weights, input_signature=[tf.TensorSpec((1, 256))])
    tf.saved_model.save(module, tmp_path, signatures=serve)
    result = prelite.convert(tmp_path, quantize=mode)
    assert len(result.content) < share * weights.nbytes
    assert result.report.verification.worst.error > 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "micro"}, "--batch-size"),
        ({"runtime": "compiled", "recurrent": "fused", "batch_size": 1}, "CompiledModel refuses"),
        ({"runtime": "micro", "quantize": "float16"}, "no kernels for float16"),
        ({"runtime": "phone"}, "unknown --runtime value"),
        ({"quantize": "int3"}, "unknown --quantize value"),
        ({"quantize": "int8"}, "needs calibration data"),
        ({"quantize_io": True}, "needs --quantize"),
        ({"tolerance": float("nan")}, "positive"),
        ({"quantize": "float16", "tolerance": 1e-8}, "is off by"),
    ],
)
def test_what_cannot_be_had_is_refused(saved, options, message):
    with pytest.raises(prelite.PreliteError, match=message):
        prelite.convert(saved("lstm")[1], **options)


def test_an_op_that_micro_lacks_is_named(tmp_path):
    serve = tf.function(lambda x: tf.math.top_k(x, 2)[0], input_signature=[tf.TensorSpec((1, 4))])
    tf.saved_model.save(tf.Module(), tmp_path, signatures=serve)
    with pytest.raises(prelite.PreliteError, match="no kernel for TOPK_V2"):
        prelite.convert(tmp_path, runtime="micro")


@pytest.mark.parametrize("runtime", [k for k in RUNTIMES if not RUNTIMES[k].fallback])
def test_outputs_are_fed_back(tmp_path, runtime):
    serve = tf.function(lambda x: {"y": x * 2}, input_signature=[tf.TensorSpec((1, 2))])
    tf.saved_model.save(tf.Module(), tmp_path, signatures=serve)
    call = Call("serving_default", {"x": np.ones((1, 2), np.float32)}, {"x": "y"})
    outcomes = litert.jobs.run(runtime, prelite.convert(tmp_path, verify=False).content, [call] * 3)
    assert [outcome["y"][0, 0] for outcome in outcomes] == [2, 4, 8]


def test_the_c_array_holds_the_file(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--batch-size 1 --runtime micro --report report.json"
    summary = run_script(f"prelite convert {saved('lstm')[1]} -o 1-word.cc {flags}").decode()
    source, header = ((tmp_path / f"1-word.{end}").read_text() for end in ("cc", "h"))
    report = json.loads((tmp_path / "report.json").read_text())
    content = bytes.fromhex("".join(re.findall(r"0x(\w\w),", source)))
    matrix.assert_right(content, saved("lstm")[0].calls(1))
    assert f"alignas(16) extern const unsigned char g_1_word_data[{len(content)}]" in source
    assert f"g_1_word_arena_size = {report['micro']['arena_size']};" in header
    assert "resolver.AddUnidirectionalSequenceLSTM();" in header
    assert f"arena of {report['micro']['arena_size']:,} bytes" in summary
