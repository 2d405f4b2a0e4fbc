"""The flags that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prelite_passes.errors import UsageError

_FLAGS: dict[str, dict[str, Any]] = {
    "model": {
        "type": Path,
        "metavar": "MODEL",
        "help": "a SavedModel folder, or a .keras, .h5, .pb, .pbtxt, .mlir or .tflite file",
    },
    "--batch-size": {"type": int, "metavar": "N", "help": "fix each input's open first dimension"},
    "--input-shape": {
        "action": "append",
        "default": [],
        "metavar": "NAME=1,49,40",
        "help": "fix one input's shape, with ? for a dimension that stays open; repeatable",
    },
    "--feed": {
        "action": "append",
        "default": [],
        "metavar": "NAME",
        "help": "make this layer's or node's output an input; repeatable",
    },
    "--fetch": {
        "action": "append",
        "default": [],
        "metavar": "NAME",
        "help": "make this layer's or node's output an output; repeatable",
    },
    "--tags": {"default": (), "metavar": "A,B", "help": "which graph of a SavedModel to take"},
    "--custom-objects": {
        "metavar": "FILE.py|MODULE",
        "help": "the Python code that defines a Keras file's own layers and functions",
    },
    "--signature": {
        "action": "append",
        "metavar": "NAME",
        "help": "take this signature; repeatable (default: all)",
    },
    "--recurrent": {
        "action": "append",
        "metavar": "[LAYER=]FORM",
        "help": "auto (the default), fused, loop, split, shared, unrolled or, for convert, "
        "fastest; for all layers or for one; repeatable",
    },
    "--quantize": {"metavar": "MODE", "help": "dynamic, float16, int4, int8 or int16x8"},
    "--calibration": {
        "type": Path,
        "metavar": "DATA",
        "help": "samples to calibrate and verify with: an .npz file, or a folder of pictures "
        "or WAV files",
    },
    "--keep-float": {
        "action": "append",
        "metavar": "auto|none|LAYER",
        "help": "what stays float: the fewest layers that keep the accuracy (the default), none, "
        "or this layer; repeatable",
    },
    "--no-optimize": {"action": "store_true", "help": "leave out the rewrites for speed"},
    "--no-verify": {"action": "store_true", "help": "do not compare the result with the model"},
    "--tolerance": {
        "type": float,
        "metavar": "ERROR",
        "help": "the error that verification allows",
    },
    "--inputs": {
        "type": Path,
        "metavar": "DATA",
        "help": "samples to verify with: an .npz file, or a folder of pictures or WAV files "
        "(default: seeded ones)",
    },
    "--mean": {
        "metavar": "A,B,C",
        "help": "the model wants (pixel - mean) / std; one number, or one for each channel",
    },
    "--std": {"metavar": "A,B,C", "help": "see --mean"},
    "--sample-rate": {"type": int, "metavar": "N", "help": "the model's sample rate, in Hz"},
    "--runtime": {
        "default": "interpreter",
        "help": "interpreter (the default), compiled, micro or gpu",
    },
    "--keep-composites": {
        "action": "store_true",
        "help": "write each composite function as one op for a delegate, with its body as fallback",
    },
    "--streaming": {"action": "store_true", "help": "take the sequence piece by piece"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--html": {
        "type": Path,
        "metavar": "OUT.html",
        "help": "also write the report as one page, with each layer's time, size and error",
    },
    "--trust": {
        "action": "store_true",
        "help": "run the model even if it holds code, or touches files or the network",
    },
    "--allow-custom-ops": {
        "action": "store_true",
        "help": "keep ops that TFLite lacks as custom ops",
    },
    "--allow-flex": {
        "action": "store_true",
        "help": "use TensorFlow kernels through the Flex delegate",
    },
}

MODEL = (
    "model",
    "--batch-size",
    "--input-shape",
    "--feed",
    "--fetch",
    "--tags",
    "--custom-objects",
)
DATA = "--inputs", "--mean", "--std", "--sample-rate"
QUANTIZING = "--quantize", "--calibration", "--keep-float"


def add(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **_FLAGS[name])


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that the flags in `MODEL` stand for."""
    return {
        "batch_size": arguments.batch_size,
        "input_shapes": input_shapes(arguments.input_shape),
        "feeds": arguments.feed,
        "fetches": arguments.fetch,
        "tags": arguments.tags,
        "custom_objects": arguments.custom_objects,
    }


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that the flags in `DATA` stand for."""
    return {
        "inputs": arguments.inputs,
        "mean": None if arguments.mean is None else arguments.mean.split(","),
        "std": None if arguments.std is None else arguments.std.split(","),
        "sample_rate": arguments.sample_rate,
    }


def quantizing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that the flags in `QUANTIZING` stand for."""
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
