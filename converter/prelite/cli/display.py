"""Progress and the report on a terminal. Names from a model are only ever printed as text."""

import math
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from prelite.api.prepare import Preparation
from prelite.cli.common import plain
from prelite.driver.report import Deployment, Report
from prelite.verification.comparison import Comparison, rounded_up
from prelite.verification.result import Verification
from prelite_passes.errors import first_few
from prelite_passes.pipeline.remarks import Layer
from prelite_passes.targets.interpreter import INTERPRETER

_MOST_STATES_NAMED = 12
_LABEL_WIDTH = 10


@contextmanager
def progress(*, enabled: bool) -> Iterator[Callable[[str], object]]:
    """A spinner with the current stage, which shows only on a terminal and leaves no trace."""
    console = Console(stderr=True, quiet=not (enabled and sys.stderr.isatty()))
    with console.status("starting") as status:
        yield status.update


def show_remarks(report: Report | Preparation, *, verbose: bool) -> None:
    for remark in report.remarks:
        if verbose or remark.severity == "warning":
            print(plain(str(remark)), file=sys.stderr)


def show_summary(report: Report, output: Path) -> None:
    rows = [
        ("selected", _selection(report)),
        *layer_rows(report.layers),
        *_timings(report),
        ("states", _states(report)),
        *_stream_rows(report),
        ("optimized", _rewrites(report)),
        *_deployment(report),
        verdict(report.verification),
        *(("note", note) for note in (*report.verification.notes, *report.advice)),
        ("wrote", f"{output}   {decimal(report.size or 0, precision=0)}, {_ops(report)}"),
    ]
    show_rows(rows)


def layer_rows(layers: Sequence[Layer]) -> list[tuple[str, str]]:
    return [(layer.name, _layer(layer)) for layer in layers]


def show_rows(rows: Sequence[tuple[str, str]]) -> None:
    width = max([_LABEL_WIDTH, *(len(plain(label)) for label, _ in rows)])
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
        parts.append(f"{count(calls, 'call')} → CPU")
    if kept := report.counts.get("composites kept"):
        parts.append(f"{count(kept, 'composite')} kept")
    if functions := report.counts.get("functions dropped"):
        parts.append(f"{count(functions, 'unused function')} dropped")
    return ", ".join(parts)


def _rewrites(report: Report) -> str:
    return ", ".join(f"{name.replace('_', ' ')} ({n})" for name, n in report.rewrites.items())


def _timings(report: Report) -> Iterator[tuple[str, str]]:
    for layer, timings in groupby(report.timings, lambda timing: timing.layer):
        yield (
            "timed",
            f"{layer}: " + ", ".join(f"{t.form} {t.microseconds:.0f} us" for t in timings),
        )
    yield "to repeat", shlex.join(report.reproduce)


def _states(report: Report) -> str:
    streams = filter(None, (signature.stream for signature in report.signatures.values()))
    keys = list(dict.fromkeys(key for stream in streams for key in stream.states))
    names = first_few(keys, _MOST_STATES_NAMED)
    return names and f"{names}: start with zeros, then give each output to the input of its name"


def _stream_rows(report: Report) -> list[tuple[str, str]]:
    rows = []
    for signature in report.signatures.values():
        if not (stream := signature.stream):
            continue
        whole = [k for k in signature.inputs if k not in (*stream.input_axes, *stream.states)]
        if whole and stream.has_attention:
            rows.append(("whole", f"{', '.join(whole)}: not streamed, so give it in each call"))
        if stream.step_multiple > 1:
            rows.append(("chunks", f"a multiple of {stream.step_multiple} steps"))
        for key, steps in stream.warm_up.items():
            late = f", and answers {count(stream.delay[key], 'step')} late" * bool(
                stream.delay[key]
            )
            rows += [("warm-up", f"{key} starts after {count(steps, 'step')}{late}")] * bool(steps)
        if stream.slides:
            rows.append(("warm-up", "the answers are right once a whole window has been given"))
        if stream.capacity:
            rows.append(("capacity", f"at most {count(stream.capacity, 'step')}"))
        rows += [
            ("mask", f"{key} is dropped, as if it were all ones") for key in stream.dropped_masks
        ]
        if stream.differs_at_padding:
            rows.append(("mask", "the outputs for padded steps are not the model's"))
    return list(dict.fromkeys(rows))


def _layer(layer: Layer) -> str:
    sizes = (layer.units, "unit"), (layer.steps, "step")
    size = " \N{MULTIPLICATION SIGN} ".join(count(n, noun) for n, noun in sizes if n)
    others = f"; one loop with {', '.join(layer.shared_with)}" if layer.shared_with else ""
    return f"{layer.form:<{_LABEL_WIDTH}} {layer.reason or size}{others}".rstrip()


def _deployment(report: Report) -> Iterator[tuple[str, str]]:
    if quantization := report.quantization:
        left = ", ".join(f"{n} {op}" for op, n in quantization.float_ops.items())
        share = quantization.weight_share
        weights = "" if share is None else f", {math.floor(1000 * share) / 10:g}% of the weights"
        yield (
            "quantized",
            quantization.mode + weights + (f"; left in float: {left}" if left else ""),
        )
        spared = " (8 bits)" if quantization.mode == "int4" else " (spared)"
        worst = (f"{e.name} {e.share:.0%}{spared * e.is_float}" for e in quantization.layers[:3])
        yield "error from", ", ".join(worst)
        yield "helped by", ", ".join(quantization.remedies)
        for ports in quantization.ports.values():
            for name, (scale, zero) in ports.items():
                yield name, f"scale {scale:.9g}, zero point {zero}"
    if report.micro:
        yield "runtime", f"micro, with an arena of {report.micro.arena_size:,} bytes"
        yield "register", ", ".join(report.micro.ops)
    elif report.runtime != INTERPRETER.name:
        yield "runtime", report.runtime
    if report.deployment and not report.micro:
        yield "needs", _needs(report.deployment)
        yield "runs on", _runtimes(report.deployment)


def _runtimes(deployment: Deployment) -> str:
    """Describe which runtimes take the file.

    The reasons why one does not are long, so only the report and `inspect` give them.
    """
    found = deployment.runtimes
    parts = [", ".join(name for name, objection in found.items() if objection is None)]
    for name, objection in found.items():
        if objection:
            flags = deployment.helpful_flags.get(name)
            parts.append(f"for {name}, try {flags}" if flags else f"not wholly on {name}")
    return "; ".join(filter(None, parts))


def _needs(deployment: Deployment) -> str:
    version, left = deployment.min_runtime_version, deployment.outside_xnnpack
    parts = [f"TFLite {version} or later"] if version else []
    if left is not None:
        parts.append(f"XNNPACK takes all{' but ' * bool(left)}{', '.join(left)}")
    return "; ".join(parts)


def verdict(verification: Verification) -> tuple[str, str]:
    if verification.status == "skipped":
        return "unverified", "the file was not compared with the model"
    worst, calls = verification.worst, count(len(verification.calls), "call")
    if verification.status == "partial":
        return "partial", f"nothing differed in {calls}, but a wrong file might have passed too"
    return "verified", f"{calls}, {f'largest {error_and_limit(worst)}' if worst else 'all equal'}"


def error_and_limit(comparison: Comparison) -> str:
    return f"error {comparison.error:.1e} (limit {float(rounded_up(comparison.limit)):.1e})"


def _ops(report: Report) -> str:
    kinds = ("Flex", report.flex_ops), ("custom", report.custom_ops)
    needs = [f"{kind} ops {', '.join(ops)}" for kind, ops in kinds if ops]
    return f"needs {' and '.join(needs)}" if needs else "builtin ops only"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
