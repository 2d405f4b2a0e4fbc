"""`python -m benchmarks.matrix [NAME...]`: every recurrent model, beside the stock converter."""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import prelite

_STOCK_SECONDS = 120


@dataclass(frozen=True)
class Outcome:
    right: bool = False
    fused: int = 0
    fault: str = ""
    partial: bool = False


@dataclass(frozen=True)
class Cell:
    flavour: str
    case: str
    flags: str
    fusable: int
    ours: Outcome
    stock: Outcome | None

    def __str__(self) -> str:
        verdict = "partial" if self.ours.partial else "ok"
        return f"{self.flavour}/{self.case}, {self.flags}: {self.ours.fault or verdict}"


class Stock:
    """The stock converter, and the files that it writes, in a process that is free to crash."""

    def __init__(self) -> None:
        self._process = None

    def judge(self, folder: Path, calls: list) -> Outcome:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve_stock, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((folder, calls))
            if self._connection.poll(_STOCK_SECONDS):
                return Outcome(*self._connection.recv())
        except (EOFError, OSError):
            pass
        self._process.kill()
        self._process.join()
        self._process = None
        return Outcome(fault="crashed or hung")


def _serve_stock(connection: Connection) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    import tensorflow as tf

    from fixtures import matrix, oracle

    while True:
        folder, calls = connection.recv()
        try:
            # Keras 3 exports one function under two names; one is enough.
            content = tf.lite.TFLiteConverter.from_saved_model(
                str(folder), signature_keys=["serving_default"]
            ).convert()
            matrix.assert_right(content, calls)
            connection.send((True, oracle.ops(content)[matrix.FUSED], ""))
        except Exception as error:
            connection.send((False, 0, _describe(error)))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _cells(flavour: str, name: str, scratch: Path, stock: Stock | None) -> Iterator[Cell]:
    from fixtures import matrix, oracle

    model = matrix.Model(flavour, name)
    folder = model.save(scratch / "open")
    for batch_size in matrix.BATCH_SIZES:
        calls = model.calls(batch_size)
        right, fused, fault, partial = False, 0, "", False
        try:
            result = prelite.convert(folder, batch_size=batch_size)
            content, partial = result.content, result.report.verification.status != "passed"
            matrix.assert_right(content, calls)
            right, fused = True, oracle.ops(content)[matrix.FUSED]
            if batch_size:
                matrix.assert_fused(content, model.case)
        except Exception as error:
            fault = _describe(error)
        peer = None
        if stock:
            theirs = model.save(scratch / "fixed", batch_size) if batch_size else folder
            peer = stock.judge(theirs, calls)
        flags = f"--batch-size {batch_size}" if batch_size else "no flags"
        fusable = model.case.fused if batch_size else 0
        yield Cell(flavour, name, flags, fusable, Outcome(right, fused, fault, partial), peer)


def table(cells: list[Cell]) -> str:
    """Return the results as a Markdown table. Fused ops count only in files that are right."""
    rows = defaultdict(Counter)
    for cell in cells:
        row = rows[cell.flavour, cell.flags]
        row.update({"models": 1, "fusable LSTMs": cell.fusable})
        for side, outcome in (("prelite", cell.ours), ("stock", cell.stock)):
            if outcome:
                row.update({f"{side} right": int(outcome.right), f"{side} fused": outcome.fused})
    columns = ["models", "prelite right", "stock right"]
    columns += ["fusable LSTMs", "prelite fused", "stock fused"]
    columns = [column for column in columns if any(column in row for row in rows.values())]
    lines = [["export", "flags", *columns], ["---", "---", *["---:"] * len(columns)]]
    lines += [[*key, *(str(row[column]) for column in columns)] for key, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix")
    parser.add_argument("names", nargs="*", metavar="NAME", help="a part of FLAVOUR/CASE")
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock converter")
    arguments = parser.parse_args()
    # TensorFlow reads these as it loads, which is why it is imported late.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", TF_ENABLE_ONEDNN_OPTS="0")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    from fixtures import matrix

    names = arguments.names or [""]
    chosen = [each for each in matrix.models() if any(name in "/".join(each) for name in names)]
    if not chosen:
        parser.error(f"no model matches; the cases are {', '.join(matrix.CASES)}")
    stock, cells = None if arguments.no_stock else Stock(), []
    for flavour, name in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            for cell in _cells(flavour, name, Path(scratch), stock):
                cells.append(cell)
                peer = f" (stock: {cell.stock.fault[:100] or 'ok'})" if cell.stock else ""
                print(f"{cell}{peer}", file=sys.stderr, flush=True)
    failures = [cell for cell in cells if cell.ours.fault]
    print(f"{table(cells)}\n\n{len(cells) - len(failures)} of {len(cells)} cells passed.")
    print(f"{sum(cell.ours.partial for cell in cells)} were verified only in part.")
    for cell in failures:
        print(f"- {cell}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
