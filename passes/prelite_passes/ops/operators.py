"""What a pattern knows about ops: which ones an operator stands for, and which ones commute."""

from typing import Any

from prelite_passes.ops.tfl import PLAIN_OPTIONS, with_counterparts

_OPERATORS: dict[str, tuple[str, ...]] = {
    "+": ("AddV2", "Add"),
    "-": ("Sub",),
    "*": ("Mul",),
    "/": ("RealDiv",),
    "//": ("FloorDiv",),
    "%": ("FloorMod",),
    "**": ("Pow",),
    "@": ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
    "<": ("Less",),
    "<=": ("LessEqual",),
    ">": ("Greater",),
    ">=": ("GreaterEqual",),
    "&": ("LogicalAnd",),
    "|": ("LogicalOr",),
    "unary -": ("Neg",),
    "~": ("LogicalNot",),
}
OPERATORS = {symbol: tuple(with_counterparts(ops)) for symbol, ops in _OPERATORS.items()}
"""The ops of both dialects that each of Python's operators matches."""

COMMUTATIVE = frozenset(
    with_counterparts(
        {"Add", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference", "Equal", "NotEqual"}
        | {"LogicalAnd", "LogicalOr", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
    )
)
"""The ops whose two operands can be swapped, unless the operands are strings."""

_NO_ADJOINT = {"adj_x": False, "adj_y": False}
PLAIN_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "MatMul": {"transpose_a": False, "transpose_b": False},
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _NO_ADJOINT),
    "tfl.batch_matmul": _NO_ADJOINT,
    **PLAIN_OPTIONS,
}
"""The attribute values with which an op computes what its name says, and nothing more.

A pattern demands them, except for the attributes that it mentions itself.
"""
