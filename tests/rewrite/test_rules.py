"""The rule driver and the typed builder."""

from dataclasses import dataclass

import numpy as np
import pytest

from fixtures import graphs, sessions
from fixtures.graphs import const, node
from prelite import Pipeline, PreliteError
from prelite.driver.context import new_context
from prelite.formats import io
from prelite_passes.analysis.inference import analyze
from prelite_passes.ir import Rewriter, ShapeAttr, walk
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.pipeline import Pass
from prelite_passes.rewrite.rules import apply_rules, lowers, require

X = np.float32([[1, -2, 3]])


def rule(op, function):
    return lowers(op, because="a test", examples=())(function)


def graph(*more, functions=()):
    x = node("x", "Placeholder", dtype=FLOAT32, shape=ShapeAttr((None, 3)))
    return graphs.graph([x, *(more or [node("y", "Sin", "x", T=FLOAT32)])], functions)


def applied(proto, *rules):
    module, context = graphs.load(proto, fetches=["y"]), new_context()
    apply_rules(module, context, rules)
    return type(proto).FromString(io.dumps(module, "graphdef")), context.remarks


def result(*rules, proto=None):
    return sessions.run(applied(proto or graph(), *rules)[0], "y:0", x=X)


def test_a_number_takes_the_type_of_the_other_operand():
    np.testing.assert_array_equal(result(rule("Sin", lambda b, x: 1 - x * 0.5)), 1 - X / 2)


def test_shapes_are_inferred_as_the_rule_is_written():
    def check(b, x):
        wide = b.concat([x, x[:, :1]], 1)[:, None]
        assert (wide.shape, wide.size(2), b.sum(wide, 0).shape) == ((None, 1, 4), 4, (1, 4))
        return wide[:, 0, 1:]

    np.testing.assert_array_equal(result(rule("Sin", check)), [[-2, 3, 1]])


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda b, x: b.op("Mul", x), "needs 2 operands"),
        (lambda b, x: x * b.cast(x, INT32), "operand 1 must be float32"),
        (lambda b, x: b.cast(x, INT32) * 0.5, "0.5 cannot be int32"),
        (lambda b, x: b.op("Sin", x, axis=1), "no attribute 'axis'"),
        (lambda b, x: b.op("Pack", x, axis="last"), "'axis' must be of kind int"),
        (lambda b, x: b.exp(b.cast(x, INT32)), "'T' cannot be int32"),
        (lambda b, x: b.op("Sine", x), "no op Sine"),
        (lambda b, x: x > 0, "gives bool for float32"),
        (lambda b, x: x if x > 0 else -x, "no truth value"),
    ],
)
def test_a_bug_in_a_rule_is_a_crash(function, fault):
    with pytest.raises(TypeError, match=fault):
        applied(graph(), rule("Sin", function))


def test_a_rule_that_declines_leaves_nothing_but_its_reason():
    def declines(b, x):
        require((x + 1).shape[0], "the batch is open")

    after, remarks = applied(graph(), rule("Sin", declines))
    assert after == graph()
    assert remarks.declined == {"Sin": "the batch is open"}


def test_rules_apply_to_what_other_rules_wrote_but_not_to_their_own():
    rules = rule("Sin", lambda b, x: b.cos(x) + b.sin(x)), rule("Cos", lambda b, x: x * 2)
    np.testing.assert_allclose(result(*rules), 2 * X + np.sin(X), 1e-6)


def test_loops_capture_outer_values_and_their_bodies_are_lowered():
    def loop(b, x):
        return b.repeat(x.size(0) + 2, lambda step, total: [total + b.cos(x)], x)

    np.testing.assert_array_equal(result(rule("Sin", loop), rule("Cos", lambda b, x: -x)), -2 * X)


def test_functions_are_lowered_and_composites_are_not():
    body = [node("s", "Sin", "x", T=FLOAT32)], {"y": "s:y:0"}
    functions = graphs.function("Plain", *body), graphs.function("Whole", *body, api_implements="w")
    proto = graph(
        graphs.call("a", "Plain", "x"), graphs.call("y", "Whole", "a"), functions=functions
    )
    np.testing.assert_allclose(result(rule("Sin", lambda b, x: -x), proto=proto), np.sin(-X), 1e-6)


def test_control_edges_are_kept():
    sine = node("s", "Sin", "x", "^first", T=FLOAT32)
    proto = graph(node("first", "NoOp"), sine, const("y", 1.0, "^s"))
    after, _ = applied(proto, rule("Sin", lambda b, x: -x))
    assert [list(graphs.find(after, name).input) for name in ("s/Neg", "y")] == [
        ["x", "^first"],
        ["^s/Neg"],
    ]


def test_the_analysis_is_kept_and_follows_changes():
    module, context = graphs.load(graph()), new_context()
    x, y = (each.output for each in module.graph.body.nodes)
    fact = (analysis := analyze(module, context))[y]
    assert analyze(module, context) is analysis and analysis[y] is fact
    x.type = x.type.with_shape((5, 3))
    assert analyze(module, context)[y].shape == (5, 3)


@dataclass(frozen=True)
class Scale(Pass):
    """Uses the IR's plain builder, as passes from other packages do."""

    name = "scale"
    factor: object = None

    def run(self, module, context):
        with Rewriter(module, module.graph) as rewriter:
            sine = walk(module.graph)[-1]
            rewriter.replace(sine, [rewriter.before(sine).op("Mul", sine.inputs[0], self.factor)])


def test_the_nodes_that_a_pass_creates_are_verified():
    Pipeline([Scale(0.5)]).run(module := graphs.load(graph()))
    after = type(graph()).FromString(io.dumps(module, "graphdef"))
    np.testing.assert_array_equal(sessions.run(after, "y:0", x=X), X / 2)
    with pytest.raises(PreliteError, match="Mul is malformed: its operand 1 must be float32"):
        Pipeline([Scale(np.array(2))]).run(graphs.load(graph()))
