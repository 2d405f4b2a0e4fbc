"""Files for a Cortex-M: their arena, and the ops that CMSIS-NN would refuse or get wrong."""

import itertools
from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from keras import layers

import prelite
from fixtures import quantizing, small_files
from fixtures.modules import save
from fixtures.streams import network
from fixtures.tflite_examples import module_of
from prelite.common.calls import Call
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.runtimes import cortex_m, litert
from prelite_passes.ir import Type
from prelite_passes.ir.tfl import opcodes
from prelite_passes.ir.types import FLOAT32
from prelite_passes.optimization.optimize import Optimize
from prelite_passes.targets.cmsis_nn_memory import Build
from prelite_passes.targets.micro import MICRO
from prelite_passes.tflite.legalize import Legalize


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def file_of(shape, body, mode="int8"):
    content = write_tflite(module_of([Type(FLOAT32, shape)], lambda b, x: [body(b, x)]))
    samples = small_files.samples_of(x0=normal(4, *shape))
    return quantizing.quantized(content, samples, mode, io_type=mode.removesuffix("x8"))


def dense(b, x, units):
    return b.op("tfl.fully_connected", x, normal(units, x.shape[-1]), normal(units))


def conv(b, x, channels, size):
    weights = normal(channels, size, size, x.shape[-1])
    return b.op("tfl.conv_2d", x, weights, normal(channels), padding="SAME")


def depthwise(b, x, channels, size):
    weights = normal(1, size, size, channels)
    return b.op("tfl.depthwise_conv_2d", x, weights, normal(channels), padding="SAME")


def transposed_conv(b, x, channels, size=3, **options):
    _, height, width, depth = x.shape
    operands = [1, 2 * height, 2 * width, channels], normal(channels, size, size, depth), x
    strides = {"stride_h": 2, "stride_w": 2}
    return b.op(
        "tfl.transpose_conv", *operands, normal(channels), padding="SAME", **strides, **options
    )


def chain(b, x):
    for _ in range(40):
        x = b.tanh(x) * x
    return x


def lstm():
    graph = small_files.Graph()
    content = graph.finish(y=graph.lstm(graph.input("x", (1, 5, 8)), 8, 96))
    samples = small_files.samples_of(x=normal(4, 1, 5, 8))
    return quantizing.quantized(content, samples, "int8", io_type="int8")


def loop():
    graph = small_files.Graph()
    shapes = ((), "int32"), ((40, 50), "float32")
    condition, body = small_files.Graph(graph), small_files.Graph(graph)
    (step, _), (count, x) = (
        [each.input("", *shape) for shape in shapes] for each in (condition, body)
    )
    less = condition.op("LESS", step, np.int32(3), results=[condition.tensor((), "bool")])
    condition.subgraph.outputs = [less]
    later = body.op("ADD", count, np.int32(1), results=[body.tensor((), "int32")])
    body.subgraph.outputs = [later, body.op("TANH", body.op("MUL", x, x))]
    options = schema.WhileOptionsT(condition.index, body.index)
    results = [graph.tensor(*shape) for shape in shapes]
    graph.op("WHILE", np.int32(0), graph.input("x", (40, 50)), options=options, results=results)
    return graph.finish(y=results[1])


FILES = {
    "dense": lambda: file_of((1, 64), lambda b, x: dense(b, dense(b, x, 300), 500)),
    "convolution": lambda: file_of((1, 6, 6, 40), lambda b, x: conv(b, conv(b, x, 8, 5), 64, 1)),
    "int16": lambda: file_of(
        (1, 6, 6, 40), lambda b, x: b.op("tfl.softmax", conv(b, x, 8, 5)), "int16x8"
    ),
    "depthwise": lambda: file_of(
        (1, 8, 8, 1), lambda b, x: depthwise(b, depthwise(b, x, 48, 3), 48, 5)
    ),
    "transposed": lambda: file_of((1, 5, 9, 4), lambda b, x: transposed_conv(b, x, 32)),
    "transposed and deep": lambda: file_of((1, 3, 3, 64), lambda b, x: transposed_conv(b, x, 12)),
    "product": lambda: file_of((2, 30, 40), lambda b, x: x @ b.transpose(x, [0, 2, 1])),
    "many small ops": lambda: file_of((1, 4), chain),
    "lstm": lstm,
    "loop": loop,
}
LEAST_ARENAS = {
    "dense": (11200, 14400, 11216),
    "convolution": (6928, 6960, 6960),
    "int16": (10176, 14176, 14176),
    "depthwise": (9936, 19936, 19936),
    "transposed": (13984, 13984, 13984),
    "transposed and deep": (10800, 10800, 10800),
    "product": (9536, 9664, 9664),
    "many small ops": (11632, 11632, 11632),
    "lstm": (5984, 5984, 5984),
    "loop": (32800, 32800, 32800),
}
"""The least with which each file started under QEMU, for each `Build` of CMSIS-NN in its order."""


@pytest.mark.parametrize("name", FILES)
def test_the_arena_holds_on_each_core_and_is_not_much_larger(name):
    content, measured = FILES[name](), LEAST_ARENAS[name]
    for build, least in zip(Build, measured, strict=True):
        assert least <= cortex_m.least_arena_for(read_tflite(content), build) <= 1.06 * least + 256
    needed = max(measured)
    assert needed < litert.micro.arena_size(content) <= max(1.25 * needed, needed + 2048)


def test_a_file_with_its_own_plan_gets_the_arena_of_the_host_and_the_buffers_of_cmsis_nn():
    model = small_files.parse(FILES["depthwise"]())
    count = len(model.subgraphs[0].tensors)
    model.buffers.append(schema.BufferT(np.int32([0, 0, count, *[-1] * count]).view(np.uint8)))
    model.metadata = [schema.MetadataT("OfflineMemoryAllocation", len(model.buffers) - 1)]
    content = small_files.serialize(model)
    assert not cortex_m.is_predictable(read_tflite(content))
    assert litert.micro.arena_size(content) >= max(LEAST_ARENAS["depthwise"])


def pad(b, x):
    return b.op("tfl.pad", x, [[1, 0], [0, 1], [0, 0], [1, 1], [0, 2]])


FAULTY = {
    "transpose of five axes": lambda: file_of(
        (2, 3, 4, 5, 2), lambda b, x: b.transpose(x, [4, 2, 0, 3, 1])
    ),
    "pad of five axes": lambda: file_of((2, 3, 4, 5, 2), pad),
    "maximum of five axes": lambda: file_of((2, 3, 4, 5, 2), lambda b, x: b.maximum(x, normal(2))),
    "product of five axes": lambda: file_of((2, 3, 2, 4, 4), lambda b, x: x @ x),
    "dense of five axes": lambda: file_of(
        (2, 3, 2, 2, 4),
        lambda b, x: b.op("tfl.fully_connected", x, normal(3, 4), None, keep_num_dims=True),
    ),
    "transpose that moves nothing": lambda: file_of((3, 4), lambda b, x: b.transpose(x, [0, 1])),
    "long transpose": lambda: file_of((9, 9400), lambda b, x: b.transpose(x, [1, 0])),
    "strided row": lambda: file_of(
        (1, 1, 11, 4),
        lambda b, x: b.op(
            "tfl.conv_2d", x, normal(5, 1, 4, 4), normal(5), padding="VALID", stride_w=2
        ),
    ),
    "cropped rows": lambda: file_of((1, 2, 4, 3), lambda b, x: transposed_conv(b, x, 3, size=4)),
    "int16 dense": lambda: file_of((2, 8), lambda b, x: dense(b, x, 5), "int16x8"),
    "int16 groups": lambda: file_of(
        (1, 4, 4, 6),
        lambda b, x: b.op("tfl.conv_2d", x, normal(4, 2, 2, 3), normal(4), padding="VALID"),
        "int16x8",
    ),
    "int16 activation": lambda: file_of(
        (1, 3, 3, 2),
        lambda b, x: transposed_conv(b, x, 3, fused_activation_function="RELU"),
        "int16x8",
    ),
}
"""Under QEMU, each was refused or wrong on some core. Only a debug build refuses the dense one."""


@pytest.mark.parametrize("name", FAULTY)
def test_what_cmsis_nn_fails_on_gets_another_form_with_the_same_results(name):
    module = read_tflite(before := FAULTY[name]())
    assert "with CMSIS-NN" in MICRO.objection_to(module)
    Legalize("micro").run(module, new_context())
    assert MICRO.objection_to(module) is None
    old, new = (small_files.runner(each, xnnpack=False) for each in (before, write_tflite(module)))
    port = old.get_input_details()["x0"]
    x = (normal(*port["shape"]) * np.iinfo(port["dtype"]).max / 5).astype(port["dtype"])
    np.testing.assert_allclose(new(x0=x)["y0"], old(x0=x)["y0"], atol=name == "int16 dense")


def test_convolutions_of_any_geometry_keep_their_integers():
    random = np.random.default_rng(0)

    def transposed(b, x, padding):
        window, strides = random.integers(1, 6, 2), random.integers(1, 4, 2)
        spare = random.integers(0, strides)
        valid = (x.shape[1:3] - np.int64(1)) * strides + window + spare
        made = x.shape[1:3] * strides - spare if padding == "SAME" else valid
        operands = [2, *made.tolist(), 3], normal(3, *window, 4), x, normal(3)
        options = dict(zip(("stride_h", "stride_w"), strides.tolist(), strict=True))
        return b.op("tfl.transpose_conv", *operands, padding=padding, **options)

    def along_a_row(b, x, padding):
        window, stride = random.integers(2, 6, 2).tolist()
        operands = b.reshape(x, [2, 1, 12, 4]), normal(3, 1, window, 4), normal(3)
        return b.op("tfl.conv_2d", *operands, padding=padding, stride_w=stride)

    def body(b, x):
        kinds = itertools.product((transposed, along_a_row), ("SAME", "VALID"), range(8))
        return [make(b, x, padding) for make, padding, _ in kinds]

    content = write_tflite(module_of([Type(FLOAT32, (2, 3, 4, 4))], body))
    samples = small_files.samples_of(x0=normal(2, 2, 3, 4, 4))
    module = read_tflite(before := quantizing.quantized(content, samples, "int8"))
    assert MICRO.objection_to(module).count("with CMSIS-NN") == 2
    Legalize("micro").run(module, new_context())
    old, new = (small_files.run(each, samples, False) for each in (before, write_tflite(module)))
    for name, expected in old.items():
        np.testing.assert_array_equal(new[name], expected)


def test_an_int16_dense_layer_gets_one_scale_unless_its_channels_differ():
    graph = small_files.Graph()
    even, uneven = np.sign(normal(6, 8)) + normal(6, 8) / 9, normal(3, 6) * [[1], [1], [0.01]]
    content = graph.finish(y=graph.dense(graph.dense(graph.input("x", (1, 8)), even), uneven))
    samples = small_files.samples_of(x=normal(9, 1, 8))
    after = quantizing.integers_only(content, samples, "int16x8", "micro")
    first, second = small_files.read_ops(after, "FULLY_CONNECTED")
    assert [np.size(each.inputs[1].scales) for each in (first, second)] == [1, 3]
    found, wanted = (small_files.run(each, samples)["y"] for each in (after, content))
    assert (small_files.rms(found - wanted, 0) < 0.05 * small_files.rms(wanted, 0)).all()


@cache
def stacked_grus():
    """The first has so many steps that it runs in blocks, the last of which is not full."""
    first, second = layers.GRU(8, return_sequences=True), layers.GRU(6, reset_after=False)
    model = network((67, 3), first, second)
    return prelite.convert(
        model, batch_size=2, recurrent="loop", optimize=False, verify=False
    ).content


def assert_the_same_results(before, module):
    samples = small_files.samples_of(x=normal(2, 2, 67, 3))
    old, new = (small_files.run(each, samples) for each in (before, write_tflite(module)))
    for name, expected in old.items():
        np.testing.assert_allclose(new[name], expected, atol=1e-6)


def test_a_loop_carries_its_narrow_sequence():
    Optimize("micro").run(module := read_tflite(stacked_grus()), new_context())
    loops = [node for node in opcodes.all_operators(module) if node.op == opcodes.WHILE]
    widths = {value.type.shape[-1] for loop in loops for value in loop.inputs if value.type.shape}
    assert (len(loops), widths) == (3, {3, 6, 8})
    assert_the_same_results(stacked_grus(), module)


def test_a_gru_takes_the_sigmoid_of_two_gates():
    Optimize("micro").run(module := read_tflite(stacked_grus()), new_context())
    sigmoids = (node for node in opcodes.all_operators(module) if node.op == "tfl.logistic")
    assert sum(node.output.type.shape[-1] for node in sigmoids) == 2 * (8 + 6)
    assert_the_same_results(stacked_grus(), module)


def test_indices_and_integer_division_are_exact_on_micro(tmp_path):
    def serve(x, n):
        best = tf.argmax(x, 1)
        place = tf.cast(best // 2, tf.int32) * 10 + tf.cast(best % 2, tf.int32)
        return {
            "place": place,
            "best": keras.ops.argmax(x, 1),
            "rest": n // -7 + tf.truncatemod(n, 13),
        }

    specs = {"x": tf.TensorSpec([6, 5]), "n": tf.TensorSpec([9], tf.int32)}
    model = save(tmp_path / "model", serving_default=(serve, specs))
    content = prelite.convert(model, runtime="micro", verify=False).content
    inputs = {"x": normal(6, 5), "n": np.int32(normal(9) * 5e8)}
    (found,) = litert.run("micro", content, [Call("serving_default", inputs)])
    for name, expected in serve(**inputs).items():
        np.testing.assert_array_equal(found[name], expected)
