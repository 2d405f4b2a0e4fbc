"""The command line, in the spellings that mlir-opt takes."""

import argparse
import re
from collections.abc import Iterable, Iterator
from functools import cache

from prelite.cli.examples import examples_text
from prelite.cli.version import add_version

_FORMATS = ("graphdef", "pbtxt", "mlir", "tflite")
_FLAG = re.compile(r"--?(?P<name>[A-Za-z][\w.-]*)(?:=(?P<value>.*))?", re.DOTALL)
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_EXAMPLES = {
    "Keep each function's implementation for the CPU, and drop the others": (
        "saved_model -o cpu_model --select-implementation=device=CPU --trim-library"
    ),
    "Run a pipeline, in mlir-opt's syntax": (
        "model.mlir -p 'inline-functions,pin-shapes{batch-size=1},simplify'"
    ),
    "Print a .tflite file as MLIR, without its weights": (
        "model.tflite --emit mlir --mlir-elide-elementsattrs-if-larger=8"
    ),
}


def parse_arguments(words: Iterable[str]) -> argparse.Namespace:
    return _parser().parse_args(list(_respelled(words)))


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        from prelite.cli.opt.listing import pass_listing

        examples = examples_text(self.prog, _EXAMPLES)
        return f"{super().format_help()}\n{pass_listing()}\n\n{examples}\n"


def nearest_flag(name: str) -> str:
    """Return a hint that names the flag which `name` resembles, if there is one."""
    from prelite_passes.pipeline.base import nearest

    return nearest(f"--{name}", _parser()._option_string_actions, cutoff=0.8)


def _respelled(words: Iterable[str]) -> Iterator[str]:
    """Translate LLVM's spellings for argparse. Any unknown flag becomes a step of the pipeline."""
    parser, rest = _parser(), iter(words)
    for word in rest:
        if word == "--":
            yield from (word, *rest)
        elif not (match := _FLAG.fullmatch(word)):
            yield word
        else:
            name, value = match["name"], match["value"]
            flag = f"-{name}" if len(name) == 1 else f"--{name}"
            if action := parser._option_string_actions.get(flag):
                if action.nargs != 0:
                    value = next(rest, None) if value is None else value
                    yield from [flag] if value is None else [flag, value]
                elif (wanted := _TRUTH.get((value or "true").lower())) is None:
                    parser.error(f"{flag} takes true or false, not {value!r}")
                elif wanted:
                    yield flag
            # These cannot be passes, so TensorFlow need not be asked.
            elif name.startswith("mlir-") or len(name) == 1:
                parser.error(f"unknown flag {flag}; {nearest_flag(name) or 'see --help'}")
            else:
                yield f"--pass-pipeline={name}{{{value}}}" if value else f"--pass-pipeline={name}"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of elements")
    return int(text)


def _names(text: str) -> list[str]:
    return text.split(",")


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="prelite-opt",
        usage="%(prog)s [INPUT|-] [-o OUT] [-p 'a,b{k=v}'] [--PASS[='k=v']]... [options]",
        description="Run graph passes on a model. A flag may have one dash or two.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument

    def switch(flag: str, help: str) -> None:
        add(flag, action="store_true", help=help)

    add(
        "input",
        nargs="?",
        default="-",
        help="a .pb, .pbtxt, .mlir or .tflite file, a SavedModel, or -",
    )
    add("-o", dest="output", default="-", metavar="OUT", help="where to write (default: stdout)")
    switch("--verbose", "show TensorFlow's log")
    add_version(parser)

    add = parser.add_argument_group("choosing passes").add_argument
    add(
        "-p",
        "--pass-pipeline",
        dest="steps",
        action="append",
        default=[],
        metavar="'a,b{k=v}'",
        help="run these passes; each pass below is also a flag, and all run in the order given",
    )
    switch("--list-passes", "list the passes with their options, and exit")

    add = parser.add_argument_group("reading and writing").add_argument
    add("--from", dest="source_format", choices=_FORMATS, help="the input's format")
    add("--emit", choices=_FORMATS, help="the output's format")
    add("--feed", action="append", default=[], metavar="NODE", help="an input of the graph")
    add("--fetch", action="append", default=[], metavar="NODE", help="an output of the graph")
    switch("--allow-unregistered-dialect", "accept ops of dialects that tf-opt does not have")

    add = parser.add_argument_group("printing MLIR").add_argument
    switch("--mlir-print-op-generic", "print every op in the generic form")
    switch("--mlir-print-debuginfo", "print locations")
    add(
        "--mlir-elide-elementsattrs-if-larger",
        type=_count,
        metavar="N",
        help="leave out the values of constants with more than N elements",
    )

    add = parser.add_argument_group("testing").add_argument
    switch("--split-input-file", "treat the parts between '// -----' lines as separate inputs")
    switch("--verify-diagnostics", "check errors and remarks against expected-* comments")

    add = parser.add_argument_group("watching the passes, on stderr").add_argument
    for when in ("before", "after"):
        switch(f"--mlir-print-ir-{when}-all", f"print the module {when} each pass")
        add(
            f"--mlir-print-ir-{when}",
            action="extend",
            type=_names,
            default=[],
            metavar="PASS,...",
            help=f"print it {when} these passes",
        )
    switch("--mlir-print-ir-after-change", "print it after a pass only if it changed")
    switch("--mlir-print-ir-after-failure", "print it after a pass only if the pass failed")
    switch("--mlir-timing", "report the time of each pass")
    switch("--mlir-pass-statistics", "report what each pass did")
    switch("--dump-pass-pipeline", "print the pipeline before it runs")

    add = parser.add_argument_group("reproducing a failure").add_argument
    add(
        "--mlir-pass-pipeline-crash-reproducer",
        dest="reproducer",
        metavar="FILE",
        help="if a pass fails or TensorFlow crashes, save the input and the pipeline here",
    )
    switch("--run-reproducer", "run the pipeline that the input, a reproducer, holds")
    # These flags change nothing. They are accepted for scripts that were written for mlir-opt.
    for flag in ("--mlir-disable-threading", "--mlir-print-ir-module-scope", "--verify-each"):
        switch(flag, argparse.SUPPRESS)
    return parser
