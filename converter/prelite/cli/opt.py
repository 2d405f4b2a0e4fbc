"""`prelite-opt`: read a module, run passes on it, write it."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prelite.cli.common import plain, run_command
from prelite_passes.errors import UsageError
from prelite_passes.pipeline.base import Pass, nearest
from prelite_passes.registry import known_passes

_FORMATS = ("graphdef", "pbtxt")


class _AddPass(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, options: Any, flag: str | None = None) -> None:
        namespace.steps = [*namespace.steps, f"{self.const}{{{options}}}"]


def _help(step: type[Pass]) -> str:
    options = [f"{key}: {field.metadata.get('help', '')}." for key, field in step.options().items()]
    return " ".join([step.summary(), *options]).replace("%", "%%")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prelite-opt",
        usage="%(prog)s [INPUT|-] [-o OUT] [-p 'a,b{k=v}'] [--PASS[='k=v']]... [options]",
        description="Run graph passes on a model.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="a .pb or .pbtxt file, a SavedModel folder, or -")
    add("-o", dest="output", default="-", metavar="OUT", help="where to write (default: stdout)")
    add("-p", "--pass-pipeline", dest="steps", action="append", default=[], help="'a,b{k=v}'")
    add("--emit", choices=_FORMATS, help="the output's format")
    add("--from", dest="source_format", choices=_FORMATS, help="the input's format")
    add("--fetch", action="append", default=[], metavar="NODE", help="an output of the graph")
    add("--feed", action="append", default=[], metavar="NODE", help="an input of the graph")
    add("--verbose", action="store_true", help="show TensorFlow's log")
    passes = parser.add_argument_group("passes, each with options as --PASS='k=v k2=v2'")
    for name, each in known_passes().items():
        passes.add_argument(
            f"--{name}", action=_AddPass, nargs="?", const=name, metavar="K=V", help=_help(each)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.disable()  # The IR is many small objects that all live to the end.
    # A bare --PASS takes no value, or it would swallow the input's name.
    flags = {f"--{name}" for name in known_passes()}
    words = [
        f"{word}=" if word in flags else word for word in (sys.argv[1:] if argv is None else argv)
    ]
    arguments, unknown = _parser().parse_known_args(words)
    return run_command(lambda: _run(arguments, unknown), verbose=arguments.verbose)


def _run(arguments: argparse.Namespace, unknown: Sequence[str]) -> int:
    from prelite.formats import io
    from prelite.pipelines import Pipeline

    for word in unknown:
        name = word.lstrip("-").partition("=")[0]
        raise UsageError(f"unknown pass or flag '{word}'", hint=nearest(name, known_passes()))
    pipeline = Pipeline(each for text in arguments.steps for each in Pipeline.parse(text).passes)
    ends = {"feeds": arguments.feed, "fetches": arguments.fetch}
    if arguments.input == "-":
        source_format = arguments.source_format or "mlir"
        module = io.loads(sys.stdin.buffer.read(), source_format, "<stdin>", **ends)
    else:
        source_format = arguments.source_format or io.input_format(Path(arguments.input))
        module = io.load(arguments.input, format=source_format, **ends)
    output = Path(arguments.output)
    format = arguments.emit or io.format_by_extension(output) or source_format
    if arguments.output == "-" and format == io.SAVED_MODEL:
        raise UsageError("a SavedModel cannot go to stdout", hint="give -o FOLDER or --emit")
    for remark in pipeline.run(module).entries:
        print(plain(str(remark)), file=sys.stderr)
    if arguments.output != "-":
        io.save(module, output, format=format)
    else:
        sys.stdout.buffer.write(io.dumps(module, format))
    return 0
