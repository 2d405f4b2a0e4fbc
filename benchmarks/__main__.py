"""`python -m benchmarks [NAME...]`"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import (
    constants,
    conversion,
    denoiser,
    exactness,
    forms,
    full_size,
    functions,
    jax_backend,
    memory,
    mlir,
    ops,
    quantization,
    scaling,
    selection,
    speed,
    startup,
    streams,
    tf_data,
    tokens,
    verifier,
)
from benchmarks.measure import Figure, in_new_process
from benchmarks.record import cells, record

BENCHMARKS: dict[str, Callable[[Path, int], list[Figure]]] = {
    "speed": speed.measure,
    "forms": forms.measure,
    "loops": forms.measure_scaling,
    "denoiser": denoiser.measure,
    "streams": streams.measure,
    "tokens": tokens.measure,
    "jax": jax_backend.measure,
    "select-implementation": selection.measure,
    "scaling": scaling.measure,
    "constants": constants.measure,
    "start-up": startup.measure,
    "convert": conversion.measure,
    "memory": memory.measure,
    "ops": ops.measure,
    "exactness": exactness.measure,
    "verifier": verifier.measure,
    "verifier-calls": verifier.measure_calls,
    "verifier-quantized": verifier.measure_quantized,
    "mlir-text": mlir.measure,
    "quantization": quantization.measure,
    "full-size": full_size.measure,
    "tf-data": tf_data.measure,
    "optimize-functions": functions.measure,
}
"""Each benchmark's function, which takes a scratch folder and the number of rounds."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"unknown benchmark '{unknown[0]}'; choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    table = Table("benchmark", "figure", "prelite", "peer", "ratio", "target", box=None)
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            figures = in_new_process(BENCHMARKS[name], Path(folder), arguments.rounds)
        if figures:  # A skipped benchmark keeps the figures that it has.
            record(name, figures, order=BENCHMARKS)
        for figure in figures:
            table.add_row(name, *cells(figure))
    Console().print(table)


if __name__ == "__main__":
    main()
