"""Compare a TFLite file with its source model, output by output and call by call."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.cli import flags

if TYPE_CHECKING:
    from prelite.verification.result import Verification

USAGE = "MODEL FILE.tflite [flags]"
EXAMPLES = {
    "Check a file from any converter, on generated inputs": "model.keras model.tflite",
    "Check a quantized file against the float one, on real samples": (
        "float.tflite int8.tflite --inputs data.npz"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("file", type=Path, metavar="FILE.tflite", help="the file to check")
    flags.add(
        parser,
        *flags.MODEL,
        *flags.DATA,
        *("--signature", "--trust", "--runtime", "--streaming", "--tolerance", "--json"),
    )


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
                **flags.data_options(arguments),
                tolerance=arguments.tolerance,
                runtime=arguments.runtime,
                trust=arguments.trust,
                streaming=arguments.streaming,
                progress=progress,
            )
    except MismatchError as error:
        _show(error.verification, as_text=not arguments.json)
        raise
    _show(result, as_text=not arguments.json)
    return 0


def _show(result: "Verification", *, as_text: bool) -> None:
    from prelite.cli import display
    from prelite.driver.report import as_json

    if as_text:
        verdict = [] if result.status == "failed" else [display.verdict(result)]
        display.show_rows([*_details(result), *verdict])
    else:
        print(as_json(result), end="")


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
