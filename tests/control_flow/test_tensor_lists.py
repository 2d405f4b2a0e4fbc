import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights
from prelite_passes.ir import walk

SEQUENCES = {"x": tf.TensorSpec([None, None, 3])}
CALLS = [
    {"x": oracle.normal(*shape, 3, seed=seed)}
    for seed, shape in enumerate([(1, 4), (3, 6), (3, 6), (2, 1)])
]


def fill(x, array, write):
    def body(i, array):
        return i + 1, write(array, i, tf.tanh(x[:, i] @ weights(3, 2)))

    return tf.while_loop(lambda i, _: i < tf.shape(x)[1], body, (0, array))[1]


def undeclared_shape(x):
    array = tf.TensorArray(tf.float32, tf.shape(x)[1])
    return fill(x, array, tf.TensorArray.write).stack()


def growing(x):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return fill(x, array, tf.TensorArray.write).stack()


def pushed(x):
    empty = tf.raw_ops.EmptyTensorList(
        element_shape=-1, max_num_elements=-1, element_dtype=tf.float32
    )
    full = fill(x, empty, lambda a, i, y: tf.raw_ops.TensorListPushBack(input_handle=a, tensor=y))
    return tf.raw_ops.TensorListStack(input_handle=full, element_shape=-1, element_dtype=tf.float32)


def some_unwritten(x):
    array = tf.TensorArray(tf.float32, 2 * tf.shape(x)[1])
    return fill(x, array, lambda array, i, y: array.write(2 * i, y)).stack()


def written_in_a_branch(x):
    def write(array, i, y):
        return tf.cond(i % 2 == 0, lambda: array.write(i, y), lambda: array.write(i, -y))

    return fill(x, tf.TensorArray(tf.float32, tf.shape(x)[1]), write).stack()


def read_back(x):
    array = fill(x, tf.TensorArray(tf.float32, tf.shape(x)[1]), tf.TensorArray.write)
    return array.read(array.size() - 1) + array.gather([0, 0])


def nested(x):
    return tf.map_fn(lambda row: tf.scan(lambda total, step: 0.5 * total + step, row), x)


CASES = [undeclared_shape, growing, pushed, some_unwritten, written_in_a_branch, read_back, nested]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    signatures = {case.__name__: (case, SEQUENCES) for case in CASES}
    return save(tmp_path_factory.mktemp("lists") / "model", **signatures)


@pytest.fixture(scope="module")
def converted(model):
    return prelite.convert(model, verify=False).content


@pytest.fixture(scope="module")
def lowered(model):
    module = prelite.load(model)
    prelite.Pipeline.parse("lower-tensor-lists,trim-library").run(module)
    prelite.save(module, model.with_name("lowered"))
    return module


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_converts_with_batch_and_time_open(model, converted, name):
    oracle.assert_matches(converted, oracle.source(model, name), CALLS, name)


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_the_lowered_model_runs_in_tensorflow(model, lowered, name):
    before, after = oracle.source(model, name), oracle.source(model.with_name("lowered"), name)
    for inputs in CALLS[:2]:
        np.testing.assert_allclose(after(**inputs)["output_0"], before(**inputs)["output_0"], 1e-6)


def test_no_list_is_left(lowered):
    ops = {node.op for function in lowered.all_functions() for node in walk(function)}
    assert not [op for op in ops if "TensorList" in op]


def test_items_of_different_shapes_stay_a_list(tmp_path):
    def ragged(x):
        array = tf.TensorArray(tf.float32, 2, infer_shape=False)
        return array.write(0, x[:, :1]).write(1, x).read(0)

    module = prelite.load(save(tmp_path / "model", serving_default=(ragged, SEQUENCES)))
    remarks = prelite.Pipeline.parse("lower-tensor-lists").run(module)
    assert [each.message for each in remarks.entries] == [
        "this TensorList stays: its items may differ in shape"
    ]
