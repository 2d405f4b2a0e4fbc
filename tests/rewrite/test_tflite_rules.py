"""Patterns and the builder on `tfl` ops. `check_rule` runs each example before and after."""

from dataclasses import replace

import numpy as np
import pytest

from fixtures import small_files
from fixtures.tflite_examples import check_rule, module_of
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite_passes.ir import DType, Quantization, Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.rules import (
    DeclinedError,
    capture,
    constant,
    example,
    floats,
    lowers,
    op,
    usual,
)
from prelite_passes.tflite import legalize

X, Y = floats(2, 4, low=-9, high=9), floats(2, 4, low=-9, high=9)
WEIGHTS = np.random.default_rng(0).normal(size=(3, 4))
ROWS = replace(X, least=1)  # XNNPACK refuses the BATCH_MATMUL of an empty batch.
DENSE = "tfl.fully_connected"
WITH_BIAS, WITH_NONE, WITHOUT = (
    example(ROWS, WEIGHTS, *bias, op=DENSE, absolute=1e-4)
    for bias in ([[1.0, -2.0, 3.0]], [None], [])
)
ACTIVATED = [example(X, Y, fused_activation_function=n) for n in ("RELU", "RELU6", "RELU_N1_TO_1")]


def rule(what, function, examples, counter_examples=(), **more):
    return lowers(what, because="", examples=examples, counter_examples=counter_examples, **more)(
        function
    )


def subtract(b, x, y):
    return x + -y


def activated(b, x, y, *, fused_activation_function):
    return b.activation(x + -y, fused_activation_function)


def product(b, x, w, bias=None):
    y = x @ w.need_constant("the weights").T
    return y if bias is None else y + bias


x, y, w = map(capture, "xyw")
QUANTIZED = example(X, Y, quantize="int8")
SQUARE = example(X, op="tfl.square")
RULES = {
    "op_is_plain": rule("tfl.sub", subtract, [example(X, Y)], [*ACTIVATED, QUANTIZED]),
    "pattern_is_plain": rule(x - y, subtract, [example(X, Y)], [*ACTIVATED, QUANTIZED]),
    "op_with_activation": rule("tfl.sub", activated, [example(X, Y), *ACTIVATED]),
    "pattern_with_activation": rule(x - y, activated, [example(X, Y), *ACTIVATED]),
    "optional_operand": rule(DENSE, product, [WITH_BIAS, WITH_NONE, WITHOUT]),
    "captured_optional_operand": rule(
        op(DENSE, x, w, capture("bias")), product, [WITH_BIAS, WITH_NONE, WITHOUT]
    ),
    "left_out": rule(
        op(DENSE, x, w, None), lambda b, x, w: product(b, x, w), [WITH_NONE, WITHOUT], [WITH_BIAS]
    ),
    "not_listed": rule(
        op(DENSE, x, w), lambda b, x, w: product(b, x, w), [WITH_NONE, WITHOUT], [WITH_BIAS]
    ),
    "constant_is_not_left_out": rule(
        op(DENSE, x, w, constant().named("bias")), product, [WITH_BIAS], [WITH_NONE, WITHOUT]
    ),
    "quantized_constant": rule(
        op(DENSE, x, constant().named("w"), constant().named("y")),
        lambda b, x, w, y: b.same_op(b.reshape(x, [1, -1, 4]), w, y),
        [replace(WITH_BIAS, quantize="int8")],
        quantized=True,
    ),
    "inner_op_is_not_quantized": rule(
        -op(("tfl.relu", "tfl.dequantize"), x).named("y"),
        lambda b, y: y * -1,
        [example(example(X, op="tfl.relu"))],
        [example(example(X, op="tfl.relu"), quantize="int8")],
    ),
    "commuting": rule(
        op("tfl.square", x) * y,
        lambda b, x, y: x * x * y,
        [example(SQUARE, Y), example(Y, SQUARE)],
    ),
    "not_commuting": rule(
        op("tfl.square", x) - y,
        lambda b, x, y: x * x - y,
        [example(SQUARE, Y, absolute=1e-4)],
        [example(Y, SQUARE)],
    ),
    "number_takes_the_scale": rule(
        "tfl.pad",
        lambda b, x, amounts: b.op("tfl.padv2", x, amounts, 0),
        [
            example(floats(2, 4, low=-1, high=9), [[0, 0], [1, 2]], quantize=mode)
            for mode in (None, "int8")
        ],
        quantized=True,
    ),
    "another_scale_declines": rule(
        "tfl.relu",
        lambda b, x: b.maximum(x, 0),
        [example(X), example(floats(2, 4, low=0, high=9), quantize="int8")],
        [example(X, quantize="int8")],
        quantized=True,
    ),
    "convolution_has_unit_strides": rule(
        x * constant().named("w"),
        lambda b, x, w: b.op("tfl.depthwise_conv_2d", x, w, np.zeros(3)),
        [example(usual(1, 2, 2, 3, least=1), WEIGHTS[:, 0].reshape(1, 1, 1, 3))],
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_keeps_the_results(name):
    assert check_rule(RULES[name])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (rule("tfl.sub", lambda b, x, y: y + -x, [example(X, Y)]), "random"),
        (rule("tfl.abs", lambda b, x: b.sqrt(x * x), [example(floats(4, 16))]), "edges"),
        (rule("tfl.sub", subtract, [example(X, Y), ACTIVATED[0]]), "does not fire"),
        (rule("tfl.sub", subtract, [example(X, Y)], [example(Y, X)]), "counter-example"),
        (replace(RULES["op_is_plain"], quantized=True), "no quantized example"),
        (replace(RULES["op_is_plain"], examples=[]), "no example"),
    ],
)
def test_a_wrong_rule_fails_its_test(wrong, message):
    with pytest.raises(AssertionError, match=message):
        check_rule(wrong)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda b, x: x + x, DeclinedError, "would need a scale"),
        (lambda b, x: b.maximum(x, 0.3), DeclinedError, "does not fit the scale"),
        (lambda b, x: b.maximum(x, 100), DeclinedError, "does not fit the scale"),
        (lambda b, x: b.cast(x, FLOAT32), DeclinedError, "ignore the scale"),
        (lambda b, x: b.activation(x, "SIGN_BIT"), DeclinedError, "no op of its own"),
        (lambda b, x: b.op("tfl.quantize", x), TypeError, "given with `to`"),
        (lambda b, x: b.op("tfl.relu", x, alpha=1), TypeError, "no option 'alpha'"),
    ],
)
def test_the_builder_refuses_what_would_be_wrong(body, error, message):
    type = Type(DType.named("int8"), (2,), quantization=Quantization.per_tensor(0.5, 3))
    with pytest.raises(error, match=message):
        module_of([type], lambda b, x: [body(b, x)])


def test_a_branchs_results_stay_separate_after_a_rule(monkeypatch):
    main = small_files.Graph()
    branch = small_files.Graph(main)
    first = branch.op("ABS", branch.input("x", [4]))
    branch.subgraph.outputs = [first, branch.op("RELU", first)]
    options = small_files.schema.IfOptionsT(branch.index, branch.index)
    results = [main.tensor([4]), main.tensor([4])]
    main.op(
        "IF", main.input("c", [1], "bool"), main.input("x", [4]), options=options, results=results
    )
    module = read_tflite(main.finish(y=main.op("ADD", *results)))
    needless = rule(op("tfl.relu", op("tfl.abs", x).named("y")), lambda b, y: y, [])
    monkeypatch.setattr(legalize, "rules_of", lambda _: [needless])
    legalize.Legalize().run(module, new_context())
    content, values = write_tflite(module), np.float32([1, -2, 3, -4])
    assert not small_files.read_ops(content, "RELU")
    found = small_files.runner(content)(c=np.array([True]), x=values)["y"]
    np.testing.assert_array_equal(found, 2 * abs(values))
