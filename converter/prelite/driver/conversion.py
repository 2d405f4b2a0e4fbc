"""One conversion: attempts until one is good enough, and the report on that one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from prelite.driver.attempt import NO_VERIFY, Attempt
from prelite.driver.attempts import Attempts, OtherForms, Proposer, unfuse_if_objected
from prelite.driver.fastest import Race
from prelite.driver.file_attempt import FileAttempt
from prelite.driver.report import Blocker, Report
from prelite.driver.reporting import final_report, report_on
from prelite.driver.workspace import Workspace
from prelite.runtimes.litert import LITERT
from prelite.verification.result import CannotVerifyError, MismatchError
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.recurrent.forms import FASTEST


@dataclass(frozen=True)
class Conversion:
    """The bytes of a TFLite file, and the report on it."""

    content: bytes = field(repr=False)
    report: Report


def run_conversion(workspace: Workspace) -> Conversion:
    """Any error but wrong usage is raised with the report so far, as its `report`."""
    LITERT.start()
    if not workspace.is_tflite:
        return _convert_tensorflow(workspace)
    attempt = FileAttempt(workspace, workspace.options)
    with _reporting_failure(lambda: attempt):
        report = final_report(attempt)
    return Conversion(attempt.content, report)


def _convert_tensorflow(workspace: Workspace) -> Conversion:
    attempts, race, others = Attempts(workspace, workspace.options), Race(), OtherForms()
    with _reporting_failure(lambda: attempts.latest):
        attempt = _settle(attempts, [race.propose, unfuse_if_objected], others)
        report = final_report(attempt)
    if others.first and isinstance(failure := others.first.outcome, MismatchError):
        (form,) = attempt.options.forms.entries()
        note = f"converted with --recurrent {form}, since with the default form {failure.message}"
        notes = [note, *report.verification.notes]
        report = replace(report, verification=replace(report.verification, notes=notes))
    if FASTEST in workspace.options.forms:
        flags = [word for each in attempt.options.forms.entries() for word in ("--recurrent", each)]
        report = replace(report, timings=race.timings, reproduce=flags)
    return Conversion(attempt.content, report)


@contextmanager
def _reporting_failure(latest: Callable[[], Attempt]) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except PreliteError as error:
        if isinstance(error, CannotVerifyError):
            error.hint = ", or ".join(filter(None, [error.hint, NO_VERIFY]))
        blocker = Blocker(error.message, error.where, error.hint)
        error.report = replace(report_on(latest()), blockers=[blocker])
        if isinstance(error, MismatchError):
            error.report = replace(error.report, verification=error.verification)
        raise


def _settle(attempts: Attempts, proposers: list[Proposer], others: OtherForms) -> Attempt:
    """If no other form does better, the first failure is the one to report."""
    try:
        attempt = attempts.settle([*proposers, others.propose])
        if others.first is None or not isinstance(attempt.outcome, MismatchError):
            return attempt
    except PreliteError:
        if others.first is None:
            raise
    attempts.latest = others.first
    return others.first
