"""Which samples set a quantized file's ranges, and which judge it."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import prelite
from fixtures import modules, small_files
from fixtures.small_files import Graph, read_ops, rms, run, samples_of
from prelite.common import calls as common_calls
from prelite.common.calls import Call, numbered
from prelite.driver.context import new_context
from prelite.formats.tflite.reader import read_tflite
from prelite.runtimes import litert
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource
from prelite.verification.held_out import hold_out
from prelite.verification.source_properties import properties_of_file
from prelite.verification.specs import file_input_specs
from prelite.verification.verify import Verifier

ROWS = np.random.default_rng(0).normal(size=(200, 16)).astype(np.float32)


def held_out_rows(count):
    calls = numbered("main", [Call("main", {"x": ROWS[:1]})] * count)
    return sorted(number for _, number in hold_out({"main": calls}))


def network():
    graph = Graph()
    first, second = graph.random.normal(size=(64, 16)) / 4, graph.random.normal(size=(4, 64)) / 8
    hidden = graph.dense(graph.input("x", (1, 16)), first, activation="RELU", name="hidden")
    return graph.finish(y=graph.dense(hidden, second, name="head"))


def convert(rows, **options):
    return prelite.convert(network(), quantize="int8", calibration=rows, **options)


def answers(content, rows):
    return run(content, samples_of(x=rows[:, None]))["y"]


def test_a_quarter_is_held_out_and_sets_no_range():
    rows = ROWS.copy()
    rows[held_out_rows(200)[0], 0] = 1.1 * ROWS.max()
    result = convert(rows)
    kept = np.delete(rows, held_out_rows(200), 0)
    scale, _ = read_ops(result.content, "QUANTIZE")[0].outputs[0].encoding
    assert scale == pytest.approx(np.ptp(kept) / 255)
    verification = result.report.verification
    assert (verification.status, len(verification.calls)) == ("passed", 200)
    assert verification.notes[0].endswith("on 50 held-out samples")


@pytest.mark.parametrize("is_held_out", [False, True])
@pytest.mark.parametrize("keep_float", ["auto", "none"])
def test_a_rare_event_is_not_clipped_away(is_held_out, keep_float):
    rows, held_out = ROWS.copy(), held_out_rows(200)
    rare = held_out[20] if is_held_out else min(set(range(100, 200)) - set(held_out))
    rows[rare] *= 12
    result = convert(rows, keep_float=keep_float)
    want, got = answers(network(), rows), answers(result.content, rows)
    assert rms(got[rare] - want[rare]) < 0.05 * rms(want[rare])
    assert result.report.verification.status == "passed"


def test_one_wild_value_does_not_pass_a_useless_file():
    rows = ROWS[:50].copy()
    rows[7, 3] = -999
    with pytest.raises(prelite.PreliteError, match="too noisy"):
        convert(rows, keep_float="none")
    want, got = answers(network(), ROWS), answers(convert(rows).content, ROWS)
    assert rms(got - want) < 0.4 * want.std()


def test_inputs_give_the_figures_and_the_calibration_data_is_still_checked():
    result = convert(ROWS[:100], inputs=ROWS[100:130])
    assert len(result.report.verification.calls) == 30
    wild = ROWS[:50].copy()
    wild[7, 3] = -999
    with pytest.raises(prelite.PreliteError, match="too noisy") as failure:
        convert(wild, inputs=100 * np.minimum(ROWS[:30], 0), keep_float="none", tolerance=None)
    assert "calibration data" in failure.value.where


@pytest.mark.parametrize(("count", "status"), [(1, "partial"), (9, "partial"), (10, "passed")])
def test_fewer_than_ten_samples_give_partial(count, status):
    assert convert(ROWS[:count]).report.verification.status == status


def test_the_report_has_the_share_of_quantized_weights():
    report = convert(ROWS[:20], keep_float="hidden").report
    assert report.quantization.weight_share == pytest.approx(260 / (260 + 1024))
    assert "80% of the weights stay float" in report.advice


def test_weights_are_quantized_beside_an_op_that_cannot_run():
    model = small_files.parse(network())
    custom = schema.BuiltinOperator.CUSTOM
    model.operatorCodes.append(schema.OperatorCodeT(custom, b"wobble", 1, custom))
    model.subgraphs[0].operators[-1].opcodeIndex = len(model.operatorCodes) - 1
    content = small_files.serialize(model)
    result = prelite.convert(content, quantize="dynamic")
    assert read_ops(result.content, "FULLY_CONNECTED")[0].inputs[1].dtype == "int8"
    with pytest.raises(prelite.PreliteError, match="does not run") as failure:
        prelite.convert(content, quantize="int8", calibration=ROWS)
    assert "dynamic" in failure.value.hint


def test_a_state_lasts_from_one_message_to_the_next(monkeypatch):
    graph = Graph()
    content = graph.finish(y=graph.lstm(graph.input("x", (1, 1, 16)), 16, 4))
    samples = samples_of(x=ROWS[:7, None, None])
    monkeypatch.setattr(common_calls, "_BYTES_IN_A_MESSAGE", 3 * 64)
    calls = numbered("serving_default", [Call("serving_default", each) for each in samples])
    assert list(map(len, common_calls.in_messages(calls))) == [3, 3, 1]
    outcomes = litert.run("interpreter", content, calls)
    np.testing.assert_array_equal([each["y"] for each in outcomes], run(content, samples)["y"])


def test_a_stream_whose_state_drifts_keeps_it_in_floats_or_fails(tmp_path):
    def centred(x):
        return (x - tf.cumsum(x, 1) / tf.cumsum(tf.ones_like(x), 1)) @ modules.weights(3, 4)

    model = modules.save(tmp_path, serving_default=(centred, {"x": tf.TensorSpec((1, None, 3))}))
    clips = 1 + np.random.default_rng(0).normal(size=(12, 10, 3)).astype(np.float32)
    options = {"streaming": True, "input_shapes": {"x": (1, 1, 3)}, "calibration": clips}
    result = prelite.convert(model, quantize="int8", **options)
    call, signal = small_files.runner(result.content), clips.reshape(1, -1, 3).repeat(4, 1)
    ports = call.get_input_details()
    states = {k: np.zeros(ports[k]["shape"], ports[k]["dtype"]) for k in ports if k != "x"}
    for step in np.split(signal, signal.shape[1], 1):
        outputs = call(x=step, **states)
        states = {name: outputs.pop(name) for name in states}
    want = centred(signal).numpy()
    assert rms(outputs["output_0"] - want[:, -1]) < 0.1 * want.std()
    with pytest.raises(prelite.PreliteError, match="late in a stream that is 30 times"):
        prelite.convert(model, quantize="int8", quantize_io=True, **options)


def test_a_held_out_sample_that_is_visibly_clipped_widens_the_ranges():
    """Its error is far within the limit, but many times that of the other samples."""
    rows, clipped = ROWS[:40].copy(), held_out_rows(40)[0]
    rows[clipped, 0] = 1.3 * np.abs(rows).max()
    content = prelite.convert(network(), quantize="int16x8", calibration=rows).content
    errors = rms(answers(content, rows) - answers(network(), rows), (1, 2))
    assert errors[clipped] < 4 * np.median(errors)


def test_calibration_samples_that_lose_their_answer_are_named():
    def classifier(weights):
        graph = Graph()
        logits = graph.dense(graph.input("x", (1, 4)), 10 * weights, name="head")
        return graph.finish(y=graph.op("SOFTMAX", logits, options=schema.SoftmaxOptionsT(1.0)))

    def calls(classes):
        rows = np.eye(4, dtype=np.float32)[classes, None]
        return {key: numbered(key, [Call(key, {"x": row}) for row in rows])}

    key, classes = "serving_default", np.arange(200) % 3
    module = read_tflite(content := classifier(np.eye(4)))
    source = FileSource(content, module, properties_of_file(module), "interpreter")
    specs, usual = file_input_specs(module, new_context()), calls(classes)
    classes[[5, 50]] = 3
    spoiled = Candidate(classifier(np.eye(4)[:, [0, 1, 2, 0]]), mode="dynamic")
    found = Verifier(source, specs, samples=calls(classes)).verify(spoiled)
    assert [(each.output, each.samples) for each in found.lost] == [("y", [5, 50])]
    found = Verifier(source, specs, samples=usual, calibration=calls(classes)).verify(spoiled)
    assert found.status == "partial"
    assert found.notes[-1].startswith(f"in the calibration data, {key}: y: sample 5 gets another")
