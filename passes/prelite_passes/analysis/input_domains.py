"""Which values make sense for an input, going by what the graph does with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from prelite_passes.analysis.flow import Readers, Use, is_loop
from prelite_passes.analysis.inference import Analysis
from prelite_passes.analysis.interfaces import is_padded_nms
from prelite_passes.ir import Array, Function, Node, Uses, Value
from prelite_passes.ir.calls import callee_name
from prelite_passes.ops.domains import KEEP_VALUES
from prelite_passes.ops.tfl import tensorflow_op


@dataclass(frozen=True)
class Scale:
    """The values that a graph's first ops bring to about the range of a standard normal."""

    center: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    """The mean and the deviation each have one number, or one for each channel."""
    is_picture: bool = False
    """Whether the values are pixels from 0 to 255."""
    is_standardized: bool = field(default=False, compare=False)
    """Whether the first ops shift and scale values that are small already, such as 0 to 1."""


PIXELS = Scale((127.5,), (64.0,), is_picture=True)
_PICTURE_DIVISORS = (255, 256, 127.5, 128)
_AFFINE = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "BiasAdd")
_ADDITIONS = ("Add", "AddV2")
_DIVISIONS = ("RealDiv", "Div", "DivNoNan")
_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_MEASURES = ("Shape", "ShapeN", "Size", "Rank")
_THROUGH_EXPONENTIAL = ("Exp", "Expm1", "Elu", "Selu", "Sigmoid", "Softmax", "Softplus")
"""For small operands, these ops' results are not small, or are accurate only in absolute terms."""
_ZOOM_FACTOR, _ZOOM_DIVISOR = 0.6, 8.0
_MAX_EPSILON = 1e-2
_BELOW_ANY_EPSILON = 1e-8
"""A normalization without an epsilon is tried at this magnitude, where adding one would show."""


def holds_boxes(function: Function, value: Value, analysis: Analysis, readers: Readers) -> bool:
    uses = filter(None, readers.of(function, value, KEEP_VALUES))
    return any(at == 0 and _suppresses(node, analysis) for node, at in uses)


def _suppresses(node: Node, analysis: Analysis) -> bool:
    callee = analysis.module.functions.get(callee_name(node) or "")
    is_named = "nonmaxsuppression" in node.op.replace("_", "").lower()
    return is_named or (callee is not None and is_padded_nms(callee))


def scale_of(value: Value, analysis: Analysis, uses: Uses) -> Scale:
    """Follows the input as far as it is only multiplied by constants and added to them."""
    channels = (value.type.shape or (None,))[-1]
    factor, offset = np.ones(1), np.zeros(1)
    while len(readers := {n for n in uses.readers(value) if tensorflow_op(n) != "Shape"}) == 1:
        op = tensorflow_op(node := readers.pop())
        if op in _AFFINE:
            is_first = node.inputs[0] is value
            other = _per_channel(analysis[node.inputs[is_first]].array, channels)
            if other is None or not (is_first or op in ("Add", "AddV2", "Mul")):
                break
            if op in ("Mul", "RealDiv") and not other.all():
                break
            if op in ("Mul", "RealDiv"):
                other = other if op == "Mul" else 1 / other
                factor, offset = factor * other, offset * other
            else:
                offset = offset - other if op == "Sub" else offset + other
        elif node.op not in KEEP_VALUES or op.startswith("Select"):
            break
        if np.isclose(1 / factor[:, None], _PICTURE_DIVISORS, rtol=1e-3).any():
            return PIXELS
        value = node.output
    center, deviation = -offset / factor, np.abs(1 / factor)
    if (np.abs(np.log2(deviation)) < 3).all() and (np.abs(center) < 3 * deviation).all():
        return Scale(is_standardized=bool((center > 0).all() and (deviation < 1).all()))
    return Scale(tuple(center.tolist()), tuple(deviation.tolist()))


def _per_channel(array: Array | None, channels: int | None) -> Array | None:
    if array is None or not array.size or array.dtype.kind != "f" or not np.isfinite(array).all():
        return None
    if array.size == 1 or array.shape[-1] == array.size == channels:
        return array.astype(float).ravel()
    return None


def value_without_dropout(
    function: Function, value: Value, analysis: Analysis, readers: Readers
) -> float | None:
    """Return 1 for a keep probability, 0 for a dropout rate, and None for any other input.

    Such an input is compared with uniform noise. The search's state is whether a value is 1 minus
    the input.
    """

    def step(use: Use, is_complement: bool) -> Iterator[tuple[Value, bool]]:
        node = use.node
        if node.op in KEEP_VALUES:
            yield from ((each, is_complement) for each in node.outputs)
        elif (tensorflow_op(node), use.position) == ("Sub", 1) and (
            _number(node.inputs[0], analysis) == 1
        ):
            yield node.output, not is_complement

    if any(size != 1 for size in value.type.shape or ()):
        return None
    draws, divisors, is_data = [], [], False
    for use, is_complement in readers.follow(function, value, False, step):
        op, at_one = tensorflow_op(use.node), float(not is_complement)
        if op in (*_ADDITIONS, *_ORDERINGS) and _is_uniform(use.node.inputs[1 - use.position]):
            users = readers.of(use.function, use.node.output, KEEP_VALUES)
            if op in _ORDERINGS:  # The elements that are kept are those where this is true.
                draws.append(at_one if op.startswith("Less") == use.position else 1 - at_one)
            elif any(each and tensorflow_op(each[0]) == "Floor" for each in users):
                draws.append(at_one)
        elif (op in _DIVISIONS and use.position) or op == "Reciprocal":
            divisors.append(at_one)
        else:
            is_data |= op in _MEASURES
    return (divisors or draws)[0] if draws and (divisors or not is_data) else None


def value_of_a_zoom(
    function: Function, value: Value, analysis: Analysis, readers: Readers
) -> float | None:
    """For a scalar that scales the pictures of a pyramid, return a value that shrinks them.

    A loop resizes those until they are small. With another value they grow until memory runs out.
    The search's state is whether the input is a divisor of a value.
    """

    def divides(use: Use, is_divisor: bool) -> bool:
        return is_divisor != (tensorflow_op(use.node) in _DIVISIONS and use.position == 1)

    def step(use: Use, is_divisor: bool) -> Iterator[tuple[Value, bool]]:
        scalars = (each for each in use.node.outputs if analysis[each].sizes == ())
        yield from ((each, divides(use, is_divisor)) for each in scalars)

    def resizes(body: Function) -> bool:
        nodes = (node for node in body.body.nodes if "resize" in node.op.lower())
        return any(not analysis[node.inputs[-1]].constant for node in nodes)

    is_scalar = value.type.shape == ()
    for use, is_divisor in readers.follow(function, value, False, step) if is_scalar else ():
        is_scaling = tensorflow_op(use.node) in ("Mul", *_DIVISIONS) and any(step(use, False))
        if is_scaling and use.caller and is_loop(use.caller) and resizes(use.function):
            return _ZOOM_DIVISOR if divides(use, is_divisor) else _ZOOM_FACTOR
    return None


def _is_uniform(value: Value) -> bool:
    """Whether the value is uniform noise, possibly scaled and shifted.

    TensorFlow 1 scales and shifts even the noise between 0 and 1.
    """
    seen = set()
    while (node := value.node) not in seen and node.inputs:
        if node.op in _UNIFORM or node.op == "tfl.random_uniform":
            return True
        if node.op not in KEEP_VALUES and tensorflow_op(node) not in (*_ADDITIONS, "Mul"):
            break
        seen.add(node)
        value = node.inputs[0]
    return False


def small_magnitudes(
    function: Function, value: Value, analysis: Analysis, readers: Readers
) -> tuple[float, ...]:
    """The powers of ten at which the input is small enough for an epsilon to matter.

    The input is followed until a bias is added, since after that it is not small any more. The
    search's state is the epsilon that has just been added, or 0.
    """

    def step(use: Use, epsilon: float) -> Iterator[tuple[Value, float]]:
        node, op = use.node, tensorflow_op(use.node)
        if op in (*_ADDITIONS, "BiasAdd", "Maximum") and use.position < 2:
            other = analysis[node.inputs[1 - use.position]]
            is_vector = other.sizes is not None and sum(size > 1 for size in other.sizes) < 2
            array = other.array if is_vector else None
            epsilon = 0 if array is None else float(np.abs(array).max(initial=0))
            if not epsilon <= _MAX_EPSILON:
                return
        elif op in _MEASURES or op in _THROUGH_EXPONENTIAL:
            return
        elif node.op not in KEEP_VALUES and op != "Sqrt":
            epsilon = 0
        elif op == "Sqrt":
            epsilon = math.sqrt(epsilon) or _BELOW_ANY_EPSILON
        yield from ((each, epsilon) for each in node.outputs)

    found = set()
    for use, epsilon in readers.follow(function, value, 0.0, step):
        op = tensorflow_op(node := use.node)
        if op == "Rsqrt":
            found.add(math.sqrt(epsilon) or _BELOW_ANY_EPSILON)
        elif op in ("Log", "Reciprocal") or (op in _DIVISIONS and use.position):
            found.add(epsilon)
        elif op.startswith("FusedBatchNorm") and node.attrs.get("is_training", True):
            found.add(math.sqrt(max(0, node.attrs.get("epsilon", 1e-4))))
        elif op == "tfl.l2_normalization":
            found.add(1e-6)  # The kernel's own epsilon.
    return tuple(sorted({10.0 ** math.floor(math.log10(each) + 0.01) for each in found if each}))


def _number(value: Value, analysis: Analysis) -> float | None:
    array = fact.array if (fact := analysis[value]).is_small else None
    return array.item() if array is not None and array.size == 1 else None
