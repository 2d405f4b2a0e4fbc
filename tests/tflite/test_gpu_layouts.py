"""The forms that the GPU gets wrong are gone afterwards, and the CPU's results are the same."""

from dataclasses import replace

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures import random_gpu_ops
from fixtures.small_files import Graph, read_ops
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.targets.table import Support
from prelite_passes.tflite.gpu_layouts import align_gpu_layouts


def aligned(program):
    align_gpu_layouts(module := read_tflite(program.content), new_context())
    return replace(program, content=write_tflite(module))


def filling_loop():
    """It writes tanh(x), tanh(tanh(x)) and so on into the rows of a buffer."""
    main = Graph()
    condition, body = Graph(main), Graph(main)

    def values(graph):
        return graph.input("i", (), "int32"), graph.input("x", (1, 3)), graph.input("rows", (5, 3))

    flag = condition.tensor(dtype="bool")
    condition.subgraph.outputs = [
        condition.op("LESS", values(condition)[0], np.array(4), results=[flag])
    ]
    step, x, rows = values(body)
    start, after = body.tensor((2,), "int32"), body.tensor(dtype="int32")
    body.op("PACK", step, np.array(0), options=schema.PackOptionsT(2), results=[start])
    body.op("ADD", step, np.array(1), options=schema.AddOptionsT(), results=[after])
    x = body.op("TANH", x, results=[body.tensor((1, 3))])
    rows = body.op("DYNAMIC_UPDATE_SLICE", rows, x, start, results=[body.tensor((5, 3))])
    body.subgraph.outputs = [after, x, rows]
    results = [main.tensor(dtype="int32"), main.tensor((1, 3)), main.tensor((5, 3))]
    options = schema.WhileOptionsT(condition.index, body.index)
    operands = np.array(0), main.input("x", (1, 3)), np.full((5, 3), 7.0)
    main.op("WHILE", *operands, options=options, results=results)
    return main.finish(y=results[2])


def test_a_loop_fills_its_buffer_behind_a_first_axis_and_never_reshapes_it():
    before = random_gpu_ops.with_answers(filling_loop(), [{"x": np.float32([[1, -2, 0.5]])}])
    after = aligned(before)
    assert before.rows(Support.WRONG)
    assert not after.rows(Support.WRONG)
    assert after.fault("interpreter") is None
    shapes = [op.inputs[1].data.tolist() for op in read_ops(after.content, "RESHAPE")]
    assert shapes == [[5, 3], [1, 1, 3]]


def test_random_ops_keep_their_results_and_lose_their_wrong_forms():
    programs = filter(None, map(random_gpu_ops.program, range(300)))
    wrong = [each for each in programs if each.rows(Support.WRONG)]
    left = 0
    for program in wrong:
        legal, default = program.legalized(), aligned(program)
        assert not legal.rows(Support.WRONG), str(program)
        assert (legal.fault("interpreter"), default.fault("interpreter")) == (None, None), str(
            program
        )
        left += bool(default.rows(Support.WRONG))
    assert 0 < left < len(wrong) * 2 / 3


def test_a_default_file_has_no_wrong_form_in_its_loop(tmp_path):
    def running_tanh(x):
        return {"y": tf.scan(lambda state, row: tf.tanh(state + row), x)}

    module = tf.Module()
    module.f = tf.function(running_tanh, input_signature=[tf.TensorSpec((6, 3), name="x")])
    tf.saved_model.save(module, str(tmp_path), module.f)
    x = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
    content = prelite.convert(tmp_path, verify=False).content
    program = random_gpu_ops.Program(content, [{"x": x}], [{"y": module.f(x)["y"].numpy()}])
    assert read_ops(content, "DYNAMIC_UPDATE_SLICE")
    assert not program.rows(Support.WRONG)
    assert program.fault("interpreter") is None
