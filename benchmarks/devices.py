"""`python -m benchmarks.devices`: each cell and Keras version, float and int8, on each runtime."""

import sys
import tempfile
from itertools import product
from pathlib import Path

from fixtures import devices, matrix
from prelite import PreliteError
from prelite_passes.targets import RUNTIMES

_ON_THE_CPU = [name for name, table in RUNTIMES.items() if not table.fallback]


def main() -> int:
    failures = 0
    for flavour, cell in product(matrix.FLAVOURS, devices.CELLS):
        with tempfile.TemporaryDirectory() as scratch:
            model = matrix.Model(flavour, cell)
            folder = model.save(Path(scratch) / "model")
            for quantize, runtime in product((None, "int8"), _ON_THE_CPU):
                try:
                    verdict = f"ok {devices.check(model, folder, runtime, quantize)[1]:.1e}"
                except (PreliteError, AssertionError) as error:
                    failures, verdict = failures + 1, f"FAILED {error}"
                print(flavour, cell, quantize or "float", runtime, verdict, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
