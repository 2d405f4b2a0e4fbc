"""Convert a model to a TFLite file, and check that it computes the same."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prelite.cli import flags
from prelite.cli.targets import check_apart
from prelite.common.files import real_path, staging, write_files
from prelite.formats.recognition import is_tflite_file
from prelite_passes.errors import PreliteError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add(parser, *flags.MODEL, "--signature", "--recurrent")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.tflite",
        help="the file to write; OUT.cc, OUT.c or OUT.h gets a C array and its header",
    )
    flags.add(parser, *flags.QUANTIZING)
    add("--quantize-io", action="store_true", help="make the inputs and outputs integers too")
    add(
        "--io-type",
        metavar="TYPE",
        help="float32, int8, uint8 or int16, for inputs and outputs; "
        "a float file takes uint8 inputs",
    )
    flags.add(
        parser,
        *flags.DATA,
        "--tolerance",
        "--runtime",
        "--trust",
        "--allow-custom-ops",
        "--allow-flex",
    )
    add("--metadata", action="store_true", help="write TFLite Model Metadata, as MediaPipe needs")
    add("--labels", type=Path, metavar="FILE", help="the classes' names, for the metadata")
    add("--vocabulary", type=Path, metavar="FILE", help="a text model's words, for the metadata")
    add("--oldest-runtime", metavar="2.14", help="use only ops and versions that this TFLite has")
    flags.add(parser, "--keep-composites", "--streaming")
    add(
        "--state",
        default="ports",
        metavar="ports|variables",
        help="who holds a stream's state: the caller (the default) or the file",
    )
    add(
        "--strip",
        action="store_true",
        help="drop tensor names and the converter's notes; signatures stay",
    )
    flags.add(parser, "--no-optimize", "--no-verify")
    add("--report", type=Path, metavar="OUT.json", help="also write the report, as JSON")


def run(arguments: argparse.Namespace) -> int:
    from prelite.workers.tensorflow import TENSORFLOW

    if not is_tflite_file(arguments.model):
        TENSORFLOW.start()  # Its import is most of a conversion's time, so ours run beside it.
    # Imported here so that --help and usage errors do not wait for numpy, rich and LiteRT.
    from prelite.api.convert import convert
    from prelite.cli import display
    from prelite.formats.tflite import c_source

    model_options = flags.model_options(arguments)
    header = c_source.is_c(arguments.output) and c_source.companion(arguments.output)
    targets = [path for path in (arguments.output, header, arguments.report) if path]
    data = arguments.calibration, arguments.inputs, arguments.labels, arguments.vocabulary
    check_apart([arguments.model, *data], targets)
    _check_targets(targets)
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
    files = {arguments.output: result.content}
    if header:
        streams = (each.stream for each in result.report.signatures.values())
        states = {key for stream in streams if stream for key in stream.states}
        files = c_source.c_files(arguments.output, result.content, result.report.micro, states)
    if arguments.report:
        files[arguments.report] = result.report.to_json().encode()
    write_files(files)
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
            if arguments.report:
                write_files({arguments.report: error.report.to_json().encode()})
        raise


def _check_targets(targets: Sequence[Path]) -> None:
    """Fail now, rather than after the conversion."""
    files = [path for path in targets if not (path.is_char_device() or path.is_fifo())]
    if len({real_path(path) for path in files}) < len(files):
        raise UsageError("--output and --report name the same file")
    for path in files:
        if path.is_dir():
            raise PreliteError("cannot write: it is a folder", str(path), "name a file")
        with staging(path):
            pass
