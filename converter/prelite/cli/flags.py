"""The commands' flags, grouped by topic as `--help` shows them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prelite_passes.errors import UsageError

_Flag = dict[str, Any]


def _switch(help: str) -> _Flag:
    return {"action": "store_true", "help": help}


def _value(metavar: str, help: str, **settings: Any) -> _Flag:
    return {"metavar": metavar, "help": help, **settings}


def _repeatable(metavar: str, help: str, **settings: Any) -> _Flag:
    return _value(metavar, f"{help}; repeatable", action="append", **settings)


TOPICS: dict[str, dict[str, _Flag]] = {
    "reading the model": {
        "--signature": _repeatable("NAME", "take this signature (default: all)"),
        "--tags": _value("A,B", "take the graph of a SavedModel that has these tags", default=()),
        "--custom-objects": _value(
            "FILE.py|MODULE", "the Python code that defines a Keras file's own layers and functions"
        ),
        "--trust": _switch("run the model even if it holds code, or touches files or the network"),
    },
    "inputs and outputs": {
        "--batch-size": _value("N", "fix each input's open first dimension", type=int),
        "--input-shape": _repeatable(
            "NAME=1,49,40",
            "fix one input's shape, with ? for a dimension that stays open",
            default=[],
        ),
        "--feed": _repeatable("NAME", "make this layer's or node's output an input", default=[]),
        "--fetch": _repeatable("NAME", "make this layer's or node's output an output", default=[]),
    },
    "where the file runs": {
        "--runtime": _value(
            "NAME", "interpreter (the default), compiled, micro or gpu", default="interpreter"
        ),
        "--oldest-runtime": _value("2.14", "use only ops and versions that this TFLite has"),
        "--keep-composites": _switch(
            "write each composite function as one op for a delegate, with its body as the fallback"
        ),
        "--allow-flex": _switch("run ops that TFLite lacks on TensorFlow's kernels, through Flex"),
        "--allow-custom-ops": _switch("write ops that TFLite lacks as custom ops"),
    },
    "sequences": {
        "--recurrent": _repeatable(
            "[LAYER=]FORM",
            "how to write all recurrent layers, or one: auto (the default), fused, loop, split, "
            "shared, unrolled or, for convert, fastest",
        ),
        "--streaming": _switch("the file takes a sequence in chunks, and carries a state"),
        "--state": _value(
            "ports|variables",
            "who holds a stream's state: the caller (the default) or the file",
            default="ports",
        ),
    },
    "size and speed": {
        "--quantize": _value(
            "MODE", "float16, dynamic or int4 for the weights; int8 or int16x8 for activations too"
        ),
        "--keep-float": _repeatable(
            "auto|none|LAYER",
            "what stays float: the layers that the accuracy needs (the default), nothing, "
            "or this layer",
        ),
        "--quantize-io": _switch("make the inputs and outputs integers too"),
        "--io-type": _value(
            "TYPE",
            "float32, int8, uint8 or int16, for inputs and outputs; "
            "a float file takes uint8 inputs",
        ),
        "--no-optimize": _switch("leave out the rewrites for speed"),
        "--strip": _switch("drop tensor names and the converter's notes; signatures stay"),
    },
    "samples (DATA is an .npz file, or a folder of pictures or WAV files)": {
        "--calibration": _value(
            "DATA", "samples that set the ranges of a quantized file, and verify it", type=Path
        ),
        "--inputs": _value("DATA", "samples to verify with (default: generated ones)", type=Path),
        "--mean": _value(
            "A,B,C", "the model wants (pixel - mean) / std; one number, or one for each channel"
        ),
        "--std": _value("A,B,C", "the divisor in that formula"),
        "--sample-rate": _value("N", "the model's sample rate, in Hz", type=int),
    },
    "metadata for apps": {
        "--metadata": _switch("write TFLite Model Metadata, which MediaPipe needs"),
        "--labels": _value("FILE", "the classes' names; implies --metadata", type=Path),
        "--vocabulary": _value("FILE", "a text model's words; implies --metadata", type=Path),
    },
    "verification": {
        "--tolerance": _value(
            "ERROR", "the error to allow, as a fraction of an output's largest value", type=float
        ),
        "--no-verify": _switch("do not compare the result with the model"),
    },
    "reports": {
        "--profile": _switch("measure each layer's time and size in LiteRT"),
        "--json": _switch("print the result as JSON"),
        "--report": _value("OUT.json", "also write the report, as JSON", type=Path),
        "--html": _value(
            "OUT.html",
            "also write the report as one page, with each layer's time, size and error",
            type=Path,
        ),
    },
}

MODEL = "--batch-size", "--input-shape", "--feed", "--fetch", "--tags", "--custom-objects"
DATA = "--inputs", "--mean", "--std", "--sample-rate"
QUANTIZING = "--quantize", "--calibration", "--keep-float"


def add_model(parser: argparse.ArgumentParser) -> None:
    kinds = (
        "a SavedModel folder, a TensorFlow.js or Keras .json, "
        "or a .keras, .h5, .meta, .pb, .pbtxt, .mlir or .tflite file"
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help=kinds)


def add(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add these flags, each under its topic. `--help` leaves out the topics that stay empty."""
    for topic, flags in TOPICS.items():
        group = parser.add_argument_group(topic)
        for name, settings in flags.items():
            if name in names:
                group.add_argument(name, **settings)


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that the flags in `MODEL` stand for."""
    return {
        "batch_size": arguments.batch_size,
        "input_shapes": input_shapes(arguments.input_shape),
        "feeds": arguments.feed,
        "fetches": arguments.fetch,
        "tags": arguments.tags,
        "custom_objects": arguments.custom_objects,
    }


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that the flags in `DATA` stand for."""
    return {
        "inputs": arguments.inputs,
        "mean": None if arguments.mean is None else arguments.mean.split(","),
        "std": None if arguments.std is None else arguments.std.split(","),
        "sample_rate": arguments.sample_rate,
    }


def quantizing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that the flags in `QUANTIZING` stand for."""
    return {
        "quantize": arguments.quantize,
        "calibration": arguments.calibration,
        "keep_float": arguments.keep_float or "auto",
    }


def recurrent(arguments: argparse.Namespace) -> str:
    return ";".join(arguments.recurrent or ["auto"])


def input_shapes(flags: Sequence[str]) -> dict[str, Sequence[int | None]]:
    from prelite_passes.cleanup.input_shapes import parse_input_shape

    shapes: dict[str, Sequence[int | None]] = {}
    for name, shape in map(parse_input_shape, flags):
        if name in shapes:
            raise UsageError(f"--input-shape names '{name}' twice")
        shapes[name] = shape
    return shapes
