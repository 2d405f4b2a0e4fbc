"""StableHLO in an `XlaCallModule` becomes a file that gives what XLA gives."""

import re
from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import prelite
from fixtures import fuzz_stablehlo, modules, oracle
from fixtures.modules import weights
from fixtures.oracle import normal
from fixtures.random_stablehlo import faults, random_program
from fixtures.stablehlo import Program, Tensor, array, differences
from prelite_passes.stablehlo import elementwise
from prelite_passes.stablehlo.linear import Linear, Unknown, decide

FLOAT, INTEGER = Tensor("", ()), Tensor("", (), "i32")
DOT = (
    "dot_dimension_numbers = "
    "#stablehlo.dot<lhs_contracting_dimensions = [{}], rhs_contracting_dimensions = [0]>"
)


def converted(p, folder, **options):
    result = prelite.convert(p.save(folder), verify=False, **options)
    assert result.report.counts["XLA modules opened"] == 1
    assert not differences(result.content, folder, p.feeds)
    return result


def number(p, value, like):
    return p.broadcast(p.constant(value), like.shape)


def reduced(p, name, x, start):
    """Over the last axis, and broadcast back."""
    attrs, kept = f"dimensions = {array([len(x.shape) - 1])}", range(len(x.shape) - 1)
    y = p.op(
        "reduce", x, p.constant(start), shape=x.shape[:-1], attrs=attrs, regions=p.combiner(name)
    )
    return p.broadcast(y, x.shape, kept)


def sigmoid(p, x):
    one = number(p, 1.0, x)
    return p.op("divide", one, p.op("add", one, p.op("exponential", p.op("negate", x))))


def test_random_dimension_numbers(tmp_path):
    assert not faults(random_program(seed=2, repeats=3), tmp_path)


def test_a_wrong_translation_is_caught_and_the_module_converts_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(elementwise._OPS, "add", elementwise._OPS["subtract"])
    p = Program()
    p.outputs = [p.op("add", p.input(normal(3)), p.input(normal(3, seed=1)))]
    result = prelite.convert(p.save(tmp_path))
    assert "StableHLO whole" in result.report.verification.notes[0]
    assert not differences(result.content, tmp_path, p.feeds)


def test_edge_values(tmp_path):
    p = Program()
    x = p.input(np.array([7, -7, 7, -7, 5, 0, 2**31 - 1], np.int32))
    y = p.input(np.array([2, 2, -2, -2, 0, 33, 31], np.int32))
    for element in "i32", "ui32":
        pair = [p.op("bitcast_convert", each, element=element) for each in (x, y)]
        names = "divide", "remainder", "subtract", "maximum", "and", "shift_left"
        names += "shift_right_logical", "shift_right_arithmetic"
        p.outputs += [*(p.op(name, *pair) for name in names), p.compare("LT", *pair)]
    halves = p.input(np.array([0.49999997, 0.5, 1.5, 2.5, -2.5, -0.5, 8388609], np.float32))
    p.outputs += [p.op(f"round_nearest_{each}", halves) for each in ("afz", "even")]
    p.outputs += [p.op("convert", halves, element=each) for each in ("i32", "i1")]
    p.outputs.append(p.op("remainder", halves, number(p, -2.0, halves)))

    odd = p.input(np.array([0.0, np.nan, -np.inf, -0.0, 1, -np.nan, np.inf], np.float32))
    places = p.op("iota", shape=[7], element="i32", attrs="iota_dimension = 0")

    def by_two_keys(a, b, c, d, *_):
        tied = p.op("and", p.compare("EQ", a, b), p.compare("GT", c, d, "TOTALORDER"))
        return [p.op("or", p.compare("LT", a, b), tied)]

    for keys, comparator in (
        ([odd], lambda a, b, *_: [p.compare("LT", a, b, "TOTALORDER")]),
        ([y], lambda a, b, *_: [p.compare("GT", p.op("abs", a), p.op("abs", b))]),
        ([x, odd], by_two_keys),
    ):
        operands = [*keys, places]
        region = p.region([replace(each, shape=()) for each in operands for _ in "ab"], comparator)
        p.outputs += p.results(
            "sort", operands, operands, "dimension = 0, is_stable = true", [region]
        )

    for index in -1, 1, 3:
        branches = [p.region([], lambda n=n: [p.op(n, halves)]) for n in ("abs", "negate", "sign")]
        p.outputs += p.results("case", [p.input(np.array(index, np.int32))], [halves], "", branches)
    converted(p, tmp_path)


def test_what_jax_spells_out_becomes_single_ops(tmp_path):
    p = Program()
    x = p.input(normal(3, 8) * 4)
    zero = number(p, 0.0, x)

    def times(factor, y):
        return p.op("multiply", number(p, factor, y), y)

    cube = p.op("multiply", p.op("multiply", x, x), x)
    inner = times(0.7978846, p.op("add", x, times(0.044715, cube)))
    shifted = p.op("subtract", x, reduced(p, "maximum", x, -np.inf))
    powers = p.op("exponential", shifted)
    is_positive = p.compare("GT", x, zero)
    below = p.op("exponential_minus_one", p.op("select", is_positive, zero, x))
    p.outputs = [
        sigmoid(p, x),
        p.op("minimum", p.op("maximum", x, zero), number(p, 6.0, x)),
        p.op("divide", powers, reduced(p, "add", powers, 0.0)),
        p.op("select", is_positive, x, below),
        p.op("select", p.compare("GE", x, zero), x, times(0.3, x)),
        p.op("multiply", x, times(0.5, p.op("add", number(p, 1.0, x), p.op("tanh", inner)))),
        p.op("subtract", shifted, p.op("log", reduced(p, "add", powers, 0.0))),
        *(
            p.op("add", x, p.op("divide", reduced(p, "add", x, 0.0), number(p, count, x)))
            for count in (8.0, 7.0)
        ),
    ]
    for padding in [7, 0], [0, 7]:
        attrs = f"window_dimensions = {array([1, 8])}, "
        attrs += f"padding = dense<{[[0, 0], padding]}> : tensor<2x2xi64>"
        p.outputs += p.results("reduce_window", [x, p.constant(0.0)], [x], attrs, p.combiner("add"))

    def first_greatest(a, i, b, j):
        wins = p.op("or", p.compare("GT", a, b), p.compare("NE", a, a))
        takes = p.op("or", wins, p.op("and", p.compare("EQ", a, b), p.compare("LT", i, j)))
        return [p.op("select", wins, a, b), p.op("select", takes, i, j)]

    places = p.op("iota", shape=x.shape, element="i32", attrs="iota_dimension = 1")
    p.outputs += p.results(
        "reduce",
        [p.outputs[1], places, p.constant(-np.inf), p.constant(0)],
        [Tensor("", (3,)), Tensor("", (3,), "i32")],
        f"dimensions = {array([1])}",
        [p.region([FLOAT, INTEGER] * 2, first_greatest)],
    )
    image = p.input(normal(1, 2, 3, 2))
    doubling = np.array([[1, 0.75, 0.25, 0], [0, 0.25, 0.75, 1]])
    for matrix in doubling, doubling[::-1]:
        operands = image, p.constant(matrix)
        p.outputs.append(p.op("dot_general", *operands, shape=[1, 3, 2, 4], attrs=DOT.format(1)))
    attrs = f"fft_type = #stablehlo<fft_type RFFT>, fft_length = {array([8])}"
    spectrum = p.op("fft", x, shape=[3, 5], element="complex<f32>", attrs=attrs)
    p.outputs.append(p.op("abs", spectrum, element="f32"))
    ops = oracle.ops(converted(p, tmp_path, optimize=False).content)
    singles = "LOGISTIC", "RELU6", "SOFTMAX", "ELU", "MEAN", "ARG_MAX", "RESIZE_BILINEAR"
    singles += "LEAKY_RELU", "GELU", "LOG_SOFTMAX"
    assert {op: ops[op] for op in singles} == dict.fromkeys(singles, 1)
    assert (ops["CUMSUM"], ops["EXP"], ops["BROADCAST_TO"]) == (2, 0, 0)


def scanned(batch, *, backwards=False):
    """A simple RNN over 6 steps, as `lax.scan` writes it, with the kernel applied beforehand."""
    p = Program()
    x = p.input(normal(batch, 6, 3), [None, 6, 3])
    size = p.op("get_dimension_size", x, shape=(), element="i32", attrs="dimension = 0")
    rows, zero = p.op("reshape", size, shape=[1]), p.constant(0)

    def vector(*parts):
        parts = [rows if n is None else p.constant([n]) if isinstance(n, int) else n for n in parts]
        return p.op("concatenate", *parts, shape=[len(parts)], attrs="dimension = 0")

    def spread(value, *shape, axes=()):
        attrs = f"broadcast_dimensions = {array(axes)}"
        operands = value, vector(*shape)
        return p.op("dynamic_broadcast_in_dim", *operands, shape=shape, element="f32", attrs=attrs)

    def times(left, matrix):
        shape, attrs = [*left.shape[:-1], 4], DOT.format(len(left.shape) - 1)
        return p.op("dot_general", left, p.constant(matrix), shape=shape, attrs=attrs)

    def swapped(value):
        shape = [value.shape[1], value.shape[0], 4]
        return p.op("transpose", value, shape=shape, attrs=f"permutation = {array([1, 0, 2])}")

    def step(steps, count, state, outputs):
        index = p.op("subtract", p.constant(5), count) if backwards else count
        first = vector(p.op("reshape", index, shape=[1]), 0, 0)
        most = p.op("subtract", vector(6, None, 4), vector(1, None, 4))
        first = p.op("clamp", vector(0, 0, 0), first, most)
        bounds = first, p.op("add", first, vector(1, None, 4)), vector(1, 1, 1)
        row = p.op("real_dynamic_slice", steps, *bounds, shape=[1, None, 4], element="f32")
        row = p.op("dynamic_reshape", row, vector(None, 4), shape=[None, 4], element="f32")
        state = p.op("tanh", p.op("add", row, times(state, weights(4, 4))))
        update = [outputs, spread(state, 1, None, 4, axes=[1, 2]), index, zero, zero]
        outputs = p.results("dynamic_update_slice", update, [outputs])[0]
        return [steps, p.op("add", count, p.constant(1)), state, outputs]

    is_valid = p.compare("GE", size, p.constant(1))
    attrs = 'call_target_name = "shape_assertion", has_side_effect = true, error_message = "a > b"'
    p.results("custom_call", [is_valid], [], attrs)
    bias = spread(p.constant(weights(4)), None, 6, 4, axes=[2])
    steps, nothing = swapped(p.op("add", times(x, weights(3, 4)), bias)), p.constant(0.0)
    start = [steps, zero, spread(nothing, None, 4), spread(nothing, 6, None, 4)]
    test = p.region(start, lambda _, count, *__: [p.compare("LT", count, p.constant(6))])
    p.outputs = [swapped(p.results("while", start, start, "", [test, p.region(start, step)])[3])]
    return p


def test_a_scan_with_an_open_batch_is_a_recurrent_layer(tmp_path):
    result = converted(scanned(3, backwards=True), tmp_path)
    assert [layer.cell for layer in result.report.layers] == ["simple"]


def test_pinned_sizes_leave_no_arithmetic_on_shapes(tmp_path):
    ops = oracle.ops(converted(scanned(2), tmp_path, batch_size=2, recurrent="loop").content)
    assert ops["FULLY_CONNECTED"] == 2
    assert not ops.keys() & {"SHAPE", "FILL", "BROADCAST_TO", "MAXIMUM"}


def test_only_idle_writes_go(tmp_path):
    p = Program()
    x, mean, total = (p.input(normal(3)) for _ in range(3))
    seed = p.input(np.array([1, 2], np.uint32))
    advanced = p.op("add", seed, p.constant(np.array([0, 1], np.uint32)))
    total = p.op("add", total, p.op("subtract", x, mean))
    p.outputs = [total, mean, total, advanced]
    variables = [tf.Variable(value) for value in list(p.inputs.values())[1:]]

    def serve(x):
        y, *after = p.call(x, *variables)
        for variable, value in zip(variables, after, strict=True):
            variable.assign(value)
        return {"y": y}

    modules.save(tmp_path, variables, serving_default=(serve, {"x": x.spec}))
    content = prelite.convert(tmp_path, verify=False).content
    calls = [{"x": normal(3, seed=seed)} for seed in range(3)]
    oracle.assert_matches(content, oracle.source(tmp_path), calls)
    assert oracle.ops(content)["READ_VARIABLE"] == 1
    details = Interpreter(model_content=content).get_tensor_details()
    assert np.uint32 not in [each["dtype"] for each in details]


@pytest.mark.parametrize(
    ("op", "attrs", "reason"),
    [
        ("popcnt", "", "the StableHLO op 'popcnt' has no translation"),
        ("custom_call", 'call_target_name = "mine", has_side_effect = true', "op 'mine' has no"),
        ("composite", 'name = "my.loop", decomposition = @again', "more than 64 deep"),
    ],
)
def test_a_module_that_cannot_be_translated_stays(tmp_path, op, attrs, reason):
    p = Program()
    x = p.input(np.arange(3, dtype=np.int32))
    p.functions = f"""func.func private @again(%x: {x.type}) -> {x.type} {{
        %y = call @again(%x) : ({x.type}) -> {x.type}
        return %y : {x.type} }}""" * (op == "composite")
    y = p.op(op, x, attrs=attrs)
    p.outputs = [p.op("negate", x if op == "custom_call" else y)]
    module = prelite.load(p.save(tmp_path))
    (remark,) = prelite.Pipeline.parse("open-xla-modules").run(module).entries
    assert reason in remark.message
    ops = {node.op for function in module.functions for node in function.body.nodes}
    assert "XlaCallModule" in ops
    assert "Neg" not in ops


def test_comparisons_of_linear_forms_are_decided_rightly():
    random, decided = np.random.default_rng(0), 0
    size = Linear.of(Unknown(0, is_natural=True))
    step = Linear.of(Unknown(1, is_natural=True, most=size - 1))
    runs = np.array([(n, i, 1) for n in range(1, 20) for i in range(n)])
    answers = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
    for factors in random.integers(-2, 3, (200, 2, 3)):
        x, y = (size * a + step * b + c for a, b, c in factors.tolist())
        for direction, compare in (answers | {"EQ": np.equal, "NE": np.not_equal}).items():
            if (answer := decide(direction, x, y)) is not None:
                decided += 1
                assert (compare(*(factors @ runs.T)) == answer).all()
    assert decided > 300


def test_damaged_bytecode_is_left_as_it_is_with_the_reason():
    reasons = set()
    for seed in range(40):
        module = fuzz_stablehlo.loaded(fuzz_stablehlo.damaged_graph(Random(seed)))
        with suppress(prelite.PreliteError):  # The reader may crash.
            remarks = prelite.Pipeline.parse("open-xla-modules").run(module).entries
            reasons.update(each.message for each in remarks)
    assert any("breaks StableHLO's rules" in each for each in reasons)


def exported_by_a_later_jax(folder, edit):
    p = Program()
    p.outputs = [p.op("negate", p.input(normal(2, 3)))]
    saved = SavedModel.FromString((file := p.save(folder) / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    (node,) = (n for each in functions for n in each.node_def if n.op == "XlaCallModule")
    edit(node.attr)
    file.write_bytes(saved.SerializeToString())
    return p.feeds


def test_an_op_of_a_later_stablehlo_asks_for_a_later_tensorflow(tmp_path):
    def edit(attrs):
        later = re.sub(rb"StableHLO_v\d", b"StableHLO_v9", attrs["module"].s)
        attrs["module"].s = later.replace(b"negate_v1", b"negate_v9")

    exported_by_a_later_jax(tmp_path, edit)
    with pytest.raises(prelite.PreliteError, match=r"has version 9\..*upgrade TensorFlow"):
        prelite.convert(tmp_path)


def test_a_module_that_this_tensorflow_cannot_run_does_not_ask_for_samples(tmp_path):
    feeds = exported_by_a_later_jax(tmp_path, lambda attrs: setattr(attrs["version"], "i", 99))
    verification = prelite.convert(tmp_path).report.verification
    assert verification.status == "partial" and verification.notes[0].endswith("upgrade TensorFlow")
    with pytest.raises(prelite.PreliteError) as caught:
        prelite.convert(tmp_path, inputs=feeds)
    assert caught.value.hint == "upgrade TensorFlow"
