"""Whatever the analysis claims to know must be what TensorFlow computes."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import graphs, oracle, sessions
from prelite.driver.context import new_context
from prelite_passes.analysis.inference import Analysis


def last(x):
    return tf.shape(x)[-1]


STEPS = [
    lambda x: tf.transpose(x, [2, 0, 1]),
    lambda x: tf.reshape(x, [-1, 1, last(x)]),
    lambda x: tf.reshape(x, [tf.shape(x)[0], -1, last(x)]),
    lambda x: tf.concat([x, x[:, :1]], 1),
    lambda x: tf.stack([x[0], x[-1]], -1),
    lambda x: x[::-1, ..., ::2],
    lambda x: x[:, -1, None],
    lambda x: x[: last(x)],
    lambda x: tf.slice(x, [0, 0, 0], [-1, 1, -1]),
    lambda x: tf.tile(x, [1, 2, 1]),
    lambda x: tf.reduce_sum(x, -2, keepdims=True) + x[:1],
    lambda x: tf.expand_dims(tf.reduce_max(x, 0), -1),
    lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0]]),
    lambda x: tf.matmul(x, x, transpose_b=True),
    lambda x: tf.gather(x, [0, 0, 0], axis=-1),
    lambda x: tf.split(tf.tile(x, [1, 1, 3]), [1, -1], 2)[1],
    lambda x: tf.fill(tf.reverse(tf.shape(x), [0]), 2.0),
    lambda x: tf.zeros_like(x) + tf.cast(tf.range(last(x)), tf.float32),
    lambda x: tf.nn.max_pool1d(x, 2, 2, "SAME"),
    lambda x: tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: tf.tile(x, [2, 1, 1])),
    lambda x: tf.while_loop(
        lambda i, y: i < 2,
        lambda i, y: (i + 1, tf.concat([y, x], 0)),
        (0, x),
        (tf.TensorShape([]), tf.TensorShape([None] * 3)),
    )[1],
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.tuples(*[st.booleans()] * 3))
def test_shapes_symbols_and_constants_are_true(steps, is_open):
    sizes = (2, 3, 4)
    with tf.Graph().as_default() as graph:
        shape = [None if hidden else size for hidden, size in zip(is_open, sizes, strict=True)]
        x = tf.compat.v1.placeholder(tf.float32, shape, "x")
        for step in steps:
            x = step(x)
    module = graphs.load(graph.as_graph_def())
    analysis = Analysis(module, new_context())
    values = [value for node in module.graph.body.nodes for value in node.outputs]
    names = [f"{value.node.name}:{value.index}" for value in values]
    arrays = sessions.run(graph.as_graph_def(), names, x=oracle.normal(*sizes))
    symbols = {}
    for value, array in zip(values, arrays, strict=True):
        fact = analysis[value]
        claims = [] if fact.dims is None else list(zip(fact.dims, array.shape, strict=True))
        if fact.elements is not None:
            claims += zip(fact.elements.flat, array.flat, strict=True)
        for claim, size in claims:
            if claim is not None:
                assert size == (
                    claim if isinstance(claim, int) else symbols.setdefault(claim, size)
                )
        if fact.constant:
            np.testing.assert_allclose(fact.array, array, rtol=1e-6)
    if x.shape.is_fully_defined():
        assert analysis[values[names.index(x.name)]].sizes == tuple(x.shape)
