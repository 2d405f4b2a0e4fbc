"""The peak memory of changing one call in a GraphDef that is nearly all constants."""

from pathlib import Path

import numpy as np

from benchmarks.measure import Figure, in_new_process, run_process, script
from fixtures import graphs
from prelite.formats import schema

BYTES = 500_000_000
CASES = {"1 constant": 1, "500 constants": 500}


def measure(folder: Path, rounds: int) -> list[Figure]:
    source, output = folder / "in.pb", folder / "out.pb"
    figures = []
    for label, count in CASES.items():
        in_new_process(_write, source, count)
        cost = run_process([script("prelite-opt"), source, "--select-implementation", "-o", output])
        in_new_process(_check, source, output)
        size = source.stat().st_size / 1e6
        figures.append(Figure(f"{label}: peak memory, to file size", "MB", cost.megabytes, size, 3))
    return figures


def _write(path: Path, count: int) -> None:
    graph = graphs.chain_of_calls(1)
    for number in range(count):
        graph.node.append(graphs.const(f"c{number}", np.arange(BYTES // 8 // count) + number))
    path.write_bytes(graph.SerializeToString())


def _check(*paths: Path) -> None:
    before, after = (schema.message("GraphDef").FromString(path.read_bytes()) for path in paths)
    if graphs.callee(after, "call1") != "ScaleCpu" or before.node[2:] != after.node[2:]:
        raise RuntimeError("the call did not change, or a constant did")
