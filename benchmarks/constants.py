"""The peak memory of reading and writing a GraphDef or a TFLite file that is nearly all weights."""

from pathlib import Path

import numpy as np

from benchmarks import large_files
from benchmarks.measure import Figure, in_new_process, run_process, script
from fixtures import graphs, small_files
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
        label = f"{label}: peak memory, to file size"
        figures.append(Figure(label, "MB", cost.megabytes, size, 3, headline=count > 1))
    return [*figures, _measure_tflite(folder / "in.tflite", folder / "out.tflite")]


def _measure_tflite(source: Path, output: Path) -> Figure:
    in_new_process(_write_tflite, source)
    cost = run_process([script("prelite-opt"), source, "-o", output])
    in_new_process(_check_tflite, source, output)
    label, size = ".tflite: peak memory, to file size", source.stat().st_size / 1e6
    return Figure(label, "MB", cost.megabytes, size, 2.5, headline=True)


def _write_tflite(path: Path) -> None:
    """Write a file with twenty-five dense layers of 16 MB each."""
    path.write_bytes(large_files.residual_chain(25 * large_files.OPS_IN_A_BLOCK, width=2000))


def _check_tflite(*paths: Path) -> None:
    before, after = (
        sorted(each.data.tobytes() for each in model.buffers if each.data is not None)
        for model in (small_files.parse(path.read_bytes()) for path in paths)
    )
    if not set(before) <= set(after):
        raise RuntimeError("a constant changed")


def _write(path: Path, count: int) -> None:
    graph = graphs.chain_of_calls(1)
    for number in range(count):
        graph.node.append(graphs.const(f"c{number}", np.arange(BYTES // 8 // count) + number))
    path.write_bytes(graph.SerializeToString())


def _check(*paths: Path) -> None:
    before, after = (schema.message("GraphDef").FromString(path.read_bytes()) for path in paths)
    if graphs.callee(after, "call1") != "ScaleCpu" or before.node[2:] != after.node[2:]:
        raise RuntimeError("the call did not change, or a constant did")
