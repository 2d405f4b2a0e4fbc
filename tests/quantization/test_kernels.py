"""Each row of the table of integer kernels, held against LiteRT.

Inputs and weights lie on the grids that their ranges imply, so the only error left is the
kernel's own. Limits are counted in steps that come from the float file, never from the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures.quantizing import integer_kernels, quantized
from fixtures.small_files import Graph, exact_weights, read_ops, run, samples_of

TYPES = {"int8": "int8", "int16x8": "int16"}
CALLS = 6
IMAGE = (1, 4, 6, 3)
# In 255 steps, each of these ranges has a step at exactly zero.
USUAL, NARROW, WIDE = (-1.0, 4.0), (-0.4, 0.1), (-6.0, 9.0)
CHANNEL_SIZES = np.array([1, 0.003, 0.2, 0.03, 0.5, 0.01])


def step_of(mode, *values):
    low, high = min(0, *map(np.min, values)), max(0, *map(np.max, values))
    return (high - low) / 255 if mode == "int8" else max(-low, high) / 32767


class Model(Graph):
    """A graph that also draws the samples for its inputs."""

    def __init__(self, mode, first_op=None):
        super().__init__()
        self.mode, self.first_op, self.stacks = mode, first_op, {}

    def x(self, shape=IMAGE, ends=USUAL):
        values = self.random.uniform(*ends, (CALLS, *shape))
        values.flat[:2] = ends
        step = step_of(self.mode, ends)
        tensor = self.fed(np.rint(values / step) * step, "float32")
        return self.op(self.first_op, tensor) if self.first_op else tensor

    def fed(self, values, dtype):
        self.stacks[name := f"x{len(self.stacks)}"] = values.astype(dtype)
        return self.input(name, values.shape[1:], dtype)

    def mask(self, shape=IMAGE):
        return self.fed(self.random.random((CALLS, *shape)) < 0.5, "bool")

    def weights(self, *shape, axis=0):
        return exact_weights(self.random, shape, axis, CHANNEL_SIZES)

    def bias(self):
        return np.array([2.0, -3, 1.5, -1, -2.5, 4])

    def tensors(self, count, dtype="float32"):
        return [self.tensor(dtype=dtype) for _ in range(count)]

    def file(self, results):
        outputs = {f"y{n}": int(each) for n, each in enumerate(np.ravel(results))}
        return self.finish(**outputs), samples_of(**self.stacks)


@dataclass(frozen=True)
class Case:
    kind: str
    scale: str | dict
    """Where the result's scale comes from, or else its fixed scale and zero point in each mode."""
    build: Callable
    variant: str = ""
    steps: float = 2
    """The limit: half a step for rounding the result, and the rest for fixed-point arithmetic."""

    def __str__(self):
        return f"{self.kind} {self.variant}".strip()


OWN, INPUT, OUTPUT, RECURRENT = "its own range", "the input", "the output", "the recurrence"
UNIT = {"int8": (1 / 256, -128), "int16x8": (2**-15, 0)}
SIGNED_UNIT = {"int8": (1 / 128, 0), "int16x8": (2**-15, 0)}


def case(kind, scale, operands=lambda m: [m.x()], options=None, results=None, **fields):
    def build(m):
        return m.op(kind, *operands(m), options=options, results=results and m.tensors(*results))

    return Case(kind, scale, build, **fields)


def unary(kind, scale, *constants, shape=IMAGE, ends=USUAL, **fields):
    return case(kind, scale, lambda m: [m.x(shape, ends), *constants], **fields)


def binary(kind, scale, first=USUAL, second=WIDE, shape=IMAGE, **fields):
    return case(kind, scale, lambda m: [m.x(ends=first), m.x(shape, second)], **fields)


def loop(m):
    """Three times, `state = state * factors + x`, so the state outgrows its first range."""
    condition, body, shape = Graph(m), Graph(m), (2, 5)

    def carried(graph):
        return graph.input("n", (), "int32"), graph.input("state", shape), graph.input("x", shape)

    count, _, _ = carried(condition)
    more = condition.op("LESS", count, np.array(3), results=[condition.tensor(dtype="bool")])
    condition.subgraph.outputs = [more]
    count, state, x = carried(body)
    count = body.op("ADD", count, np.array(1), options=ADD, results=[body.tensor(dtype="int32")])
    scaled = body.op("MUL", state, [0.2, 1.0, -0.2, 0.6, 0.4], options=schema.MulOptionsT())
    body.subgraph.outputs = [count, body.op("ADD", scaled, x, options=ADD), x]
    results = [m.tensor(dtype="int32"), *m.tensors(2)]
    options = schema.WhileOptionsT(condition.index, body.index)
    m.op("WHILE", np.array(0), m.x(shape, NARROW), m.x(shape), options=options, results=results)
    return results[1]


def reset_lstm(m):
    states = m.random.uniform(-0.5, 0.5, (1, 6)), m.random.uniform(-2, 2, (1, 6))
    return m.lstm(m.x((1, 5, 4)), 4, 6, states)


ADD = schema.AddOptionsT()
POOL = schema.Pool2DOptionsT(schema.Padding.SAME, 2, 1, filterWidth=3, filterHeight=2)
REDUCE = schema.ReducerOptionsT()
PADDING = [[0, 0], [1, 2], [2, 0], [0, 0]]
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
UPSAMPLED = [1, 8, 12, 6]

WEIGHTED = [
    Case("FULLY_CONNECTED", OWN, lambda m: m.dense(m.x((3, 7)), m.weights(6, 7), m.bias())),
    Case("FULLY_CONNECTED", OWN, lambda m: m.dense(m.x((3, 7)), m.weights(6, 7)), "without bias"),
    Case("CONV_2D", OWN, lambda m: m.conv(m.x(), m.weights(6, 2, 3, 3), m.bias())),
    Case(
        "CONV_2D", OWN, lambda m: m.conv(m.x(), m.weights(6, 2, 3, 3), m.bias(), "RELU6"), "relu6"
    ),
    Case(
        "DEPTHWISE_CONV_2D",
        OWN,
        lambda m: m.depthwise(m.x(), m.weights(1, 2, 3, 6, axis=3), m.bias(), multiplier=2),
    ),
    Case(
        "TRANSPOSE_CONV",
        OWN,
        lambda m: m.transposed_conv(m.x(), UPSAMPLED, m.weights(6, 2, 3, 3), m.bias()),
    ),
    Case(
        "TRANSPOSE_CONV",
        OWN,
        lambda m: m.transposed_conv(m.x(), UPSAMPLED, m.weights(6, 2, 3, 3)),
        "without bias",
    ),
]
CASES = [
    *WEIGHTED,
    # A recurrence rounds at every step, and these have no exact weights or operands.
    Case(LSTM, RECURRENT, lambda m: m.lstm(m.x((1, 5, 4)), 4, 6), "with lasting state", steps=6),
    Case(LSTM, RECURRENT, reset_lstm, "with initial state", steps=6),
    Case("WHILE", RECURRENT, loop, steps=6),
    unary("LOGISTIC", UNIT),
    unary("TANH", SIGNED_UNIT, ends=(-0.5, 2.0)),
    unary("SOFTMAX", UNIT, options=schema.SoftmaxOptionsT(1.0)),
    unary("L2_NORMALIZATION", SIGNED_UNIT, options=schema.L2NormOptionsT()),
    unary("LOG_SOFTMAX", {"int8": (1 / 16, 127)}),
    binary("ADD", OWN, options=ADD),
    binary("ADD", OWN, shape=(6, 1), options=ADD, variant="broadcast"),
    binary("SUB", OWN, options=schema.SubOptionsT()),
    binary("MUL", OWN, options=schema.MulOptionsT()),
    unary("MUL", OWN, [-0.5, 2.0, 0.0], options=schema.MulOptionsT(), variant="by a constant"),
    binary("SQUARED_DIFFERENCE", OWN),
    binary("BATCH_MATMUL", OWN, shape=(1, 4, 3, 5), options=schema.BatchMatMulOptionsT()),
    unary("MEAN", OWN, [1, 2], options=REDUCE),
    unary("SUM", OWN, [2], options=REDUCE),
    unary("RELU", OWN, ends=(-4.0, 1.0)),
    unary("RELU6", OWN, ends=WIDE),
    unary("LEAKY_RELU", OWN, ends=(-4.0, 1.0), options=schema.LeakyReluOptionsT(0.2)),
    unary("PRELU", OWN, [[[0.4, -0.1, 0.2]]], ends=(-4.0, 1.0)),
    unary("HARD_SWISH", OWN, ends=WIDE),
    unary("GELU", OWN, options=schema.GeluOptionsT()),
    unary("ABS", OWN, ends=(-4.0, 1.0)),
    unary("RSQRT", OWN, ends=(0.5, 8.5)),
    unary("ARG_MAX", OWN, [2], options=schema.ArgMaxOptionsT(2), results=(1, "int32")),
    unary("ARG_MIN", OWN, [2], options=schema.ArgMinOptionsT(2), results=(1, "int32")),
    unary("SHAPE", INPUT, options=schema.ShapeOptionsT(2), results=(1, "int32")),
    unary("RESHAPE", INPUT, [8, 9]),
    unary("EXPAND_DIMS", INPUT, [1], shape=(4, 6)),
    unary("SQUEEZE", INPUT, options=schema.SqueezeOptionsT([0])),
    unary("GATHER", INPUT, [5, 0, 2], options=schema.GatherOptionsT(2)),
    unary("SLICE", INPUT, [0, 1, 2, 0], [1, 2, 3, 2]),
    unary(
        "STRIDED_SLICE",
        INPUT,
        *([0, 1, 0, 0], [1, 4, 6, 2], [1, 2, 3, 1]),
        options=schema.StridedSliceOptionsT(),
    ),
    case("SPLIT", INPUT, lambda m: [np.array(2), m.x()], schema.SplitOptionsT(3), (3,)),
    unary("SPLIT_V", INPUT, [1, 5], np.array(2), options=schema.SplitVOptionsT(2), results=(2,)),
    unary("UNPACK", INPUT, options=schema.UnpackOptionsT(3, 3), results=(3,)),
    unary("TRANSPOSE", INPUT, [0, 3, 1, 2]),
    unary("REVERSE_V2", INPUT, [2]),
    unary("TILE", INPUT, [1, 2, 1, 3]),
    unary("BROADCAST_TO", INPUT, [2, 4, 6, 3]),
    unary("PAD", INPUT, PADDING),
    unary("MIRROR_PAD", INPUT, PADDING, options=schema.MirrorPadOptionsT()),
    unary("RESIZE_BILINEAR", INPUT, [8, 12], options=schema.ResizeBilinearOptionsT()),
    unary("RESIZE_NEAREST_NEIGHBOR", INPUT, [7, 9], options=schema.ResizeNearestNeighborOptionsT()),
    unary("MAX_POOL_2D", INPUT, options=POOL),
    unary("AVERAGE_POOL_2D", INPUT, options=POOL),
    unary("REDUCE_MAX", INPUT, [2], options=REDUCE),
    unary("REDUCE_MIN", INPUT, [2], options=REDUCE),
    unary("SPACE_TO_BATCH_ND", INPUT, [2, 4], [[0, 0], [1, 1]]),
    unary("BATCH_TO_SPACE_ND", INPUT, [2, 3], [[0, 1], [1, 0]], shape=(6, 2, 3, 2)),
    unary("SPACE_TO_DEPTH", INPUT, options=schema.SpaceToDepthOptionsT(2)),
    unary("DEPTH_TO_SPACE", INPUT, shape=(1, 2, 3, 8), options=schema.DepthToSpaceOptionsT(2)),
    binary("CONCATENATION", OUTPUT, NARROW, options=schema.ConcatenationOptionsT(2)),
    binary("PACK", OUTPUT, NARROW, options=schema.PackOptionsT(2, 1)),
    binary("MAXIMUM", OUTPUT, NARROW),
    binary("MINIMUM", OUTPUT, NARROW),
    case("SELECT", OUTPUT, lambda m: [m.mask(), m.x(ends=NARROW), m.x(ends=WIDE)]),
    case("SELECT_V2", OUTPUT, lambda m: [m.mask((6, 1)), m.x(ends=NARROW), m.x(ends=WIDE)]),
    case(
        "DYNAMIC_UPDATE_SLICE",
        OUTPUT,
        lambda m: [m.x(ends=NARROW), m.x((1, 2, 3, 3), WIDE), [0, 1, 2, 0]],
    ),
]
ONLY_INT8 = {
    *(LSTM, "L2_NORMALIZATION", "LOG_SOFTMAX", "HARD_SWISH", "PRELU", "SUM", "SQUARED_DIFFERENCE"),
    *("RSQRT", "GELU", "ARG_MAX", "ARG_MIN", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
}


def in_each_mode(cases):
    rows = integer_kernels()
    pairs = [(each, mode) for each in cases for mode in rows.get(each.kind, ())]
    return pytest.mark.parametrize(("case", "mode"), pairs, ids=str)


@cache
def files(build, mode, first_op=None):
    """Return the float file, its samples and the quantized file."""
    model = Model(mode, first_op)
    content, samples = model.file(build(model))
    return content, samples, quantized(content, samples, mode)


def activations(tensors):
    return [each for each in tensors if each and each.scales.size and each.data is None]


def assert_close(content, samples, result, limit):
    expected = run(content, samples, xnnpack=False)
    for xnnpack in True, False:
        actual = run(result, samples, xnnpack)
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            assert values.any() and actual[name].dtype == values.dtype
            own_limit = limit if values.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual[name], values, 0, own_limit, err_msg=f"{xnnpack=}")


def test_each_row_has_a_case_and_keeps_its_widths():
    rows = integer_kernels()
    assert rows.keys() == {each.kind for each in CASES}
    assert all("int8" in modes for modes in rows.values())
    assert {kind for kind, modes in rows.items() if "int16x8" not in modes} <= ONLY_INT8


@in_each_mode(CASES)
def test_the_op_computes_the_right_values_in_integers(case, mode):
    content, samples, result = files(case.build, mode)
    (op,) = read_ops(result, case.kind)
    assert activations(op.inputs)[0].dtype == TYPES[mode]
    for each in read_ops(result):
        types = {tensor.dtype for tensor in (*each.inputs, *each.outputs) if tensor}
        assert "float32" not in types or each.kind in ("QUANTIZE", "DEQUANTIZE")
    if isinstance(case.scale, dict):
        # The int16 kernels interpolate in tables, which for TANH can cost up to 5.5 steps.
        step = case.scale[mode][0] * (4 if mode == "int16x8" else 1)
    elif case.scale == INPUT:
        step = step_of(mode, *(each["x0"] for each in samples))
    else:
        step = step_of(mode, *run(content, samples).values())
    assert_close(content, samples, result, case.steps * step)


@in_each_mode(each for each in CASES if each.scale not in (INPUT, RECURRENT))
def test_operands_and_results_get_the_scales_that_suit_the_op(case, mode):
    content, samples, result = files(case.build, mode)
    (op,) = read_ops(result, case.kind)
    inputs, outputs = activations(op.inputs), activations(op.outputs)
    if isinstance(case.scale, dict):
        assert outputs[0].encoding == case.scale[mode]
    elif outputs:
        step = step_of(mode, run(content, samples)["y0"])
        assert outputs[0].scales.item() == pytest.approx(step, rel=1e-4)
    if case.scale == OUTPUT:
        assert {each.encoding for each in inputs} == {outputs[0].encoding}
    else:
        steps = [step_of(mode, *(each[name] for each in samples)) for name in samples[0]]
        assert [each.scales.item() for each in inputs] == pytest.approx(steps, rel=1e-4)


@in_each_mode(each for each in CASES if each.scale == INPUT)
def test_an_op_that_moves_values_keeps_the_scale_of_its_input(case, mode):
    """LOGISTIC's fixed scale differs from the one that any calibrated range would give."""
    _, _, result = files(case.build, mode, "LOGISTIC")
    (op,) = read_ops(result, case.kind)
    assert {each.encoding for each in activations(op.inputs + op.outputs)} == {UNIT[mode]}


@in_each_mode(WEIGHTED)
def test_each_channel_of_the_weights_has_its_own_scale(case, mode):
    content, _, result = files(case.build, mode)
    (before,), (after,) = read_ops(content, case.kind), read_ops(result, case.kind)
    weights = after.inputs[1]
    assert weights.dtype == "int8" and weights.zero_point == 0
    np.testing.assert_allclose(weights.scales.ravel(), CHANNEL_SIZES / 127, rtol=1e-5)
    np.testing.assert_allclose(weights.data * weights.scales, before.inputs[1].data, rtol=1e-5)


@pytest.mark.parametrize("mode", TYPES)
def test_tiny_weights_beside_a_large_bias_do_not_overflow(mode):
    def build(m):
        weights = exact_weights(m.random, (3, 7), sizes=[1, 1e-7, 1e-7])
        return m.dense(m.x((2, 7)), weights, [0.0, 5, -5])

    content, samples, result = files(build, mode)
    assert_close(content, samples, result, 2 * step_of(mode, run(content, samples)["y0"]))


SATURATING = {
    "LOGISTIC": (lambda x: 1 / (1 + np.exp(-x)), 1 / 256),
    "TANH": (np.tanh, 1 / 128),
}


@pytest.mark.parametrize("kind", SATURATING)
def test_an_int8_range_ends_where_the_function_saturates(kind):
    function, step = SATURATING[kind]
    content, samples, result = files(lambda m: m.op(kind, m.x((8, 50), (-20.0, 30.0))), "int8")
    scale, zero = read_ops(result, kind)[0].inputs[0].encoding
    for end in scale * (-128 - zero), scale * (127 - zero):
        limit = function(np.sign(end) * np.inf)
        assert abs(function(end) - limit) < step / 2 < abs(function(0.9 * end) - limit)
    # At the steepest point, rounding the input is worth 1.6 steps of the result.
    assert_close(content, samples, result, 3 * step)


@pytest.mark.parametrize("other_use", ["an op", "an output"])
def test_a_range_stays_whole_if_something_else_needs_it(other_use):
    def build(m):
        x = m.op("ABS", m.x(ends=(0.0, 30.0)))
        return m.op("RELU", x) if other_use == "an op" else x, m.op("TANH", x)

    content, samples, result = files(build, "int8")
    error = run(result, samples)["y0"] - run(content, samples)["y0"]
    assert np.abs(error).max() <= 30 / 255


def test_an_int16_range_is_not_cut_where_int8_saturates():
    content, samples, result = files(lambda m: m.op("TANH", m.x(ends=WIDE)), "int16x8")
    error = run(result, samples)["y0"] - run(content, samples)["y0"]
    assert np.abs(error).max() < (1 - np.tanh(3.25)) / 4
