"""These tests stream windows and heads, and compare them with Keras on the whole signal."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops

import prelite
from fixtures import modules
from fixtures.oracle import normal
from fixtures.streams import assert_streams, convert, feed, network


def causal(width=4, rate=1):
    return layers.Conv1D(width, 3, padding="causal", dilation_rate=rate, activation="tanh")


def random_layer(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    size, stride = int(random.integers(1, 5)), pick(1, 1, 2, 3)
    rate, padding = pick(1, 2, 3) if stride == 1 else 1, pick("valid", "same")
    options = {"strides": stride, "padding": padding, "dilation_rate": rate}
    return pick(
        lambda y: layers.Conv1D(4, size, **options | {"padding": pick("causal", padding)})(y),
        lambda y: layers.Conv1D(4, size, **options, activation="sigmoid")(y),
        lambda y: layers.SeparableConv1D(4, size, **options)(y),
        lambda y: pick(layers.MaxPool1D, layers.AveragePooling1D)(size, stride, padding)(y),
        lambda y: y + layers.BatchNormalization()(causal(rate=rate)(y)),
        lambda y: y * layers.Conv1D(4, size + 1, padding="same")(y),
        lambda y: pick(layers.GRU, layers.LSTM)(4, return_sequences=True)(y),
        lambda y: layers.UpSampling1D(stride + 1)(y),
        lambda y: y[:, size - 1 :: stride],
        lambda y: layers.Conv1DTranspose(4, size, stride, padding)(y),
        lambda y: layers.Dense(4)(layers.Cropping1D((size - 1, stride - 1))(y)),
    )


def random_attention(random):
    heads, left = int(random.integers(1, 4)), int(random.choice([0, 2, 9, 300]))

    def mask(y):
        at = ops.arange(ops.shape(y)[1])
        back = at[:, None] - at[None]
        return ((back >= 0) & (back <= left))[None]

    def attend(y):
        is_seen = layers.Lambda(mask, output_shape=(y.shape[1],) * 2)(y)
        return y + layers.GroupQueryAttention(2, 2 * heads, heads)(y, y, attention_mask=is_seen)

    return attend


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_streams_in_random_chunks(seed):
    random = np.random.default_rng(seed)
    steps, stack = [None, 216][seed % 2], [random_layer(random) for _ in range(3)]
    middle = causal() if seed < 8 else random_attention(random)
    model = network((steps, 4), *stack[:2], middle, stack[2])
    assert_streams(model, normal(2, 216, 4), random.integers(1, 4, 5).tolist())


def test_a_window_that_looks_ahead_answers_late():
    model = network((None, 3), layers.Conv1D(4, 5, padding="same"), layers.Conv1D(2, 3))
    stream = assert_streams(model, normal(1, 20, 3))
    assert [*stream.warm_up.values(), *stream.delay.values()] == [4, 2]
    assert stream.history == (5 - 1) + (3 - 1)


def test_two_dimensions_keep_their_other_padding():
    stack = layers.Conv2D(3, (3, 4), (2, 2), "same"), layers.Conv2D(2, 2, dilation_rate=2)
    assert_streams(network((None, 9, 2), *stack), normal(1, 24, 9, 2))


@pytest.mark.parametrize("pool", [layers.MaxPool2D, layers.AveragePooling2D])
def test_pooling_leaves_its_padding_out(pool):
    stack = layers.Conv2D(2, 2), pool((5, 3), (2, 2), "same"), pool((3, 2), 1, "same")
    assert_streams(network((None, 7, 2), *stack), normal(2, 24, 7, 2) - 3)


def signal_model(folder, function, shape):
    return modules.save(folder, serving_default=(function, {"x": tf.TensorSpec(shape)}))


@pytest.mark.parametrize(("shape", "frame", "hop"), [((1, None), 64, 16), ((None, 480), 40, 16)])
def test_a_denoiser_streams_from_audio_to_audio(tmp_path, shape, frame, hop):
    def denoise(x):
        spectrum = tf.signal.stft(x, frame, hop)
        kept = tf.cast(tf.sigmoid(tf.abs(spectrum) - 3), tf.complex64)
        return tf.signal.inverse_stft(spectrum * kept, frame, hop)

    signal = normal(1, 480)
    assert_streams(signal_model(tmp_path, denoise, shape), signal, want=denoise(signal))


def test_running_sums_and_products_of_each_step_stream(tmp_path):
    kernel, window = modules.weights(3, 2, 4), modules.weights(2, 3, 3)

    def mix(x):
        y = tf.einsum("...c,chd->...hd", tf.nn.conv1d(x, window, 1, "VALID"), kernel)
        y = tf.cumsum(y, 1) - tf.cumsum(y * y, 1, exclusive=True) + tf.cumsum(y, -1)
        return tf.matmul(y, y, transpose_b=True)

    signal = normal(2, 12, 3)
    assert_streams(signal_model(tmp_path, mix, (None, None, 3)), signal, want=mix(signal))


def nearest(x, height, width):
    return tf.image.resize(x, tf.shape(x)[1:3] * [height, width], "nearest")


BY_HAND = {
    "every third step": lambda x: x[:, 2::3] + x[:, 1:-1:3],
    "slice": lambda x: tf.slice(x, [0, 2, 1, 0], [-1, -1, 2, -1]),
    "joined zeros": lambda x: x - tf.concat([tf.zeros([1, 2, 4, 4]), x[:, :-2]], 1),
    "repeated": lambda x: nearest(x, 3, 2),
    "interpolated bands": lambda x: tf.image.resize(x, tf.shape(x)[1:3] * [1, 2]),
    "shuffled": lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2)[:, 1:-1], 2),
    "gathered": lambda x: tf.gather(tf.roll(x, 1, 2), [[3, 0], [1, 1]], axis=-1),
    "ranked": lambda x: tf.one_hot(tf.argmax(x, 2), 4) * tf.math.top_k(x, 1).values,
    "transformed": lambda x: tf.abs(tf.signal.fft(tf.complex(x, -x))),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_what_people_write_by_hand_streams(tmp_path, name):
    window = modules.weights(2, 1, 4, 4)

    def function(x):
        return BY_HAND[name](tf.nn.conv2d(x, window, 1, "VALID"))

    signal = normal(1, 24, 4, 4)
    model = signal_model(tmp_path, lambda x: function(x[:, 2:]), (1, None, 4, 4))
    assert_streams(model, signal, want=function(signal[:, 2:]))


def test_a_layer_over_the_bands_of_each_frame_keeps_no_state():
    def over_bands(y):
        both = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
        return y + ops.reshape(both(ops.reshape(y, (-1, 3, 4))), (-1, 12, 3, 4))

    def over_time(y):
        bands = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (-1, 12, 4))
        each = layers.GRU(4, return_sequences=True)(bands)
        return ops.transpose(ops.reshape(each, (-1, 3, 12, 4)), (0, 2, 1, 3))

    front = layers.ZeroPadding2D(((1, 0), (0, 0))), layers.Conv2D(4, 2)
    stream = assert_streams(network((12, 4, 1), *front, over_bands), normal(2, 12, 4, 1))
    assert len(stream.states) == 1
    dual_path = network((12, 4, 1), *front, over_bands, over_time)
    assert_streams(dual_path, normal(1, 12, 4, 1), batch_size=1)
    with pytest.raises(prelite.PreliteError, match="a multiple of the batch"):
        convert(dual_path)


@pytest.mark.parametrize(("steps", "batch"), [(5, None), (5, 1), (None, None)])
def test_a_branching_network_for_each_step_streams(steps, batch):
    def branches(y):
        small = layers.BatchNormalization()(layers.Conv2D(2, 2, 2)(y))
        return y + layers.Conv2DTranspose(2, 2, 2)(small) * layers.UpSampling2D()(small)

    each = layers.TimeDistributed(network((4, 4, 2), branches, layers.Flatten()))
    model = network((steps, 4, 4, 2), each, layers.GRU(3, return_sequences=True))
    assert_streams(model, normal(batch or 2, 5, 4, 4, 2), batch_size=batch)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, 1:, : tf.shape(x)[1] % 2 + 1], "cuts another axis .* signal's length"),
        (lambda x: tf.pad(x, [[0, 0], [tf.shape(x)[1] % 11, 0], [0, 0]]), "signal's length"),
        (lambda x: tf.einsum("btc,bsc->bts", x, x), "Einsum"),
        (lambda x: tf.cumsum(x, 1, reverse=True), "backwards"),
        (lambda x: x - x[:, 0][:, None], "first step"),
        (lambda x: tf.roll(x, 1, 1), "Roll"),
        (lambda x: tf.image.resize(x[..., None], tf.shape(x)[1:] * 2), "interpolates"),
        (lambda x: tf.image.resize(x[..., None], [24, 3], "nearest"), "fixed length"),
    ],
)
def test_what_depends_on_the_whole_signal_is_refused(tmp_path, function, message):
    with pytest.raises(prelite.PreliteError, match=message):
        convert(signal_model(tmp_path, function, (1, None, 3)), verify=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: tf.pad(y, [[0, 0], [1, 0], [0, 0]]), "starts with padding"),
        (lambda y: y[:, -3:], "StridedSlice .* has no streaming rule"),
        (lambda y: y[:, :6] + y[:, ::2], "sequences of different lengths"),
    ],
)
def test_steps_that_would_not_line_up_with_the_models_are_refused(tmp_path, function, message):
    model = signal_model(tmp_path, lambda x: function(tf.cumsum(x, 1)), (1, 12, 3))
    with pytest.raises(prelite.PreliteError, match=message):
        convert(model, verify=False)


def test_keras_2_normalizes_with_an_op_of_several_results():
    k = tf_keras.layers
    stack = [k.Conv2D(4, 3), k.BatchNormalization(), k.Dense(3, "gelu")]
    assert_streams(
        tf_keras.Sequential([k.Input((None, 6, 1), name="x"), *stack]), normal(1, 9, 6, 1)
    )


def test_a_layer_for_each_step_becomes_one():
    each = [layers.TimeDistributed(layer) for layer in (layers.Conv2D(2, 3), layers.Flatten())]
    model = network((6, 4, 4, 1), *each, layers.GRU(3, return_sequences=True))
    assert_streams(model, normal(2, 6, 4, 4, 1))


@pytest.mark.parametrize(("steps", "frame", "hop"), [(None, 64, 16), (480, 40, 16), (None, 8, 12)])
def test_a_spectrogram_streams_from_raw_audio(tmp_path, steps, frame, hop):
    def spectrogram(x):
        return tf.math.log(tf.abs(tf.signal.stft(x, frame, hop)) + 0.1)

    model = signal_model(tmp_path, spectrogram, (1, steps))
    signal = normal(1, 480)
    assert assert_streams(model, signal, want=spectrogram(signal)).step_multiple == hop


def flatten_and_normalize():
    return lambda y: layers.BatchNormalization()(ops.tanh(layers.Flatten()(y)))


@pytest.mark.parametrize(
    "head", [layers.Flatten, layers.GlobalAvgPool2D, layers.GlobalMaxPool2D, flatten_and_normalize]
)
def test_a_head_answers_for_the_latest_window(head):
    stack = layers.Conv2D(4, (4, 3), (2, 1), activation="relu"), layers.DepthwiseConv2D(3)
    model, signal = network((21, 8, 1), *stack, head(), layers.Dense(3)), normal(1, 46, 8, 1)
    result, stream = convert(model)
    assert stream.history == 21 - 2  # The window, less the steps of the latest chunk.
    outputs = feed(result.content, signal, [2])
    want = [model(signal[:, end - 21 : end]) for end in (42, 44, 46)]
    np.testing.assert_allclose(outputs[-3:], want, atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "stack", "message"),
    [
        (12, lambda: [causal(), layers.GlobalAvgPool1D()], "pads or starts from an initial"),
        (None, lambda: [layers.Conv1D(2, 2), layers.GlobalAvgPool1D()], "does not fix their"),
        (12, lambda: [layers.Conv1D(2, 3, padding="same"), layers.GRU(2)], "needs the last step"),
        (12, lambda: [layers.Conv1D(2, 2), layers.LayerNormalization(1)], "mixes each step"),
    ],
)
def test_what_would_be_inexact_is_refused(steps, stack, message):
    with pytest.raises(prelite.PreliteError, match=message):
        convert(network((steps, 3), *stack()), verify=False)


def test_a_chunk_has_to_fit_the_strides():
    with pytest.raises(prelite.PreliteError, match="a chunk of 6 steps") as failure:
        convert(network((None, 3), layers.Conv1D(2, 4, 4)), input_shapes={"x": (1, 6, 3)})
    assert "4 steps, or 8" in failure.value.hint


def spotter():
    recurrent = layers.GRU(4, return_sequences=True)
    return network((None, 3), layers.Conv1D(4, 3, 2), causal(rate=2), recurrent)


@pytest.mark.parametrize("runtime", ["interpreter", "compiled", "micro"])
@pytest.mark.parametrize("mode", [None, "int8"])
def test_the_file_can_hold_the_state(runtime, mode):
    model, signals = spotter(), normal(8, 30, 3)
    options = {"runtime": runtime, "quantize": mode, "calibration": signals, "batch_size": 1}
    result, stream = convert(model, state="variables", **options)
    interpreter = Interpreter(model_content=result.content)
    step = interpreter.get_signature_runner("serving_default")
    (warm_up,) = stream.warm_up.values()
    for signal in signals[: 1 if runtime == "micro" else 2, None]:
        outputs = [step(x=chunk)["output_0"] for chunk in np.split(signal, 15, 1)]
        got = np.concatenate(outputs, 1)[:, warm_up:]
        np.testing.assert_allclose(got, model(signal), atol=0.06 if mode else 1e-5)
        if runtime != "micro":
            interpreter.get_signature_runner("reset")()


def test_an_integer_state_can_be_copied():
    options = {"quantize": "int8", "io_type": "int8", "runtime": "micro", "batch_size": 1}
    result, stream = convert(spotter(), calibration=normal(8, 31, 3), **options)
    runner = Interpreter(model_content=result.content).get_signature_runner("serving_default")
    given, returned = runner.get_input_details(), runner.get_output_details()
    assert len(stream.states) > 2
    for name in stream.states:
        assert given[name]["dtype"] == np.int8
        assert given[name]["quantization"] == returned[name]["quantization"]


def test_prepare_and_inspect_stream_too(tmp_path):
    prelite.prepare(spotter(), tmp_path / "stream", streaming=True)
    signature = tf.saved_model.load(str(tmp_path / "stream")).signatures["serving_default"]
    assert len(signature.structured_input_signature[1]) > 3
    backwards = network((5, 3), layers.GRU(2, go_backwards=True))
    assert "backwards" in prelite.inspect(backwards, streaming=True).blockers[0].message
