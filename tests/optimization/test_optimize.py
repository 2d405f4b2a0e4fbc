"""The optimize stage: its flag, its budget, and what happens if a rewrite is wrong."""

import numpy as np
import pytest

import prelite
from fixtures.small_files import Graph, read_ops
from prelite_passes.optimization import less_work, optimize
from prelite_passes.rewrite.rules import lowers


def rule(op, function):
    return lowers(op, because="", examples=[])(function)


def cosine_as_sine(b, x):
    return b.op("tfl.sin", x + np.pi / 2)


def tanh_as_sigmoid(b, x):
    return b.op("tfl.logistic", x)


def padded_with_zeros(b, x):
    return b.op("tfl.abs", x) + b.op("tfl.sum", x * np.zeros((40_000, 1), np.float32), [0])


@pytest.fixture
def convert(monkeypatch):
    graph = Graph()
    content = graph.finish(
        y=graph.op("ABS", graph.op("TANH", graph.op("COS", graph.input("x", (1, 8)))))
    )

    def with_rules(*rules, **options):
        monkeypatch.setattr(optimize, "rules_of", lambda each: rules * (each is less_work))
        result = prelite.convert(content, **options)
        return [op.kind for op in read_ops(result.content)], result.report

    return with_rules


def test_the_report_names_each_rewrite_unless_optimizing_is_off(convert):
    ops, report = convert(rule("tfl.cos", cosine_as_sine))
    assert "COS" not in ops and report.rewrites == {"cosine_as_sine": 1}
    ops, report = convert(rule("tfl.cos", cosine_as_sine), optimize=False)
    assert "COS" in ops and not report.rewrites


def test_a_wrong_rewrite_is_left_out_and_named(convert):
    ops, report = convert(rule("tfl.cos", cosine_as_sine), rule("tfl.tanh", tanh_as_sigmoid))
    assert ops == ["ADD", "SIN", "TANH", "ABS"] and report.verification.status == "passed"
    assert report.verification.notes[0].startswith("converted without the rewrite tanh_as_sigmoid")


def test_two_wrong_rewrites_turn_optimizing_off(convert):
    ops, report = convert(rule("tfl.cos", lambda b, x: -x), rule("tfl.tanh", tanh_as_sigmoid))
    assert ops == ["COS", "TANH", "ABS"] and "--no-optimize" in report.verification.notes[0]


def test_a_retry_without_a_rewrite_does_not_run_the_converter_again(monkeypatch):
    import tensorflow as tf

    rules = rule("tfl.cos", cosine_as_sine), rule("tfl.tanh", tanh_as_sigmoid)
    monkeypatch.setattr(optimize, "rules_of", lambda each: rules * (each is less_work))
    model = tf.function(lambda x: tf.tanh(tf.cos(x)), input_signature=[tf.TensorSpec((1, 8))])
    stages = []
    report = prelite.convert(model, progress=stages.append).report
    assert report.rewrites == {"cosine_as_sine": 1} and report.verification.status == "passed"
    assert [stages.count(each) for each in ("preparing", "converting", "verifying")] == [1, 1, 4]


def test_a_rewrite_that_would_grow_the_file_too_much_is_declined(convert):
    ops, report = convert(rule("tfl.abs", padded_with_zeros))
    assert ops == ["COS", "TANH", "ABS"] and not report.rewrites
