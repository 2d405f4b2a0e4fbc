"""A language model of distilgpt2's size with random weights, written in the three usual ways."""

from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from fixtures.modules import save

LAYERS, HEADS, SIZE, WORDS, CAPACITY = 6, 12, 64, 50257, 1024
WIDTH = HEADS * SIZE


@cache
def _weights() -> dict[str, tf.Variable]:
    shapes = {"words": (WORDS, WIDTH), "places": (CAPACITY, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"qkv{layer}": (WIDTH, 3 * WIDTH), f"out{layer}": (WIDTH, WIDTH)}
        shapes |= {f"up{layer}": (WIDTH, 4 * WIDTH), f"down{layer}": (4 * WIDTH, WIDTH)}
    random = np.random.default_rng(0)
    return {k: tf.Variable(random.standard_normal(v, np.float32) / 50) for k, v in shapes.items()}


def _normalized(y):
    mean, variance = tf.nn.moments(y, -1, keepdims=True)
    return (y - mean) * tf.math.rsqrt(variance + 1e-5)


def _logits(tokens, positions, is_seen=None, with_past=lambda layer, k, v: (k, v)):
    w = _weights()
    y = tf.gather(w["words"], tokens) + tf.gather(w["places"], positions)
    for layer in range(LAYERS):
        parts = tf.split(_normalized(y) @ w[f"qkv{layer}"], 3, -1)
        q, k, v = (tf.reshape(each, [1, -1, HEADS, SIZE]) for each in parts)
        k, v = with_past(layer, k, v)
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k) / SIZE**0.5
        shares = tf.nn.softmax(scores if is_seen is None else tf.where(is_seen, scores, -1e9))
        y += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", shares, v), [1, -1, WIDTH]) @ w[f"out{layer}"]
        y += tf.nn.gelu(_normalized(y) @ w[f"up{layer}"], approximate=True) @ w[f"down{layer}"]
    return tf.matmul(_normalized(y), w["words"], transpose_b=True)


def export_whole(folder: Path, steps: int | None) -> Path:
    """Export the model as it is trained.

    With a fixed length, it returns only the last step's logits.
    """

    def forward(x):
        at = tf.range(tf.shape(x)[1])
        logits = _logits(x, at, at[:, None] >= at)
        return {"logits": logits[:, -1:] if steps else logits}

    inputs = {"x": tf.TensorSpec([1, steps], tf.int32)}
    return save(folder, _weights(), serving_default=(forward, inputs))


def export_step(folder: Path) -> Path:
    """Export a step for one token, with a full-size cache in variables, as libraries write it."""
    shape = [1, CAPACITY, HEADS, SIZE]
    caches = [[tf.Variable(tf.zeros(shape)) for _ in "kv"] for _ in range(LAYERS)]

    def step(x, at):
        def with_past(layer, *rows):
            pairs = zip(caches[layer], rows, strict=True)
            updated = [dynamic_update_slice(old, row, [0, at, 0, 0]) for old, row in pairs]
            updated = [tf.ensure_shape(each, shape) for each in updated]
            for variable, value in zip(caches[layer], updated, strict=True):
                variable.assign(value)
            return updated

        return {"logits": _logits(x, at[None], tf.range(CAPACITY) <= at, with_past)}

    inputs = {"x": tf.TensorSpec([1, 1], tf.int32), "at": tf.TensorSpec([], tf.int32)}
    return save(folder, (_weights(), caches), serving_default=(step, inputs))


def export_onnx_step(path: Path) -> Path:
    """Export an int8 step for one token, whose cache grows in its ports, as ONNX exporters do."""
    from onnx import TensorProto, helper, numpy_helper
    from onnxruntime.quantization import quantize_dynamic

    arrays = {name: each.numpy() for name, each in _weights().items()}
    arrays |= {"head": arrays["words"].T, "gain": np.ones(WIDTH, np.float32)}
    arrays |= {"by_head": np.int64([1, HEADS, 1, SIZE]), "flat": np.int64([1, 1, WIDTH])}
    arrays["scale"] = np.float32(SIZE**-0.5)
    nodes, caches, joined = [], [], []

    def op(kind, *inputs, count=1, **attributes):
        outputs = [f"value{len(nodes)}_{n}" for n in range(count)]
        nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs if count > 1 else outputs[0]

    y = op("Add", op("Gather", "words", "x"), op("Gather", "places", "at"))
    for layer in range(LAYERS):
        projected = op("MatMul", op("LayerNormalization", y, "gain"), f"qkv{layer}")
        parts = op("Split", projected, count=3, axis=-1, num_outputs=3)
        q, *rows = (op("Reshape", each, "by_head") for each in parts)
        caches += f"keys{layer}", f"values{layer}"
        joined += (op("Concat", *pair, axis=2) for pair in zip(caches[-2:], rows, strict=True))
        scores = op("MatMul", op("Mul", q, "scale"), op("Transpose", joined[-2], perm=[0, 1, 3, 2]))
        attended = op("Reshape", op("MatMul", op("Softmax", scores), joined[-1]), "flat")
        y = op("Add", y, op("MatMul", attended, f"out{layer}"))
        wide = op("MatMul", op("LayerNormalization", y, "gain"), f"up{layer}")
        y = op("Add", y, op("MatMul", op("Gelu", wide, approximate="tanh"), f"down{layer}"))
    logits = op("MatMul", op("LayerNormalization", y, "gain"), "head")
    port, cache_shape = helper.make_tensor_value_info, [1, HEADS, None, SIZE]
    inputs = [port("x", TensorProto.INT32, [1, 1]), port("at", TensorProto.INT32, [1])]
    inputs += (port(name, TensorProto.FLOAT, cache_shape) for name in caches)
    outputs = [port(logits, TensorProto.FLOAT, [1, 1, WORDS])]
    outputs += (port(name, TensorProto.FLOAT, cache_shape) for name in joined)
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "step", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    quantize_dynamic(model, path, ["MatMul"], per_channel=True)
    return path
