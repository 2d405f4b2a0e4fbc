"""Compare a TFLite file with its source model, output by output and call by call."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.cli import flags

if TYPE_CHECKING:
    from prelite.verification.result import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add(
        parser, *flags.MODEL, "--signature", "--tolerance", "--runtime", "--trust", "--inputs"
    )
    parser.add_argument("file", type=Path, metavar="FILE.tflite", help="the file to check")


def run(arguments: argparse.Namespace) -> int:
    from prelite.api.verify import verify
    from prelite.cli import display
    from prelite.verification.result import MismatchError

    try:
        with display.progress(enabled=not arguments.verbose) as progress:
            result = verify(
                arguments.model,
                arguments.file,
                **flags.model_options(arguments),
                signatures=arguments.signature,
                inputs=arguments.inputs,
                tolerance=arguments.tolerance,
                runtime=arguments.runtime,
                trust=arguments.trust,
                progress=progress,
            )
    except MismatchError as error:
        display.show_rows([*_details(error.verification)])
        raise
    display.show_rows([*_details(result), display.verdict(result)])
    return 0


def _details(result: "Verification") -> Iterator[tuple[str, str]]:
    from prelite.cli.display import error_and_limit

    numbers = Counter[str]()
    for call in result.calls:
        if call.signature not in numbers:
            yield "signature", call.signature
        numbers[call.signature] += 1
        for out in call.outputs:
            figure = "equal" if out.values else "not compared"
            if out.problem and not out.values:
                figure = out.problem
            elif out.limit or out.error:
                figure = error_and_limit(out)
            mark = "   MISMATCH" if out.problem else ""
            yield f"  call {numbers[call.signature]}", f"{out.output}   {figure}{mark}"
    for note in result.notes:
        yield "note", note
