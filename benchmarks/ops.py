"""Lowered ops at real sizes, against TensorFlow's own kernels on one thread."""

import math
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import Figure, in_new_process


def _cases(tf) -> dict:
    random = np.random.default_rng(0)

    def uniform(*shape):
        return random.random(shape, np.float32)

    def boxes(*shape):
        corners = 0.8 * uniform(*shape, 2)
        return np.concatenate([corners, corners + 0.05 + 0.15 * uniform(*shape, 2)], -1)

    def mfcc(audio):
        power = tf.raw_ops.AudioSpectrogram(
            input=audio, window_size=640, stride=320, magnitude_squared=True
        )
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)

    image, picture = tf.image, uniform(1, 224, 224, 3)
    patch = [1, 16, 16, 1]
    # As with a detector, one score in a thousand passes the threshold.
    scores = uniform(1, 8400, 80) ** 1400
    return {
        "combined NMS, 8,400 x 80": (
            lambda b, s: image.combined_non_max_suppression(b, s, 100, 100, 0.5, 0.25)[:2],
            [boxes(1, 8400, 1), scores],
        ),
        "100 crops of 64 x 64 x 256": (
            lambda x, b: image.crop_and_resize(x, b, [0] * 100, (14, 14)),
            [uniform(1, 64, 64, 256), boxes(100)],
        ),
        "patches of 224 x 224": (
            lambda x: image.extract_patches(x, patch, patch, [1] * 4, "VALID"),
            [picture],
        ),
        "bicubic to 512 x 512": (lambda x: image.resize(x, (512, 512), "bicubic"), [picture]),
        "MFCC of one second": (mfcc, [uniform(16000, 1)]),
        "3-D max pooling": (
            lambda x: tf.nn.max_pool3d(x, 2, 2, "VALID"),
            [uniform(1, 16, 56, 56, 32)],
        ),
        "erf": (lambda x: tf.math.erf(x), [uniform(128, 3072)]),
        "RGB to HSV": (lambda x: image.rgb_to_hsv(x), [picture]),
        "searchsorted": (
            lambda a, v: tf.searchsorted(a, v),
            [np.sort(uniform(1, 100_000)), uniform(1, 10_000)],
        ),
        "inverse FFT": (
            lambda a, b: tf.signal.irfft(tf.complex(a, b)),
            [uniform(100, 257), uniform(100, 257)],
        ),
    }


def measure(folder: Path, rounds: int) -> list[Figure]:
    import tensorflow as tf

    import prelite

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    times, memory = [], []
    for name, (function, inputs) in _cases(tf).items():
        specs = [tf.TensorSpec(x.shape, x.dtype, f"x{n}") for n, x in enumerate(inputs)]
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        content, tensors = prelite.convert(concrete).content, list(map(tf.constant, inputs))
        invoke = ready(content, inputs)
        pairs = [(seconds(invoke), seconds(concrete, *tensors)) for _ in range(3 * rounds)]
        times.append(
            Figure(name, "ms", *(1e3 * min(side) for side in zip(*pairs, strict=True)), 10)
        )
        ports = sum(np.asarray(x).nbytes for x in (*inputs, *tf.nest.flatten(concrete(*tensors))))
        used = in_new_process(_memory, content, inputs)
        memory.append(Figure(f"{name}: memory, to its ports'", "MB", used / 1e6, ports / 1e6, 10))
    means = (
        math.prod(getattr(each, side) for each in times) ** (1 / len(times))
        for side in ("ours", "peer")
    )
    return [Figure("geometric mean of ten", "ms", *means, 3, headline=True), *times, *memory]


def ready(content: bytes, inputs: list):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    ports = sorted(interpreter.get_input_details(), key=lambda port: port["name"])
    for port, values in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port["index"], values)
    return interpreter.invoke


def seconds(function, *arguments) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _memory(content: bytes, inputs: list) -> int:
    """Return the bytes that a second interpreter adds, once the first has loaded the code."""
    (first := ready(content, inputs))()
    before = _resident()
    (second := ready(content, inputs))()
    used = _resident() - before
    del first, second
    return max(used, 1)
