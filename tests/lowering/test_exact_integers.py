"""Integer arithmetic in float64 is exact in the file, or else the verdict says that it is not."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures import graphs, modules, oracle
from prelite.driver.context import new_context
from prelite_passes.analysis.inference import analyze
from prelite_passes.analysis.narrowing import inexact_integer_steps, is_narrowed
from prelite_passes.cleanup.simplify import Simplify
from prelite_passes.lowering.lower_ops import LowerExactIntegers

ceil, floor = tf.math.ceil, tf.floor


def wide(x):
    return tf.cast(x, "float64")


def whole(x):
    return tf.cast(x, "int32")


def in_a_loop(n):
    return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x / 7), (0, wide(n)))[1]


EXACT = {
    "padded_length": lambda n, m: whole(ceil(n / 7)) * 7 - n,
    "computed_divisor": lambda n, m: ceil(n / m),
    "twice": lambda n, m: ceil(floor(n / m) / -3),
    "towards_zero": lambda n, m: whole(n / -7 * 3 + 0.25),
    "ties_to_even": lambda n, m: whole(tf.round(n / 6)),
    "decimal_factor": lambda n, m: whole(wide(n) * 0.8),
    "clamped": lambda n, m: whole(ceil(tf.maximum(n / 7, 1))),
    "share": lambda n, m: n / m >= 0.3,
    "remainder": lambda n, m: whole(wide(n) % -7.5 * 2),
    "round_trip": lambda n, m: whole(wide(n)),
    "unstacked": lambda n, m: whole(floor(tf.unstack(tf.reshape(n / 49, [2, -1]))[1])),
    "gaps": lambda n, m: tf.cast(wide(n + m)[1:] - wide(n)[:-1], "float32"),
}
INEXACT = {
    "root": (lambda n: floor(tf.sqrt(wide(n))), "Floor"),
    "cancelled_divisor": (lambda n: whole(n / 49 * 49), "Cast"),
    "factor_that_float64_gets_wrong": (lambda n: whole(wide(n) * 0.7), "Cast"),
    "two_rounded_terms": (lambda n: ceil(n / 3 + n / 7), "Ceil"),
    "would_overflow": (lambda n: wide(n) * wide(n) * wide(n) > 8, "Greater"),
    "loop": (lambda n: floor(in_a_loop(n)), "Floor"),
}


def test_ratios_of_integers_are_exact_and_pass(tmp_path):
    def function(n, m):
        return {name: each(n, m) for name, each in EXACT.items()}

    spec = tf.TensorSpec([None], "int32")
    folder = modules.save(tmp_path, serving_default=(function, {"n": spec, "m": spec}))
    n = np.int32([*range(-3000, 3000), *range(2**25, 2**25 + 3000)])
    m = np.random.default_rng(0).integers(-20, 21, len(n), "int32")
    result = prelite.convert(
        folder, inputs={"n": n[:6000].reshape(6, -1), "m": m[:6000].reshape(6, -1)}
    )
    assert result.report.verification.status == "passed", result.report.verification.notes
    actual = Interpreter(model_content=result.content).get_signature_runner()(n=n, m=m)
    # It runs eagerly, since TensorFlow's graph optimizer would multiply by a rounded reciprocal.
    for name, expected in function(tf.constant(n), tf.constant(m)).items():
        # A float64 result has passed through float32, which holds the integers up to 2**24.
        rounded = np.float32(expected) if expected.dtype == tf.float64 else expected
        np.testing.assert_array_equal(actual[name], rounded, name)


def lowered(function, dtype, runtime="interpreter"):
    """Returns the analysis of the function after the pass, and its input."""
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(dtype, [None], "x")), "y")
    module, context = graphs.load(graph.as_graph_def(), fetches=["y"]), new_context()
    for step in LowerExactIntegers(runtime), Simplify():
        step.run(module, context)
    placeholder = next(node for node in module.graph.body.nodes if node.name == "x")
    return analyze(module, context), placeholder.output


@pytest.mark.parametrize("name", INEXACT)
def test_a_step_with_no_exact_form_is_found(name):
    function, op = INEXACT[name]
    assert [node.op for node in inexact_integer_steps(lowered(function, "int32")[0])] == [op]


def test_micro_has_no_exact_form():
    assert inexact_integer_steps(lowered(lambda n: ceil(n / 7), "int32", "micro")[0])


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (lambda x: x[1:] - x[:-1], "float64", True),
        (whole, "float64", True),
        (lambda x: wide(x) - tf.reduce_mean(wide(x)), "int64", True),
        (lambda x: wide(x)[1:] - wide(x)[:-1], "int64", False),
        (lambda x: 1 - x / 7, "int32", False),
        (lambda x: tf.exp(tf.cast(x[:, None], "float32")), "float64", False),
        (lambda x: floor(wide(x) * np.pi), "float32", False),
        (lambda x: floor(wide(x) * tf.sqrt(wide(tf.rank(x) + 1))), "float32", False),
    ],
)
def test_only_an_input_whose_digits_matter_is_narrowed(function, dtype, expected):
    analysis, x = lowered(function, dtype)
    assert is_narrowed(analysis, x) == expected
    assert not inexact_integer_steps(analysis)


def test_the_verdict_names_what_was_narrowed(tmp_path):
    def function(times, n):
        return {"gaps": times[:, 1:] - times[:, :-1], "root": floor(tf.sqrt(wide(n * n) + 0.5))}

    specs = {"times": tf.TensorSpec([1, 4], "float64"), "n": tf.TensorSpec([1, 4], "int32")}
    folder = modules.save(tmp_path, serving_default=(function, specs))
    result = prelite.convert(folder)
    notes = " ".join(result.report.verification.notes)
    assert result.report.verification.status == "partial"
    assert "input 'times'" in notes and "Floor" in notes
    samples = {"times": np.float64(oracle.normal(5, 4)), "n": np.int32(9 * oracle.normal(5, 4))}
    verification = prelite.verify(folder, result.content, inputs=samples)
    assert verification.status == "partial"
    assert ["Floor" in note for note in verification.notes] == [True]
