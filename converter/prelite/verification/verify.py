"""This module runs a TFLite file and its source on the same calls, and fails unless they agree."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TypeVar

from prelite.common.calls import Call, Refusal, numbered
from prelite.verification import batches, inputs
from prelite.verification.batches import Batch
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.held_out import are_enough
from prelite.verification.judge import Limits
from prelite.verification.long_runs import check_long_runs
from prelite.verification.on_the_gpu import check_on_the_gpu
from prelite.verification.plan import Planner, Series
from prelite.verification.quantized import ENOUGH_SAMPLES
from prelite.verification.reference import Source
from prelite.verification.result import CannotVerifyError, MismatchError, Verification
from prelite.verification.running import (
    Answers,
    Run,
    require_running,
    run_both,
    run_source,
    with_results_of,
)
from prelite.verification.specs import InputSpec
from prelite.verification.verdict import Verdict

_CALLS_WHEN_QUANTIZED, _CALLS_WHEN_SLOW = 20, 3
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class EarlyRun:
    """A run of the source that was started before the file existed."""

    mode: str | None
    source: Source
    first: Future[Batch]
    expected: Future[Answers]


@dataclass(frozen=True)
class Verifier:
    """Verifies files against one source."""

    source: Reference
    signatures: Mapping[str, Mapping[str, InputSpec]]
    fallback: Source | None = None
    """The model to compare with if TensorFlow cannot run `source` on a CPU."""
    tolerance: float | None = None
    samples: Mapping[str, Sequence[Call]] | None = None
    """If they are given, these calls of each signature replace the generated ones."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps each signature that shares the subgraph of another signature to that signature."""
    calibration: Mapping[str, Sequence[Call]] = field(default_factory=dict)
    """Further calls that a quantized file has to answer well. They give no figures."""

    def usual_calls(self, mode: str | None) -> dict[str, list[Call]]:
        """Return the generated calls that a file would be judged on, except the extreme ones."""
        plan = self._generated_plan(self.source, mode)
        runs, _ = run_both(self.source, Batch(plan), None)
        calls: dict[str, list[Call]] = {}
        for series in self._search(self.source, mode, plan, runs, []):
            calls.setdefault(series.signature, []).extend(series.calls)
        return {name: numbered(name, own) for name, own in calls.items()}

    def start_source_early(self, mode: str | None) -> EarlyRun:
        """Start running the source in another process, while the file is still being converted."""
        # Aliases are redirected, since TensorFlow takes as long to set one up as to run all calls.
        assert isinstance(self.source, Source), (
            "a TFLite file runs in the same worker as the result"
        )
        source = replace(self.source, worker="second", aliases=self.aliases)
        first = _in_background(lambda: self._first_batch(source, mode))
        expected = _in_background(lambda: run_source(source, first.result()))
        return EarlyRun(mode, source, first, expected)

    def verify(self, file: Candidate, early: EarlyRun | None = None) -> Verification:
        """Compare the file with the source, and raise `MismatchError` if it differs."""
        early = early if early and early.mode == file.mode else None
        source = early.source if early else self.source
        first = early.first.result() if early else self._first_batch(source, file.mode)
        expected = early.expected if early else None
        results = [self._verify_batch(file, source, first, expected, is_first=True)]
        samples = self._distinct(self.samples or {})
        later = batches.split(samples, first.size, skip=1) if first.size else ()
        for batch in later:
            results.append(self._verify_batch(file, source, batch))
        if not file.mode or results[0].status == "skipped":
            return batches.combined(results, needs_all=file.is_for_the_gpu)
        verification = batches.combined(results, needs_all=True)
        doubts = [*self._check_calibration(file, source), *_doubt_few_samples(file, samples)]
        notes = check_long_runs(file, samples, self._limits(file, source))
        status = "partial" if doubts else verification.status
        return replace(verification, status=status, notes=[*verification.notes, *notes, *doubts])

    def _check_calibration(self, file: Candidate, source: Reference) -> Iterator[str]:
        """Raise if the file fails on a calibration sample, and yield the notes on lost ones."""
        if not (samples := self._distinct(self.calibration)):
            return
        size = batches.first(source, samples, is_quantized=True).size
        for batch in batches.split(samples, size):
            try:
                found = replace(self, samples=samples)._verify_batch(file, source, batch)
            except MismatchError as error:
                error.where = f"the calibration data, {error.where}"
                raise
            for lost in found.lost:
                yield f"in the calibration data, {lost.signature}: {lost.output}: {lost}"

    def _verify_batch(
        self,
        file: Candidate,
        source: Reference,
        batch: Batch,
        expected: Future[Answers] | None = None,
        *,
        is_first: bool = False,
    ) -> Verification:
        notes: list[str] = []
        runs, seconds = run_both(source, batch, file, expected)
        if _missing_kernel(runs) and isinstance(source, FileSource):
            note = "not verified, as LiteRT here lacks the source's Flex or custom ops"
            return Verification("skipped", notes=[note])
        if _missing_kernel(runs) and isinstance(source, Source):
            source, runs, seconds = self._run_elsewhere(source, batch.plan, runs, notes)
        file = replace(file, seconds=seconds)
        if not self.samples:
            better = self._search(source, file.mode, batch.plan, runs, notes)
            for series in batch.plan:
                if all(series.signature != each.signature for each in better):
                    require_running(file, [run for run in runs if run.series is series])
            if better != batch.plan:
                runs, seconds = run_both(source, Batch(better), file)
                file = replace(file, seconds=seconds)
        compared, limits = with_results_of(file, runs), self._limits(file, source)
        verdict = Verdict(
            file,
            source,
            compared,
            limits,
            is_generated=not self.samples,
            checks_fidelity=bool(is_first and file.mode and not self.tolerance),
        )
        signatures = [series.signature for series in batch.plan]
        found = verdict.decide(
            signatures, "prepared" if source is self.fallback else "original", notes
        )
        if is_first and file.is_for_the_gpu and found.calls:
            return check_on_the_gpu(found, file, source, compared, limits)
        return found

    def _run_elsewhere(
        self, source: Source, plan: list[Series], runs: list[Run], notes: list[str]
    ) -> tuple[Source, list[Run], float]:
        """Find a way to run a source that lacks a kernel. Return it, as `run_both` its results."""
        if (refusal := _missing_kernel(runs)) and refusal.needs_onednn:
            source = replace(source, worker="onednn")
            runs, seconds = run_both(source, Batch(plan), None)
            if not (refusal := _missing_kernel(runs)):
                notes.append("TensorFlow ran the original on oneDNN, for channels first or groups")
                return source, runs, seconds
        if self.fallback and refusal:
            notes.append(
                "compared with the prepared model, as TensorFlow cannot run the original here: "
                + refusal.reason
            )
            runs, seconds = run_both(self.fallback, Batch(plan), None)
            if not (refusal := _missing_kernel(runs)):
                return self.fallback, runs, seconds
        assert refusal
        message = f"cannot verify: TensorFlow cannot run the model here: {refusal.reason}"
        raise CannotVerifyError(message)

    def _limits(self, file: Candidate, source: Reference) -> Limits:
        has_few = not all(map(are_enough, self._distinct(self.samples or {}).values()))
        return Limits(
            self.tolerance, file.mode, source.properties.precision, has_few_samples=has_few
        )

    def _distinct(self, samples: Mapping[str, Sequence[Call]]) -> dict[str, Sequence[Call]]:
        return {name: calls for name, calls in samples.items() if name not in self.aliases}

    def _with_aliases(self, series: Series) -> Series:
        own = [alias for alias, name in self.aliases.items() if name == series.signature]
        return series.with_aliases(own)

    def _planner(self, source: Reference, mode: str | None, name: str) -> Planner:
        specs = self.signatures[name]
        is_static_and_unmasked = all(
            s.mask_value is None and None not in (s.shape or ()) for s in specs.values()
        )
        count = (
            _CALLS_WHEN_SLOW
            if source.properties.is_slow and is_static_and_unmasked
            else inputs.CALLS
        )
        count = _CALLS_WHEN_QUANTIZED if mode else count
        # Extreme values would be clipped by quantized ranges, and would overflow 16-bit floats.
        is_float32 = not (mode or source.properties.precision)
        return Planner(source, name, specs, count, with_extremes=is_float32)

    def _generated_plan(self, source: Reference, mode: str | None) -> list[Series]:
        names = (name for name in self.signatures if name not in self.aliases)
        return [self._with_aliases(self._planner(source, mode, name).usual()) for name in names]

    def _first_batch(self, source: Reference, mode: str | None) -> Batch:
        if not self.samples:
            return Batch(self._generated_plan(source, mode))
        batch = batches.first(source, self._distinct(self.samples), is_quantized=bool(mode))
        plan = (self._planner(source, mode, s.signature).of_samples(s.calls) for s in batch.plan)
        return replace(batch, plan=list(map(self._with_aliases, plan)))

    def _search(
        self,
        source: Reference,
        mode: str | None,
        plan: list[Series],
        runs: list[Run],
        notes: list[str],
    ) -> list[Series]:
        """Replace each series that is not sufficient. The others stay the same objects."""
        better, unreached = [], source.unreached()
        for series in plan:
            planner = self._planner(source, mode, series.signature)
            own = [run for run in runs if run.series is series]
            usual = [run.expected for run in own if not run.is_extreme]
            is_refused = any(isinstance(run.expected, Refusal) for run in own)
            if planner.is_sufficient(usual) and not is_refused and not unreached:
                better.append(series)
            else:
                found = planner.search()
                better += [*map(self._with_aliases, found[:1]), *found[1:]]
                notes += planner.notes
        return better


def _doubt_few_samples(file: Candidate, samples: Mapping[str, Sequence[Call]]) -> Iterator[str]:
    """Rounding to float16 does not depend on the data, so any samples show what it does."""
    for name, calls in samples.items() if file.mode != "float16" else ():
        is_used_up = file.held_out is not None and all(name != key[0] for key in file.held_out)
        if not are_enough(calls):
            yield f"{name}: too few samples to judge quantization; give {ENOUGH_SAMPLES} or more"
        elif is_used_up:
            yield f"{name}: every sample was needed to quantize, so none could judge; give more"


def _in_background(work: Callable[[], _Result]) -> Future[_Result]:
    result: Future[_Result] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    # The thread is a daemon, so that a failed conversion does not wait for it.
    threading.Thread(target=run, daemon=True).start()
    return result


def _missing_kernel(runs: Sequence[Run]) -> Refusal | None:
    refusals = (run.expected for run in runs if isinstance(run.expected, Refusal))
    return next((refusal for refusal in refusals if refusal.lacks_kernel), None)
