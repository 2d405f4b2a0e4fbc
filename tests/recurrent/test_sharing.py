"""Layers that share a loop, and loops of several steps an iteration, held against Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import prelite
from fixtures import graphs, loops, oracle, sessions
from fixtures.streams import network
from prelite.formats import io


def converted(model, batch=2, **options):
    """Every output matches, on noise and then on values that saturate the gates."""
    result = prelite.convert(model, batch_size=batch, verify=False, **options)

    def expected(x):
        outputs = keras.tree.flatten(model(x))
        return {f"output_{number}": np.array(each) for number, each in enumerate(outputs)}

    calls = [{"x": oracle.normal(batch, *model.input_shape[1:], seed=n) * n} for n in (1, 1000, 2)]
    oracle.assert_matches(result.content, expected, calls)
    return result


def groups(result):
    return sorted(len(layer.shared_with) + 1 for layer in result.report.layers)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_stack_shares_one_loop(seed):
    random = np.random.default_rng(seed)
    kind, options = [
        (layers.LSTM, {}),
        (layers.GRU, {}),
        (layers.GRU, {"reset_after": False}),
        (layers.SimpleRNN, {}),
    ][seed % 4]
    depth, steps = int(random.integers(2, 5)), [1, 36, 67, 96, 288, 5, 64, 18][seed]

    def stack(x):
        outputs, y = [], x
        for _ in range(depth):
            units, has_start = int(random.integers(2, 6)), seed > 3 and random.random() < 0.5
            layer = kind(units, return_sequences=True, return_state=True, **options)
            count = 1 + (kind is layers.LSTM)
            starts = [layers.Dense(units, "tanh")(x[:, 0]) for _ in range(count)]
            y, *states = layer(y, initial_state=starts if has_start else None)
            outputs += [each for each in (y, *states) if seed and random.random() < 0.4]
        return [*outputs, y[:, -1] if seed % 2 else y * 2]

    result = converted(network((steps, 3), stack), recurrent="shared")
    assert groups(result) == [depth] * depth
    assert {layer.form for layer in result.report.layers} == {"shared"}


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_both_directions_share_a_loop_in_each_layer_of_a_stack(kind):
    stack = [layers.Bidirectional(kind(4, return_sequences=more)) for more in (True, False)]
    result = converted(network((64, 3), *stack), recurrent="shared")
    assert groups(result) == [2] * 4
    assert oracle.ops(result.content)["WHILE"] == 2


def test_layers_with_other_ops_between_them_keep_their_own_loops():
    def gru(**options):
        return layers.GRU(3, return_sequences=True, **options)

    stack = gru(), gru(go_backwards=True), layers.Dense(3), gru(), gru(activation="relu")
    assert groups(converted(network((16, 3), *stack), recurrent="shared")) == [1] * 4


def test_a_layer_that_starts_from_another_does_not_share_its_loop():
    def pair(x):
        return layers.GRU(3)(x, initial_state=layers.GRU(3)(x))

    assert groups(converted(network((16, 3), pair), recurrent="shared")) == [1, 1]


@pytest.fixture(scope="module")
def two_grus():
    return network((32, 3), layers.GRU(4, return_sequences=True), layers.GRU(4))


@pytest.mark.parametrize(
    ("options", "size"), [({}, 2), ({"recurrent": "loop"}, 1), ({"runtime": "micro"}, 1)]
)
def test_auto_shares_small_loops_but_not_for_micro(two_grus, options, size):
    result = converted(two_grus, 1, **options)
    assert groups(result) == [size] * 2
    assert {layer.form for layer in result.report.layers} == {"loop"}


def test_a_nan_stays_in_its_own_row(two_grus):
    x = oracle.normal(2, 32, 3)
    x[0, 5] = np.nan
    interpreter = Interpreter(model_content=converted(two_grus, recurrent="shared").content)
    runner = interpreter.get_signature_runner("serving_default")
    np.testing.assert_allclose(runner(x=x)["output_0"][1], two_grus(x)[1], atol=1e-5)


def test_fastest_times_the_shared_loop_too(two_grus):
    result = converted(two_grus, recurrent="fastest")
    names = [layer.name for layer in result.report.layers]
    assert [each.layer for each in result.report.timings if each.form == "shared"] == names
    again = converted(two_grus, recurrent=";".join(result.report.reproduce[1::2]))
    assert again.content == result.content


@pytest.mark.parametrize("form", ["graphdef", "regions"])
def test_layers_that_cannot_be_moved_get_a_loop_each(form):
    """One graph holds a TensorFlow 1 branch, and in the other the layers stand in a region."""

    def pair(x):
        return loops.textbook_gru(x) + loops.textbook_gru(x[:, ::-1])

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, 16, 3], "x")
        if form == "regions":
            y = tf.cond(x[0, 0, 0] < 100, lambda: pair(x), lambda: tf.zeros([16, 1, loops.UNITS]))
        else:
            y = tf.raw_ops.Switch(data=pair(x), pred=True)[1]
        tf.identity(y, "y")
    before, x = graph.as_graph_def(add_shapes=True), oracle.normal(1, 16, 3)
    module = graphs.load(before, fetches=["y"])
    start = "tf-functional-control-flow-to-regions," * (form == "regions")
    prelite.Pipeline.parse(f"{start}lower-recurrences").run(module)
    prelite.Pipeline.parse("outline-regions").run(module)
    after = type(before).FromString(io.dumps(module, "graphdef"))
    np.testing.assert_allclose(
        sessions.run(after, "y:0", x=x), sessions.run(before, "y:0", x=x), atol=1e-5
    )
