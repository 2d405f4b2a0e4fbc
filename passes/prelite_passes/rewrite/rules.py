"""Everything that a file of rules needs to import."""

from prelite_passes.rewrite.builder import Builder
from prelite_passes.rewrite.driver import apply_rules
from prelite_passes.rewrite.examples import example, fixed, floats, integers, usual
from prelite_passes.rewrite.expr import Expr, Size
from prelite_passes.rewrite.pattern import ANY, capture, constant, many, one_of, op
from prelite_passes.rewrite.rule import ANY_OP, LACKING, DeclinedError, lowers, require
from prelite_passes.rewrite.tflite_builder import TfliteBuilder

__all__ = [
    "ANY",
    "ANY_OP",
    "LACKING",
    "Builder",
    "DeclinedError",
    "Expr",
    "Size",
    "TfliteBuilder",
    "apply_rules",
    "capture",
    "constant",
    "example",
    "fixed",
    "floats",
    "integers",
    "lowers",
    "many",
    "one_of",
    "op",
    "require",
    "usual",
]
