"""What a runtime or a number format rules out."""

import math
from collections.abc import Mapping

from prelite.driver.options import Options
from prelite.driver.versions import is_older_than
from prelite.formats.schema import tensorflow_version
from prelite.verification.specs import InputSpec
from prelite_passes.analysis.flow import live_nodes
from prelite_passes.cleanup.input_shapes import MAX_SIZE
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module
from prelite_passes.recurrent.manifest import Manifest

_SHRINKING = {None: 1, "float16": 2}
"""By how much a mode shrinks float32 weights. The integer modes do so by 4."""


def fusion_ban(options: Options) -> str:
    """Why no LSTM can be the fused op, if that is so."""
    if options.runtime == "compiled":
        return "CompiledModel refuses the fused op's variable tensors"
    if options.quantize == "int16x8":
        return "int16x8 is written as a loop"
    if options.quantize == "float16" and is_older_than(tensorflow_version(), "2.18"):
        return "before TensorFlow 2.18, the converter runs out of memory on it in float16"
    is_free = options.runtime == "interpreter" and "fused" not in options.forms
    if is_free and options.quantize in ("int8", "dynamic"):
        return "a quantized loop is faster than the fused op"
    return options.no_fusion


def fusion_objection(options: Options, manifest: Manifest) -> str:
    """Why these fused ops will not do after all, if that is so."""
    states = [state for layer in manifest.layers for state in (layer.hidden, layer.cell)]
    is_micro = options.runtime == "micro"
    if None in states and options.is_calibrated:
        # The quantizer would give the cell 8 bits, and the kernel reads 16.
        return "the model computes an initial state, which the integer fused op cannot take"
    if None in states and is_micro:
        return "the model computes an initial state, and handing it over needs ops Micro lacks"
    starts_from_zero = not any(any(row) for state in states for row in state or ())
    if is_micro and options.is_calibrated and not starts_from_zero:
        return "an initial state is not zero, and Micro's CMSIS-NN kernel would drop it"
    return ""


def check_inputs(options: Options, signatures: Mapping[str, Mapping[str, InputSpec]]) -> None:
    if options.batch_size or options.input_shapes.entries:
        _check_counts(signatures)
    if options.runtime != "micro":
        return
    for specs in signatures.values():
        for name, spec in specs.items():
            if spec.shape is None or None in spec.shape:
                only_batch = spec.shape is not None and None not in spec.shape[1:]
                raise PreliteError(
                    f"Micro needs static shapes, and that of the input '{name}' is open",
                    hint=f"give --batch-size 1{'' if only_batch else ' and --input-shape'}",
                )
    if len(signatures) > 1:
        raise PreliteError(
            f"Micro runs one signature, and the model has {', '.join(signatures)}",
            hint="choose one with --signature",
        )


def _check_counts(signatures: Mapping[str, Mapping[str, InputSpec]]) -> None:
    for name, spec in (pair for specs in signatures.values() for pair in specs.items()):
        if (count := math.prod(size or 1 for size in spec.shape or ())) > MAX_SIZE:
            raise PreliteError(
                f"the input '{name}' would hold {count:,} values, more than TFLite can count",
                hint="give a smaller --batch-size or --input-shape",
            )


def check_weights(options: Options, module: Module) -> None:
    """Refuse a model whose variables alone would overfill the file, before any is read."""
    live = (module.variables.get(node.name) for node in live_nodes(module, module.graph))
    stored = sum(
        math.prod(size or 0 for size in tensor.shape or ()) * tensor.dtype.numpy.itemsize
        for tensor in live
        if tensor and tensor.dtype.numpy
    )
    if (size := stored // _SHRINKING.get(options.quantize, 4)) > MAX_SIZE:
        can_shrink = stored // 4 <= MAX_SIZE
        raise PreliteError(
            f"the weights would take {size / 1e9:.1f} GB, and a TFLite file holds 2 GB",
            hint="try --quantize dynamic" if can_shrink else "convert parts of it, with --fetch",
        )
