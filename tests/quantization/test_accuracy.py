"""Quantized files, held against TensorFlow and the stock converter's files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import modules, oracle
from fixtures.modules import weights
from fixtures.oracle import normal

ROWS = normal(200, 32)
UNEVEN = np.float32([1000] + [1] * 31)


@pytest.fixture
def save(tmp_path_factory):
    def write(function, shape=(1, 32)):
        specs = {"x": tf.TensorSpec(shape)}
        return modules.save(tmp_path_factory.mktemp("model"), serving_default=(function, specs))

    return write


def net(head=lambda y: y, scale=1):
    first = weights(32, 64) / np.float32(scale).reshape(-1, 1)
    return lambda x: head(tf.tanh(x @ first) @ weights(64, 16))


def answers(runner, rows):
    return np.concatenate([next(iter(runner(x=row[None]).values())) for row in rows])


def lite(content):
    return Interpreter(model_content=content).get_signature_runner("serving_default")


def worst_noise(model, content, rows):
    """Of any channel that moves, as a share of its movement."""
    want, got = (
        answers(each, rows).astype(float) for each in (oracle.source(model), lite(content))
    )
    want, got = (each.reshape(-1, want.shape[-1]) for each in (want, got))
    moves = want.std(0) > 0
    return (np.sqrt(((want - got) ** 2).mean(0))[moves] / want.std(0)[moves]).max()


def integer_tensors(content):
    tensors = Interpreter(model_content=content).get_tensor_details()
    return [each for each in tensors if each["dtype"] in (np.int8, np.int16)]


KINDS = {
    "boxes beside scores": (lambda y: tf.sigmoid(y) * np.float32([640] * 4 + [1] * 12), 1),
    "a masked logit": (lambda y: y + np.float32([-1e9] + [0] * 15), 1),
    "one large feature and an offset": (lambda y: y * 3 + 290, UNEVEN),
}


@pytest.mark.parametrize(("head", "scale"), KINDS.values(), ids=KINDS)
def test_what_plain_int8_drowns_is_kept(save, head, scale):
    model, rows = save(net(head, scale)), ROWS * scale
    result = prelite.convert(model, quantize="int8", calibration=rows)
    assert worst_noise(model, result.content, rows) < 0.1
    assert len(integer_tensors(result.content)) > 2


def test_free_remedies_come_before_float_layers(save):
    model = save(net(lambda y: y * 3 + 290, UNEVEN))
    found = prelite.convert(model, quantize="int8", calibration=ROWS * UNEVEN).report.quantization
    assert {"scales moved into weights", "offsets moved out of outputs"} <= set(found.remedies)
    assert not any(layer.is_float for layer in found.layers)


def test_integers_only_fails_with_the_layers(save):
    with pytest.raises(prelite.PreliteError, match="shares of the error") as failure:
        model = save(net(lambda y: y + 1e4))
        prelite.convert(model, quantize="int8", calibration=ROWS, keep_float="none")
    assert "--keep-float auto" in failure.value.hint


def test_a_named_layer_stays_float(tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((32,), 1, name="x")
    hidden = keras.layers.Dense(24, "relu", name="trunk")(x)
    keras.Model(x, keras.layers.Dense(5, name="head")(hidden)).export(str(tmp_path), verbose=False)
    options = {"quantize": "int8", "calibration": ROWS}
    content = prelite.convert(tmp_path, keep_float="head", **options).content
    shapes = [tuple(each["shape"]) for each in integer_tensors(content)]
    assert (24, 32) in shapes and (5, 24) not in shapes
    with pytest.raises(prelite.PreliteError, match="names no quantized layer: 'tail'"):
        prelite.convert(tmp_path, keep_float="tail", **options)


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
def test_trained_ranges_need_no_data(save, runtime):
    fake = tf.quantization.fake_quant_with_min_max_vars
    bounds = np.linspace(0.2, 0.9, 8, dtype=np.float32)

    def trained(x):
        kernel = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            normal(3, 3, 3, 8) * 0.1, -bounds, bounds, narrow_range=True
        )
        return fake(tf.nn.conv2d(fake(x, -4.0, 4.0), kernel, 1, "SAME"), -3.0, 3.0)

    model = save(trained, (1, 8, 8, 3))
    content = prelite.convert(model, quantize="int8", runtime=runtime).content
    assert worst_noise(model, content, normal(4, 8, 8, 3)) < 0.03
    scales = [each["quantization_parameters"]["scales"] for each in integer_tensors(content)]
    assert any(np.allclose(each, 8 / 255) for each in scales)
    assert any(len(each) == 8 and np.allclose(each, bounds / 127) for each in scales)


def test_a_log_mel_front_end_is_as_good_as_stock(save):
    mel = tf.signal.linear_to_mel_weight_matrix(20, 65, 16000, 20, 7600).numpy()
    model = save(
        lambda x: tf.math.log(tf.abs(tf.signal.stft(x, 128, 64)) @ mel + 1e-6), shape=(1, 1024)
    )
    pitches = np.linspace(0.05, 0.3, 16)[:, None]
    tones = np.float32(0.1 * np.sin(pitches * np.arange(1024)) + 0.005 * normal(16, 1024))
    stock = tf.lite.TFLiteConverter.from_saved_model(str(model))
    stock.optimizations = [tf.lite.Optimize.DEFAULT]
    stock.representative_dataset = lambda: ([row[None]] for row in tones)
    ours = prelite.convert(model, quantize="int8", calibration=tones).content
    want = answers(oracle.source(model), tones)
    errors = [np.abs(answers(lite(each), tones) - want).mean() for each in (ours, stock.convert())]
    assert errors[0] <= 1.25 * errors[1]


def test_state_is_calibrated_over_a_run_of_calls(tmp_path):
    module = tf.Module()
    module.mean = tf.Variable(tf.zeros((1, 32)))
    serve = tf.function(
        lambda x: module.mean.assign(0.95 * module.mean + 0.05 * tf.abs(x)) @ weights(32, 4),
        input_signature=[tf.TensorSpec((1, 32))],
    )
    tf.saved_model.save(module, tmp_path, signatures=serve)
    content = prelite.convert(tmp_path, quantize="int8", calibration=ROWS).content
    want, got = (answers(each, ROWS) for each in (oracle.source(tmp_path), lite(content)))
    assert np.abs(want - got).max() < 0.1 * np.abs(want).max()


def test_int16_takes_constants_and_attention(tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 8), 1, name="x")
    y = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 4)(x, x))
    keras.Model(x, keras.ops.tanh(y) * 0.35).export(str(tmp_path), verbose=False)
    content = prelite.convert(tmp_path, quantize="int16x8", calibration=normal(50, 6, 8)).content
    assert worst_noise(tmp_path, content, normal(50, 6, 8)) < 0.02
    assert any(each["dtype"] == np.int16 for each in integer_tensors(content))


def test_an_argmax_may_differ_now_and_then(save):
    model, rows = save(lambda x: tf.argmax(x @ weights(8, 5), -1), (1, 256, 8)), normal(8, 256, 8)
    content = prelite.convert(model, quantize="int8", calibration=rows).content
    assert 0.95 < np.mean(answers(lite(content), rows) == answers(oracle.source(model), rows)) < 1


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_ports_take_the_type_asked_for(save, dtype):
    model, rows = save(net(scale=128)), np.float32(np.clip(128 + 60 * ROWS, 0, 255))
    result = prelite.convert(model, quantize="int8", calibration=rows, io_type=dtype)
    ports, runner = result.report.quantization.ports["serving_default"], lite(result.content)
    (scale, zero), (step, origin) = ports["x"], ports["output_0"]
    got = answers(runner, np.rint(rows / scale + zero).astype(dtype))
    want = answers(oracle.source(model), rows)
    assert got.dtype == dtype
    assert np.abs((got.astype(float) - origin) * step - want).mean() < 0.05 * want.std()


@pytest.mark.parametrize("mode", ["dynamic", "int8", "int16x8"])
def test_the_same_input_gives_the_same_bytes(save, mode):
    model = save(net(lambda y: y * 3 + 290))
    files = {prelite.convert(model, quantize=mode, calibration=ROWS).content for _ in range(2)}
    assert len(files) == 1


def test_a_tolerance_is_not_met_by_quantizing_nothing(save):
    kernel = oracle.normal(32, 64)
    with pytest.raises(prelite.PreliteError, match="--tolerance"):
        prelite.convert(save(lambda x: x @ kernel), quantize="dynamic", tolerance=1e-6)
