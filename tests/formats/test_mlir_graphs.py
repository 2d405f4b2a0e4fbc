"""Between GraphDef or SavedModel and MLIR, and converting what is no SavedModel."""

import numpy as np
import pytest
import tensorflow as tf

import prelite
from fixtures import fusable, graphs, oracle, sessions
from fixtures.graphs import const, node
from fixtures.modules import save, weights
from prelite.formats import io
from prelite.formats.mlir.text import PrintOptions
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.ir.types import FLOAT32

X = np.array([1, -2], np.float32)


def read(text):
    return io.loads(text if isinstance(text, bytes) else text.encode(), "mlir", "in.mlir")


def as_graph(module):
    return type(graphs.graph()).FromString(io.dumps(module, "graphdef"))


def trip(graph, pipeline="", **ends):
    module = read(io.dumps(graphs.load(graph, **ends), "mlir"))
    prelite.Pipeline.parse(pipeline).run(module)
    return as_graph(module)


def test_names_twins_devices_and_attributes_survive():
    functions = [
        *graphs.scale_twins(),
        graphs.times("f", 5),
        graphs.times("f0", 7, _implements="op"),
    ]
    nodes = [
        graphs.placeholder("in/x"),
        graphs.call("a", "ScaleGpu", "in/x", device=graphs.GPU, _note="kept"),
        graphs.call("b", "f", "a", op="direct"),
        node("done", "NoOp", "^b"),
    ]
    back = trip(graphs.graph(nodes, functions))
    assert [each.name for each in back.node] == ["in/x", "a", "b", "done"]
    assert list(graphs.functions_of(back)) == ["ScaleGpu", "ScaleCpu", "f", "f0"]
    assert graphs.find(back, "a").device == graphs.GPU
    assert graphs.attribute(graphs.find(back, "a"), "_note") == "kept"
    assert graphs.attribute(graphs.functions_of(back)["f0"], "_implements") == "op"
    np.testing.assert_array_equal(sessions.run(back, "b:0", **{"in/x": X}), 15 * X)


def test_a_fed_constant_is_not_folded_by_tensorflow():
    nodes = [const("k", X), node("y", "Mul", "k", "k", T=FLOAT32)]
    back = trip(graphs.graph(nodes), "tf-standard-pipeline", feeds=["k"], fetches=["y"])
    np.testing.assert_array_equal(sessions.run(back, "y:0", k=3 * X), 9 * X * X)


def test_loops_of_tensorflow_1_and_large_constants_survive():
    table = weights(3000)
    with tf.Graph().as_default() as graph:
        tf.compat.v1.disable_control_flow_v2()
        try:
            x = tf.compat.v1.placeholder(tf.float32, [], "x")
            total = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, 2 * y), (0, x))[1]
        finally:
            tf.compat.v1.enable_control_flow_v2()
        tf.split(total * table, 2, name="y")
    back = trip(graph.as_graph_def(), fetches=["y:1"])
    np.testing.assert_array_equal(sessions.run(back, "y:1", x=1), 8 * table[1500:])


FUNCTIONAL = """
func.func @main(%x: tensor<2xf32>, %go: tensor<i1>) -> tensor<2xf32> {
  %v = "tf.VarHandleOp"() {container = "", shared_name = "v"}
      : () -> tensor<!tf_type.resource<tensor<2xf32>>>
  "tf.AssignVariableOp"(%v, %x) : (tensor<!tf_type.resource<tensor<2xf32>>>, tensor<2xf32>) -> ()
  %before = "tf.ReadVariableOp"(%v) : (tensor<!tf_type.resource<tensor<2xf32>>>) -> tensor<2xf32>
  "tf.IfRegion"(%go) ({
    "tf.AssignAddVariableOp"(%v, %x)
        : (tensor<!tf_type.resource<tensor<2xf32>>>, tensor<2xf32>) -> ()
    "tf.Yield"() : () -> ()
  }, {
    "tf.Yield"() : () -> ()
  }) {is_stateless = false} : (tensor<i1>) -> ()
  %after = "tf.ReadVariableOp"(%v) : (tensor<!tf_type.resource<tensor<2xf32>>>) -> tensor<2xf32>
  %zero = arith.constant dense<0> : tensor<i32>
  %r:2 = "tf.WhileRegion"(%zero, %after) ({
  ^bb0(%i: tensor<i32>, %y: tensor<2xf32>):
    %three = arith.constant dense<3> : tensor<i32>
    %more = "tf.Less"(%i, %three) : (tensor<i32>, tensor<i32>) -> tensor<i1>
    "tf.Yield"(%more) : (tensor<i1>) -> ()
  }, {
  ^bb0(%i: tensor<i32>, %y: tensor<2xf32>):
    %one = arith.constant dense<1> : tensor<i32>
    %j = "tf.AddV2"(%i, %one) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %z = func.call @add(%y, %before) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
    "tf.Yield"(%j, %z) : (tensor<i32>, tensor<2xf32>) -> ()
  }) {is_stateless = true} : (tensor<i32>, tensor<2xf32>) -> (tensor<i32>, tensor<2xf32>)
  return %r#1 : tensor<2xf32>
}
func.func private @add(%a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2xf32>
    attributes {tf._implements = "add"} {
  %0 = "tf_device.launch"() ({
    %1 = "tf.AddV2"(%a, %b) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
    tf_device.return %1 : tensor<2xf32>
  }) {device = "/device:CPU:0"} : () -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
"""


@pytest.mark.parametrize(
    "pipeline", ["", "inline,symbol-dce", "inline-functions{composites=inline}"]
)
def test_program_order_and_regions_become_a_graph(pipeline):
    module = read(FUNCTIONAL)
    prelite.Pipeline.parse(pipeline).run(module)
    graph = as_graph(module)
    for go, factor in (True, 5), (False, 4):
        np.testing.assert_array_equal(
            sessions.run(graph, "output_0:0", arg0=X, arg1=go), factor * X
        )


def test_composites_and_undecided_twins_come_out_of_tensorflow_whole():
    functions = [
        *graphs.scale_twins(),
        graphs.times("Plain", 5),
        graphs.times("Op", 7, _implements="op"),
    ]
    calls = [
        graphs.call(*each)
        for each in [("a", "ScaleGpu", "x"), ("b", "Plain", "a"), ("y", "Op", "b")]
    ]
    graph = graphs.graph([graphs.placeholder(), *calls], functions)
    back = trip(graph, "tf-standard-pipeline,inline,symbol-dce")
    assert sorted(graphs.functions_of(back)) == ["Op", "ScaleCpu", "ScaleGpu"]
    assert "_noinline" not in graphs.functions_of(back)["Op"].attr
    selected = graphs.transform(back, "select-implementation{device=CPU}")
    np.testing.assert_array_equal(sessions.run(selected, "y:0", x=X), 70 * X)

    back = trip(graph, "select-implementation{device=CPU},tf-standard-pipeline,inline,trim-library")
    assert list(graphs.functions_of(back)) == ["Op"]


def test_neighbouring_tensorflow_passes_go_in_one_trip():
    text = "builtin.module(cse,tf-executor-island-coarsening,trim-library,func.func(cse))"
    assert [str(step) for step in prelite.Pipeline.parse(text).passes] == [
        "cse,func.func(tf-executor-island-coarsening)",
        "trim-library",
        "func.func(cse)",
    ]
    with pytest.raises(UsageError, match="unknown pass 'trim-libary'; did you mean 'trim-library'"):
        prelite.Pipeline.parse("trim-libary")


CALL = 'func.func @main() {{\n "tf.PartitionedCall"() {{f = @{}}} : () -> ()\n return\n}}\n'


@pytest.mark.parametrize(
    ("text", "pipeline", "message"),
    [
        (CALL.format("main"), "inline", "in.mlir:2:2: .*'main' is recursive"),
        (CALL.format("g"), "trim-library", "2:2: undefined function 'g'"),
        (CALL.format("g"), "select-implementation", "2:2: undefined function 'g'"),
        (CALL.format("g") + "func.func private @g(tensor<f32>)", "", "0 arguments, but 'g' has 1"),
        (
            CALL.format("g") + "func.func private @g() -> tensor<f32>",
            "",
            "0 results, but 'g' has 1",
        ),
    ],
)
def test_bad_calls(text, pipeline, message):
    with pytest.raises(PreliteError, match=message):
        prelite.Pipeline.parse(pipeline).run(read(text))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lstm = fusable.Lstm.random("mine", 3, 4)
    scale, calls = tf.Variable(weights(4)), tf.Variable(0.0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [5.0, 7.0]), 0.0)

    def serve(x):
        return {"y": lstm(x) * scale + calls.assign_add(1.0)}

    signatures = {
        "serving_default": (serve, {"x": tf.TensorSpec([1, 6, 3])}),
        "look_up": (lambda key: table[key], {"key": tf.TensorSpec([], tf.int32)}),
    }
    return save(tmp_path_factory.mktemp("mlir") / "model", [scale, calls, table], **signatures)


def test_a_saved_model_converts_by_way_of_mlir(model, tmp_path):
    prelite.save(prelite.load(model), tmp_path / "model.mlir")
    module = prelite.load(tmp_path / "model.mlir")
    prelite.Pipeline.parse("cse,trim-library").run(module)
    prelite.save(module, tmp_path / "model.mlir")
    result = prelite.convert(
        tmp_path / "model.mlir", signatures=["serving_default"], allow_flex=True, verify=False
    )
    assert oracle.ops(result.content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1
    prelite.save(module, tmp_path / "again")
    again = tf.saved_model.load(str(tmp_path / "again")).signatures
    assert again["look_up"](key=tf.constant(2))["output_0"] == 7


def test_variables_keep_their_values_and_their_writes(tmp_path):
    scale, calls = tf.Variable(weights(3)), tf.Variable(0.0)
    signature = lambda x: x * scale + calls.assign_add(1.0), {"x": tf.TensorSpec([None, 3])}
    folder = save(tmp_path / "model", [scale, calls], serving_default=signature)
    prelite.save(prelite.load(folder), tmp_path / "model.mlir")
    content = prelite.convert(tmp_path / "model.mlir").content
    oracle.assert_matches(content, oracle.source(folder), [{"x": oracle.normal(2, 3)}] * 3)


def test_elided_constants_are_refused(model, tmp_path):
    io.save(prelite.load(model), tmp_path / "model.mlir", options=PrintOptions(elide_larger=8))
    with pytest.raises(PreliteError, match=r"model\.mlir:\d+:\d+: the values .* were elided"):
        prelite.convert(tmp_path / "model.mlir")


def test_a_graphdef_converts_between_feeds_and_fetches(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3], "x")
        hidden = tf.tanh(tf.math.special.bessel_j0(x), name="hidden")
        tf.nn.relu(tf.matmul(hidden, weights(3, 2), name="logits"), name="y")
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def(add_shapes=True).SerializeToString())
    result = prelite.convert(tmp_path / "g.pb", feeds=["hidden"], fetches=["logits"])
    calls = [{"hidden": oracle.normal(size, 3)} for size in (1, 4)]
    oracle.assert_matches(result.content, lambda hidden: {"logits": hidden @ weights(3, 2)}, calls)
    with pytest.raises(PreliteError, match="no builtin op for BesselJ0"):
        prelite.convert(tmp_path / "g.pb")
