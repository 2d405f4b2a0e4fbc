"""Repair a TFLite file that your own script converted from the output of prepare."""

import argparse
import sys
from pathlib import Path

from prelite.cli.targets import check_apart
from prelite.common.files import write_file
from prelite.formats.c_names import refuse_c_name

USAGE = "IN.tflite -o OUT.tflite [--source DIR]"
EXAMPLES = {
    "After your script has converted the folder `prepared` to raw.tflite": (
        "raw.tflite -o model.tflite --source prepared"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="IN.tflite", help="what the converter wrote")
    add("-o", "--output", type=Path, required=True, metavar="OUT.tflite", help="the file to write")
    add("--source", type=Path, metavar="DIR", help="the folder that `prelite prepare` wrote")


def run(arguments: argparse.Namespace) -> int:
    from prelite.api.finish import finish
    from prelite.cli import display

    refuse_c_name(arguments.output)
    check_apart([arguments.file, arguments.source], [arguments.output])
    result = finish(arguments.file, source=arguments.source)
    write_file(arguments.output, result.content)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    finished = display.count(result.fused_lstms, "fused LSTM")
    display.show_rows([("finished", finished), ("wrote", str(arguments.output))])
    return 0
