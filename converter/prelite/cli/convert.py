"""Convert a model to a TFLite file, and check that it computes the same."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from prelite.cli import flags
from prelite.cli.targets import check_apart, check_writable
from prelite.common.files import write_files
from prelite.formats.recognition import is_tflite_file
from prelite_passes.errors import PreliteError

if TYPE_CHECKING:
    from prelite.api.inspect import Inspection
    from prelite.driver.report import Report

USAGE = "MODEL -o OUT.tflite [flags]"
EXAMPLES = {
    "A float file, with a fixed batch": "model.keras -o model.tflite --batch-size 1",
    "Weights in 8 bits, which needs no data": "saved_model -o model.tflite --quantize dynamic",
    "An int8 classifier for MediaPipe, calibrated on a folder of pictures": (
        "flowers.keras -o flowers.tflite --quantize int8 \\\n"
        "--calibration photos --mean 127.5 --std 127.5 --labels labels.txt"
    ),
    "A stream for a microcontroller, as C++": (
        "spotter.keras -o spotter.cc --batch-size 1 --runtime micro \\\n"
        "--streaming --quantize int8 --calibration clips.npz"
    ),
    "A file from another converter, for the GPU": "other.tflite -o gpu.tflite --runtime gpu",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.tflite",
        help="the file to write; OUT.cc, OUT.c or OUT.h gets a C array and its header",
    )
    flags.add(
        parser,
        *flags.MODEL,
        *flags.QUANTIZING,
        *flags.DATA,
        *("--signature", "--trust", "--recurrent", "--streaming", "--state"),
        *("--runtime", "--oldest-runtime", "--keep-composites"),
        *("--allow-flex", "--allow-custom-ops"),
        *("--quantize-io", "--io-type", "--no-optimize", "--strip"),
        *("--metadata", "--labels", "--vocabulary"),
        *("--tolerance", "--no-verify", "--report", "--html"),
    )


def run(arguments: argparse.Namespace) -> int:
    from prelite.workers.tensorflow import TENSORFLOW

    if not is_tflite_file(arguments.model):
        # Importing TensorFlow is most of a conversion's time, so our imports run while it starts.
        TENSORFLOW.start()
    # Imported here so that --help and usage errors do not wait for numpy, rich and LiteRT.
    from prelite.api.convert import convert
    from prelite.api.inspect import inspect_converted
    from prelite.cli import display
    from prelite.formats.tflite import c_source

    model_options = flags.model_options(arguments)
    header = c_source.companion(arguments.output) if c_source.is_c(arguments.output) else None
    targets = {"--output": arguments.output, "the header of --output": header}
    targets |= {"--report": arguments.report, "--html": arguments.html}
    data = arguments.calibration, arguments.inputs, arguments.labels, arguments.vocabulary
    check_apart([arguments.model, *data], targets.values())
    check_writable(targets)
    if header:
        c_source.check_header(header)
    with _reporting_failure(arguments), display.progress(enabled=not arguments.verbose) as progress:
        result = convert(
            arguments.model,
            **model_options,
            signatures=arguments.signature,
            recurrent=flags.recurrent(arguments),
            allow_custom_ops=arguments.allow_custom_ops,
            allow_flex=arguments.allow_flex,
            **flags.quantizing_options(arguments),
            **flags.data_options(arguments),
            metadata=arguments.metadata,
            labels=arguments.labels,
            vocabulary=arguments.vocabulary,
            quantize_io=arguments.quantize_io,
            io_type=arguments.io_type,
            tolerance=arguments.tolerance,
            runtime=arguments.runtime,
            oldest_runtime=arguments.oldest_runtime,
            keep_composites=arguments.keep_composites,
            trust=arguments.trust,
            streaming=arguments.streaming,
            state=arguments.state,
            optimize=not arguments.no_optimize,
            strip=arguments.strip,
            verify=not arguments.no_verify,
            progress=progress,
        )
        file = None
        if arguments.html:
            samples = {"inputs": arguments.inputs or arguments.calibration}
            data_options = flags.data_options(arguments) | samples
            file = inspect_converted(result.content, **data_options, progress=progress)
    files = {arguments.output: result.content}
    if header:
        streams = (each.stream for each in result.report.signatures.values())
        states = {key for stream in streams if stream for key in stream.states}
        files = c_source.c_files(arguments.output, result.content, result.report.micro, states)
    write_files(files | _reports(arguments, result.report, file))
    display.show_remarks(result.report, verbose=arguments.verbose)
    display.show_summary(result.report, arguments.output)
    return 0


@contextmanager
def _reporting_failure(arguments: argparse.Namespace) -> Iterator[None]:
    from prelite.cli import display

    try:
        yield
    except PreliteError as error:
        if error.report:
            display.show_remarks(error.report, verbose=arguments.verbose)
            write_files(_reports(arguments, error.report, None))
        raise


def _reports(
    arguments: argparse.Namespace, report: "Report", file: "Inspection | None"
) -> dict[Path, bytes]:
    files = {}
    if arguments.report:
        files[arguments.report] = report.to_json().encode()
    if arguments.html:
        from prelite.cli.page.render import render_page

        files[arguments.html] = render_page(arguments.model, report, file)
    return files
