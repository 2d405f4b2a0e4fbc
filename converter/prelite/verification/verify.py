"""This module runs a TFLite file and its source on the same calls, and fails unless they agree."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal

from prelite.common.calls import Call, Outcome, Refusal
from prelite.runtimes.litert import LITERT
from prelite.verification import inputs
from prelite.verification.candidate import Candidate
from prelite.verification.file_source import FileSource, Reference
from prelite.verification.plan import Planner, Series, calls_in_order
from prelite.verification.reference import Source
from prelite.verification.result import CannotVerifyError, Verification
from prelite.verification.specs import InputSpec
from prelite.verification.verdict import Run, Verdict

_CALLS_WHEN_QUANTIZED, _CALLS_WHEN_SLOW = 20, 3


@dataclass(frozen=True)
class EarlyRun:
    """A run of the source that was started before the file existed."""

    mode: str | None
    source: Source
    plan: list[Series]
    expected: Future[list[Outcome]]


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
            plan = self._search(self.source, mode, plan, _run(self.source, plan, None), [])
        turns = zip_longest(*(series.calls for series in plan))
        return [call for turn in turns for call in turn if call]

    def start_source_early(self, mode: str | None) -> EarlyRun:
        """Start running the source in another process, while the file is still being converted."""
        # Aliases are redirected, since TensorFlow takes as long to set one up as to run all calls.
        assert isinstance(self.source, Source), (
            "a TFLite file runs in the same worker as the result"
        )
        source = replace(self.source, worker="second", aliases=self.aliases)
        plan = self._first_plan(source, mode)
        calls = [call for _, call, _ in calls_in_order(plan)]
        expected: Future[list[Outcome]] = Future()

        def work() -> None:
            try:
                expected.set_result(source.run(calls))
            except Exception as error:
                expected.set_exception(error)

        # The thread is a daemon, so that a failed conversion does not wait for it.
        threading.Thread(target=work, daemon=True).start()
        return EarlyRun(mode, source, plan, expected)

    def verify(self, file: Candidate, early: EarlyRun | None = None) -> Verification:
        """Compare the file with the source, and raise `MismatchError` if it differs."""
        notes: list[str] = []
        reference: Literal["original", "prepared"] = "original"
        early = early if early and early.mode == file.mode else None
        source = early.source if early else self.source
        plan = early.plan if early else self._first_plan(source, file.mode)
        # If a loop may never end, the source runs first, because only it has a timeout.
        runs = _run(source, plan, None if source.may_not_end else file, early)
        refusal = _missing_kernel(runs)
        if refusal and isinstance(source, FileSource):
            note = "not verified, as LiteRT here lacks the source's Flex or custom ops"
            return Verification("skipped", notes=[note])
        if refusal and refusal.needs_onednn and isinstance(source, Source):
            source = replace(source, worker="onednn")
            if not _missing_kernel(runs := _run(source, plan, None)):
                notes.append("TensorFlow ran the original on oneDNN, for channels first or groups")
        if self.fallback and (refusal := _missing_kernel(runs)):
            source, reference = self.fallback, "prepared"
            notes.append(
                "compared with the prepared model, as TensorFlow cannot run the original here: "
                + refusal.reason
            )
            runs = _run(source, plan, None)
        if refusal := _missing_kernel(runs):
            raise CannotVerifyError(
                f"cannot verify: TensorFlow cannot run the model here: {refusal.reason}"
            )
        if (
            not self.samples
            and (better := self._search(source, file.mode, plan, runs, notes)) != plan
        ):
            runs = _run(source, better, file)
        elif any(run.actual is None for run in runs):
            actual = file.run([run.call for run in runs])
            runs = [replace(run, actual=each) for run, each in zip(runs, actual, strict=True)]
        verdict = Verdict(file, source, runs, self.tolerance, is_generated=not self.samples)
        return verdict.decide(self._distinct_signatures, reference, notes)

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


def _run(
    source: Reference, plan: Sequence[Series], file: Candidate | None, early: EarlyRun | None = None
) -> list[Run]:
    """Run the plan on both sides. They start fresh and get the same calls, so states agree."""
    steps = list(calls_in_order(plan))
    calls = [call for _, call, _ in steps]
    actual: Sequence[Outcome | None] = [None] * len(calls)
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(file.run, calls) if file else None
        try:
            expected = early.expected.result() if early else source.run(calls)
            # Inputs that the source rejects may crash LiteRT, which is not the file's fault.
            is_rejected = any(isinstance(each, Refusal) for each in expected)
            if pending and not (pending.exception() and is_rejected):
                actual = pending.result()
        finally:
            if pending and not pending.done():
                LITERT.stop()
    pairs = zip(expected, actual, strict=True)
    return [Run(*step, *pair) for step, pair in zip(steps, pairs, strict=True)]


def _missing_kernel(runs: Sequence[Run]) -> Refusal | None:
    refusals = (run.expected for run in runs if isinstance(run.expected, Refusal))
    return next((refusal for refusal in refusals if refusal.lacks_kernel), None)
