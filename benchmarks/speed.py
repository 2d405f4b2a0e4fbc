"""How fast the files of ten full-size networks run, against stock's and ONNX Runtime's."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks import networks, stock
from benchmarks.measure import Figure, in_new_process

MODES = None, "dynamic", "int8"
_Run = Callable[[], object]


def measure(folder: Path, rounds: int) -> list[Figure]:
    """Time every network. A model or a peer's file that is in the folder already is reused."""
    return figures({name: times_of(name, folder, rounds) for name in networks.NETWORKS})


def figures(times: dict[str, dict[str, float]]) -> list[Figure]:
    rows, against_float, against_onnx = [], [], []
    for name, own in times.items():
        for mode in (each or "float" for each in MODES):
            rates = 1 / own[f"prelite {mode}"], 1 / own[f"stock {mode}"]
            rows.append(Figure(f"{name}, {mode}", "calls/s", *rates, 0.9, at_least=True))
            if mode != "float":
                pair = 1e3 * own[f"prelite {mode}"], 1e3 * own["prelite float"]
                against_float.append(Figure(f"{name}, {mode} against float", "ms", *pair, 1.1))
        rates = 1 / own["prelite float"], 1 / own["onnx"]
        against_onnx.append(Figure(f"{name}, float against ONNX Runtime", "calls/s", *rates))
    return [
        _mean(f"geometric mean of {len(rows)} files", rows, 1.5),
        _worst(rows),
        _worst(against_float),
        _mean("geometric mean in float, against ONNX Runtime", against_onnx, 1),
        *rows,
        *against_float,
        *against_onnx,
    ]


def _mean(label: str, rows: list[Figure], target: float) -> Figure:
    sides = (statistics.geometric_mean(getattr(r, side) for r in rows) for side in ("ours", "peer"))
    return Figure(label, "calls/s", *sides, target, at_least=True, headline=True)


def _worst(rows: list[Figure]) -> Figure:
    worst = max(rows, key=lambda each: each.shortfall)
    return replace(worst, label=f"the worst: {worst.label}", headline=True)


def peers_of(name: str, folder: Path) -> dict[str, Path]:
    if not (model := folder / name).exists():
        in_new_process(networks.export, name, folder)
    files = {f"stock {mode or 'float'}": folder / f"{name}.{mode}.tflite" for mode in MODES}
    for mode, path in zip(MODES, files.values(), strict=True):
        if not path.exists():
            path.write_bytes(in_new_process(stock.in_mode, model, mode, networks.samples(name)))
    if not (graph := folder / f"{name}.onnx").exists():
        in_new_process(_write_onnx, model, graph)
    return files | {"onnx": graph}


def times_of(name: str, folder: Path, rounds: int) -> dict[str, float]:
    """Return each file's least processor time for a call, in seconds.

    The files take turns, on one thread.
    """
    rows = networks.samples(name)
    runs = {label: _runner(path, rows[:1]) for label, path in peers_of(name, folder).items()}
    for mode in MODES:
        result = prelite.convert(folder / name, quantize=mode, calibration=rows)
        assert result.report.verification.status in ("passed", "partial")
        (path := folder / f"{name}.{mode}.prelite.tflite").write_bytes(result.content)
        runs[f"prelite {mode or 'float'}"] = _runner(path, rows[:1])
    times = {label: [] for label in runs}
    for _ in range(rounds):
        for label, run in runs.items():
            run()  # This brings the weights back into the cache.
            start = time.thread_time()
            run()
            times[label].append(time.thread_time() - start)
    return {label: min(each) for label, each in times.items()}


def _runner(path: Path, x: np.ndarray) -> _Run:
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, {session.get_inputs()[0].name: x})
    call = Interpreter(model_path=str(path), num_threads=1).get_signature_runner("serving_default")
    return lambda: call(x=x)


def _write_onnx(model: Path, target: Path) -> None:
    import tensorflow as tf
    import tf2onnx
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    from tf2onnx.handler import tf_op

    @tf_op("Erfc")
    class Erfc:
        """A handler for Erfc, which tf2onnx lacks. It writes 1 + erf(-x)."""

        @classmethod
        def version_1(cls, graph, node, **_):
            negated = graph.make_node("Neg", node.input)
            one = graph.make_const(f"{node.name}/one", np.array(1, np.float32))
            node.type = "Add"
            graph.replace_inputs(
                node, [graph.make_node("Erf", negated.output).output[0], *one.output]
            )

    loaded = tf.saved_model.load(str(model))
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
    ports = [frozen.inputs[0].name], [frozen.outputs[0].name]
    graph = frozen.graph.as_graph_def()
    for each in *graph.node, *graph.library.function:  # Keras marks grouped convolutions so.
        for key in {"_XlaMustCompile", "_noinline"}.intersection(each.attr):
            del each.attr[key]
    tf2onnx.convert.from_graph_def(graph, None, *ports, opset=18, output_path=str(target))
