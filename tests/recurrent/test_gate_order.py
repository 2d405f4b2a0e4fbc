"""Keras 3 orders cuDNN's gates by the kind of TensorFlow build that it exports on."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights


@pytest.fixture(scope="module")
def model():
    x = keras.Input((4, 3), name="x")
    model = keras.Model(x, keras.layers.GRU(2)(keras.layers.LSTM(3, return_sequences=True)(x)))
    model.set_weights([weights(*each.shape, seed=n) for n, each in enumerate(model.weights)])
    return model


@pytest.mark.parametrize("build", ["cuda", "rocm", "metal"])
def test_each_build_gives_the_keras_models_numbers(model, build, tmp_path):
    info = {f"is_{each}_build": each == build for each in ("cuda", "rocm")}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=True),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=info),
    ):
        model.export(str(tmp_path), verbose=False)
    result = prelite.convert(tmp_path)
    assert "CudnnRNN" in result.report.verification.notes[0]
    oracle.assert_matches(
        result.content, lambda x: {"output_0": model(x)}, [{"x": oracle.normal(2, 4, 3)}]
    )


def joined(order):
    splits = [tf.split(weights(rows, 6), 3, 1) for rows in (3, 2)]
    parts = [tf.reshape(tf.transpose(each[gate]), [-1]) for each in splits for gate in order]
    return tf.concat([*parts, *np.split(weights(12), 6)], 0)


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [(lambda: weights(42), "folded into one constant"), (lambda: joined((2, 1, 0)), "for any GPU")],
)
def test_an_order_that_cannot_be_told_is_refused(parameters, reason, tmp_path):
    def gru(x):
        state = {"input_h": tf.zeros([1, 1, 2]), "input_c": 0.0, "sequence_lengths": [4]}
        return tf.raw_ops.CudnnRNNV3(input=x, params=parameters(), rnn_mode="gru", **state)[0]

    with pytest.raises(prelite.PreliteError, match=reason):
        prelite.convert(save(tmp_path, serving_default=(gru, {"x": tf.TensorSpec([4, 1, 3])})))
