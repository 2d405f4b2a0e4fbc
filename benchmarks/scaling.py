"""Each pass and each format at 100,000 nodes, against itself at 10,000."""

import gc
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np

import prelite
from benchmarks import large_files, large_graphs, mlir
from benchmarks.measure import Cost, Figure, in_new_process
from prelite import Pipeline
from prelite.formats import io
from prelite.formats.sources import Loading, as_saved_model
from prelite_passes.ir import Module, walk
from prelite_passes.registry import BUILT_IN, built_in_passes
from prelite_passes.tflite.base import TflitePass

SIZES = (100_000, 10_000)
FORMATS = {"graphdef": "mixed.pb", "pbtxt": "mixed.pbtxt", "mlir": "a.mlir", "SavedModel": "source"}
PASSES = [name for name in BUILT_IN if name not in ("stream-recurrences", "hold-states")]
"""The passes to measure. The two left out refuse a model with no recurrent layer or no state."""
_ON_FRAMES = "functionalize-control-flow", "tensor-arrays-to-lists"
_ON_FILES = [name for name in PASSES if issubclass(built_in_passes()[name], TflitePass)]
_READ, _WRITE, _CONVERT = "reading .tflite", "writing .tflite", "convert --quantize int8"
_CONVERTED_SHARE = 0.03
"""The share of the nodes that a whole conversion gets.

It also runs the file many times, so it gets only 3,000 nodes and 300.
"""
_HEADLINES = (
    _ON_FRAMES[0],
    "lower-ops",
    "prepare-for-tflite",
    _READ,
    _WRITE,
    "quantize-activations",
)
_LOWERS = {
    "fold-branches": "StatelessIf",
    "optimize-functions": "PartitionedCall",
    "inline-functions": "PartitionedCall",
    "fuse-maps": "MapDataset",
    "fuse-filters": "FilterDataset",
    "simplify": "Identity",
    "functionalize-control-flow": "Merge",
    "tensor-arrays-to-lists": "TensorArrayV3",
    "lower-ops": "Softplus",
    "lower-tensor-lists": "TensorListStack",
    "prepare-for-tflite": "StatelessIf",
}
"""For each pass, an op of which it must leave fewer."""


def measure(folder: Path, rounds: int) -> list[Figure]:
    """Measure one round whatever `rounds` says, since it takes minutes."""
    folders = [folder / str(size) for size in SIZES]
    for each, size in zip(folders, SIZES, strict=True):
        in_new_process(_write, each, size)
    figures = []
    jobs = dict.fromkeys(FORMATS, _round_trip) | {_READ: _read_or_write, _WRITE: _read_or_write}
    jobs |= dict.fromkeys(PASSES, _transform) | dict.fromkeys(_ON_FILES, _transform_file)
    for name, job in (jobs | {_CONVERT: _convert}).items():
        large, small = (in_new_process(job, each, name) for each in folders)
        shown = name in _HEADLINES
        figures.append(
            Figure(f"{name}: time", "s", large.seconds, small.seconds, 12, headline=shown)
        )
        figures.append(
            Figure(f"{name}: memory", "MB", large.megabytes, small.megabytes, 12, headline=shown)
        )
    return figures


def _write(folder: Path, size: int) -> None:
    folder.mkdir()
    (folder / "mixed.pb").write_bytes((mixed := large_graphs.mixed(size)).SerializeToString())
    (folder / "mixed.pbtxt").write_text(str(mixed))
    (folder / "datasets.pb").write_bytes(large_graphs.datasets(size).SerializeToString())
    (folder / "frames.pb").write_bytes(large_graphs.frames(size).SerializeToString())
    (folder / "a.mlir").write_text(mlir.chain(size))
    as_saved_model(folder / "mixed.pb", folder, Loading(fetches=["y"]))
    (folder / "chain.tflite").write_bytes(large_files.residual_chain(size))
    (folder / "short.tflite").write_bytes(large_files.residual_chain(int(size * _CONVERTED_SHARE)))


def _round_trip(folder: Path, format: str) -> Cost:
    gc.disable()  # As in prelite-opt.
    source = folder / FORMATS[format]
    start = time.process_time()
    io.save(module := io.load(source), output := source.with_stem("out"))
    cost = _cost(start)
    # Reading text again would double the time, so that is only measured.
    if format == "pbtxt":
        same = output.read_text().count("node {") == len(module.graph.body.nodes)
    else:
        same = _ops(io.load(output)) == _ops(module)
    if not same:
        raise RuntimeError(f"{format} lost nodes")
    return cost


def _transform(folder: Path, name: str) -> Cost:
    gc.disable()
    source = folder / ("datasets.pb" if name.startswith("fuse-") else "mixed.pb")
    module = io.load(folder / "frames.pb" if name in _ON_FRAMES else source, fetches=["y"])
    if name == _ON_FRAMES[1]:
        Pipeline.parse(_ON_FRAMES[0]).run(module)
    pipeline, before = Pipeline.parse(name), _ops(module)
    start = time.process_time()
    pipeline.run(module)
    cost = _cost(start)
    after = _ops(module)
    if any(after[op] != before[op] for op in ("Sin", "RangeDataset")):
        raise RuntimeError(f"{name} lost nodes that the output needs")
    if (op := _LOWERS.get(name)) and after[op] >= before[op]:
        raise RuntimeError(f"{name} left every {op}")
    return cost


def _read_or_write(folder: Path, step: str) -> Cost:
    gc.disable()
    start = time.process_time()
    module = io.load(folder / "chain.tflite")
    if step == _READ:
        return _cost(start)
    start = time.process_time()
    io.save(module, folder / "out.tflite")
    cost = _cost(start)
    if _ops(io.load(folder / "out.tflite")) != _ops(module):
        raise RuntimeError("the file lost nodes")
    return cost


def _transform_file(folder: Path, name: str) -> Cost:
    gc.disable()
    module = io.load(folder / "chain.tflite")
    if name == "quantize-ports":
        Pipeline.parse("quantize-activations").run(module)
    pipeline, before = Pipeline.parse(name), _ops(module)
    start = time.process_time()
    pipeline.run(module)
    cost = _cost(start)
    layers = [n for f in module.functions for n in walk(f) if n.op == "tfl.fully_connected"]
    if len(layers) != before["tfl.fully_connected"]:
        raise RuntimeError(f"{name} lost nodes that the output needs")
    if name.startswith("quantize-") and not all(n.inputs[1].type.quantization for n in layers):
        raise RuntimeError(f"{name} left weights in float")
    return cost


def _convert(folder: Path, _: str) -> Cost:
    """Measure a conversion by wall time, because the workers calibrate and run the file."""
    samples = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    start = time.perf_counter()
    options = {"calibration": samples, "keep_float": "none", "verify": False}
    report = prelite.convert(folder / "short.tflite", quantize="int8", **options).report
    if report.quantization.float_ops:
        raise RuntimeError("the conversion left ops in float")
    return Cost(time.perf_counter() - start, _cost(0).megabytes)


def _ops(module: Module) -> Counter[str]:
    return Counter(node.op for function in module.all_functions() for node in walk(function))


def _cost(start: float) -> Cost:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Cost(time.process_time() - start, peak * 1024 / 1e6)
