from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from fixtures import oracle, small_files
from fixtures.fusable import Lstm
from fixtures.modules import weights
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.verification.result import MismatchError
from prelite_passes.errors import PreliteError
from prelite_passes.recurrent.manifest import Manifest
from prelite_passes.tflite.fused_lstms import fused_lstms
from prelite_passes.tflite.ports import add_aliases
from prelite_passes.tflite.repairs import repair

X = {"x": tf.TensorSpec([1, 4, 3])}
ZERO = Lstm.random("zero", 3, 3)
SECOND = Lstm.random("second", 3, 3, seed=1)
PRIMED = replace(
    Lstm.random("primed", 3, 3, seed=2), hidden=weights(1, 3), cell=weights(1, 3, seed=1)
)
COMPUTED = replace(ZERO, name="computed", hidden=None)


def finished(content, manifest):
    repair(module := read_tflite(content), new_context(), manifest)
    return write_tflite(module)


def manifest(*layers):
    return Manifest([layer.entry() for layer in layers])


@pytest.fixture(scope="module")
def zero(stock):
    return stock(main=(ZERO, X))


@pytest.fixture(scope="module")
def mixed(stock):
    """Layers with one zero state between them, with equal weights, and in two subgraphs."""
    return stock(
        stack=(lambda x: PRIMED(SECOND(ZERO(x))), X),
        other=(lambda x: COMPUTED(ZERO(x), tf.reduce_sum(x, 1) + 1), X),
    )


MIXED = manifest(COMPUTED, PRIMED, ZERO, SECOND, ZERO)


def test_the_verifier_rejects_state_that_survives_a_call(zero):
    with pytest.raises(MismatchError, match=r"call [2-7] .* is off by"):
        zero.verify()
    assert zero.verify(finished(zero.content, manifest(ZERO))).status == "passed"


def test_the_verifier_rejects_a_dropped_initial_state(stock):
    primed = stock(main=(PRIMED, X))
    with pytest.raises(MismatchError, match=r"call . .* is off by"):
        primed.verify(finished(primed.content, None))
    assert primed.verify(finished(primed.content, manifest(PRIMED))).status == "passed"


def test_the_verifier_rejects_a_clipped_cell(stock):
    # The cell starts at 14 and loses 1 on each step, so a clipped one reaches zero too soon.
    draining = replace(
        ZERO, bias=np.repeat(np.float32([9, 9, -9, 0]), 3), cell=np.full((1, 3), 14, np.float32)
    )
    model = stock(main=(draining, {"x": tf.TensorSpec([1, 12, 3])}))
    cured = finished(model.content, manifest(draining))
    assert model.verify(cured).status == "passed"

    clipped = read_tflite(cured)
    [before], [after] = map(fused_lstms, (read_tflite(model.content), clipped))
    after.attrs["cell_clip"] = before.attrs["cell_clip"]
    with pytest.raises(MismatchError, match="is off by"):
        model.verify(write_tflite(clipped))


def test_each_op_gets_its_own_state(mixed):
    cured = finished(mixed.content, MIXED)
    assert oracle.ops(cured)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 5
    assert mixed.verify(cured).status == "passed"


def test_stateful_layers_do_not_share_their_state(stock):
    model = small_files.parse(stock(serving_default=(lambda x: SECOND(ZERO(x)), X)).content)
    first, second = (op for op in model.subgraphs[0].operators if len(op.inputs) == 24)
    second.inputs = [*second.inputs[:18], *first.inputs[18:20], *second.inputs[20:]]
    shared = small_files.serialize(model)
    layers = [replace(layer.entry(), stateful=True) for layer in (ZERO, SECOND)]
    x = weights(1, 8, 3)
    chunks = [{"x": each} for each in np.split(x, 2, axis=1)]
    found = small_files.run(finished(shared, Manifest(layers)), chunks)["output_0"]
    np.testing.assert_allclose(np.concatenate(found, axis=1), SECOND(ZERO(x)), atol=1e-5)


def test_the_cure_holds_without_xnnpack(mixed):
    interpreter = Interpreter(
        model_content=finished(mixed.content, MIXED),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    x = weights(1, 4, 3)
    expected = COMPUTED(ZERO(x), x.sum(1) + 1)
    for _ in range(2):
        actual = interpreter.get_signature_runner("other")(x=x)["output_0"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_finishing_twice_changes_nothing(mixed):
    once = finished(mixed.content, MIXED)
    assert finished(once, MIXED) == once
    assert finished(once, None) == once


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "no layer fits"),
        ([ZERO, ZERO], "no fused op fits 'zero'"),
        ([SECOND], "no fused op fits 'second'"),
        ([COMPUTED], "no fused op fits 'computed' .*computed h"),
    ],
)
def test_the_manifest_must_match_one_to_one(zero, layers, message):
    with pytest.raises(PreliteError, match=message):
        finished(zero.content, manifest(*layers))


@pytest.mark.parametrize("types", [[], [tf.float16]], ids=["int8", "float16"])
def test_layers_are_recognized_by_rounded_weights(stock, types):
    wide = Lstm.random("wide", 40, 32)
    model = stock(main=(wide, {"x": tf.TensorSpec([1, 2, 40])}))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(model.source.graph.folder))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = types
    rounded = converter.convert()
    assert len(rounded) < 0.7 * len(model.content)
    run = Interpreter(model_content=finished(rounded, manifest(wide))).get_signature_runner()
    x = weights(1, 2, 40)
    first, second = run(x=x)["output_0"], run(x=x)["output_0"]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, wide(x), atol=0.05)


def test_buffers_are_aligned_and_the_rest_is_kept(mixed):
    cured = finished(mixed.content, MIXED)
    start = np.frombuffer(cured, np.uint8).ctypes.data
    root = schema.Model.GetRootAs(cured)
    buffers = [root.Buffers(index) for index in range(root.BuffersLength())]
    offsets = [one.DataAsNumpy().ctypes.data - start for one in buffers if one.DataLength()]
    assert {offset % 16 for offset in offsets} == {0}

    def metadata(model):
        return {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}

    before, after = small_files.parse(mixed.content), small_files.parse(cured)
    for_reset = {b"min_runtime_version": b"2.7.0".ljust(16, b"\0")}
    assert metadata(after) == metadata(before) | for_reset != for_reset
    signatures = (Interpreter(model_content=each) for each in (mixed.content, cured))
    assert next(signatures).get_signature_list() == next(signatures).get_signature_list()


def test_an_alias_shares_its_subgraph(zero, stock):
    add_aliases(module := read_tflite(finished(zero.content, None)), {"again": "main"})
    assert len(small_files.parse(content := write_tflite(module)).subgraphs) == 1
    both = stock(main=(ZERO, X), again=(ZERO, X))
    assert len(both.verify(content).calls) == 14


def test_other_files_are_refused(zero):
    with pytest.raises(PreliteError, match="not a TFLite file"):
        finished(b"", None)
    with pytest.raises(PreliteError, match="cut off"):
        finished(zero.content[:300], None)
