"""Checks of a model against the limits of its runtime, its quantization and the file format."""

import math
from collections.abc import Mapping

from packaging.version import Version

from prelite.driver.options import Options
from prelite.formats.tflite.versions import FIRST_WITH_STATE_RESETS
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.flow import live_nodes
from prelite_passes.cleanup.input_shapes import MAX_SIZE
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.ir.tfl.opcodes import COMPOSITE, FUSED_LSTM
from prelite_passes.recurrent.manifest import Manifest
from prelite_passes.targets import conditions
from prelite_passes.targets.table import Condition, Support

_COMPRESSION_FACTORS = {None: 1, "float16": 2, "int4": 32 / 4.5}
"""The factor by which each mode shrinks float32 weights. For those of 8 bits it is 4."""


def _fused_lstm_objection(
    options: Options, threshold: Support, given: Condition | None = None
) -> str:
    """Return the table's reason against the fused LSTM, if it is rated `threshold` or worse."""
    type = "quantized int8" if options.quantize == "int8" else "float32"
    verdict = options.table.verdict_on(FUSED_LSTM, type, given)
    reason = verdict.reason.replace("{ops}", "the fused op")
    return f"{options.table.label} {reason}" if verdict.support >= threshold else ""


def reason_against_fusion(options: Options) -> str:
    """Return why these options allow no fused LSTM, or an empty string if they allow it."""
    threshold = Support.WRONG if "fused" in options.forms else Support.SLOW
    given = conditions.is_hybrid if options.quantize in ("dynamic", "int4") else None
    if objection := _fused_lstm_objection(options, threshold, given):
        return objection
    if (oldest := options.oldest_runtime) and Version(oldest) < FIRST_WITH_STATE_RESETS:
        return f"TFLite {oldest} cannot reset the fused op's state"
    return "int16x8 is written as a loop" if options.quantize == "int16x8" else options.no_fusion


def reason_against_fused_states(options: Options, manifest: Manifest) -> str:
    """Return why the fused op cannot take the model's initial states, or an empty string."""
    states = [state for layer in manifest.layers for state in (layer.hidden, layer.cell)]
    if None in states and options.is_calibrated:
        # The quantizer would give the cell 8 bits, and the kernel reads 16.
        return "the model computes an initial state, which the integer fused op cannot take"
    if None in states and not options.table.takes_computed_lstm_states:
        label = options.table.label
        return f"the model computes an initial state, and {label} lacks the ops to pass it in"
    if any(any(row) for state in states for row in state or ()):
        return _fused_lstm_objection(options, Support.WRONG, conditions.starts_from_other_than_zero)
    return ""


def reason_against_composites(options: Options) -> str:
    """Return why these options allow no STABLEHLO_COMPOSITE, or an empty string."""
    for table in options.tables:
        if not table.takes(COMPOSITE):
            reason = table.verdict_on(COMPOSITE, None, None).reason
            return f"{table.label} {reason.replace('{ops}', 'STABLEHLO_COMPOSITE')}"
    return "--streaming has to rewrite its body" if options.streaming else ""


def check_inputs(options: Options, signatures: Mapping[str, Mapping[str, InputSpec]]) -> None:
    if options.batch_size or options.input_shapes.entries:
        _check_element_counts(signatures)
    table = options.table
    for name, spec in (pair for specs in signatures.values() for pair in specs.items()):
        if not table.takes_open_shapes and (spec.shape is None or None in spec.shape):
            only_batch = spec.shape is not None and None not in spec.shape[1:]
            flag = "--batch-size 1" if only_batch else f"its sizes with --input-shape {name}=..."
            raise PreliteError(
                f"{table.label} needs static shapes, and that of the input '{name}' is open",
                hint=f"give {flag}",
            )
    if len(signatures) > 1 and not table.takes_several_signatures:
        raise PreliteError(
            f"{table.label} runs one signature, and the model has {', '.join(signatures)}",
            hint="choose one with --signature",
        )


def _check_element_counts(signatures: Mapping[str, Mapping[str, InputSpec]]) -> None:
    for name, spec in (pair for specs in signatures.values() for pair in specs.items()):
        if (count := math.prod(size or 1 for size in spec.shape or ())) > MAX_SIZE:
            raise PreliteError(
                f"the input '{name}' would hold {count:,} values, more than TFLite can count",
                hint="give a smaller --batch-size or --input-shape",
            )


def check_weights(options: Options, module: Module) -> None:
    """Refuse a model whose variables alone exceed the file's size limit, without reading them."""
    live = (module.variables.get(node.name) for node in live_nodes(module, module.graph))
    stored = sum(
        math.prod(size or 0 for size in tensor.shape or ()) * tensor.dtype.numpy.itemsize
        for tensor in live
        if tensor and tensor.dtype.numpy
    )
    sizes = {
        mode: stored / _COMPRESSION_FACTORS.get(mode, 4)
        for mode in (options.quantize, "dynamic", "int4")
    }
    if (size := sizes[options.quantize]) > MAX_SIZE:
        modes = " or ".join(m for m in options.table.modes if sizes.get(m, math.inf) <= MAX_SIZE)
        raise PreliteError(
            f"the weights would take {size / 1e9:.1f} GB, and a TFLite file holds 2 GB",
            hint=f"try --quantize {modes}" if modes else "convert parts of it, with --fetch",
        )
