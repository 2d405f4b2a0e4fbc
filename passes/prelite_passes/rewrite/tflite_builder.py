"""The builder for a function of the `tfl` dialect.

Operators and short names work as they do for TensorFlow's ops, and make their `tfl` counterparts:
`x + y` is a `tfl.add`. `b.op("tfl.fully_connected", x, weights, None)` makes any other op, where
None leaves out an optional operand. A result gets the type of the op's data, unless `to` gives one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prelite_passes.ir import FunctionRef, Tensor, Type, Value
from prelite_passes.ir.op_check import attribute_fault
from prelite_passes.ir.tfl import opcodes, tensors
from prelite_passes.ir.types import BOOL, FLOAT32, INT32, INT64
from prelite_passes.ops import tfl
from prelite_passes.ops.families import BROADCASTING_IN_BOTH_DIALECTS
from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.emitter import Operand
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.rule import DeclinedError, require

_RESULT_TYPES = {
    **dict.fromkeys(tfl.named("equal not_equal greater greater_equal less less_equal"), BOOL),
    **dict.fromkeys(tfl.named("complex_abs dequantize imag real"), FLOAT32),
    "tfl.rank": INT32,
    "tfl.where": INT64,
}
_TYPE_OPTIONS = {
    "tfl.arg_max": ("output_type", INT64),
    "tfl.arg_min": ("output_type", INT64),
    "tfl.cast": ("out_data_type", None),
    "tfl.shape": ("out_type", INT32),
}
"""The option that gives an op's result type, with its value in a rule that names none."""
_COUNT_OPTIONS = {"tfl.split": "num_splits", "tfl.split_v": "num_splits", "tfl.unpack": "num"}
_WITH_OWN_RESULT_TYPES = tfl.named(
    "non_max_suppression_v4 non_max_suppression_v5 quantize rfft2d topk_v2 unique"
)
"""The ops whose result types do not follow from their data."""
_DATA_POSITIONS = {
    **dict.fromkeys(BROADCASTING_IN_BOTH_DIALECTS, slice(None)),
    **dict.fromkeys(tfl.named("concatenation pack range"), slice(None)),
    **dict.fromkeys(tfl.named("select select_v2"), slice(1, None)),
    "tfl.dynamic_update_slice": slice(2),
    "tfl.padv2": slice(0, None, 2),
}
"""The operands that share one type, which a number among them takes.

A number in any other position is an index.
"""
_STRIDES = "stride_d", "stride_h", "stride_w"


class TfliteBuilder(Builder):
    def results(
        self, op: str, /, *operands: Operand, to: Type | Sequence[Type] | None = None, **attrs: Any
    ) -> list[Expr]:
        if not op.startswith(opcodes.PREFIX):
            op, operands, attrs = _as_tflite(op, operands, attrs)
        if (definition := self._ops.get(op)) is None:
            raise TypeError(f"TFLite has no op {op}")
        inputs = self._operands(op, operands)
        # The schema's default stride is 0, so 1 takes its place.
        strides = {key: 1 for key in _STRIDES if key in definition.attributes}
        attrs = {**definition.defaults, **strides, **_implied_options(op, inputs), **attrs}
        for key, value in attrs.items():
            attrs[key] = value = tuple(value) if isinstance(value, list) else value
            if key not in definition.attributes:
                raise TypeError(f"{op} has no option '{key}'")
            if fault := attribute_fault(value, definition.attributes[key]):
                raise TypeError(f"{op}: its option '{key}' {fault}")
        if to is None:
            to = [_result_type(op, inputs, attrs)] * attrs.get(_COUNT_OPTIONS.get(op, ""), 1)
        return self.unchecked(op, inputs, [to] if isinstance(to, Type) else to, **attrs)

    def same_op(self, *operands: Operand, **changes: Any) -> list[Expr]:
        """Repeat the op on other operands.

        A quantized result keeps its scale, unless `to` is given.
        """
        node, definition = self.node, self._ops.get(self.node.op)
        assert definition
        options = {key: node.attrs[key] for key in definition.attributes if key in node.attrs}
        types = [value.type.with_shape(None) for value in node.outputs]
        to = types if any(type.quantization for type in types) else None
        return self.results(node.op, *operands, **{"to": to, **options, **changes})

    def activation(self, x: Expr, name: str) -> Expr:
        """Apply the fused activation with this name to `x`, as an op of its own."""
        if name == "NONE":
            return x
        require(name in tfl.ACTIVATIONS, f"its fused activation {name} has no op of its own")
        return self.op(tfl.ACTIVATIONS[name], x, to=x.value.type.with_shape(None))

    def from_tensor(self, tensor: Tensor) -> Expr:
        type = Type(tensor.dtype, tensor.shape)
        return self.unchecked(opcodes.CONSTANT, (), [type], value=tensor)[0]

    def _operands(self, op: str, operands: Sequence[Operand]) -> list[Value]:
        positions = range(len(operands))[_DATA_POSITIONS.get(op, slice(0))]
        data = (operands[at] for at in positions)
        like = next((self.expr(each) for each in data if isinstance(each, Expr | Value)), None)
        values = [
            self._operand(each, like if at in positions else None).value
            for at, each in enumerate(operands)
        ]
        if len({values[at].type.dtype for at in positions}) > 1:
            raise TypeError(f"{op}: its operands differ in type")
        return values

    def _operand(self, operand: Operand, like: Expr | None) -> Expr:
        """Make an operand. A number or an array gets the type of `like`, and also its scale."""
        if operand is None:
            return self.unchecked(opcodes.NO_VALUE, (), [tensors.NONE])[0]
        if like is None or isinstance(operand, Expr | Value):
            return self.expr(operand)
        if (quantization := like.value.type.quantization) is None:
            return self.expr(operand, like.dtype)
        require(quantization.is_per_tensor, "an operand has more than one scale")
        stored = quantization.quantize(np.asarray(operand), like.dtype.numpy)
        is_exact = np.allclose(quantization.dequantize(stored), operand, rtol=1e-6, atol=0)
        require(is_exact, "a new constant does not fit the scale of its quantized operand")
        type = like.value.type.with_shape(stored.shape)
        return self.unchecked(opcodes.QUANTIZED_CONSTANT, (), [type], value=Tensor.of(stored))[0]

    def _function(self, *_: Any, **__: Any) -> FunctionRef:
        raise TypeError("a rule on tfl ops cannot make a loop or a branch")


def _as_tflite(
    op: str, operands: Sequence[Operand], attrs: dict[str, Any]
) -> tuple[str, tuple[Operand, ...], dict[str, Any]]:
    if op not in tfl.BY_COUNTERPART:
        raise TypeError(f"TFLite has no counterpart of {op}")
    counterpart = tfl.COUNTERPARTS[name := tfl.BY_COUNTERPART[op]]
    options = {theirs: ours for ours, theirs in counterpart.renamed.items()}
    attrs = {options.get(key, key): value for key, value in attrs.items()}
    if counterpart.has_axis_operand:
        *operands, attrs["axis"] = operands
    return name, tuple(operands), attrs


def _implied_options(op: str, inputs: Sequence[Value]) -> dict[str, Any]:
    options = dict(tfl.PLAIN_OPTIONS.get(op, {}))
    if op in _TYPE_OPTIONS:
        options |= [_TYPE_OPTIONS[op]]
    if op == "tfl.cast":
        options["in_data_type"] = inputs[0].type.dtype
    if op == "tfl.depthwise_conv_2d":
        given, made = ((each.type.shape or (None,))[-1] for each in inputs[:2])
        options["depth_multiplier"] = made // given if given and made else 0
    if op == "tfl.pack":
        options["values_count"] = len(inputs)
    if op in ("tfl.add", "tfl.sub"):
        options["pot_scale_int16"] = False
    return options


def _result_type(op: str, inputs: Sequence[Value], attrs: dict[str, Any]) -> Type:
    if op == "tfl.cast" and inputs[0].type.quantization:
        raise DeclinedError("its operand is quantized, and a cast would ignore the scale")
    if op in _RESULT_TYPES or op in _TYPE_OPTIONS:
        return Type(_RESULT_TYPES.get(op) or attrs[_TYPE_OPTIONS[op][0]])
    if op in _WITH_OWN_RESULT_TYPES or (data := tfl.data_operand(op, inputs)) is None:
        raise TypeError(f"{op}: its result type must be given with `to`")
    if (found := data.type.quantization) is None:
        return Type(data.type.dtype)
    alike = (each for each in inputs if each.type.dtype == data.type.dtype)
    has_one_scale = found.is_per_tensor and all(each.type.quantization == found for each in alike)
    if op not in tfl.COPYING or not has_one_scale:
        raise DeclinedError(f"its operands are quantized, and a new {op} would need a scale")
    return Type(data.type.dtype, quantization=found)
