"""The report stage: what an attempt did, as far as it got."""

from collections.abc import Iterator
from dataclasses import replace

from prelite.driver import fastest
from prelite.driver.attempt import Attempt
from prelite.driver.report import Deployment, Input, Quantization, Report, Signature
from prelite.runtimes import litert
from prelite.tflite import flatbuffer
from prelite.tflite.c_source import Micro
from prelite.tflite.signatures import output_names, ports, scale_and_zero
from prelite.workers.process import JobError, WorkerCrashError
from prelite_passes.pipeline import Remark

_FLEX = "Flex"
_ROUTINE = ("inline-functions", "lower-recurrences", "stream-recurrences")
"""Passes whose remarks tell someone who only converts nothing beyond the list of layers."""


def report_on(attempt: Attempt) -> Report:
    remarks = attempt.remarks
    report = Report(
        layers=remarks.layers,
        counts=dict(remarks.counts),
        remarks=[r for r in remarks.entries if r.source not in _ROUTINE or r.severity != "remark"],
        runtime=attempt.options.runtime,
    )
    if attempt.has("prepared"):
        report = replace(report, signatures=_signatures(attempt))
    if attempt.has("content"):
        builtin, custom = (
            dict(sorted(each.items())) for each in flatbuffer.count_ops(attempt.model)
        )
        report = replace(
            report,
            size=len(attempt.content),
            builtin_ops=builtin,
            flex_ops={
                op.removeprefix(_FLEX): n for op, n in custom.items() if op.startswith(_FLEX)
            },
            custom_ops={op: n for op, n in custom.items() if not op.startswith(_FLEX)},
            quantization=_quantization(attempt),
        )
        report = replace(report, remarks=[*report.remarks, *_warnings(report, attempt)])
        report = replace(report, advice=list(_advice(attempt)))
    if attempt.has("verification"):
        report = replace(report, verification=attempt.verification)
    return report


def micro_needs(attempt: Attempt) -> Micro | None:
    if attempt.options.runtime != "micro":
        return None
    ops = sorted(flatbuffer.count_ops(attempt.model)[0])
    return Micro(litert.micro.arena_size(attempt.content), ops)


def deployment(attempt: Attempt) -> Deployment:
    try:
        outside = litert.delegation.outside_xnnpack(attempt.content)
    except (JobError, WorkerCrashError):  # With --no-verify, the file is written all the same.
        outside = None
    return Deployment(flatbuffer.min_runtime_version(attempt.model), outside)


def _signatures(attempt: Attempt) -> dict[str, Signature]:
    prepared = attempt.prepared
    outputs = output_names(attempt.model) if attempt.has("model") else {}
    streams, held = prepared.streams, set[str]()
    if attempt.options.state == "variables":
        held = {key for stream in streams.values() for key in stream.states}
        streams = {name: replace(stream, states={}) for name, stream in streams.items()}
    return {
        name: Signature(
            {
                key: Input("string" if spec.dtype.kind == "O" else spec.dtype.name, spec.shape)
                for key, spec in specs.items()
                if key not in held
            },
            outputs.get(name, []),
            prepared.aliases.get(name),
            streams.get(name),
        )
        for name, specs in prepared.signatures.items()
    }


def _quantization(attempt: Attempt) -> Quantization | None:
    model, options = attempt.model, attempt.options
    if not options.quantize:
        return None
    left = flatbuffer.count_float_ops(model).items() if options.is_calibrated else ()
    scales = {
        signature: {
            name: parameters
            for side in ports(model, signature)
            for name, tensor in side.items()
            if (parameters := scale_and_zero(tensor))
        }
        for signature in attempt.prepared.signatures
    }
    return Quantization(
        options.quantize,
        dict(sorted(left)),
        scales,
        attempt.quantized.layers,
        attempt.quantized.remedies,
    )


def _warnings(report: Report, attempt: Attempt) -> Iterator[Remark]:
    for op in () if attempt.options.allow_custom_ops else report.custom_ops:
        message = f"a composite became the custom op {op}; the app must register a kernel for it"
        yield Remark("warning", "convert", message)


def _advice(attempt: Attempt) -> Iterator[str]:
    yield from fastest.advice(attempt.remarks.layers, attempt.options.forms)
    if attempt.options.is_calibrated and (share := attempt.quantized.float_share) > 0.5:
        others = ["dynamic"] * (attempt.options.runtime != "micro") + ["int16x8"] * (
            attempt.options.quantize == "int8"
        )
        yield (
            f"{share:.0%} of the weights stay float"
            + f"; try --quantize {' or '.join(others)}" * bool(others)
        )
    if attempt.options.runtime != "micro" and flatbuffer.writes_variable_tensor(attempt.model):
        yield (
            "MediaPipe Tasks and the Task Library reject a fused LSTM that resets its state "
            "(tflite::Verify); for them, use --recurrent loop"
        )
