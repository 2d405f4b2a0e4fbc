"""What a lowering costs where the stock converter also takes the op, though not always rightly."""

from pathlib import Path

import numpy as np

from benchmarks.measure import Figure
from benchmarks.ops import ready, seconds


def _cases(tf) -> dict:
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    x = normal(256, 1024)
    rows, ids = np.int32(random.permutation(256)[:32, None]), np.int32(np.arange(256) // 8)
    whole = random.integers(1, 1000, x.shape, np.int32)
    corners = random.random((1000, 2), np.float32)
    boxes, scores = np.hstack([corners, corners + 0.1]), random.random(1000, np.float32)
    math, nms = tf.math, tf.image.non_max_suppression
    return {
        "softplus": (math.softplus, [x]),
        "mish": (lambda x: x * tf.tanh(math.softplus(x)), [x]),
        "log1p": (math.log1p, [abs(x)]),
        "expm1": (math.expm1, [x]),
        "xlog1py": (math.xlog1py, [x, abs(x)]),
        "lgamma": (math.lgamma, [abs(x)]),
        "clip to tensors": (tf.clip_by_value, [x, x - 1, -x]),
        "is_inf": (math.is_inf, [x]),
        "not greater": (lambda a, b: ~(a > b), [x, -x]),
        "atan2": (math.atan2, [x, x[::-1]]),
        "floor division of floats": (lambda a, b: a // b, [x, abs(x) + 1]),
        "truncating division": (tf.truncatediv, [whole, whole[::-1]]),
        "band of a matrix": (lambda x: tf.linalg.band_part(x, -1, 0), [normal(4, 512, 512)]),
        "fake quantization": (tf.quantization.fake_quant_with_min_max_args, [x]),
        "scatter update": (tf.tensor_scatter_nd_update, [x, rows, x[:32]]),
        "scatter add": (tf.tensor_scatter_nd_add, [x, rows, x[:32]]),
        "segment sum": (math.segment_sum, [x, ids]),
        "roll": (lambda x: tf.roll(x, 3, 1), [x]),
        "softmax cross entropy": (tf.nn.softmax_cross_entropy_with_logits, [abs(x), x]),
        "suppression": (lambda b, s: nms(b, s, 100), [boxes, scores]),
        "sum of rank 6": (lambda x: tf.reduce_sum(x, 2), [x.reshape(4, 8, 8, 4, 8, 32)]),
    }


def measure(folder: Path, rounds: int) -> list[Figure]:
    import tensorflow as tf

    import prelite

    figures = []
    for name, (function, inputs) in _cases(tf).items():
        specs = [tf.TensorSpec(x.shape, x.dtype, f"x{n}") for n, x in enumerate(inputs)]
        traced = tf.function(lambda *given, f=function: f(*given), autograph=False)
        concrete = traced.get_concrete_function(*specs)
        theirs = tf.lite.TFLiteConverter.from_concrete_functions([concrete], traced).convert()
        ours = prelite.convert(concrete, verify=False).content
        invokes = [ready(content, inputs) for content in (ours, theirs)]
        times = np.min([list(map(seconds, invokes)) for _ in range(3 * rounds)], 0)
        figures.append(Figure(name, "ms", *1e3 * times))
    return figures
