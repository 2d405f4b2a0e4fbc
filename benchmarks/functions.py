"""optimize-functions on many calls of one function, against Grappler's function optimizer."""

import sys
from itertools import pairwise
from pathlib import Path

from benchmarks.measure import Figure, compare_processes
from fixtures import graphs
from prelite.formats import schema
from prelite_passes.ir import ShapeAttr
from prelite_passes.ir.types import FLOAT32

CALLS = 10_000


def measure(folder: Path, rounds: int) -> list[Figure]:
    source, large, ours, theirs = (folder / f"{name}.pb" for name in ("a", "b", "ours", "theirs"))
    source.write_bytes(chain(CALLS))
    large.write_bytes(chain(10 * CALLS))
    opt = [Path(sys.executable).with_name("prelite-opt"), "--optimize-functions", "-o", ours]
    peer = [sys.executable, "-m", "benchmarks.grappler", "function_optimization"]
    figures = compare_processes([*opt, source], [*peer, source, f"call{CALLS}", theirs], rounds, 1)
    for output in (ours, theirs):
        nodes = schema.message("GraphDef").FromString(output.read_bytes()).node
        if sum(node.op == "Sin" for node in nodes) != 10 * CALLS:
            raise RuntimeError(f"not every call is inlined in {output.name}")
    scaling = compare_processes([*opt, large], [*opt, source], rounds=1)
    return [
        *figures,
        *(Figure(f"10 times the calls: {f.label}", f.unit, f.ours, f.peer, 12) for f in scaling),
    ]


def chain(calls: int) -> bytes:
    inputs = ["x", *(f"sin{number}:y:0" for number in range(9))]
    body = [graphs.node(f"sin{i}", "Sin", each, T=FLOAT32) for i, each in enumerate(inputs)]
    names = ["x", *(f"call{number}" for number in range(1, calls + 1))]
    nodes = [graphs.node("x", "Placeholder", dtype=FLOAT32, shape=ShapeAttr((1,)))]
    nodes += [graphs.call(b, "Sines", a, device=graphs.CPU) for a, b in pairwise(names)]
    return graphs.graph(
        nodes, [graphs.function("Sines", body, {"y": "sin9:y:0"})]
    ).SerializeToString()
