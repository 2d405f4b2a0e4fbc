import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import fusable, oracle
from fixtures.modules import save, weights

FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
SPECS = {"x": tf.TensorSpec([None, 6, 3])}
WEIGHTS = [weights(3, 16), weights(4, 16), weights(16)]


def tagged(body=fusable.lstm, name="lstm_mine"):
    tag = {"api_implements": name, "time_major": False, "go_backwards": False}
    function = tf.function(body, autograph=False, experimental_attributes=tag)
    return lambda x, h, c: function(x, *map(tf.convert_to_tensor, [h, c, *WEIGHTS]))


def constant(x, value):
    return tf.zeros([tf.shape(x)[0], 4]) + value


def convert(tmp_path, function, variables=()):
    folder = save(tmp_path / "model", variables, serving_default=(function, SPECS))
    result = prelite.convert(folder, batch_size=2, verify=False)
    calls = [{"x": oracle.normal(2, 6, 3, seed=seed)} for seed in range(3)]
    oracle.assert_matches(result.content, oracle.source(folder), calls)
    return result


def test_every_kind_of_initial_state_fuses(tmp_path):
    learned = tf.Variable(weights(1, 4))
    lstm = tagged()

    def model(x):
        shared = tf.tanh(x[:, 0] @ weights(3, 4))
        zero, large = constant(x, 0), constant(x, 30)
        return {
            "zero": lstm(x, zero, zero)[1],
            "past_the_clip": lstm(x, zero, large)[0],
            "learned": lstm(x, tf.tile(learned, [tf.shape(x)[0], 1]), zero)[2],
            "h_is_c": lstm(x, shared, shared)[1],
            "shared_with_a_layer": lstm(-x, shared, large)[1],
            "state": shared,
        }

    result = convert(tmp_path, model, learned)
    assert oracle.ops(result.content)[FUSED] == 5
    assert [layer.form for layer in result.report.layers] == ["fused"] * 5


def test_other_readers_of_a_constant_state_keep_its_value(tmp_path):
    state = weights(2, 4)
    convert(tmp_path, lambda x: tagged()(x, state, state)[0] * state)


def test_a_used_cell_state_is_not_fused(tmp_path):
    result = convert(tmp_path, lambda x: tagged()(x, constant(x, 0), constant(x, 0))[3])
    assert FUSED not in oracle.ops(result.content)
    assert "final cell state is used" in result.report.layers[0].reason


def swapped_gates(x, h, c, kernel, recurrent_kernel, bias):
    turned = (tf.roll(each, 4, -1) for each in (kernel, recurrent_kernel, bias))
    return fusable.lstm(x, h, c, *turned)


def clipped_cell(x, h, c, *rest):
    return fusable.lstm(x, h, tf.clip_by_value(c, -3, 3), *rest)


@pytest.mark.parametrize("body", [swapped_gates, clipped_cell])
def test_a_wrong_tag_is_not_believed(tmp_path, body):
    def model(x):
        return tagged(body)(x, constant(x, 0), 9 * x[:, 0] @ weights(3, 4))[1]

    result = convert(tmp_path, model)
    assert FUSED not in oracle.ops(result.content)
    (warning,) = [each for each in result.report.remarks if each.severity == "warning"]
    assert "is tagged as an LSTM, but" in warning.message


def twins(name, cpu):
    """Returns the GPU twin, whose op TFLite lacks, after putting both into the graph."""

    def tag(device):
        return {"api_implements": name, "api_preferred_device": device}

    def call(x):
        tf.function(cpu, experimental_attributes=tag("CPU")).get_concrete_function(x).add_to_graph()
        return tf.function(tf.math.digamma, experimental_attributes=tag("GPU"))(x)

    return call


def test_composites_fuse_beside_a_switched_call(tmp_path):
    table = tf.Variable(weights(9, 3))

    @tf.function(experimental_implements="embedding_matmul")
    def lookup(table, ids):
        return tf.one_hot(ids, 9) @ table

    def model(ids):
        x = twins("scale", lambda x: 2 * x)(lookup(table.read_value(), ids))[None]
        return tagged()(x, tf.zeros([1, 4]), tf.zeros([1, 4]))[1]

    specs = {"ids": tf.TensorSpec([6], tf.int32)}
    result = prelite.convert(save(tmp_path / "model", table, serving_default=(model, specs)))
    assert {FUSED, "EMBEDDING_LOOKUP"} <= oracle.ops(result.content).keys()

    def expected(ids):
        zero = np.zeros((1, 4), np.float32)
        return {"output_0": fusable.lstm(2 * table.numpy()[ids][None], zero, zero, *WEIGHTS)[1]}

    calls = [{"ids": np.array([8, 0, 3, 3, 1, last], np.int32)} for last in range(3)]
    oracle.assert_matches(result.content, expected, calls)


def test_a_switch_on_the_device_takes_the_cpu_branch(tmp_path):
    def model(x):
        index = tf.raw_ops.DeviceIndex(device_names=["GPU", "CPU"])
        return tf.switch_case(index, [lambda: tf.math.digamma(x), lambda: 2 * x, lambda: 3 * x])

    result = prelite.convert(save(tmp_path / "model", serving_default=(model, SPECS)))
    calls = [{"x": oracle.normal(2, 6, 3)}]
    oracle.assert_matches(result.content, lambda x: {"output_0": 2 * x}, calls)
