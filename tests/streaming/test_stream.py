import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import loops, oracle
from fixtures.modules import save, weights
from prelite_passes.errors import PreliteError

STEPS = 50


def exported(library, folder, make_layers, **input_options):
    library.utils.set_random_seed(0)
    x = y = library.Input((STEPS, 3), name="x", **input_options)
    for layer in make_layers(library.layers):
        y = layer(y)
    model = library.Model(x, {"y": y})
    spec = tf.TensorSpec(x.shape, name="x")
    if library is keras:
        model.export(folder, verbose=False, input_signature=[spec])
    else:
        states = [s for each in model.layers if each.stateful for s in each.states]
        save(folder, [*model.variables, *states], serving_default=(lambda x: model(x), {"x": spec}))
    return model


def stream(content, x, length, signature="serving_default"):
    runner = Interpreter(model_content=content).get_signature_runner(signature)
    details = runner.get_input_details()
    states = {k: np.zeros((len(x), d["shape"][1]), "f") for k, d in details.items() if k != "x"}
    results = []
    for start in range(0, x.shape[1], length):
        results.append(runner(x=x[:, start : start + length], **states))
        states = {key: results[-1][key] for key in states}
    return results


def stack(layers):
    return [
        layers.Masking(),
        layers.Dense(4),
        layers.LSTM(5, return_sequences=True, name="lstm"),
        layers.GRU(4, return_sequences=True, name="gru"),
        layers.Dense(2, activation="softmax"),
    ]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_single_steps_and_blocks_equal_the_whole_sequence(library, tmp_path):
    model = exported(library, tmp_path / "model", stack)
    result = prelite.convert(tmp_path / "model", streaming=True)
    assert result.report.verification.status == "passed"
    assert {"lstm_h", "lstm_c", "gru_h"} <= {*result.report.signatures["serving_default"].inputs}
    x = oracle.normal(2, STEPS, 3)
    x[0, 20:23] = 0
    for length in 1, 7:
        chunks = [each["y"] for each in stream(result.content, x, length)]
        np.testing.assert_allclose(np.concatenate(chunks, 1), model(x)["y"], 0, 1e-4)


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    def summary(x):
        return loops.plain(x)[-1] @ weights(4, 2)

    cases = {
        "summary": summary,
        "mean": lambda x: tf.reduce_mean(loops.plain(x), 0),
        "by_length": lambda x: loops.plain(x / tf.cast(tf.shape(x)[1], tf.float32)),
        "flat": lambda x: x + 1,
    }
    open_time = {"x": tf.TensorSpec([None, None, 3])}
    signatures = {name: (case, open_time) for name, case in cases.items()}
    return save(tmp_path_factory.mktemp("streams") / "model", **signatures)


def test_a_stream_starts_from_zeros_whatever_the_initial_state(by_hand):
    options = {"signatures": ["summary"], "input_shapes": {"x": (2, 1, 3)}}
    content = prelite.convert(by_hand, streaming=True, **options).content
    assert "WHILE" not in oracle.ops(content)
    x = oracle.normal(2, 4, 3)
    expected = oracle.source(by_hand, "summary")(x=x)["output_0"]
    np.testing.assert_allclose(stream(content, x, 1, "summary")[-1]["output_0"], expected, 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mean", "the output 'output_0': Mean .* takes all the steps at once"),
        ("by_length", "uses the length of the whole sequence"),
        ("flat", "no LSTM, GRU or simple RNN"),
    ],
)
def test_what_chunks_would_change_is_refused(by_hand, name, message):
    with pytest.raises(PreliteError, match=message):
        prelite.convert(by_hand, signatures=[name], streaming=True, verify=False)


def test_a_layer_that_looks_ahead_is_named(tmp_path):
    exported(keras, tmp_path / "model", lambda k: [k.Bidirectional(k.GRU(2, name="reader"))])
    with pytest.raises(PreliteError, match=r"layer 'backward_reader'.*runs backwards in time"):
        prelite.convert(tmp_path / "model", streaming=True, verify=False)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_stateful_model_keeps_its_state_between_calls(library, tmp_path):
    def layers(k):
        return [k.LSTM(4, stateful=True, return_sequences=True), k.GRU(2, stateful=True)]

    model = exported(library, tmp_path / "model", layers, batch_size=1)
    calls = [{"x": oracle.normal(1, STEPS, 3, seed=seed) / 9} for seed in range(3)]
    expected = [model(call["x"])["y"].numpy() for call in calls]
    answers = iter(expected)
    content = prelite.convert(tmp_path / "model", batch_size=1).content
    oracle.assert_matches(content, lambda x: {"y": next(answers)}, calls)

    content = prelite.convert(tmp_path / "model", batch_size=1, streaming=True).content
    assert "ASSIGN_VARIABLE" not in oracle.ops(content)
    results = stream(content, np.concatenate([call["x"] for call in calls], 1), STEPS)
    np.testing.assert_allclose([each["y"] for each in results], expected, 0, 1e-4)
