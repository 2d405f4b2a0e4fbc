"""Running a conversion: attempts are made until one is accepted, and that one is reported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from prelite.driver.attempt import NO_VERIFY, Attempt
from prelite.driver.attempts import Attempts, FallbackForms, Proposer, unfuse_if_unsupported
from prelite.driver.fastest import FormBenchmark
from prelite.driver.file_attempt import FileAttempt
from prelite.driver.optimizing import RewriteSearch
from prelite.driver.options import Options
from prelite.driver.report import Blocker, Report
from prelite.driver.reporting import final_report, report_on
from prelite.driver.tensorflow_attempt import TensorFlowAttempt
from prelite.driver.workspace import Workspace
from prelite.runtimes.litert import LITERT
from prelite.verification.result import CannotVerifyError, MismatchError
from prelite_passes.errors import PreliteError, UsageError
from prelite_passes.recurrent.forms import FASTEST
from prelite_passes.stablehlo.open_modules import OPENED

_Proposer = Proposer[TensorFlowAttempt]


@dataclass(frozen=True)
class Conversion:
    """The bytes of a TFLite file, and the report on it."""

    content: bytes = field(repr=False)
    report: Report


def run_conversion(workspace: Workspace) -> Conversion:
    """Convert the model. Every error except a `UsageError` has the partial report in `report`."""
    LITERT.start()
    if not workspace.is_tflite:
        return _convert_opened_or_whole(workspace)
    attempts, rewrites = Attempts(FileAttempt(workspace, workspace.options)), RewriteSearch()
    with _attach_report_to_errors(lambda: attempts.latest):
        report = final_report(attempt := attempts.first_accepted([rewrites.propose]))
    return Conversion(attempt.content, _with_note(report, rewrites.note))


def _with_note(report: Report, note: str) -> Report:
    notes = [*filter(None, [note]), *report.verification.notes]
    return replace(report, verification=replace(report.verification, notes=notes))


def _convert_opened_or_whole(workspace: Workspace) -> Conversion:
    """If a model from JAX fails once it is translated, TensorFlow's converter may take it whole."""
    try:
        return _convert_tensorflow(workspace, workspace.options)
    except PreliteError as error:
        if not (isinstance(error.report, Report) and error.report.counts.get(OPENED)):
            raise
        try:
            done = _convert_tensorflow(
                workspace, replace(workspace.options, opens_xla_modules=False)
            )
        except PreliteError:
            raise error from None
        note = f"converted with its StableHLO whole, since when that is opened, {error.message}"
        return replace(done, report=_with_note(done.report, note))


def _convert_tensorflow(workspace: Workspace, options: Options) -> Conversion:
    attempts = Attempts(TensorFlowAttempt(workspace, options))
    benchmark, rewrites, fallbacks = FormBenchmark(), RewriteSearch(), FallbackForms()
    proposers: list[_Proposer] = [benchmark.propose, unfuse_if_unsupported, rewrites.propose]
    with _attach_report_to_errors(lambda: attempts.latest):
        attempt = _attempt_to_report(attempts, proposers, fallbacks)
        report = final_report(attempt)
    if (first := fallbacks.first_failure) and isinstance(failure := first.outcome, MismatchError):
        (form,) = attempt.options.forms.entries()
        note = f"converted with --recurrent {form}, since with the default form {failure.message}"
        report = _with_note(report, note)
    report = _with_note(report, rewrites.note)
    if FASTEST in workspace.options.forms:
        flags = [word for each in attempt.options.forms.entries() for word in ("--recurrent", each)]
        report = replace(report, timings=benchmark.timings, reproduce=flags)
    return Conversion(attempt.content, report)


@contextmanager
def _attach_report_to_errors(latest: Callable[[], Attempt]) -> Iterator[None]:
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


def _attempt_to_report(
    attempts: Attempts[TensorFlowAttempt], proposers: list[_Proposer], fallbacks: FallbackForms
) -> Attempt:
    """Return the accepted attempt, or the first failed one if every other form fails too."""
    try:
        attempt = attempts.first_accepted([*proposers, fallbacks.propose])
        if fallbacks.first_failure is None or not isinstance(attempt.outcome, MismatchError):
            return attempt
    except PreliteError:
        if fallbacks.first_failure is None:
            raise
    attempts.latest = fallbacks.first_failure
    return fallbacks.first_failure
