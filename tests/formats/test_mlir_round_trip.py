"""What has to survive on the way between a GraphDef, MLIR and TensorFlow's own passes."""

import numpy as np
import pytest
import tensorflow as tf

from fixtures import graphs, sessions
from fixtures.modules import weights
from prelite import Pipeline, PreliteError
from prelite.formats import io

TYPE = "(%x: tensor<2xf32>) -> tensor<2xf32>"
X = np.float32([1, 2])


def as_graph(body, rest=""):
    text = f"func.func @main{TYPE} {{\n{body}\nreturn %y : tensor<2xf32>\n}}"
    module = io.loads(f"{text}\n{rest}".encode(), "mlir", "in.mlir")
    return tf.compat.v1.GraphDef.FromString(io.dumps(module, "graphdef"))


def result(graph):
    return sessions.run(graph, f"{graph.node[-1].name}:0", **{graph.node[0].name: X}).tolist()


def test_a_large_constant_that_was_renamed_keeps_its_values():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [2], "x")
        tf.matmul(x[None], tf.constant(weights(2, 800), name="w"), name="y")
    proto = graph.as_graph_def()
    for node in proto.node:
        node.experimental_debug_info.original_node_names.append("old")
    after = graphs.transform(proto, "cse", fetches=["y"])
    np.testing.assert_allclose(sessions.run(after, "y:0", x=X)[0], X @ weights(2, 800), 0, 1e-6)


def test_a_type_spelled_as_a_string():
    body = '%y = "tf.Neg"(%x) {T = "tfdtype$DT_FLOAT"} : (tensor<2xf32>) -> tensor<2xf32>'
    assert result(as_graph(body)) == [-1, -2]


@pytest.mark.parametrize(
    ("literal", "values"),
    [("[1.5, -2.0]", [1.5, -2]), ("0x4040", [3, 3]), ('"0xC03F00C0"', [1.5, -2])],
)
def test_a_bfloat16_constant(literal, values):
    pair = "tensor<2xbf16>"
    body = f"""%w = "tf.Const"() {{value = dense<{literal}> : {pair}}} : () -> {pair}
    %y = "tf.Cast"(%w) : ({pair}) -> tensor<2xf32>"""
    assert result(as_graph(body)) == values


def test_operand_segments_give_the_lists_of_types():
    attrs = "f = @g, operandSegmentSizes = array<i32: 1, 0>, batch_timeout_micros = 1"
    body = f"""%y = "tf.BatchFunction"(%x) {{{attrs}, max_batch_size = 2, num_batch_threads = 1}}
        : (tensor<2xf32>) -> tensor<2xf32>"""
    callee = f"func.func private @g{TYPE} {{ return %x : tensor<2xf32> }}"
    assert result(as_graph(body, callee)) == [1, 2]


def test_a_declared_function_blocks_no_pass_and_stays_declared():
    text = b"""func.func private @f(tensor<f32>) -> tensor<f32>
    func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %0 = "tf.Neg"(%x) : (tensor<f32>) -> tensor<f32>
      %1 = func.call @f(%x) : (tensor<f32>) -> tensor<f32>
      return %1 : tensor<f32>
    }"""
    Pipeline.parse("inline,cse,tf-shape-inference").run(module := io.loads(text, "mlir", "a.mlir"))
    assert module.functions["f"].is_declaration
    assert [node.op for node in module.functions["main"].body.nodes] == ["func.call"]


def test_an_error_of_tensorflows_keeps_its_line():
    text = b"""func.func @main(%x: tensor<2xf32>, %y: tensor<3xf32>) -> tensor<2xf32> {
      %0 = "tf.AddV2"(%x, %y) {name = "sum"} : (tensor<2xf32>, tensor<3xf32>) -> tensor<2xf32>
      return %0 : tensor<2xf32>
    }"""
    with pytest.raises(PreliteError, match="broadcast-compatible") as caught:
        Pipeline.parse("cse").run(io.loads(text, "mlir", "a.mlir"))
    assert caught.value.where.startswith("a.mlir:2:")
