"""This module runs a quantized stream for far longer than its samples, as its state may drift."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from prelite.common.calls import Call
from prelite.common.lazy import spread
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.verification.candidate import Candidate
from prelite.verification.judge import Limits
from prelite.verification.result import MismatchError
from prelite.verification.streams import Chunker
from prelite.verification.trials import LATE_PARTS, LONG_RUN_FACTOR, Trial
from prelite_passes.quantization.simulation import simulated
from prelite_passes.targets.interpreter import INTERPRETER


def check_long_runs(
    file: Candidate, samples: Mapping[str, Sequence[Call]], limits: Limits
) -> list[str]:
    """Return a note on each stream, or raise `MismatchError` if one drifts.

    The source may take only short sequences, so the file is compared with its float form.
    """
    notes, file = [], file.in_blocks(file.mode)
    for trial in long_runs(file.chunker, samples):
        name, length = trial.calls[0].signature, f"{LONG_RUN_FACTOR} times as long as a sample"
        if file.chunker and file.chunker.streams[name].capacity:
            length += ", or up to its capacity"
        judges = trial.with_results_of(_in_floats(file)).judges(file, limits)
        found = [each for judge in judges for each in judge.comparisons if each.problem]
        if found or not judges:
            problem = f"output {found[0].output} {found[0].problem}" if found else "a call fails"
            message = f"verification failed: late in a stream that is {length}, {problem}"
            error = MismatchError(message, f"signature {name}")
            error.output, error.is_noise = found[0].output if found else "", bool(found)
            raise error
        notes.append(f"{name}: it also holds in a stream that is {length}")
    return notes


def _in_floats(file: Candidate) -> Candidate:
    if file.float_file:
        return file.float_file.in_blocks(file.mode)
    content = write_tflite(simulated(read_tflite(file.content)))
    return replace(file, content=content, runtime=INTERPRETER.name)


def long_runs(chunker: Chunker | None, samples: Mapping[str, Sequence[Call]]) -> list[Trial]:
    """One for each stream whose state could drift. A sliding window forgets its past."""
    trials = []
    for name, stream in chunker.streams.items() if chunker else ():
        own = samples.get(name)
        if own and stream.input_axes and not stream.slides:
            joined = _joined(spread(own, LONG_RUN_FACTOR), stream.input_axes)
            if stream.capacity:
                joined = _first_steps(joined, stream.input_axes, stream.capacity)
            trials.append(Trial(list(spread(own, LATE_PARTS)), long_call=joined))
    return trials


def _first_steps(call: Call, axes: dict[str, int], count: int) -> Call:
    cut = {key: call.inputs[key][(*[slice(None)] * at, slice(count))] for key, at in axes.items()}
    return Call(call.signature, dict(call.inputs) | cut)


def _joined(calls: Sequence[Call], axes: dict[str, int]) -> Call:
    """Inputs without a time axis are those of the first call."""
    (name, axis), *_ = axes.items()
    shapes = [np.delete(call.inputs[name].shape, axis).tolist() for call in calls]
    alike = [
        dict(call.inputs) for call, shape in zip(calls, shapes, strict=True) if shape == shapes[0]
    ]
    steps, parts = LONG_RUN_FACTOR * max(each[name].shape[axis] for each in alike), []
    for inputs in cycle(alike):
        parts.append(inputs)
        if (steps := steps - inputs[name].shape[axis]) <= 0:
            break
    joined = {key: np.concatenate([each[key] for each in parts], at) for key, at in axes.items()}
    return Call(calls[0].signature, alike[0] | joined)
