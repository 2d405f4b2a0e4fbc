"""Programs that the stock converter gets wrong, and their neighbours that it gets right."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import modules, oracle
from fixtures.fuzz_converter import Program, Programs, compare, random_programs
from prelite.formats.tflite.reader import read_tflite
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import signatures_of

relu, normalize, transpose = tf.nn.relu, tf.math.l2_normalize, tf.transpose


def over_norm(x, **axes):
    return x / tf.sqrt(tf.reduce_sum(tf.square(x), **axes))


def dense(d, x, units):
    return x @ d.weights(x.shape[-1], units) + d.weights(units)


def convolved(d):
    return tf.nn.conv2d(d.input(1, 3, 3, 2), d.weights(1, 1, 2, 3), 1, "SAME")


def upsampled(d):
    return tf.nn.conv2d_transpose(d.input(1, 2, 2, 2), d.weights(2, 2, 3, 2), [1, 4, 4, 3], 2)


def log_softmax_of_relu(x):
    shifted = relu(x - tf.reduce_max(x, -1, True))
    return shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, True))


def backwards(d):
    start = d.input(1, dtype=tf.int32) + 3
    return tf.strided_slice(d.input(9), start, start - 2, [-1])


def restacked(x):
    return tf.stack([tf.reshape(x[at : at + 1], []) for at in range(3)])


def flat(x):
    return tf.reshape(x, [-1])


WRONG_IN_STOCK = {
    "relu_of_two_inputs": lambda d: relu(d.input(2, 8) @ d.input(8, 4)),
    "relu6_with_open_batch": lambda d: tf.nn.relu6(d.input("n", 8) @ d.input(8, 4)),
    "clip_behind_reshape": lambda d: tf.clip_by_value(flat(d.input(2, 8) @ d.input(8, 4)), -1, 1),
    "relu_between_products": lambda d: tf.matmul(
        relu(transpose(d.input(2, 3, 3), [0, 2, 1]) @ d.weights(3, 3)), d.input(2, 3, 3), True
    ),
    "open_product_between_transposes": lambda d: tf.matmul(
        transpose(d.input("n", 4, 2), [0, 2, 1]) @ d.weights(4, 2), d.input("n", 2, 3), True
    ),
    "reshapes_around_adjoint": lambda d: tf.reshape(
        tf.matmul(tf.reshape(d.input(1, 2, 2, 4), [1, 4, 4]), d.input(1, 4, 3), True), [1, 2, 2, 3]
    ),
    "reshaped_transpose_as_factor": lambda d: (
        d.input(4, 2, 3) @ tf.reshape(transpose(d.input(3, 3, 2, 2), [2, 3, 0, 1]), [4, 3, 3])
    ),
    "einsum_of_inputs": lambda d: tf.einsum("bca,dec->abed", d.input(4, 4, 4), d.input(5, 2, 4)),
    "l2_with_own_epsilon": lambda d: normalize(d.input(2, 4), -1, 1e-4),
    "l2_with_no_epsilon": lambda d: over_norm(d.input("n", 4), axis=-1, keepdims=True),
    "l2_of_keras": lambda d: normalize(d.input(2, 3) @ d.weights(3, 4), -1, 1e-24),
    "l2_of_matrix": lambda d: normalize(d.input(3, 5)),
    "l2_of_column": lambda d: normalize(d.input(4, 1)),
    "l2_with_scalar_norm": lambda d: over_norm(d.input(3, 5)),
    "l2_along_rows": lambda d: over_norm(d.input(4, 4), axis=-1),
    "shift_of_one_element": lambda d: dense(d, d.input(1, 3) + d.weights(1), 1),
    "shift_that_widens": lambda d: dense(d, d.input(5, 1) + d.weights(4), 3),
    "bias_that_adds_axis": lambda d: convolved(d) + d.weights(1, 1, 1, 1, 3),
    "axis_added_after_relu": lambda d: relu(dense(d, d.input(2, 3), 2)) + d.weights(1, 1, 2),
    "scalar_after_transposed_convolution": lambda d: upsampled(d) + 2.0,
    "maximum_that_widens": lambda d: tf.maximum(d.input(3, 1), tf.zeros([3, 4])),
    "sigmoid_that_widens": lambda d: tf.ones([3, 4]) / (tf.exp(-d.input(3, 1)) + 1.0),
    "relu_in_log_softmax": lambda d: log_softmax_of_relu(d.input(2, 4)),
    "negative_one_hot": lambda d: tf.cast(tf.one_hot(d.input(4, dtype="int32"), 3, 1, -1), "float"),
    "constant_minus_transpose": lambda d: 1.0 - transpose(d.input(2, 3)),
    "constant_over_transpose": lambda d: 2.0 / tf.exp(transpose(d.input(2, 3))),
    "transposes_that_differ": lambda d: transpose(
        tf.reshape(transpose(d.input(1, 2, 2, 2), [0, 2, 3, 1]), [2, 2, 2]), [1, 2, 0]
    ),
    "open_reshape_between_transposes": lambda d: transpose(
        tf.reshape(transpose(d.input("n", 4)), [2, 2, -1]), [2, 1, 0]
    ),
    "inferred_size_between_transposes": lambda d: transpose(
        tf.reshape(transpose(d.input(4, 4)), [4, 2, -1]), [1, 0, 2]
    ),
    "squeeze_of_last_axis": lambda d: tf.squeeze(transpose(d.input(1, 3, 4), [2, 1, 0]), -1),
    "tile_of_open_axis": lambda d: tf.tile(d.input("n", 2), [2, 1]) + d.input("one", 2),
    "flattened_open_sizes": lambda d: flat(d.input("n", "m")) + flat(d.input("m", "n")),
    "slice_backwards": backwards,
    "slice_past_end": lambda d: d.input(3, 2)[1:5, 0:5],
    "slice_past_open_end": lambda d: d.input("n")[0:5],
    "first_elements_stacked": lambda d: restacked(d.input(5)),
}
RIGHT_IN_STOCK = {
    "l2": lambda d: normalize(d.input("n", 4), -1),
    "l2_of_one_row": lambda d: normalize(d.input(1, 4)),
    "dense_with_relu": lambda d: relu(dense(d, d.input(2, 3) * 2.0 + d.weights(3), 4)),
    "relu_of_transposed_input": lambda d: relu(transpose(d.input(3, 2)) @ d.weights(3, 4)),
    "scaled_convolution": lambda d: tf.nn.relu6(convolved(d) * d.weights(1) + d.weights(3)),
    "transposes_that_cancel": lambda d: transpose(
        tf.reshape(transpose(d.input(1, 2, 2, 2), [0, 2, 3, 1]), [2, 2, 2]), [2, 0, 1]
    ),
}
OPS = {
    "l2": "l2_normalization",
    "l2_of_one_row": "l2_normalization",
    "dense_with_relu": "fully_connected",
    "relu_of_transposed_input": "transpose fully_connected",
    "scaled_convolution": "conv_2d",
    "transposes_that_cancel": "reshape",
    "l2_of_keras": "fully_connected mul l2_normalization",
    "relu_of_two_inputs": "batch_matmul relu",
    "shift_of_one_element": "fully_connected",
    "shift_that_widens": "add fully_connected",
    "scalar_after_transposed_convolution": "transpose_conv",
    "constant_minus_transpose": "transpose sub",
    "slice_past_open_end": "strided_slice",  # Without XNNPACK, a SLICE would fail.
}
PROGRAMS = {name: Program(build) for name, build in (WRONG_IN_STOCK | RIGHT_IN_STOCK).items()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    model = Programs(PROGRAMS, tmp_path_factory.mktemp("guards") / "model")
    return model, prelite.convert(model.folder, verify=False).content


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_tensorflows_results(converted, name):
    model, content = converted
    assert model.difference(name, content) == ""


def test_guards_cost_no_ops(converted):
    content = converted[1]
    assert "MIRROR_PAD" not in oracle.ops(content)
    module = read_tflite(content)
    found = {}
    for name in OPS:
        nodes = signatures_of(module)[name].function.body.nodes
        operators = (node.op for node in nodes if node.op not in opcodes.PSEUDO_OPS)
        found[name] = " ".join(op.removeprefix("tfl.") for op in operators)
    assert found == OPS


def test_the_fuzzer_notices_another_programs_results(converted, tmp_path):
    other = Programs(
        {"l2": Program(lambda d: normalize(d.input("n", 4), -1, 1e-9))}, tmp_path / "m"
    )
    assert other.difference("l2", converted[1]).startswith("call 4")


def test_random_programs_agree_with_tensorflow():
    assert compare(random_programs(range(13))) == {}


def test_a_guarded_model_is_quantized_for_micro(tmp_path):
    def layer(a, b):
        unit = over_norm(a, axis=-1, keepdims=True)
        return {"y": 1.0 - transpose(relu(a @ (b @ modules.weights(4, 5)))), "unit": unit}

    specs = {"a": tf.TensorSpec([6, 6]), "b": tf.TensorSpec([6, 4])}
    folder = modules.save(tmp_path / "model", serving_default=(layer, specs))
    rng = np.random.default_rng(0)
    samples = [
        {name: rng.uniform(-1, 1, spec.shape).astype(np.float32) for name, spec in specs.items()}
        for _ in range(30)
    ]
    flags = {"quantize": "int8", "runtime": "micro", "verify": False}
    content = prelite.convert(folder, calibration=samples, **flags).content
    assert (oracle.ops(content)["MIRROR_PAD"], oracle.ops(content)["L2_NORMALIZATION"]) == (0, 1)
    oracle.assert_matches(content, oracle.source(folder), samples[:3], limit=0.05)
