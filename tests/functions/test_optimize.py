import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from benchmarks.grappler import configuration
from fixtures import graphs as g
from fixtures import programs, sessions
from prelite import Pipeline
from prelite.formats import io
from prelite_passes.errors import PreliteError
from prelite_passes.ir import AttrRef, FunctionRef, ShapeAttr
from prelite_passes.ir.traversal import ancestors
from prelite_passes.ir.types import FLOAT32, INT32, RESOURCE

T = AttrRef("T")
OPTIMIZE = "optimize-functions"


def calls(graph):
    names = g.functions_of(graph)
    nodes = [*graph.node, *(node for function in names.values() for node in function.node_def)]
    targets = [node.attr["f"].func.name if node.op.endswith("Call") else node.op for node in nodes]
    return [name for name in targets if name in names]


def is_composite(function):
    return "api_implements" in function.attr and "api_preferred_device" not in function.attr


@pytest.mark.parametrize("seed", range(8, 20))
def test_random_programs(seed):
    graph = g.transform(programs.program(seed), "select-implementation{device=CPU}")
    ours = g.transform(graph, OPTIMIZE, fetches=programs.FETCHES)
    np.testing.assert_allclose(programs.trace(ours), programs.trace(graph), 0, 1e-6)
    assert g.transform(ours, OPTIMIZE, fetches=programs.FETCHES) == ours

    composites = {name for name, each in g.functions_of(ours).items() if is_composite(each)}
    assert all(g.functions_of(ours)[name] == g.functions_of(graph)[name] for name in composites)

    meta_graph = tf.compat.v1.MetaGraphDef()
    meta_graph.graph_def.ParseFromString(graph.SerializeToString())
    meta_graph.collection_def["train_op"].node_list.value.extend(programs.FETCHES)
    theirs = tf_optimizer.OptimizeGraph(configuration("function_optimization"), meta_graph)
    opened = g.transform(graph, f"{OPTIMIZE}{{composites=inline}}", fetches=programs.FETCHES)
    assert len(calls(opened)) <= len(calls(theirs))


def generic(name, nodes, returns, arguments=None, results=None, more=(), **attrs):
    function = g.function(
        name, nodes, returns, arguments=arguments or {"x": T}, results=results or {"y": T}, **attrs
    )
    function.signature.attr.add(name="T", type="type")
    for key in more:
        function.signature.attr.add(name=key, type="int")
    return function


def generic_library(**attrs):
    return [
        generic("Twice", [g.node("sum", "AddV2", "x", "x", T=T)], {"y": "sum:z:0"}),
        generic(
            "Negated",
            [g.node("t", "Twice", "x", T=T), g.node("n", "Neg", "t:y:0", T=T)],
            {"y": "n:y:0"},
            **attrs,
        ),
    ]


def two_types(**attrs):
    nodes = [g.placeholder(), g.placeholder("k", INT32)]
    nodes += [g.node("a", "Negated", "x", T=FLOAT32), g.node("b", "Negated", "k", T=INT32)]
    return g.graph([*nodes, g.node("c", "Negated", "a", T=FLOAT32)], generic_library(**attrs))


def test_placeholders_are_bound_for_each_call():
    after = g.transform(two_types(), OPTIMIZE)
    assert not after.library.function
    assert sessions.run(after, ["c:0", "b:0"], x=1.5, k=4) == [6, -8]


def test_calls_with_the_same_types_share_one_copy():
    after = g.transform(two_types(_noinline=True), OPTIMIZE)
    assert g.callee(after, "a") == g.callee(after, "c") != g.callee(after, "b")
    assert len(after.library.function) == 2
    assert sessions.run(after, ["c:0", "b:0"], x=1.5, k=4) == [6, -8]


def test_templates_are_bound_on_the_way_to_mlir():
    module = io.loads(io.dumps(g.load(two_types()), "mlir"), "mlir", "m.mlir")
    back = type(g.graph()).FromString(io.dumps(module, "graphdef"))
    assert sessions.run(back, ["c:0", "b:0"], x=1.5, k=4) == [6, -8]


def test_lists_whose_length_the_call_sets():
    n = AttrRef("N")
    many = {"type_attr": "T", "number_attr": "N"}
    nodes = [
        g.node("all", "Pack", "xs", T=T, N=n),
        g.node("each", "Unpack", "all:output:0", T=T, num=n),
    ]
    function = generic("Echo", nodes, {"ys": "each:output"}, {"xs": many}, {"ys": many}, more=["N"])
    nodes = [
        g.placeholder(),
        g.const("k", 5, dtype="f"),
        g.node("y", "Echo", "x", "k", "x", T=FLOAT32, N=3),
    ]
    after = g.transform(g.graph(nodes, [function]), OPTIMIZE)
    assert not calls(after)
    assert sessions.run(after, ["y:0", "y:1", "y:2"], x=2) == [2, 5, 2]


def test_the_body_takes_the_calls_device_and_control_inputs():
    function = g.times("F", 2)
    function.node_def[0].device = g.GPU
    nodes = [
        g.placeholder(),
        g.node("first", "NoOp"),
        g.call("y", "F", "x", "^first", device=g.CPU),
    ]
    after = g.transform(g.graph(nodes, [function]), "inline-functions")
    assert (g.find(after, "y/factor").device, g.find(after, "y/product").device) == (g.GPU, g.CPU)
    assert "^first" in g.find(after, "y/factor").input
    assert sessions.run(after, "y:0", x=2) == 4


def test_a_call_that_only_reads_anothers_result_still_follows_its_effects():
    arguments = {"x": FLOAT32, "v": RESOURCE}
    store = g.function(
        "Store", [g.node("set", "AssignVariableOp", "v", "x", dtype=FLOAT32)], arguments=arguments
    )
    load = g.function(
        "Load",
        [g.node("get", "ReadVariableOp", "v", dtype=FLOAT32)],
        {"y": "get:value:0"},
        arguments=arguments,
    )
    nodes = [g.placeholder(), g.node("v", "VarHandleOp", dtype=FLOAT32, shape=ShapeAttr(()))]
    nodes += [g.node("a", "Store", "x", "v"), g.node("b", "Load", "a", "v")]
    after = g.load(g.transform(g.graph(nodes, [store, load]), "inline-functions"))
    by_name = {node.name: node for node in after.graph.body.nodes}
    assert by_name["a/set"] in ancestors([by_name["b/get"]])


def dead_output():
    nodes = [g.const("no", False), g.node("s", "Switch", "x", "no:output:0", T=FLOAT32)]
    return g.function("F", nodes, {"y": "s:output_true:0"})


@pytest.mark.parametrize(
    ("function", "attrs", "reason"),
    [
        (lambda: g.caller("F", "F"), {}, "it is recursive"),
        (lambda: g.times("F", 2, _noinline=True), {}, "it is marked _noinline"),
        (lambda: g.times("F", 2), {"_XlaMustCompile": True}, "it is compiled by XLA"),
        (dead_output, {}, "an unmerged Switch"),
        (lambda: g.times("F", 2, **g.twin("f", "CPU")), {}, "twins have not been chosen"),
        (lambda: g.times("F", 2, api_implements="f"), {}, "it is a composite"),
        (lambda: g.times("F", 2, _implements="f"), {}, "it is a composite"),
        (lambda: g.times("F", 2, **g.twin("lstm_1", "CPU")), {"_selected_for": "CPU"}, "can fuse"),
    ],
)
def test_a_call_that_stays_says_why(function, attrs, reason):
    graph = g.graph([g.placeholder(), g.call("y", "F", "x", **attrs)], [function()])
    assert g.transform(graph, OPTIMIZE) == graph
    assert reason in g.remarks(graph, OPTIMIZE)[0]


@pytest.mark.parametrize(
    ("attrs", "options", "stays"),
    [
        ({"_noinline": True}, "level=aggressive", False),
        ({"_implements": "f"}, "level=aggressive", True),
        ({"_implements": "f"}, "composites=inline", False),
        ({}, "inline=false", True),
    ],
)
def test_options(attrs, options, stays):
    graph = g.graph([g.placeholder(), g.call("y", "F", "x")], [g.times("F", 2, **attrs)])
    assert bool(calls(g.transform(graph, f"{OPTIMIZE}{{{options}}}"))) == stays


def two_results(**attrs):
    nodes = [g.node("p", "Mul", "a", "b", T=FLOAT32), g.node("s", "Sub", "a", "b", T=FLOAT32)]
    arguments = {"a": FLOAT32, "b": FLOAT32}
    function = g.function(
        "F", nodes, {"product": "p:z:0", "rest": "s:z:0"}, arguments=arguments, **attrs
    )
    nodes = [
        g.placeholder(),
        g.const("k", 3, dtype="f"),
        g.node("f", "F", "x", "k", _selected_for="CPU"),
    ]
    return g.graph([*nodes, g.node("y", "Neg", "f:1", T=FLOAT32)], [function])


@pytest.mark.parametrize(
    ("ends", "arguments", "results"),
    [({}, 1, 1), ({"feeds": ["k"]}, 2, 1), ({"fetches": ["y", "f:0"]}, 1, 2)],
)
def test_specializing_spares_what_is_fed_or_fetched(ends, arguments, results):
    after = g.transform(two_results(**g.twin("f", "CPU")), "specialize-functions", **ends)
    copy = g.functions_of(after)[g.callee(after, "f")]
    assert (len(copy.signature.input_arg), len(copy.signature.output_arg)) == (arguments, results)
    assert "api_implements" not in copy.attr
    assert sessions.run(after, "y:0", x=10) == -7


@pytest.mark.parametrize("attrs", [{"_nospecialize": True}, {"api_implements": "f"}])
def test_what_is_not_specialized(attrs):
    graph = two_results(**attrs)
    assert g.transform(graph, "specialize-functions") == graph
    aggressive = g.transform(graph, "specialize-functions{level=aggressive}")
    assert (aggressive == graph) == ("api_implements" in attrs)


def gradient_graph(op="Sin", table=()):
    inner = g.function("Inner", [g.node("u", op, "x", T=FLOAT32)], {"y": "u:y:0"})
    outer = g.function(
        "Outer",
        [g.call("i", "Inner", "x"), g.node("p", "Mul", "i:output:0", "x", T=FLOAT32)],
        {"y": "p:z:0"},
    )
    nodes = [g.const("ten", 10, dtype="f"), g.node("p", "Mul", "dy", "ten:output:0", T=FLOAT32)]
    ten = g.function("Ten", nodes, {"dx": "p:z:0"}, arguments={"x": FLOAT32, "dy": FLOAT32})
    types = {"Tin": (FLOAT32, FLOAT32), "Tout": (FLOAT32,)}
    node = g.node("dx", "SymbolicGradient", "x", "dy", f=FunctionRef("Outer"), **types)
    graph = g.graph([g.placeholder(), g.placeholder("dy"), node], [inner, outer, ten])
    for name in table:
        graph.library.gradient.add(function_name=name, gradient_func="Ten")
    return graph


@pytest.mark.parametrize("format", ["graphdef", "mlir"])
@pytest.mark.parametrize(
    ("table", "expected"),
    [((), np.cos(2) * 2 + np.sin(2)), (["Outer"], 10), (["Inner"], 10 * 2 + np.sin(2))],
)
def test_gradients(table, expected, format):
    module = io.loads(io.dumps(g.load(gradient_graph(table=table)), format), format, "input")
    Pipeline.parse(OPTIMIZE).run(module)
    module = io.loads(io.dumps(module, format), format, "output")
    after = type(g.graph()).FromString(io.dumps(module, "graphdef"))
    assert "SymbolicGradient" not in {node.op for node in after.node}
    np.testing.assert_allclose(sessions.run(after, "dx:0", x=2, dy=3), 3 * expected, 1e-6)


def underivable():
    graph = gradient_graph()
    inner = graph.library.function[0]
    inner.node_def[0].CopyFrom(g.node("u", "TruncateMod", "x", "x", T=FLOAT32))
    inner.ret["y"] = "u:z:0"
    return graph


def calling(*nodes, functions=()):
    return g.graph([g.placeholder(), *nodes], functions)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (underivable, "cannot derive the gradient of 'Outer'.*'i/u'"),
        (lambda: calling(g.call("y", "Nope", "x")), "node 'y': undefined function 'Nope'"),
        (
            lambda: calling(g.node("y", "F", "x", "x"), functions=[g.times("F", 2)]),
            "node 'y': the call has 2 arguments, but 'F' has 1",
        ),
        (
            lambda: calling(g.call("y", "Twice", "x"), functions=generic_library()),
            r"node 'y': the call does not bind \$T of 'Twice'",
        ),
    ],
)
def test_bad_input_is_named(graph, message):
    with pytest.raises(PreliteError, match=message):
        g.transform(graph(), OPTIMIZE)


def test_calls_that_double_forty_times_stop_at_the_limit():
    functions = [g.times("F0", 2)]
    for level in range(1, 41):
        nodes = [g.call("a", f"F{level - 1}", "x"), g.call("b", f"F{level - 1}", "a:output:0")]
        functions.append(g.function(f"F{level}", nodes, {"y": "b:output:0"}))
    graph = calling(g.call("y", "F40", "x"), g.call("small", "F2", "x"), functions=functions)
    assert "grow by more than 250,000 nodes" in g.remarks(graph, OPTIMIZE)[0]
    after = g.transform(graph, OPTIMIZE)
    assert after.ByteSize() < 2 * graph.ByteSize()
    after.node.remove(g.find(after, "y"))  # TensorFlow's importer would follow every call.
    assert sessions.run(g.transform(after, "trim-library"), "small:0", x=1) == 16


def test_calls_nested_a_thousand_deep():
    functions = [g.times("F0", 2), *(g.caller(f"F{i + 1}", f"F{i}") for i in range(1000))]
    after = g.transform(calling(g.call("y", "F1000", "x"), functions=functions), OPTIMIZE)
    assert not after.library.function
    assert sessions.run(after, "y:0", x=1) == 2
