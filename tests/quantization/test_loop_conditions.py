"""The floats that decide when a loop ends stay floats, and the loop's other values do not."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from fixtures import quantizing
from fixtures.small_files import Graph, read_ops, run, samples_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.refusals import refuse_float_conditions
from prelite_passes.errors import PreliteError
from prelite_passes.quantization.loop_conditions import keep_conditions_in_float
from prelite_passes.quantization.weights import QuantizeWeights

SHAPE = (1, 40)
SAMPLES = samples_of(x=np.random.default_rng(0).uniform(0.5, 1, (6, *SHAPE)))
ADD, MUL = schema.AddOptionsT(), schema.MulOptionsT()


def solver(counter_type="float32", step_from_state=False):
    """Adds `step` to a counter until it reaches 1,000 steps, and turns the state meanwhile."""
    main = Graph()
    condition, body = Graph(main), Graph(main)
    step = np.array(1, np.int32) if counter_type == "int32" else np.array(1e-3, np.float32)

    def carried(graph):
        scalars = (graph.input(name, (), counter_type) for name in ("time", "step"))
        return *scalars, graph.input("state", SHAPE)

    time, _, _ = carried(condition)
    more = condition.op("LESS", time, 1000 * step, results=[condition.tensor(dtype="bool")])
    condition.subgraph.outputs = [more]
    time, own_step, state = carried(body)
    turned = body.dense(state, np.roll(np.eye(40), 1, 0))
    added = own_step
    if step_from_state:
        mean = body.op("MEAN", turned, [0, 1], options=schema.ReducerOptionsT())
        added = body.op("MUL", own_step, mean, options=MUL)
    time = body.op("ADD", time, added, options=ADD, results=[body.tensor(dtype=counter_type)])
    body.subgraph.outputs = [time, own_step, turned]
    x = main.dense(main.input("x", SHAPE), np.eye(40))
    results = [main.tensor((), counter_type), main.tensor((), counter_type), main.tensor(SHAPE)]
    options = schema.WhileOptionsT(condition.index, body.index)
    main.op("WHILE", 0 * step, step, x, options=options, results=results)
    return main.finish(y=results[2])


def dense_types(content):
    return [op.inputs[1].dtype for op in read_ops(content, "FULLY_CONNECTED")]


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_a_float_counter_stays_float_beside_an_integer_state(mode):
    result = quantizing.quantized(content := solver(), SAMPLES, mode)
    (loop,) = read_ops(result, "WHILE")
    assert [each.dtype for each in loop.inputs] == ["float32", "float32", mode.removesuffix("x8")]
    assert dense_types(result) == ["int8", "int8"]
    np.testing.assert_allclose(run(result, SAMPLES)["y"], run(content, SAMPLES)["y"], atol=0.01)


def test_a_layer_in_the_loop_that_feeds_its_condition_stays_float():
    result = quantizing.quantized(solver(step_from_state=True), SAMPLES, "int8")
    assert dense_types(result) == ["int8", "float32"]


@pytest.mark.parametrize("type", ["int8", "float16"])
@pytest.mark.parametrize("feeds_condition", [False, True])
def test_weights_that_feed_a_condition_are_stored_as_floats(type, feeds_condition):
    module = read_tflite(solver(step_from_state=feeds_condition))
    keep_conditions_in_float(module)
    QuantizeWeights(type).run(module, new_context())
    outer, inner = (op.inputs[1] for op in read_ops(write_tflite(module), "FULLY_CONNECTED"))
    is_exact = [each.dtype == "float32" and each.data is not None for each in (outer, inner)]
    assert is_exact == [False, feeds_condition]


def generator(test, stride):
    """Picks a token with a layer in each turn, until it is 39 or `test` fails on the counter."""
    main = Graph()
    condition, body = Graph(main), Graph(main)

    def carried(graph):
        names = "count", "token"
        return *(graph.input(name, (), "int32") for name in names), graph.input("state", SHAPE)

    def made(graph, op, *operands, dtype="bool", **more):
        return graph.op(op, *operands, results=[graph.tensor(dtype=dtype)], **more)

    def number(value):
        return np.array(value, np.int32)

    count, token, _ = carried(condition)
    join, compare = test.split()
    operands = (count, number(9)) if compare == "LESS" else (number(9), count)
    tests = made(condition, "NOT_EQUAL", token, number(39)), made(condition, compare, *operands)
    condition.subgraph.outputs = [made(condition, join, *tests)]
    count, _, state = carried(body)
    turned = body.dense(state, np.roll(np.eye(40), 1, 0))
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    scores = body.op("RESHAPE", turned, number([40]))
    token = made(body, "ARG_MAX", scores, number(0), dtype="int32", options=options)
    count = made(body, "ADD", count, number(stride), dtype="int32", options=ADD)
    body.subgraph.outputs = [count, token, turned]
    results = [main.tensor((), "int32"), main.tensor((), "int32"), main.tensor(SHAPE)]
    options = schema.WhileOptionsT(condition.index, body.index)
    main.op("WHILE", number(0), number(0), main.input("x", SHAPE), options=options, results=results)
    return main.finish(y=results[2])


@pytest.mark.parametrize(
    ("test", "stride", "weights"),
    [
        ("LOGICAL_AND LESS", 1, "int8"),
        ("LOGICAL_AND GREATER", 2, "int8"),
        ("LOGICAL_AND LESS", -1, "float32"),
        ("LOGICAL_OR LESS", 1, "float32"),
    ],
)
def test_a_layer_that_picks_tokens_is_quantized_if_a_counter_ends_its_loop(test, stride, weights):
    module = read_tflite(content := generator(test, stride))
    QuantizeWeights("int8").run(module, new_context())
    result = write_tflite(module)
    assert dense_types(result) == [weights]
    peaks = samples_of(x=np.float32(np.eye(40)[[0, 20, 35], None]))
    np.testing.assert_allclose(run(result, peaks)["y"], run(content, peaks)["y"], atol=0.02)


def test_integers_only_refuses_a_float_condition_and_takes_an_integer_one():
    with pytest.raises(PreliteError, match=r"the condition of the loop '.+' depends on floats"):
        refuse_float_conditions(read_tflite(solver()))
    refuse_float_conditions(read_tflite(solver("int32")))
