"""The typed builder in a pass that is not a rule."""

import numpy as np
import pytest

from fixtures import graphs, sessions
from fixtures.graphs import node
from prelite.driver.context import new_context
from prelite.formats import io
from prelite_passes.analysis.inference import analyze
from prelite_passes.ir import FunctionRef, Rewriter, ShapeAttr, Type
from prelite_passes.ir.types import FLOAT32
from prelite_passes.rewrite.builder import Builder

X = np.float32([[1, -2, 3], [0.5, 4, -6]])
GRAPH = graphs.graph(
    [
        node("x", "Placeholder", dtype=FLOAT32, shape=ShapeAttr((None, 3))),
        node("y", "Sin", "x", T=FLOAT32),
    ]
)


def with_sine_replaced(build):
    """Runs the graph in which `build(b, x)` stands for the sine. `x` is a plain `Value`."""
    module = graphs.load(GRAPH, fetches=["y"])
    analysis, sine = analyze(module, new_context()), module.graph.body.nodes[-1]
    with Rewriter(module, module.graph) as rewriter:
        b = Builder.before(sine, rewriter, analysis)
        rewriter.replace(sine, [build(b, sine.inputs[0]).value])
    return sessions.run(type(GRAPH).FromString(io.dumps(module, "graphdef")), "y:0", x=X)


def test_a_loop_reads_a_value_of_the_function_around_it():
    def build(b, x):
        return b.repeat(3, lambda step, total: [b.op("AddV2", total * 2, x)], x)[0]

    np.testing.assert_array_equal(with_sine_replaced(build), 15 * X)


def test_a_new_function_can_be_called():
    def build(b, x):
        types = [Type(FLOAT32, (None, 3)), Type(FLOAT32, ())]
        scale = Builder.function(b.analysis, "scale", types, lambda b, x, by: [x[:, 1:] * by])
        assert scale.results[0].type == Type(FLOAT32, (None, 2))
        return b.call(FunctionRef(scale.name), [x, 2.0], scale.body.results)[0]

    np.testing.assert_array_equal(with_sine_replaced(build), 2 * X[:, 1:])


def test_nodes_are_added_at_the_end_of_a_function():
    def build(b, x):
        function = Builder.function(b.analysis, "f", [Type(FLOAT32)], lambda b, x: [x + 1])
        with Builder.at_end(function, b.analysis) as inner:
            function.body.results[0] = (inner.relu(function.body.results[0]) + 2).value
            with pytest.raises(TypeError, match="does not stand before a node"):
                inner.same_op(x)
        return b.call(FunctionRef(function.name), [x], function.body.results)[0]

    np.testing.assert_array_equal(with_sine_replaced(build), np.maximum(X + 1, 0) + 2)


def test_a_stated_type_opens_a_size_for_a_loop():
    def build(b, x):
        start = b.with_type(np.ones((1, 3), np.float32), Type(FLOAT32, (None, 3)))
        (total,) = b.repeat(2, lambda step, total: [total + x], start)
        assert total.shape == (None, 3)
        return b.slice(total, -1, 1, 2)

    np.testing.assert_array_equal(with_sine_replaced(build), 1 + 2 * X[:, 1:])


def test_only_equal_constants_of_one_block_are_shared():
    def build(b, x):
        assert b.expr([0, 1]) is b.expr([0, 1])
        # All three have the same bytes.
        zeros = [b.expr(each) for each in (0, [0], 0.0)]
        assert len({each.value.type for each in zeros}) == 3
        return b.repeat(1, lambda step, total: [total * 2.0], b.wrap(x) * 2.0)[0] * 2.0

    np.testing.assert_array_equal(with_sine_replaced(build), 8 * X)
