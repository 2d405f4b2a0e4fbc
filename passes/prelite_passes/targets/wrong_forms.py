"""Tests for the forms of ops that the GPU back end gets wrong. Its rows and rules share them.

Most have one cause: the back end holds each tensor as [batch, height, width, channels], and its
ops disagree on where the axes of a lower rank go.
"""

import math

from prelite_passes.ir import Node, Value
from prelite_passes.ir.lazy_numpy import np
from prelite_passes.ir.tfl import tensors
from prelite_passes.ir.types import INT32, is_static
from prelite_passes.ops.tfl import activation_of, is_plain, named
from prelite_passes.targets.refused_forms import is_fixed

Sizes = tuple[int, ...]

LANES = 4
"""The back end stores channels in groups of this many, and pads the last group."""

SPLITS = named("split split_v unpack")

_EXACT_EXPONENTS = 2, 3
_LOWEST_IN_FLOAT16 = -65504
_NEVER_NEGATIVE = named("abs exp logistic relu relu6 rsqrt softmax sqrt square squared_difference")

_shape = tensors.default_shape


def layout(sizes: Sizes) -> Sizes:
    """Return the shape in which the back end holds a computed tensor.

    The first axis is always the batch.
    """
    return (*sizes[:1], *[1] * (4 - len(sizes)), *sizes[1:])


def channels(value: Value) -> int:
    return layout(_shape(value))[-1]


def _with_rank(sizes: Sizes, rank: int) -> Sizes:
    return (*[1] * (rank - len(sizes)), *sizes)


def is_real(value: Value) -> bool:
    """Whether the back end computes with the value as floats."""
    return bool(value.type.quantization) or str(value.type.dtype).startswith("float")


def _integers(value: Value) -> list[int]:
    array = tensors.stored_array(value)
    return [] if array is None else array.ravel().tolist()


def axes_of(node: Node) -> list[int]:
    """Return the axes that the second operand lists, counted from the front."""
    return [axis % max(len(_shape(node.inputs[0])), 1) for axis in _integers(node.inputs[1])]


def _has_padded_last_axis(node: Node) -> bool:
    return bool(_shape(node.inputs[0])[-1] % LANES)


def _works_on_padded_channels(node: Node) -> bool:
    rank = len(_shape(node.inputs[0]))
    return rank > 1 and rank - 1 in axes_of(node) and _has_padded_last_axis(node)


def misaligns_constant(node: Node) -> bool:
    """Whether the axes of a constant and of a computed operand do not meet as they should."""
    x, constant = sorted(node.inputs, key=is_fixed)
    if is_fixed(x) or not is_fixed(constant):
        return False
    result, own, other = _shape(node.output), _shape(x), _shape(constant)
    held = _with_rank(other, 4) if is_real(constant) else layout(other)
    wanted = [layout(_with_rank(sizes, len(result))) for sizes in (own, other)]
    return wanted != [layout(own), held] or wanted[0][0] != layout(result)[0]


def broadcasts_quantized_ranks(node: Node) -> bool:
    ranks = {len(_shape(value)) for value in node.inputs if not is_fixed(value)}
    return len(ranks) > 1 and bool(node.output.type.quantization)


def misaligns_condition(node: Node) -> bool:
    sizes = _shape(node.inputs[0])
    return layout(sizes) != layout(_with_rank(sizes, len(_shape(node.output))))


def has_integer_constants_first(node: Node) -> bool:
    first = node.inputs[0]
    return is_fixed(first) and first.type.dtype == INT32 and math.prod(_shape(first)) > 1


def has_integer_activation(node: Node) -> bool:
    activation = activation_of(node)
    return not is_real(node.output) and activation != "NONE"


def may_have_negative_base(node: Node) -> bool:
    """Whether a POW may raise a negative base to a whole exponent, which the GPU gets wrong.

    Only a whole exponent gives a number for such a base. 0 to the power of 0 fails too.
    """
    base, exponents = node.inputs[0], tensors.real_array(node.inputs[1])
    if exponents is not None:
        is_special = exponents.size == 1 and exponents.item() in _EXACT_EXPONENTS
        if is_special or not (exponents == np.floor(exponents)).any():
            return False
    is_zero = exponents is not None and exponents.size == 1 and not exponents.item()
    return is_zero or not _is_safe_base(base)


def has_base_two_or_three(node: Node) -> bool:
    """Whether the base of a POW is the constant 2 or 3.

    The back end has a shortcut for these exponents, and wrongly takes it for a base too.
    """
    base = tensors.real_array(node.inputs[0])
    return base is not None and base.size == 1 and base.item() in _EXACT_EXPONENTS


def _is_safe_base(base: Value) -> bool:
    """Whether the base is known not to be negative.

    A SELECT_V2 whose first branch is a magnitude counts, since `legalize` makes one for each whole
    exponent.
    """
    while base.node.op in named("dequantize quantize reshape select_v2 tile"):
        base = base.node.inputs[base.node.op == "tfl.select_v2"]
    values = tensors.real_array(base)
    return base.node.op in _NEVER_NEGATIVE if values is None else bool((values >= 0).all())


def has_slope_outside_zero_to_one(node: Node) -> bool:
    return not 0 <= node.attrs.get("alpha", 0) <= 1


def is_of_vector(node: Node) -> bool:
    sizes = _shape(node.inputs[0])
    return len(sizes) == 1 and sizes[0] > 1


def searches_padded_channels(node: Node) -> bool:
    return _works_on_padded_channels(node)


def sorts_padded_channels(node: Node) -> bool:
    return _has_padded_last_axis(node)


def reverses_padded_channels(node: Node) -> bool:
    return _works_on_padded_channels(node) and channels(node.inputs[0]) > LANES


def reduces_sum_of_two(node: Node) -> bool:
    """Whether the node reduces the ADD of two tensors.

    The back end merges the ADD into the reduction, and starts that from one term alone.
    """
    source = _source(node.inputs[0])
    inlined = (is_fixed(x) and (is_real(x) or math.prod(_shape(x)) == 1) for x in source.inputs)
    return source.op == "tfl.add" and is_plain(source) and not any(inlined)


def joins_parts_of_a_split(node: Node) -> bool:
    """Whether the node combines two parts of one split.

    The back end merges the op into the split, and then reads a part that is not yet written.
    """
    direct = [x for x in node.inputs[node.op == "tfl.mul" :] if x.node.op in SPLITS]
    origins = list(map(_before_unary_ops, node.inputs))
    is_plain_product = node.op == "tfl.mul" and origins == node.inputs
    return not is_plain_product and any(
        each.node is part.node and each is not part for part in direct for each in origins
    )


def _before_unary_ops(x: Value) -> Value:
    while x.node.op not in SPLITS and _shape(x) in map(_shape, x.node.inputs[:1]):
        if not all(map(is_fixed, x.node.inputs[1:])):
            break
        x = x.node.inputs[0]
    return x


def multiplies_a_tensor_by_itself(node: Node) -> bool:
    return node.inputs[0] is node.inputs[1] and not is_fixed(node.inputs[0])


def merges_padding(node: Node) -> bool:
    """Whether the back end wrongly merges a PAD into this node.

    It merges a PAD into the op that reads it, whatever value it pads with.
    """
    return any(is_merged_wrongly(node, at) for at in range(len(node.inputs)))


def is_merged_wrongly(node: Node, position: int) -> bool:
    pad = _source(node.inputs[position])
    if pad.op not in named("pad padv2") or not is_plain(pad):
        return False
    amounts = _integers(pad.inputs[1])
    filling = tensors.real_array(pad.inputs[2]) if pad.op == "tfl.padv2" else None
    value = 0 if filling is None else filling.item()
    if node.op == "tfl.add":
        return bool(value) and not any(amounts[:-1])
    if position or not any(amounts) or any(amounts[:2] + amounts[-2:]):
        return False
    if node.op != "tfl.max_pool_2d":
        return bool(value) or node.op == "tfl.average_pool_2d"
    source = pad.inputs[0].node
    is_rectified = source.attrs.get("fused_activation_function") in ("RELU", "RELU6")
    return bool(value > (0 if is_rectified or source.op in _NEVER_NEGATIVE else _LOWEST_IN_FLOAT16))


def _source(x: Value) -> Node:
    """The op that gives a value, past the reshapes that the back end drops."""
    while x.node.op == "tfl.reshape" and layout(_shape(x)) == layout(_shape(x.node.inputs[0])):
        x = x.node.inputs[0]
    return x.node


def is_exclusive_or_reversed(node: Node) -> bool:
    return bool(node.attrs.get("exclusive") or node.attrs.get("reverse"))


def sums_along_misread_axis(node: Node) -> bool:
    sizes, (axis, *_) = _shape(node.inputs[0]), _integers(node.inputs[1]) or [0]
    return axis < 0 or (axis == 0 and len(sizes) < 4)


def pads_batch_of_rank_three(node: Node) -> bool:
    sizes = _shape(node.output)
    return len(sizes) == 3 and sizes[0] > 1


def pads_batch_of_one(node: Node) -> bool:
    given, made = _shape(node.inputs[0]), _shape(node.output)
    return len(given) == 4 and given[0] == 1 < made[0]


def updates_batch_of_low_rank(node: Node) -> bool:
    """Whether the node updates part of the first axis of a static tensor below rank 4.

    Open sizes do not count, since the back end does not start at all on a loop that has them.
    """
    whole, part = (_shape(value) for value in node.inputs[:2])
    return len(whole) < 4 and whole[:1] != part[:1] and is_static(node.inputs[0].type.shape)


def has_constant_contents(node: Node) -> bool:
    return any(map(is_fixed, node.inputs[:2]))


def has_misread_indices(node: Node) -> bool:
    sizes = _shape(node.inputs[0])
    return len(sizes) == 3 and sizes[1] > 1


def merges_axes_with_integer_weights(node: Node) -> bool:
    x, weights = node.inputs[:2]
    is_merged = layout(_shape(x))[:3] != layout(_shape(node.output))[:3]
    return is_merged and bool(weights.type.quantization)


def has_rows_other_than_channels(node: Node) -> bool:
    """Whether a dense layer's input is a vector, or has to be cut into rows of another length."""
    x, weights = node.inputs[:2]
    return channels(x) != _shape(weights)[-1]


def has_computed_weights_and_bias(node: Node) -> bool:
    return not is_fixed(node.inputs[1]) and tensors.operand(node, 2) is not None


def has_computed_groups(node: Node) -> bool:
    x, weights = node.inputs[:2]
    return not is_fixed(weights) and channels(x) != channels(weights)


def strides_quantized_pointwise(node: Node) -> bool:
    return _is_run_as_dense_layer(node) and _shape(node.inputs[0])[1:3] != _shape(node.output)[1:3]


def groups_quantized_pointwise(node: Node) -> bool:
    return _is_run_as_dense_layer(node) and channels(node.inputs[0]) != channels(node.inputs[1])


def _is_run_as_dense_layer(convolution: Node) -> bool:
    weights = convolution.inputs[1]
    return bool(weights.type.quantization) and _shape(weights)[1:3] == (1, 1)


def misreads_multiplier(node: Node) -> bool:
    x, weights = node.inputs[:2]
    is_pointwise = _shape(weights)[1:3] == (1, 1) and channels(x) > 1
    return channels(x) != channels(weights) and (is_pointwise or not is_fixed(weights))


def transposed_crops(node: Node) -> list[int]:
    """The rows and the columns that a TRANSPOSE_CONV with SAME padding drops at the start."""
    return [max((size - 1) * s + width - made, 0) // 2 for size, width, s, made in _sides(node)]


def crops_elsewhere(node: Node) -> bool:
    """Whether the back end crops a TRANSPOSE_CONV with SAME padding in the wrong place.

    It pads as a plain convolution of the input would.
    """
    own = [max(width - (size - 1) % s - 1, 0) // 2 for size, width, s, _ in _sides(node)]
    return node.attrs.get("padding", "SAME") == "SAME" and own != transposed_crops(node)


def _sides(node: Node) -> list[tuple[int, ...]]:
    """For the height and the width: the input's size, the window, the stride and the result's."""
    weights, x, result = (_shape(value)[1:3] for value in (*node.inputs[1:3], node.output))
    strides = [max(node.attrs.get(key, 1), 1) for key in ("stride_h", "stride_w")]
    return list(zip(x, weights, strides, result, strict=False))
