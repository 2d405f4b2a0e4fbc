"""Keras spells some cells in ways of their own. Each must be recognized, not merely converted."""

import keras
import pytest
import tensorflow as tf
import tf_keras

import prelite
from fixtures import oracle
from fixtures.modules import save, weights


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_dropout_and_the_older_gru_with_an_open_batch(library, tmp_path):
    layers = library.layers
    stack = [
        layers.LSTM(4, dropout=0.2, recurrent_dropout=0.2, return_sequences=True),
        layers.GRU(3, reset_after=False, return_sequences=True),
        layers.GRU(3, recurrent_dropout=0.2, return_sequences=True),
        layers.SimpleRNN(2, activation=None),
    ]
    model = library.Sequential([library.Input((5, 3)), *stack])
    model.set_weights([weights(*w.shape, seed=i) for i, w in enumerate(model.get_weights())])
    tracked = [each if isinstance(each, tf.Variable) else each.value for each in model.variables]
    signature = (lambda x: model(x)), {"x": tf.TensorSpec([None, 5, 3])}
    result = prelite.convert(save(tmp_path / "m", tracked, serving_default=signature), verify=False)
    assert [each.cell for each in result.report.layers] == [
        "lstm",
        "gru_reset_before",
        "gru",
        "simple",
    ]
    calls = [{"x": oracle.normal(batch, 5, 3)} for batch in (1, 3)]
    oracle.assert_matches(result.content, lambda x: {"output_0": model(x)}, calls)
