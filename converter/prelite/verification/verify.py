"""This module runs a TFLite file and its source on the same calls, and fails unless they agree."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal, TypeVar

from prelite.common.calls import Call, Refusal
from prelite.verification import batches, inputs
from prelite.verification.batches import Batch
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.plan import Planner, Series
from prelite.verification.reference import Source
from prelite.verification.result import CannotVerifyError, Verification
from prelite.verification.running import (
    Answers,
    require_running,
    run_both,
    run_source,
    with_results_of,
)
from prelite.verification.specs import InputSpec
from prelite.verification.verdict import Run, Verdict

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

    def usual_calls(self, mode: str | None) -> list[Call]:
        """Return the calls that a file would be judged on, except the extreme ones.

        The calls of the signatures are interleaved.
        """
        plan = self._first_plan(self.source, mode)
        if not self.samples:
            plan = self._search(
                self.source, mode, plan, run_both(self.source, Batch(plan), None)[0], []
            )
        turns = zip_longest(*(series.calls for series in plan))
        return [call for turn in turns for call in turn if call]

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
        results = [self._verify_batch(file, source, first, early.expected if early else None)]
        for batch in batches.after(first, self.samples or {}):
            results.append(self._verify_batch(file, source, batch, None))
        return batches.combined(results, is_quantized=bool(file.mode))

    def _verify_batch(
        self, file: Candidate, source: Reference, batch: Batch, expected: Future[Answers] | None
    ) -> Verification:
        notes: list[str] = []
        reference: Literal["original", "prepared"] = "original"
        plan = batch.plan
        runs, seconds = run_both(source, batch, file, expected)
        refusal = _missing_kernel(runs)
        if refusal and isinstance(source, FileSource):
            note = "not verified, as LiteRT here lacks the source's Flex or custom ops"
            return Verification("skipped", notes=[note])
        if refusal and refusal.needs_onednn and isinstance(source, Source):
            source = replace(source, worker="onednn")
            runs, seconds = run_both(source, Batch(plan), None)
            if not _missing_kernel(runs):
                notes.append("TensorFlow ran the original on oneDNN, for channels first or groups")
        if self.fallback and (refusal := _missing_kernel(runs)):
            source, reference = self.fallback, "prepared"
            notes.append(
                "compared with the prepared model, as TensorFlow cannot run the original here: "
                + refusal.reason
            )
            runs, seconds = run_both(source, Batch(plan), None)
        if refusal := _missing_kernel(runs):
            raise CannotVerifyError(
                f"cannot verify: TensorFlow cannot run the model here: {refusal.reason}"
            )
        file = replace(file, seconds=seconds)
        if not self.samples:
            better = self._search(source, file.mode, plan, runs, notes)
            for series in (s for s in plan if all(s.signature != b.signature for b in better)):
                require_running(file, [run for run in runs if run.series is series])
            if better != plan:
                runs, seconds = run_both(source, Batch(better), file)
                file = replace(file, seconds=seconds)
        verdict = Verdict(
            file,
            source,
            with_results_of(file, runs),
            self.tolerance,
            is_generated=not self.samples,
            earlier_calls=batch.start,
        )
        signatures = [series.signature for series in plan]
        return verdict.decide(signatures, reference, notes)

    @property
    def _distinct_signatures(self) -> list[str]:
        return [name for name in self.signatures if name not in self.aliases]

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

    def _first_plan(self, source: Reference, mode: str | None) -> list[Series]:
        if self.samples:
            plan = [Series(name, self.samples[name]) for name in self._distinct_signatures]
        else:
            plan = [self._planner(source, mode, name).usual() for name in self._distinct_signatures]
        return list(map(self._with_aliases, plan))

    def _first_batch(self, source: Reference, mode: str | None) -> Batch:
        if not self.samples:
            return Batch(self._first_plan(source, mode))
        batch = batches.first(source, {n: self.samples[n] for n in self._distinct_signatures})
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
