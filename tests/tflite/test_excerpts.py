"""A file's excerpts, run one after another, give what the file gives."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures.small_files import runner
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.tflite.excerpts import Cutter, is_source

X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    """It has float16 weights, a variable, a loop, a branch, open sizes and an unread result."""
    weights = np.random.default_rng(1).normal(0, 0.2, (2, 64, 64)).astype(np.float32)
    model = tf.Module()
    model.offset = tf.Variable(X[0])

    @tf.function(input_signature=[tf.TensorSpec((None, 64))])
    def run(x):
        y = tf.tanh(x @ weights[0]) + model.offset
        with tf.name_scope("steps"):
            y = tf.while_loop(lambda i, _: i < 5, lambda i, y: (i + 1, y @ weights[1]), (0, y))[1]
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(y), lambda: y + x)
        model.offset.assign(y[0])
        return {"y": y, "best": tf.math.top_k(y, 2)[1]}

    tf.saved_model.save(model, folder := str(tmp_path_factory.mktemp("model")), signatures=run)
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16]
    return converter.convert()


def outputs_of(excerpt, arrays):
    interpreter = Interpreter(model_content=write_tflite(excerpt.module))
    ports = list(zip(interpreter.get_input_details(), excerpt.inputs, strict=True))
    for port, value in ports:
        interpreter.resize_tensor_input(port["index"], arrays[value].shape)
    interpreter.allocate_tensors()
    for port, value in ports:
        interpreter.set_tensor(port["index"], arrays[value])
    interpreter.invoke()
    found = (interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details())
    return dict(zip(excerpt.outputs, found, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_cutting_anywhere_keeps_the_results(content, seed):
    before = write_tflite(module := read_tflite(content))
    (entry,) = entry_points(module).values()
    ops = [node for node in opcodes.operators(entry.function) if not is_source(node)]
    cuts = np.flatnonzero(np.random.default_rng(seed).random(len(ops)) >= seed / 8)
    x = X * (-1) ** seed
    arrays, cutter = {entry.inputs["x"]: x}, Cutter(module, entry.function)
    for part in np.split(np.array(ops), cuts):
        arrays |= outputs_of(cutter.excerpt(list(part)), arrays)
    for name, expected in runner(content)(x=x).items():
        np.testing.assert_allclose(arrays[entry.outputs[name]], expected, atol=1e-5)
    assert write_tflite(module) == before


def test_a_loop_is_profiled_with_its_body(content):
    result = prelite.inspect(content, profile=True, verify=False)
    (loop,) = (layer for layer in result.profile if "WHILE" in layer.ops)
    assert loop.ops["FULLY_CONNECTED"] == 1 and loop.bytes >= 2 * 64 * 64 and loop.microseconds
    assert not any("DEQUANTIZE" in layer.ops for layer in result.profile)
