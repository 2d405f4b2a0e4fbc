"""These tests check that a stream holds for every length and batch size, or else is refused."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import prelite
from fixtures.modules import save, weights
from fixtures.oracle import normal
from fixtures.streams import assert_streams, convert, network

WINDOW = weights(3, 3, 3)


def causal(x):
    return tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 0], [0, 0]]), WINDOW, 1, "VALID")


def steps(x):
    return tf.shape(x)[1]


def padded(x, before=0, after=0):
    return tf.pad(x, [[0, 0], [before, after], [0, 0]])


def frames(x, offsets):
    return tf.gather(x, tf.range(steps(x) - 1)[:, None] + np.int32([offsets]), axis=1)


def saved(folder, function, features=3):
    return save(folder, serving_default=(function, {"x": tf.TensorSpec((None, None, features))}))


def test_a_width_is_not_taken_for_the_batch_and_any_stride_streams():
    model = network((None, 143), layers.Conv1D(429, 8, 7), layers.Conv1D(2, 2))
    assert assert_streams(model, normal(2, 35, 143)).step_multiple == 7


@pytest.mark.parametrize(
    ("function", "multiple"),
    [
        (lambda x: causal(x[:, : steps(x) - 2]) * tf.cast(tf.shape(x)[0], tf.float32), 1),
        (lambda x: tf.reshape(padded(causal(x), 0, -steps(x) % 7), [tf.shape(x)[0], -1, 21]), 7),
        (lambda x: tf.signal.frame(x, 8, 3, pad_end=True, axis=1), 3),
        (lambda x: frames(x, [0, 1]), 1),
    ],
)
def test_a_length_that_cancels_out_streams(tmp_path, function, multiple):
    signal = normal(2, 21, 3)
    stream = assert_streams(saved(tmp_path, function), signal, want=function(signal))
    assert stream.step_multiple == multiple


REFUSED = {
    "even length": (lambda x: padded(x, 0, steps(x) % 2), "Pad .* signal's length"),
    "least length": (lambda x: padded(x, tf.maximum(0, 5 - steps(x))), "Pad .* signal's length"),
    "trimmed": (lambda x: x[:, : steps(x) // 2 * 2], "StridedSlice .* signal's length"),
    "capped length": (lambda x: x[:, :100_000_000], "StridedSlice .* signal's length"),
    "capped batch": (lambda x: x[:256], "StridedSlice .* batch size"),
    "tiled": (lambda x: tf.tile(x, [1, 1, steps(x)])[..., :3], "Tile .* signal's length"),
    "measured": (
        lambda x: x / tf.cast(steps(tf.roll(x, 1, 1)), tf.float32),
        "RealDiv .* length of the whole sequence",
    ),
    "uneven frames": (lambda x: frames(x, [1, 0])[:, :, 0], "GatherV2 .* not evenly spaced"),
}


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    spec = {"x": tf.TensorSpec((None, None, 3))}
    signatures = {
        name: (lambda x, front=front: causal(front(x))[:, -1], spec)
        for name, (front, _) in REFUSED.items()
    }
    return save(tmp_path_factory.mktemp("sizes") / "model", **signatures)


@pytest.mark.parametrize("name", REFUSED)
def test_what_depends_on_the_length_or_the_batch_is_refused(refused, name):
    with pytest.raises(prelite.PreliteError, match=REFUSED[name][1]):
        convert(refused, signatures=[name], verify=False)


def test_a_state_whose_width_is_open_is_refused(tmp_path):
    model = saved(tmp_path, lambda x: tf.cumsum(x, 1), features=None)
    with pytest.raises(prelite.PreliteError, match=r"Cumsum .* shape is not known"):
        convert(model, verify=False)
