"""Loops that fill long lists, held against TensorFlow on either side of a block's end."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights

KERNEL = weights(3, 3)


def cell(state, row):
    return tf.sin(state @ KERNEL + row)


def steps_of(x):
    return tf.transpose(x, [1, 0, 2])


def from_a_start(x):
    return tf.scan(cell, steps_of(x), tf.ones_like(x[:, 0]))


def from_the_first_row(x):
    return tf.scan(cell, steps_of(x))


def backwards(x):
    return tf.scan(cell, steps_of(x), reverse=True)


def two_lists(x):
    types = tf.float32, tf.int64
    rows, best = tf.map_fn(lambda row: (row * 2, tf.argmax(row, 1)), steps_of(x), types)
    return rows + tf.cast(best, tf.float32)[..., None]


def until_large(x, array):
    def body(i, total, array):
        return i + 1, total + tf.abs(x[0, i, 0]), array.write(i, x[:, i] + total)

    def goes_on(i, total, _):
        return (i < tf.shape(x)[1]) & (total < 60)

    return tf.while_loop(goes_on, body, (0, 0.0, array))[2].stack()


def stops_early(x):
    return until_large(x, tf.TensorArray(tf.float32, tf.shape(x)[1]))


def grows(x):
    return until_large(x, tf.TensorArray(tf.float32, 0, dynamic_size=True))


def outgrows(x):
    return until_large(x, tf.TensorArray(tf.float32, 20, dynamic_size=True))


CASES = [from_a_start, from_the_first_row, backwards, two_lists, stops_early, grows, outgrows]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    spec = {"x": tf.TensorSpec([None, None, 3])}
    signatures = {case.__name__: (case, spec) for case in CASES}
    model = save(tmp_path_factory.mktemp("blocks") / "model", **signatures)
    return model, prelite.convert(model, verify=False)


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_any_length_gives_the_same_items(converted, name):
    model, result = converted
    sizes = [(2, 1), (1, 2), (3, 16), (2, 64), (2, 65), (1, 128), (2, 203)]
    calls = [{"x": oracle.normal(*size, 3, seed=seed)} for seed, size in enumerate(sizes)]
    oracle.assert_matches(result.content, oracle.source(model, name), calls, name)


def test_each_of_them_is_blocked(converted):
    assert converted[1].report.counts["loops blocked"] == len(CASES)


@pytest.mark.parametrize("case", [from_the_first_row, backwards, stops_early])
def test_a_fixed_length_stays_fixed_for_micro(tmp_path, case):
    model = save(tmp_path, serving_default=(case, {"x": tf.TensorSpec([1, 101, 3])}))
    result = prelite.convert(model, runtime="micro")
    assert result.report.counts["loops blocked"] == 1
    oracle.assert_matches(result.content, oracle.source(model), [{"x": oracle.normal(1, 101, 3)}])


def test_a_loop_that_writes_a_variable_still_does(tmp_path):
    holder = tf.Module()
    holder.total = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def run(x):
        return tf.map_fn(holder.total.assign_add, x, parallel_iterations=1)

    tf.saved_model.save(holder, str(tmp_path), signatures=run)
    result = prelite.convert(tmp_path, verify=False)
    assert result.report.counts["loops blocked"] == 1
    calls = [{"x": np.arange(70, dtype=np.float32)}] * 2
    oracle.assert_matches(result.content, oracle.source(tmp_path), calls)
