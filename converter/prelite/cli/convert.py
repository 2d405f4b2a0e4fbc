"""Convert a SavedModel to a TFLite file, and check that it computes the same."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from prelite.files import staging, write_file
from prelite_passes.errors import PreliteError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        metavar="MODEL",
        help="a SavedModel folder, or a .pb, .pbtxt or .mlir file",
    )
    add("-o", "--output", type=Path, required=True, metavar="OUT.tflite", help="the file to write")
    add("--batch-size", type=int, metavar="N", help="fix each input's open first dimension")
    add(
        "--input-shape",
        action="append",
        default=[],
        metavar="NAME=1,49,40",
        help="fix one input's shape, with ? for a dimension that stays open; repeatable",
    )
    add(
        "--signature",
        action="append",
        metavar="NAME",
        help="convert this signature; repeatable (default: all)",
    )
    add(
        "--recurrent",
        action="append",
        metavar="[LAYER=]FORM",
        help="auto (the default), fused, loop or unrolled, for all layers or for one; repeatable",
    )
    add("--feed", action="append", default=[], metavar="NODE", help="an input of a GraphDef")
    add("--fetch", action="append", default=[], metavar="NODE", help="an output of a GraphDef")
    add("--allow-custom-ops", action="store_true", help="keep ops that TFLite lacks as custom ops")
    add(
        "--allow-flex", action="store_true", help="use TensorFlow kernels through the Flex delegate"
    )
    add("--no-verify", action="store_true", help="do not compare the result with the model")
    add("--report", type=Path, metavar="OUT.json", help="also write the report, as JSON")


def run(arguments: argparse.Namespace) -> int:
    # Imported here so that --help and usage errors do not wait for numpy, rich and LiteRT.
    from prelite.cli import display
    from prelite.conversion import convert

    input_shapes = _input_shapes(arguments.input_shape)
    _check_targets([path for path in (arguments.output, arguments.report) if path])
    with display.progress(enabled=not arguments.verbose) as progress:
        result = convert(
            arguments.model,
            batch_size=arguments.batch_size,
            input_shapes=input_shapes,
            signatures=arguments.signature,
            recurrent=";".join(arguments.recurrent or ["auto"]),
            feeds=arguments.feed,
            fetches=arguments.fetch,
            allow_custom_ops=arguments.allow_custom_ops,
            allow_flex=arguments.allow_flex,
            verify=not arguments.no_verify,
            progress=progress,
        )
    if arguments.report:  # First, so that the old model stays if either write fails.
        write_file(arguments.report, result.report.to_json().encode())
    write_file(arguments.output, result.content)
    display.show_remarks(result.report, verbose=arguments.verbose)
    display.show_summary(result.report, arguments.output)
    return 0


def _input_shapes(flags: Sequence[str]) -> dict[str, Sequence[int | None]]:
    from prelite_passes.lowering.shape_flags import parse_input_shape

    shapes: dict[str, Sequence[int | None]] = {}
    for name, shape in map(parse_input_shape, flags):
        if name in shapes:
            raise UsageError(f"--input-shape names '{name}' twice")
        shapes[name] = shape
    return shapes


def _check_targets(targets: Sequence[Path]) -> None:
    """Fail now, rather than after the conversion."""
    files = [path for path in targets if not (path.is_char_device() or path.is_fifo())]
    if len({path.resolve() for path in files}) < len(files):
        raise UsageError("--output and --report name the same file")
    for path in files:
        if path.is_dir():
            raise PreliteError("cannot write: it is a folder", str(path), "name a file")
        with staging(path):
            pass
