"""`int8` files of full-size picture networks, and what the search adds to their conversion."""

import time
from pathlib import Path

import numpy as np

import prelite
from benchmarks import networks
from benchmarks.measure import Figure, in_new_process, script
from benchmarks.memory import peak
from benchmarks.stock import in_mode

NETWORKS = ("MobileNetV3Small", "EfficientNetB0")
_SIDE, _SAMPLES, _FEWER_SAMPLES = 224, 32, 40


def measure(folder: Path, rounds: int) -> list[Figure]:
    figures, pictures = [], networks.pictures(_SAMPLES)
    for name in NETWORKS:
        path = in_new_process(_export, name, folder)
        options = {"batch_size": 1, "quantize": "int8", "calibration": pictures}
        start = time.perf_counter()
        result = prelite.convert(path, **options)
        searched = time.perf_counter() - start
        assert result.report.verification.status == "passed", result.report.verification
        plain = in_new_process(_time_stock, path)
        size = len(prelite.convert(path, batch_size=1, verify=False).content)
        figures += [
            Figure(f"{name}, time against stock's int8", "s", searched, plain, 3, headline=True),
            Figure(f"{name}, size against float", "MB", len(result.content) / 1e6, size / 1e6),
        ]
    return [*figures, _memory_by_samples(folder / NETWORKS[0], folder)]


def _memory_by_samples(model: Path, folder: Path) -> Figure:
    peaks, data = [], folder / "data.npz"
    flags = "--batch-size", "1", "--quantize", "int8", "--calibration", data
    for count in 10 * _FEWER_SAMPLES, _FEWER_SAMPLES:
        np.savez(data, networks.pictures(count))
        peaks.append(
            peak([script("prelite"), "convert", model, "-o", folder / "out.tflite", *flags])
        )
    return Figure(f"{model.name}, 10 times the samples: memory", "MB", *peaks, 1.2, headline=True)


def _export(name: str, folder: Path) -> Path:
    """Export the network, with batch statistics that come from pictures.

    With the statistics that it starts with, an untrained network's signal dies out.
    """
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(_SIDE, _SIDE, 3))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0
    model(networks.pictures(_SAMPLES), training=True)
    model.export(str(folder / name), verbose=False)
    return folder / name


def _time_stock(path: Path) -> float:
    pictures, start = networks.pictures(_SAMPLES), time.perf_counter()
    in_mode(path, "int8", pictures)
    return time.perf_counter() - start
