"""The forms of ops that the GPU back end accepts, and computes wrongly or crashes on."""

from prelite_passes.ops.tfl import named
from prelite_passes.targets import padded_channels
from prelite_passes.targets import wrong_forms as forms
from prelite_passes.targets.table import Condition, Row, Support

ORDERED = named("div floor_div floor_mod greater greater_equal less less_equal sub")
BINARY = ORDERED | named(
    "add atan2 equal logical_and logical_or maximum minimum mul not_equal pow right_shift "
    "squared_difference"
)


def _wrong(ops: str | frozenset[str], reason: str, when: Condition) -> Row:
    return Row(Support.WRONG, named(ops) if isinstance(ops, str) else ops, reason, when=when)


ROWS = (
    _wrong(
        "add div mul sub",
        "gives zeros for {ops} of integers with a fused activation",
        forms.has_integer_activation,
    ),
    _wrong(
        ORDERED,
        "swaps the operands of {ops} if the first is a constant with several integers",
        forms.has_integer_constants_first,
    ),
    _wrong(
        "pow",
        "gives NaN for {ops} of a negative number, unless the exponent is 2 or 3",
        forms.may_have_negative_base,
    ),
    _wrong("pow", "swaps the operands of {ops} if the base is 2 or 3", forms.has_base_two_or_three),
    _wrong(
        BINARY,
        "pairs the wrong elements in {ops} with a constant that varies along the first axis, or "
        "has a higher rank than the other operand",
        forms.misaligns_constant,
    ),
    _wrong(
        BINARY,
        "gives zeros for {ops} of quantized operands of two ranks",
        forms.broadcasts_quantized_ranks,
    ),
    _wrong(
        "select_v2",
        "picks the wrong elements in {ops}, or does not start, if the condition has a lower rank",
        forms.misaligns_condition,
    ),
    _wrong(
        "leaky_relu",
        "gives wrong numbers for {ops} with a slope below 0 or above 1",
        forms.has_slope_outside_zero_to_one,
    ),
    _wrong("softmax", "gives only ones for {ops} of a vector", forms.is_of_vector),
    _wrong(
        "arg_max",
        "gives an index past the end for {ops} of negative numbers, along a last axis whose size "
        "is not a multiple of 4",
        forms.searches_padded_channels,
    ),
    _wrong(
        "reduce_max reduce_min",
        "may give one term in place of the sum for {ops} of an ADD of two computed tensors",
        forms.reduces_sum_of_two,
    ),
    _wrong(
        "add average_pool_2d conv_2d depthwise_conv_2d max_pool_2d",
        "ignores the padded values in {ops} behind a PAD",
        forms.merges_padding,
    ),
    _wrong(
        BINARY | named("concatenation"),
        "gives wrong numbers for {ops} of two parts of one split, or fails",
        forms.joins_parts_of_a_split,
    ),
    _wrong(
        "batch_matmul fully_connected",
        "crashes on {ops} of a tensor with itself",
        forms.multiplies_a_tensor_by_itself,
    ),
    _wrong(
        "topk_v2",
        "picks the wrong elements in {ops}, or crashes, if the last axis is not a multiple of 4",
        forms.sorts_padded_channels,
    ),
    _wrong(
        "reverse_v2",
        "gives the wrong order for {ops} along a last axis that is over 4 and not a multiple of 4",
        forms.reverses_padded_channels,
    ),
    _wrong(
        "cumsum", "ignores that a {ops} is exclusive or reversed", forms.is_exclusive_or_reversed
    ),
    _wrong(
        "cumsum",
        "takes the wrong axis for {ops}, or crashes, if it is negative or the first of under four",
        forms.sums_along_misread_axis,
    ),
    _wrong(
        "mirror_pad pad padv2",
        "shifts the result of {ops} at rank 3, unless its first axis has size 1",
        forms.pads_batch_of_rank_three,
    ),
    _wrong(
        "pad padv2",
        "gives wrong numbers for {ops} along a batch of size 1",
        forms.pads_batch_of_one,
    ),
    _wrong(
        "dynamic_update_slice",
        "writes to the wrong place in {ops} along the first of under four axes",
        forms.updates_batch_of_low_rank,
    ),
    _wrong(
        "dynamic_update_slice",
        "crashes on {ops} if the tensor or its update is a constant",
        forms.has_constant_contents,
    ),
    _wrong(
        "one_hot",
        "reads the wrong indices in {ops} if they have rank 3",
        forms.has_misread_indices,
    ),
    _wrong(
        "fully_connected",
        "gives wrong numbers for {ops} if the input is a vector, or has to be flattened",
        forms.has_rows_other_than_channels,
    ),
    _wrong(
        "fully_connected",
        "gives wrong numbers for {ops} with quantized weights if it merges the input's first axes",
        forms.merges_axes_with_integer_weights,
    ),
    _wrong(
        "fully_connected",
        "gives wrong numbers for {ops} with computed weights and a bias",
        forms.has_computed_weights_and_bias,
    ),
    _wrong(
        "conv_2d",
        "gives wrong numbers for {ops} with groups and computed weights",
        forms.has_computed_groups,
    ),
    _wrong(
        "conv_2d",
        "ignores the strides of {ops} with quantized weights and a window of 1 by 1",
        forms.strides_quantized_pointwise,
    ),
    _wrong(
        "conv_2d",
        "ignores the groups of {ops} with quantized weights and a window of 1 by 1",
        forms.groups_quantized_pointwise,
    ),
    _wrong(
        "depthwise_conv_2d",
        "mixes up the channels of {ops} with a depth multiplier, if the window is 1 by 1 or the "
        "weights are computed",
        forms.misreads_multiplier,
    ),
    _wrong(
        "transpose_conv",
        "shifts the result of {ops} with SAME padding at these sizes and strides",
        forms.crops_elsewhere,
    ),
    _wrong(
        padded_channels.PRODUCTS | padded_channels.REDUCTIONS,
        "may give NaN for {ops} behind a division, a logarithm or a root, if the channels are not "
        "a multiple of 4",
        padded_channels.sums_unused_channels,
    ),
)
