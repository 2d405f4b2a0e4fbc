"""Each pass fires, and keeps what a program does, on a GraphDef and by way of MLIR."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from fixtures import graphs, loops, oracle, programs, sessions
from fixtures.modules import weights
from prelite import Pipeline
from prelite.formats import io
from prelite_passes.registry import BUILT_IN, built_in_passes
from prelite_passes.tflite.base import TflitePass

SELECT = "select-implementation{device=CPU}"
ON_PROGRAMS = [
    SELECT,
    f"{SELECT},optimize-functions",
    "optimize-functions{inline=false}",
    *("fold-branches", "inline-functions", "specialize-functions", "simplify", "pin-shapes"),
    "prepare-for-tflite",
    f"{SELECT},fold-branches,inline-functions{{level=aggressive}},simplify,trim-library",
]


def changed_forms(graph, text, pipeline, fetches):
    """The graph after the pipeline, directly and by way of MLIR, and whether each changed."""
    for module, form in (
        (graphs.load(graph, fetches=fetches), "graphdef"),
        (io.loads(text, "mlir", "program.mlir"), "mlir"),
    ):
        before = io.dumps(module, "pbtxt" if form == "graphdef" else form)
        Pipeline.parse(pipeline).run(module)
        fired = before != io.dumps(module, "pbtxt" if form == "graphdef" else form)
        module = io.loads(io.dumps(module, form), form, "result")
        yield type(graphs.graph()).FromString(io.dumps(module, "graphdef")), fired


@cache
def program(seed):
    graph = programs.program(seed)
    text = io.dumps(graphs.load(graph, fetches=programs.FETCHES), "mlir")
    return graph, text, programs.trace(graph)


@pytest.mark.parametrize("pipeline", ON_PROGRAMS)
def test_results_and_effects_survive(pipeline):
    fired = np.zeros(2, bool)
    for graph, text, expected in map(program, range(8)):
        results, changes = zip(*changed_forms(graph, text, pipeline, programs.FETCHES), strict=True)
        fired |= changes
        for result in results:
            np.testing.assert_allclose(programs.trace(result), expected, 0, 1e-6)
    assert fired.all()


def total_of(dataset):
    return dataset.reduce(tf.zeros([5, 3]), tf.add)


def rows(x):
    return tf.data.Dataset.from_tensor_slices(tf.concat([x, -x, 2 * x], 0))


def symbolic_gradient(x):
    wave = tf.function(lambda v: tf.sin(v) * v, autograph=False).get_concrete_function(x)
    wave.add_to_graph()
    return tf.raw_ops.SymbolicGradient(input=[x, tf.cos(x)], Tout=[x.dtype], f=wave)[0]


def spare_function(x):
    tf.function(tf.cos).get_concrete_function(x).add_to_graph()
    return tf.sin(x)


MODELS = {
    "inline-symbolic-gradients": symbolic_gradient,
    "trim-library": spare_function,
    "fuse-maps": lambda x: total_of(rows(x).map(tf.sin).map(lambda v: v * 3)),
    "fuse-filters": lambda x: total_of(
        rows(x).filter(lambda v: v[0, 0] > -0.5).filter(lambda v: v[0, 1] < 0.5)
    ),
    "fuse-map-filter": lambda x: total_of(rows(x).map(tf.sin).filter(lambda v: v[0, 0] > 0)),
    "lower-recurrences": loops.plain,
    "lower-tensor-lists": lambda x: tf.scan(lambda s, row: tf.sin(s) + row, x[0]),
    "lower-block-cells": lambda x: tf.raw_ops.GRUBlockCell(
        x=x[0], h_prev=-x[0], w_ru=weights(6, 6), w_c=weights(6, 3), b_ru=weights(6), b_c=weights(3)
    )[3],
    "gather-before-widening": lambda x: tf.gather(
        tf.cast(tf.constant(np.int8(weights(64, 16) * 50)), "float32") * weights(16),
        tf.argmax(x, 1),
    ),
    "lower-ops": lambda x: tf.nn.softplus(x * 30),
    "lower-complex": lambda x: tf.abs(tf.exp(tf.complex(x, x * weights(3)))),
    "lower-exact-integers": lambda x: tf.math.ceil(tf.cast(x * 99, "int32") / 7),
    "fold-zero-products": lambda x: tf.boolean_mask(x, x > 0) * 0.0 + 1,
}


def graph_of(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder("float32", [1, 5, 3], "x")), "y")
    return graph.as_graph_def(add_shapes=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_pass_fires_and_keeps_the_result(name):
    graph, x = graph_of(MODELS[name]), oracle.normal(1, 5, 3)
    text = io.dumps(graphs.load(graph, fetches=["y"]), "mlir")
    expected = sessions.run(graph, "y:0", x=x)
    assert expected.any()
    for result, fired in changed_forms(graph, text, name, ["y"]):
        assert fired
        np.testing.assert_allclose(sessions.run(result, "y:0", x=x), expected, 1e-5, 1e-6)


def test_regions_which_only_mlir_has_are_outlined():
    graph, x = graph_of(MODELS["lower-tensor-lists"]), oracle.normal(1, 5, 3)
    module = graphs.load(graph, fetches=["y"])
    Pipeline.parse("tf-functional-control-flow-to-regions").run(module)
    assert b"WhileRegion" in io.dumps(module, "mlir")
    Pipeline.parse("outline-regions").run(module)
    assert b"WhileRegion" not in io.dumps(module, "mlir")
    result = type(graphs.graph()).FromString(io.dumps(module, "graphdef"))
    np.testing.assert_allclose(sessions.run(result, "y:0", x=x), sessions.run(graph, "y:0", x=x))


def test_every_pass_is_shown_to_fire():
    """The others need TensorFlow 1, JAX, signatures or a TFLite file, and have their own tests."""
    covered = {*MODELS, *(each.partition("{")[0] for each in ON_PROGRAMS), "outline-regions"}
    covered |= {name for name, kind in built_in_passes().items() if issubclass(kind, TflitePass)}
    assert BUILT_IN.keys() - covered == {
        "stream-recurrences",
        "block-loops",
        "open-xla-modules",
        "mark-composites",
        "guard-rewrites",
        "functionalize-control-flow",
        "tensor-arrays-to-lists",
    }
