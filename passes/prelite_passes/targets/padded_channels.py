"""What the GPU back end leaves in the unused channels of a tensor's last group of four.

Ops compute on those channels too, so a division leaves 0 / 0 there. A sum over the channels then
multiplies that by 0, and each of its results is NaN.
"""

from collections.abc import Callable
from typing import Any

from prelite_passes.ir import Array, Node, Value
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.tfl import tensors
from prelite_passes.ops.tfl import data_operand, named
from prelite_passes.targets.refused_forms import is_fixed
from prelite_passes.targets.wrong_forms import LANES, axes_of, channels, is_real, layout

PRODUCTS = named("batch_matmul conv_2d fully_connected transpose_conv")
REDUCTIONS = named("mean reduce_prod sum")

_MOST_OPS_FOLLOWED = 100
"""Behind a longer chain of ops that keep the unused channels, these may hold anything."""

# The contents are followed as three samples, which stand for all that they may be.
_ZERO, _ANY, _USED = (0.0, 0.0, 0.0), (0.0, 3.0, -3.0), (1.0, 3.0, 0.5)

_FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": lambda x, y: x + y,
    "cos": lambda x: np.cos(x),
    "div": lambda x, y: x / y,
    "exp": lambda x: np.exp(x),
    "floor_div": lambda x, y: np.floor(x / y),
    "floor_mod": lambda x, y: x % y,
    "log": lambda x: np.log(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "mul": lambda x, y: x * y,
    "neg": lambda x: -x,
    "pow": lambda x, y: np.where(y == 2, x * x, np.exp(y * np.log(x))),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: x**-0.5,
    "sqrt": lambda x: x**0.5,
    "square": lambda x: x * x,
    "squared_difference": lambda x, y: (x - y) ** 2,
    "sub": lambda x, y: x - y,
}
_PARTIAL = named("div log pow rsqrt sqrt")
"""The ops whose result is not finite for every operand."""
_KEEPING_ZERO = named(
    """
    average_pool_2d cast ceil depthwise_conv_2d dequantize elu floor gelu hard_swish leaky_relu
    max_pool_2d prelu quantize relu6 relu_n1_to_1 resize_bilinear round sign sin tanh
    """
)


def sums_unused_channels(node: Node) -> bool:
    """Whether the op sums over channels whose unused ones may hold NaN or infinity."""
    return bool(spoilt_operands(node))


def spoilt_operands(node: Node) -> list[int]:
    """The positions of the operands for which `sums_unused_channels` holds."""
    if node.op in REDUCTIONS:
        rank = len(tensors.default_shape(node.inputs[0]))
        summed = [0] if rank > 1 and rank - 1 in axes_of(node) else []
    elif node.op == "tfl.batch_matmul":
        summed = [0] * (not node.attrs.get("adj_x")) + [1] * bool(node.attrs.get("adj_y"))
    else:
        summed = [1, 2] if node.op == "tfl.transpose_conv" else [0, 1]
    with np.errstate(all="ignore"):
        return [at for at in summed if not np.isfinite(_unused(node.inputs[at], {}, 0)).all()]


def _unused(value: Value, known: dict[Value, Array], depth: int) -> Array:
    if value not in known:
        if is_fixed(value) or not (
            value.node.inputs and channels(value) % LANES and is_real(value)
        ):
            known[value] = np.array(_ZERO)
        elif depth > _MOST_OPS_FOLLOWED:
            known[value] = np.full(len(_ZERO), np.nan)
        else:
            known[value] = _left_by(value, lambda operand: _unused(operand, known, depth + 1))
    return known[value]


def _left_by(value: Value, unused: Callable[[Value], Array]) -> Array:
    node = value.node
    if formula := _FORMULAS.get(node.op.partition(".")[2]):
        return np.asarray(formula(*(_as_operand(each, value, unused) for each in node.inputs)))
    if node.op in PRODUCTS:
        is_kept = node.op == "tfl.batch_matmul" and not node.attrs.get("adj_y")
        return unused(node.inputs[1]) * 0 if is_kept else np.array(_ZERO)
    if node.op == "tfl.reshape":
        layouts = {layout(tensors.default_shape(each)) for each in (node.inputs[0], value)}
        return unused(node.inputs[0]) if len(layouts) == 1 else np.array(_ZERO)
    if node.op in _KEEPING_ZERO and (data := data_operand(node.op, node.inputs)):
        return unused(data)
    is_part = node.op in named("slice split split_v strided_slice")
    if is_part and any(
        e.node.op in _PARTIAL and channels(e) > channels(value) for e in node.inputs
    ):
        return np.full(len(_ZERO), np.nan)  # They hold the channels that the slice was to drop.
    kept = [unused(each) for each in node.inputs if is_part or channels(each) == channels(value)]
    return sum((each * 0 for each in kept), np.array(_ANY))


def _as_operand(operand: Value, result: Value, unused: Callable[[Value], Array]) -> Array:
    """Return what an operand contributes to the unused channels of an elementwise result.

    An operand that is broadcast along the channels fills the unused ones too.
    """
    if is_fixed(operand) and (array := tensors.real_array(operand)) is not None and array.size == 1:
        # By default the back end computes in float16, where a tiny epsilon is 0.
        return np.full(len(_ZERO), array.item() * (abs(array.item()) >= 2**-24))
    sizes = tensors.default_shape(operand)
    is_spread = channels(result) > 1 and sizes[-1:] in ((), (1,))
    return np.array(_USED) if is_spread else unused(operand)
