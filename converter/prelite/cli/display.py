"""Progress and the report on a terminal. Names from a model are only ever printed as text."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from prelite.cli.common import plain
from prelite.report import Report
from prelite.tflite.verification import Verification
from prelite_passes.pipeline.remarks import Layer

_LABEL_WIDTH = 10


@contextmanager
def progress(*, enabled: bool) -> Iterator[Callable[[str], object]]:
    """A spinner with the current stage, which shows only on a terminal and leaves no trace."""
    console = Console(stderr=True, quiet=not (enabled and sys.stderr.isatty()))
    with console.status("starting") as status:
        yield status.update


def show_remarks(report: Report, *, verbose: bool) -> None:
    for remark in report.remarks:
        if verbose or remark.severity == "warning":
            print(plain(str(remark)), file=sys.stderr)


def show_summary(report: Report, output: Path) -> None:
    rows = [
        ("selected", _selection(report)),
        *((layer.name, _layer(layer)) for layer in report.layers),
        _verdict(report.verification),
        *(("note", note) for note in report.verification.notes),
        ("wrote", f"{output}   {decimal(report.size, precision=0)}, {_ops(report)}"),
    ]
    width = max(_LABEL_WIDTH, *(len(plain(label)) for label, _ in rows))
    console = Console(soft_wrap=True)

    def printable(text: str) -> str:
        return plain(text).encode(console.encoding, "replace").decode(console.encoding)

    for label, text in rows:
        if text:
            heading = printable(label).ljust(width)
            console.print(Text.assemble((heading, "bold"), " ", printable(text)))


def _selection(report: Report) -> str:
    parts = []
    if calls := report.counts.get("calls selected"):
        parts.append(f"{_count(calls, 'call')} → CPU")
    if functions := report.counts.get("functions dropped"):
        parts.append(f"{_count(functions, 'unused function')} dropped")
    return ", ".join(parts)


def _layer(layer: Layer) -> str:
    sizes = (layer.units, "unit"), (layer.steps, "step")
    size = " \N{MULTIPLICATION SIGN} ".join(_count(n, noun) for n, noun in sizes if n)
    return f"{layer.form:<{_LABEL_WIDTH}} {layer.reason or size}".rstrip()


def _verdict(verification: Verification) -> tuple[str, str]:
    if verification.status == "skipped":
        return "unverified", "the file was not compared with the model"
    worst = verification.worst
    figures = f"largest error {worst.error:.1e} (limit {worst.limit:.0e})" if worst else "all equal"
    extent = "in part: " if verification.status == "partial" else ""
    return "verified", f"{extent}{_count(len(verification.calls), 'call')}, {figures}"


def _ops(report: Report) -> str:
    kinds = ("Flex", report.flex_ops), ("custom", report.custom_ops)
    needs = [f"{kind} ops {', '.join(ops)}" for kind, ops in kinds if ops]
    return f"needs {' and '.join(needs)}" if needs else "builtin ops only"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
