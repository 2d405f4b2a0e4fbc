"""`python -m benchmarks.gpu`: five networks and random programs on the GPU back end.

Each file is compared with its model here, apart from prelite's own verification.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import prelite
from benchmarks.trained_networks import efficientnet_b0
from fixtures import gpu, modules
from fixtures.static_programs import StaticProgram
from prelite.common.calls import Call, Outcome, Refusal
from prelite.runtimes import litert
from prelite.workers.process import WorkerCrashError

_LIMITS = {"gpu": 1e-3, "gpu_float16": 3e-2}
"""An error may be this fraction of the output's largest value, or of 1."""
_SIDE, _TOKENS, _VOCABULARY = 64, 16, 500
_LEAST_SHARE = 0.95
RIGHT, PASSED_WHILE_WRONG = "wholly on the GPU and right", "passed, but wrong"
_ONLY_FLOAT32 = "wholly on the GPU, right in float32, and not passed in float16"
_AMPLIFIES_ROUNDING = "EfficientNetB0"
"""The network that amplifies rounding errors if its weights are random.

Only the trained one has to be right in float16; see docs/gpu.md.
"""


def outcome(source: object, model: Callable, inputs: list[np.ndarray]) -> tuple[str, str]:
    """Convert and run the model, and return the kind of outcome with its figures or reason."""
    try:
        result = prelite.convert(source, runtime="gpu")
    except prelite.PreliteError as error:
        return "refused", error.message
    (name,) = result.report.signatures["serving_default"].inputs
    calls = [Call("serving_default", {name: each}) for each in inputs]
    wanted = [np.asarray(tf.nest.flatten(model(tf.constant(each)))[0]) for each in inputs]
    errors = {
        runtime: np.max(list(map(_error, _run(runtime, result.content, calls), wanted)))
        for runtime in _LIMITS
    }
    status = result.report.verification.status
    figures = ", ".join([status, *(f"{runtime}: {error:.2g}" for runtime, error in errors.items())])
    wrong = [runtime for runtime, limit in _LIMITS.items() if not errors[runtime] <= limit]
    if wrong and status == "passed":
        return PASSED_WHILE_WRONG, figures
    if "gpu" in wrong:
        return "wrong", figures
    if refusals := litert.gpu.refusals(result.content):
        return "partly on the CPU", "; ".join(refusals)
    return _ONLY_FLOAT32 if wrong else RIGHT, figures


def _error(got: Outcome, want: np.ndarray) -> float:
    if isinstance(got, Refusal):
        return np.inf
    return np.abs(next(iter(got.values())) - want).max() / np.abs(want).max(initial=1)


def _effect_of_rounded_pixels(model: keras.Model, inputs: list[np.ndarray]) -> float:
    """Return the error that comes from rounding only the pixels to float16.

    The model computes in float32 here, so no file for float16 can avoid this error.
    """
    pairs = ((model(np.float32(np.float16(each))), model(each)) for each in inputs)
    return max(_error({"y": np.asarray(got)}, np.asarray(want)) for got, want in pairs)


def _run(runtime: str, content: bytes, calls: list[Call]) -> list[Outcome]:
    try:
        return litert.run(runtime, content, calls)
    except WorkerCrashError as error:
        return [Refusal(error.message, lacks_kernel=False)] * len(calls)


def _networks() -> Iterator[tuple[str, keras.Model, list[np.ndarray]]]:
    """Yield each network with its name and inputs.

    Where the weights are random, the batch statistics come from random pictures.
    """
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(0)
    pictures = np.float32(random.uniform(0, 255, (16, 4, 4, 3)).repeat(16, 1).repeat(16, 2))
    for name in "MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny":
        keras.utils.set_random_seed(0)
        options = {"input_shape": (_SIDE, _SIDE, 3), "classifier_activation": None}
        model = getattr(keras.applications, name)(weights=None, **options)
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0
        for scale in (each for each in model.weights if "layer_scale" in each.path):
            scale.assign(np.full(scale.shape, 0.3))  # They start near 0, which hides each block.
        model(pictures, training=True)
        yield name, model, [pictures[:1], pictures[1:2]]
    photos = tf.image.resize(load_sample_images().images, (_SIDE, _SIDE), antialias=True).numpy()
    both = np.concatenate([pictures[:2], photos])[:, None]
    yield "EfficientNetB0, trained", efficientnet_b0(keras, _SIDE), list(both)
    tokens = random.integers(1, _VOCABULARY, (2, 1, _TOKENS), np.int32)
    tokens[0, :, 9:] = 0
    yield "BERT", _bert(), list(tokens)


def _bert() -> keras.Model:
    layers, ops = keras.layers, keras.ops
    ids = keras.Input((_TOKENS,), dtype="int32", name="ids")
    positions = np.random.default_rng(0).normal(0, 0.02, (_TOKENS, 128)).astype(np.float32)
    x = layers.LayerNormalization(epsilon=1e-12)(
        layers.Embedding(_VOCABULARY, 128)(ids) + positions
    )
    mask = ops.expand_dims(ops.not_equal(ids, 0), 1)
    for _ in range(4):
        attended = layers.MultiHeadAttention(4, 32)(x, x, attention_mask=mask)
        x = layers.LayerNormalization(epsilon=1e-12)(x + attended)
        widened = layers.Dense(512, "gelu")(x)
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dense(128)(widened))
    return keras.Model(ids, layers.Dense(8)(layers.Dense(128, "tanh")(x[:, 0])))


def _program_outcome(seed: int) -> tuple[str, str]:
    program = StaticProgram(seed)
    with tempfile.TemporaryDirectory() as folder:
        signature = program.run, {"x": tf.TensorSpec(program.shape)}
        source = modules.save(Path(folder), serving_default=signature)
        return outcome(source, program.run, program.inputs())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--count", type=int, default=200, help="of random programs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--no-networks", action="store_true")
    arguments = parser.parse_args()
    if not gpu.has_adapter():
        raise SystemExit("LiteRT finds no GPU adapter; run `make gpu`, which installs one")
    has_failed, tally = False, Counter()
    for name, model, inputs in () if arguments.no_networks else _networks():
        kind, why = outcome(model, model, inputs)
        has_failed |= kind != RIGHT and (name, kind) != (_AMPLIFIES_ROUNDING, _ONLY_FLOAT32)
        if name != "BERT":
            why += f", from rounded pixels alone: {_effect_of_rounded_pixels(model, inputs):.2g}"
        print(f"{name}: {kind} ({why})", flush=True)
    for seed in range(arguments.first, arguments.first + arguments.count):
        kind, why = _program_outcome(seed)
        tally[kind] += 1
        if kind != RIGHT:
            print(f"seed {seed}: {kind} ({why[:300]})", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in tally.most_common()))
    is_short = tally[RIGHT] < _LEAST_SHARE * arguments.count
    return int(has_failed or is_short or PASSED_WHILE_WRONG in tally)


if __name__ == "__main__":
    sys.exit(main())
