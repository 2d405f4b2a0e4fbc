"""Branches and loops whose results share a tensor."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import oracle, random_models
from fixtures.modules import save


def twice(dtype):
    def function(x):
        one, other = (lambda f=f: (tf.cast(f(x), dtype),) * 2 for f in (tf.abs, tf.nn.relu))
        first, second = tf.cond(x[0, 0] > 0, one, other)
        return {"a": tf.cast(first, tf.float32) + 1, "b": tf.cast(second, tf.float32) * 2}

    return function


def rotation(x):
    step = lambda n, a, b, c: (n + 1, c, a, b)  # noqa: E731
    _, *values = tf.while_loop(lambda n, *_: n < 2, step, (0, x, x * 2, x + 5))
    return dict(zip("abc", values, strict=True))


def two_term_filter(x):
    return {"y": tf.scan(lambda s, u: (u + 1.2 * s[0] - 0.5 * s[1], s[0]), x, (x[0], x[0]))[0]}


def size_from_a_branch(x):
    return {"n": tf.cond(x[0, 0] > 0, lambda: tf.shape(x)[0], lambda: tf.shape(x)[0] * 3)}


def three_ways(x):
    index = tf.cast(x[0, 0] * 3, tf.int32)
    first, second = tf.switch_case(index, [lambda: (x, x), lambda: (-x, -x), lambda: (x * x,) * 2])
    return {"a": first + 1, "b": second * 2}


CASES = {
    **{f"twice_{dtype}": twice(dtype) for dtype in ("float32", "int32", "int64", "bool", "int8")},
    **{f.__name__: f for f in (rotation, two_term_filter, size_from_a_branch, three_ways)},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    signatures = {name: (case, {"x": tf.TensorSpec([None, 4])}) for name, case in CASES.items()}
    model = save(tmp_path_factory.mktemp("aliasing") / "model", **signatures)
    return model, prelite.convert(model, verify=False).content


@pytest.mark.parametrize("name", CASES)
def test_each_result_gets_its_own_value(converted, name):
    model, content = converted
    calls = [{"x": oracle.normal(rows, 4, seed=n) * 2} for n, rows in enumerate([5, 5, 2, 7, 3, 3])]
    oracle.assert_matches(content, oracle.source(model, name), calls, name)


def test_finishing_again_changes_nothing(converted):
    assert prelite.finish(converted[1]).content == converted[1]


def test_an_output_may_become_empty(tmp_path):
    positive = (lambda x: {"at": tf.where(x > 0)}, {"x": tf.TensorSpec([3])})
    content = prelite.convert(save(tmp_path, serving_default=positive), verify=False).content
    run = Interpreter(model_content=content).get_signature_runner()
    assert [run(x=np.float32(x))["at"].tolist() for x in ([0, 1, 0], [0, 0, 0])] == [[[1]], []]


def test_random_models_agree_with_tensorflow(tmp_path):
    assert random_models.compare(range(20, 32), tmp_path) == {}
