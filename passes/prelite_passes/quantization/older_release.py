"""Fitting a TFLite file to an older release, whose table says which nodes it lacks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from prelite_passes.ir import DType, Module, Node, Quantization, Type, Value
from prelite_passes.ir.graph import argument
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import FLOAT32, INT32
from prelite_passes.pipeline import Context
from prelite_passes.quantization.kernels import KERNELS, WEIGHTED
from prelite_passes.quantization.matrix_ops import LOOKUPS
from prelite_passes.quantization.modes import CALIBRATED_MODES
from prelite_passes.quantization.ranges import KEEP_FLOAT, ONE_SCALE
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.rule import Rule, rule_families
from prelite_passes.targets import RuntimeTable, Target
from prelite_passes.tflite import decompositions, older_forms
from prelite_passes.tflite.older_forms.layers import dense_that_gives_a_matrix
from prelite_passes.tflite.shared_results import SeparateResults
from prelite_passes.tflite.shrinking_outputs import CopyShrinkingOutputs

_ONE_SCALE = Quantization.per_tensor(1)
_SEVERAL_SCALES = Quantization.symmetric(np.ones(2))


def fit_to_release(
    module: Module, context: Context, release: RuntimeTable, mode: str | None = None
) -> None:
    """Rewrite what the release lacks, and leave the rest.

    `mode` is the one in which the file is about to be quantized. An op whose quantized form the
    release lacks is then rewritten too, or else marked to get one scale, or to stay float.
    """

    def takes_quantized(node: Node, scales: Quantization) -> bool:
        return all(map(release.takes_node, _once_quantized(node, mode, scales)))

    def is_lacking(node: Node) -> bool:
        return not (release.takes_node(node) and takes_quantized(node, _SEVERAL_SCALES))

    def is_lacking_in_int16(node: Node) -> bool:
        return is_lacking(node) and (mode == "int16x8" or str(node.output.type.dtype) == "int16")

    rules = [
        replace(rule, when=is_lacking_in_int16 if rule is dense_that_gives_a_matrix else is_lacking)
        for rule in _rules()
    ]
    if count := apply_rules(module, context, rules, Target(integers=mode in CALIBRATED_MODES)):
        SeparateResults().rewrite(module, context)
        CopyShrinkingOutputs().rewrite(module, context)
    context.remarks.count("ops lowered for the oldest runtime", count)
    takes_scales_by_row = release.takes_node(_lookup_with_scales_by_row())
    for node in opcodes.all_operators(module):
        if not takes_quantized(node, _SEVERAL_SCALES):
            # The hybrid kernel of DEPTHWISE_CONV_2D misreads a single scale.
            may_share = node.op != "tfl.depthwise_conv_2d" and takes_quantized(node, _ONE_SCALE)
            node.attrs[ONE_SCALE if may_share else KEEP_FLOAT] = True
        elif node.op in LOOKUPS and mode in ("dynamic", "int4") and not takes_scales_by_row:
            node.attrs[ONE_SCALE] = True


def _lookup_with_scales_by_row() -> Node:
    """Return a sample of the lookup that the quantizer makes of a GATHER tied to a dense layer."""
    table = Type(DType.named("int8"), (2, 1), quantization=_SEVERAL_SCALES)
    inputs = [argument("", Type(INT32, (1,))), argument("", table)]
    return Node("tfl.embedding_lookup", "", inputs, [Type(FLOAT32, (1, 1))])


def _rules() -> list[Rule]:
    own, shared = rule_families(older_forms), rule_families(decompositions)
    return [rule for each in (*own.values(), shared["activations"]) for rule in each]


def _once_quantized(node: Node, mode: str | None, scales: Quantization) -> Iterator[Node]:
    """Yield a node with the types that the quantizer would give this one, if it would touch it."""
    kernel, dtype = WEIGHTED.get(node.op), CALIBRATED_MODES.get(mode or "")
    if not (node.op in KERNELS and any(map(tensors.is_float, node.inputs))):
        return
    has_weights = kernel and tensors.is_constant(node.inputs[1])
    if not (has_weights if kernel else dtype) or mode in (None, "float16"):
        return

    def typed(value: Value, name: str | None, quantization: Quantization = _ONE_SCALE) -> Type:
        if name is None or not tensors.is_float(value):
            return value.type
        return Type(DType.named(name), value.type.shape, quantization=quantization)

    types = [typed(value, dtype) for value in node.inputs]
    if kernel:
        types[1] = typed(node.inputs[1], "int8", scales)
    if kernel and dtype == "int16" and (bias := tensors.operand(node, kernel.bias_position)):
        types[kernel.bias_position] = typed(bias, "int64")
    inputs = [argument("", type) for type in types]
    yield Node(node.op, "", inputs, [typed(value, dtype) for value in node.outputs], node.attrs)
