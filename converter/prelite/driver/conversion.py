"""One conversion: attempts until one will do, and the report on it."""

from dataclasses import dataclass, field, replace

from prelite.driver.attempt import Attempt
from prelite.driver.attempts import Attempts, OtherForms, Proposer, unfuse_if_objected
from prelite.driver.fastest import Race
from prelite.driver.report import Blocker, Report
from prelite.driver.reporting import deployment, micro_needs, report_on
from prelite.driver.workspace import Workspace
from prelite.runtimes.litert import LITERT
from prelite.verification.result import MismatchError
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
    attempts, race, others = Attempts(workspace, workspace.options), Race(), OtherForms()
    try:
        attempt = _settle(attempts, [race.propose, unfuse_if_objected], others)
        verification, micro = attempt.verification, micro_needs(attempt)
    except UsageError:
        raise
    except PreliteError as error:
        blocker = Blocker(error.message, error.where, error.hint)
        error.report = replace(report_on(attempts.latest), blockers=[blocker])
        if isinstance(error, MismatchError):
            error.report = replace(error.report, verification=error.verification)
        raise
    if others.first and isinstance(failure := others.first.outcome, MismatchError):
        (form,) = attempt.options.forms.entries()
        note = f"converted with --recurrent {form}, since with the default form {failure.message}"
        verification = replace(verification, notes=[note, *verification.notes])
    report = replace(report_on(attempt), verification=verification, micro=micro)
    report = replace(report, deployment=deployment(attempt))
    if FASTEST in workspace.options.forms:
        flags = [word for each in attempt.options.forms.entries() for word in ("--recurrent", each)]
        report = replace(report, timings=race.timings, reproduce=flags)
    return Conversion(attempt.content, report)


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
