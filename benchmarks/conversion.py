"""`prelite convert` on recurrent and full-size networks, against the stock converter."""

import os
import statistics
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.measure import Figure, in_new_process, run_process, script

MODELS = ("prices_gru", "prices_lstm", "retail_lstm", "series_gru", "series_lstm")
APPLICATIONS = ("ResNet50", "ConvNeXtTiny")
MODELS_HOME = Path(
    os.environ.get("PRELITE_MODELS") or Path(__file__).parents[2] / "shared" / "models"
)


def measure(folder: Path, rounds: int) -> list[Figure]:
    if not all((MODELS_HOME / name).is_dir() for name in MODELS):
        print(f"convert: skipped; set PRELITE_MODELS to a folder with {', '.join(MODELS)}")
        return []
    files = plain, verified, stock = [folder / f"{name}.tflite" for name in "abc"]
    figures = []
    for name in (*MODELS, *APPLICATIONS):
        is_large = name in APPLICATIONS
        model = in_new_process(_export, name, folder) if is_large else MODELS_HOME / name
        ours = [script("prelite"), "convert", model, "--batch-size", "1", "-o"]
        commands = (
            [*ours, plain, "--no-verify"],
            [*ours, verified],
            [sys.executable, "-m", "benchmarks.stock", model, stock, *["--plain"] * is_large],
        )
        if not figures:
            run_process(commands[0])  # To warm the caches.
        times = [[run_process(command).seconds for command in commands] for _ in range(rounds)]
        *found, expected = map(_output, files)
        for output in found:
            np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-4, err_msg=name)
        without, with_check, peer = map(statistics.median, zip(*times, strict=True))
        figures.append(Figure(f"{name}, --no-verify", "s", without, peer, 1))
        target, is_shown = 1.25 if is_large else 1, is_large or name == "prices_lstm"
        figures.append(
            Figure(f"{name}, verified", "s", with_check, peer, target, headline=is_shown)
        )
    return figures


def _export(name: str, folder: Path) -> Path:
    import keras

    getattr(keras.applications, name)(weights=None).export(str(folder / name), verbose=False)
    return folder / name


def _output(file: Path) -> np.ndarray:
    interpreter = Interpreter(model_content=file.read_bytes())
    interpreter.allocate_tensors()
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    values = np.random.default_rng(0).random(source["shape"], np.float32)
    interpreter.set_tensor(source["index"], values)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])
