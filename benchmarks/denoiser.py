"""A real speech denoiser, converted with no flags, against the time that its audio lasts."""

import statistics
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prelite
from benchmarks.conversion import MODELS_HOME
from benchmarks.measure import Figure

_HOP_SECONDS = 128 / 16_000


def measure(folder: Path, rounds: int) -> list[Figure]:
    if not (model := MODELS_HOME / "dtln_denoiser").is_dir():
        print(f"denoiser: skipped; set PRELITE_MODELS to a folder with {model.name}")
        return []
    content = prelite.convert(model).content
    run = Interpreter(model_content=content, num_threads=1).get_signature_runner()
    times = []
    for frame in np.random.default_rng(0).normal(0, 0.1, (200 * rounds, 1, 512)).astype("f"):
        start = time.perf_counter()
        run(input_1=frame)
        times.append(time.perf_counter() - start)
    return [Figure("one hop", "ms", 1e3 * statistics.median(times), 1e3 * _HOP_SECONDS, 1)]
