import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import oracle
from fixtures.modules import save, weights
from prelite_passes.analysis.constants import constant_of
from prelite_passes.cleanup.input_shapes import parse_input_shape
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir import walk


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @tf.function(input_signature=[tf.TensorSpec([None, None, 3])], autograph=False)
    def running(x):
        steps = tf.transpose(x, [1, 0, 2])
        return tf.scan(lambda total, step: tf.tanh(total @ weights(3, 3)) + step, steps)

    def both(x, y):
        return {"of_x": running(x), "of_y": running(y)}

    specs = dict.fromkeys("xy", tf.TensorSpec([None, None, 3]))
    return save(tmp_path_factory.mktemp("pin") / "model", running, serving_default=(both, specs))


def pin(model, options):
    module = prelite.load(model)
    prelite.Pipeline.parse(f"pin-shapes{{{options}}}").run(module)
    return module


def test_each_call_of_a_shared_function_gets_its_own_shapes(model, tmp_path):
    module = pin(model, "batch-size=2 input-shape='x=?,4,3;y=5,6,3'")
    reserved = {
        tuple(constant_of(node.inputs[0], module))
        for function in module.functions
        for node in walk(function)
        if node.op == "TensorListReserve"
    }
    assert reserved == {(2, 3), (5, 3), (-1, 3)}  # The last is the object graph's, still open.

    prelite.save(module, tmp_path / "pinned")
    loaded = tf.saved_model.load(str(tmp_path / "pinned"))
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    assert (specs["x"].shape, specs["y"].shape) == ([2, 4, 3], [5, 6, 3])
    inputs = {"x": oracle.normal(2, 4, 3), "y": oracle.normal(5, 6, 3)}
    after = oracle.source(tmp_path / "pinned")(**inputs)
    for name, before in oracle.source(model)(**inputs).items():
        np.testing.assert_array_equal(after[name], before)
    assert loaded.tracked(oracle.normal(7, 2, 3)).shape == (2, 7, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("input-shape=z=1,2,3", "no input is named 'z'; the inputs are: x, y"),
        ("input-shape=x=1,2,4", r"the shape \[1,2,4\] does not fit 'x', which is \[\?,\?,3\]"),
        ("input-shape=x=1,2", "does not fit 'x'"),
        ("batch-size=0", "the batch size must be from 1"),
        ("batch-size=2 input-shape='x=1,2,3;y=1,2,3'", "fixes the batch of 'x' at 1"),
    ],
)
def test_shapes_that_do_not_fit(model, options, message):
    with pytest.raises(PreliteError, match=message):
        pin(model, options)


def test_flag_spellings():
    assert parse_input_shape("x=1,49,40") == ("x", (1, 49, 40))
    assert parse_input_shape("a:0=[?, -1, None, 2]") == ("a:0", (None, None, None, 2))
    assert parse_input_shape("s=") == ("s", ())
    for text in ("1,2", "=1", "x=0", "x=1,,2", "x=1.5", "x=99999999999", "x=²"):
        with pytest.raises(UsageError):
            parse_input_shape(text)
