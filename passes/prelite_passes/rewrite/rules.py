"""All that a file of rules imports."""

from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.examples import example, fixed, floats, integers, usual
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.rewrite.rule import ANY_OP, LACKING, DeclinedError, lowers, require

__all__ = [
    "ANY_OP",
    "LACKING",
    "Builder",
    "DeclinedError",
    "Expr",
    "Size",
    "apply_rules",
    "example",
    "fixed",
    "floats",
    "integers",
    "lowers",
    "require",
    "usual",
]
