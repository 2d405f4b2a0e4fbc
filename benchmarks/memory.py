"""The peak memory of a conversion's processes together, against the stock converter's."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Figure, in_new_process, script


def measure(folder: Path, rounds: int) -> list[Figure]:
    figures = []
    for name in "dense", "LSTM":
        model, target = in_new_process(_export, name, folder), folder / "model.tflite"
        peer = peak([sys.executable, "-m", "benchmarks.stock", model, target, "--plain"])
        for label, flags in ("verified", []), ("--no-verify", ["--no-verify"]):
            ours = peak([script("prelite"), "convert", model, "-o", target, *flags])
            figures.append(
                Figure(f"{name}, 150 MB, {label}", "MB", ours, peer, 1.2, headline=not flags)
            )
    return [*figures, _at_the_limit(folder)]


def _at_the_limit(folder: Path) -> Figure:
    model = in_new_process(_export_largest_picture, folder / "picture")
    ours = peak([script("prelite"), "convert", model, "-o", folder / "model.tflite"])
    return Figure("the largest generated input, against 8 GB", "MB", ours, 8000, 1, headline=True)


def _export_largest_picture(folder: Path) -> Path:
    import tensorflow as tf

    from fixtures import modules
    from prelite.verification.inputs import MAX_ELEMENTS

    picture = tf.TensorSpec([1, MAX_ELEMENTS // 4096 // 4, 4096, 4])
    return modules.save(folder, serving_default=(lambda x: tf.tanh(x * 0.5 + 0.1), {"x": picture}))


def _export(name: str, folder: Path) -> Path:
    import keras
    import tensorflow as tf

    if name == "dense":
        shape, stack = (1, 2500), [keras.layers.Dense(2500, "relu") for _ in range(6)]
    else:
        shape, stack = (1, 8, 1536), [keras.layers.LSTM(1536, return_sequences=True) for _ in "ab"]
    model = keras.Sequential([keras.Input(shape[1:]), *stack])
    model.export(str(folder / name), verbose=False, input_signature=[tf.TensorSpec(shape)])
    return folder / name


def peak(command: Sequence[str | Path]) -> float:
    """Run the command, and return the most megabytes that its processes were seen to hold."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    highest = 0.0
    while process.poll() is None:
        highest = max(highest, sum(resident(process.pid)))
        time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return highest


def resident(pid: int) -> list[float]:
    """Return the resident megabytes of a process and of each descendant, as Linux gives them."""
    sizes = []
    with contextlib.suppress(OSError, IndexError):  # It may just have ended.
        sizes.append(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6)
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            sizes += [
                size for child in children.read_text().split() for size in resident(int(child))
            ]
    return sizes
