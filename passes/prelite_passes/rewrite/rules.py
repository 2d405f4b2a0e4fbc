"""All that a file of rules imports."""

from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.examples import example, floats, integers
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.rewrite.rule import DeclinedError, lowers, require

__all__ = [
    "Builder",
    "DeclinedError",
    "Expr",
    "Size",
    "apply_rules",
    "example",
    "floats",
    "integers",
    "lowers",
    "require",
]
