"""A language model's table is stored once, and centred where that lowers its error."""

from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

import prelite
from fixtures import quantizing
from fixtures.language_models import STEPS, TOKENS, WIDTH, WORDS, language_model, lopsided_table
from fixtures.small_files import Graph, parse, read_ops, rms, run, runner, samples_of, serialize
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.recipe import Recipe
from prelite_passes.ir.tfl import opcodes
from prelite_passes.optimization.optimize import Optimize
from prelite_passes.quantization.centring import Centring
from prelite_passes.quantization.conversions import NewBody
from prelite_passes.quantization.matrix_ops import MatrixOps, matrix_of
from prelite_passes.quantization.norm_gains import gain_and_offset

SAMPLES = samples_of(x=TOKENS)
BITS = {None: 32, "float16": 16, "dynamic": 8, "int4": 4, "int8": 8}


def copies(content, count, bits):
    """Return how many of the file's buffers hold a whole matrix of `count` elements."""
    sizes = [len(each.data) for each in parse(content).buffers if each.data is not None]
    large = [size for size in sizes if size >= count // 2]
    assert set(large) == {count * bits // 8}
    return len(large)


def errors(content, source, samples=SAMPLES, xnnpack=True):
    """Return each output's error, as a fraction of its spread over calls and steps."""
    found, wanted = run(content, samples, xnnpack), run(source, samples)
    assert all(found[key].shape == each.shape for key, each in wanted.items())
    spreads = {key: rms(each - each.mean((0, 1))) for key, each in wanted.items()}
    return {key: rms(found[key] - each) / spreads[key] for key, each in wanted.items()}


def built(source, bits, spared=(), **options):
    return write_tflite(
        Recipe(read_tflite(source), None, weight_type=bits, **options).build(spared)
    )


GAIN = np.float32([0, 1e-20, *np.linspace(-2, 2, 30)])
HEADS = {
    "matmul": lambda h, table: tf.matmul(h * GAIN, table, transpose_b=True),
    "transposed": lambda h, table: h @ tf.transpose(table) * 0.3,
    "einsum": lambda h, table: tf.einsum("btd,vd->btv", h * GAIN, table),
    "copied": lambda h, table: (h * GAIN) @ table.numpy().T.copy(),
    "batched": lambda h, table: tf.matmul(h, table[None], transpose_b=True),
}


@cache
def every_form():
    """Return the float file of a model with a table for each form, and the model's results."""
    random = np.random.default_rng(0)
    tables = {name: tf.constant(random.normal(size=(200, 32)), "float32") for name in HEADS}
    model = tf.Module()
    if has_layer := hasattr(keras.layers, "ReversibleEmbedding"):  # Keras 3.10 lacks it.
        model.layer = keras.layers.ReversibleEmbedding(200, 32)
        model.layer.build()

    def forward(x):
        rows = {name: tf.gather(table, x) for name, table in tables.items()}
        rows |= {"einsum": rows["einsum"] * 3, "copied": tf.gather(tables["copied"] * 5.7, x)}
        found = {name: HEADS[name](tf.sin(rows[name] / 4), tables[name]) for name in HEADS}
        if has_layer:
            found["keras"] = model.layer(tf.sin(model.layer(x)) * GAIN, reverse=True)
        return found

    model.run = tf.function(forward, input_signature=[tf.TensorSpec((None, None), "int32", "x")])
    tokens = random.integers(0, 200, (12, 5)).astype(np.int32)
    return prelite.convert(model, verify=False).content, tokens, forward(tf.constant(tokens))


@pytest.mark.parametrize("mode", BITS)
def test_a_tied_table_is_stored_once_however_its_head_is_written(mode):
    content, tokens, wanted = every_form()
    if mode == "int4":  # The search would spare some heads.
        content = built(content, "int4")
    elif mode:
        content = prelite.convert(content, quantize=mode, calibration=tokens, verify=False).content
    assert copies(content, 200 * 32, BITS[mode]) == len(wanted)
    call, limit = runner(content), {None: 1e-6, "float16": 2e-3, "int4": 0.2}.get(mode, 0.05)
    for part in np.s_[:], np.s_[:2, :3], np.s_[:3, :2]:
        for name, found in call(x=tokens[part]).items():
            assert found.shape == wanted[name][part].shape
            assert rms(found - wanted[name][part]) < limit * rms(wanted[name]), name
    with pytest.raises(RuntimeError, match="out of bounds"):
        call(x=np.int32([[200]]))


@pytest.mark.parametrize("at", [(0, 0), (1, 3), (2499, 3)], ids=str)
def test_a_head_that_differs_in_one_weight_is_not_tied(at):
    graph = Graph()
    table = graph.random.normal(size=(2500, 4))
    head = table * [1, 2, 3, 4]
    head[at] *= 1.0001
    source = graph.finish(
        y=graph.dense(graph.op("GATHER", table, graph.input("x", (3,), "int32")), head)
    )
    Optimize().run(module := read_tflite(source), new_context())
    assert copies(write_tflite(module), table.size, 32) == 2


@pytest.mark.parametrize(
    "flags",
    [
        {"quantize": "dynamic", "oldest_runtime": "2.17"},
        {"quantize": "int8", "oldest_runtime": "2.14"},
        {"quantize": "int8", "runtime": "micro"},
        {"quantize": "dynamic", "runtime": "gpu"},
    ],
    ids=lambda flags: " ".join(flags.values()),
)
def test_other_runtimes_store_it_once_too(flags):
    source = language_model()
    content = prelite.convert(source, calibration=TOKENS, verify=False, **flags).content
    assert copies(content, WORDS * WIDTH, 8) == 1
    assert errors(content, source)["rows"] < 0.05


def test_the_lookup_reads_what_a_spared_head_stores():
    source = language_model()
    assert copies(built(source, "int4", {"head"}), WORDS * WIDTH, 8) == 1
    for content in (built(source, "int8", {"head"}), built(source, "int4", kept_float={"head"})):
        assert copies(content, WORDS * WIDTH, 32) == 1
    widened = built(source, "int8", {"head"}, quantizes_all_weights=True)
    assert copies(widened, WORDS * WIDTH, 8) == 1 and errors(widened, source)["y"] < 0.02


def plainly_rounded(matrix, bits):
    groups = matrix.reshape(-1, 32 if bits == "int4" else WIDTH)
    steps = abs(groups).max(1, keepdims=True) / (7.5 if bits == "int4" else 127)
    return (np.rint(groups / steps) * steps).reshape(matrix.shape)


@pytest.mark.parametrize("bits", ["int8", "int4"])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_centring_lowers_the_error_also_where_a_gain_is_zero(bits, offsets, is_tied):
    table, head = lopsided_table(), lopsided_table(0 if is_tied else 1)
    source = language_model(table, head, offsets=offsets)
    rounded = plainly_rounded(head, bits)
    plain = errors(language_model(rounded if is_tied else table, rounded, offsets=offsets), source)
    content = built(source, bits, kept_float={"block", *["lookup"] * (not is_tied)})
    for found in errors(content, source), errors(content, source, xnnpack=False):
        assert found["y"] < 0.85 * plain["y"] and found["rows"] <= 0.6 * plain["rows"]
    by_column = rms(run(content, SAMPLES)["rows"] - run(source, SAMPLES)["rows"], (0, 1))
    assert by_column.max() <= 2 * np.median(by_column)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.integers(0, 99),
    st.sampled_from([(STEPS,), (2, 3), (1, 2, 3)]),
    st.sampled_from(["NONE", "RELU"]),
    st.booleans(),
    st.booleans(),
)
def test_centring_is_exact_but_for_the_rounding(seed, shape, activation, keeps_axes, is_open):
    """The terms are random, and the residual stays float, so that no rounding hides a fault."""
    graph, table = Graph(), lopsided_table(seed)
    normal, x = np.random.default_rng(seed).normal, graph.input("x", shape, "int32")
    rows = graph.op("GATHER", table, x)
    normed = graph.op("MUL", graph.op("SIN", rows), normal(size=WIDTH) ** 3)
    kind = getattr(schema.ActivationFunctionType, activation)
    operands = graph.op("SUB", normal(size=WIDTH), normed), table, normal(size=WORDS)
    y = graph.op(
        "FULLY_CONNECTED", *operands, options=schema.FullyConnectedOptionsT(kind, 0, keeps_axes)
    )
    model = parse(graph.finish(y=y, rows=rows))
    for tensor in (each for each in model.subgraphs[0].tensors if is_open and not each.buffer):
        last = -1 if tensor.name == b"x" else tensor.shape[-1]
        tensor.shapeSignature = [*[-1] * (len(tensor.shape) - 1), last]
    source = serialize(model)
    mean, direction, scales, offset = np.float32(normal(size=(4, WIDTH)))
    direction *= bool(seed % 3) / np.linalg.norm(direction)
    centring = Centring(mean / 4, direction, np.exp(scales), offset * bool(seed % 4))
    (function,) = (module := read_tflite(source)).functions
    body, new = NewBody(function), {}
    for node in function.body.nodes:
        node.inputs = [new.get(value, value) for value in node.inputs]
        if (matrix := matrix_of(node)) is None:
            body.nodes.append(node)
        else:
            ops = MatrixOps(node, body)
            new[node.output] = centring.result(ops, matrix, ops.constant(centring.residual(matrix)))
    body.finish([new[value] for value in function.body.results])
    content = write_tflite(module)
    samples = samples_of(x=TOKENS[:4].reshape(4, *shape))
    assert max(errors(content, source, samples, xnnpack=bool(seed % 2)).values()) < 1e-4


def test_a_table_with_nothing_to_take_out_stays_plain():
    graph = Graph()
    table = graph.random.normal(size=(WORDS, WIDTH)) * np.geomspace(0.01, 1, WORDS)[:, None]
    rows = graph.op("GATHER", table, graph.input("x", (STEPS,), "int32"))
    content = quantizing.quantized(
        graph.finish(y=graph.dense(rows, table), rows=rows), (), "dynamic"
    )
    assert [op.kind for op in read_ops(content)] == ["EMBEDDING_LOOKUP", "FULLY_CONNECTED"]
    found = run(content, SAMPLES)["rows"]
    assert (rms(found - table[TOKENS], -1) < 0.01 * rms(table[TOKENS], -1)).all()


def test_a_row_of_zeros_that_a_mask_looks_for_stays_zero():
    graph, table = Graph(), lopsided_table() * (np.arange(WORDS) > 0)[:, None]
    rows = graph.op("GATHER", table, graph.input("x", (2,), "int32"))
    mask = graph.op("NOT_EQUAL", rows, 0.0, results=[graph.tensor(dtype="bool")])
    content = built(graph.finish(y=graph.dense(rows, table), mask=mask), "int8")
    assert runner(content)(x=np.int32([0, 1]))["mask"].any(1).tolist() == [False, True]


def test_the_gain_and_the_offset_of_each_form_of_a_norm_are_found():
    graph = Graph()
    (gain, offset), x = graph.random.normal(size=(2, 8)), graph.input("x", (3, 8))
    mean = graph.op("MEAN", x, [-1], options=schema.ReducerOptionsT(True))
    factor = graph.op("MUL", graph.op("RSQRT", mean), gain)
    shift = graph.op("SUB", offset, graph.op("MUL", mean, factor))
    divided = graph.op("DIV", graph.op("SUB", x, mean), graph.op("SQRT", mean))
    forms = {
        "fused": graph.op("ADD", graph.op("MUL", x, factor), shift),
        "keras": graph.op("ADD", graph.op("MUL", graph.op("SUB", x, mean), factor), offset),
        "plain": graph.op("ADD", graph.op("MUL", gain, divided), offset),
    }
    halved = (graph.op("DIV", graph.op("RESHAPE", y, [1, 3, 8]), 2.0) for y in forms.values())
    module = read_tflite(graph.finish(**dict(zip(forms, halved, strict=True))))
    ends = [node.output for node in opcodes.all_operators(module)][-5::2]
    for found in (gain_and_offset(each, 8) for each in ends):
        np.testing.assert_allclose(found, [abs(gain) / 2, offset / 2], 1e-6)
