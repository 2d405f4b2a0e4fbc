"""Inputs that take a camera's bytes or indices, converted from small files and run in LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import prelite
from fixtures.small_files import Graph, exact_weights, read_ops, run, runner, samples_of
from prelite.cli.main import main
from prelite.driver import ports
from prelite_passes.errors import UsageError
from prelite_passes.quantization.pixels import Normalization

MEAN, STD = [124, 30, 200], [58, 40, 90]
DIM = np.random.default_rng(0).integers(20, 216, (20, 1, 4, 4, 3), np.uint8)
PICTURES = np.random.default_rng(1).integers(0, 256, (8, 1, 4, 4, 3), np.uint8)


def network(shape=(1, 4, 4, 3), factor=None):
    """One output shows the input as the first layer gets it."""
    graph = Graph()
    x = graph.input("x", shape)
    x = graph.op("MUL", x, [factor], options=schema.MulOptionsT()) if factor else x
    weights = exact_weights(graph.random, (5, shape[-1]), sizes=0.4)
    return graph.finish(y=graph.dense(x, weights), seen=graph.op("RESHAPE", x, [-1]))


def reals(content, samples, xnnpack=True):
    outputs = run(content, samples, xnnpack)
    for name, port in runner(content).get_output_details().items():
        scale, zero = port["quantization"]
        outputs[name] = (outputs[name].astype(float) - zero) * (scale or 1)
    return outputs


@pytest.mark.parametrize(
    ("axis", "flags"),
    [(-1, {}), (-3, {}), (-1, {"quantize": "float16"}), (-1, {"runtime": "micro"})],
)
def test_a_float_file_normalizes_bytes_and_keeps_its_outputs(axis, flags):
    pictures = PICTURES[..., :2, :].repeat(3, -2)  # A width of 6 cannot be the channels.
    moved, normalized = (
        np.moveaxis(e, -1, axis).copy() for e in (pictures, (pictures - MEAN) / STD)
    )
    source = network(moved.shape[1:])
    result = prelite.convert(source, io_type="uint8", mean=MEAN, std=STD, **flags)
    assert result.report.verification.status == "passed"
    got, want = run(result.content, samples_of(x=moved)), run(source, samples_of(x=normalized))
    np.testing.assert_allclose(got["seen"], want["seen"], atol=1e-6)
    np.testing.assert_allclose(got["y"], want["y"], atol=1e-2 if "quantize" in flags else 1e-5)


@pytest.mark.parametrize(
    ("mean", "std", "pixels"),
    [(None, None, 0), (None, 255, 0), (127.5, 127.5, 0.51), (MEAN, STD, 3)],
)
def test_an_int8_file_takes_all_bytes_whichever_it_was_calibrated_on(mean, std, pixels):
    """`pixels` is the error allowed. Channels that differ share a scale, which is then coarser."""
    flags = {"quantize": "int8", "io_type": "uint8", "keep_float": "none", "mean": mean, "std": std}
    result = prelite.convert(network(), calibration=DIM, **flags)
    content = result.content
    assert result.report.verification.status == "passed"
    assert runner(content).get_input_details()["x"]["quantization"] == (1, 0)
    assert all(op.outputs[0].dtype in ("int8", "uint8") for op in read_ops(content))
    for xnnpack in True, False:
        seen = reals(content, samples_of(x=PICTURES), xnnpack)["seen"].reshape(PICTURES.shape)
        np.testing.assert_allclose(seen * (std or 1) + (mean or 0), PICTURES, atol=pixels + 1e-3)


def test_a_model_that_scales_pixels_needs_no_more_than_the_flag():
    content = prelite.convert(network(factor=1 / 255), io_type="uint8").content
    seen = run(content, samples_of(x=PICTURES))["seen"]
    np.testing.assert_allclose(seen.ravel(), PICTURES.ravel() / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "wrong"),
    [
        ({}, Normalization((124, 30, 200.5), tuple(STD))),
        ({"quantize": "int8", "calibration": DIM}, Normalization(tuple(MEAN), (58, 44, 90))),
    ],
)
def test_a_wrong_normalization_in_the_file_fails(monkeypatch, flags, wrong):
    take = ports.take_pixels
    monkeypatch.setattr(
        ports, "take_pixels", lambda f, own, t: take(f, dict.fromkeys(own, wrong), t)
    )
    with pytest.raises(prelite.PreliteError, match="verification failed"):
        prelite.convert(network(), io_type="uint8", mean=MEAN, std=STD, **flags)


def test_the_commands_take_a_folder_and_verify_needs_the_same_numbers(tmp_path, capsys):
    (model := tmp_path / "model.tflite").write_bytes(network())
    for number, picture in enumerate(PICTURES):
        Image.fromarray(picture[0]).save(tmp_path / f"{number}.png")
    file, data = tmp_path / "out.tflite", f"--inputs {tmp_path} --std 58,40,90"
    assert not main(f"convert {model} -o {file} --io-type uint8 {data} --mean 124,30,200".split())
    assert not main(f"verify {model} {file} {data} --mean 124,30,200".split())
    assert not main(f"inspect {model} {data}".split())
    assert main(f"verify {model} {file} {data} --mean 124,31,200".split()) == 1
    assert main(f"verify {model} {file}".split()) == 1
    assert "give --mean and --std" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"io_type": "uint8"}, "what a byte stands for"),
        ({"io_type": "int8"}, "does not fit this mode"),
        ({"std": [1, 0, 1]}, "--std must be positive"),
        ({"mean": [1, 2], "std": STD}, "--mean has 2 numbers"),
        ({"mean": "grey"}, "--mean takes numbers"),
        ({"mean": np.nan}, "finite"),
        ({"sample_rate": 0}, "--sample-rate"),
    ],
)
def test_wrong_usage(flags, message):
    with pytest.raises(UsageError, match=message):
        prelite.convert(network(), **flags)


def test_floats_that_are_pixels_are_not_clipped_to_a_normalized_port():
    with pytest.raises(prelite.PreliteError, match="stand for -1 to 1"):
        prelite.convert(network(), io_type="uint8", mean=127.5, std=127.5, inputs=DIM * 1.0)


def test_an_int8_file_gets_other_ports_without_quantize_or_data():
    content = prelite.convert(network(), quantize="int8", calibration=DIM / 99).content
    expected = run(content, samples_of(x=DIM / 99))["y"]
    for dtype in "int8", "uint8":
        content = prelite.convert(content, io_type=dtype).content
        scale, zero = runner(content).get_input_details()["x"]["quantization"]
        samples = samples_of(x=np.rint(DIM / 99 / scale + zero).astype(dtype))
        assert run(content, samples)["y"].dtype == dtype
        np.testing.assert_allclose(reals(content, samples)["y"], expected, atol=1e-5)


def test_indices_given_as_floats_stay_exact():
    graph, random = Graph(), np.random.default_rng(0)
    ids = graph.op("RESHAPE", graph.input("ids", (1, 6)), [6])
    row = graph.dense(graph.input("x", (1, 4)), exact_weights(graph.random, (4, 4), sizes=0.1))
    cast = graph.op("CAST", ids, results=[graph.tensor(dtype="int32")])
    table = graph.op(
        "GATHER", random.uniform(-2, 2, (1000, 4)), cast, options=schema.GatherOptionsT()
    )
    source = graph.finish(y=graph.op("ADD", table, row, options=schema.AddOptionsT()))
    data = {"ids": random.integers(0, 1000, (20, 1, 6)) * 1.0, "x": np.zeros((20, 1, 4))}
    data["x"][::2] = 0.01
    flags = {"quantize": "int8", "calibration": data, "io_type": "int8"}
    result = prelite.convert(source, **flags)
    assert any("'ids' holds indices" in each.message for each in result.report.remarks)
    samples = samples_of(ids=data["ids"], x=np.full((20, 1, 4), -128, np.int8))
    expected = run(source, samples_of(**data))["y"]
    np.testing.assert_allclose(reals(result.content, samples)["y"], expected, atol=0.05)
    with pytest.raises(prelite.PreliteError, match="'ids' holds indices"):
        prelite.convert(source, keep_float="none", **flags)
