"""This module turns the results of both sides into a status with notes, or an error."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from prelite.common.calls import Refusal, tensors_of
from prelite.verification import replays
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import Comparison, is_inexact, rounded_up
from prelite.verification.dataflow import Port
from prelite.verification.excuses import Excuses
from prelite.verification.fidelity import CannotSimulateError, Fidelity
from prelite.verification.file_source import Reference
from prelite.verification.intermediates import compare_intermediates
from prelite.verification.judge import Judge, Limits, Sample
from prelite.verification.plan import is_free_of_nan
from prelite.verification.result import CheckedCall, LostSamples, MismatchError, Verification
from prelite.verification.running import Run
from prelite_passes.errors import PreliteError
from prelite_passes.targets import RUNTIMES

_MAX_SUGGESTED_TOLERANCE = 0.01
"""A float file that needs a larger tolerance is wrong, so no hint suggests one."""


class Verdict:
    """Judges every output, excuses what is not the file's fault, and sets the status."""

    def __init__(
        self,
        file: Candidate,
        source: Reference,
        runs: Sequence[Run],
        limits: Limits,
        *,
        is_generated: bool,
        checks_fidelity: bool = False,
    ) -> None:
        """`checks_fidelity` also asks whether a quantized file's scales explain its error."""
        self._checks_fidelity = checks_fidelity
        self._file = file
        self._source = source
        self._runs = runs
        self._calls = [run.call for run in runs]
        self._limits = limits
        self._is_generated = is_generated
        self._judges: dict[tuple[str, str], Judge] = {}
        self._notes: list[str] = []
        self._lost: list[LostSamples] = []
        self._is_partial = False
        self._is_another_model = False

    def decide(
        self, signatures: list[str], reference: Literal["original", "prepared"], notes: list[str]
    ) -> Verification:
        """Return the result for these signatures, or raise `MismatchError` if an output differs."""
        self._notes = list(notes)
        unreached = self._source.unreached()
        comparable = {name: self._comparable_calls(name) for name in signatures}
        for name, numbers in comparable.items():
            self._is_partial |= not numbers
            self._judges |= {
                (name, judge.output): judge for judge in self._make_judges(name, numbers)
            }
        wrong_stub_inputs = dict(self._check_stub_inputs())
        excuses = Excuses(self._source, self._runs, self._judges)
        excuses.apply(is_generated=self._is_generated, is_quantized=bool(self._file.mode))
        self._notes += excuses.notes
        self._is_partial |= excuses.is_partial
        outputs = dict(self._judges)  # Inner tensors may take the place of some.
        self._judges |= wrong_stub_inputs
        for key, judge in self._judges.items():
            self._assess(key, judge)
        if self._checks_fidelity:
            self._check_fidelity(outputs)
        for name in sorted(unreached):
            self._notes.append(
                f"no call ran {self._source.properties.branches[name]}{self._advice}"
            )
        if doubts := self._source.properties.narrowing.notes(has_samples=not self._is_generated):
            self._is_partial = True
            self._notes += doubts
        calls = self._checked_calls(sorted(n for numbers in comparable.values() for n in numbers))
        if any(judge.fails for judge in self._judges.values()):
            raise self._mismatch(Verification("failed", reference, calls, self._notes))
        if not calls and any(isinstance(run.actual, Refusal) for run in self._runs):
            return Verification("skipped", notes=self._notes)
        return Verification(
            "partial" if self._is_partial else "passed", reference, calls, self._notes, self._lost
        )

    @property
    def _advice(self) -> str:
        return f"; give {'real' if self._is_generated else 'more varied'} samples with --inputs"

    def _comparable_calls(self, signature: str) -> list[int]:
        """Return the indices of the signature's calls to compare. Raise if a side refused one."""
        own = {n: run for n, run in enumerate(self._runs) if run.series.signature == signature}
        if any(isinstance(run.actual, Refusal) and run.actual.lacks_kernel for run in own.values()):
            note = f"{signature}: not verified, as LiteRT here lacks its Flex or custom ops"
            self._notes.append(note)
            return []
        numbers = [
            n for n, run in own.items() if not run.is_extreme or is_free_of_nan(run.expected)
        ]
        for number in numbers:
            run = self._runs[number]
            if isinstance(run.expected, Refusal):
                message = f"cannot verify: the source model failed: {run.expected.reason}"
                hint = run.expected.remedy or "give --inputs that it takes"
                raise PreliteError(message, self._where(number), hint)
            if isinstance(run.actual, Refusal):
                says = f"{RUNTIMES[self._file.runtime].label} says: {run.actual.reason}"
                error = MismatchError(f"verification failed: {says}", self._where(number))
                error.calls = self._calls[: number + 1]
                raise error
        return numbers

    def _make_judges(self, signature: str, numbers: Sequence[int]) -> Iterator[Judge]:
        runs = {number: self._runs[number] for number in numbers}
        series = list(dict.fromkeys(run.series for run in runs.values()))
        for output in sorted(tensors_of(runs[numbers[0]].expected) or ()) if numbers else ():
            samples = []
            for number, run in runs.items():
                want, got = (tensors_of(side) or {} for side in (run.expected, run.actual))
                place = number, series.index(run.series), run.is_extreme
                is_held_out = not run.is_extreme and run.call.key in (self._file.held_out or ())
                samples.append(
                    Sample(*place, want[output], got.get(output), is_held_out=is_held_out)
                )
            is_angle = (signature, output) in self._source.properties.dataflow.angles
            sizes = self._file.vocabularies.get((signature, output), ()) if self._file.mode else ()
            limits = replace(self._limits, is_angle=is_angle, vocabularies=sizes)
            yield Judge(output, samples, limits)

    def _check_stub_inputs(self) -> Iterator[tuple[tuple[str, str], Judge]]:
        """Compare a stub's inputs if its outputs differ, and yield the judges that fail."""
        for key, stub in self._source.properties.stubs.items():
            if key not in self._judges or not self._judges[key].fails:
                continue
            judge, self._is_partial = self._judges.pop(key), True
            before = compare_intermediates(self._file, self._source, self._calls, key[0], judge)
            note = f"{key[0]}: '{stub}' is not verified, as its body does not define its fused op"
            if before and not any(each.fails for each in before.judges):
                note += "; its inputs match"
            elif before and before.has_same_ops:
                yield key, self._renumber(next(each for each in before.judges if each.fails), judge)
            self._notes += [] if note in self._notes else [note]

    def _assess(self, key: tuple[str, str], judge: Judge) -> None:
        """Record how conclusive the comparison of one output is, in the notes and the status."""
        label = f"{key[0]}: {judge.output}"
        random = sum(each.is_random for each in judge.samples)
        if random:
            self._notes.append(f"{label} is random, and was not compared, on {random} calls")
        if random == len(judge.samples):
            self._is_partial = True
        elif judge.fails:
            self._excuse_near_ties(key, judge)
        elif key not in self._source.properties.input_independent and not judge.is_informative():
            self._check_uninformative(key, judge)
        elif judge.low_snr_channels:
            self._is_partial = True
            lost = f"{judge.low_snr_channels} weak channels have a ratio below 3 dB"
            self._notes.append(f"{label}: {judge.summary}, but {lost}")
        elif judge.lost_calls:
            self._is_partial = True
            samples = [self._runs[number].call.sample for number in judge.lost_calls]
            self._lost.append(LostSamples(key[0], judge.output, samples))
            self._notes.append(f"{label}: {judge.summary}, but {self._lost[-1]}")
        elif judge.summary:
            self._notes.append(f"{label}: {judge.summary}")

    def _check_fidelity(self, outputs: Mapping[Port, Judge]) -> None:
        """Fail each float output whose error the file's own scales do not explain."""
        calls = [run.call for run in self._runs if not run.is_extreme]
        rounds = self._source.properties.rounds_activations
        fidelity = Fidelity(self._file, calls, source_rounds=rounds)
        for key, judge in outputs.items():
            # A call has no limit if it is random, or if its shape or its NaNs differ.
            is_measured = all(each.limit for each in judge.comparisons)
            if not (is_measured and is_inexact(judge.samples[0].expected)):
                continue
            try:
                if fault := fidelity.fault(judge):
                    judge.reject(f"is not the model's: {fault}")
                    self._judges[key], self._is_another_model = judge, True
            except CannotSimulateError as error:
                self._is_partial = True
                why = f"its error could not be held against the file's scales ({error})"
                self._notes.append(f"{key[0]}: {judge.output}: {why}")

    def _excuse_near_ties(self, key: tuple[str, str], judge: Judge) -> None:
        """Accept a quantized file's discrete output if the floats that it is computed from pass."""
        if not self._file.mode or self._limits.tolerance or is_inexact(judge.samples[0].expected):
            return
        before = compare_intermediates(self._file, self._source, self._calls, key[0], judge)
        if before and not any(each.fails for each in before.judges):
            self._judges[key] = self._renumber(before.judges[0], judge)
            self._notes.append(
                f"{key[0]}: {judge.output}: {judge.summary}, because nearly equal values change "
                f"order; before its {before.op}: {before.judges[0].summary}"
            )

    def _check_uninformative(self, key: tuple[str, str], judge: Judge) -> None:
        """Compare the tensor before an uninformative output, or else make the status partial."""
        label = f"{key[0]}: {judge.output} {_why_uninformative(judge)}"
        before = compare_intermediates(self._file, self._source, self._calls, key[0], judge)
        if before and before.judges[0].is_informative():
            inner = before.judges[0]
            if not inner.fails:
                self._notes.append(f"{label}, so the tensor before its {before.op} was compared")
                return
            if before.has_same_ops and inner.mostly_mismatched and _exceeds_rounding(inner):
                self._notes.append(f"{label}, and the tensor before its {before.op} differs")
                self._judges[key] = self._renumber(inner, judge)
                return
        self._is_partial = True
        self._notes.append(f"{label}, so a wrong file might have passed{self._advice}")

    def _renumber(self, inner: Judge, outer: Judge) -> Judge:
        """Give the samples of `inner` the call numbers of those of `outer`."""
        for own, sample in zip(inner.samples, outer.samples, strict=False):
            own.number = sample.number
        return inner

    def _comparisons(self) -> Iterator[tuple[int, Comparison]]:
        for judge in self._judges.values():
            numbers = (sample.number for sample in judge.samples)
            yield from zip(numbers, judge.comparisons, strict=True)

    def _checked_calls(self, numbers: Sequence[int]) -> list[CheckedCall]:
        calls = {n: CheckedCall(self._calls[n].signature, self._shapes(n), []) for n in numbers}
        for number, comparison in self._comparisons():
            calls[number].outputs.append(comparison)
        return list(calls.values())

    def _shapes(self, number: int) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._calls[number].inputs.items()}

    def _where(self, number: int) -> str:
        signature = self._calls[number].signature
        count = sum(call.signature == signature for call in self._calls[: number + 1])
        count = count if (sample := self._calls[number].sample) is None else sample + 1
        inputs = ", ".join(f"{name} {list(shape)}" for name, shape in self._shapes(number).items())
        return f"signature {signature}, call {count} ({inputs or 'no inputs'})"

    def _mismatch(self, verification: Verification) -> MismatchError:
        wrong = [(number, each) for number, each in self._comparisons() if each.problem]
        number, worst = max(wrong, key=lambda pair: pair[1].excess)
        if self._file.mode and worst.limit:  # A quantized file's calls may share one comparison.
            judge = next(each for each in self._judges.values() if worst in each.comparisons)
            failing = judge.failing_calls()
            number = next((n for n in judge.worst_calls() if n in failing), number)
        problems = [f"output {each.output} {each.problem}" for n, each in wrong if n == number]
        message = f"verification failed: {', '.join(problems)}"
        error = MismatchError(message, self._where(number), self._tolerance_hint())
        error.verification, error.output = verification, worst.output
        error.is_noise = bool(self._file.mode) and not self._is_another_model
        error.calls = self._calls[: number + 1]
        return error

    def _tolerance_hint(self) -> str:
        needed = [judge.passing_tolerance() for judge in self._judges.values()]
        if None in needed or self._is_another_model:
            return ""
        least = max(each or 0 for each in needed)
        if not (self._file.mode or self._limits.tolerance or least <= _MAX_SUGGESTED_TOLERANCE):
            return ""
        return f"if that error is acceptable, pass --tolerance {rounded_up(least * 1.01)}"


def _exceeds_rounding(judge: Judge) -> bool:
    """Return whether the error is too large for rounding. Intermediate tensors get no replays."""
    return max(each.excess for each in judge.comparisons) > replays.ROUNDING_FACTOR


def _why_uninformative(judge: Judge) -> str:
    values = [each.expected for each in judge.samples if not each.is_extreme]
    if not any(each.size for each in values):
        return "is empty on every call"
    if is_inexact(values[0]) and not any(np.isfinite(each).any() for each in values):
        return "is not finite on any call"
    if any(each.rounding_allowance.any() for each in judge.samples):
        return "depends on rounding too much"
    return "hardly varies from call to call"
