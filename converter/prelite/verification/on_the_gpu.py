"""This module runs a file that is right on the CPU on the GPU back end too, in both precisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

from prelite.common.calls import Refusal
from prelite.formats.tflite.reader import read_tflite
from prelite.runtimes import litert
from prelite.verification.candidate import Candidate
from prelite.verification.comparison import is_inexact
from prelite.verification.file_source import Reference
from prelite.verification.judge import Judge, Limits
from prelite.verification.plan import is_finite_result
from prelite.verification.result import MismatchError, Verification
from prelite.verification.running import Run, with_results_of
from prelite.verification.trials import Trial
from prelite.verification.verdict import Verdict
from prelite.workers.process import WorkerCrashError
from prelite_passes.targets.gpu import GPU

_CALLS_OF_A_SIGNATURE = 10
_SHADER_PRECISION = 2.0**-14
"""WebGPU lets `exp`, `tanh` and `sin` be off by hundreds of float32's ULPs."""
_FLOAT16_TOLERANCE = 32 * 2.0**-11
"""A result passes through dozens of roundings, each by up to 2⁻¹¹ of its value."""
_FAILED = "verification failed: on the GPU, but not on the CPU,"
_HINT = "use a CPU runtime, and report this as a fault"
_NO_ADAPTER = (
    "the file was checked against the GPU's table and on the CPU, as LiteRT finds no GPU here; "
    "install a Vulkan driver, such as Mesa's lavapipe 26.2 or later, which needs no GPU"
)


def check_on_the_gpu(
    on_the_cpu: Verification,
    file: Candidate,
    source: Reference,
    runs: Sequence[Run],
    limits: Limits,
) -> Verification:
    """Raise `MismatchError` if float32 differs. An app can choose it, so float16 is a doubt."""
    usual = (run for run in runs if not run.is_extreme and not isinstance(run.expected, Refusal))
    by_series = groupby(usual, lambda run: run.series)
    runs = [run for _, own in by_series for run in islice(own, _CALLS_OF_A_SIGNATURE)]
    file = replace(file, seconds=None)  # A software driver is far slower than the source.
    limits = replace(
        limits, precision=max(limits.precision, _SHADER_PRECISION), has_few_samples=True
    )
    is_split = bool(GPU.objection_to(read_tflite(file.content)))
    try:
        if (refusals := litert.gpu.refusals(file.content)) is None:
            return _in_doubt(on_the_cpu, [_NO_ADAPTER])
        is_split |= bool(refusals)
        unrun = [replace(run, actual=None) for run in runs]
        runs = with_results_of(replace(file, runtime=GPU.name), unrun)
        failure = next((r.actual.reason for r in runs if isinstance(r.actual, Refusal)), None)
    except WorkerCrashError as error:
        failure = error.message
    if failure and is_split:  # A warning says already that the file is not all for the GPU.
        return _in_doubt(on_the_cpu, [f"with the GPU turned on, the file fails: {failure}"])
    if failure:
        raise MismatchError(f"{_FAILED} {failure}", hint=_HINT)
    _compare_in_float32(replace(file, runtime=GPU.name), source, runs, limits)
    if doubts := list(_float16_doubts(file, runs, limits)):
        return _in_doubt(on_the_cpu, doubts)
    return replace(
        on_the_cpu, notes=[*on_the_cpu.notes, "it is right on the GPU too, in float32 and float16"]
    )


def _compare_in_float32(
    file: Candidate, source: Reference, runs: Sequence[Run], limits: Limits
) -> None:
    signatures = list(dict.fromkeys(run.series.signature for run in runs))
    try:
        Verdict(file, source, runs, limits, is_generated=True).decide(signatures, "original", [])
    except MismatchError as error:
        error.message = error.message.replace("verification failed:", _FAILED, 1)
        error.output, error.hint = "", _HINT
        raise


def _float16_doubts(file: Candidate, runs: Sequence[Run], limits: Limits) -> Iterator[str]:
    """The noise is held against the signal, and in a float file each error against its output."""
    finite = [run for run in runs if is_finite_result(run.expected)]
    trial = Trial([run.call for run in finite], [run.expected for run in finite])
    judges = trial.judges(
        replace(file, runtime="gpu_float16"), replace(limits, mode=file.mode or "float16")
    )
    advice = "have the app ask the GPU for float32"
    if finite and not judges:
        yield f"the file does not run on the GPU in float16, its default; {advice}"
    for judge in judges:
        is_of_floats = file.mode in (None, "float16") and is_inexact(judge.samples[0].expected)
        if is_of_floats and not (judge.fails or limits.tolerance):
            judge = Judge(judge.output, judge.samples, Limits(_FLOAT16_TOLERANCE))
        if problem := next(filter(None, (each.problem for each in judge.comparisons)), None):
            yield f"on the GPU in float16, its default, output {judge.output} {problem}; {advice}"


def _in_doubt(verification: Verification, notes: Sequence[str]) -> Verification:
    return replace(verification, status="partial", notes=[*verification.notes, *notes])
