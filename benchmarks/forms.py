"""The converted model's time per call, against the stock converter's and against the floor."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import prelite
from benchmarks.measure import Figure


@dataclass(frozen=True)
class Row:
    cell: str
    steps: int
    width: int
    units: int
    kind: str = ""
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.cell} {self.steps} x {self.width} x {self.units} {self.kind}".strip()

    def layers(self, library: Any) -> list[Any]:
        def layer() -> Any:
            whole = self.kind in ("stack", "sequence")
            return getattr(library.layers, self.cell)(self.units, return_sequences=whole)

        if self.kind == "bidirectional":
            return [library.layers.Bidirectional(layer())]
        return [layer(), layer()] if self.kind == "stack" else [layer()]

    def input_widths(self) -> list[int]:
        second = {"stack": [self.units], "bidirectional": [self.width]}.get(self.kind, [])
        return [self.width, *second]


MAIN = [
    Row("LSTM", 200, 128, 128),
    Row("LSTM", 100, 32, 64),
    Row("LSTM", 28, 28, 20),
    Row("GRU", 100, 32, 64),
    Row("GRU", 49, 40, 128),
]
MORE = [
    Row("LSTM", 100, 32, 64, "stack"),
    Row("GRU", 2000, 32, 64, "sequence"),
    Row("LSTM", 100, 32, 64, "bidirectional"),
    Row("LSTM", 100, 32, 64, "batch 16", batch=16),
]


def measure(folder: Path, rounds: int) -> list[Figure]:
    figures, main = [], []
    for row in (*MAIN, *MORE):
        models, x, expected = _export(row, folder)
        fastest = prelite.convert(models[1], recurrent="fastest", verify=False)
        files = [fastest.content, *map(_stock, models), *_floor(row)]
        ours, *stock, products, empty = _times(files, x, rounds, [expected] * 3)
        target = round(1 / 0.95, 2) if row in MAIN else None
        form = "/".join(dict.fromkeys(layer.form for layer in fastest.report.layers))
        figures.append(Figure(f"{row} ({form}), against stock", "us", ours, min(stock), target))
        figures.append(Figure(f"{row}, against the floor", "us", ours, products - empty))
        main += [(ours, min(stock))] if row in MAIN else []
    means = (math.prod(side) ** (1 / len(side)) for side in zip(*main, strict=True))
    return [
        Figure("geometric mean of the first five, against stock", "us", *means, round(1 / 1.5, 3)),
        *figures,
    ]


def measure_scaling(folder: Path, rounds: int) -> list[Figure]:
    """`auto`: ten times the steps, and a Keras 3 export against a Keras 2 one."""
    times = []
    for steps in 2000, 200:
        models, x, expected = _export(Row("GRU", steps, 32, 64, "sequence"), folder)
        content = prelite.convert(models[1], verify=False).content
        # Equally long samples, as the least of many short ones would be the luckier.
        times.append(_timer(content, x, expected, calls=4000 // steps))
    figures = [Figure("2,000 steps against 200, returning all", "us", *_best(times, rounds), 12)]
    for row in MAIN[1], MAIN[3]:
        models, x, expected = _export(row, folder)
        files = [prelite.convert(model, verify=False).content for model in reversed(models)]
        both = _times(files, x, rounds, [expected] * 2)
        figures.append(Figure(f"{row}, Keras 3 against Keras 2", "us", *both, 1.1))
    return figures


def _export(row: Row, folder: Path) -> tuple[list[Path], np.ndarray, np.ndarray]:
    """The same weights from Keras 2 and from Keras 3, with an input and its result."""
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
    return paths, x, tf.function(old)(x).numpy()


def _stock(model: Path) -> bytes:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(model))
    converter._experimental_default_to_single_batch_in_tensor_list_ops = True
    return converter.convert()


def _floor(row: Row) -> list[bytes]:
    """A file with the row's matrix products alone, and one with the same loops left empty."""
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


def _times(
    files: Sequence[bytes], x: np.ndarray, rounds: int, expected: Sequence[np.ndarray]
) -> list[float]:
    """The first files are checked against `expected`."""
    wanted = [*expected, *[None] * (len(files) - len(expected))]
    return _best([_timer(f, x, e) for f, e in zip(files, wanted, strict=True)], rounds)
