"""These tests stream custom loops, and compare them with TensorFlow on the whole signal."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures.modules import save, weights
from fixtures.oracle import normal
from fixtures.streams import assert_streams, convert, feed

KERNEL, WINDOW = weights(3, 3), weights(3, 3, 3)


def cell(state, row):
    return tf.sin(state @ KERNEL + row)


def swapped(x):
    return tf.transpose(x, [1, 0, 2])


def from_zeros(x):
    return swapped(tf.scan(cell, swapped(x), tf.zeros_like(x[:, 0])))


def from_ones(x):
    return swapped(tf.scan(cell, swapped(x), tf.ones([tf.shape(x)[0], 3])))


def from_the_first_row(x):
    return swapped(tf.scan(cell, swapped(x)))


def each_step(x):
    return swapped(tf.map_fn(tf.nn.softmax, swapped(tf.nn.conv1d(x, WINDOW, 1, "VALID"))))


def behind_a_window(x):
    return from_ones(tf.nn.conv1d(x, WINDOW, 1, "SAME"))


def first_row_behind_a_window(x):
    return from_the_first_row(tf.nn.conv1d(x, WINDOW, 2, "VALID"))


def running_mean(x):
    def body(i, total, array):
        total += x[:, i]
        return i + 1, total, array.write(i, total / tf.cast(i + 1, tf.float32))

    start = 0, tf.zeros([tf.shape(x)[0], 3]), tf.TensorArray(tf.float32, tf.shape(x)[1])
    return swapped(tf.while_loop(lambda i, *_: i < tf.shape(x)[1], body, start)[2].stack())


def counts_and_flags(x):
    def step(state, row):
        count, is_on = state
        return count + tf.cast(is_on, tf.int32), tf.where(tf.abs(row) > 1, row > 0, is_on)

    shape = [tf.shape(x)[0], 3]
    counts, _ = tf.scan(step, swapped(x), (tf.fill(shape, 2), tf.fill(shape, True)))
    return swapped(tf.cast(counts, tf.float32))


def behind_an_op_with_no_shape_rule(x):
    def step(state, row):
        return tf.linalg.band_part(state[:, None] * row[..., None], 1, 0)[:, 1] + row

    return swapped(tf.scan(step, swapped(x), tf.zeros_like(x[:, 0])))


def saved(folder, function, steps=None, batch=None):
    return save(folder, serving_default=(function, {"x": tf.TensorSpec((batch, steps, 3))}))


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (from_zeros, None),
        (from_ones, 24),
        (from_the_first_row, None),
        (from_the_first_row, 24),
        (each_step, None),
        (behind_a_window, None),
        (first_row_behind_a_window, None),
        (running_mean, None),
        (running_mean, 24),
        (counts_and_flags, None),
        (behind_an_op_with_no_shape_rule, None),
    ],
)
def test_a_loop_of_ones_own_streams(tmp_path, function, steps):
    signal = normal(2, 24, 3)
    assert_streams(saved(tmp_path, function, steps), signal, want=function(signal))


@pytest.mark.parametrize("state", ["ports", "variables"])
def test_such_a_loop_streams_on_micro(tmp_path, state):
    model, signal = saved(tmp_path, behind_a_window, 24, 1), normal(1, 24, 3)
    want = behind_a_window(signal)
    assert_streams(model, signal, [1], want, runtime="micro", state=state)


def test_time_may_be_the_first_axis(tmp_path):
    def scan(x):
        return tf.scan(cell, x)

    model = save(tmp_path, serving_default=(scan, {"x": tf.TensorSpec((None, 1, 3))}))
    result, stream = convert(model)
    runner = Interpreter(model_content=result.content).get_signature_runner()
    details, signal = runner.get_input_details(), normal(6, 1, 3)
    states = {name: np.zeros(details[name]["shape"], "float32") for name in stream.states}
    for chunk, want in zip(np.split(signal, 3), np.split(scan(signal), 3), strict=True):
        results = runner(x=chunk, **states)
        states = {name: results.pop(name) for name in states}
        np.testing.assert_allclose(*results.values(), want, atol=1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_convolutional_lstm_streams(library):
    k = library.layers
    stack = k.ConvLSTM1D(2, 3, padding="same", return_sequences=True), k.Dense(2)
    model = library.Sequential([k.Input((None, 5, 1), name="x"), *stack])
    assert_streams(model, normal(2, 12, 5, 1))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_stacked_cells_give_their_last_step_behind_a_mask(library):
    k = library.layers
    stack = [k.Masking(), k.RNN([k.GRUCell(3), k.LSTMCell(2)]), k.Dense(2)]
    model, signal = library.Sequential([k.Input((9, 3), name="x"), *stack]), normal(2, 9, 3)
    signal[0, 3:6] = signal[1, 7:] = 0
    np.testing.assert_allclose(
        feed(convert(model)[0].content, signal, [2])[-1], model(signal), 1e-4
    )


def backwards(x):
    return swapped(tf.scan(cell, swapped(x), reverse=True))


def looks_ahead(x):
    return swapped(tf.scan(lambda s, row: cell(s, row) + tf.reduce_sum(x, 1), swapped(x)))


def by_position(x):
    table = tf.constant(weights(24, 3))
    return swapped(tf.map_fn(lambda i: x[:, i] + table[i], tf.range(24), tf.float32))


def knows_the_length(x):
    length = tf.cast(tf.shape(x)[1], tf.float32)
    return swapped(tf.scan(lambda s, row: s + row / length, swapped(x)))


def stops_early(x):
    def goes_on(i, total):
        return (i < 24) & (tf.reduce_sum(total) < 3)

    start = 0, tf.zeros([tf.shape(x)[0], 3])
    return tf.while_loop(goes_on, lambda i, total: (i + 1, total + x[:, i]), start)[1]


def half_of_it(x):
    start = 0, tf.zeros([tf.shape(x)[0], 3])
    return tf.while_loop(lambda i, _: i < 12, lambda i, s: (i + 1, cell(s, x[:, i])), start)[1]


@pytest.mark.parametrize(
    ("function", "steps", "message"),
    [
        (backwards, 24, "cannot stream the output"),
        (looks_ahead, 24, "more than the current step"),
        (by_position, 24, "cannot stream the output"),
        (knows_the_length, None, "length of the whole sequence"),
        (stops_early, 24, "may stop it early"),
        (half_of_it, 24, "one iteration for each step"),
    ],
)
def test_a_loop_that_needs_the_whole_signal_is_refused(tmp_path, function, steps, message):
    with pytest.raises(prelite.PreliteError, match=message):
        convert(saved(tmp_path, function, steps), verify=False)
