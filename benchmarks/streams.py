"""One frame of a stream against its whole window, and a stream's cost over a long signal."""

import resource
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.measure import Figure, in_new_process

_STEPS, _FEATURES, _WIDTH = 100, 40, 128
_FRAMES, _STRETCH = 100_000, 10_000


def measure(folder: Path, rounds: int) -> list[Figure]:
    path = in_new_process(_export, folder)
    shapes = {"x": (1, 1, _FEATURES)}
    stream = prelite.convert(path, streaming=True, input_shapes=shapes).content
    files = stream, prelite.convert(path, batch_size=1).content
    interpreters = [_ready(each) for each in files]
    times = [[_invoke(each, 100) for each in interpreters] for _ in range(10 * rounds)]
    frame, window = (1e6 / each for each in np.min(times, 0))
    held = prelite.convert(path, streaming=True, input_shapes=shapes, state="variables").content
    (first, before), *_, (last, after) = in_new_process(_stretches, held)
    return [
        Figure("a frame against its window", "calls/s", frame, window, 12, True, headline=True),
        Figure("a frame after 90,000, against the first", "us", last, first, 1.25),
        Figure("memory after 100,000 frames, against 10,000", "MB", after, before, 1.01),
        *(_scaling(each, rounds) for each in in_new_process(_export_loops, folder)),
    ]


def _scaling(path: Path, rounds: int) -> Figure:
    content = prelite.convert(path).content
    interpreters = [_ready(content, steps) for steps in (2000, 200)]
    times = [[_invoke(each, 3) for each in interpreters] for _ in range(4 * rounds)]
    return Figure(f"{path.name}, 2,000 steps against 200", "us", *np.min(times, 0), 12)


def _export_loops(folder: Path) -> list[Path]:
    import keras
    import tensorflow as tf

    from fixtures.modules import save, weights

    def scan(x):
        return tf.scan(lambda state, row: tf.sin(state @ kernel + row), tf.transpose(x, [1, 0, 2]))

    kernel, masked = weights(32, 32), folder / "masked bidirectional LSTM"
    both = keras.layers.Bidirectional(keras.layers.LSTM(32, return_sequences=True))
    model = keras.Sequential([keras.Input((None, 32)), keras.layers.Masking(), both])
    model.export(str(masked), verbose=False)
    spec = {"x": tf.TensorSpec((1, None, 32))}
    return [masked, save(folder / "tf.scan", serving_default=(scan, spec))]


def _export(folder: Path) -> Path:
    import keras

    x = keras.Input((_STEPS, _FEATURES), name="x")
    y = keras.layers.Conv1D(_WIDTH, 1)(x)
    for rate in 1, 2, 4, 8, 16, 32:
        layer = keras.layers.Conv1D(_WIDTH, 3, 1, "causal", dilation_rate=rate, activation="relu")
        y = y + keras.layers.BatchNormalization()(layer(y))
    keras.Model(x, keras.layers.Dense(4)(y)).export(str(folder / "stack"), verbose=False)
    return folder / "stack"


def _ready(content: bytes, steps: int = 0) -> Interpreter:
    interpreter = Interpreter(model_content=content, num_threads=1)
    for port in interpreter.get_input_details() if steps else ():
        interpreter.resize_tensor_input(port["index"], (1, steps, port["shape"][-1]))
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        values = np.random.default_rng(0).normal(size=port["shape"])
        interpreter.set_tensor(port["index"], np.float32(values))
    return interpreter


def _invoke(interpreter: Interpreter, count: int) -> float:
    """Invoke the interpreter `count` times, and return the mean microseconds of a call."""
    start = time.process_time()
    for _ in range(count):
        interpreter.invoke()
    return (time.process_time() - start) / count * 1e6


def _stretches(content: bytes) -> list[tuple[float, float]]:
    """Return, for each stretch of frames, the time of a frame and the peak memory by its end."""
    interpreter = _ready(content)
    return [
        (_invoke(interpreter, _STRETCH), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        for _ in range(_FRAMES // _STRETCH)
    ]
