"""Show what a model or a TFLite file holds, and what blocks its conversion."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prelite.cli import flags
from prelite.cli.targets import check_apart, check_writable
from prelite.common.files import write_file

if TYPE_CHECKING:
    from prelite.api.inspect import FileContents, Inspection

USAGE = "MODEL [flags]"
EXAMPLES = {
    "List a model's inputs and outputs, and try to convert it": "saved_model",
    "Find a file's slowest layers": "model.tflite --profile",
    "See on one page what quantization does to each layer": (
        "model.keras --quantize int8 --calibration data.npz --html model.html"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add(
        parser,
        *flags.MODEL,
        *flags.QUANTIZING,
        *flags.DATA,
        *("--signature", "--trust", "--recurrent", "--streaming"),
        *("--runtime", "--allow-flex", "--allow-custom-ops", "--no-optimize", "--no-verify"),
        *("--profile", "--json", "--html"),
    )


def run(arguments: argparse.Namespace) -> int:
    from prelite.api.inspect import inspect
    from prelite.cli import display
    from prelite.cli.profile_table import profile_rows

    check_apart([arguments.model, arguments.calibration, arguments.inputs], [arguments.html])
    check_writable({"--html": arguments.html})
    with display.progress(enabled=not arguments.verbose) as progress:
        result = inspect(
            arguments.model,
            **flags.model_options(arguments),
            signatures=arguments.signature,
            recurrent=flags.recurrent(arguments),
            allow_custom_ops=arguments.allow_custom_ops,
            allow_flex=arguments.allow_flex,
            runtime=arguments.runtime,
            trust=arguments.trust,
            streaming=arguments.streaming,
            **flags.data_options(arguments),
            **flags.quantizing_options(arguments),
            optimize=not arguments.no_optimize,
            verify=not arguments.no_verify,
            profile=arguments.profile or bool(arguments.html),
            progress=progress,
        )
    if arguments.html:
        from prelite.cli.page.render import render_page

        is_source = bool(result.file) and not arguments.quantize
        page = render_page(arguments.model, result.report, result.profiled, is_source=is_source)
        write_file(arguments.html, page)
    if arguments.json:
        print(result.to_json(), end="")
    else:
        layers = display.layer_rows(result.layers)
        profile = list(profile_rows(result.profile or [], result.timed_calls))
        if result.profile is None and (arguments.profile or arguments.html):
            profile = [("profile", "there is no file to measure, as the model does not convert")]
        display.show_rows([*_contents(result), *layers, *_verdict(result), *profile])
    return 0


def _contents(result: "Inspection") -> Iterator[tuple[str, str]]:
    from prelite.cli.ports import tensor_text

    for name, signature in result.signatures.items():
        if signature.alias_of:
            yield "signature", f"{name}, the same as {signature.alias_of}"
            continue
        yield "signature", name
        for label, tensors in ("  input", signature.inputs), ("  output", signature.outputs):
            for key, tensor in tensors.items():
                yield label, f"{key}   {tensor_text(tensor)}"
    for interface, family in result.twins.items():
        members = ", ".join(f"{name} ({device})" for name, device in family.items())
        yield "twins", f"{interface}: {members}"
    for name in result.composites:
        yield "composite", name
    if result.file:
        yield from _file_contents(result.file)


def _file_contents(file: "FileContents") -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    for label, counts in ("ops", file.builtin_ops), ("custom ops", file.custom_ops):
        yield label, ", ".join(f"{count} {op}" for op, count in counts.items())
    constants = ", ".join(f"{decimal(n)} of {dtype}" for dtype, n in file.constant_bytes.items())
    yield "size", decimal(file.size) + (f"; its constants are {constants}" if constants else "")
    yield "quantized", file.quantization or ""
    yield "metadata", ", ".join(file.metadata)
    yield from (("", each) for each in file.port_descriptions)
    yield "packed", ", ".join(file.packed_files)
    yield "needs", f"TFLite {file.min_runtime_version} or later" if file.min_runtime_version else ""
    for runtime, objection in file.runtimes.items():
        yield "runtime", f"{runtime}: {objection or 'takes the whole file'}"


def _verdict(result: "Inspection") -> Iterator[tuple[str, str]]:
    for blocker in result.blockers:
        yield "blocked", ": ".join(filter(None, [blocker.where, blocker.message]))
        yield "hint", blocker.hint
    if not result.blockers:
        yield "converts", "nothing blocks conversion"
