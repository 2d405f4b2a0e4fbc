"""What a pattern knows about ops: which ones an operator stands for, and which ones commute."""

from typing import Any

OPERATORS: dict[str, tuple[str, ...]] = {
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
"""The ops that each of Python's operators matches."""

COMMUTATIVE = frozenset(
    {"Add", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference", "Equal", "NotEqual"}
    | {"LogicalAnd", "LogicalOr", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
"""The ops whose two operands can be swapped, unless the operands are strings."""

_NO_ADJOINT = {"adj_x": False, "adj_y": False}
PLAIN_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "MatMul": {"transpose_a": False, "transpose_b": False},
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _NO_ADJOINT),
}
"""The attribute values with which an op computes what its name says, and nothing more.

A pattern demands them, except for the attributes that it mentions itself.
"""
