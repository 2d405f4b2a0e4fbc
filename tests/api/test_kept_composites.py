"""Composites that reach the file as STABLEHLO_COMPOSITE, with `keep_composites`."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import prelite
from fixtures import oracle
from fixtures.modules import save, weights

ATTRIBUTES = r"""
name: "a \"quoted\\ caf\303\251\n"
attr { key: "epsilon" value { f: 0.5 } }
attr { key: "causal" value { b: true } }
attr { key: "mode" value { s: "caf\303\251" } }
attr { key: "raw" value { s: "\377" } }
attr { key: "axes" value { list { i: 1 i: -2 } } }
attr { key: "type" value { type: DT_INT32 } }
"""
MLIR = """
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = "tf.PartitionedCall"(%x) {config = "", config_proto = "", executor_type = "", f = @wave}
      : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
func.func private @wave(%x: tensor<2x3xf32>) -> tensor<2x3xf32>
    attributes {tf._implements = #tf_type.func<@acme.wave, {order = 3 : i64}>} {
  %0 = "tf.Sinh"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %0 : tensor<2x3xf32>
}
"""


def composite(name, function):
    return tf.function(function, autograph=False, experimental_attributes={"api_implements": name})


def composites(content):
    """The name, the operands' shapes and the attributes of each, in the file's order."""
    return [
        (
            options.name.decode(),
            [tuple(graph.tensors[at].shape) for at in op.inputs],
            flexbuffers.Loads(bytes(options.compositeAttributes)),
        )
        for graph in schema.ModelT.InitFromPackedBuf(content, 0).subgraphs
        for op in graph.operators or ()
        if isinstance(options := op.builtinOptions2, schema.StableHLOCompositeOptionsT)
    ]


def warnings(result):
    return [each.message for each in result.report.remarks if each.severity == "warning"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kernel, bias = tf.Variable(weights(96, 96) / 9), tf.Variable(weights(96))
    total, table = tf.Variable(weights(3)), tf.Variable(weights(7, 3))
    dense = composite("dense", lambda x: tf.math.sinh(tf.tanh(x @ kernel + bias)))
    centre = composite("centre", lambda x, axis: x - tf.reduce_mean(x, axis, keepdims=True))
    block = composite("block", lambda x: (centre(dense(x), tf.constant(1)) + x, x, tf.shape(x)))
    lookup = composite("lookup", lambda ids: tf.gather(table, ids) * 2)
    read = composite("read", lambda x: x * total)
    write = composite("write", lambda x: total.assign_add(x) * 2)
    twice = tf.function(
        lambda x, unused: (tf.sin(x),) * 2, autograph=False, experimental_implements=ATTRIBUTES
    )

    def layers(x, y):
        def step(count, z):
            return count + 1, centre(z * z, tf.constant(0))

        looped = tf.while_loop(lambda count, _: count < 2, step, [0, y])[1]
        results = *block(x), looped, centre(y, tf.constant(1)), *twice(y, y + 1)
        return {f"y{at}": each for at, each in enumerate(results)}

    return save(
        tmp_path_factory.mktemp("kept") / "model",
        [kernel, bias, total, table],
        layers=(layers, {"x": tf.TensorSpec([None, 96]), "y": tf.TensorSpec([3, 2])}),
        state=(lambda x: {"a": read(x), "b": write(x), "c": read(x)}, {"x": tf.TensorSpec([3])}),
        lookup=(lambda ids: {"y": lookup(ids)}, {"ids": tf.TensorSpec([4], tf.int32)}),
        dense=(lambda x: {"y": dense(x @ kernel)}, {"x": tf.TensorSpec([1, 96])}),
    )


@pytest.fixture(scope="module")
def kept(model):
    return prelite.convert(model, signatures=["layers", "lookup"], keep_composites=True)


def test_each_call_is_one_op_with_all_its_operands(kept):
    found = sorted((name, shapes) for name, shapes, _ in composites(kept.content))
    assert found[1:] == [
        ("block", [(1, 96), (96, 96), (96,)]),
        ("centre", [(1, 96), ()]),
        *[("centre", [(3, 2), ()])] * 2,
        ("dense", [(1, 96), (96, 96), (96,)]),
        ("lookup", [(4,), (7, 3)]),
    ]
    assert kept.report.counts["composites kept"] == len(found)
    assert not kept.report.custom_ops and not any("inlined" in each for each in warnings(kept))
    assert len(kept.content) < 1.5 * 96 * 96 * 4


def test_the_fallbacks_compute_the_model(model, kept):
    calls = [{"x": oracle.normal(n, 96), "y": oracle.normal(3, 2, seed=n)} for n in (1, 5, 2)]
    oracle.assert_matches(kept.content, oracle.source(model, "layers"), calls, "layers")
    calls = [{"ids": np.int32([6, 0, 3, 3])}]
    oracle.assert_matches(kept.content, oracle.source(model, "lookup"), calls, "lookup")
    assert kept.report.verification.status == "passed"


def test_the_name_and_the_attributes_arrive_unchanged(kept):
    name, _, attributes = min(composites(kept.content), key=lambda each: each[0])
    assert name == 'a "quoted\\ café\n'
    texts = {"mode": "café", "raw": b"\xff", "type": "int32"}
    assert attributes == {"epsilon": 0.5, "causal": True, "axes": [1, -2], **texts}


def test_one_that_writes_is_inlined_and_the_reads_around_it_keep_their_order(model):
    result = prelite.convert(model, signatures=["state"], keep_composites=True, verify=False)
    assert [name for name, *_ in composites(result.content)] == ["read", "read"]
    assert warnings(result) == [
        "the composite 'write' is inlined: it writes a variable, or uses a table"
    ]
    calls = [{"x": oracle.normal(3, seed=seed)} for seed in range(3)]
    oracle.assert_matches(result.content, oracle.source(model, "state"), calls, "state")


def test_in_a_quantized_file_the_body_stays_float(model):
    options = {"quantize": "int8", "calibration": oracle.normal(20, 96), "verify": False}
    result = prelite.convert(model, signatures=["dense"], keep_composites=True, **options)
    main, body = schema.ModelT.InitFromPackedBuf(result.content, 0).subgraphs
    assert schema.TensorType.INT8 in {each.type for each in main.tensors}
    assert schema.TensorType.INT8 not in {each.type for each in body.tensors}
    calls = [{"x": oracle.normal(20, 96)[:1]}]
    oracle.assert_matches(result.content, oracle.source(model, "dense"), calls, "dense", 0.1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"runtime": "micro"}, "Micro has no kernel"), ({"oldest_runtime": "2.14"}, "2.18")],
)
def test_a_runtime_without_the_op_gets_the_body_and_a_warning(model, options, reason):
    result = prelite.convert(model, signatures=["dense"], keep_composites=True, **options)
    (warning,) = warnings(result)
    assert not composites(result.content) and "'dense' is inlined" in warning and reason in warning


def test_prepare_and_finish_around_the_stock_converter(model, tmp_path):
    assert prelite.prepare(model, tmp_path / "out", keep_composites=True).needs_finish
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "out"), ["dense"])
    content = prelite.finish(converter.convert(), source=tmp_path / "out").content
    assert composites(content) == [("dense", [(1, 96), (96, 96), (96,)], {})]
    calls = [{"x": oracle.normal(1, 96)}]
    oracle.assert_matches(content, oracle.source(model, "dense"), calls, "dense")


def test_without_the_flag_there_is_none(model):
    assert not composites(prelite.convert(model, signatures=["lookup"], verify=False).content)


def test_mlir_and_graphdef_sources(tmp_path):
    (text := tmp_path / "model.mlir").write_text(MLIR)
    wave = composite("acme.wave", tf.math.sinh)
    traced = tf.function(lambda x: tf.identity(wave(x), name="y"), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec([2, 3])).graph.as_graph_def()
    (proto := tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    for path, options, attributes in (text, {}, {"order": 3}), (proto, {"fetches": ["y"]}, {}):
        result = prelite.convert(path, keep_composites=True, **options)
        assert composites(result.content) == [("acme.wave", [(2, 3)], attributes)]
        assert result.report.verification.status == "passed"
