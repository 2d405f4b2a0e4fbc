"""`python -m benchmarks.older_runtimes RELEASE PYTHON`: files for an older release, run in it.

PYTHON is the interpreter of an environment that has that release of `tflite-runtime`. Each figure
is the RMS difference from Keras, as a fraction of the outputs' RMS.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import prelite
from fixtures import oracle
from fixtures.small_files import rms

LIMITS = {None: 1e-5, "float16": 2e-3, "dynamic": 0.03, "int8": 0.08, "int16x8": 0.03}
_RUNNER = Path(__file__).with_name("older_runner.py")


def _cnn(x: Any) -> Any:
    x = layers.Conv2D(32, 3, activation="relu")(x)
    x = layers.DepthwiseConv2D(3, activation="hard_swish")(x)
    x = layers.Conv2D(32, 3, groups=2)(layers.MaxPooling2D()(x))
    x = layers.Conv2DTranspose(8, 3, 2, activation="relu")(x)
    return layers.Dense(10)(layers.Flatten()(x))


def _attention(x: Any) -> Any:
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    return x + layers.Dense(32)(layers.Dense(64, "gelu")(x))


def _stream(x: Any) -> Any:
    x = layers.Conv1D(32, 3, padding="causal", activation="relu")(x)
    return layers.Dense(8)(layers.GRU(32, return_sequences=True)(x))


def _newer_ops(x: Any) -> Any:
    x = ops.flip(layers.Dense(32)(x), (1, 2))
    return ops.arctan(x) + ops.clip(x, 0, 1) + ops.broadcast_to(x[:, :1], x.shape) * ops.sign(x) * x


MODELS: dict[str, tuple[tuple[int, ...], Callable[[Any], Any]]] = {
    "CNN": ((14, 14, 4), _cnn),
    "LSTM": ((20, 16), lambda x: layers.Dense(8)(layers.LSTM(32)(x))),
    "GRU": ((20, 16), lambda x: layers.GRU(32, return_sequences=True)(x)),
    "attention": ((12, 32), _attention),
    "stream": ((20, 16), _stream),
    "newer ops": ((6, 32), _newer_ops),
}


def _error(model: Any, folder: Path, release: str, python: str, **options: Any) -> float:
    shape = model.input_shape[1:]
    if options["quantize"] in ("int8", "int16x8"):
        options["calibration"] = oracle.normal(64, *shape)
    content = prelite.convert(folder / "model", oldest_runtime=release, **options).content
    (folder / "model.tflite").write_bytes(content)
    samples = oracle.normal(1 if options["streaming"] else 8, 1, *shape, seed=1)
    wanted = np.array([model(each) for each in samples])
    np.save(
        folder / "x.npy", samples.reshape(-1, 1, 1, shape[-1]) if options["streaming"] else samples
    )
    files = [folder / name for name in ("model.tflite", "x.npy", "y.npy")]
    subprocess.run([python, "-I", _RUNNER, *files], check=True, capture_output=True, timeout=60)
    return float(rms(np.load(files[-1]).reshape(wanted.shape) - wanted) / rms(wanted))


def main(release: str, python: str) -> int:
    failures = 0
    for name, (shape, body) in MODELS.items():
        keras.utils.set_random_seed(0)
        model = keras.Model(x := keras.Input(shape, batch_size=1), body(x))
        with tempfile.TemporaryDirectory() as scratch:
            model.export(Path(scratch) / "model", verbose=False)
            for mode, limit in LIMITS.items():
                options = {"quantize": mode, "streaming": name == "stream"}
                try:
                    error = _error(model, Path(scratch), release, python, **options)
                    verdict = f"{'ok' if error <= limit else 'FAILED'} {error:.1e}"
                except prelite.PreliteError as failure:
                    verdict = f"FAILED {failure}"
                except subprocess.CalledProcessError as failure:
                    verdict = f"FAILED in the runtime: {failure.stderr.decode()[-300:]}"
                failures += verdict.startswith("FAILED")
                print(name, mode or "float", verdict, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
