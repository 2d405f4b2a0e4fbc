"""Run a TFLite file beside its source, and fail unless they agree."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal

from prelite.common.calls import Call, Outcome, Refusal, Tensors
from prelite.runtimes import litert
from prelite.runtimes.litert import LITERT, RUNTIMES
from prelite.verification.comparison import TOLERANCE, Comparison, compare
from prelite.verification.inputs import input_series
from prelite.verification.reference import Source, is_telling
from prelite.verification.specs import InputSpec
from prelite.verification.streams import Pieces
from prelite_passes.errors import PreliteError

_HINT = "pass --no-verify to write the file anyway"


class MismatchError(PreliteError):
    """The TFLite file does not compute what its source does."""


@dataclass(frozen=True)
class CheckedCall:
    signature: str
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Comparison]


@dataclass(frozen=True)
class Verification:
    """`partial` means that some signatures passed and the rest cannot run here."""

    status: Literal["passed", "partial", "skipped", "failed"]
    reference: Literal["original", "prepared"] | None = None
    calls: Sequence[CheckedCall] = ()
    notes: Sequence[str] = ()

    @property
    def worst(self) -> Comparison | None:
        """The floating-point output that came nearest to its limit."""
        inexact = (out for call in self.calls for out in call.outputs if out.limit)
        return max(inexact, key=lambda out: out.error / out.limit, default=None)


def verify(
    content: bytes,
    source: Source,
    signatures: Mapping[str, Mapping[str, InputSpec]],
    stand_in: Source | None = None,
    *,
    runtime: str = "interpreter",
    tolerance: float = TOLERANCE,
    given: Mapping[str, list[Call]] | None = None,
    keep_going: bool = False,
    pieces: Pieces | None = None,
) -> Verification:
    """Compare with `source`, or with `stand_in` if TensorFlow cannot run that on a CPU.

    `given` holds the calls to make for each signature, in place of generated ones.
    With `keep_going`, an output that differs is returned with its problem, for the caller to judge.
    `pieces` cuts each call up for a streaming file.
    """
    notes = []
    run_file = partial(pieces.run if pieces else litert.jobs.run, runtime, content)
    reference: Literal["original", "prepared"] = "original"
    series = (
        dict(given)
        if given
        else {
            name: [Call(name, inputs) for inputs in next(input_series(specs))]
            for name, specs in signatures.items()
        }
    )
    runs = _run_both(run_file, source, series)

    if stand_in and (refusal := _missing_kernel(runs)):
        source, reference = stand_in, "prepared"
        notes.append(
            "compared with the prepared model, as TensorFlow cannot run the original here: "
            + refusal.reason
        )
        runs = _run_both(run_file, source, series)
    if refusal := _missing_kernel(runs):
        message = f"cannot verify: TensorFlow cannot run the model here: {refusal.reason}"
        raise PreliteError(message, hint=_HINT)

    doubtful = {run.call.signature for run in runs if not is_telling(run.expected)}
    if doubtful and not given:
        for name in sorted(doubtful):
            series[name], rejected = source.search(name, signatures[name])
            if rejected:
                notes.append(f"{name}: left out {rejected} calls that the source model rejects")
        runs = _run_both(run_file, source, series)

    checked: list[CheckedCall] = []
    for name in signatures:
        own = [run for run in runs if run.call.signature == name]
        if any(isinstance(run.actual, Refusal) and run.actual.lacks_kernel for run in own):
            notes.append(f"{name}: not verified, as LiteRT here lacks its Flex or custom ops")
            continue
        calls = [
            _check(run, number, runtime, tolerance, keep_going) for number, run in enumerate(own, 1)
        ]
        outputs = [output for call in calls for output in call.outputs]
        if not any(output.values or output.problem for output in outputs):
            message = "cannot verify: the source model gave no finite value to compare with"
            raise PreliteError(message, f"signature {name}", _HINT)
        if all(output.limit and output.magnitude <= tolerance for output in outputs):
            notes.append(f"{name}: every output was smaller than the limit, so this proves little")
        checked += calls
    if not checked:
        return Verification("skipped", notes=notes)
    complete = len(checked) == len(runs)
    return Verification("passed" if complete else "partial", reference, checked, notes)


@dataclass(frozen=True)
class _Run:
    call: Call
    expected: Outcome
    actual: Outcome


def _run_both(
    run_file: Callable[[list[Call]], list[Outcome]],
    source: Source,
    series: Mapping[str, list[Call]],
) -> list[_Run]:
    """Both start afresh and see the same calls in the same order, so their state agrees."""
    calls = [call for own in series.values() for call in own]
    actual: list[Outcome]
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(run_file, calls)
        try:
            expected = source.run(calls)
            # Inputs that the source rejects may crash LiteRT, which is not the file's fault.
            if pending.exception() and any(isinstance(one, Refusal) for one in expected):
                actual = [Refusal(str(pending.exception()), lacks_kernel=False)] * len(calls)
            else:
                actual = pending.result()
        finally:
            if not pending.done():
                LITERT.stop()
    return [_Run(*parts) for parts in zip(calls, expected, actual, strict=True)]


def _missing_kernel(runs: Sequence[_Run]) -> Refusal | None:
    refusals = (run.expected for run in runs if isinstance(run.expected, Refusal))
    return next((refusal for refusal in refusals if refusal.lacks_kernel), None)


def _check(run: _Run, number: int, runtime: str, tolerance: float, keep_going: bool) -> CheckedCall:
    shapes = {name: tensor.shape for name, tensor in run.call.inputs.items()}
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    where = f"signature {run.call.signature}, call {number} ({inputs or 'no inputs'})"
    if isinstance(run.expected, Refusal):
        message = f"cannot verify: the source model failed: {run.expected.reason}"
        raise PreliteError(message, where, _HINT)
    if isinstance(run.actual, Refusal):
        message = f"verification failed: {RUNTIMES[runtime]} says: {run.actual.reason}"
        raise MismatchError(message, where, _HINT)
    outputs = _compare_all(run.expected, run.actual, tolerance)
    problems = [f"output {out.output} {out.problem}" for out in outputs if out.problem]
    if problems and not keep_going:
        hint = _HINT if tolerance == TOLERANCE else f"raise --tolerance, or {_HINT}"
        raise MismatchError(f"verification failed: {', '.join(problems)}", where, hint)
    return CheckedCall(run.call.signature, shapes, outputs)


def _compare_all(expected: Tensors, actual: Tensors, tolerance: float) -> list[Comparison]:
    return [compare(name, expected[name], actual.get(name), tolerance) for name in sorted(expected)]
