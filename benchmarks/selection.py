"""select-implementation on a long chain of calls, against Grappler's selector."""

import sys
from pathlib import Path

from benchmarks.measure import Figure, compare_processes
from fixtures import graphs
from prelite import schema
from prelite.formats.graphdef.attributes import write_values
from prelite_passes.ir import ShapeAttr

CALLS = 10_000


def measure(folder: Path, rounds: int) -> list[Figure]:
    source, ours, theirs = (folder / f"{name}.pb" for name in ("chain", "prelite", "grappler"))
    graph = graphs.chain_of_calls(CALLS)
    write_values({"shape": ShapeAttr((1,))}, graph.node[0].attr)  # Grappler needs one.
    source.write_bytes(graph.SerializeToString())
    opt = Path(sys.executable).with_name("prelite-opt")
    peer = [sys.executable, "-m", "benchmarks.grappler", "implementation_selector"]
    figures = compare_processes(
        [opt, source, "--select-implementation", "-o", ours],
        [*peer, source, f"call{CALLS}", theirs],
        rounds,
    )
    for output in (ours, theirs):
        _check_selected(output)
    return figures


def _check_selected(output: Path) -> None:
    nodes = schema.message("GraphDef").FromString(output.read_bytes()).node
    selected = sum("f" in node.attr and node.attr["f"].func.name == "ScaleCpu" for node in nodes)
    if selected != CALLS:
        raise RuntimeError(f"{output.stem} selected {selected} of {CALLS} calls")
