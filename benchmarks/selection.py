"""select-implementation on a long chain of calls, against Grappler's selector."""

import gc
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measure import Figure, compare_processes, script
from fixtures import graphs
from prelite import Pipeline
from prelite.formats import io, schema
from prelite.formats.graphdef.attributes import write_values
from prelite_passes.ir import ShapeAttr

CALLS = 10_000


def measure(folder: Path, rounds: int) -> list[Figure]:
    source, ours, theirs = (folder / f"{name}.pb" for name in ("chain", "prelite", "grappler"))
    graph = graphs.chain_of_calls(CALLS)
    write_values({"shape": ShapeAttr((1,))}, graph.node[0].attr)  # Grappler needs one.
    source.write_bytes(graph.SerializeToString())
    opt = script("prelite-opt")
    peer = [sys.executable, "-m", "benchmarks.grappler", "implementation_selector"]
    figures = compare_processes(
        [opt, source, "--select-implementation", "-o", ours],
        [*peer, source, f"call{CALLS}", theirs],
        rounds,
        target=0.1,
    )
    for output in (ours, theirs):
        _check_selected(output.stem, output.read_bytes())
    return [*figures, _in_process(source.read_bytes(), rounds)]


def _in_process(content: bytes, rounds: int) -> Figure:
    from benchmarks import grappler

    def ours() -> bytes:
        module = io.loads(content, "graphdef", "chain.pb")
        Pipeline.parse("select-implementation").run(module)
        return io.dumps(module, "graphdef")

    def peer() -> bytes:
        return grappler.optimize("implementation_selector", content, f"call{CALLS}")

    times = {ours: [], peer: []}
    for _ in range(rounds + 1):
        for side, spent in times.items():
            gc.collect()  # Otherwise this run would pay for the garbage of the one before.
            start = time.process_time()
            output = side()
            spent.append(time.process_time() - start)
            _check_selected(side.__name__, output)
    medians = (statistics.median(spent[1:]) for spent in times.values())
    return Figure("time in process", "s", *medians, 1)


def _check_selected(side: str, output: bytes) -> None:
    nodes = schema.message("GraphDef").FromString(output).node
    selected = sum("f" in node.attr and node.attr["f"].func.name == "ScaleCpu" for node in nodes)
    if selected != CALLS:
        raise RuntimeError(f"{side} selected {selected} of {CALLS} calls")
