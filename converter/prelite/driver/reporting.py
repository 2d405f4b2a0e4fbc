"""The report stage: describing an attempt, which may have failed part of the way."""

from collections.abc import Iterator
from dataclasses import replace

from prelite.driver import fastest
from prelite.driver.attempt import Attempt
from prelite.driver.deployment import deployment_of, warnings_on
from prelite.driver.report import Input, Quantization, Report, Signature
from prelite.formats.tflite.c_source import Micro
from prelite.runtimes import litert
from prelite.verification.specs import InputSpec
from prelite_passes.ir import Value
from prelite_passes.ir.tfl.signatures import entry_points
from prelite_passes.pipeline import Remark
from prelite_passes.quantization.coverage import quantized_weight_share
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.modes import CALIBRATED_MODES
from prelite_passes.tflite import summary

_FLEX = "Flex"
_QUIET_PASSES = ("inline-functions", "lower-recurrences", "stream-recurrences")
"""The plain remarks of these passes are left out, since they add nothing to the list of layers."""


def report_on(attempt: Attempt) -> Report:
    remarks = attempt.remarks
    report = Report(
        layers=remarks.layers,
        counts=dict(remarks.counts),
        remarks=[
            r for r in remarks.entries if r.source not in _QUIET_PASSES or r.severity != "remark"
        ],
        runtime=attempt.options.runtime,
        rewrites=dict(remarks.rewrites),
    )
    if attempt.has("prepared"):
        report = replace(report, signatures=_signatures(attempt))
    if attempt.has("content"):
        builtin, custom = (dict(sorted(each.items())) for each in summary.count_ops(attempt.module))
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


def final_report(attempt: Attempt) -> Report:
    """Run the attempt to its end, and report on it."""
    verification, arena = attempt.verification, _arena(attempt)
    deployment, report = deployment_of(attempt), report_on(attempt)
    remarks = [*report.remarks, *warnings_on(attempt, deployment)]
    return replace(
        report, remarks=remarks, verification=verification, micro=arena, deployment=deployment
    )


def _arena(attempt: Attempt) -> Micro | None:
    if not attempt.options.table.has_arena:
        return None
    ops = sorted(summary.count_ops(attempt.module)[0])
    return Micro(litert.micro.arena_size(attempt.content), ops)


def _signatures(attempt: Attempt) -> dict[str, Signature]:
    prepared = attempt.prepared
    entries = entry_points(attempt.module) if attempt.has("module") else {}
    streams, internal_states = prepared.streams, set[str]()
    if attempt.options.state == "variables":
        internal_states = {key for stream in streams.values() for key in stream.states}
        streams = {name: replace(stream, states={}) for name, stream in streams.items()}
    return {
        name: Signature(
            {
                key: _input(spec, entries[name].inputs.get(key) if name in entries else None)
                for key, spec in specs.items()
                if key not in internal_states
            },
            list(entries[name].output_positions) if name in entries else [],
            prepared.aliases.get(name),
            streams.get(name),
        )
        for name, specs in prepared.signatures.items()
    }


def _input(spec: InputSpec, port: Value | None) -> Input:
    dtype = spec.encoding.dtype if spec.encoding else spec.dtype.name
    if port and str(port.type.dtype) == "uint8" and not port.type.quantization:
        dtype = "uint8"  # A float file takes pixels there, and no scale in the report says so.
    return Input("string" if spec.dtype.kind == "O" else dtype, spec.shape)


def _quantization(attempt: Attempt) -> Quantization | None:
    if not (mode := attempt.reported_mode):
        return None
    module, quantized = attempt.module, attempt.quantized
    float_counts = summary.count_float_ops(module) if mode in CALIBRATED_MODES else {}
    entries = entry_points(module)
    scales = {
        signature: {
            name: (encoding.scale, encoding.zero_point)
            for name, value in (entries[signature].inputs | entries[signature].outputs).items()
            if (encoding := Encoding.of_value(value))
        }
        for signature in attempt.prepared.signatures
    }
    float_ops = dict(sorted(float_counts.items()))
    share = quantized_weight_share(module)
    return Quantization(mode, float_ops, scales, quantized.layers, quantized.remedies, share)


def _warnings(report: Report, attempt: Attempt) -> Iterator[Remark]:
    for op in () if attempt.options.allow_custom_ops else report.custom_ops:
        cause = "the file has" if attempt.workspace.is_tflite else "a composite became"
        message = f"{cause} the custom op {op}; the app must register a kernel for it"
        if not (attempt.workspace.is_tflite and op in attempt.options.table.custom_ops):
            yield Remark("warning", "convert", message)


def _advice(attempt: Attempt) -> Iterator[str]:
    options = attempt.options
    yield from fastest.advice(attempt.remarks.layers, options.forms)
    share = quantized_weight_share(attempt.module) if options.quantize else None
    if share is not None and share < 0.5:
        others = {"dynamic", "int16x8"}.intersection(options.table.modes) - {options.quantize}
        is_spared = "auto" in options.keep_float and any(
            layer.is_float for layer in attempt.quantized.layers
        )
        may_help = others and options.is_calibrated and is_spared
        suggestion = f"; try --quantize {' or '.join(sorted(others))}" if may_help else ""
        yield f"{1 - share:.0%} of the weights stay float{suggestion}"
    is_for_apps = not (options.table.has_arena or attempt.workspace.is_tflite or options.metadata)
    if is_for_apps and summary.writes_variable_tensor(attempt.module):
        yield (
            "MediaPipe Tasks and the Task Library reject a fused LSTM that resets its state "
            "(tflite::Verify); for them, use --recurrent unrolled"
        )
