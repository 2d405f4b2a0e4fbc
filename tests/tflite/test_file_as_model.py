"""A `.tflite` file as the model of `convert`, `verify` and `inspect`."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import prelite
from fixtures.small_files import Graph, parse, read_ops, rms, run, samples_of, serialize
from prelite.cli.main import main
from prelite.verification import deadlines

ROWS = np.random.default_rng(1).standard_normal((60, 6, 6, 3), np.float32)
UNSEEN = samples_of(x=np.random.default_rng(2).standard_normal((20, 1, 6, 6, 3)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(gain=1.0):
    graph = Graph()
    normal, x = graph.random.normal, graph.input("x", (1, 6, 6, 3))
    maps = graph.conv(x, normal(0, 0.2, (48, 3, 3, 3)), normal(0, 0.1, 48), "RELU")
    rows = graph.op("RESHAPE", maps, [1, -1])
    return graph.finish(y=graph.dense(rows, gain * normal(0, 0.05, (5, 768)), normal(0, 0.1, 5)))


def with_a_lasting_state():
    graph = Graph()
    return graph.finish(y=graph.lstm(graph.input("x", (1, 4, 40)), 40, 32))


def with_a_loop(step):
    graph = Graph()
    condition, body = Graph(graph), Graph(graph)
    count, _ = condition.input("count", (), "int32"), condition.input("x", (1, 3))
    goes_on = condition.tensor(dtype="bool")
    condition.subgraph.outputs = [condition.op("LESS", count, np.int32(3), results=[goes_on])]
    count, x = body.input("count", (), "int32"), body.input("x", (1, 3))
    counted = body.op(
        "ADD", count, body.input("step", (), "int32"), results=[body.tensor(dtype="int32")]
    )
    condition.input("step", (), "int32")
    body.subgraph.outputs = [counted, body.op("TANH", x), body.subgraph.inputs[2]]
    results = [graph.tensor(dtype="int32"), graph.tensor(), graph.tensor(dtype="int32")]
    operands = np.int32(0), graph.input("x", (1, 3)), np.int32(step)
    options = schema.WhileOptionsT(condition.index, body.index)
    return graph.finish(y=graph.op("WHILE", *operands, options=options, results=results)[1])


def edited(content, edit):
    edit(model := parse(content))
    return serialize(model)


def without_signatures(content):
    return edited(content, lambda model: setattr(model, "signatureDefs", None))


def saved(content, name="model.tflite"):
    Path(name).write_bytes(content)
    return name


def by_position(content, x):
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def relative_error(content, source, samples=UNSEEN):
    expected = run(source, samples)["y"]
    return rms(run(content, samples)["y"] - expected) / rms(expected)


@pytest.mark.parametrize("make", [network, with_a_lasting_state, lambda: with_a_loop(1)])
@pytest.mark.parametrize("strip", [False, True])
def test_a_file_keeps_its_ops_and_its_numbers(make, strip):
    done = prelite.convert(saved(source := make()), strip=strip)
    shape = parse(source).subgraphs[0].tensors[0].shape
    samples = samples_of(x=np.random.default_rng(3).standard_normal((4, *shape)))
    assert done.report.verification.status == "passed"
    assert [op.kind for op in read_ops(done.content)] == [op.kind for op in read_ops(source)]
    np.testing.assert_array_equal(run(done.content, samples)["y"], run(source, samples)["y"])
    assert (b"tensor0_" in done.content) != strip


@pytest.mark.parametrize(
    ("mode", "activations", "limit"),
    [("dynamic", "float32", 0.03), ("int8", "int8", 0.05), ("int16x8", "int16", 0.03)],
)
def test_a_float_file_is_quantized(mode, activations, limit):
    calibration = None if mode == "dynamic" else ROWS
    done = prelite.convert(saved(network()), quantize=mode, calibration=calibration)
    assert done.report.verification.status == "passed"
    [dense] = read_ops(done.content, "FULLY_CONNECTED")
    assert [each.dtype for each in dense.inputs[:2]] == [activations, "int8"]
    assert 0 < relative_error(done.content, network()) < limit


def test_a_float16_file_is_quantized_further():
    halved = prelite.convert(saved(network()), quantize="float16").content
    assert len(halved) < 0.6 * len(network())
    content = prelite.convert(saved(halved), quantize="dynamic").content
    assert len(content) < 0.7 * len(halved)
    assert relative_error(content, network()) < 0.03


def test_a_quantized_lstm_keeps_its_lasting_state():
    source = with_a_lasting_state()
    content = prelite.convert(saved(source), quantize="dynamic").content
    same_twice = samples_of(x=np.random.default_rng(3).standard_normal((1, 1, 4, 40))) * 2
    first, second = run(content, same_twice)["y"]
    assert rms(first - second) > 0.2 * rms(first)
    assert 0 < relative_error(content, source, same_twice) < 0.03


def test_a_quantized_file_is_not_quantized_again():
    content = prelite.convert(saved(network()), quantize="dynamic").content
    with pytest.raises(prelite.PreliteError, match="already quantized, as dynamic"):
        prelite.convert(saved(content), quantize="int8", calibration=ROWS)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_file_with_no_signature_is_verified_and_gets_none(quantize):
    source = without_signatures(network())
    done = prelite.convert(saved(source), quantize=quantize, calibration=quantize and ROWS)
    assert done.report.verification.status == "passed"
    assert not parse(done.content).signatureDefs
    expected = by_position(source, ROWS[:1])
    assert rms(by_position(done.content, ROWS[:1]) - expected) <= 0.05 * rms(expected)


def test_ports_with_no_names_get_none():
    model = parse(without_signatures(network()))
    for tensor in model.subgraphs[0].tensors:
        tensor.name = None
    done = prelite.convert(serialize(model), quantize="int8", calibration=ROWS)
    assert read_ops(done.content, "FULLY_CONNECTED")[0].outputs[0].dtype == "int8"
    [graph] = parse(done.content).subgraphs
    assert not any(graph.tensors[index].name for index in (*graph.inputs, *graph.outputs))


@pytest.mark.parametrize("options", [{}, {"quantize": "dynamic"}, {"strip": True}])
def test_labels_packed_behind_the_flatbuffer_stay(options):
    content = prelite.convert(saved(with_labels(network())), **options).content
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog\n"


def test_a_file_is_written_as_c_for_micro():
    assert main(["convert", saved(network()), "-o", "model.cc", "--runtime", "micro"]) == 0
    assert "0x54, 0x46, 0x4c, 0x33" in Path("model.cc").read_text()


@pytest.mark.parametrize(
    "flags",
    [["--batch-size", "2"], ["--streaming"], ["--recurrent", "loop"], ["--fetch", "y"]],
    ids=lambda flags: flags[0],
)
def test_a_flag_that_needs_the_tensorflow_graph_is_wrong_usage(flags, capsys):
    assert main(["convert", saved(network()), "-o", "out.tflite", *flags]) == 2
    assert flags[0] in capsys.readouterr().err
    assert not Path("out.tflite").exists()


def test_a_loop_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr(deadlines, "_LEAST_SECONDS", 1)
    endless = parse(with_a_loop(1))
    step = endless.subgraphs[0].tensors[endless.subgraphs[0].operators[0].inputs[2]]
    endless.buffers[step.buffer].data = np.zeros(4, np.uint8)
    with pytest.raises(prelite.PreliteError, match=r"in the source, the loop .* does not end"):
        prelite.convert(saved(serialize(endless)))


@pytest.mark.parametrize("first", [bytes, without_signatures], ids=["named", "unnamed"])
@pytest.mark.parametrize("second", [bytes, without_signatures], ids=["named", "unnamed"])
def test_two_files_are_told_apart(first, second, capsys):
    source = saved(first(network()))
    assert main(["verify", source, saved(second(network()), "same.tflite")]) == 0
    assert main(["verify", source, saved(second(network(1.01)), "other.tflite")]) == 1
    assert "is off by" in capsys.readouterr().err


def test_a_quantized_file_is_verified_against_its_float_one():
    right, wrong = (
        prelite.convert(each, quantize="dynamic").content for each in (network(), network(1.5))
    )
    assert main(["verify", saved(network()), saved(right, "right.tflite")]) == 0
    assert main(["verify", saved(network()), saved(wrong, "wrong.tflite")]) == 1


def test_inspect_shows_ports_ops_sizes_and_objections(capsys):
    assert main(["inspect", saved(source := with_a_lasting_state()), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    ports = found["signatures"]["serving_default"]
    assert ports["inputs"] == {"x": {"dtype": "float32", "shape": [1, 4, 40]}}
    file = found["file"]
    assert (file["size"], file["builtin_ops"]) == (len(source), {"UNIDIRECTIONAL_SEQUENCE_LSTM": 1})
    assert file["constant_bytes"] == {"float32": 4 * 4 * 32 * (40 + 32 + 1)}
    assert file["runtimes"]["interpreter"] is None
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in file["runtimes"]["compiled"]


def test_inspect_shows_the_scale_of_an_integer_port(capsys):
    content = prelite.convert(network(), quantize="int8", calibration=ROWS, io_type="int8").content
    scale, zero_point = read_ops(content, "CONV_2D")[0].inputs[0].encoding
    assert main(["inspect", saved(content)]) == 0
    out = capsys.readouterr().out
    assert f"scale {scale:.9g}, zero point {zero_point}" in out
    assert "1 CONV_2D" in out


def with_labels(content):
    with zipfile.ZipFile(packed := io.BytesIO(content), "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return packed.getvalue()


def point_beyond_the_tensors(model):
    model.subgraphs[0].operators[0].inputs = [999, 998, 997]


@pytest.mark.parametrize("command", ["convert", "inspect", "verify"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:8] + b"\xff" * 64,
        lambda content: edited(content, point_beyond_the_tensors),
        lambda content: with_labels(content)[:-30],
        lambda content: edited(
            content, lambda model: model.signatureDefs.extend(model.signatureDefs)
        ),
    ],
    ids=["cut off", "overwritten", "wrong index", "cut off in its labels", "one signature twice"],
)
def test_a_damaged_file_gets_an_error(command, damage, capsys):
    rest = {"convert": ["-o", "out.tflite"], "verify": [saved(network(), "whole.tflite")]}
    assert main([command, saved(damage(network())), *rest.get(command, [])]) == 1
    err = capsys.readouterr().err
    assert "model.tflite" in err and "damaged" in err
    assert not Path("out.tflite").exists()
