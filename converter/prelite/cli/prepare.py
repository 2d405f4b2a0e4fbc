"""Rewrite a model as a SavedModel, for a TFLiteConverter script of your own."""

import argparse
from pathlib import Path

from prelite.cli import flags
from prelite.cli.targets import check_apart

USAGE = "MODEL -o DIR [flags]"
EXAMPLES = {
    "Write the folder to convert; `prelite finish` then repairs the converted file": (
        "model.keras -o prepared --batch-size 1"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write"
    )
    flags.add(parser, *flags.MODEL, "--recurrent", "--streaming", "--keep-composites", "--trust")


def run(arguments: argparse.Namespace) -> int:
    from prelite.api.prepare import prepare
    from prelite.cli import display

    check_apart([arguments.model], [arguments.output])
    with display.progress(enabled=not arguments.verbose) as progress:
        progress("preparing")
        result = prepare(
            arguments.model,
            arguments.output,
            **flags.model_options(arguments),
            recurrent=flags.recurrent(arguments),
            trust=arguments.trust,
            streaming=arguments.streaming,
            keep_composites=arguments.keep_composites,
        )
    display.show_remarks(result, verbose=arguments.verbose)
    rows = [*display.layer_rows(result.layers), ("wrote", str(result.folder))]
    if result.needs_finish:
        command = f"prelite finish IN.tflite -o OUT.tflite --source {result.folder}"
        rows.append(("next", f"convert it, then run: {command}"))
    display.show_rows(rows)
    return 0
