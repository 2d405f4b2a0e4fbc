"""Building the quantized files that the search considers, and measuring their errors."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np

from prelite.common.calls import Call, SampleKey, count_bytes
from prelite.common.lazy import spread
from prelite.formats.tflite.writer import write_tflite
from prelite.quantization.recipe import Recipe
from prelite.verification.batches import batch_size, split
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import is_inexact
from prelite.verification.deadlines import deadline_after
from prelite.verification.judge import Judge, Limits
from prelite.verification.long_runs import long_runs
from prelite.verification.trials import Trial
from prelite.verification.variation import real
from prelite_passes.ir import Module

MARGIN = 0.8
"""A file may use 80% of the error limit, which leaves room for unseen samples."""
_MARGIN_ON_ALL_SAMPLES = 0.9
"""The share of the limit that a file may use when it is tried on every sample.

There, only the differences between runtimes, and from the source, need room.
"""
_CALLS_TO_SEARCH, _CALLS_TO_RANK = 64, 8
_MUCH_LONGER = 8
_ERROR_OF_A_FAILED_RUN = 1e12


class ErrorMeter:
    """Compares quantized files with the float one, on some of the samples that are not held out."""

    def __init__(
        self,
        float_file: Candidate,
        samples: Mapping[str, Sequence[Call]],
        limits: Limits,
        optimize: Callable[[Module], object] | None = None,
        *,
        is_generated: bool = False,
    ) -> None:
        """Run the float file on the samples, for the results to compare with.

        `optimize` is what will be done to the final file. It moves some ops back to floats.
        """
        self.limits = limits
        self.held_out = frozenset(float_file.held_out or ())
        """The samples that are left out, for as long as the file suits them."""
        self._is_generated = is_generated
        self._optimize = optimize
        self._file = replace(float_file, runtime="interpreter")
        self._samples = samples
        self._calls_to_rank = _CALLS_TO_RANK
        own = ([c for c in calls if c.key not in self.held_out] for calls in samples.values())
        turns = zip_longest(*(spread(calls, _CALLS_TO_SEARCH) for calls in own))
        start, calls = time.perf_counter(), [call for turn in turns for call in turn if call]
        calls = _longest_last(calls) if float_file.is_stream else calls
        self._trial = Trial(calls).with_results_of(self._file)
        self._long_runs: list[Trial] = []
        """The long runs in which a choice has drifted. They are too slow to try without need."""
        self.deadline = deadline_after(time.perf_counter() - start, len(calls))
        """The seconds that one call of any form of the file may take."""
        self._file = replace(self._file, seconds=self.deadline)
        self.refusal = self._trial.refusal
        """Why the float file does not run, if it does not. Then every layer is quantized."""

    @property
    def can_measure(self) -> bool:
        return bool(self._trial.calls) and not self.refusal

    @property
    def chunks(self) -> Sequence[Call]:
        """The calls that errors are measured on, in the chunks that the file takes."""
        calls = self._trial.calls
        return self._file.chunker.split(calls) if self._file.chunker else calls

    def build(self, recipe: Recipe, in_float: Collection[str]) -> Candidate:
        module = recipe.build(in_float)
        if self._optimize:
            self._optimize(module)
        return replace(self._file, content=write_tflite(module))

    def excess(self, recipe: Recipe, in_float: Collection[str]) -> float:
        """Return the file's worst error, as a multiple of its limit."""
        file = self.build(recipe, in_float)
        trials = self._trial, *self._long_runs
        return max(_excess(trial.judges(file, self.limits)) for trial in trials)

    def squared_error(self, recipe: Recipe, in_float: Collection[str]) -> float:
        """Return the file's squared error on a few calls, by which layers are ranked."""
        file = self.build(recipe, in_float)
        trials = self._trial.first(self._calls_to_rank), *self._long_runs
        judged = [trial.judges(file, self.limits) for trial in trials]
        error = sum(sum(map(_squared_error, each)) if each else math.inf for each in judged)
        return min(_ERROR_OF_A_FAILED_RUN, error)

    def add_trials(self, calls: Sequence[Call], long_runs: Sequence[Trial]) -> None:
        """Measure with these from now on. The calls come first, so that they rank layers too."""
        self._long_runs += long_runs
        if calls:
            self._calls_to_rank += len(calls)
            self._trial = Trial([*calls, *self._trial.calls]).with_results_of(self._file)

    def drifting_streams(self, file: Candidate) -> list[Trial]:
        """Return the long runs in which this file errs too much, and that are not yet trials.

        Attention's cache does not drift. A long run of random tokens only takes a language model
        far from any text, where it errs several times as much, so that run is left out.
        """
        known = {trial.calls[0].signature for trial in self._long_runs}
        if self._is_generated and file.chunker:
            attending = {name for name, each in file.chunker.streams.items() if each.has_attention}
            known |= attending & {name for name, _ in self._trial.vocabularies}
        others = {name: calls for name, calls in self._samples.items() if name not in known}
        trials = (each.with_results_of(self._file) for each in long_runs(file.chunker, others))
        return [each for each in trials if _excess(each.judges(file, self.limits)) > MARGIN]

    def sweep(self, file: Candidate) -> tuple[list[Call], list[Call]]:
        """Try the file on every sample, and return two lists of samples.

        The first has the worst samples that the search lacks, if the file errs too much on them.
        The second has those whose error stands out, as a range probably clips them.
        """
        known = {call.key for call in self._trial.calls}
        if len(known) == sum(map(len, self._samples.values())):
            return [], []
        example = self._trial.calls[0], self._trial.expected[0]
        worst, outlying = dict[SampleKey, Call](), dict[SampleKey, Call]()
        for batch in split(self._samples, batch_size(self._samples, *example, is_quantized=True)):
            calls = [call for series in batch.plan for call in series.calls]
            trial = Trial(calls, held_out=self.held_out).with_results_of(self._file)
            for judge in trial.judges(file, self.limits):
                outlying |= {calls[n].key: calls[n] for n in judge.outlying_calls}
                if _excess([judge]) > _MARGIN_ON_ALL_SAMPLES:
                    ranked = (calls[n] for n in (*judge.lost_calls, *judge.worst_calls()))
                    new = {call.key: call for call in ranked if call.key not in known}
                    worst |= islice(new.items(), min(_CALLS_TO_RANK, math.ceil(len(new) / 4)))
        return list(worst.values())[:_CALLS_TO_SEARCH], list(outlying.values())


def _longest_last(calls: Sequence[Call]) -> list[Call]:
    """Return the calls with the unusually long ones last.

    Layers are ranked on the first calls, where one long sequence would take most of the time.
    """
    sizes = [count_bytes(call.inputs) for call in calls]
    usual = _MUCH_LONGER * np.median(sizes or [0])
    return [calls[at] for at in sorted(range(len(calls)), key=lambda at: bool(sizes[at] > usual))]


def _excess(judges: Sequence[Judge]) -> float:
    """The worst output's error, as a multiple of its limit. Any other fault exceeds 1."""
    ratios = (
        max(each.excess, 1.01 * bool(each.problem or judge.low_snr_channels or judge.lost_calls))
        for judge in judges
        for each in judge.comparisons
    )
    return max(ratios, default=math.inf)


def _squared_error(judge: Judge) -> float:
    """The mean squared error over each channel's variance. It is steadier than the worst error.

    A language model's divergence is such a mean already.
    """
    if all(each.kl_divergence is not None for each in judge.comparisons):
        return judge.comparisons[0].error
    pairs = [
        (each.expected, each.actual)
        for each in judge.samples
        if each.actual is not None and each.actual.shape == each.expected.shape
    ]
    if len(pairs) < len(judge.samples) or not is_inexact(pairs[0][0]):
        return float(np.mean([min(each.excess, 100) for each in judge.comparisons]))
    last_sizes = {want.shape[-1:] for want, _ in pairs} - {()}
    channels = max(1, pairs[0][0].shape[-1]) if len(last_sizes) == 1 else 1
    want, got = (
        np.concatenate([real(each).reshape(-1, channels) for each in side]).astype(float)
        for side in zip(*pairs, strict=True)
    )
    if not len(want):
        return 0.0
    variance = want.var(0) + 1e-3 * np.median(want.var(0)) + 1e-30
    if judge.is_of_classes:  # A rare class hardly varies, and would otherwise decide alone.
        variance = variance.mean()
    return float((((got - want) ** 2).mean(0) / variance).mean())
