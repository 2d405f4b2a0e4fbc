"""Rows about the element types that a runtime's kernels take."""

from collections.abc import Mapping

from prelite_passes.ops.tfl import named
from prelite_passes.targets.table import Row, Support

COMMON_TYPES = (
    *("float32", "int8", "int16", "int32", "int64", "uint8", "bool"),
    *("quantized int8", "quantized int16", "quantized uint8"),
)
"""The types for which the tables are complete. Any other counts as taken, unless a row names it."""

_NO_KERNEL = "has no {type} kernel for {ops}"


def without_types(ops: str, *types: str) -> Row:
    return Row(Support.REFUSED, named(ops), _NO_KERNEL, frozenset(types))


def only_types(ops_by_types: Mapping[str, str]) -> list[Row]:
    """Return rows that refuse each group of ops in all common types but those listed.

    A listed type is taken with or without a scale.
    """
    return [
        without_types(ops, *(t for t in COMMON_TYPES if t.split()[-1] not in taken.split()))
        for taken, ops in ops_by_types.items()
    ]


def only_quantized(support: Support, ops_by_types: Mapping[str, str]) -> list[Row]:
    """Return rows for kernels that treat all integers of the listed types as quantized.

    These kernels need a scale.
    """
    verb = "miscomputes" if support == Support.WRONG else "has no kernel for"
    reason = f"{verb} {{ops}} on {{type}} that is not quantized"
    return [
        Row(support, named(ops), reason, frozenset(types.split()))
        for types, ops in ops_by_types.items()
    ]
