"""Writing quotients, roots and logarithms with those int16 kernels that are precise near zero.

Each form first keeps its operand at least one step above zero, since the kernels fail the whole
call on a negative radicand or a divisor of zero. The step comes from calibration, so the forms are
not rewrite rules: they need the ranges, and give ranges to what they add.
"""

import math

from prelite_passes.ir import Node
from prelite_passes.ops.tfl import activation_of
from prelite_passes.quantization.intervals import ends_of, magnitude
from prelite_passes.quantization.ranges import set_range
from prelite_passes.rewrite.expr import Expr
from prelite_passes.rewrite.tflite_builder import TfliteBuilder
from prelite_passes.targets import RuntimeTable

HEADROOM = 2
"""A tensor gives up one of its 16 bits, for inputs that calibration has not seen."""
_STEPS = 32767 / HEADROOM
_LEAST_RANGE = 1e-6
_INT16 = "quantized int16"


def expand_steep_op(b: TfliteBuilder, node: Node, runtime: RuntimeTable) -> Expr:
    """Add the ops that replace a node whose op is in `STEEP`, and return their result."""
    forms, operands = _Forms(b, runtime), list(map(b.wrap, node.inputs))
    if node.op == "tfl.div":
        activation = activation_of(node)
        return forms.quotient(operands[0], operands[1], magnitude(node.output), activation)
    return {"tfl.log": forms.log, "tfl.rsqrt": forms.rsqrt, "tfl.sqrt": forms.sqrt}[node.op](
        *operands
    )


def _within(x: Expr, low: float, high: float) -> Expr:
    set_range(x.value, low, high)
    return x


class _Forms:
    def __init__(self, b: TfliteBuilder, runtime: RuntimeTable) -> None:
        self._b = b
        self._has_sqrt = runtime.takes("tfl.sqrt", _INT16) and runtime.takes("tfl.div", _INT16)

    def _positive(self, x: Expr) -> Expr:
        low, high = ends_of(x.value)
        floor = max(high, -low, _LEAST_RANGE) / _STEPS
        return _within(self._b.maximum(x, floor), max(low, floor), max(high, -low, _LEAST_RANGE))

    def _root(self, x: Expr, least: float) -> Expr:
        return _within(self._b.sqrt(x), math.sqrt(least), math.sqrt(magnitude(x.value)))

    def rsqrt(self, x: Expr) -> Expr:
        """Return `1 / sqrt(x)`, by way of SQRT and DIV where the runtime has them.

        LiteRT's RSQRT interpolates a table whose first segment spans 1/256 of the range. DIV is
        precise, but wrong for a quotient below half a step. This quotient is never so small.
        """
        x = self._positive(x)
        low, high = ends_of(x.value)
        result = 1.0 / self._root(x, low) if self._has_sqrt else self._b.op("tfl.rsqrt", x)
        return _within(result, high**-0.5, low**-0.5)

    def sqrt(self, x: Expr) -> Expr:
        low, high = (max(0, end) for end in ends_of(x.value))
        x = _within(self._b.maximum(x, 0.0), low, high)
        if self._has_sqrt:
            return self._root(x, low)
        return _within(x * self.rsqrt(x), math.sqrt(low), math.sqrt(high))

    def log(self, x: Expr) -> Expr:
        """Return `2 * log(sqrt(x))`.

        LOG interpolates a table too. The root moves small operands out of its first segments.
        """
        root = self.sqrt(self._positive(x))
        low, high = map(math.log, ends_of(root.value))
        return _within(_within(self._b.log(root), low, high) * 2.0, 2 * low, 2 * high)

    def quotient(self, x: Expr, y: Expr, largest: float, activation: str) -> Expr:
        """Return `x / y` as `x * r * r`.

        Here `r = rsqrt(|y|)`, whose range is far tighter than that of `1 / y`.
        """
        b, size, is_signed = self._b, magnitude(x.value), ends_of(y.value)[0] < 0
        r = self.rsqrt(_within(b.abs(y), 0, magnitude(y.value)) if is_signed else y)
        if is_signed:
            x = _within(b.where(y < 0.0, _within(x * -1.0, -size, size), x), -size, size)
        bound = size * magnitude(r.value)
        if activation == "NONE":  # This is the geometric mean of x and the quotient.
            bound = min(bound, math.sqrt(size * largest))
        half = _within(x * r, -bound, bound)
        result = b.op("tfl.mul", half, r, fused_activation_function=activation)
        return _within(result, -bound * magnitude(r.value), bound * magnitude(r.value))
