"""Models from quantization-aware training, held against TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import modules, oracle
from fixtures.modules import weights
from fixtures.oracle import normal
from fixtures.quantizing import quantized
from fixtures.small_files import Graph, read_ops, runner
from prelite.formats.tflite.reader import read_tflite
from prelite_passes.quantization.encoding import stored_weights, trained_scales, weight_scales
from prelite_passes.tflite.summary import quantization_mode

rounded = tf.quantization.fake_quant_with_min_max_args
TOPS = np.float32([1.1, 1.3, 1.6, 2.0])
GAINS = np.float32([0.5, -1.2, 2.0, 0.1])
IMAGES = normal(6, 1, 6, 6, 4)
ROWS = normal(40, 1, 8)


def per_channel(*shape):
    values = weights(*shape)
    return tf.quantization.fake_quant_with_min_max_vars_per_channel(
        values, -TOPS, TOPS, narrow_range=True
    )


def trained_throughout(x):
    """Each output is one layer away from a rounding, so that no error builds up."""
    coarse = tf.reshape(rounded(x, -2.9, 3.3, 4), [-1, 4])
    x, bias = rounded(x, -4.0, 4.0), weights(4)
    y = tf.nn.conv2d(x, per_channel(3, 3, 4, 4), 1, "SAME")
    y = tf.compat.v1.nn.fused_batch_norm(y, GAINS, bias, bias, TOPS**2, is_training=False)[0]
    depthwise = tf.nn.depthwise_conv2d(x, per_channel(3, 3, 4)[..., None], [1] * 4, "SAME")
    kernel = tf.transpose(per_channel(2, 2, 4, 4), [0, 1, 3, 2])
    dense = coarse @ rounded(weights(4, 4), -1.0, 1.0, 4) + bias
    return {
        "normalized": rounded(tf.nn.relu(y), 0.0, 5.0),
        "depthwise": rounded(depthwise, -3.0, 2.0, narrow_range=True),
        "transposed": rounded(tf.nn.conv2d_transpose(x, kernel, [1, 12, 12, 4], 2), -2.0, 3.0, 6),
        "four_bits": rounded(dense, -3.1, 3.0, 4),
    }


def trained_in_part(x):
    x = tf.quantization.quantize_and_dequantize_v2(x, -3.0, 3.0, range_given=True)
    hidden = rounded(x @ rounded(weights(8, 16), -2.0, 2.0, narrow_range=True), -2.0, 2.5)
    with tf.name_scope("head"):
        return tf.matmul(tf.tanh(hidden), weights(16, 4), name="product")


def saved(factory, function, shape):
    specs = {"x": tf.TensorSpec(shape)}
    return modules.save(factory.mktemp("model"), serving_default=(function, specs))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return saved(tmp_path_factory, trained_throughout, IMAGES.shape[1:])


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    return saved(tmp_path_factory, trained_in_part, ROWS.shape[1:])


@pytest.fixture(scope="module")
def float_file(whole):
    return prelite.convert(whole, verify=False).content


def assert_same_levels(model, content, share):
    """At most this share of each output's values may be on another level, and only on the next."""
    source, file = oracle.source(model), runner(content)
    pairs = [(source(x=image), file(x=image)) for image in IMAGES]
    for name in pairs[0][0]:
        want, got = (np.array([pair[side][name] for pair in pairs]) for side in (0, 1))
        errors, step = np.abs(got - want), np.diff(np.unique(want)).min()
        assert (errors > 1e-5).mean() <= share and errors.max() < 1.01 * step, name


def test_a_float_file_rounds_as_the_source_does(whole, float_file):
    assert_same_levels(whole, float_file, 0.002)
    assert quantization_mode(read_tflite(float_file)) is None


@pytest.mark.parametrize(("mode", "is_file"), [("int8", False), ("int16x8", False), ("int8", True)])
def test_integers_have_the_trained_levels_with_no_data(whole, float_file, tmp_path, mode, is_file):
    (path := tmp_path / "float.tflite").write_bytes(float_file)
    options = {"quantize": mode, "keep_float": "none", "verify": False}
    content = prelite.convert(path if is_file else whole, **options).content
    assert_same_levels(whole, content, 0.02)
    ops = read_ops(content)
    assert sum(op.kind == "QUANTIZE" for op in ops) == 2
    assert sum(op.outputs[0].dtype == "float32" for op in ops) == 4
    scales = {op.kind: op.inputs[1].scales.ravel() for op in ops if "CONV" in op.kind}
    folded = np.abs(GAINS) / np.sqrt(TOPS**2 + 0.001)
    np.testing.assert_allclose(scales["CONV_2D"], TOPS / 127 * folded, rtol=1e-5)
    for kind in "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV":
        np.testing.assert_allclose(scales[kind], TOPS / 127, rtol=1e-5)
    zero_point = -128 if mode == "int8" else 0
    assert read_ops(content, "CONV_2D")[0].outputs[0].encoding == pytest.approx(
        (5 / 255, zero_point)
    )


def test_data_gives_the_ranges_that_training_does_not(partial):
    options = {"quantize": "int8", "keep_float": "none", "calibration": ROWS[:, 0] / 2}
    content = prelite.convert(partial, inputs=ROWS[::-1, 0] / 2, **options).content
    first, head = read_ops(content, "FULLY_CONNECTED")
    assert first.inputs[0].encoding == pytest.approx((3 / 127, 0))
    assert first.outputs[0].encoding == pytest.approx((4.5 / 255, -15))
    want = np.array([trained_in_part(row / 2) for row in ROWS])
    assert head.outputs[0].encoding[0] == pytest.approx(np.ptp(want) / 255, rel=1e-2)


def test_without_data_an_untrained_layer_is_named(partial):
    with pytest.raises(prelite.PreliteError, match=r"no calibration data.*layer '.*head"):
        prelite.convert(partial, quantize="int8", keep_float="none")
    done = prelite.convert(partial, quantize="int8", verify=False)
    types = [op.outputs[0].dtype for op in read_ops(done.content, "FULLY_CONNECTED")]
    assert types == ["int8", "float32"]
    assert any("head" in each.message for each in done.report.remarks if each.severity == "warning")


def test_a_stream_holds_the_earlier_steps_in_their_trained_levels(tmp_path_factory):
    def causal(x):
        kernel = rounded(weights(3, 4, 8), -2.0, 2.0, narrow_range=True)
        return rounded(tf.nn.conv1d(rounded(x, -4.0, 4.0), kernel, 1, "VALID"), -5.0, 5.5)

    model = saved(tmp_path_factory, causal, (1, None, 4))
    options = {"quantize": "int8", "keep_float": "none", "streaming": True, "verify": False}
    [joined] = read_ops(prelite.convert(model, **options).content, "CONCATENATION")
    for tensor in *joined.inputs, *joined.outputs:
        assert tensor.encoding == pytest.approx((8 / 255, -1))


def test_a_rounded_input_reaches_a_recurrent_layer_as_floats(tmp_path_factory):
    layer = keras.layers.SimpleRNN(3, return_sequences=True)
    layer.build((1, 6, 4))
    function, specs = lambda x: layer(rounded(x, -3.0, 3.1)), {"x": tf.TensorSpec((1, 6, 4))}
    model = modules.save(tmp_path_factory.mktemp("model"), layer, serving_default=(function, specs))
    content = prelite.convert(model, recurrent="loop", verify=False).content
    oracle.assert_matches(content, oracle.source(model), [{"x": normal(1, 6, 4)}])


def test_an_op_between_two_roundings_computes_in_integers(tmp_path_factory):
    def pooled(x):
        y = tf.nn.conv2d(rounded(x, -4.0, 4.0), per_channel(1, 1, 4, 4), 1, "SAME")
        y = tf.nn.max_pool(rounded(y, -6.0, 6.0), 2, 2, "VALID")
        return rounded(tf.tanh(rounded(y, -5.0, 5.0)), -1.0, 1.0)

    model = saved(tmp_path_factory, pooled, IMAGES.shape[1:])
    content = prelite.convert(model, quantize="int8", verify=False).content
    assert len(read_ops(content, "DEQUANTIZE")) == 1
    assert read_ops(content, "TANH")[0].inputs[0].encoding[0] == pytest.approx(10 / 255)


def test_float_limits_excuse_a_tie_but_not_other_weights(tmp_path_factory):
    def model(gain):
        def function(x):
            tied = rounded(rounded(x, -2.0, 3.0), -1.0, 1.0)  # The first step is 2.5 of the second.
            return {"tied": tied, "dense": rounded(x, -4.0, 4.0) @ (gain * weights(8, 4))}

        return saved(tmp_path_factory, function, (4, 8))

    done = prelite.convert(model(1.0))
    assert done.report.verification.status == "passed"
    with pytest.raises(prelite.PreliteError, match="output dense is off"):
        prelite.verify(model(1.01), done.content)


@pytest.mark.parametrize("seed", range(20))
def test_the_scales_of_rounded_weights_are_found(seed):
    random = np.random.default_rng(seed)
    axis, top = seed % 3, random.choice([7, 31, 127])
    levels = random.integers(-top, top + 1, (5, 6, 7))
    np.moveaxis(levels, axis, 0)[0] = 0
    shape = [-1 if each == axis else 1 for each in range(3)]
    steps, gains = np.float32(np.exp(random.normal(0, 2, (2, levels.shape[axis]))))
    values = np.float32(levels) * steps.reshape(shape) * gains.reshape(shape)
    scales = weight_scales(values, axis)
    np.testing.assert_array_equal(stored_weights(values, scales), levels)
    np.testing.assert_allclose(scales.ravel()[1:], (steps * gains)[1:], rtol=1e-6)
    assert trained_scales(np.float32(random.normal(size=levels.shape)), axis) is None


@pytest.mark.parametrize(("mode", "bits"), [("int8", 32), ("int16x8", 40)])
def test_a_bias_beside_a_dead_or_tiny_filter_fits(mode, bits):
    graph, bias = Graph(), np.array([0, 2, -3.0])
    kernel = graph.random.integers(-127, 128, (3, 8)) * np.array([[0.002], [0], [1e-11]])
    content = graph.finish(y=graph.dense(graph.input("x", (1, 8)), kernel, bias))
    result = quantized(content, [{"x": row} for row in ROWS], mode)
    assert np.abs(read_ops(result, "FULLY_CONNECTED")[0].inputs[2].data).max() < 2 ** (bits - 1)
    got = runner(result)(x=ROWS[0])["y"]
    np.testing.assert_allclose(got, ROWS[0] @ kernel.T + bias, atol=0.03)


def test_a_fused_lstm_keeps_its_biases_beside_a_tiny_input():
    graph = Graph()
    content = graph.finish(y=graph.lstm(graph.input("x", (1, 5, 3)), 3, 4))
    result = quantized(content, [{"x": 1e-8 * normal(1, 5, 3)}], "int8")
    before, after = (
        read_ops(each, "UNIDIRECTIONAL_SEQUENCE_LSTM")[0] for each in (content, result)
    )
    for old, new in zip(before.inputs[12:16], after.inputs[12:16], strict=True):
        np.testing.assert_allclose(new.data * new.scales, old.data, atol=1e-6)
