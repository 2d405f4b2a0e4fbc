"""The converted model's time per call, against stock's, ONNX Runtime's and the floor.

The floor is the time that the model's matrix products take alone.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import prelite
from benchmarks import onnx_peer, stock
from benchmarks.measure import Figure


@dataclass(frozen=True)
class Row:
    cell: str
    steps: int
    width: int
    units: int
    kind: str = ""
    batch: int = 1
    depth: int = 1

    def __str__(self) -> str:
        stack = f"{self.depth} x " if self.depth > 1 else ""
        return f"{stack}{self.cell} {self.steps} x {self.width} x {self.units} {self.kind}".strip()

    def layers(self, library: Any) -> list[Any]:
        returns = [True] * (self.depth - 1) + [self.kind == "sequence"]
        stack = [
            getattr(library.layers, self.cell)(self.units, return_sequences=r) for r in returns
        ]
        return list(map(library.layers.Bidirectional, stack)) if self.is_bidirectional else stack

    @property
    def is_bidirectional(self) -> bool:
        return self.kind == "bidirectional"

    def input_widths(self) -> list[int]:
        return [self.width] * (1 + self.is_bidirectional) + [self.units] * (self.depth - 1)


@dataclass(frozen=True)
class Exports:
    """The same weights from Keras 2 and from Keras 3, with an input and its result."""

    paths: list[Path]
    model: Any
    x: np.ndarray
    expected: np.ndarray


SINGLE = [
    Row("LSTM", 200, 128, 128),
    Row("LSTM", 100, 32, 64),
    Row("LSTM", 28, 28, 20),
    Row("GRU", 100, 32, 64),
    Row("GRU", 49, 40, 128),
]
SEVERAL = [
    Row("LSTM", 100, 32, 32, "bidirectional"),
    Row("LSTM", 100, 16, 32, depth=3),
    Row("GRU", 100, 16, 48, depth=2),
]
MORE = [Row("GRU", 2000, 32, 64, "sequence"), Row("LSTM", 100, 32, 64, "batch 16", batch=16)]


def measure(folder: Path, rounds: int) -> list[Figure]:
    figures, to_stock, to_onnx = [], [], []
    for row in (*SINGLE, *SEVERAL, *MORE):
        own = _export(row, folder)
        fastest = prelite.convert(own.paths[1], recurrent="fastest", verify=False)
        files = [fastest.content, *map(stock.fixed_batch, own.paths)]
        timers = [_timer(each, own.x, own.expected) for each in files]
        timers += [_timer(each, own.x, None) for each in _floor(row)]
        timers += [] if row in MORE else [onnx_peer.timer(own.model, own.x, own.expected)]
        ours, keras_2, keras_3, products, empty, *onnx = _best(timers, rounds)
        target, best = round(1 / 0.95, 2) if row in SINGLE else None, min(keras_2, keras_3)
        form = "/".join(dict.fromkeys(layer.form for layer in fastest.report.layers))
        figures.append(Figure(f"{row} ({form}), against stock", "us", ours, best, target))
        figures.append(Figure(f"{row}, against the floor", "us", ours, products - empty))
        figures += [Figure(f"{row}, against ONNX Runtime", "us", ours, each) for each in onnx]
        to_stock += [(ours, best)] if row in SINGLE else []
        to_onnx += [(ours, each) for each in onnx]
    return [
        _mean("five single layers, against stock", to_stock, round(1 / 1.5, 3)),
        _mean("those and three models of several, against ONNX Runtime", to_onnx, 1 / 0.8),
        _sharing(Row("LSTM", 200, 16, 24, "bidirectional"), folder, rounds, 1.3),
        _sharing(Row("GRU", 200, 24, 24, depth=3), folder, rounds, 1.5),
        *figures,
    ]


def _mean(label: str, pairs: Sequence[tuple[float, float]], target: float) -> Figure:
    means = map(statistics.geometric_mean, zip(*pairs, strict=True))
    return Figure(label, "us", *means, target, headline=True)


def _sharing(row: Row, folder: Path, rounds: int, gain: float) -> Figure:
    own = _export(row, folder)
    files = (prelite.convert(own.paths[1], recurrent=form).content for form in ("shared", "loop"))
    times = _best([_timer(each, own.x, own.expected) for each in files], rounds)
    label = f"{row}, one loop against a loop each"
    return Figure(label, "us", *times, round(1 / gain, 3), headline=True)


def measure_scaling(folder: Path, rounds: int) -> list[Figure]:
    """Time `auto` on ten times the steps, and on a Keras 3 export against a Keras 2 one."""
    times = []
    for steps in 2000, 200:
        own = _export(Row("GRU", steps, 32, 64, "sequence"), folder)
        content = prelite.convert(own.paths[1], verify=False).content
        # The samples are equally long, since the least of many short ones would be lower by luck.
        times.append(_timer(content, own.x, own.expected, calls=4000 // steps))
    figures = [Figure("2,000 steps against 200, returning all", "us", *_best(times, rounds), 12)]
    for row in SINGLE[1], SINGLE[3]:
        own = _export(row, folder)
        files = [prelite.convert(path, verify=False).content for path in reversed(own.paths)]
        both = _best([_timer(each, own.x, own.expected) for each in files], rounds)
        figures.append(Figure(f"{row}, Keras 3 against Keras 2", "us", *both, 1.1))
    return figures


def _export(row: Row, folder: Path) -> Exports:
    import keras
    import tensorflow as tf
    import tf_keras

    shape = (row.batch, row.steps, row.width)
    old, new = (k.Sequential([k.Input(shape[1:]), *row.layers(k)]) for k in (tf_keras, keras))
    new.set_weights(old.get_weights())
    paths = [folder / f"{row} {version}" for version in (2, 3)]
    spec = tf.TensorSpec(shape, name="x")
    tf.saved_model.save(old, paths[0], tf.function(lambda x: old(x)).get_concrete_function(spec))
    new.export(paths[1], verbose=False, input_signature=[spec])
    x = np.random.default_rng(0).normal(0, 1, shape).astype(np.float32)
    return Exports(paths, new, x, tf.function(old)(x).numpy())


def _floor(row: Row) -> list[bytes]:
    """Return a file with only the row's matrix products, and one with the same loops empty."""
    import tensorflow as tf

    columns = row.units * (4 if row.cell == "LSTM" else 3)
    random = np.random.default_rng(0)

    def model(x: Any, with_products: bool) -> list[Any]:
        outputs = []
        for width in row.input_widths():
            kernel, recurrent = (
                random.normal(0, n**-0.5, (n, columns)).astype("f") for n in (width, row.units)
            )

            def step(i: Any, state: Any, recurrent: Any = recurrent) -> tuple[Any, Any]:
                return i + 1, state[:, : row.units] @ recurrent if with_products else -state

            rows = tf.tile(x[..., :1], [1, 1, width]) + len(outputs)
            start = tf.tile(rows[:, 0, :1], [1, columns])
            outputs += [tf.while_loop(lambda i, _: i < row.steps, step, (0, start))[1], rows]
            outputs += [rows @ kernel] if with_products else []
        return outputs

    spec = tf.TensorSpec((row.batch, row.steps, row.width))
    traced = (
        tf.function(model, autograph=False).get_concrete_function(spec, flag)
        for flag in (True, False)
    )
    return [
        tf.lite.TFLiteConverter.from_concrete_functions([f], tf.Module()).convert() for f in traced
    ]


def _timer(
    content: bytes, x: np.ndarray, expected: np.ndarray | None, calls: int = 5
) -> Callable[[], float]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    if expected is not None:  # The first call only: stock's fused LSTM is wrong on later ones.
        actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)

    def microseconds() -> float:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        start = time.thread_time()
        for _ in range(calls):
            interpreter.invoke()
        return (time.thread_time() - start) / calls * 1e6

    return microseconds


def _best(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    turns = [[timer() for timer in timers] for _ in range(10 * rounds)]
    return [min(times) for times in zip(*turns, strict=True)]
