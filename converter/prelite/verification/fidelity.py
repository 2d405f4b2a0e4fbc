"""This module decides whether a quantized file is the model: do its own scales explain its error?

The file is rebuilt in floats, with the weights that its integers stand for. That *simulation* may
differ from the source by the rounding of the weights alone, and from the file by that of the
activations. What such rounding does to the outputs is learnt by doing it again at random.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from prelite.common.calls import Call, Outcome, Refusal
from prelite.common.lazy import spread
from prelite.formats.tflite.reader import read_tflite
from prelite.formats.tflite.writer import write_tflite
from prelite.verification.candidate import Candidate
from prelite.verification.channels import Channels, Moments, rms
from prelite.verification.judge import Judge, Sample
from prelite.verification.next_tokens import log_softmax
from prelite.verification.variation import Array
from prelite.workers.process import WorkerCrashError
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ops.tfl import STATEFUL, named
from prelite_passes.quantization.simulation import has_quantized_activations, simulated
from prelite_passes.targets.interpreter import INTERPRETER

_CALLS_OF_A_SIGNATURE = 16
_DRAWS, _DEVIATIONS = 24, 5
"""An error is not explained if it is 5 standard deviations beyond the mean of 24 draws."""
_LEEWAY = 1.25
"""The true weights are not spread quite evenly around the stored ones, as the draws are."""
_NEGLIGIBLE = 0.01
"""This fraction of the signal is always allowed: equal weights round alike, not at random."""
_SHARE_OF_ACTIVATION_NOISE = 1 / 3
"""An op that was moved to floats keeps its range's clipping, which no scale shows any more."""
_KERNEL_ERROR = 0.05
"""Integer kernels approximate. In int16, softmax gives each masked score a weight of e⁻¹⁰."""
_LARGEST_LIMIT = 0.35
"""Coarser rounding is no longer random, and the file then has to be judged by its noise alone."""
_FLOAT_ERROR = 1e-4
"""A channel's signal counts as at least this fraction of its value, which floats may be off by."""
_LEAST_PROBABILITY = 1e-20
_DECIDING = named(
    """
    arg_max arg_min ceil floor floor_div floor_mod greater greater_equal less less_equal
    non_max_suppression_v4 non_max_suppression_v5 round sign topk_v2 cast custom
    """
)
"""On real numbers, each of these ops can make a result jump in one call and not in the others."""
_FAULTS = (
    "it is off by {:.0%} of its spread",
    "its gain is off by {:.0%}",
    "it has an offset of {:.0%} of its spread",
)

_Results = list[Array]


class CannotSimulateError(Exception):
    """LiteRT does not run the file in floats, or gives results of other shapes."""


class Fidelity:
    def __init__(self, file: Candidate, calls: Sequence[Call], *, source_rounds: bool) -> None:
        """`source_rounds` says that the source is quantized too, or was trained to be."""
        self._file = replace(file, runtime=INTERPRETER.name)
        self._all_calls = calls
        self._source_rounds = source_rounds
        self._module = read_tflite(file.content)
        self._run = cache(self._run_simulation)

    def fault(self, judge: Judge) -> str | None:
        """Describe what rounding does not explain in this output, if there is anything."""
        output, samples = judge.output, judge.samples
        own = [each for each in samples if each.number in self._numbers and each.expected.size]
        if not own:
            return None
        expected = [each.expected for each in own]
        actual = [each.actual for each in own if each.actual is not None]
        results = partial(self._results, output, own)
        plain = _Comparer(expected, by_median=self._has_jumps)
        if self._source_rounds:
            allowed = _KERNEL_ERROR if has_quantized_activations(self._module) else _NEGLIGIBLE
            return plain.fault(actual, expected, lambda: self._draws(results, rounds=True), allowed)
        exact = results(0, False)
        comparer = partial(_Comparer, expected, by_median=self._has_jumps)
        # Probabilities hide errors where they are near 0 or 1, and their logarithms do not.
        checks = [(comparer(view=_logarithms) if plain.is_of_classes else plain, plain)]
        if judge.scores_tokens and not plain.is_of_classes:
            # What all logits have in common may vary far more than they differ, and hide errors.
            checks.append((relative := comparer(view=_relative_logits), relative))
        for sharp, scale in checks:
            allowed = _NEGLIGIBLE + _SHARE_OF_ACTIVATION_NOISE * scale.size_of_error(actual, exact)
            draws = partial(self._draws, results, rounds=False)
            if found := sharp.fault(exact, expected, draws, allowed):
                return found
        if not has_quantized_activations(self._module):
            return None
        return plain.fault(actual, exact, lambda: self._draws(results, rounds=True), _KERNEL_ERROR)

    @staticmethod
    def _draws(
        results: Callable[[int, bool], _Results], *, rounds: bool
    ) -> Iterator[tuple[_Results, _Results]]:
        return ((results(seed, rounds), results(0, False)) for seed in range(1, _DRAWS + 1))

    @cached_property
    def _numbers(self) -> list[int]:
        """The calls to simulate. A file with a state needs them all, to be in the same state."""
        numbers = range(len(self._all_calls))
        if any(node.op in STATEFUL for each in self._module.functions for node in each.body.nodes):
            return list(numbers)
        if self._file.chunker and self._file.chunker.carries_state:
            return list(numbers)
        signatures = [call.signature for call in self._all_calls]
        own = ([n for n in numbers if signatures[n] == name] for name in set(signatures))
        return sorted(number for each in own for number in spread(each, _CALLS_OF_A_SIGNATURE))

    @cached_property
    def _has_jumps(self) -> bool:
        deciding = (node for node in opcodes.all_operators(self._module) if node.op in _DECIDING)
        operands = (value for node in deciding for value in node.inputs)
        return any(tensors.is_float(value) or value.type.quantization for value in operands)

    def _run_simulation(self, seed: int, rounds: bool) -> dict[int, Outcome]:
        """The seed 0 leaves the weights as they are stored."""
        dither = np.random.default_rng(seed) if seed else None
        content = write_tflite(simulated(self._module, dither, rounds_activations=rounds))
        try:
            outcomes = replace(self._file.in_blocks(self._file.mode), content=content).run(
                [self._all_calls[number] for number in self._numbers]
            )
        except WorkerCrashError as error:
            raise CannotSimulateError(error.message) from None
        return dict(zip(self._numbers, outcomes, strict=True))

    def _results(self, output: str, samples: Sequence[Sample], seed: int, rounds: bool) -> _Results:
        results = []
        for sample in samples:
            if isinstance(outcome := self._run(seed, rounds)[sample.number], Refusal):
                raise CannotSimulateError(outcome.reason)
            if outcome[output].shape != sample.expected.shape:
                raise CannotSimulateError("rounding changes its shape")
            results.append(outcome[output])
        return results


def _logarithms(probabilities: Array) -> Array:
    logarithms = np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=float))
    return np.asarray(logarithms - logarithms.mean(-1, keepdims=True))


def _relative_logits(logits: Array) -> Array:
    return _logarithms(np.exp(log_softmax(logits)))


class _Comparer:
    """Measures the size, the gain and the offset of an error, as fractions of the signal."""

    def __init__(
        self, expected: _Results, *, by_median: bool, view: Callable[[Array], Array] | None = None
    ) -> None:
        """`view` turns the scores of classes into the numbers to compare."""
        self._channels = Channels(expected)
        self._by_median = by_median
        self._transformed = view or np.asarray
        self.is_of_classes = self._channels.are_classes or view is not None
        values = list(map(self._transformed, expected))
        moments = Moments.of(self._channels, values, values)
        centre = moments.origin + moments.means.mean(0)
        self._units = moments.raised_signal + _FLOAT_ERROR * np.abs(centre)
        if self.is_of_classes:
            self._units = rms(self._units)
        self._deviations = [(self._channels.rows(each) - centre) / self._units for each in values]

    def fault(
        self,
        actual: _Results,
        expected: _Results,
        draws: Callable[[], Iterator[tuple[_Results, _Results]]],
        allowed: float = _NEGLIGIBLE,
    ) -> str | None:
        """Draws are made only until they explain the error, which for most files takes one."""
        found, drawn = self._figures(actual, expected), [np.zeros(len(_FAULTS))]
        remaining = draws()
        while (found > allowed + _LEEWAY * np.max(drawn, 0)).any():
            if not (pair := next(remaining, None)):
                break
            drawn.append(self._figures(*pair))
        else:
            return None
        limits = allowed + _LEEWAY * np.mean(drawn[1:], 0) + _DEVIATIONS * np.std(drawn[1:], 0)
        limits[limits > _LARGEST_LIMIT] = np.inf
        if not (found > limits).any():
            return None
        worst = int(np.argmax(found / limits))
        return f"{_FAULTS[worst].format(found[worst])}, and rounding explains {limits[worst]:.0%}"

    def size_of_error(self, actual: _Results, expected: _Results) -> float:
        return float(self._figures(actual, expected)[0])

    def _figures(self, actual: _Results, expected: _Results) -> Array:
        by_call = []
        for *pair, deviations in zip(actual, expected, self._deviations, strict=True):
            got, want = (self._channels.rows(self._transformed(each)) for each in pair)
            errors = (got - want) / self._units
            products = errors**2, errors * deviations, errors, deviations**2
            by_call.append([each.mean() for each in products])
        square, along, offset, signal = (np.median if self._by_median else np.mean)(by_call, 0)
        return np.abs([np.sqrt(square), along / max(signal, 1), offset])
