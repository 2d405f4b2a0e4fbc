"""Floats of other widths, computed in float32."""

from typing import Any

import numpy as np

from prelite_passes.ir import DType, Node
from prelite_passes.ir.calls import named_functions
from prelite_passes.ir.opcodes import CONSTANTS, IDENTITIES, PLACEHOLDERS
from prelite_passes.ir.types import COMPLEX64, FLOAT32
from prelite_passes.rewrite.rules import (
    ANY_OP,
    Builder,
    Expr,
    example,
    lowers,
    usual,
)

_COMPUTE_TYPES = {
    **{DType.named(name): FLOAT32 for name in ("float16", "bfloat16", "float64")},
    DType.named("complex128"): COMPLEX64,
}
_NO_ARITHMETIC = {
    *(*CONSTANTS, *IDENTITIES, *PLACEHOLDERS),
    *("PlaceholderWithDefault", "Bitcast", "AsString"),
}
_RESTORES_TYPE = "_prelite_stands_in"
"""Marks a Cast that only restores a value's original type. The next op reads its operand."""
_HALF_STEPS = {DType.named("float16"): 2.0**-10, DType.named("bfloat16"): 2.0**-7}
_PRECISION = "_prelite_precision"


def precision_of(node: Node) -> float:
    """The relative step of the 16-bit type in which the model computes this node, or else 0."""
    return float(node.attrs.get(_PRECISION, 0))


def _applies(node: Node) -> bool:
    """Whether the node computes with one of the types that are replaced."""
    if not any(value.type.dtype in _COMPUTE_TYPES for value in (*node.inputs, *node.outputs)):
        return False
    is_state = "Variable" in node.op or node.op.startswith(("TensorList", "Resource", "Restore"))
    return not (
        node.op in _NO_ARITHMETIC or is_state or node.regions or named_functions(node.attrs)
    )


def _in_32_bits(b: Builder, x: Expr) -> Expr:
    if (dtype := _COMPUTE_TYPES.get(x.dtype)) is None:
        return x
    if (source := x.operands_of("Cast")) and source[0].dtype == dtype:
        return source[0]
    if (array := x.constant) is not None:
        with np.errstate(over="ignore"):
            return b.expr(array.astype(dtype.numpy), dtype)
    return b.final("Cast", x, DstT=dtype)[0]


def _restored(b: Builder, x: Expr, dtype: DType) -> Expr:
    """Casts a 32-bit result back to the type that the original node had."""
    if x.dtype != dtype:
        (x,) = b.final("Cast", x, DstT=dtype)
        x.value.node.attrs[_RESTORES_TYPE] = True
    return x


def _examples(dtype: str, error: float) -> list[Any]:
    x = usual(3, 4, dtype=dtype)
    close: dict[str, Any] = {"relative": error, "absolute": error}
    square = example(x, x, op="MatMul", transpose_b=True)
    return [
        example(example(x, op="Tanh"), x, op="Mul", **close),
        example(example(square, op="Sigmoid"), op="Cast", DstT="float32", **close),
        example(x, 1, op="ArgMax"),
    ]


@lowers(
    ANY_OP,
    because="TFLite cannot compute in float16, bfloat16 or float64; the ports keep their types",
    examples=[*_examples("float16", 1e-2), *_examples("float64", 1e-6)],
    when=_applies,
)
def in_float32(b: Builder, *operands: Expr) -> list[Expr] | None:
    node, wanted = b.node, [b.result_type(index) for index in range(len(b.node.outputs))]
    if node.op == "Cast":
        producer = operands[0].made_by("Cast")
        is_restored = producer is not None and _RESTORES_TYPE in producer.attrs
        is_computed = is_restored or operands[0].constant is not None
        if FLOAT32 in (operands[0].dtype, wanted[0]) and not is_computed:
            return None
        results = [b.cast(_in_32_bits(b, operands[0]), _COMPUTE_TYPES.get(wanted[0], wanted[0]))]
    else:
        own = {key: node.attrs[key] for key in node.attrs if not key.startswith("_")}
        types = {
            k: _COMPUTE_TYPES[v]
            for k, v in own.items()
            if isinstance(v, DType) and v in _COMPUTE_TYPES
        }
        results = b.same_op(*(_in_32_bits(b, each) for each in operands), **types)
        if wanted and wanted[0] in _HALF_STEPS:
            results[0].value.node.attrs[_PRECISION] = _HALF_STEPS[wanted[0]]
    dtypes = {*wanted, *(each.dtype for each in operands)} & _COMPUTE_TYPES.keys()
    b.warnings += [
        f"the model's {dtype} is computed in 32 bits" for dtype in sorted(map(str, dtypes))
    ]
    return [_restored(b, *pair) for pair in zip(results, wanted, strict=True)]
