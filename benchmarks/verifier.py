"""What share of spoiled files the verifier catches, on the recurrent matrix and trained models."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.conversion import MODELS_HOME
from benchmarks.measure import Figure
from fixtures import spoiling
from prelite.common.calls import Call, Refusal
from prelite.driver.attempt import Attempt
from prelite.driver.options import Options
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.driver.workspace import open_workspace
from prelite.runtimes import litert
from prelite.verification.result import MismatchError
from prelite_passes.ir.tfl.signatures import entry_points

_FILES_OF_A_KIND = 3
_NOTICEABLE = 1e-5


def measure(folder: Path, rounds: int) -> list[Figure]:
    """One round whatever `rounds` says: nothing is timed."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    random, tally = np.random.default_rng(0), Counter()
    for label, model, batch_size in _models(folder):
        with open_workspace(model, options := Options(batch_size)) as workspace:
            attempt = TensorFlowAttempt(workspace, options)
            calls = _calls(attempt)
            right = litert.jobs.run("interpreter", attempt.content, calls)
            for kind in spoiling.KINDS:
                made = (
                    spoiling.spoiled(attempt.content, kind, random) for _ in range(_FILES_OF_A_KIND)
                )
                for content in filter(None, dict.fromkeys(made)):
                    if _differ(right, litert.jobs.run("interpreter", content, calls)):
                        tally[status := _status(attempt, content)] += 1
                        if status != "failed":
                            print(f"{label}, {kind}: {status}", file=sys.stderr)
    total, caught = tally.total(), tally["failed"] + tally["partial"]
    return [
        Figure("spoiled files that fail", "files", tally["failed"], total, 0.95, True, True),
        Figure("that fail or get `partial`", "files", caught, total, 0.99, True, True),
    ]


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
    """Apart from the verifier's own: other values, other sizes, and many more."""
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
    """A file that no longer runs is too easy to count."""
    if any(isinstance(each, Refusal) for each in other):
        return False
    pairs = ((a[name], b[name]) for a, b in zip(right, other, strict=True) for name in a)
    return not all(np.allclose(a, b, _NOTICEABLE, _NOTICEABLE) for a, b in pairs)


def _status(attempt: Attempt, content: bytes) -> str:
    try:
        return attempt.verifier.verify(replace(attempt.candidate, content=content)).status
    except MismatchError:
        return "failed"
