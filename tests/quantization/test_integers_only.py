"""Files with no float op, run in LiteRT and in Micro beside the float file that they came from.

Each model has many outputs. An output's error is its RMS difference over its own spread.
"""

from functools import cache

import numpy as np
import pytest

from fixtures import quantizing
from fixtures.small_files import read_ops, samples_of
from fixtures.tflite_examples import check_rule, module_of
from prelite.common.calls import Call, Refusal
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.refusals import refuse_float_ops
from prelite.runtimes import litert
from prelite_passes.errors import PreliteError
from prelite_passes.ir import DType, Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.quantization.formulas import ELEMENTWISE, Formulas
from prelite_passes.quantization.simulation import simulated
from prelite_passes.rewrite.rule import rules_of
from prelite_passes.targets import RUNTIMES
from prelite_passes.tflite import decompositions

LIMITS = {"int8": 0.035, "int16x8": 0.005}
"""Rounding a normal input to 8 bits costs 1% of its spread. int16x8 still has 8-bit weights."""
RULES = rules_of(decompositions)
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(24, 1, 6, 16)).astype(np.float32)
GAINS, OFFSETS = RANDOM.uniform(0.5, 2, (2, 16))
CAUSAL = np.tri(6, dtype=np.float32)


def rsqrt(b, x):
    return b.op("tfl.rsqrt", x)


def normalizations(b, x):
    mean = b.mean(x, -1, keep=True)
    variance = b.mean(b.op("tfl.squared_difference", x, mean), -1, keep=True)
    factor = rsqrt(b, variance + 1e-12) * GAINS
    return [
        x * factor + (OFFSETS - mean * factor),
        (x - mean) / (b.sqrt(variance) + 1e-5),
        x * rsqrt(b, b.mean(b.square(x), -1, keep=True) + 1e-6) * GAINS,
        b.op("tfl.l2_normalization", x),
    ]


def attention(b, x):
    scores = b.op("tfl.batch_matmul", x, x * -0.25, adj_y=True)
    is_kept = b.reshape(b.slice(x, 2, 0, 1), [1, 1, 6]) > 0.0
    flags = b.cast(is_kept | (np.arange(6) == 0), FLOAT32)
    masked = [
        scores + (1 - CAUSAL) * -1e9,
        b.where(CAUSAL > 0, scores, -np.inf),
        b.where(CAUSAL > 0, scores * 2.0, -1e30) * 0.5,
        scores * CAUSAL - (1 - CAUSAL) * 1e10,
        b.transpose(scores + (1 - CAUSAL.T) * -1e9, [0, 2, 1]),
        scores + (1.0 - flags) * -1e4,
    ]
    padded = b.pad(b.reshape(x - 4.0, [1, 6, 16, 1]), 1, 1, 1, np.finfo(np.float32).min)
    window = {"filter_height": 2, "filter_width": 1, "padding": "VALID"}
    pooled = b.op("tfl.max_pool_2d", padded, **window)
    return [*(b.op("tfl.softmax", each) for each in masked), pooled]


def functions(b, x):
    softplus = b.relu(x) + b.log(1.0 + b.exp(-b.abs(x)))
    positive = b.abs(b.op("tfl.reverse_v2", x, [1])) + 0.5
    return [
        x * b.tanh(softplus),
        b.where(x > 0.0, x * 1.05, (b.exp(x * 3.0) - 1.0) * 1.76),
        *(b.op(f"tfl.{name}", x) for name in ("elu", "gelu", "hard_swish", "sin", "relu_n1_to_1")),
        *(b.op(f"tfl.{name}", b.reshape(positive, [6, 16])) for name in ("log", "sqrt", "rsqrt")),
        b.exp(x * 0.5),
        b.op("tfl.pow", positive, 1.7),
        x / positive,
        x / b.where(b.op("tfl.reverse_v2", x, [2]) > 0.0, positive + 1.0, -1.0 - positive),
        b.op("tfl.log_softmax", x),
        b.op("tfl.cumsum", x, 1),
        b.pad(x, 1, 1, 2, 1.5),
        b.gather_nd(x, [[0, 3], [0, 1]]),
    ]


def volumes(b, x):
    weights = np.random.default_rng(1).normal(size=(3, 2, 2, 2, 2))
    y = b.op("tfl.conv_3d", b.reshape(x, [1, 3, 4, 4, 2]), weights, None, padding="SAME")
    shape, options = [1, 6, 4, 4, 2], {"padding": "SAME", "stride_d": 2}
    return [b.op("tfl.conv_3d_transpose", shape, weights, y, None, **options)]


def away_from_zero(rows):
    """A comparison with zero then has the same result after rounding."""
    return rows + np.float32(0.05) * np.sign(rows)


@cache
def file_of(body, shape=(1, 6, 16), dtype="float32"):
    return write_tflite(module_of([Type(DType.named(dtype), shape)], body))


def outputs(content, rows, runtime="interpreter"):
    calls = [Call("serving_default", each) for each in samples_of(x0=rows)]
    outcomes = litert.jobs.run(runtime, content, calls)
    assert not [each for each in outcomes if isinstance(each, Refusal)]
    return {name: np.array([each[name] for each in outcomes]) for name in outcomes[0]}


def assert_close(found, expected, limit):
    errors = {
        name: float(np.sqrt(np.mean((found[name] - values) ** 2)) / values.std())
        for name, values in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error < limit} == {}


def in_integers(content, rows, mode, runtime="interpreter"):
    result = quantizing.integers_only(content, samples_of(x0=rows), mode, runtime)
    module = read_tflite(result)
    refuse_float_ops(module, mode)
    assert RUNTIMES[runtime].objection_to(module) is None
    return result


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_decomposition_keeps_the_results_of_its_examples(rule):
    check_rule(rule)


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
@pytest.mark.parametrize("mode", LIMITS)
@pytest.mark.parametrize("body", [normalizations, attention, functions, volumes])
def test_a_model_computes_the_same_in_integers(body, mode, runtime):
    content, rows = file_of(body), away_from_zero(ROWS)
    result, expected = in_integers(content, rows, mode, runtime), outputs(content, rows)
    # Micro has some ops only in int8, and a convolution's weights have 8 bits in both modes.
    has_8_bits = body is volumes or (body, runtime) == (functions, "micro")
    limit = LIMITS["int8" if has_8_bits else mode]
    assert_close(outputs(result, rows, runtime), expected, limit)
    simulation = write_tflite(simulated(read_tflite(result)))
    assert_close(outputs(simulation, rows), expected, limit)


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
def test_small_and_empty_rows_are_normalized_beside_large_ones(runtime):
    """Their variances span a factor of 400, and an epsilon of 1e-12 gives a factor of 1e6."""
    rows = ROWS * np.float32([1, 0.05, 0, 0.3, 0.1, 1])[:, None]
    content = file_of(normalizations)
    result = in_integers(content, rows, "int16x8", runtime)
    assert_close(outputs(result, rows, runtime), outputs(content, rows), 0.02)


def test_a_mean_of_many_large_values_does_not_overflow():
    content = file_of(lambda b, x: [b.mean(x, [1, 2])], (1, 600, 500))
    rows = np.float32([5, 7, 9])[:, None, None, None] * np.ones((1, 600, 500), np.float32)
    result = in_integers(content, rows, "int16x8")
    assert_close(outputs(result, rows), outputs(content, rows), LIMITS["int16x8"])


def test_a_steep_table_is_no_further_from_the_model_than_its_simulations_are_from_each_other():
    content = file_of(lambda b, x: [b.sin(x * 6.0)])
    module = read_tflite(in_integers(content, ROWS, "int8"))
    dithers = None, *map(np.random.default_rng, range(4))
    exact, *draws = (outputs(write_tflite(simulated(module, d)), ROWS)["y0"] for d in dithers)
    assert (exact - outputs(content, ROWS)["y0"]).std() < max((exact - d).std() for d in draws)


def test_an_int8_root_has_no_bias():
    content, rows = file_of(lambda b, x: [b.sqrt(x)]), np.abs(ROWS) + 0.5
    errors = outputs(in_integers(content, rows, "int8"), rows)["y0"] - np.sqrt(rows)
    assert abs(errors.mean()) < 0.1 * np.sqrt(rows.max()) / 255


def test_the_statistics_of_an_int8_file_have_16_bits():
    result = in_integers(file_of(normalizations), ROWS, "int8")
    assert {op.outputs[0].dtype for op in read_ops(result, "MEAN")} == {"int16"}
    assert {op.inputs[0].dtype for op in read_ops(result, "DEQUANTIZE")} == {"int8"}


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
@pytest.mark.parametrize("mode", LIMITS)
def test_zeros_and_negatives_that_calibration_never_saw_do_not_fail_a_call(mode, runtime):
    def steep(b, x):
        y = b.op("tfl.reverse_v2", x, [1])
        return [b.sqrt(x), b.log(x), rsqrt(b, x), y / x]

    result = in_integers(file_of(steep), np.abs(ROWS) + 0.5, mode, runtime)
    found = outputs(result, np.concatenate([ROWS[:2], 0 * ROWS[:1]]), runtime)
    assert all(np.isfinite(each).all() for each in found.values())


def test_a_mask_works_although_calibration_never_saw_it_set():
    def masked(b, x):
        return [b.op("tfl.softmax", x + b.cast(b.slice(x, 1, 0, 1) < -0.5, FLOAT32) * -1e9)]

    rows, content = ROWS.copy(), file_of(masked)
    rows[:, :, 0] = 0
    result = in_integers(content, rows, "int8")
    rows[:, :, 0, ::2] = -1
    assert_close(outputs(result, rows), outputs(content, rows), LIMITS["int8"])


def test_a_large_factor_or_offset_is_not_taken_for_a_mask():
    def sharp(b, x):
        large = x * 2e3
        return [
            b.op("tfl.softmax", large + 1.0),
            b.max(x * 2e3 + (1 - CAUSAL[0, :, None]) * 3e3, 1),
        ]

    content = file_of(sharp)
    found, expected = outputs(in_integers(content, ROWS, "int16x8"), ROWS), outputs(content, ROWS)
    assert (found["y0"].argmax(-1) == expected["y0"].argmax(-1)).all()
    assert_close(found, {"y1": expected["y1"]}, LIMITS["int16x8"])


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
@pytest.mark.parametrize("mode", LIMITS)
@pytest.mark.parametrize("step", [1e-4, 30.0])
def test_comparisons_are_exact_at_any_scale(mode, runtime, step):
    def compared(b, x):
        others = 2 * step, 1e9, b.op("tfl.reverse_v2", x, [1])
        names = ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]
        return [b.op(f"tfl.{name}", x, each) for name in names for each in others]

    rows, content = np.rint(2 * ROWS[:4]) * np.float32(step), file_of(compared)
    found = outputs(in_integers(content, rows, mode, runtime), rows, runtime)
    np.testing.assert_equal(found, outputs(content, rows))


@pytest.mark.parametrize("runtime", ["interpreter", "micro"])
@pytest.mark.parametrize("mode", LIMITS)
@pytest.mark.parametrize(("dtype", "high"), [("uint8", 256), ("int32", 10**6), ("bool", 2)])
def test_a_cast_from_integers(mode, runtime, dtype, high):
    content = file_of(lambda b, x: [b.cast(x, FLOAT32) * 0.5], (1, 50), dtype)
    rows = RANDOM.integers(0, high, (4, 1, 50)).astype(dtype)
    result = in_integers(content, rows, mode, runtime)
    assert_close(outputs(result, rows, runtime), outputs(content, rows), 0.01)


def test_the_formulas_compute_what_litert_does():
    binary = ["add", "div", "floor_div", "floor_mod", "maximum", "minimum", "mul", "pow", "sub"]
    tests = ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]
    others = ["logical_and", "logical_not", "logical_or", "select", "select_v2"]
    unary = sorted({op.removeprefix("tfl.") for op in ELEMENTWISE} - {*binary, *tests, *others})

    def every_op(b, x):
        flags = [b.op(f"tfl.{name}", x, 0.5) for name in tests]
        flags += [(x > 0.0) & (x < 1.0), (x > 1.0) | (x < 0.0), ~(x > 0.0)]
        return [
            *(b.op(f"tfl.{n}", b.abs(x) + 0.1 if "sqrt" in n or n == "log" else x) for n in unary),
            *(b.op(f"tfl.{name}", x, 3.0) for name in binary),
            *(b.where(each, x, 7.0) for each in flags),
            b.op("tfl.select", x > 0.0, x, -x),
            b.op("tfl.gelu", x, approximate=True),
            b.op("tfl.leaky_relu", x, alpha=0.3),
            b.op("tfl.sub", 4.0, x, fused_activation_function="RELU6"),
        ]

    x, content = np.arange(-7, 7, 0.25, np.float32), file_of(every_op, (56,))
    function = next(iter(read_tflite(content).functions))
    formulas, expected = Formulas(function), outputs(content, x[None])
    for number, value in enumerate(function.body.results):
        found = formulas.ending_in(value.node)(x.astype(float))
        np.testing.assert_allclose(
            found, expected[f"y{number}"][0], 1e-5, 1e-5, err_msg=value.node.op
        )


def test_an_op_with_no_integer_form_is_named_with_its_layer():
    def angle(b, x):
        y = b.atan2(x, b.op("tfl.reverse_v2", x, [1]))
        y.value.node.name = "model/phase/Atan2"
        return [y * 2.0]

    with pytest.raises(PreliteError, match="no int8 kernel: ATAN2 in 'phase';"):
        in_integers(file_of(angle), ROWS, "int8")


def test_an_operands_range_does_not_cover_the_result_that_overwrites_it():
    content = file_of(lambda b, x: [b.tanh(x * 0.5 * 1e3 * 1e-3)])
    result = quantizing.quantized(content, samples_of(x0=ROWS), "int8")
    assert_close(outputs(result, ROWS), outputs(content, ROWS), LIMITS["int8"])
