"""Passes that were written against the untyped builder keep working."""

import numpy as np

from fixtures import graphs, sessions
from fixtures.graphs import node
from prelite.formats import io
from prelite_passes.analysis.effects import Effects
from prelite_passes.fusion.fuse import Fusion
from prelite_passes.ir import Builder, Module, Rewriter, ShapeAttr, Type, build_function
from prelite_passes.ir.types import FLOAT32, INT32

X = np.float32([[1, -2, 3], [0.5, 4, -6]])
GRAPH = graphs.graph(
    [
        node("x", "Placeholder", dtype=FLOAT32, shape=ShapeAttr((None, 3))),
        node("y", "Sin", "x", T=FLOAT32),
    ]
)


def with_sine_replaced(build):
    module = graphs.load(GRAPH, fetches=["y"])
    sine = module.graph.body.nodes[-1]
    with Rewriter(module, module.graph) as rewriter:
        rewriter.replace(sine, [build(module, rewriter.before(sine), sine.inputs[0])])
    return sessions.run(type(GRAPH).FromString(io.dumps(module, "graphdef")), "y:0", x=X)


def test_a_node_takes_numbers_for_operands():
    def build(module, b, x):
        return b.node("Pow", [b.identity(x), 2.0], [x.type]).output

    np.testing.assert_allclose(with_sine_replaced(build), X**2, rtol=1e-6)


def test_sizes_fills_and_slices():
    def build(module, b, x):
        twos = b.fill([b.size(x, 0, None), b.size(x, 1, (None, 3))], np.array(2, np.float32))
        return b.op("AddV2", b.take(b.op("Mul", x, twos), 2, axis=1), 0.5)

    np.testing.assert_array_equal(with_sine_replaced(build), 2 * X[:, 2] + 0.5)


def test_functions_loops_and_calls():
    def advance(b, now):
        return [b.op("AddV2", now[0], 1), b.op("Mul", now[1], 2.0)]

    def build(module, b, x):
        types = [Type(INT32, ()), Type(FLOAT32)]
        test = build_function(module, "test", types, lambda b, now: [b.less(now[0], 3)])
        step = build_function(module, "step", types, advance, types)
        return b.call(step, b.loop(test, step, [0, x]))[1]

    np.testing.assert_array_equal(with_sine_replaced(build), 16 * X)


def test_a_fusion_strategy_still_gets_one():
    module = Module()
    first = build_function(module, "first", [Type(FLOAT32)], lambda b, x: [b.identity(x[0])])
    assert isinstance(Fusion(module, Effects(module, {}), first, ()).builder(), Builder)
