"""What each mode of quantization saves and costs. The peer is always the float file."""

import statistics
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.measure import Figure
from prelite.verification.quantized import NOISE_LIMITS

_SIZE_TARGETS = {"int8": 0.35}


def measure(folder: Path, rounds: int) -> list[Figure]:
    return [*_modes(folder, rounds), *_digits(folder)]


def _runner(content: bytes):
    return Interpreter(model_content=content, num_threads=1).get_signature_runner("serving_default")


def _modes(folder: Path, rounds: int) -> list[Figure]:
    import keras

    keras.utils.set_random_seed(0)
    x = keras.Input((49, 40), name="x")
    keras.Model(x, keras.layers.LSTM(128)(x)).export(str(folder / "lstm"), verbose=False)
    data = np.random.default_rng(0).normal(size=(64, 49, 40)).astype(np.float32)
    files = {
        mode: prelite.convert(folder / "lstm", batch_size=1, quantize=mode, calibration=data)
        for mode in (None, *NOISE_LIMITS)
    }
    runners = {mode: _runner(result.content) for mode, result in files.items()}
    times = {mode: [] for mode in files}
    for _ in range(rounds + 1):
        for mode, runner in runners.items():
            start = time.process_time()
            for sample in data:
                runner(x=sample[None])
            times[mode].append((time.process_time() - start) / len(data) * 1e3)
    latency = {mode: statistics.median(each[1:]) for mode, each in times.items()}
    size = {mode: len(result.content) / 1e3 for mode, result in files.items()}
    error = {mode: result.report.verification.worst for mode, result in files.items()}
    return [
        figure
        for mode in NOISE_LIMITS
        for figure in (
            Figure(f"{mode} size", "kB", size[mode], size[None], _SIZE_TARGETS.get(mode)),
            Figure(f"{mode} latency", "ms", latency[mode], latency[None]),
            Figure(f"{mode} error, and its limit", "", error[mode].error, error[mode].limit),
        )
    ]


def _digits(folder: Path) -> list[Figure]:
    import keras
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    train, test, train_labels, test_labels = train_test_split(
        (digits.images / 16).astype(np.float32), digits.target, test_size=0.3, random_state=0
    )
    figures = []
    for cell in "LSTM", "GRU":
        keras.utils.set_random_seed(0)
        x = keras.Input((8, 8), name="x")
        model = keras.Model(x, keras.layers.Dense(10)(getattr(keras.layers, cell)(32)(x)))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(train, train_labels, batch_size=64, epochs=20, verbose=0)
        model.export(str(folder / cell), verbose=False)
        scores = []
        for mode in "int8", None:
            result = prelite.convert(folder / cell, batch_size=1, quantize=mode, calibration=train)
            runner = _runner(result.content)
            guesses = [runner(x=image[None])["output_0"].argmax() for image in test]
            scores.append(100 * np.mean(guesses == test_labels))
        figures.append(Figure(f"digits, {cell}, int8 accuracy", "%", *scores))
    return figures
