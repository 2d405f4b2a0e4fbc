"""This module makes the calls of a batch in the source and in the file, within their deadlines."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from prelite.common.calls import Call, Outcome, Refusal
from prelite.runtimes.litert import LITERT
from prelite.verification.batches import Batch
from prelite.verification.candidate import Candidate
from prelite.verification.deadlines import deadline_after, first_deadline
from prelite.verification.file_source import Reference
from prelite.verification.plan import Series, calls_in_order
from prelite.verification.result import MismatchError
from prelite.workers.process import WorkerCrashError, WorkerTimeoutError
from prelite_passes.targets import RUNTIMES


@dataclass(frozen=True)
class Answers:
    """The source's results for a batch."""

    outcomes: list[Outcome]
    deadline: float
    """The seconds that the file may take for one call."""


@dataclass(frozen=True)
class Run:
    """One call with the results of both sides. `actual` is None until the file has run."""

    series: Series
    call: Call
    is_extreme: bool
    expected: Outcome
    actual: Outcome | None


def run_source(source: Reference, batch: Batch) -> Answers:
    calls, start = [call for _, call, _ in calls_in_order(batch.plan)], time.perf_counter()
    outcomes = [*batch.known, *source.run(calls[len(batch.known) :], fresh=not batch.known)]
    seconds = batch.known_seconds + time.perf_counter() - start
    return Answers(outcomes, deadline_after(seconds, len(calls)))


def run_both(
    source: Reference, batch: Batch, file: Candidate | None, early: Future[Answers] | None = None
) -> tuple[list[Run], float]:
    """Run the source, and the file meanwhile if that is safe. Also return the file's deadline.

    Both start fresh and get the same calls, so their states agree.
    """
    steps = list(calls_in_order(batch.plan))
    actual: Sequence[Outcome | None] = [None] * len(steps)
    with ThreadPoolExecutor(1) as thread:
        pending = None
        if file and not source.may_not_end:  # Otherwise the source first shows which calls end.
            hurried = replace(file, seconds=first_deadline(file.content, may_not_end=True))
            pending = thread.submit(hurried.run, [call for _, call, _ in steps])
        try:
            answers = early.result() if early else run_source(source, batch)
            # Inputs that the source rejects may crash LiteRT, which is not the file's fault.
            is_rejected = any(isinstance(each, Refusal) for each in answers.outcomes)
            # A file that was too slow runs again later, with the deadline that the source sets.
            excused = WorkerCrashError if is_rejected else WorkerTimeoutError
            if pending and not isinstance(pending.exception(), excused):
                actual = pending.result()
        finally:
            if pending and not pending.done():
                LITERT.stop()
    pairs = zip(answers.outcomes, actual, strict=True)
    return [Run(*step, *pair) for step, pair in zip(steps, pairs, strict=True)], answers.deadline


def with_results_of(file: Candidate, runs: Sequence[Run]) -> Sequence[Run]:
    """Run the file if it has not run yet. A sample that the source rejects is reported first."""
    is_rejected = any(isinstance(run.expected, Refusal) and not run.is_extreme for run in runs)
    if is_rejected or all(run.actual is not None for run in runs):
        return runs
    try:
        actual = file.run([run.call for run in runs])
    except WorkerTimeoutError as error:
        raise MismatchError(f"verification failed: {error.message}") from None
    return [replace(run, actual=each) for run, each in zip(runs, actual, strict=True)]


def require_running(file: Candidate, runs: Sequence[Run]) -> None:
    """Raise `MismatchError` if the file runs none of these calls, which its source rejects."""
    rejections = [run.expected for run in runs if isinstance(run.expected, Refusal)]
    if not rejections or any(each.is_timeout for each in rejections):
        return  # The inputs keep a loop running, and would do so in the file too.
    reasons = []
    for run in runs:
        try:
            outcome = file.run([run.call])[0] if run.actual is None else run.actual
        except WorkerCrashError as error:
            outcome = Refusal(error.message, lacks_kernel=False)
        if not isinstance(outcome, Refusal) or outcome.lacks_kernel:
            return
        reasons.append(outcome.reason)
    raise MismatchError(
        "verification failed: neither the file nor its source runs on any generated input; "
        f"{RUNTIMES[file.runtime].label} says: {reasons[0]}; "
        f"the source says: {rejections[0].reason}",
        f"signature {runs[0].series.signature}",
        rejections[0].remedy
        or "if the model needs special inputs, give real samples with --inputs",
    )
