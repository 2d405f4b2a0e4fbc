"""What share of spoiled files the verifier catches, in weights and ops, and on special inputs."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import classifiers
from benchmarks.conversion import MODELS_HOME
from benchmarks.measure import Figure
from fixtures import spoiling
from prelite.common.calls import Call, Refusal
from prelite.driver.attempt import Attempt
from prelite.driver.options import Options
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.driver.workspace import open_workspace
from prelite.runtimes import litert
from prelite.samples import read_arrays
from prelite.verification.result import MismatchError
from prelite.verification.verify import Verifier
from prelite_passes.ir.tfl.signatures import entry_points

_FILES_OF_A_KIND, _FILES_OF_AN_INPUT_KIND = 3, 8
_USERS_CALLS, _REAL_SAMPLES = 400, 12
_NOTICEABLE = 1e-5
_WORSE = 1.1
"""A spoiled file counts only if its error grows by this factor.

Some changes do no harm, such as an offset on all logits.
"""
_QUANTIZED_MODES, _QUANTIZED_SAMPLES = ("int8", "int16x8", "dynamic", "int4"), 100


def measure(folder: Path, rounds: int) -> list[Figure]:
    """Count the spoiled files that are caught. Nothing is timed, so `rounds` is ignored."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    random, tally = np.random.default_rng(0), Counter()
    for label, model, batch_size in _models(folder):
        with open_workspace(model, options := Options(batch_size)) as workspace:
            attempt = TensorFlowAttempt(workspace, options)
            kinds = [*spoiling.KINDS] * _FILES_OF_A_KIND
            for kind, content in _wrong_files(attempt, _calls(attempt), kinds, random):
                tally[_status(attempt, attempt.verifier, content, f"{label}, {kind}")] += 1
    return _figures(tally, "spoiled files that fail")


def measure_calls(folder: Path, rounds: int) -> list[Figure]:
    """Count the caught faults that only well-chosen calls show.

    Faults in the batch are also tried with real samples.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    from fixtures.structured_inputs import MODELS

    random, tally = np.random.default_rng(0), Counter()
    for label, build in MODELS.items():
        model = build()
        calls = [Call("serving_default", each) for each in model.inputs(_USERS_CALLS)]
        samples = [Call("serving_default", each) for each in model.inputs(_REAL_SAMPLES, batch=1)]
        with open_workspace(model.save(folder / label), options := Options()) as workspace:
            attempt = TensorFlowAttempt(workspace, options)
            sampled = replace(attempt.verifier, samples={"serving_default": samples})
            for verifier in attempt.verifier, sampled:
                if (status := verifier.verify(attempt.candidate).status) != "passed":
                    raise RuntimeError(f"the right file of '{label}' is {status}")
            kinds = [*spoiling.INPUT_KINDS] * _FILES_OF_AN_INPUT_KIND
            for kind, content in _wrong_files(attempt, calls, kinds, random):
                tally[_status(attempt, attempt.verifier, content, f"{label}, {kind}")] += 1
                if kind == "batch":
                    tally[_status(attempt, sampled, content, f"{label}, {kind}, samples")] += 1
    return _figures(tally, "files spoiled for some inputs that fail")


def measure_quantized(folder: Path, rounds: int) -> list[Figure]:
    """Count the caught faults in quantized files, in each mode that has scales.

    The models are trained classifiers and untrained networks.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    random, tally = np.random.default_rng(0), Counter()
    rows, others = (each[:_QUANTIZED_SAMPLES] for each in classifiers.digits()[:2])
    calls, data = [Call("serving_default", {"x": row[None]}) for row in others], read_arrays(rows)
    for (label, model), mode in product(_quantizable_models(folder), _QUANTIZED_MODES):
        options = Options(1, quantize=mode)
        with open_workspace(model, options, calibration=data) as workspace:
            attempt = TensorFlowAttempt(workspace, options)
            if (status := attempt.verification.status) != "passed":
                print(f"{label}, {mode}: the right file is {status}", file=sys.stderr)
            kinds = [*spoiling.QUANTIZED_KINDS] * _FILES_OF_A_KIND
            for kind, content in _wrong_files(attempt, calls, kinds, random):
                if _error(attempt, content, calls) > _WORSE * _error(
                    attempt, attempt.content, calls
                ):
                    where = f"{label}, {mode}, {kind}"
                    tally[_status(attempt, attempt.verifier, content, where)] += 1
    return _figures(tally, "spoiled quantized files that fail")[:1]


def _error(attempt: Attempt, content: bytes, calls: list[Call]) -> float:
    sides = (
        attempt.prepared.source.run(calls, fresh=False),
        litert.run("interpreter", content, calls),
    )
    return float(np.linalg.norm([a[k] - b[k] for a, b in zip(*sides, strict=True) for k in a]))


def _quantizable_models(folder: Path) -> Iterator[tuple[str, Path]]:
    import keras

    yield from ((name, classifiers.trained(name, folder)[0]) for name in classifiers.NETWORKS)
    keras.utils.set_random_seed(0)
    for units, activation in (10, "softmax"), (1, "sigmoid"), (1, None), (32, "relu"):
        y = keras.layers.Flatten()(x := keras.Input((8, 8), name="x"))
        for hidden in "relu", "tanh", "relu":
            y = keras.layers.Dense(64, hidden, bias_initializer="random_normal")(y)
        y = keras.layers.Dense(units, activation, bias_initializer="random_normal")(y)
        label = f"dense, {units} {activation or 'linear'}"
        keras.Model(x, y).export(str(folder / label), verbose=False)
        yield label, folder / label


def _figures(tally: Counter, label: str) -> list[Figure]:
    total, caught = tally.total(), tally["failed"] + tally["partial"]
    return [
        Figure(label, "files", tally["failed"], total, 0.95, True, True),
        Figure("that fail or get `partial`", "files", caught, total, 0.99, True, True),
    ]


def _wrong_files(
    attempt: Attempt, calls: list[Call], kinds: Iterable[str], random: np.random.Generator
) -> Iterator[tuple[str, bytes]]:
    """Spoil the file once for each of `kinds`, and keep the distinct results that differ."""
    right = litert.jobs.run("interpreter", attempt.content, calls)
    made = {spoiling.spoiled(attempt.content, kind, random): kind for kind in kinds}
    for content, kind in made.items():
        if content and _differ(right, litert.jobs.run("interpreter", content, calls)):
            yield kind, content


def _models(folder: Path) -> Iterator[tuple[str, Path, int | None]]:
    """Each case of the matrix, with the flavours and the batch sizes taken in turn."""
    from fixtures import matrix

    for number, name in enumerate(matrix.CASES):
        flavours = [flavour for flavour, case in matrix.models() if case == name]
        flavour = flavours[number % len(flavours)]
        model = matrix.Model(flavour, name).save(folder / name)
        yield f"{flavour}/{name}", model, matrix.BATCH_SIZES[number % 2]
    for model in sorted(MODELS_HOME.glob("*/saved_model.pb")):
        yield from ((model.parent.name, model.parent, size) for size in matrix.BATCH_SIZES)


def _calls(attempt: Attempt) -> list[Call]:
    """Return many more calls than the verifier makes, with other values and other sizes."""
    random, calls = np.random.default_rng(1), []
    specs = attempt.prepared.signatures["serving_default"]
    for number in range(24):
        inputs = {}
        for name, value in entry_points(attempt.module)["serving_default"].inputs.items():
            shape = [size or (9 if axis else 2) for axis, size in enumerate(value.type.shape or ())]
            rows, scale = specs[name].index_limit, (0.3, 1, 3)[number % 3]
            values = random.integers(0, rows, shape) if rows else random.normal(0, scale, shape)
            if number % 2 and len(shape) > 1:
                values[:, shape[1] // 2 + 1 :] = 0
            inputs[name] = values.astype(specs[name].dtype)
        calls.append(Call("serving_default", inputs))
    return calls


def _differ(right: list, other: list) -> bool:
    """Whether the outputs differ noticeably.

    A file that no longer runs is too easy, so it does not count.
    """
    if any(isinstance(each, Refusal) for each in other):
        return False
    pairs = ((a[name], b[name]) for a, b in zip(right, other, strict=True) for name in a)
    return not all(
        a.shape == b.shape and np.allclose(a, b, _NOTICEABLE, _NOTICEABLE) for a, b in pairs
    )


def _status(attempt: Attempt, verifier: Verifier, content: bytes, label: str) -> str:
    try:
        status = verifier.verify(replace(attempt.candidate, content=content)).status
    except MismatchError:
        return "failed"
    print(f"{label}: {status}", file=sys.stderr)
    return status
