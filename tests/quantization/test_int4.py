"""Weights in blocks of 4 bits, held against their float file in LiteRT."""

import gc
import weakref

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

import prelite
from fixtures.language_models import language_model
from fixtures.small_files import Graph, parse, rms, run, runner, samples_of
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.versions import min_runtime_version
from prelite.formats.tflite.writer import checked_pieces, write_tflite
from prelite.quantization.recipe import Recipe
from prelite_passes.ir.tfl.opcodes import all_operators
from prelite_passes.quantization.ranges import KEEP_FLOAT

BOTH_KERNELS = pytest.mark.parametrize("xnnpack", [True, False])


def in_int4(content):
    recipe = Recipe(read_tflite(content), None, weight_type="int4")
    return b"".join(checked_pieces(recipe.build()))


def weight_types(content):
    """Return the type of each stored matrix or kernel, without the scales of blocks."""
    names = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
    stored = [t for t in parse(content).subgraphs[0].tensors if t.buffer and len(t.shape) > 1]
    return [names[t.type] for t in stored if names[t.type] != "float16"]


def exact(graph, rows, depth):
    """Return weights that 4 bits hold exactly, but only with a scale for each block of 32."""
    steps = graph.random.integers(-8, 8, (rows, depth // 32, 32))
    steps[..., 0] = 7
    return (steps * 2.0 ** graph.random.integers(-8, -3, (*steps.shape[:2], 1))).reshape(rows, -1)


def open_input(graph, name, shape, dtype="float32"):
    tensor = graph.input(name, [size or 1 for size in shape], dtype)
    graph.subgraph.tensors[tensor].shapeSignature = [size or -1 for size in shape]
    return tensor


def product(graph, x, weights, **options):
    return graph.op("BATCH_MATMUL", x, weights, options=schema.BatchMatMulOptionsT(**options))


def gather(graph, table, indices, axis=0):
    return graph.op("GATHER", table, indices, options=schema.GatherOptionsT(axis))


BIAS = np.linspace(-1, 1, 33)
PRODUCTS = {
    "dense": lambda g, x: g.dense(x, exact(g, 33, 64), BIAS),
    "no bias": lambda g, x: g.dense(x, exact(g, 33, 64)),
    "relu": lambda g, x: g.dense(x, exact(g, 33, 64), BIAS, "RELU"),
    "clipped": lambda g, x: g.dense(x, exact(g, 33, 64) / 4, BIAS, "RELU_N1_TO_1"),
    "pointwise": lambda g, x: g.conv(x, exact(g, 33, 64)[:, None, None], BIAS, "RELU6"),
    "product": lambda g, x: product(g, x, exact(g, 33, 64).T[None]),
    "transposed": lambda g, x: product(g, x, exact(g, 33, 64), adjY=True),
}


@BOTH_KERNELS
@pytest.mark.parametrize("shape", [(1, 2, 3, 64), (1, None, None, 64)], ids=str)
def test_products_keep_their_values_and_shapes(shape, xnnpack):
    graph = Graph()
    x = open_input(graph, "x", shape)
    content = graph.finish(**{name: build(graph, x) for name, build in PRODUCTS.items()})
    result = in_int4(content)
    assert weight_types(result) == ["int4"] * len(PRODUCTS)
    before, after = runner(content, xnnpack), runner(result, xnnpack)
    for sizes in [(2, 3), (3, 2), (1, 1)] if None in shape else [(2, 3)]:
        values = graph.random.uniform(-1, 2, (1, *sizes, 64)).astype(np.float32)
        expected, actual = before(x=values), after(x=values)
        for name in PRODUCTS:  # Rounding the inputs to 8 bits adds under 1% of noise.
            assert actual[name].shape == expected[name].shape, name
            assert rms(actual[name] - expected[name]) < 0.015 * rms(expected[name]), name


def test_two_open_sizes_are_joined_for_the_kernel():
    """Some releases would give [2, 3] again for [3, 2]. The installed one cannot show that."""
    graph = Graph()
    y = PRODUCTS["product"](graph, open_input(graph, "x", (None, None, 64)))
    ops = all_operators(read_tflite(in_int4(graph.finish(y=y))))
    assert [op.attrs["keep_num_dims"] for op in ops if op.op == "tfl.fully_connected"] == [False]


WITHOUT_BLOCKS = {
    "odd depth": ((4, 40), lambda g, x, w: g.dense(x, w(32, 40))),
    "tiny row": ((4, 32), lambda g, x, w: g.dense(x, (w(32, 32).T * np.geomspace(1e-6, 1, 32)).T)),
    "huge": ((4, 32), lambda g, x, w: g.dense(x, w(32, 32) * 1e6)),
    "3x3": ((1, 4, 4, 32), lambda g, x, w: g.conv(x, w(8, 3, 3, 32), w(8))),
    "groups": ((1, 4, 4, 64), lambda g, x, w: g.conv(x, w(32, 1, 1, 32), w(32))),
    "batch": ((2, 4, 32), lambda g, x, w: product(g, x, w(2, 32, 32))),
    "adjoint": ((32, 32), lambda g, x, w: product(g, x, w(32, 32), adjX=True)),
    "new axis": ((4, 32), lambda g, x, w: product(g, x, w(1, 32, 32))),
}


@pytest.mark.parametrize("case", WITHOUT_BLOCKS)
def test_weights_that_fit_no_blocks_get_8_bits(case):
    (shape, build), graph = WITHOUT_BLOCKS[case], Graph()
    y = build(graph, graph.input("x", shape), lambda *sizes: graph.random.normal(0, 1, sizes))
    content, samples = graph.finish(y=y), samples_of(x=graph.random.normal(0, 1, (2, *shape)))
    assert weight_types(result := in_int4(content)) == ["int8"]
    expected = run(content, samples)["y"]
    assert rms(run(result, samples)["y"] - expected) < 0.03 * rms(expected)


@BOTH_KERNELS
@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (None, 3), (None, None)], ids=str)
def test_a_lookup_gives_its_rows_and_refuses_other_indices(shape, dtype, xnnpack):
    graph = Graph()
    table = exact(graph, 20, 64)
    result = in_int4(graph.finish(y=gather(graph, table, open_input(graph, "x", shape, dtype))))
    assert weight_types(result) == ["int4"]
    sizes, call = [size or 4 for size in shape], runner(result, xnnpack)
    indices = np.asarray(graph.random.integers(0, 20, sizes, dtype))
    np.testing.assert_array_equal(call(x=indices)["y"], np.float32(table[indices]), strict=True)
    for wrong in -1, 20, *[2**32 + 1, 1 - 2**32] * (dtype == "int64"):
        with pytest.raises(RuntimeError, match="out of bounds"):
            call(x=np.full(sizes, wrong, dtype))


def test_columns_are_gathered_from_8_bits():
    graph = Graph()
    y = gather(graph, exact(graph, 32, 32), graph.input("x", (3,), "int32"), axis=1)
    assert weight_types(in_int4(graph.finish(y=y))) == ["int8"]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.floats(-2, 4), st.sampled_from([-3, 0, 3]))
def test_no_weight_is_off_by_more_than_half_a_step(seed, exponent, offset):
    graph = Graph()
    table = (np.random.default_rng(seed).normal(offset, 1, (16, 64)) * 10**exponent).astype("f4")
    table[0], table[1, :32] = 0, 0
    content = graph.finish(y=graph.op("EMBEDDING_LOOKUP", graph.input("x", (16,), "int32"), table))
    rows = runner(in_int4(content))(x=np.arange(16, dtype=np.int32))["y"]
    errors, largest = (abs(each).reshape(-1, 32).max(1) for each in (rows - table, table))
    assert errors.any()
    assert (errors <= largest / 14 * 1.001).all()


def three_layers():
    graph = Graph()
    x = graph.input("x", (1, 32))
    for name in "abc":
        x = graph.dense(x, exact(graph, 32, 32), name=name)
    return read_tflite(graph.finish(y=x))


def test_a_spared_layer_gets_8_bits_and_a_named_one_stays_float():
    recipe = Recipe(three_layers(), None, weight_type="int4", kept_float=frozenset("c"))
    module = recipe.build({"b"})
    assert sorted(weight_types(write_tflite(module))) == ["float32", "int4", "int8"]
    assert [str(op.inputs[1].type.dtype) for op in all_operators(module)][1] == "int8"
    assert min_runtime_version(module) == "2.21.0"


def test_an_op_that_is_marked_stays_float():
    next(all_operators(module := three_layers())).attrs[KEEP_FLOAT] = True
    built = Recipe(module, None, weight_type="int4").build()
    types = [str(op.inputs[1].type.dtype) for op in all_operators(built)]
    assert types == ["float32", "int4", "int4"]


def test_a_layer_is_not_blamed_for_the_error_that_8_bits_have_too():
    """Both layers round their input coarsely in any form, and 4 bits hold the first exactly."""
    graph = Graph()
    x, rows = graph.input("x", (1, 64)), graph.random.uniform(-1, 1, (8, 1, 64))
    rows[..., -1] = 40
    weights = {"exact": exact(graph, 16, 64), "rounded": graph.random.normal(0, 0.1, (16, 64))}
    for each in weights.values():
        each[:, -1] = 0
    content = graph.finish(**{name: graph.dense(x, w, name=name) for name, w in weights.items()})
    shares = prelite.convert(content, quantize="int4", inputs=rows).report.quantization.layers
    assert {each.name: each.share for each in shares}["exact"] < 0.05


def test_a_file_does_not_depend_on_those_that_were_built_from_its_module_before():
    def build(module, seed):
        random = np.random.default_rng(seed)
        recipe = Recipe(module, None, weight_type=random.choice(["int4", "int8"]))
        return write_tflite(recipe.build([name for name in recipe.layers if random.integers(2)]))

    reused = read_tflite(content := language_model())
    for seed in range(12):
        assert build(reused, seed) == build(read_tflite(content), seed)


def test_rounded_weights_are_freed_with_their_module():
    module = read_tflite(language_model())
    built = Recipe(module, None, weight_type="int4").build()
    stored = (v.node.attrs.get("value") for op in all_operators(built) for v in op.inputs)
    rounded = [weakref.ref(each) for each in stored if each and str(each.dtype) == "int4"]
    del module, built, stored
    gc.collect()  # This frees the constants, and the next one what was kept for them.
    gc.collect()
    assert rounded and not any(each() for each in rounded)
