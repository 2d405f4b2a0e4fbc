"""What quantization saves and costs, on recurrent layers and on models trained on real data."""

import statistics
import time
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks import classifiers
from benchmarks.measure import Figure, in_new_process
from benchmarks.stock import in_mode

_LOOPS = (("int8", 128, 200, 128, 1.5), ("int8", 64, 100, 32, 1), ("dynamic", 512, 50, 256, 2.5))
"""The mode, the LSTM's units, steps and features, and the speed-up that is asked of it."""


def measure(folder: Path, rounds: int) -> list[Figure]:
    return [*_loops(folder, rounds), *_digits(folder, rounds)]


def _runner(content: bytes):
    return Interpreter(model_content=content, num_threads=1).get_signature_runner("serving_default")


def _latencies(files: list[bytes], rows: np.ndarray, rounds: int) -> list[float]:
    """Return each file's median milliseconds per call.

    The files take turns, after a round that only warms the caches.
    """
    runners, times = [_runner(each) for each in files], [[] for _ in files]
    for _ in range(rounds + 1):
        for runner, own in zip(runners, times, strict=True):
            start = time.process_time()
            for row in rows:
                runner(x=row[None])
            own.append((time.process_time() - start) / len(rows) * 1e3)
    return [statistics.median(each[1:]) for each in times]


def _loops(folder: Path, rounds: int) -> list[Figure]:
    import keras

    figures = []
    for mode, units, steps, features, target in _LOOPS:
        keras.utils.set_random_seed(0)
        x, path = keras.Input((steps, features), 1, name="x"), folder / f"lstm{units}"
        keras.Model(x, keras.layers.LSTM(units)(x)).export(str(path), verbose=False)
        rows = np.random.default_rng(0).normal(size=(16, steps, features)).astype(np.float32)
        small = prelite.convert(path, quantize=mode, calibration=rows).content
        times = _latencies([small, prelite.convert(path, recurrent="loop").content], rows, rounds)
        label = f"LSTM({units}), {mode} against the float loop"
        figures.append(Figure(label, "calls/s", *(1e3 / t for t in times), target, True, True))
    return figures


def _digits(folder: Path, rounds: int) -> list[Figure]:
    figures = []
    train, test, _, labels = classifiers.digits()
    for name in classifiers.NETWORKS:
        path, unrolled = classifiers.trained(name, folder)
        plain = prelite.convert(path, batch_size=1).content
        ours = prelite.convert(path, batch_size=1, quantize="int8", calibration=train).content
        files = [ours, plain, in_new_process(in_mode, unrolled, "int8", train)]
        integers = prelite.convert(
            path, batch_size=1, quantize="int8", calibration=train, keep_float="none"
        ).content
        guesses = (
            [runner(x=row[None])["output_0"].argmax() for row in test]
            for runner in map(_runner, [*files, integers])
        )
        right = [100 * float(np.mean(each == labels)) for each in guesses]
        times = _latencies(files, test, rounds)
        figures += [
            Figure(f"{name}, accuracy against float", "%", right[0], right[1], 0.99, True),
            # The target is a ratio, and this one stands for a loss of one point.
            Figure(
                f"{name}, accuracy in integers only against float",
                "%",
                right[3],
                right[1],
                (right[1] - 1) / right[1],
                True,
            ),
            Figure(f"{name}, accuracy against stock", "%", right[0], right[2], 0.99, True, True),
            Figure(f"{name}, weights against float", "kB", _weights(ours), _weights(plain), 0.35),
            Figure(f"{name}, size against stock", "kB", len(ours) / 1e3, len(files[2]) / 1e3),
            Figure(f"{name}, latency against stock", "ms", times[0], times[2]),
        ]
    return figures


def _weights(content: bytes) -> float:
    buffers = schema.ModelT.InitFromPackedBuf(content, 0).buffers
    return sum(len(each.data) for each in buffers if each.data is not None) / 1e3
